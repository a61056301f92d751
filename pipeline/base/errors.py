"""The errors that users see. Each kind has its own exit code."""

import contextlib
import difflib
import errno
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

MAX_MISTAKES = 100


class PipelineError(Exception):
    """A failure that is explained by its message alone."""

    exit_code = 1


class InputError(PipelineError, ValueError):
    """A bad config, data file, bundle or call."""

    exit_code = 2


class MachineError(PipelineError):
    """The machine lacks something: a GPU, a compiler, a package, memory."""

    exit_code = 3


class VerificationError(PipelineError):
    """The engine disagrees with the float32 reference."""

    exit_code = 4


@contextlib.contextmanager
def needing_space() -> Iterator[None]:
    """Turns a full disk, or a lack of memory, into a MachineError."""
    try:
        yield
    except MemoryError as error:
        raise MachineError(
            f"out of memory: {str(error) or 'an allocation failed'}. Lower the max of the dims"
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        advice = "Free some space for the output, the cache (TRT_PIPELINE_CACHE) and temporary files (TMPDIR)"
        raise MachineError(f"out of disk space: {error}. {advice}") from None


def shortened(text: str, length: int = 200) -> str:
    """Returns `text`, with its middle replaced by dots if it is longer than `length`."""
    return text if len(text) <= length else f"{text[: length // 2]}...{text[-length // 2 :]}"


class Where(NamedTuple):
    """A place in a config. Line 0 stands for a value that came from `--set`."""

    file: str
    line: int = 0
    key: str = ""

    def child(self, key: object) -> "Where":
        return Where(self.file, self.line, shortened(f"{self.key}.{key}" if self.key else str(key)))

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {self.key}" if self.key else place


@dataclass(frozen=True)
class Problem:
    """One mistake in a config, with the op that it concerns, if any."""

    where: Where
    message: str
    op: str = ""


class ConfigError(InputError):
    """The mistakes found in a config. A mistake in a repeated block is listed once."""

    def __init__(self, *problems: Problem) -> None:
        self.problems = problems
        groups: dict[tuple[Where, str], list[str]] = {}
        for problem in sorted(problems, key=lambda p: (p.where.file, p.where.line)):
            groups.setdefault((problem.where, problem.message), []).append(problem.op)
        lines = [f"{where}: {shortened(text, 2000)}{_in_ops(ops)}" for (where, text), ops in groups.items()]
        heading = f"{'the first ' if len(lines) == MAX_MISTAKES else ''}{len(lines)} mistakes in the config"
        super().__init__("\n".join(lines if len(lines) == 1 else [heading, *lines]))


class Problems(list[Problem]):
    """A list that raises ConfigError at MAX_MISTAKES distinct problems, since each can cost a search for a hint."""

    def __init__(self) -> None:
        super().__init__()
        self._different: set[tuple[Where, str]] = set()

    def append(self, problem: Problem) -> None:
        super().append(problem)
        self._different.add((problem.where, problem.message))
        if len(self._different) >= MAX_MISTAKES:
            raise ConfigError(*self)


def _in_ops(ops: list[str]) -> str:
    if not ops[0]:
        return ""
    return f" (op {ops[0]})" if len(ops) == 1 else f" (op {ops[0]} and {len(ops) - 1} more)"


def suggest(word: object, choices: Iterable[object]) -> str:
    """Returns a hint for an error message: the nearest valid choice, or a list of choices if none is near."""
    names = {str(choice).lower(): str(choice) for choice in itertools.islice(choices, 2000)}
    if near := difflib.get_close_matches(str(word)[:200].lower(), names, n=1):
        return f"did you mean '{names[near[0]]}'?"
    if not names:
        return "there are none"
    shown = list(names.values())
    return "choose from " + ", ".join(shown[:24]) + (", ..." if len(shown) > 24 else "")
