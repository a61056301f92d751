"""The commands that set a user up: `doctor`, `examples` and `schema`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from pipeline.base.errors import MachineError
from pipeline.cli.common import Json, app, reporting


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check the driver, GPU, nvcc and TensorRT, and say what to do about each."""
    from pipeline.commands.doctor import examine

    with reporting(as_json) as emit:
        findings, backends = examine()
        emit({"checks": findings, "backends": backends})
        for finding in findings:
            print(f"{'ok' if finding.ok else 'no':4}{finding.name:18}{finding.found}")
            if finding.fix:
                print(f"{'':22}{finding.fix}")
        print()
        for name, can in backends.items():
            print(f"back end {name}: {can}")
        if not any(can.builds for can in backends.values()):
            raise MachineError("no back end can build here")


@app.command()
def examples(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where they go.")] = Path("configs")) -> None:
    """Copy the shipped configs into a folder. No file is overwritten."""
    from pipeline.commands.examples import copy_examples

    with reporting():
        written = copy_examples(folder)
        print(f"wrote {len(written)} files in {folder}")
        print(f"next: trt-pipeline engine {shlex.quote(str(folder / 'swin.yaml'))}")


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for completion in an editor."""
    from pipeline.commands.json_schema import schema_text

    print(schema_text(), end="")
