"""`make bench`: prints a table with the worst results first, and writes it as JSON."""

import fnmatch
import itertools
import tempfile
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from pipeline.base.errors import MachineError
from pipeline.base.files import write_json
from pipeline.report.tables import Table
from pipeline.report.terminal import print_table
from pipeline.runtime.gpu import find_gpu

T = TypeVar("T")


def main(
    only: Annotated[str, typer.Option(help="Cases, groups or globs, as in 'swin-t/b32 swin-b'.")] = "",
    weights: Annotated[Path | None, typer.Option(help="A local copy of Swin-T's weights.")] = None,
    out: Path = Path("build/bench.json"),
) -> None:
    if isinstance(gpu := find_gpu(), str):
        typer.echo(f"error: cannot benchmark: {gpu}", err=True)
        raise typer.Exit(MachineError.exit_code)
    import torch

    from benchmarks import (
        attention,
        channels_last,
        convolutions,
        generated,
        host,
        layers,
        networks,
        ops,
        selection,
        swin,
    )

    patterns = [form for word in only.replace(",", " ").split() or ["*"] for form in (word, f"{word}[/-]*")]

    def chosen(cases: Iterable[T]) -> list[T]:
        return [case for case in cases if any(fnmatch.fnmatch(str(case), pattern) for pattern in patterns)]

    single_ops = [*attention.CASES, *convolutions.CASES, *selection.CASES, *ops.CASES]
    exported = [*generated.CASES, *channels_last.CASES, *layers.CASES]
    every_case = [*swin.CASES, *networks.CASES, *exported, *single_ops, *host.CASES]
    if not chosen(every_case):
        raise typer.BadParameter(f"'{only}' matches none of {', '.join(map(str, every_case))}")
    results = []
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for result in itertools.chain(
            host.run(chosen(host.CASES), Path(scratch), weights),
            swin.run(chosen(swin.CASES), Path(scratch), weights),
            networks.run(chosen(networks.CASES), Path(scratch)),
            generated.run(chosen(exported), Path(scratch)),
            ops.run(chosen(single_ops), Path(scratch)),
        ):
            results.append(result)
            rows = [asdict(result) | {"speedup": result.speedup} for result in results]
            write_json(out, {"device": gpu.name, "backend": "cuda", "torch": torch.__version__, "results": rows})
    cells = [
        [
            r.case,
            r.peer,
            f"{r.ms:.4f}",
            f"{r.peer_ms:.4f}",
            f"{r.speedup:.2f}x",
            f"{r.relative_error:.1e}",
            ", ".join(f"{value} {key}" for key, value in r.notes.items()),
        ]
        for r in sorted(results, key=lambda result: result.speedup)
    ]
    print_table(
        Table(f"The cuda back end on {gpu.name}", ["case", "peer", "ms", "peer ms", "speed", "error", ""], cells, 2)
    )


if __name__ == "__main__":
    typer.run(main)
