"""The report as tables of text, for the terminal and the page alike."""

from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.base.errors import shortened
from pipeline.bundle.report import OpTime, Profile, Report, Verification

MAX_NAMES = 6


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    labels: int = 1
    """How many of the first columns are text. The rest are numbers."""


def shape_label(label: str | None, dims: Mapping[str, int]) -> str:
    return " ".join([label or "", *(f"{name}={value}" for name, value in dims.items())]).strip()


def verification_table(verification: Verification, backend: str) -> Table:
    how = f"{backend} on {verification.device}" if verification.mode == "gpu" else "simulated on the CPU"
    rows = [
        [
            shape_label(case.label, case.dims),
            name,
            f"{result.relative_error:.2e}",
            f"{result.limit:g}",
            f"{result.cosine:.7f}",
            f"{result.top1:.1%}" if result.top1 is not None else "-",
        ]
        for case in verification.cases
        for name, result in case.outputs.items()
    ]
    title = f"Against float32: {how}; {verification.data}"
    return Table(title, ["shape", "output", "relative error", "limit", "cosine", "same top-1"], rows, 2)


def latency_table(profile: Profile, sweep: bool = False) -> Table:
    """Returns the latency at each of the profiles' shapes and, with `sweep`, at the batch sizes between them."""
    named = [shape.dims for shape in profile.shapes]
    between = [point for point in profile.sweep if sweep and point.dims not in named]
    rows = [
        [
            shape_label(shape.label, shape.dims),
            f"{shape.median_ms:.3f}",
            f"{shape.p99_ms:.3f}",
            f"{shape.throughput_per_s:,.0f}",
            f"{shape.device_memory_bytes / 2**20:,.0f}",
        ]
        for shape in sorted([*profile.shapes, *between], key=lambda shape: shape.batch)
    ]
    title = f"Latency: {profile.backend} on {profile.device}; {profile.runs} runs"
    return Table(title, ["shape", "median ms", "p99 ms", "samples/s", "memory MiB"], rows)


def _floors(op: OpTime) -> list[str]:
    if not op.memory_floor_ms:
        return ["-"] * 3
    floors = op.memory_floor_ms, op.arithmetic_floor_ms or 0
    return [*(f"{1000 * floor:.1f}" for floor in floors), f"{op.ms / op.floor_ms:.1f}x"]


def op_table(profile: Profile, limit: int) -> Table:
    total = sum(op.ms for op in profile.ops) or 1
    ops = sorted(profile.ops, key=lambda op: -op.ms)[:limit]
    rows = [
        [op.name, op.op or "", op.precision or "", f"{1000 * op.ms:.1f}", f"{op.ms / total:.1%}", *_floors(op)]
        for op in ops
    ]
    title = f"The slowest {len(ops)} of {len(profile.ops)} ops" if len(ops) < len(profile.ops) else "Time per op"
    return Table(
        shape_label(f"{title}: {profile.backend}", profile.ops_dims),
        ["name", "op", "precision", "µs", "share", "memory floor", "arithmetic floor", "over floor"],
        rows,
        3,
    )


def remarks(report: Report) -> list[str]:
    """Returns what the tables do not show."""
    found = [f"failed verification: {report.failure}"] if report.failure else []
    if choice := report.backend_choice:
        outcomes = [
            f"{trial.backend} failed ({trial.failure})"
            if trial.ms is None
            else f"{trial.backend} took {trial.ms:.3f} ms"
            for trial in choice.trials
        ]
        found.append(f"backend: auto kept {report.backend}: {'; '.join(outcomes)}")
    if share := report.eight_bit_share:
        found.append(f"{share:.1%} of the products' arithmetic runs in 8 bits")
    for precision in sorted(set(report.raised.values())):
        names = [name for name, raised in report.raised.items() if raised == precision]
        shown = ", ".join(shortened(name, 60) for name in names[:MAX_NAMES])
        more = f" and {len(names) - MAX_NAMES} more" if len(names) > MAX_NAMES else ""
        found.append(f"raised to {precision} to meet the accuracy budget (see overrides.yaml): {shown}{more}")
    for shape in report.profile.shapes if report.profile else ():
        if twin := shape.fp16_median_ms:
            ratio = twin / shape.median_ms
            verdict = f"{ratio:.2f}x as fast as" if ratio > 1 else "SLOWER than"
            found.append(
                f"{shape_label(shape.label, shape.dims)}: 8 bits are {verdict} fp16, which takes {twin:.3f} ms"
            )
    if report.verification and (unverified := report.verification.unverified_ops):
        found.append(f"unverified, for want of a reference: {', '.join(unverified)}")
    if report.error_by_op and (failure := report.error_by_op.failure):
        found.append(f"not run: error by op ({failure})")
    return found + [f"not run: {stage} ({cause})" for stage, cause in report.not_run.items()]


def comparison_table(reports: Mapping[str, Report | str]) -> Table:
    """Returns a row per precision, with latency and memory at the opt shapes and the largest error at any shape."""
    rows = []
    for precision, report in reports.items():
        if isinstance(report, str):
            rows.append([precision, "failed verification", *"-" * 6])
            continue
        timed = report.profile.typical if report.profile else None
        errors = [result.relative_error for _, result in report.errors()]
        rows.append(
            [
                precision,
                f"{report.backend}, verified: {report.verified}",
                f"{timed.median_ms:.3f}" if timed else "not run",
                f"{timed.device_memory_bytes / 2**20:,.0f}" if timed else "not run",
                f"{report.size_bytes / 2**20:,.1f}",
                f"{max(errors):.2e}" if errors else "-",
                f"{report.eight_bit_share:.0%}",
                str(len(report.raised)),
            ]
        )
    columns = [
        "precision",
        "back end",
        "latency ms",
        "memory MiB",
        "size MiB",
        "relative error",
        "in 8 bits",
        "ops raised",
    ]
    return Table("Precisions side by side", columns, rows, 2)
