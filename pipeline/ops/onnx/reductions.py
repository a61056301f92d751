"""The ONNX ops that combine values along axes: reductions, normalisations, matrix products and transforms."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from pipeline.ir import Builder, Domain, Node, Shape, Size, Tensor, literal, supported, volume
from pipeline.ir.formulas import Position, Rows, Tracer, value_type
from pipeline.ir.op import axis_of
from pipeline.ops.onnx.base import OnnxOp, Steps, listed, listed_axes, onnx_node

Term: TypeAlias = Callable[[Position], str]
"""A term gives the C++ for the value at a position."""


def is_long(length: Size) -> bool:
    """Tells whether rows are so long that a generated kernel, which can cut one among many blocks, is the faster."""
    return isinstance(length, int) and length > 16_384


def total(f: Tracer, rows: Rows, at: Position, term: Term, reducer: str = "Sum<float>") -> str:
    return f.reduce(reducer, rows, at, lambda position, _: term(position))


def mean(f: Tracer, rows: Rows, at: Position, term: Term) -> str:
    return f.let(f"{total(f, rows, at, term)} / {f.size(rows.length)}")


def log_sum_exp(f: Tracer, x: Tensor, rows: Rows, at: Position) -> tuple[str, str]:
    """Returns the row's maximum, or 0 if that is infinite, and the sum of the exponentials relative to it."""
    top = f.let(f"finite_or_zero({total(f, rows, at, lambda p: f.read(x, p), 'Max<float>')})")
    return top, total(f, rows, at, lambda p: f"expf({f.read(x, p)} - {top})")


def position_of_best(f: Tracer, x: Tensor, rows: Rows, at: Position, largest: bool, last: bool) -> str:
    reducer = f"Best<{value_type(x)}, {int(largest)}, {int(last)}>"
    return f.reduce(reducer, rows, at, lambda p, index: f"{{{f.read(x, p)}, {f.text(index)}}}") + ".index"


def standardized(f: Tracer, x: Tensor, rows: Rows, at: Position, epsilon: float) -> str:
    """Returns an element less its row's mean, over the row's deviation. The variance takes a pass of its own."""
    middle = mean(f, rows, at, lambda p: f.read_as(x, p, rows.shape))
    variance = mean(f, rows, at, lambda p: f"squared({f.read_as(x, p, rows.shape)} - {middle})")
    return f"({f.read_as(x, at, rows.shape)} - {middle}) * {f.let(f'rsqrtf({variance} + {f.number(epsilon)})')}"


REDUCTIONS = {
    "ReduceL1": ("Sum", "absolute({})", "{}"),
    "ReduceL2": ("Sum", "squared({})", "sqrtf({})"),
    "ReduceLogSum": ("Sum", "{}", "logf({})"),
    "ReduceMax": ("Max", "{}", "{}"),
    "ReduceMean": ("Sum", "{}", "divided({}, {length})"),
    "ReduceMin": ("Min", "{}", "{}"),
    "ReduceProd": ("Product", "{}", "{}"),
    "ReduceSum": ("Sum", "{}", "{}"),
    "ReduceSumSquare": ("Sum", "squared({})", "{}"),
}
"""Each reduction has a reducer, a formula for its terms, and one that finishes the result."""


def reduced(f: Tracer, node: Node, rows: Rows, at: Position, kind: str) -> str:
    """Returns the formula of the reduction that REDUCTIONS has under `kind`."""
    (reducer, term, finish), type = REDUCTIONS[kind], value_type(node.x)
    value = total(f, rows, rows.first(node.result, at), lambda p: term.format(f.read(node.x, p)), f"{reducer}<{type}>")
    return finish.format(value, length=f"{type}({f.size(rows.length)})")


class Reduce(OnnxOp):
    kinds = " ".join([*REDUCTIONS, "ReduceLogSumExp"])
    numpy = {
        "ReduceProd": lambda x, axes=None, keepdims=1, noop_with_empty_axes=0: np.prod(
            x, None if axes is None else tuple(axes), x.dtype, keepdims=bool(keepdims)
        )
    }
    mixing_shows = True

    def passes_on(self, slot: str) -> bool:
        return slot == "x0"

    def rows(self, node: Node) -> Rows:
        every = () if self.attribute("noop_with_empty_axes") else range(node.x.spec.rank)
        return Rows(node.x.shape, sorted(set(listed_axes(node, 1, node.x.spec.rank) or every)))

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        if self.op in REDUCTIONS:
            return reduced(f, node, self.rows(node), at, self.op)
        return "{} + logf({})".format(*log_sum_exp(f, node.x, self.rows(node), self.rows(node).first(node.result, at)))

    def neutral(self, node: Node, slot: str) -> float | None:
        others = {"ReduceMax": -np.inf, "ReduceLogSumExp": -np.inf, "ReduceMin": np.inf, "ReduceProd": 1.0}
        return None if self.op == "ReduceMean" else others.get(self.op, 0)


class AlongAnAxis(OnnxOp):
    kinds = "LogSoftmax Hardmax LpNormalization"

    def read(self, builder: Builder, node: Node, opset: int, count: int) -> Sequence[Tensor]:
        """Before opset 13, a softmax takes all the axes from `axis` on as one, and `axis` is 1 by default."""
        if opset >= 13 or self.op == "LpNormalization" or not node.inputs:
            return super().read(builder, node, opset, count)
        shape, axis = node.x.shape, axis_of(node.x.spec, self.attrs.get("axis", 1))
        steps = Steps(builder, node)
        rows = steps.reshape(node.x, *shape[:axis], volume(shape[axis:]))
        return [steps.reshape(steps(self.op, rows, axis=-1), *shape)]

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int]:
        return [self.attrs.get("axis", -1)]

    def rows(self, node: Node) -> Rows:
        return Rows(node.x.shape, [axis_of(node.x.spec, self.attribute("axis"))])

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        x, rows = node.x, self.rows(node)
        if self.op == "Hardmax":
            return f"{position_of_best(f, x, rows, at, True, False)} == {f.text(at[rows.axes[0]])}"
        if self.op == "LpNormalization":
            _, term, finish = REDUCTIONS["ReduceL1" if self.attribute("p") == 1 else "ReduceL2"]
            norm = f.let(finish.format(total(f, rows, at, lambda p: term.format(f.read(x, p)))))
            return f"{norm} == 0 ? 0 : {f.read(x, at)} / {norm}"
        top, exponentials = log_sum_exp(f, x, rows, at)
        if self.op == "LogSoftmax":
            return f"{f.read(x, at)} - {top} - {f.let(f'logf({exponentials})')}"
        return f"expf({f.read(x, at)} - {top}) / {exponentials}"

    def neutral(self, node: Node, slot: str) -> float:
        return 0 if self.op == "LpNormalization" else -np.inf


class Softmax(AlongAnAxis):
    kinds = "Softmax"
    attends = True


class LayerNormalization(OnnxOp):
    kinds = "LayerNormalization"
    optional_results = True

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        """Computes the mean and the inverse deviation, which only training needs, in nodes of their own."""
        results, step = list(builder.add(node)), Steps(builder, node)
        if count > 1:
            axes = literal(self.rows(node).axes)
            centred = step("Sub", node.x, middle := step("ReduceMean", node.x, axes))
            variance = step("ReduceMean", step("Mul", centred, centred), axes)
            padded = step("Add", variance, literal(self.attribute("epsilon"), "float32"))
            results += [middle, step("Reciprocal", step("Sqrt", padded))]
        return results[:count]

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int]:
        return range(axis_of(node.x.spec, self.attrs.get("axis", -1)) - node.x.spec.rank, 0)

    def rows(self, node: Node) -> Rows:
        return Rows(node.x.shape, [axis + node.x.spec.rank for axis in self.mixed_axes(node, "x0")])

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        unit, bias = standardized(f, node.x, self.rows(node), at, self.attribute("epsilon")), node.operand(2)
        return f"{unit} * {f.read(node.y, at)} + {f.read(bias, at) if bias else 0}"


class Trilu(OnnxOp):
    kinds = "Trilu"

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int]:
        return [-2, -1]

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        shift, relation = node.operand(1), ">=" if self.attribute("upper") else "<="
        return f"{f.signed(at[-1] - at[-2])} {relation} {f.read(shift) if shift else 0} ? {f.read(node.x, at)} : 0"


class Fourier(OnnxOp):
    kinds = "DFT STFT"

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        if self.op != "DFT" or opset >= 20:
            return node
        return onnx_node(node, self.op, [node.x, node.operand(1), node.operand(2) or literal(1)], **self.attrs)

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        x, one_sided = node.x.shape, self.attrs.get("onesided", self.op == "STFT")
        if self.op == "STFT":
            (step,), window = listed(node, 1) or [1], node.operand(2)
            (length,) = listed(node, 3) or (window.shape if window else x[1:2])
            return [(x[0], (x[1] - length) // step + 1, length // 2 + 1 if one_sided else length, 2)]
        supported(not (one_sided and self.attrs.get("inverse")), "a one-sided inverse DFT cannot be imported")
        axis = axis_of(node.x.spec, (listed(node, 2) or [-2])[0])
        (length,) = listed(node, 1) or [x[axis]]
        return [(*x[:axis], length // 2 + 1 if one_sided else length, *x[axis + 1 : -1], 2)]
