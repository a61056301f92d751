"""Compares the reports of two builds, and judges whether the second is worse."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.base.errors import InputError, shortened
from pipeline.bundle.bundle import REPORT_FILE, read
from pipeline.bundle.manifest import TRUST
from pipeline.bundle.report import Latency, Profile, Report
from pipeline.report.tables import Table

# Differences below these are the timer's and float32's own noise.
LEAST_MS, LEAST_ERROR = 0.002, 1e-6


@dataclass(frozen=True)
class Allowance:
    """By how many percent each figure may grow."""

    latency: float
    memory: float
    error: float


@dataclass(frozen=True)
class Figure:
    name: str
    of: str
    unit: str
    before: float
    after: float
    regressed: bool = False


@dataclass(frozen=True)
class Change:
    """A value that differs between two builds. None stands for absent."""

    kind: str
    name: str
    before: Any
    after: Any


@dataclass
class Difference:
    figures: list[Figure] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    regressions: list[str] = field(default_factory=list)
    """A figure that only the first build has counts as a regression, so that missing data never passes the check."""
    remarks: list[str] = field(default_factory=list)

    def judge(
        self, name: str, of: str, unit: str, before: float, after: float, percent: float, least: float = 0
    ) -> None:
        regressed = after - before > max(before * percent / 100, least)
        self.figures.append(Figure(name, of, unit, before, after, regressed))
        if regressed:
            growth = f"from {before:.4g} to {after:.4g} {unit}".rstrip()
            self.regressions.append(f"{name} ({of}) went {growth}, and the limit is +{percent:g}%")


def _read(path: Path) -> Report:
    file = path / REPORT_FILE if path.is_dir() else path
    try:
        return read(Report, file)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}. Give a bundle, or its {REPORT_FILE}") from None


def _points(profile: Profile) -> dict[str, Latency]:
    points = [*profile.sweep, *profile.shapes]
    return {" ".join(f"{k}={v}" for k, v in sorted(p.dims.items())) or "static": p for p in points}


def _errors(report: Report) -> dict[str, float]:
    """Returns the largest relative error of each output."""
    errors: dict[str, float] = {}
    for name, found in report.errors():
        errors[name] = max(errors.get(name, 0), found.relative_error)
    return errors


def _facts(report: Report) -> dict[str, str]:
    device = {"device": report.profile.device} if report.profile else {}
    return {"backend": report.backend, "verified": report.verified, **device, **report.tools}


def _flat(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a config's values by the keys that `--set` takes."""
    if isinstance(tree, list) and tree and all(isinstance(item, dict) for item in tree):
        tree = {str(item.get("name", index)): item for index, item in enumerate(tree)}
    if isinstance(tree, dict) and tree:
        for key, value in tree.items():
            yield from _flat(value, f"{path}.{key}" if path else key)
    else:
        yield path, tree


def _changes(kind: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Change]:
    names = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    return [Change(kind, name, before.get(name), after.get(name)) for name in names]


def _speed(a: Report, b: Report, allowance: Allowance, found: Difference) -> None:
    if not a.profile:
        return found.remarks.append(f"speed is not compared: {'A was not' if b.profile else 'neither was'} profiled")
    if not b.profile:
        return found.regressions.append("speed cannot be compared: A was profiled, and B was not")
    if a.profile.device != b.profile.device:
        message = f"speed cannot be compared: A was timed on {a.profile.device}, and B on {b.profile.device}"
        return found.regressions.append(message)
    before, after = _points(a.profile), _points(b.profile)
    if not (shared := {shape: (before[shape], after[shape]) for shape in before if shape in after}):
        return found.regressions.append("speed cannot be compared: A and B were timed at no shape in common")
    if lost := [shape for shape in before if shape not in after]:
        found.remarks.append(f"B was not timed at {', '.join(lost)}")
    for shape, (old, new) in shared.items():
        found.judge("latency", shape, "ms", old.median_ms, new.median_ms, allowance.latency, LEAST_MS)
    for shape, (old, new) in shared.items():
        found.judge(
            "memory", shape, "MiB", old.device_memory_bytes / 2**20, new.device_memory_bytes / 2**20, allowance.memory
        )
    if a.profile.ops_dims == b.profile.ops_dims:
        stages: dict[str, list[float]] = {}
        for side, profile in enumerate((a.profile, b.profile)):
            for op in profile.ops:
                stages.setdefault(op.stage or "other", [0, 0])[side] += 1000 * op.ms
        found.figures += [Figure("time in stage", stage, "µs", old, new) for stage, (old, new) in stages.items()]
    return None


def _accuracy(a: Report, b: Report, allowance: Allowance, found: Difference) -> None:
    if TRUST.index(b.verified) < TRUST.index(a.verified):
        found.regressions.append(f"verified went from {a.verified} to {b.verified}")
    if a.verification and b.verification and a.verification.data != b.verification.data:
        found.remarks.append(f"A was verified on {a.verification.data}, and B on {b.verification.data}")
    before, after = _errors(a), _errors(b)
    if not before:
        found.remarks.append("error is not compared: A was not verified")
    for name, error in before.items():
        if name in after:
            found.judge("relative error", name, "", error, after[name], allowance.error, LEAST_ERROR)
        else:
            found.regressions.append(f"error cannot be compared: B has no verified output '{name}'")


def diff_builds(first: Path, second: Path, allowance: Allowance) -> Difference:
    """Compares two bundles, or their reports. Time in a stage and size are shown, and not judged."""
    for name, percent in vars(allowance).items():
        if not percent >= 0:
            raise InputError(f"--max-{name} must be a percentage, 0 or more; found {percent}")
    a, b, found = _read(first), _read(second), Difference()
    _speed(a, b, allowance, found)
    _accuracy(a, b, allowance, found)
    found.figures.append(Figure("size", "engine", "MiB", a.size_bytes / 2**20, b.size_bytes / 2**20))
    found.changes += _changes("build", _facts(a), _facts(b))
    found.changes += _changes("config", dict(_flat(a.config)), dict(_flat(b.config)))
    found.changes += _changes("op", *({op.name: f"{op.op} {op.precision} {op.impl}" for op in r.ops} for r in (a, b)))
    return found


def diff_tables(found: Difference) -> list[Table]:
    """Returns the tables of figures and of changes. Ops that changed in the same way share a row."""
    figures = [
        [
            f"{figure.name}, {figure.unit}".removesuffix(", "),
            figure.of,
            *(f"{value:.4g}" if value < 1000 else f"{value:,.0f}" for value in (figure.before, figure.after)),
            f"{figure.after / figure.before - 1:+.1%}" if figure.before else "-",
            "REGRESSION" * figure.regressed,
        ]
        for figure in found.figures
    ]
    groups: dict[tuple[str, ...], list[str]] = {}
    for change in found.changes:
        values = (
            "-" if v is None else v if isinstance(v, str) else json.dumps(v) for v in (change.before, change.after)
        )
        key = (change.kind, "" if change.kind == "op" else change.name, *(shortened(value, 60) for value in values))
        groups.setdefault(key, []).append(change.name)
    changes = [
        [kind, names[0] + f" and {len(names) - 1} more" * (len(names) > 1), before, after]
        for (kind, _, before, after), names in groups.items()
    ]
    tables = [
        Table("Figures", ["figure", "of", "A", "B", "change", ""], figures, 2),
        Table("What changed", ["in", "name", "A", "B"], changes, 4),
    ]
    return [table for table in tables if table.rows]
