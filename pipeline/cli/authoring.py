"""The commands that help to write a config."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from pipeline.base.errors import InputError
from pipeline.cli.common import Config, Json, Set, app, reporting, settings_of


@app.command()
def init(
    model: Annotated[
        str, typer.Argument(help="An ONNX file, a checkpoint, a Hugging Face folder or hf://owner/model.")
    ],
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path(),
    like: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The Hugging Face model that a checkpoint was fine-tuned from.")
    ] = None,
    heads: Annotated[
        int | None, typer.Option(min=1, help="The number of heads, for a ViT with no config.json.")
    ] = None,
) -> None:
    """Write a config for an ONNX model, or for a Swin, ViT or ResNet checkpoint, named after it."""
    from pipeline.commands import initialize, initialize_checkpoint

    with reporting():
        if initialize_checkpoint.is_checkpoint(model):
            path, remark = initialize_checkpoint.init_checkpoint(model, out, like, heads)
        elif like or heads or model.startswith("hf://"):
            raise InputError("an ONNX model must be a local file, and takes neither --like nor --heads")
        else:
            path, remark = initialize.init(Path(model), out)
        print(*filter(None, [f"wrote {path}", remark, f"next: trt-pipeline engine {shlex.quote(str(path))}"]), sep="\n")


@app.command()
def explain(config: Config, assignments: Set = None, as_json: Json = False) -> None:
    """List each op with its shape, precision and implementation, what was fused, and what nearly was."""
    from pipeline.commands.explain import explain
    from pipeline.report.terminal import print_table

    with reporting(as_json) as emit:
        tables = explain(config, settings_of(config, assignments))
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
