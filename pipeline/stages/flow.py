"""Runs the stages in order, and skips each one whose result the bundle already holds."""

from __future__ import annotations

import contextlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pipeline.accuracy.footprint import check_device_memory, check_host_memory
from pipeline.backends.backend import Backend
from pipeline.base.errors import InputError, MachineError, needing_space
from pipeline.base.files import write_json
from pipeline.base.logging import note, progress
from pipeline.bundle import publishing
from pipeline.bundle.bundle import NETWORK_FILE, OVERRIDES_FILE, PAGE_FILE, REPORT_FILE, WEIGHTS_FILE, Bundle
from pipeline.bundle.records import dump
from pipeline.bundle.report import Report, Verification
from pipeline.passes.precision import eight_bit_share, with_precisions
from pipeline.runtime.gpu import Gpu
from pipeline.stages.build import build_bundle, fingerprint
from pipeline.stages.compile import Compiled, compile_plugins
from pipeline.stages.contest import Chosen, Job, settle_backend
from pipeline.stages.measure import settle
from pipeline.stages.profile import profile_bundle, profile_key, trace_errors
from pipeline.stages.validate import Validated, validate
from pipeline.stages.verify import python_references, verification_key, verifier_for

if TYPE_CHECKING:
    from pipeline.stages.verifier import Miss, Verifier

Goal = Literal["build", "verify", "profile", "engine"]


@dataclass(frozen=True)
class _Draft:
    """A bundle on its way through the stages, what it was made from, and its report so far."""

    compiled: Compiled
    bundle: Bundle
    report: Report


@needing_space()
def run(
    goal: Goal, config: str | Path, overrides: Mapping[str, Any] | None = None, out: str | Path | None = None
) -> Bundle:
    """Returns the published bundle. `engine` does all that the machine allows, and `profile` always measures afresh."""
    validated = validate(config, overrides)
    note("validate", f"{config}: {len(validated.network.nodes)} ops")
    if not out and not validated.config.name.strip("."):
        raise InputError(f"{config} gives no name for the bundle's folder; set `name`, or pass --out")
    out = Path(out or Path("build", validated.config.name)).resolve()

    with settle_backend(validated, Job(config, overrides or {}, out)) as chosen:
        compiled = _compile(goal, validated, chosen.backend)
        with publishing.staging(out) as folder:
            stamp = fingerprint(compiled)
            old = _reusable(goal, compiled, stamp, chosen.bundle or out)
            if old and _is_finished(goal, old, chosen):
                note("build", "nothing changed; the results below are those stored in the bundle")
                return old.bundle
            draft = _build(compiled, old, chosen, folder)
            if _must_verify(goal, compiled, draft.report):
                draft = _verify(compiled, draft, out)
            if _must_profile(goal, compiled, draft.report):
                profile = profile_bundle(draft.compiled, draft.bundle)
                draft = replace(draft, report=replace(draft.report, profile=profile))
            return publishing.publish(_finish(draft, stamp, chosen), out, validated.files())


def _compile(goal: Goal, validated: Validated, backend: Backend) -> Compiled:
    """Compiles the plugins, and refuses a goal that this machine cannot reach."""
    compiled = compile_plugins(validated, backend)
    if isinstance(compiled.gpu, Gpu):
        check_device_memory(compiled.network, compiled.gpu)
    if goal != "build" or isinstance(compiled.gpu, Gpu):  # tuning draws samples too
        check_host_memory(validated.network)
    compiled = settle(compiled)
    if goal == "profile" and not isinstance(compiled.gpu, Gpu):
        raise MachineError(f"cannot profile: {compiled.gpu}")
    return compiled


def _reusable(goal: Goal, compiled: Compiled, stamp: str, out: Path) -> _Draft | None:
    """Returns the bundle in `out`, if its engine is the one that would be built."""
    try:
        bundle = Bundle.open(out)
        if bundle.manifest.fingerprint != stamp or not (out / PAGE_FILE).exists():
            return None
        bundle.check_files()
        report = replace(bundle.report, verification=None) if bundle.manifest.verified == "failed" else bundle.report
    except (InputError, OSError):
        return None  # missing or damaged, so it is built again
    if report.raised and goal != "build" and not _is_verified(compiled, report):
        return None  # the ops were raised for other limits or data
    return _Draft(compiled, bundle, report)


def _is_verified(compiled: Compiled, report: Report) -> bool:
    return report.verification is not None and report.verification.key == verification_key(compiled)


def _must_verify(goal: Goal, compiled: Compiled, report: Report) -> bool:
    return goal != "build" and (not _is_verified(compiled, report) or bool(python_references(compiled)))


def _must_profile(goal: Goal, compiled: Compiled, report: Report) -> bool:
    stale = report.profile is None or report.profile.key != profile_key(compiled)
    return goal == "profile" or (goal == "engine" and isinstance(compiled.gpu, Gpu) and stale)


def _is_finished(goal: Goal, old: _Draft, chosen: Chosen) -> bool:
    pending = _must_verify(goal, old.compiled, old.report) or _must_profile(goal, old.compiled, old.report)
    return not pending and (old.report.config, old.report.backend_choice) == (_config(old.compiled), chosen.record)


def _config(compiled: Compiled) -> dict[str, Any]:
    """Returns the config as JSON holds it."""
    return json.loads(json.dumps(compiled.validated.config.tree, default=str), parse_constant=str)


def _with_raised(compiled: Compiled, raised: Mapping[str, str]) -> Compiled:
    return compiled.variant(with_precisions(compiled.validated.network, raised)) if raised else compiled


def _build(compiled: Compiled, old: _Draft | None, chosen: Chosen, folder: Path) -> _Draft:
    if not old:
        draft = _build_afresh(compiled, {}, folder)
        note("build", f"built for {compiled.backend.name}")
        return draft
    note("build", "the engine is the one that was tried" if chosen.bundle else "nothing changed in the engine")
    return _Draft(_with_raised(compiled, old.report.raised), publishing.copy_bundle(old.bundle, folder), old.report)


def _build_afresh(compiled: Compiled, raised: Mapping[str, str], folder: Path) -> _Draft:
    compiled = _with_raised(compiled, raised)
    with progress("building"):
        bundle = build_bundle(compiled, folder)
    report = Report(
        **bundle.manifest.summary(),
        size_bytes=(folder / compiled.backend.engine_file).stat().st_size,
        eight_bit_share=eight_bit_share(compiled.validated.network),
        raised=raised,
        verification=None,
        error_by_op=None,
        profile=None,
        not_run={},
        config={},
    )
    return _Draft(compiled, bundle, report)


def _verify(compiled: Compiled, draft: _Draft, out: Path) -> _Draft:
    """Returns the draft that passed, which may be a rebuild with some ops raised. `compiled` has none raised."""
    verifier = verifier_for(compiled)
    outcome = verifier.check(draft.compiled, draft.bundle)
    if not isinstance(outcome, Verification):
        if not (mended := _mend(compiled, verifier, outcome, draft.bundle.path)):
            _recheck_published(compiled, verifier, outcome, draft.bundle, out)
            raise verifier.error(draft.compiled, outcome)
        draft, outcome = mended
    verification = replace(outcome, key=verification_key(compiled))
    report = replace(draft.report, verification=verification, error_by_op=trace_errors(draft.compiled))
    return replace(draft, report=report)


def _mend(compiled: Compiled, verifier: Verifier, miss: Miss, folder: Path) -> tuple[_Draft, Verification] | None:
    """Rebuilds the engine in `folder` with ever more ops raised, and returns the first that passes."""
    from pipeline.stages.mend import proposals, write_overrides  # ONNX is slow to import, and a rerun does not need it

    for raised in proposals(compiled, verifier, miss):
        note("verify", f"raising {len(raised)} of {len(compiled.validated.network.nodes)} ops, and verifying again")
        shutil.rmtree(folder)
        folder.mkdir()
        write_overrides(folder / OVERRIDES_FILE, raised)
        draft = _build_afresh(compiled, raised, folder)
        if isinstance(outcome := verifier.check(draft.compiled, draft.bundle), Verification):
            return draft, outcome
    return None


def _same_network(left: Bundle, right: Bundle) -> bool:
    """Tells whether two bundles hold the same ops, kernels and weights, even if other machines built them."""
    return left.manifest.backend == right.manifest.backend and all(
        left.manifest.files.get(name) == right.manifest.files.get(name) for name in (NETWORK_FILE, WEIGHTS_FILE)
    )


def _recheck_published(compiled: Compiled, verifier: Verifier, miss: Miss, failed: Bundle, out: Path) -> None:
    """Marks the published bundle as failed if it holds the engine that failed, or a raised form that fails too."""
    published = publishing.existing(out)
    if published and _same_network(published, failed):
        _mark_failed(published, compiled, miss.message, failed.path)
    elif published and published.manifest.fingerprint == fingerprint(compiled):
        outcome = verifier.check(_with_raised(compiled, published.report.raised), published)
        if not isinstance(outcome, Verification):
            _mark_failed(published, compiled, outcome.message, failed.path)


def _mark_failed(published: Bundle, compiled: Compiled, cause: str, scratch: Path) -> None:
    """Marks a published bundle as failed, so that nothing loads or exports it. An unverified one is withdrawn."""
    if published.manifest.verified == "no":
        publishing.withdraw(published, scratch, compiled.validated.files())
        return
    Bundle(published.path, replace(published.manifest, verified="failed", failure=cause)).write_manifest()
    with contextlib.suppress(OSError, InputError):
        _write_report(published, replace(published.report, verified="failed", failure=cause, verification=None))
    note("verify", f"{published.path} holds the same engine, so it is now marked as failed")


def _write_report(bundle: Bundle, report: Report) -> None:
    from pipeline.report.page import write_page  # Jinja is slow to import, and a rerun does not need it

    write_json(bundle.path / REPORT_FILE, dump(report))
    write_page(bundle.path / PAGE_FILE, report, bundle.manifest)


def _finish(draft: _Draft, stamp: str, chosen: Chosen) -> Bundle:
    """Settles the verdict, and writes the report and then the manifest."""
    manifest, verification, gpu = draft.bundle.manifest, draft.report.verification, draft.compiled.gpu
    if verification:  # only passing clears a failure
        manifest = replace(manifest, verified="no" if verification.unverified_ops else verification.mode, failure=None)
    bundle = Bundle(draft.bundle.path, replace(manifest, fingerprint=stamp))
    cause = gpu if isinstance(gpu, str) else "the stage was not asked for"
    done = {"verify on a GPU": verification and verification.mode == "gpu", "profile": draft.report.profile}
    not_run = {stage: cause for stage, result in done.items() if not result}
    report = replace(draft.report, **manifest.summary(), not_run=not_run, backend_choice=chosen.record)
    _write_report(bundle, replace(report, config=_config(draft.compiled)))
    bundle.write_manifest()
    return bundle
