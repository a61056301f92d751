"""The one rewriter, for recognition and for fusion. A rule is patterns, a check and a replacement."""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.base.dims import SizeError
from pipeline.ir.domain import ShapeError
from pipeline.ir.network import Namer, NearMatch, Network, Node
from pipeline.ir.tensor import Depends, Tensor


class PatternMismatch(Exception):
    """Nodes are almost a pattern. The message says how they differ, and `explain` shows it."""


def expect(condition: object, reason: str) -> None:
    if not condition:
        raise PatternMismatch(reason)


class Pattern:
    """A connected graph of ops, written as one assignment for each: `name="Op first second"`.

    An operand is the name of another entry, or else stands for any tensor. A name that occurs twice must be the same
    tensor, so patterns can branch and join. `A|B` takes either op, later operands may be left unnamed, and an op that
    is commutative matches in both orders. The search starts at the first entry, and each later one must touch one
    before it. Only the entry that no other reads may be used outside the pattern.
    """

    def __init__(self, **entries: str) -> None:
        words = {name: text.split() for name, text in entries.items()}
        self.entries = [(name, kinds.split("|"), operands) for name, (kinds, *operands) in words.items()]
        (self.last,) = entries.keys() - {operand for _, *operands in words.values() for operand in operands}


@dataclass(frozen=True)
class Match:
    """A match binds the names in a pattern to nodes and tensors. It iterates over the nodes in the pattern's order."""

    nodes: dict[str, Node] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    obstacle: str = ""
    """Why the nodes cannot be replaced, although they are wired as the pattern is."""

    def __getitem__(self, name: str) -> Node:
        return self.nodes[name]

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes.values())


@dataclass(frozen=True)
class Rule:
    name: str
    patterns: Sequence[Pattern]
    rewrite: Callable[[Any, Match], None]
    """Takes the rewriter and a match. It replaces the nodes, leaves them as they are, or raises PatternMismatch."""
    telltale: int | None = None
    """A partial match of at least this many entries is reported as a near match."""


class Rewriter:
    """A network that is being edited. It knows each tensor's producer and users."""

    def __init__(self, network: Network) -> None:
        self.network, self.domain = network, network.domain
        self.near_matches = list(network.near_matches)
        self.fresh = Namer(network.tensors)
        self._order: dict[Node, tuple[int, ...]] = {}
        self._producers: dict[Tensor, Node] = {}
        self._users: dict[Tensor, dict[Node, None]] = defaultdict(dict)
        self._link(network.nodes, ())

    def _link(self, nodes: Iterable[Node], place: tuple[int, ...]) -> None:
        for index, node in enumerate(nodes):
            self._order[node] = (*place, index)
            self._producers |= dict.fromkeys(node.outputs, node)
            for tensor in node.inputs.values():
                self._users[tensor][node] = None

    def replace(self, old: Iterable[Node], new: Iterable[Node]) -> None:
        """Puts the new nodes where the last old one was. They must make each old result that is still used."""
        places = []
        for node in dict.fromkeys(old):
            places.append(self._order.pop(node))
            for tensor in node.inputs.values():
                self._users[tensor].pop(node, None)
        self._link(new, max(places))

    def finish(self) -> Network:
        """Returns the edited network, without the nodes that no output needs."""
        return replace(self.network, nodes=self.nodes, near_matches=self.near_matches).yielding(self.network.outputs)

    def place(self, node: Node) -> tuple[int, ...]:
        """Returns a key that sorts the nodes in the order that they run."""
        return self._order[node]

    @property
    def nodes(self) -> list[Node]:
        return sorted(self._order, key=self.place)

    def producer(self, tensor: Tensor, *kinds: str) -> Node | None:
        """Returns the node that makes the tensor at run time. With `kinds`, it must be one of these ops."""
        node = None if tensor.known else self._producers.get(tensor)
        return node if node and (not kinds or node.is_a(*kinds)) else None

    def producers(self, tensors: Iterable[Tensor]) -> list[Node]:
        return [node for tensor in tensors if (node := self.producer(tensor))]

    def users(self, tensor: Tensor, *kinds: str) -> list[Node]:
        return [node for node in self._users[tensor] if not kinds or node.is_a(*kinds)]

    def only_user(self, tensor: Tensor, *kinds: str) -> Node | None:
        """Returns the node that reads the tensor, if nothing else does and it is no output."""
        private = len(self._users[tensor]) == 1 and tensor.name not in self.network.outputs
        return next(iter(self.users(tensor, *kinds)), None) if private else None

    def used_outside(self, nodes: Collection[Node], tensor: Tensor) -> bool:
        """Tells whether the tensor is an output, or any but these nodes read it."""
        return tensor.name in self.network.outputs or any(user not in nodes for user in self._users[tensor])

    def back(self, tensor: Tensor, *kinds: str) -> tuple[Tensor, list[Tensor]]:
        """Returns what `tensor` is made from by ops of these kinds, and the tensors on the way from there."""
        path = []
        while node := self.producer(tensor, *kinds):
            path.append(tensor)
            tensor = node.x
        return tensor, path[::-1]

    def onward(self, tensor: Tensor, *kinds: str) -> list[Tensor]:
        """Returns the results of ops of these kinds after `tensor`, while each is the only user of the one before."""
        path = []
        while (node := self.only_user(tensor, *kinds)) and node.x is tensor:
            path.append(tensor := node.result)
        return path

    def expect_private(self, nodes: Sequence[Node], *results: Tensor) -> None:
        """Raises PatternMismatch if anything but these nodes reads what they make, apart from `results`."""
        inside = set(nodes)
        for node in nodes:
            for tensor in [tensor for tensor in node.outputs if tensor not in results]:
                subject = f"the result of {node.name or tensor.name}"
                copies = [tensor, *(user.result for user in self._users[tensor] if user.serves)]
                output = any(copy.name in self.network.outputs for copy in copies)
                expect(not output, f"{subject} is used elsewhere too: it is an output of the model")
                for user in self._users[tensor]:
                    expect(user in inside, f"{subject} is used elsewhere too, by {user.serves or user.name}")

    def eligible(self, match: Match) -> bool:
        """Tells whether any rule may replace these nodes. It may also raise PatternMismatch."""
        return True

    def _bound(self, match: Match, name: str, node: Node, operands: Sequence[str]) -> Iterator[Match]:
        """Yields the match with this node added, for each order of its operands that agrees with the match so far."""
        given = list(node.inputs.values())
        for order in (given, given[::-1]) if node.op.commutative and len(given) == 2 else (given,):
            tensors, obstacle, agrees = dict(match.tensors), match.obstacle, len(operands) <= len(order)
            for key, tensor in zip([name, *operands], [node.result, *order], strict=False):
                first = tensors.setdefault(key, tensor)
                agrees &= first.original is tensor.original and first.axes == tensor.axes
                if first is not tensor and not obstacle:
                    obstacle = f"{first.original.name} is {first.spec.dtype}, but {node.name} takes {tensor.spec.dtype}"
            if agrees:
                yield Match({**match.nodes, name: node}, tensors, obstacle)

    def _neighbours(self, match: Match, name: str, operands: Sequence[str]) -> list[Node]:
        if name in match.tensors:
            return self.producers([match.tensors[name]])
        made = [key for key in operands if key in match.nodes] or [key for key in operands if key in match.tensors]
        users = self.users(match.tensors[made[0]])
        # Looking past a conversion finds the ops that only their precisions keep apart.
        return users + [far for near in users if near.serves for far in self.users(near.result)]

    def _search(self, pattern: Pattern, anchor: Node) -> tuple[list[Match], bool]:
        """Returns the longest matches that start at `anchor`, and whether they are whole."""
        matches = [Match()]
        for name, kinds, operands in pattern.entries:
            longer = [
                found
                for match in matches
                for node in (self._neighbours(match, name, operands) if match.nodes else [anchor])
                if node.is_a(*kinds) and not node.parts and node not in match
                for found in self._bound(match, name, node, operands)
            ]
            if not longer:
                return matches, False
            matches = longer
        return matches, True

    def _try(self, rule: Rule, anchor: Node) -> NearMatch | None:
        """Offers each match to the rule until it replaces one. Otherwise returns the nearest match, if there is one."""
        misses, partial = [], None
        for pattern in rule.patterns:
            matches, whole = self._search(pattern, anchor)
            if not whole and rule.telltale and len(matches[0].nodes) >= rule.telltale:
                partial = NearMatch(rule.name, anchor.name, "its nodes are wired another way")
            for match in matches if whole else ():
                nodes = list(match)
                try:
                    if self.eligible(match):
                        expect(not match.obstacle, match.obstacle)
                        self.expect_private(nodes, *match[pattern.last].outputs)
                        rule.rewrite(self, match)
                except (PatternMismatch, ShapeError, SizeError) as mismatch:
                    name = rule.name or " + ".join(node.op.op for node in nodes)
                    misses.append(NearMatch(name, anchor.name, str(mismatch)))
                if anchor not in self._order:
                    return None
        return misses[0] if misses else partial

    def apply(self, rule: Rule) -> None:
        """Tries the rule, in order, at each node that works on the inputs' data and could start one of its patterns."""
        kinds = {kind for pattern in rule.patterns for kind in pattern.entries[0][1]}
        anchors = [node for node in self._order if node.is_a(*kinds) and node.result.depends == Depends.DATA]
        for node in sorted(anchors, key=self.place):
            if node in self._order and (near := self._try(rule, node)):
                self.near_matches.append(near)


def rule(*patterns: Pattern, name: str = "", telltale: int | None = None) -> Callable[[Callable[..., None]], Rule]:
    """Makes a rule of the function that it decorates. Without a `name`, a near match lists its ops."""
    return functools.partial(Rule, name, patterns, telltale=telltale)
