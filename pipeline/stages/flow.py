"""Runs the stages in order, and skips each one whose result the bundle already holds."""

import contextlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pipeline.checks.metrics import limits_for
from pipeline.errors import InputError, MachineError, VerificationError, needing_space
from pipeline.files import write_json
from pipeline.graph.precision import eight_bit_share, with_precisions
from pipeline.report.progress import note, progress
from pipeline.runtime.bundle import (
    ENGINE_FILE,
    MANIFEST_FILE,
    OVERRIDES_FILE,
    PAGE_FILE,
    REPORT_FILE,
    WEIGHTS_FILE,
    Bundle,
)
from pipeline.stages import publishing
from pipeline.stages.build import build_bundle, fingerprint
from pipeline.stages.compile import Compiled, compile_plugins
from pipeline.stages.measure import settle
from pipeline.stages.mend import proposals, write_overrides
from pipeline.stages.profile import profile_bundle, profile_key, trace_errors
from pipeline.stages.validate import validate
from pipeline.stages.verify import verification_key, verify_bundle

Goal = Literal["build", "verify", "profile", "engine"]


def _reusable(out: Path, stamp: str) -> tuple[Bundle | None, dict[str, Any]]:
    try:
        bundle = Bundle.open(out)
        if bundle.manifest.get("fingerprint") == stamp and (out / PAGE_FILE).exists():
            bundle.check()
            return bundle, dict(bundle.report)
    except (InputError, OSError, ValueError, TypeError):
        pass  # missing or damaged, so it is built again
    return None, {}


def _is_current(report: Mapping[str, Any], section: str, key: str) -> bool:
    return (report.get(section) or {}).get("key") == key


def _config(compiled: Compiled) -> dict[str, Any]:
    """As JSON holds it."""
    return json.loads(json.dumps(compiled.validated.config.tree, default=str), parse_constant=str)


def _finish(compiled: Compiled, bundle: Bundle, report: Mapping[str, Any], stamp: str) -> None:
    from pipeline.report.page import write_page  # Jinja is slow to import, and a rerun does not need it

    verification, profile = report.get("verification"), report.get("profile")
    whole_network = verification and not verification["unverified_ops"]
    bundle.manifest.update(verified=verification["mode"] if verification and whole_network else "no", fingerprint=stamp)
    cause = compiled.gpu if isinstance(compiled.gpu, str) else "the stage was not asked for"
    missing = {"verify on a GPU": not verification or verification["mode"] != "gpu", "profile": not profile}
    whole = {
        **{key: bundle.manifest[key] for key in ("name", "backend", "verified", "tools")},
        "size_bytes": (bundle.path / (WEIGHTS_FILE if compiled.backend == "cuda" else ENGINE_FILE)).stat().st_size,
        "eight_bit_share": eight_bit_share(compiled.validated.network),
        "raised": report.get("raised", {}),
        "impl_search": bundle.manifest.get("impl_search"),
        "verification": verification,
        "error_by_op": report.get("error_by_op"),
        "profile": profile,
        "not_run": {stage: cause for stage, skipped in missing.items() if skipped},
        "ops": bundle.manifest["ops"],
        "config": _config(compiled),
    }
    write_json(bundle.path / REPORT_FILE, whole)
    write_page(bundle.path / PAGE_FILE, whole, bundle.manifest)
    write_json(bundle.path / MANIFEST_FILE, bundle.manifest)


def _verify(compiled: Compiled, bundle: Bundle) -> tuple[Compiled, Bundle, dict[str, Any]]:
    """Returns what passed, which may have been rebuilt with some ops raised, and its part of the report."""
    validated = compiled.validated
    limits, key = limits_for(compiled.network, validated.config.settings.verify), {"key": verification_key(compiled)}
    try:
        return (
            compiled,
            bundle,
            {"verification": verify_bundle(compiled, bundle, validated.samples(), limits) | key, "raised": {}},
        )
    except VerificationError as error:
        failure = error
    for raised in proposals(compiled, limits):
        note("verify", f"raising {len(raised)} ops, and judging them on samples that the search did not see")
        mended = compiled.variant(with_precisions(validated.network, raised))
        shutil.rmtree(bundle.path)
        bundle.path.mkdir()
        write_overrides(bundle.path / OVERRIDES_FILE, raised)
        bundle = build_bundle(mended, bundle.path)
        with contextlib.suppress(VerificationError):
            verification = verify_bundle(mended, bundle, validated.judging_samples(), limits, diagnose=False)
            return mended, bundle, {"verification": verification | key, "raised": raised}
    raise failure


@needing_space()
def run(
    goal: Goal, config: str | Path, overrides: Mapping[str, Any] | None = None, out: str | Path | None = None
) -> Bundle:
    """`engine` does all that the machine allows. `profile` insists on a GPU, and always measures afresh."""
    validated = validate(config, overrides)
    note("validate", f"{config}: {len(validated.network.nodes)} ops")
    compiled = settle(compile_plugins(validated))
    validated = compiled.validated  # with the measured choices, so that raised ops start from them
    on_gpu = not isinstance(compiled.gpu, str)
    if goal == "profile" and not on_gpu:
        raise MachineError(f"cannot profile: {compiled.gpu}")
    if not out and not validated.config.name.strip("."):
        raise InputError(f"{config} gives no name for the bundle's folder; set `name`, or pass --out")
    out = Path(out or Path("build", validated.config.name)).resolve()
    with publishing.staging(out) as folder:
        stamp = fingerprint(compiled)
        old, report = _reusable(out, stamp)
        verifying = goal != "build" and not _is_current(report, "verification", verification_key(compiled))
        stale_profile = not _is_current(report, "profile", profile_key(compiled))
        profiling = goal == "profile" or (goal == "engine" and on_gpu and stale_profile)
        if old and not verifying and not profiling and report.get("config") == _config(compiled):
            note("build", "nothing changed; the results below are those stored in the bundle")
            return old
        if verifying and report.get("raised"):  # the search was for other limits or data
            old, report = None, {}
            profiling = goal == "profile" or (goal == "engine" and on_gpu)
        if report.get("raised"):
            compiled = compiled.variant(with_precisions(validated.network, report["raised"]))
        with progress("building"):
            bundle = publishing.copy_bundle(old, folder) if old else build_bundle(compiled, folder)
        note("build", "nothing changed in the engine" if old else f"built for {compiled.backend}")
        try:
            if verifying:
                compiled, bundle, found = _verify(compiled, bundle)
                report = (found if found["raised"] else report) | found | {"error_by_op": trace_errors(compiled)}
                profiling |= bool(found["raised"]) and goal == "engine" and on_gpu
        except VerificationError:
            if old and old.manifest["verified"] == "no":
                publishing.withdraw(old, folder)
            raise
        if profiling:
            report["profile"] = profile_bundle(compiled, bundle)
        _finish(compiled, bundle, report, stamp)
        return publishing.publish(bundle, out)
