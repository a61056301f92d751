"""The statements of a generated kernel, in static single assignment form.

Every statement is pure. So an expression is computed once, in the outermost loop that has its operands, and one that
no result needs is left out. Sizes and numbers are parameters, so layers that differ only in those share a library.
"""

import contextlib
import itertools
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any

NAME = re.compile(r"\bv\d+")
"""Variables and parameters are all named like this, which is how an expression's operands are found."""


@dataclass(eq=False)
class Block:
    """The body of the kernel, or of a loop in it."""

    depth: int
    runs: int
    """How often it runs in one launch at the largest shapes."""
    statements: dict[str, str] = field(default_factory=dict)
    """The text that defines each variable, in order."""

    def render(self, ending: str) -> str:
        """Returns, in braces, the statements that `ending` needs and then `ending` itself."""
        needed, lines = set(NAME.findall(ending)), [ending]
        for name, text in reversed(self.statements.items()):
            if name in needed:
                needed.update(NAME.findall(text))
                lines.append(text)
        return "{\n" + indent("\n".join(reversed(lines)), "  ") + "\n}"


@dataclass(frozen=True)
class Parameter:
    """A value that the kernel gets at launch: a tensor's address, or else an attribute."""

    type: str
    value: Any


class Program:
    def __init__(self, runs: int) -> None:
        self.body = Block(0, runs)
        self.parameters: dict[str, Parameter] = {}
        self._open = [self.body]
        self._homes: dict[str, Block] = {}
        self._known: dict[Hashable, str] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._homes)

    def declare(self, block: Block) -> str:
        """Returns a new name for something that `block` defines."""
        name = f"v{next(self._numbers)}"
        self._homes[name] = block
        return name

    def parameter(self, type: str, value: Hashable) -> str:
        if (key := Parameter(type, value)) not in self._known:
            self._known[key] = self.declare(self.body)
            self.parameters[self._known[key]] = key
        return self._known[key]

    def home(self, text: str) -> Block:
        """Returns the outermost open block in which every name in `text` has a value."""
        blocks = (self._homes[name] for name in NAME.findall(text))
        return max((block for block in blocks if block in self._open), key=lambda b: b.depth, default=self.body)

    def let(self, expression: str, type: str = "auto") -> str:
        """Returns the name of a variable that holds the expression, converted to `type`."""
        if (key := (expression, type)) not in self._known:
            block = self.home(expression)
            self._known[key] = name = self.declare(block)
            block.statements[name] = f"const {type} {name} = {expression};"
        return self._known[key]

    @contextlib.contextmanager
    def loop(self, count: int, within: Block | None = None) -> Iterator[tuple[str, Block]]:
        """Opens a block that runs `count` times for each run of `within`, and yields its loop variable too."""
        block = Block(len(self._open), (self._open[-1] if within is None else within).runs * count)
        self._open.append(block)
        yield self.declare(block), block
        self._open.pop()
