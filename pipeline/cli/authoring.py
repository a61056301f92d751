"""The commands that help to write a config."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli.common import Config, Json, Set, app, overrides_of, reporting


@app.command()
def init(
    model: Annotated[Path, typer.Argument(help="The ONNX file.")],
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path(),
) -> None:
    """Write a config for an ONNX model, named after it."""
    from pipeline.commands import initialize

    with reporting():
        path, remark = initialize.init(model, out)
        print(*filter(None, [f"wrote {path}", remark, f"next: trt-pipeline engine {shlex.quote(str(path))}"]), sep="\n")


@app.command()
def explain(config: Config, assignments: Set = None, as_json: Json = False) -> None:
    """List each op with its shape, precision and implementation, what was fused, and what nearly was."""
    from pipeline.commands.explain import explain
    from pipeline.report.terminal import print_table

    with reporting(as_json) as emit:
        tables = explain(config, overrides_of(assignments))
        emit({"tables": tables})
        for table in tables:
            print_table(table)


@app.command("new-op")
def new_op(name: str, out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path()) -> None:
    """Write a working custom op to start from: its kernel, declaration and reference."""
    from pipeline.commands import scaffold

    with reporting():
        files = scaffold.new_op(name, out)
        print(f"wrote {', '.join(map(str, files))}\nnext: trt-pipeline engine {files[0]}")
