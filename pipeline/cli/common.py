"""What every command shares: the app, the common options, and errors as exit codes."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from pipeline.errors import PipelineError, needing_space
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
def reporting() -> Iterator[None]:
    logger.handlers = [NoteHandler()]
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(), needing_space():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            yield
    except PipelineError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(error.exit_code) from None
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


def overrides_of(assignments: list[str] | None) -> dict[str, Any]:
    from pipeline.config.layers import parse_assignments

    return parse_assignments(assignments or [])
