"""Notes from the stages go to the `pipeline` logger. Progress bars show only on a terminal."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator

logger = logging.getLogger("pipeline")


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), flush=True)


def note(stage: str, message: str) -> None:
    logger.info("%-9s%s", stage, message)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drops the notes of work that is done on the side."""
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


@contextlib.contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yields the function that advances the bar."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    columns = [SpinnerColumn(), "{task.description}", BarColumn(), *([MofNCompleteColumn()] if total else [])]
    with Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), transient=True) as bar:  # type: ignore[arg-type]
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)
