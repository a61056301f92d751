"""The ONNX ops that compute each element from the elements in the same place, with NumPy's broadcasting."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.base.dtypes import DTYPES
from pipeline.ir import Builder, Domain, Node, Shape, Size, Tensor, concrete, supported
from pipeline.ir.formulas import Position, Tracer
from pipeline.ir.op import Emitter, Results, Values, broadcast
from pipeline.ops.onnx.base import KeepsDtype, OnnxOp, onnx_node
from pipeline.ops.onnx.float_sizes import fitted_values
from pipeline.ops.onnx.formulas import CHEAP, FORMULAS
from pipeline.ops.shared_traits import Adds, Multiplies


def stretched(shapes: Sequence[Shape], domain: Domain) -> Shape:
    """Returns the shape that these broadcast to."""
    result: Shape = ()
    for shape in shapes:
        ones = tuple(1 if domain.same(size, 1) else size for size in shape)
        result = broadcast(domain, result, ones, f"the shapes {list(result)} and {list(shape)} do not broadcast")
    return result


class Elementwise(OnnxOp):
    kinds = " ".join(FORMULAS)
    numpy = {"Neg": np.negative, "Not": np.logical_not, "Sqrt": np.sqrt}
    elementwise = True

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        return [stretched([tensor.shape for tensor in node.inputs.values()], domain)] * count

    def cheap(self, node: Node) -> bool:
        return self.op in CHEAP

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        template, attrs = FORMULAS[self.op], {}
        for field in re.findall(r"{([a-z]\w*)}", template):
            name, _, text = field.partition("_is_")
            value = self.attribute(name) == text if text else self.attribute(name)
            attrs[field] = f.number(value) if isinstance(value, float) else str(int(value))
        return template.format(*(f.read(tensor, at) for tensor in node.inputs.values()), **attrs)


class Activation(Elementwise):
    kinds = "Relu"
    epilogue = True


class Clip(Activation):
    kinds = "Clip"

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        value = f.read(node.x, at)
        for bound, function in ((node.operand(1), "larger"), (node.operand(2), "smaller")):
            value = f"{function}({value}, {f.read(bound)})" if bound else value
        return value


class Pow(Elementwise):
    kinds = "Pow"

    def cheap(self, node: Node) -> bool:
        return node.x.spec.floating and node.y.number in (2, 3)

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        """Multiplies for a square or a cube, as `powf` takes too long to keep up with memory."""
        if self.cheap(node):
            return " * ".join([f.read(node.x, at)] * int(node.y.number or 0))
        return super().formula(f, node, at)


class Variadic(Elementwise):
    """An op with any number of operands."""

    kinds = "Sum Mean"

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        pair = FORMULAS["Sum" if self.op == "Mean" else self.op].format
        total = functools.reduce(pair, (f.read(tensor, at) for tensor in node.inputs.values()))
        return f"({total}) / {len(node.inputs)}" if self.op == "Mean" else total


class Where(Elementwise):
    kinds = "Where"
    numpy = {"Where": np.where}

    def passes_on(self, slot: str) -> bool:
        return slot != "x0"


class Add(Adds, KeepsDtype, Elementwise):
    kinds = "Add"
    numpy = {"Add": np.add}


class Mul(Multiplies, KeepsDtype, Elementwise):
    kinds = "Mul"
    numpy = {"Mul": np.multiply}


class Sub(KeepsDtype, Elementwise):
    kinds = "Sub"
    numpy = {"Sub": np.subtract}

    def inverts(self, node: Node, slot: str) -> bool:
        return slot == "x1" and node.x.constant


class _OnPairs(Elementwise):
    """An op that NumPy cannot apply to dynamic sizes, because its result depends on their ranges."""

    def on_pair(self, left: Size, right: Size, domain: Domain) -> Size | bool | None:
        raise NotImplementedError

    def on_sizes(self, node: Node, domain: Domain) -> Sequence[np.ndarray] | None:
        if len(node.inputs) != 2:
            return None
        arrays = np.broadcast_arrays(*(np.asarray(tensor.values) for tensor in (node.x, node.y)))
        sides = (array.astype(object).flat for array in arrays)
        found = [self.on_pair(left, right, domain) for left, right in zip(*sides, strict=True)]
        return None if None in found else [np.array(found, object).reshape(concrete(node.result.shape, {}))]


class Comparison(_OnPairs):
    numpy = {
        "Equal": np.equal,
        "Less": np.less,
        "LessOrEqual": np.less_equal,
        "Greater": np.greater,
        "GreaterOrEqual": np.greater_equal,
    }
    kinds = " ".join(numpy)

    def on_pair(self, left: Size, right: Size, domain: Domain) -> bool | None:
        holds = self.numpy[self.op](domain.values(left - right), 0)
        return bool(holds[0]) if holds.all() or not holds.any() else None


class Extreme(Variadic, _OnPairs):
    kinds = "Min Max"

    def on_pair(self, left: Size, right: Size, domain: Domain) -> Size:
        return domain.least(left, right) if self.op == "Min" else domain.most(left, right)


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


class Division(KeepsDtype, _OnPairs):
    kinds = "Div Mod"
    numpy = {"Div": _divide, "Mod": lambda x, y, **attrs: (np.fmod if attrs.get("fmod") else np.mod)(x, y)}

    def on_pair(self, left: Size, right: Size, domain: Domain) -> Size | None:
        floors = self.op == "Mod" and not self.attrs.get("fmod")
        if ((domain.values(left) < 0).any() and not floors) or (domain.values(right) <= 0).any():
            return None
        return left // right if self.op == "Div" else left % right

    def neutral(self, node: Node, slot: str) -> float | None:
        return 1 if slot == "x1" and not node.y.spec.floating else None


class Identity(KeepsDtype, Elementwise):
    kinds = "Identity Dropout"
    optional_results = True
    moved = ("x0",)

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        training = node.operand(2)
        supported(count == 1 and not (training and training.number != 0), "export the model in eval mode")
        return [node.x]


def _cast(x: np.ndarray, to: int, **_: Any) -> np.ndarray:
    from pipeline.ops.onnx.inference import dtype_name

    return x.astype(dtype_name(to))


class Cast(Elementwise):
    kinds = "Cast CastLike"
    numpy = {"Cast": _cast}
    moved = ("x0",)

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        if self.op == "CastLike":
            supported(node.y.spec.dtype in DTYPES, f"CastLike gives {node.y.spec.dtype}, which is not supported")
            return onnx_node(node, "Cast", [node.x], to=DTYPES[node.y.spec.dtype].onnx)
        return onnx_node(node, "Cast", [node.x], **{k: v for k, v in self.attrs.items() if k != "round_mode"})

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        same = self.dtypes(node, builder.domain, count) == [node.x.spec.dtype]
        return [node.x] if same else builder.add(node, count)

    def fold(self, node: Node, domain: Domain) -> Sequence[np.ndarray] | None:
        if node.result.constant:
            return super().fold(node, domain)
        if node.x.values is not None and node.result.spec.dtype in ("int32", "int64"):
            return [node.x.values]
        return fitted_values(node, domain)

    def define(self, g: Emitter, operands: Values) -> Results:
        return [g.cast(operands["x0"], g.context.results[0].dtype)]
