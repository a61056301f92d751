"""The machinery of fusion: rules look at a node and its neighbours, and replace a chain of them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from pipeline.graph.network import Network, Node
from pipeline.ops.base import Kernel, Op
from pipeline.specs import Spec


class View:
    """A network as rules see it. They may add tensors."""

    def __init__(self, network: Network, hopper: bool) -> None:
        self.hopper = hopper
        """Whether the kernels that only Hopper runs are compiled in."""
        self.tensors: dict[str, Spec] = dict(network.tensors)
        self.network = replace(network, tensors=self.tensors)
        self.users: dict[str, list[Node]] = defaultdict(list)
        self.taken: set[str] = set()
        for node in network.nodes:
            for name in node.inputs.values():
                self.users[name].append(node)

    def chain(self, first: Node, *kinds: type[Op]) -> list[Node]:
        """Plugins of these kinds from `first` on, each the only user of the one before. Empty if there are none."""
        nodes: list[Node] = []
        node: Node | None = first
        for kind in kinds:
            if not (node and type(node.op) is kind and node.impl == "plugin") or node.parts or node.name in self.taken:
                return []
            nodes.append(node)
            users = self.users[node.outputs[0]]
            private = len(node.outputs) == len(users) == 1 and node.outputs[0] not in self.network.outputs
            node = users[0] if private else None
        return nodes


Rewrite: TypeAlias = tuple[Sequence[Node], Sequence[Node]]
"""The nodes to remove, and those that take the place of the last of them."""
Rule: TypeAlias = Callable[[View, Node], Rewrite | None]


def apply(network: Network, rule: Rule, hopper: bool, viewer: type[View] = View) -> Network:
    view = viewer(network, hopper)
    replacements: dict[str, Sequence[Node]] = {}
    for node in network.nodes:
        if rewrite := rule(view, node):
            old, new = rewrite
            view.taken.update(gone.name for gone in old)
            replacements |= {gone.name: [] for gone in old} | {old[-1].name: new}
    return replace(view.network, nodes=[new for node in network.nodes for new in replacements.get(node.name, [node])])


def covering(node: Node, *others: Node) -> Node:
    return replace(node, covers=tuple(dict.fromkeys(name for part in (node, *others) for name in part.covers)))


def fused(main: Node, parts: Sequence[Node], kernel: Kernel) -> Rewrite:
    """One node, named after `main`, that runs `parts` with `kernel`.

    Its slot `x` is the first part's. Slot s of part i is `i.s`, unless another part fills it.
    """
    inputs = {"x": parts[0].inputs["x"]}
    inner = {name for part in parts for name in part.outputs}
    for index, part in enumerate(parts):
        outer = {slot: name for slot, name in part.inputs.items() if name not in inner and (index, slot) != (0, "x")}
        inputs |= {f"{index}.{slot}": name for slot, name in outer.items()}
    node = replace(main, inputs=inputs, outputs=parts[-1].outputs, kernel=kernel, parts=tuple(parts))
    return parts, [covering(node, *parts)]
