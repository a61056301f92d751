"""Expands blocks, repeats and conditions into a flat list of ops with full names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.base.errors import ConfigError, Problem, Where, suggest
from pipeline.config.fields import parse
from pipeline.config.schema import Block, BlockEntry, Choice, Entry, OpEntry
from pipeline.config.templates import Filler, layered, unquoted
from pipeline.config.tree import Map, Seq, gc_paused, locate

MAX_OPS = 50_000
MAX_NESTING = 16


@dataclass(frozen=True)
class FlatOp:
    """One op after expansion, with the full names of itself and its tensors."""

    name: str
    entry: OpEntry
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    inherited: Choice
    """The precision and implementation that the enclosing blocks set."""
    scope: Mapping[str, Any]
    tree: Map
    where: Where

    def at(self, *path: Any) -> Where:
        """Returns the place in the config of the key at `path` inside this op's entry."""
        return locate(self.tree, path, self.where)


@dataclass(frozen=True)
class _Frame:
    """The inside of one use of a block, or the top level."""

    scope: Mapping[str, Any]
    prefix: str = ""
    arguments: Mapping[str, str] = field(default_factory=dict)
    choice: Choice = field(default_factory=Choice)
    blocks: tuple[str, ...] = ()
    copies: int = 1
    """The number of uses that it counts as against MAX_OPS. The first of identical repeats counts for all of them."""

    def tensors(self, names: Sequence[str]) -> tuple[str, ...]:
        """Returns the full names of tensors that are named inside this frame."""
        return tuple(self.arguments.get(name, self.prefix + name) for name in names)


class Expander:
    """Expands a config's entries into `ops`, and adds their mistakes to the filler's problems."""

    def __init__(
        self, blocks: Mapping[str, tuple[Block, Map] | None], scope: Mapping[str, Any], filler: Filler
    ) -> None:
        self.blocks, self.scope, self.filler, self.problems = blocks, scope, filler, filler.problems
        self.ops: list[FlatOp] = []
        self.aliases: dict[str, tuple[str, Where]] = {}
        """Other names for tensors: the results of blocks and of skipped entries."""
        self.broken: set[str] = set()
        """The results of entries that have a mistake. Ops that read them report no further error."""
        self.entries = 0
        self._projected = 0
        """The number of entries expanded or known to follow, so that too many are refused before they are built."""

    @gc_paused()
    def expand(self, entries: Seq, inputs: Sequence[str]) -> None:
        self._entries(entries, _Frame(self.scope), tuple(inputs))

    def _entries(self, entries: Seq, frame: _Frame, previous: tuple[str, ...]) -> tuple[str, ...]:
        self.entries += len(entries)
        self._projected += len(entries) * frame.copies
        for index, tree in enumerate(entries):
            self._check_room(max(self.entries, self._projected), entries.places[index])
            previous = self._entry(tree, entries.places[index], frame, previous)
        return previous

    def _check_room(self, entries: int, where: Where) -> None:
        if entries > MAX_OPS:
            raise ConfigError(Problem(where, f"the config expands to more than {MAX_OPS:,} ops and blocks"))

    def _entry(self, tree: Any, where: Where, frame: _Frame, previous: tuple[str, ...]) -> tuple[str, ...]:
        is_block = isinstance(tree, Map) and "block" in tree
        head = tree
        if is_block and isinstance(tree.get("params"), Map):  # its params are filled once per repeat
            head = tree.only(tree.keys() - {"params"})
        before = len(self.problems)
        head = self.filler.fill(head, frame.scope, where)
        model: type[OpEntry | BlockEntry] = BlockEntry if is_block else OpEntry
        entry = parse(model, head, where, self.problems, frame.scope) if len(self.problems) == before else None
        if entry is None:
            named = (head.get("outputs") or head.get("name")) if isinstance(head, Map) else None
            return self._fail(frame.tensors([str(name) for name in (named if isinstance(named, list) else [named])]))
        inputs = previous if entry.inputs is None else frame.tensors(entry.inputs)
        self.filler.spend(len(inputs), where)
        outputs = tuple(frame.prefix + name for name in entry.outputs or [entry.name])
        if shadowed := frame.arguments.keys() & (entry.outputs or [entry.name]):
            self.problems.append(Problem(where, f"'{shadowed.pop()}' is already an input of the block; rename it"))
        if not entry.when:
            return self._alias(outputs, inputs[: len(outputs)], where)
        if isinstance(entry, BlockEntry):
            results = self._block(entry, tree, where, frame, inputs)
            return self._fail(outputs) if results is None else self._alias(outputs, results, where)
        self.ops.append(
            FlatOp(frame.prefix + entry.name, entry, inputs, outputs, frame.choice, frame.scope, head, where)
        )
        return outputs

    def _fail(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Marks these tensors as having a faulty definition, and returns them."""
        self.broken.update(names)
        return names

    def _alias(self, names: tuple[str, ...], tensors: tuple[str, ...], where: Where) -> tuple[str, ...]:
        if len(names) != len(tensors):
            self.problems.append(Problem(where, f"it has {len(tensors)} results, but `outputs` names {len(names)}"))
            return self._fail(names)
        for name, tensor in zip(names, tensors, strict=True):
            if name in self.aliases:
                self.problems.append(Problem(where, f"'{name}' is already defined at {self.aliases[name][1]}"))
            self.aliases[name] = (tensor, where)
        return names

    def _block(
        self, entry: BlockEntry, tree: Map, where: Where, frame: _Frame, inputs: tuple[str, ...]
    ) -> tuple[str, ...] | None:
        before = len(self.problems)
        at = tree.places["block"]
        if entry.block not in self.blocks:
            self.problems.append(Problem(at, f"unknown block '{entry.block}'; {suggest(entry.block, self.blocks)}"))
        elif entry.block in frame.blocks:
            self.problems.append(Problem(at, "a cycle: " + " -> ".join([*frame.blocks, entry.block])))
        elif len(frame.blocks) >= MAX_NESTING:
            self.problems.append(Problem(at, f"blocks nest more than {MAX_NESTING} deep"))
        if len(self.problems) > before or not (found := self.blocks[entry.block]):
            return None
        block, block_tree = found
        given = tree.get("params") or Map()
        for name in given.keys() - block.params.keys():
            message = f"block '{entry.block}' has no param '{name}'; {suggest(name, block.params)}"
            self.problems.append(Problem(given.places[name], message))
        for name in [name for name, default in block.params.items() if default is None and name not in given]:
            self.problems.append(Problem(where, f"block '{entry.block}' needs the param '{name}'"))
        times = 1 if entry.repeat is None else entry.repeat
        self._check_room(self._projected + times * frame.copies, tree.places.get("repeat", where))
        alike = times > 1 and not _mentions(given, entry.index)
        for index in range(times):
            self.filler.spend(len(inputs) + len(block.outputs or ()), where)
            if len(inputs) != len(block.inputs):
                message = f"block '{entry.block}' takes {len(block.inputs)} inputs, but gets {len(inputs)}"
                self.problems.append(Problem(where, message))
            name = frame.prefix + entry.name + ("" if entry.repeat is None else f".{index}")
            scope = self._scope(block_tree, given, layered({entry.index: index}, frame.scope), name)
            if len(self.problems) > before:
                return None
            arguments = dict(zip(block.inputs, inputs, strict=True))
            copies = frame.copies * ((times if index == 0 else 0) if alike else 1)
            choice = _inherit(entry, frame.choice)
            inner = _Frame(scope, f"{name}.", arguments, choice, (*frame.blocks, entry.block), copies)
            last = self._entries(block_tree["ops"], inner, inputs)
            results = inner.tensors(block.outputs) if block.outputs else last
            if entry.repeat is not None and len(results) == 1:
                self._alias((name,), results, where)
            # Each repeat takes the results of the one before; any further inputs stay as they are.
            inputs = results + inputs[len(results) :]
            before = len(self.problems)
        return inputs[: len(entry.outputs or [entry.name])] if entry.repeat == 0 else results

    def _scope(self, block: Map, given: Map, outer: Mapping[str, Any], name: str) -> Mapping[str, Any]:
        values = {key: unquoted(self.filler.fill(value, outer, given.places[key])) for key, value in given.items()}
        declared = block.get("params", Map())
        defaults = declared.only(key for key in declared if key not in given)
        return self.filler.params(defaults, layered(values | {"scope": name}, self.scope))


def _mentions(tree: Any, name: str) -> bool:
    if isinstance(tree, Map | Seq):
        return any(_mentions(value, name) for value in (tree.values() if isinstance(tree, Map) else tree))
    return isinstance(tree, str) and name in re.findall(r"\w+", tree)


def _inherit(entry: Entry, outer: Choice) -> Choice:
    if not entry.precision and not entry.impl:
        return outer
    return Choice.model_construct(precision=entry.precision or outer.precision, impl=entry.impl or outer.impl)
