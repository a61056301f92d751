"""The commands that build a config, and run the result."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import pipeline
from pipeline.cli.common import Config, Input, Json, Out, Output, Set, app, overrides_of, reporting


def _stage(goal: Any, config: Path, assignments: list[str] | None, out: Path | None, as_json: bool) -> None:
    from pipeline.report.terminal import print_report
    from pipeline.stages.flow import run

    with reporting(as_json) as emit:
        bundle = run(goal, config, overrides_of(assignments), out)
        emit({"bundle": str(bundle.path), **bundle.report})
        print_report(bundle)


@app.command()
def validate(config: Config, assignments: Set = None, out: Out = None, as_json: Json = False) -> None:
    """Check the config and every shape in it. Compiles nothing, and needs no GPU."""
    with reporting(as_json) as emit:
        network = pipeline.validate(config, overrides_of(assignments)).network
        print(f"{config} is valid: {len(network.nodes)} ops")
        emit({"name": network.name, "ops": len(network.nodes)})
        for side, specs in (("input", network.inputs), ("output", network.outputs)):
            emit({f"{side}s": {name: spec.dump() for name, spec in specs.items()}})
            for name, spec in specs.items():
                print(f"  {side} {name}: {spec.dtype} {spec}")


@app.command("compile")
def compile_(config: Config, assignments: Set = None, out: Out = None, as_json: Json = False) -> None:
    """Choose the back end, and compile the plugins into the cache."""
    with reporting(as_json) as emit:
        compiled = pipeline.compile(config, overrides_of(assignments))
        plugins = sorted(map(str, compiled.libraries.values()))
        emit({"backend": compiled.backend, "architectures": compiled.target.architectures, "plugins": plugins})


@app.command()
def build(config: Config, assignments: Set = None, out: Out = None, as_json: Json = False) -> None:
    """Make the bundle, unverified."""
    _stage("build", config, assignments, out, as_json)


@app.command()
def verify(config: Config, assignments: Set = None, out: Out = None, as_json: Json = False) -> None:
    """Compare the engine with the float32 reference, at its min, opt and max shapes."""
    _stage("verify", config, assignments, out, as_json)


@app.command()
def profile(config: Config, assignments: Set = None, out: Out = None, as_json: Json = False) -> None:
    """Measure latency, throughput, memory and time per op. Needs a GPU."""
    _stage("profile", config, assignments, out, as_json)


@app.command()
def engine(config: Config, assignments: Set = None, out: Out = None, as_json: Json = False) -> None:
    """Run every stage that this machine can."""
    _stage("engine", config, assignments, out, as_json)


@app.command()
def compare(
    config: Config,
    precision: Annotated[str, typer.Option(help="Separated by commas.")] = "fp16,int8,fp8",
    assignments: Set = None,
    out: Annotated[Path | None, typer.Option(help="Where the bundles go.", show_default="build/NAME-compare")] = None,
    as_json: Json = False,
) -> None:
    """Build in several precisions, and show latency, memory, size and error side by side."""
    from pipeline.report.tables import comparison_table
    from pipeline.report.terminal import print_table
    from pipeline.stages.comparison import compare_precisions

    with reporting(as_json) as emit:
        reports = compare_precisions(config, precision.split(","), overrides_of(assignments), out)
        emit({"reports": reports})
        print_table(comparison_table(reports))
        if failures := [f"{name}: {report['failure']}" for name, report in reports.items() if "failure" in report]:
            raise pipeline.VerificationError("\n".join(failures))


@app.command()
def diff(
    a: Annotated[Path, typer.Argument(help="The baseline: a bundle, or its report.json.")],
    b: Annotated[Path, typer.Argument(help="The build to judge.")],
    check: Annotated[bool, typer.Option("--check", help="Exit with 1 if B has a regression.")] = False,
    max_latency: Annotated[float, typer.Option(metavar="PERCENT", help="How much slower B may be.")] = 8,
    max_memory: Annotated[float, typer.Option(metavar="PERCENT", help="How much more GPU memory it may take.")] = 5,
    max_error: Annotated[float, typer.Option(metavar="PERCENT", help="How much larger its error may be.")] = 25,
    as_json: Json = False,
) -> None:
    """Compare two builds: latency, memory, error, and what changed in the config and the ops."""
    from pipeline.report.diff import Allowance, diff_builds, diff_tables
    from pipeline.report.terminal import print_table

    with reporting(as_json) as emit:
        found = diff_builds(a, b, Allowance(max_latency, max_memory, max_error))
        emit(asdict(found))
        print(f"A: {a}\nB: {b}")
        for table in diff_tables(found):
            print_table(table)
        print(
            "", *found.remarks, *([f"regression: {text}" for text in found.regressions] or ["no regression"]), sep="\n"
        )
        if check and found.regressions:
            raise pipeline.PipelineError(f"{b} fails the check against {a}")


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
