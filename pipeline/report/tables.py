"""The report as tables of text, for the terminal and the page alike."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]
    labels: int = 1
    """How many of the first columns are text. The rest are numbers."""


def _shape(label: str, dims: Mapping[str, int]) -> str:
    return " ".join([label, *(f"{name}={value}" for name, value in dims.items())])


def verification_table(verification: Mapping[str, Any], backend: str) -> Table:
    how = f"{backend} on {verification['device']}" if verification["mode"] == "gpu" else "simulated on the CPU"
    rows = [
        [
            _shape(case["label"], case["dims"]),
            name,
            f"{result['relative_error']:.2e}",
            f"{result['cosine']:.7f}",
            f"{result['top1']:.1%}" if "top1" in result else "-",
        ]
        for case in verification["cases"]
        for name, result in case["outputs"].items()
    ]
    title = f"Against float32: {how}; {verification['data']}; error limit {verification['limits']['relative_error']:g}"
    return Table(title, ["shape", "output", "relative error", "cosine", "same top-1"], rows, 2)


def latency_table(profile: Mapping[str, Any]) -> Table:
    rows = [
        [
            _shape(shape["label"], shape["dims"]),
            f"{shape['median_ms']:.3f}",
            f"{shape['p99_ms']:.3f}",
            f"{shape['throughput_per_s']:,.0f}",
            f"{shape['device_memory_bytes'] / 2**20:,.0f}",
        ]
        for shape in profile["shapes"]
    ]
    title = f"Latency: {profile['backend']} on {profile['device']}; {profile['runs']} runs"
    return Table(title, ["shape", "median ms", "p99 ms", "samples/s", "memory MiB"], rows)


def op_table(profile: Mapping[str, Any], limit: int | None = None) -> Table:
    total = sum(op["ms"] for op in profile["ops"]) or 1
    ops = sorted(profile["ops"], key=lambda op: -op["ms"])[:limit] if limit else profile["ops"]
    rows = [
        [op["name"], op.get("op", ""), op.get("precision", ""), f"{1000 * op['ms']:.1f}", f"{op['ms'] / total:.1%}"]
        for op in ops
    ]
    title = f"The slowest {len(ops)} of {len(profile['ops'])} ops" if len(ops) < len(profile["ops"]) else "Time per op"
    return Table(
        _shape(f"{title}: {profile['backend']}", profile["ops_dims"]),
        ["name", "op", "precision", "µs", "share"],
        rows,
        3,
    )


def tables(report: Mapping[str, Any], op_limit: int | None = None) -> list[Table]:
    found = [verification_table(report["verification"], report["backend"])] if report["verification"] else []
    return found + (
        [latency_table(report["profile"]), op_table(report["profile"], op_limit)] if report["profile"] else []
    )
