"""The commands that build a config, and compare builds."""

from pathlib import Path
from typing import Annotated, Any

import typer

import pipeline
from pipeline.cli.common import Config, Json, Out, Set, app, overrides_of, reporting, settings_of


def _add_stage(goal: Any, description: str) -> None:
    @app.command(goal, help=description)
    def stage(config: Config, assignments: Set = None, out: Out = None, as_json: Json = False) -> None:
        from pipeline.bundle.records import dump
        from pipeline.report.terminal import print_report
        from pipeline.stages.flow import run

        with reporting(as_json) as emit:
            bundle = run(goal, config, settings_of(config, assignments), out)
            emit({"bundle": str(bundle.path), **dump(bundle.report)})
            print_report(bundle)


@app.command()
def validate(config: Config, assignments: Set = None, out: Out = None, as_json: Json = False) -> None:
    """Check the config and every shape in it. Compiles nothing, and needs no GPU."""
    with reporting(as_json) as emit:
        validated = pipeline.validate(config, overrides_of(assignments))
        network = validated.network
        print(f"{config} is valid: {len(network.nodes)} ops")
        outputs = network.signature.results
        emit({"name": network.name, "ops": len(network.nodes), "inputs": network.inputs, "outputs": outputs})
        for side, specs in (("input", network.inputs), ("output", outputs)):
            for name, spec in specs.items():
                bound = f", at most {network.outputs[name]}" if name in network.trimmed else ""
                print(f"  {side} {name}: {spec.dtype} {spec}{bound}")
        for backend, reason in validated.unfit_backends().items():
            print(f"the {backend} back end cannot build it: {reason}")


@app.command("compile")
def compile_(config: Config, assignments: Set = None, out: Out = None, as_json: Json = False) -> None:
    """Choose the back end, and compile the plugins into the cache."""
    with reporting(as_json) as emit:
        compiled = pipeline.compile(config, overrides_of(assignments))
        plugins = sorted(map(str, compiled.libraries.values()))
        emit({"backend": compiled.backend.name, "architectures": compiled.target.architectures, "plugins": plugins})


_add_stage("build", "Make the bundle, unverified.")
_add_stage("verify", "Compare the engine with the float32 reference, at its min, opt and max shapes and between them.")
_add_stage("profile", "Measure latency, throughput, memory and time per op. Needs a GPU.")
_add_stage("engine", "Run every stage that this machine can.")


@app.command()
def compare(
    config: Config,
    precision: Annotated[str, typer.Option(help="Separated by commas.")] = "fp16,int8,fp8",
    assignments: Set = None,
    out: Annotated[Path | None, typer.Option(help="Where the bundles go.", show_default="build/NAME-compare")] = None,
    as_json: Json = False,
) -> None:
    """Build in several precisions, and show latency, memory, size and error side by side."""
    from pipeline.commands.comparison import compare_precisions
    from pipeline.report.tables import comparison_table
    from pipeline.report.terminal import print_table

    with reporting(as_json) as emit:
        reports = compare_precisions(config, precision.split(","), settings_of(config, assignments), out)
        failures = {name: cause for name, cause in reports.items() if isinstance(cause, str)}
        emit({"reports": reports | {name: {"failure": cause} for name, cause in failures.items()}})
        print_table(comparison_table(reports))
        if failures:
            raise pipeline.VerificationError("\n".join(f"{name}: {cause}" for name, cause in failures.items()))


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
        emit(vars(found))
        print(f"A: {a}\nB: {b}")
        for table in diff_tables(found):
            print_table(table)
        print(
            "", *found.remarks, *([f"regression: {text}" for text in found.regressions] or ["no regression"]), sep="\n"
        )
        if check and found.regressions:
            raise pipeline.PipelineError(f"{b} fails the check against {a}")
