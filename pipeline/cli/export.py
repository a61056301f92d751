"""The commands that hand a bundle to a server, or to a C program."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli.common import app, reporting

export = typer.Typer(help="Write a bundle in the form that a server or a C program takes.", no_args_is_help=True)
app.add_typer(export, name="export")


@export.command()
def triton(
    bundle: Annotated[Path, typer.Argument(help="The bundle's folder.")],
    repository: Annotated[Path, typer.Argument(metavar="DIR", help="The model repository. It may hold other models.")],
    name: Annotated[str | None, typer.Option(help="The model's name.", show_default="the bundle's")] = None,
    instances: Annotated[int, typer.Option(help="How many copies of the model run on each GPU.")] = 1,
    python: Annotated[
        bool | None,
        typer.Option(
            help="Whether a standard TensorRT bundle uses Triton's Python back end.",
            show_default="if a dim has a multiple_of",
        ),
    ] = None,
    assume_independent: Annotated[
        bool, typer.Option("--assume-independent", help="Take it that custom ops treat each sample of a batch alone.")
    ] = False,
    cuda_graphs: Annotated[
        bool, typer.Option("--cuda-graphs", help="Turn on the CUDA graphs of Triton's TensorRT back end.")
    ] = False,
) -> None:
    """Write a model for Triton Inference Server, and the script that serves it."""
    from pipeline.serving.triton import export_triton

    with reporting():
        done = export_triton(bundle, repository, name, instances, python, assume_independent, cuda_graphs)
        print(f"wrote {done.model}, for Triton's {done.backend} back end")
        print(f"dynamic batching: {f'off; {done.unbatched}' if done.unbatched else f'up to {done.max_batch_size}'}")
        print(f"the server needs {done.needs}")
        print(f"to start tritonserver on it: sh {shlex.quote(str(done.script))}")


@export.command()
def c(
    bundle: Annotated[Path, typer.Argument(help="The folder of a cuda bundle.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to create.")],
) -> None:
    """Write a model that a C or C++ program can run, with the source of the C interface and an example."""
    from pipeline.serving.c_export import EXAMPLE_ARGUMENTS, export_c

    with reporting():
        export_c(bundle, folder)
        print(f"wrote {folder}")
        print(f"to compile the example: cd {shlex.quote(str(folder))} && nvcc {shlex.join(EXAMPLE_ARGUMENTS)}")
