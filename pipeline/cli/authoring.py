"""The commands that help to write a config."""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli.common import app, reporting


@app.command("new-op")
def new_op(name: str, out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path()) -> None:
    """Write a working custom op to start from: its kernel, declaration and reference."""
    from pipeline.stages import scaffold

    with reporting():
        files = scaffold.new_op(name, out)
        print(f"wrote {', '.join(map(str, files))}\nnext: trt-pipeline engine {files[0]}")
