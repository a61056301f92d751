"""Gives a generated kernel to each plugin that has a formula, and lets connected ones share a kernel."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.ir import Network, Node, PatternMismatch, Rewriter, SizeError, Tensor, expect, volume
from pipeline.ir.formulas.source import generate
from pipeline.passes.fusing import covering, with_exact_numbers

MAX_NODES = 64


@dataclass(frozen=True, eq=False)
class Region:
    """A region is nodes that run as one, in the place of the last of them."""

    nodes: Sequence[Node]
    fused: Node | None = None


class _Grower:
    """Grows the regions backwards, from each node to the regions that read its result."""

    def __init__(self, network: Network) -> None:
        self.graph, self.network = Rewriter(network), network
        self.regions: dict[Node, Region] = {}
        self._places = {node: place for place, node in enumerate(network.nodes)}

    def _place(self, node: Node) -> int:
        return self._places[self.regions[node].nodes[-1] if node in self.regions else node]

    def _results(self, nodes: Sequence[Node]) -> list[Tensor]:
        """Returns the results that are used elsewhere. Raises PatternMismatch unless one launch can write them."""
        results = []
        for tensor in [tensor for node in nodes for tensor in node.outputs]:
            others = [user for user in self.graph.users(tensor) if user not in nodes]
            if others or tensor.name in self.network.outputs:
                expect(all(self._place(user) > self._places[nodes[-1]] for user in others), "it is needed earlier")
                same = self.network.domain.same(volume(tensor.shape), volume(nodes[-1].result.shape))
                expect(same, "the results differ in size")
                results.append(tensor)
        return results

    def fused(self, nodes: Sequence[Node], results: Sequence[Tensor]) -> Node:
        """Returns one node that does the work of these. It is named after the last that is more than a conversion."""
        parts = tuple(with_exact_numbers(part) for node in nodes for part in node.parts or [node])
        inner = {tensor for part in parts for tensor in part.outputs}
        slots = {t: f"{i}.{s}" for i, part in enumerate(parts) for s, t in part.inputs.items() if t not in inner}
        kernel = generate(parts, results, slots, self.network.domain)
        main = max(reversed(nodes), key=lambda node: (bool(node.covers), not node.op.reshapes))
        inputs = {slot: tensor for tensor, slot in slots.items()}
        return covering(replace(main, inputs=inputs, outputs=tuple(results), kernel=kernel, parts=parts), *nodes)

    def add(self, node: Node, fusion: bool) -> None:
        """Adds a node to all the regions that read it, or else to one of them, or else to a new one."""
        self.regions[node] = Region([node])
        readers = list(dict.fromkeys(filter(None, map(self.regions.get, self.graph.users(node.result)))))
        for regions in dict.fromkeys([tuple(readers), *zip(readers)]) if fusion and readers else ():
            nodes = sorted([node, *(n for region in regions for n in region.nodes)], key=self._places.__getitem__)
            with contextlib.suppress(PatternMismatch, SizeError):
                expect(len(nodes) <= MAX_NODES, "the region is full")
                self.regions |= dict.fromkeys(nodes, Region(nodes, self.fused(nodes, self._results(nodes))))
                return


def generate_kernels(network: Network, fusion: bool) -> Network:
    """Leaves a region as it is if each of its ops has a kernel of its own, such as a transpose between reshapes."""
    grower = _Grower(network)
    for node in reversed(network.nodes):
        if node.impl == "plugin" and not node.kernel and node.op.has_formula(node):
            grower.add(node, fusion)
    for region in dict.fromkeys(grower.regions.values()):
        if all(not node.parts and node.op.kernel(network.context(node)) for node in region.nodes):
            grower.graph.replace(region.nodes, region.nodes)  # other regions count on their running this late
        else:
            grower.graph.replace(region.nodes, [region.fused or grower.fused(region.nodes, region.nodes[0].outputs)])
    return grower.graph.finish()
