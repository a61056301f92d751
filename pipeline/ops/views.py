"""Lets a recognised op read its operands, and write its result, where they are before and after an exporter's moves."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pipeline.ir import (
    Builder,
    Domain,
    Node,
    PatternMismatch,
    Rewriter,
    Shape,
    SizeError,
    Strides,
    Tensor,
    followed,
    volume,
)
from pipeline.ir.op import Op
from pipeline.ops.onnx.base import Steps
from pipeline.ops.recognition import expect_alike

MOVES = ("Reshape", "Transpose", "Slice", "Split", "Gather", "Expand")


def stretched_strides(strides: Strides, shape: Shape, domain: Domain) -> Strides:
    """Returns the strides after broadcasting to `shape`, which are 0 along each axis that is stretched."""
    axes = [*[()] * (len(shape) - len(strides.axes)), *strides.axes]
    kept = [not domain.same(volume(length for length, _ in axis), 1) for axis in axes]
    return Strides([axes[n] if kept[n] else [(size, 0)] for n, size in enumerate(shape)], strides.offset)


def scaling(node: Node) -> tuple[Tensor, float] | None:
    """Returns the operand and the factor, if the node only multiplies or divides by a positive number."""
    if node.is_a("Mul", "Div"):
        for x in (node.x, node.y) if node.is_a("Mul") else (node.x,):
            if (number := node.other(x).number) and number > 0:
                return x, number if node.is_a("Mul") else 1 / number
    return None


@dataclass(frozen=True)
class View:
    """A view says that a tensor is `scale` times `source`, read with these strides."""

    source: Tensor
    strides: Strides
    scale: float
    copies: int
    """The number of copies that the graph makes on its way to the source."""


def views(graph: Rewriter, tensor: Tensor, shape: Shape, scales: bool = False) -> list[View]:
    """Returns each way to read the tensor, stretched to `shape`, from one that it is made of. The earliest is first."""
    path, factors = [tensor], [1.0]
    while node := graph.producer(path[0]):
        if not (step := (node.x, 1.0) if node.is_a(*MOVES) else scales and scaling(node)):
            break
        path.insert(0, step[0])
        factors.insert(0, factors[0] * step[1])
    found, nodes = [], graph.producers(path[1:])
    for start, source in enumerate(path):
        with contextlib.suppress(PatternMismatch, SizeError):
            strides = Strides.of(source.shape)
            for node, result in zip(nodes[start:], path[start + 1 :], strict=True):
                if node.op.elementwise or node.is_a("Expand"):
                    strides = stretched_strides(strides, result.shape, graph.domain)
                else:
                    strides = node.op.restride(node, strides, result, graph.domain).reshaped(result.shape, graph.domain)
            copies = sum(not node.op.reshapes for node in nodes[:start])
            found.append(View(source, stretched_strides(strides, shape, graph.domain), factors[start], copies))
    return found


def common_source(
    graph: Rewriter, options: Sequence[Sequence[View]], stored: Shape, wanted: Sequence[Strides]
) -> list[View] | None:
    """Finds the earliest tensor that, in the shape `stored`, gives each of several operands by its wanted strides."""
    for first in options[0]:
        if graph.domain.same(volume(first.source.shape), volume(stored)):
            found = [view for others in options for view in others if view.source is first.source]
            pairs = zip(found, wanted, strict=True)
            if len(found) == len(wanted) and all(view.strides.reads_like(s, graph.domain) for view, s in pairs):
                return found
    return None


def later_form(graph: Rewriter, tensor: Tensor, wanted: Strides) -> Tensor | None:
    """Returns the tensor itself, or one that reshapes and transposes make of it, if that has the wanted order."""
    path = graph.onward(tensor, "Reshape", "Transpose")
    for count, candidate in enumerate([tensor, *path]):
        with contextlib.suppress(PatternMismatch, SizeError):
            if followed(graph, tensor, path[:count]).reads_like(wanted, graph.domain):
                return candidate
    return None


class Replacement:
    """Collects the nodes that take a pattern's place: a built-in op, and ONNX ops that adapt its operands."""

    def __init__(self, graph: Rewriter, anchor: Node) -> None:
        self.graph, self.anchor = graph, anchor
        self._builder = Builder(graph.domain, {}, ())
        self._builder.fresh = graph.fresh

    def _steps(self, kind: str) -> Steps:
        return Steps(self._builder, replace(self.anchor, name=f"{self.anchor.name}/{kind}", sources=(), onnx_type=""))

    def __getattr__(self, kind: str) -> Callable[..., Tensor]:
        """Adds the ONNX op of this name, as `new.Add(a, b)`."""
        return functools.partial(self._steps(kind), kind)

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        return self._steps("Reshape").reshape(tensor, *shape)

    def permute(self, tensor: Tensor, shape: Shape, perm: Sequence[int]) -> Tensor:
        """Transposes the tensor, taken in the given shape."""
        return self.Transpose(self.reshape(tensor, shape), perm=list(perm))

    def _serving(self, result: Tensor) -> Iterator[Node]:
        """Yields the old nodes that are needed only for `result`."""
        graph, read = self.graph, {tensor for node in self._builder.nodes for tensor in node.inputs.values()}
        pending, gone = graph.producers([result]), set[Node]()
        while pending:
            node = pending.pop()
            others = [tensor for tensor in node.outputs if tensor is not result]
            needed = any(t in read or t.name in graph.network.outputs or {*graph.users(t)} - gone for t in others)
            if node not in gone and not needed:
                gone.add(node)
                pending += graph.producers(node.inputs.values())
                yield node

    def commit(self, op: Op, operands: Mapping[str, Tensor], result: Tensor, shape: Shape, perm: Sequence[int]) -> None:
        """Puts the op in the graph, named after the anchor.

        The old nodes give `result`, taken in `shape`, and the op gives that transposed by `perm`. If the graph goes on
        to make that order, those nodes are replaced too.
        """
        place = len(self._builder.nodes)
        (made,) = self._builder.add(replace(self.anchor, op=op, inputs=operands, outputs=()))
        if target := later_form(self.graph, result, Strides.of(shape).transposed(*perm)):
            self.reshape(made, target.shape)
        else:
            target, inverse = result, sorted(range(len(perm)), key=perm.__getitem__)
            self.reshape(self.permute(made, tuple(shape[axis] for axis in perm), inverse), result.shape)
        old, new = list(self._serving(target)), self._builder.nodes
        expect_alike(old)
        new[-1] = replace(new[-1], outputs=(target,))
        sources = dict.fromkeys(source for node in (self.anchor, *reversed(old)) for source in node.sources)
        new[place] = replace(new[place], sources=tuple(sources))
        self.graph.replace(old, new)
