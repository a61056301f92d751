"""The command line. It parses arguments and prints."""

import contextlib
import errno
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import pipeline
from pipeline.errors import MachineError, PipelineError
from pipeline.report.progress import NoteHandler, logger

app = typer.Typer(
    help="One YAML file to a verified, profiled inference engine. A stage runs the stages before it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Config = Annotated[Path, typer.Argument(help="The YAML file.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Changes one key of the config.")]
Out = Annotated[Path | None, typer.Option(help="The bundle's folder.", show_default="build/NAME")]
Input = Annotated[Path, typer.Option("--input", help="An .npz file keyed by input name.")]
Output = Annotated[Path, typer.Option(help="The .npz file to write.")]


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    logger.handlers = [NoteHandler()]
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            yield
    except PipelineError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(error.exit_code) from None
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(MachineError.exit_code if error.errno in (errno.ENOSPC, errno.EDQUOT) else 1) from None


def _overrides(assignments: list[str] | None) -> dict[str, Any]:
    from pipeline.config.layers import parse_assignments

    return parse_assignments(assignments or [])


def _stage(goal: Any, config: Path, assignments: list[str] | None, out: Path | None) -> None:
    from pipeline.report.terminal import print_report
    from pipeline.stages.flow import run

    with _reporting():
        print_report(run(goal, config, _overrides(assignments), out))


@app.command()
def validate(config: Config, assignments: Set = None, out: Out = None) -> None:
    """Check the config and every shape in it. Compiles nothing, and needs no GPU."""
    with _reporting():
        network = pipeline.validate(config, _overrides(assignments)).network
        print(f"{config} is valid: {len(network.nodes)} ops")
        for side, specs in (("input", network.inputs), ("output", network.outputs)):
            for name, spec in specs.items():
                print(f"  {side} {name}: {spec.dtype} {spec}")


@app.command("compile")
def compile_(config: Config, assignments: Set = None, out: Out = None) -> None:
    """Choose the back end, and compile the plugins into the cache."""
    with _reporting():
        pipeline.compile(config, _overrides(assignments))


@app.command()
def build(config: Config, assignments: Set = None, out: Out = None) -> None:
    """Make the bundle, unverified."""
    _stage("build", config, assignments, out)


@app.command()
def verify(config: Config, assignments: Set = None, out: Out = None) -> None:
    """Compare the engine with the float32 reference, at its min, opt and max shapes."""
    _stage("verify", config, assignments, out)


@app.command()
def profile(config: Config, assignments: Set = None, out: Out = None) -> None:
    """Measure latency, throughput, memory and time per op. Needs a GPU."""
    _stage("profile", config, assignments, out)


@app.command()
def engine(config: Config, assignments: Set = None, out: Out = None) -> None:
    """Run every stage that this machine can."""
    _stage("engine", config, assignments, out)


@app.command()
def compare(
    config: Config,
    precision: Annotated[str, typer.Option(help="Separated by commas.")] = "fp16,int8,fp8",
    assignments: Set = None,
    out: Annotated[Path | None, typer.Option(help="Where the bundles go.", show_default="build/NAME-compare")] = None,
) -> None:
    """Build in several precisions, and show latency, memory, size and error side by side."""
    from pipeline.report.tables import comparison_table
    from pipeline.report.terminal import print_table
    from pipeline.stages.comparison import compare_precisions

    with _reporting():
        reports = compare_precisions(config, precision.split(","), _overrides(assignments), out)
        print_table(comparison_table(reports))
        if failures := [f"{name}: {report['failure']}" for name, report in reports.items() if "failure" in report]:
            raise pipeline.VerificationError("\n".join(failures))


@app.command("new-op")
def new_op(name: str, out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path()) -> None:
    """Write a working custom op to start from: its kernel, declaration and reference."""
    from pipeline.stages import scaffold

    with _reporting():
        files = scaffold.new_op(name, out)
        print(f"wrote {', '.join(map(str, files))}\nnext: trt-pipeline engine {files[0]}")


@app.command()
def reference(config: Config, inputs: Input, output: Output, assignments: Set = None) -> None:
    """Compute the outputs in float32, on the CPU."""
    from pipeline.arrays import read_npz, write_npz

    with _reporting():
        write_npz(output, pipeline.reference(config, read_npz(inputs), _overrides(assignments)))


@app.command()
def run(bundle: Annotated[Path, typer.Argument(help="The bundle's folder.")], inputs: Input, output: Output) -> None:
    """Run a built bundle on the GPU."""
    from pipeline.arrays import read_npz, write_npz
    from pipeline.stages.evaluate import run_bundle

    with _reporting():
        write_npz(output, run_bundle(bundle, read_npz(inputs)))
