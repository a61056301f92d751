"""Builds one config in several precisions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.base.errors import VerificationError
from pipeline.bundle.report import Report
from pipeline.stages.flow import run
from pipeline.stages.validate import validate


def compare_precisions(
    config: Path, precisions: Sequence[str], overrides: Mapping[str, Any], out: Path | None
) -> dict[str, Report | str]:
    """Returns each precision's report, or why it failed verification. The bundles stay, in `out`/PRECISION."""
    variants = [{**overrides, "precision": precision} for precision in precisions]
    configs = [validate(config, variant).config for variant in variants]
    reports: dict[str, Report | str] = {}
    for variant, checked in zip(variants, configs, strict=True):
        precision = checked.settings.precision
        folder = Path(out or Path("build", f"{checked.name}-compare"), precision)
        try:
            reports[precision] = run("engine", config, variant, folder).report
        except VerificationError as error:
            reports[precision] = str(error)
    return reports
