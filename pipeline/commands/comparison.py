"""Builds one config in several precisions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import VerificationError
from pipeline.stages.flow import run
from pipeline.stages.validate import validate


def compare_precisions(
    config: str | Path,
    precisions: Sequence[str],
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
) -> dict[str, dict[str, Any]]:
    """Each precision's report, or its `failure`. The bundles stay, in `out`/PRECISION."""
    variants = [{**(overrides or {}), "precision": precision} for precision in precisions]
    configs = [validate(config, variant).config for variant in variants]
    reports: dict[str, dict[str, Any]] = {}
    for variant, checked in zip(variants, configs, strict=True):
        precision = checked.settings.precision
        try:
            bundle = run("engine", config, variant, Path(out or Path("build", f"{checked.name}-compare"), precision))
        except VerificationError as error:
            reports[precision] = {"failure": str(error)}
            continue
        reports[precision] = bundle.report
    return reports
