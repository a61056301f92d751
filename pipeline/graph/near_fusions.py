"""Finds the chains of ops that a fusion rule almost took, and why it did not."""

from collections.abc import Sequence

from pipeline.graph.fusions import RULES
from pipeline.graph.network import NearMiss, Network, Node
from pipeline.graph.rewriting import Rewrite, Rule, View, apply
from pipeline.ops.base import Op

LONG_CHAIN = 5
"""A rule that declines a shorter chain is only passing by."""


class _Watching(View):
    miss: tuple[Sequence[Node], str] | None = None

    def chain(self, first: Node, *kinds: type[Op]) -> list[Node]:
        if not (nodes := super().chain(first, *kinds)):
            self.miss = self._loosely(first, kinds) or self.miss
        elif len(nodes) >= LONG_CHAIN:
            x = self.tensors[first.inputs["x"]]
            self.miss = nodes, f"it has no kernel for these ops on {x.dtype} {x}, on the target GPU"
        return nodes

    def _loosely(self, first: Node, kinds: Sequence[type[Op]]) -> tuple[Sequence[Node], str] | None:
        """The chain, if only other users, conversions or native ops are in its way."""
        nodes, reasons = [first], []
        for kind in kinds[1:] if type(first.op) is kinds[0] else ():
            last = nodes[-1]
            users = self.users[last.outputs[0]]
            converted = [far for near in users if not near.covers for far in self.users[near.outputs[0]]]
            if not (after := next((user for user in (*users, *converted) if type(user.op) is kind), None)):
                return None
            nodes.append(after)
            if after in converted:
                reasons.append(f"{last.name} is {last.precision}, but {after.name} is {after.precision}")
            elif len(users) > 1 or last.outputs[0] in self.network.outputs:
                reasons.append(f"the result of {last.name} is used elsewhere too")
        native = [f"{node.name} is native" for node in nodes if node.impl != "plugin"]
        free = not any(node.parts or node.name in self.taken for node in nodes)
        return (nodes, [*native, *reasons][0]) if free and len(native) < len(nodes) and (native or reasons) else None


def near_fusions(network: Network, hopper: bool) -> list[NearMiss]:
    """`network` is lowered, but not fused."""
    found: list[NearMiss] = []

    def watched(rule: Rule) -> Rule:
        def run(view: View, node: Node) -> Rewrite | None:
            assert isinstance(view, _Watching)
            view.miss = None
            if not (rewrite := rule(view, node)) and view.miss:
                nodes, reason = view.miss
                found.append(NearMiss(" + ".join(part.op.op for part in nodes), node.name, reason))
            return rewrite

        return run

    for rule in RULES:
        network = apply(network, watched(rule), hopper, _Watching)
    return found
