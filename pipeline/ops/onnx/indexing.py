"""The ONNX ops that pick values by their indices, or indices by their values.

In a kernel, an index that is outside its tensor picks 0, as it does in TensorRT.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.base.dims import Shape, concrete, volume
from pipeline.ir import Builder, Depends, Domain, Node, Selects, Strides, Tensor, Unsupported, require
from pipeline.ir.formulas import Index, Position, Rows, Tracer
from pipeline.ir.op import axis_of
from pipeline.ir.rewriter import Match, Pattern, PatternMismatch, Rewriter, rule
from pipeline.ir.strides import TANGLED
from pipeline.ops.onnx.base import OnnxOp, Steps, listed, reshape_node
from pipeline.ops.onnx.reductions import position_of_best

MAX_CHECKED = 2**20


@rule(Pattern(gather="Gather"), name="reshape")
def _gather_in_order(graph: Rewriter, match: Match) -> None:
    """Recognises PyTorch's `as_strided` after an adaptive pooling: a Gather of every element of a vector, in order."""
    node, domain = match["gather"], graph.domain
    x, indices = node.x, node.y
    if x.spec.rank != 1 or indices.depends == Depends.DATA or not domain.same(x.shape[0], volume(indices.shape)):
        return
    points = [*domain.small_points(set(domain.profiles[0])), *(case.dims for case in domain.cases(["opt"]))]
    if all(np.array_equal(found := indices.read(dims).ravel(), np.arange(found.size)) for dims in points):
        graph.replace([node], [replace(reshape_node(node, x, node.result.shape), outputs=node.outputs)])


class Gather(OnnxOp):
    kinds = "Gather"
    numpy = {"Gather": lambda x, indices, axis=0: np.take(x, indices, axis)}
    moved = ("x0",)
    gathers = True
    rules = (_gather_in_order,)

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        x, (axis,) = node.x.shape, self.mixed_axes(node, "x0")
        # A sequence can outgrow its table of positions, and TensorRT would then read zeros.
        for case in domain.cases(["max"]) if node.y.depends == Depends.DIMS else ():
            rows, size = concrete([x[axis], volume(node.y.shape)], case.dims)
            if 0 < size <= MAX_CHECKED:
                found, at = node.y.read(case.dims), ", ".join(f"{name} = {n}" for name, n in case.dims.items())
                message = f"Gather reads rows {found.min()} to {found.max()} of {rows} when {at}; narrow the dims"
                require(-rows <= found.min() and found.max() < rows, message)
        return [(*x[:axis], *node.y.shape, *x[axis + 1 :])]

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int]:
        return [axis_of(node.x.spec, self.attrs.get("axis", 0))] if slot == "x0" else ()

    def restride(self, node: Node, strides: Strides, result: Tensor, domain: Domain) -> Strides:
        if node.y.number is None:
            raise PatternMismatch(TANGLED)
        index, (axis,) = int(node.y.number), self.mixed_axes(node, "x0")
        return strides.sliced(axis, index + node.x.shape[axis] if index < 0 else index, 1, 1, domain)

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        (axis,) = self.mixed_axes(node, "x0")
        end = axis + node.y.spec.rank
        inside, index = f.look_up(f.read(node.y, at[axis:end]), node.x.shape[axis])
        return f"{inside} ? {f.read(node.x, [*at[:axis], index, *at[end:]])} : 0"


class GatherND(OnnxOp):
    kinds = "GatherND"
    gathers = True

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        return builder.add(replace(node, inputs={**node.inputs, "x1": Steps(builder, node).int64(node.y)}), count)

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int] | None:
        first, depth = self.attrs.get("batch_dims", 0), node.y.shape[-1]
        if not isinstance(depth, int):
            return None
        return range(first, first + depth) if slot == "x0" else ()

    def has_formula(self, node: Node) -> bool:
        return bool(self.mixed_axes(node, "x0"))

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        axes, end = self.mixed_axes(node, "x0") or (), node.y.spec.rank - 1
        coordinates = [f.read(node.y, [*at[:end], Index() + column]) for column in range(len(axes))]
        found = [f.look_up(value, node.x.shape[axis]) for value, axis in zip(coordinates, axes, strict=True)]
        value = f.read(node.x, [*at[: axes[0]], *(index for _, index in found), *at[end:]])
        return f"{' && '.join(inside for inside, _ in found)} ? {value} : 0"


class GatherElements(OnnxOp):
    kinds = "GatherElements"

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int]:
        along = axis_of(node.x.spec, self.attrs.get("axis", 0))
        cropped = [axis for axis, size in enumerate(node.x.shape) if axis != along and size != node.y.shape[axis]]
        return [along, *cropped] if slot == "x0" else cropped

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        along, *cropped = self.mixed_axes(node, "x0")
        for axis in cropped:
            message = f"the indices {node.y.spec} are larger than {node.x.spec} on an axis other than {along}"
            domain.positive(node.x.shape[axis] - node.y.shape[axis] + 1, message, "inputs")
        return [node.y.shape]

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        axis = self.mixed_axes(node, "x0")[0]
        inside, index = f.look_up(f.read(node.y, at), node.x.shape[axis])
        return f"{inside} ? {f.read(node.x, [*at[:axis], index, *at[axis + 1 :]])} : 0"

    def indexed_axes(self, node: Node) -> Sequence[int]:
        return self.mixed_axes(node, "x0")[:1]


class OneHot(OnnxOp):
    kinds = "OneHot"

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        x, axis, (depth,) = node.x.shape, self.attrs.get("axis", -1) % (node.x.spec.rank + 1), listed(node, 1) or [0]
        return [(*x[:axis], int(depth) if isinstance(depth, float) else depth, *x[axis:])]

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        axis = self.attribute("axis") % len(at)
        inside, index = f.look_up(f.read(node.x, [*at[:axis], *at[axis + 1 :]]), node.result.shape[axis])
        off, on = (f.read(node.inputs["x2"], [Index() + position]) for position in range(2))
        return f"{inside} && {f.text(index)} == {f.text(at[axis])} ? {on} : {off}"


class ArgExtreme(OnnxOp):
    kinds = "ArgMax ArgMin"

    def selects(self, node: Node) -> Selects:
        return Selects(axis_of(node.x.spec, self.attrs.get("axis", 0)), self.op == "ArgMax", True)

    def rows(self, node: Node) -> Rows:
        return Rows(node.x.shape, [self.selects(node).axis])

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        rows, last = self.rows(node), self.attribute("select_last_index")
        return position_of_best(f, node.x, rows, rows.first(node.result, at), self.op == "ArgMax", last)

    def neutral(self, node: Node, slot: str) -> float | None:
        worst = -np.inf if self.op == "ArgMax" else np.inf
        return None if self.attrs.get("select_last_index") else worst


class Random(OnnxOp):
    kinds = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        raise Unsupported(f"{self.op} is random, so no engine with it can be verified")
