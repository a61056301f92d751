"""Holds what every command shares: the app, the common options, and errors as exit codes."""

import contextlib
import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline import __version__
from pipeline.base.errors import ConfigError, PipelineError, needing_space
from pipeline.base.logging import NoteHandler, logger

app = typer.Typer(
    help="One YAML file to a verified, profiled inference engine. A stage runs the stages before it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="rich" if sys.stdout.isatty() and sys.stderr.isatty() else None,
)

Config = Annotated[Path, typer.Argument(help="The YAML file, or an ONNX file.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Changes one key of the config.")]
Out = Annotated[Path | None, typer.Option(help="The bundle's folder.", show_default="build/NAME")]
Input = Annotated[
    list[Path], typer.Option("--input", help="Photos or folders of them, an .npy file, or an .npz keyed by input name.")
]
Output = Annotated[Path | None, typer.Option(help="The .npz file to write.", show_default="print the results")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and send the text to standard error.")]


def _version(asked: bool) -> None:
    if asked:
        print(f"trt-pipeline {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    pass


def _failure(error: PipelineError) -> dict[str, Any]:
    found: dict[str, Any] = {"kind": type(error).__name__, "exit_code": error.exit_code, "message": str(error)}
    if isinstance(error, ConfigError):
        found["problems"] = [{**p.where._asdict(), "message": p.message, "op": p.op} for p in error.problems]
    return found


@contextlib.contextmanager
def reporting(as_json: bool = False) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Prints a command's notes and errors, and sets its exit code.

    It yields a function that adds keys to the object that `--json` prints. Their values may hold dataclasses.
    A failure is added as `error`.
    """
    handlers, level = logger.handlers, logger.level
    logger.handlers = [NoteHandler()]
    logger.setLevel(logging.INFO)
    result: dict[str, Any] = {}
    failure = None
    try:
        with (
            warnings.catch_warnings(),
            needing_space(),
            contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout),
        ):
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            yield result.update
    except BrokenPipeError:
        raise  # the reader has left, as `head` does; typer exits quietly
    except (PipelineError, OSError) as error:
        failure = error if isinstance(error, PipelineError) else PipelineError(error)
        print(f"error: {failure}", file=sys.stderr)
        result["error"] = _failure(failure)
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
    if as_json:
        from pipeline.bundle.records import dump

        print(json.dumps(dump(result), indent=1, allow_nan=False))
    if failure:
        raise typer.Exit(failure.exit_code)


def overrides_of(assignments: list[str] | None) -> dict[str, Any]:
    from pipeline.config.layers import parse_assignments

    return parse_assignments(assignments or [])


def settings_of(config: Path, assignments: list[str] | None) -> dict[str, Any]:
    """Returns the overrides for a command that may be given an ONNX file in place of a config."""
    from pipeline.commands.onnx_defaults import with_defaults

    return with_defaults(config, overrides_of(assignments))
