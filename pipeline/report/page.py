"""Writes report.html, one page that needs nothing else and runs no script."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import yaml

from pipeline.base.files import write_atomically
from pipeline.bundle.manifest import ImplSearch, Manifest
from pipeline.bundle.report import Latency, OpError, OpTime, Report
from pipeline.report.charts import Chart, Point, Tick, line_chart
from pipeline.report.tables import Table, latency_table, remarks, shape_label, verification_table


@dataclass
class Share:
    """The time of a kernel, or of a group of them."""

    name: str
    kernels: int = 0
    ms: float = 0
    floor_ms: float = 0


def shares(ops: Iterable[OpTime], key: str) -> list[Share]:
    """Groups the ops by a field, in the order that they first run. An op without that field goes under `other`."""
    found: dict[str, Share] = {}
    for op in ops:
        share = found.setdefault(name := getattr(op, key) or "other", Share(name))
        share.kernels, share.ms, share.floor_ms = share.kernels + 1, share.ms + op.ms, share.floor_ms + op.floor_ms
    return list(found.values())


def _headlines(report: Report) -> list[tuple[str, str, str]]:
    """Returns the page's first figures, each with its unit and what it is."""
    found = []
    if profile := report.profile:
        typical = profile.typical
        peak = max(profile.sweep or [typical], key=lambda point: point.throughput_per_s)
        at, peak_at = (shape_label("at", point.dims) if point.dims else "" for point in (typical, peak))
        found += [
            (f"{typical.median_ms:.3f}", "ms", f"latency {at}"),
            (f"{peak.throughput_per_s:,.0f}", "samples/s", f"throughput {peak_at}"),
            (f"{typical.device_memory_bytes / 2**20:,.0f}", "MiB", f"GPU memory {at}"),
        ]
    if errors := [result for _, result in report.errors()]:
        worst = max(errors, key=lambda result: result.relative_error)
        found.append((f"{worst.relative_error:.1e}", "", f"relative error; limit {worst.limit:g}"))
    return found


def _sweep_charts(sweep: Sequence[Latency]) -> list[Chart]:
    keys = {"this build": "median_ms"} | ({"the same in fp16": "fp16_median_ms"} if sweep[0].fp16_median_ms else {})
    latency, throughput = {}, {}
    for name, key in keys.items():
        times = [(point.batch, getattr(point, key), 1000 * point.batch / getattr(point, key)) for point in sweep]
        latency[name] = [Point(batch, ms, f"batch {batch}: {ms:.3f} ms") for batch, ms, _ in times]
        throughput[name] = [Point(batch, rate, f"batch {batch}: {rate:,.0f} samples/s") for batch, _, rate in times]
    ticks = [Tick(point.batch, str(point.batch)) for point in sweep]
    charts = {"Median latency, ms, by batch size": latency, "Samples per second, by batch size": throughput}
    return [line_chart(title, lines, ticks, 440, "x") for title, lines in charts.items()]


def _error_chart(ops: Sequence[OpError]) -> Chart | None:
    """Returns the chart of error by op. Its logarithmic axis leaves out errors that are 0 or not finite."""
    points = [
        Point(index, op.relative_error, f"{op.name} ({op.op}): {op.relative_error:.2e}")
        for index, op in enumerate(ops)
        if op.relative_error
    ]
    if len(points) < 2:
        return None
    runs = [(stage, [int(p.x) for p in run]) for stage, run in itertools.groupby(points, lambda p: ops[int(p.x)].stage)]
    ticks = [Tick((run[0] + run[-1]) / 2, stage[-16:]) for stage, run in runs if len(run) * 25 >= len(points)]
    return line_chart("Relative error of each result, in running order", {"error": points}, ticks, 900, "y")


def _error_table(ops: Sequence[OpError]) -> Table:
    errors = [math.inf if op.relative_error is None else op.relative_error for op in ops]
    rows = [[op.name, op.op, op.precision, f"{error:.2e}"] for op, error in zip(ops, errors, strict=True)]
    return Table(f"The error of {len(ops)} results", ["name", "op", "precision", "relative error"], rows, 3)


def _built_tables(report: Report) -> tuple[Table, Table]:
    counts = Counter((op.op, op.precision, op.impl) for op in report.ops)
    summary = [[*kind, str(count)] for kind, count in counts.most_common()]
    rows = [[op.name, op.op, op.precision, op.impl, op.fused_into or ""] for op in report.ops]
    return (
        Table("By kind", ["op", "precision", "impl", "count"], summary, 3),
        Table(f"All {len(rows)} ops", ["name", "op", "precision", "impl", "fused into"], rows, 5),
    )


def _search_table(search: ImplSearch) -> Table:
    rows = [
        [
            trial.label + " (kept)" * (trial.label == search.kept),
            ", ".join(kind for kind, impl in trial.families.items() if impl != "native") or "none",
            trial.outcome,
        ]
        for trial in search.trials
    ]
    return Table("How impl: auto was settled", ["engine", "plugins", "outcome"], rows, 3)


def write_page(path: Path, report: Report, manifest: Manifest) -> None:
    profile, verification = report.profile, report.verification
    traced = report.error_by_op.ops if report.error_by_op else []
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.get_template("page.html").render(
        report=report,
        manifest=manifest,
        profile=profile,
        shape_label=shape_label,
        shares=shares,
        headlines=_headlines(report),
        remarks=remarks(report),
        sweep_charts=profile and profile.sweep and _sweep_charts(profile.sweep),
        latency=profile and latency_table(profile, sweep=True),
        checked=verification and verification.cases and verification_table(verification, report.backend),
        error_chart=_error_chart(traced),
        errors=_error_table(traced),
        built=_built_tables(report),
        search=report.impl_search and _search_table(report.impl_search),
        config=yaml.dump(
            report.config,
            Dumper=yaml.CSafeDumper,
            sort_keys=False,
            default_flow_style=None,
            allow_unicode=True,
            width=110,
        ),
    )
    write_atomically(path, page.encode())
