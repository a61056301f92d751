"""The commands that build a config, and run the result."""

from pathlib import Path
from typing import Annotated, Any

import typer

import pipeline
from pipeline.cli.common import Config, Input, Out, Output, Set, app, overrides_of, reporting


def _stage(goal: Any, config: Path, assignments: list[str] | None, out: Path | None) -> None:
    from pipeline.report.terminal import print_report
    from pipeline.stages.flow import run

    with reporting():
        print_report(run(goal, config, overrides_of(assignments), out))


@app.command()
def validate(config: Config, assignments: Set = None, out: Out = None) -> None:
    """Check the config and every shape in it. Compiles nothing, and needs no GPU."""
    with reporting():
        network = pipeline.validate(config, overrides_of(assignments)).network
        print(f"{config} is valid: {len(network.nodes)} ops")
        for side, specs in (("input", network.inputs), ("output", network.outputs)):
            for name, spec in specs.items():
                print(f"  {side} {name}: {spec.dtype} {spec}")


@app.command("compile")
def compile_(config: Config, assignments: Set = None, out: Out = None) -> None:
    """Choose the back end, and compile the plugins into the cache."""
    with reporting():
        pipeline.compile(config, overrides_of(assignments))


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

    with reporting():
        reports = compare_precisions(config, precision.split(","), overrides_of(assignments), out)
        print_table(comparison_table(reports))
        if failures := [f"{name}: {report['failure']}" for name, report in reports.items() if "failure" in report]:
            raise pipeline.VerificationError("\n".join(failures))


@app.command()
def reference(config: Config, inputs: Input, output: Output, assignments: Set = None) -> None:
    """Compute the outputs in float32, on the CPU."""
    from pipeline.arrays import read_npz, write_npz

    with reporting():
        write_npz(output, pipeline.reference(config, read_npz(inputs), overrides_of(assignments)))


@app.command()
def run(bundle: Annotated[Path, typer.Argument(help="The bundle's folder.")], inputs: Input, output: Output) -> None:
    """Run a built bundle on the GPU."""
    from pipeline.arrays import read_npz, write_npz
    from pipeline.stages.evaluate import run_bundle

    with reporting():
        write_npz(output, run_bundle(bundle, read_npz(inputs)))
