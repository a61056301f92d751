"""Notes from the stages go to the `pipeline` logger. Long work shows a bar, or a line now and then if piped."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

logger = logging.getLogger("pipeline")
LINE_SECONDS = 10
_running: list[object] = []
"""The tasks in progress, the innermost last."""


class NoteHandler(logging.Handler):
    """Prints each record's message to whatever standard output is at that moment."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), flush=True)


def note(stage: str, message: str) -> None:
    """Logs one line for the user, labelled with its stage."""
    logger.info("%-9s%s", stage, message)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences the `pipeline` logger, for auxiliary work whose notes would confuse the user."""
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


@contextlib.contextmanager
def _lines(description: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Prints a line to standard error every LINE_SECONDS, while no task inside this one runs."""
    ended, started, done = threading.Event(), time.monotonic(), 0

    def advance() -> None:
        nonlocal done
        done += 1

    def report() -> None:
        while not ended.wait(LINE_SECONDS):
            if _running[-1:] == [ended]:
                count = f"{done} of {total}, " if total else f"{done} done, " if done else ""
                print(f"{'':9}{description}: {count}{time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)

    _running.append(ended)
    if logger.getEffectiveLevel() <= logging.INFO:
        threading.Thread(target=report, daemon=True).start()
    try:
        yield advance
    finally:
        ended.set()
        _running.remove(ended)


@contextlib.contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Shows the progress of a task on standard error, and yields the function that advances it by one step."""
    if not sys.stderr.isatty():
        with _lines(description, total) as advance:
            yield advance
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    columns = [SpinnerColumn(), "{task.description}", BarColumn(), *([MofNCompleteColumn()] if total else [])]
    with Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), transient=True) as bar:  # type: ignore[arg-type]
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)
