"""The commands that run a network on the user's inputs."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.cli.common import Config, Input, Output, Set, app, overrides_of, reporting

if TYPE_CHECKING:
    from pipeline.commands.evaluate import Model


def _evaluate(model: "Model", inputs: list[Path], output: Path | None) -> None:
    import numpy as np

    from pipeline.base.arrays import check_replaceable, write_npz
    from pipeline.commands.predictions import described, printable

    if output:
        check_replaceable(output, inputs, model.signature.results)
    results, photos = model.on_files(inputs)
    if output:
        write_npz(output, ({"photos": np.array(list(map(str, photos)))} if photos else {}) | results)
    else:
        for line in described(model.classes, results, photos):
            print(printable(line).encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


@app.command()
def reference(config: Config, inputs: Input, output: Output = None, assignments: Set = None) -> None:
    """Compute the outputs in float32, on the CPU. Prints a classifier's top labels, or a summary of each output."""
    from pipeline.commands.evaluate import Model

    with reporting():
        _evaluate(Model.of_config(config, overrides_of(assignments)), inputs, output)


@app.command()
def run(
    bundle: Annotated[Path, typer.Argument(help="The bundle's folder.")], inputs: Input, output: Output = None
) -> None:
    """Run a built bundle on the GPU. Prints a classifier's top labels, or a summary of each output."""
    from pipeline.commands.evaluate import Model

    with reporting():
        _evaluate(Model.of_bundle(bundle), inputs, output)
