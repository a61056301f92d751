"""What all standard ONNX ops share. A subclass adds the shape rule and the traits of the ops that it lists."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from pipeline.base.dims import Shape, Size
from pipeline.base.dtypes import DTYPES
from pipeline.config.schema import PRECISION_DTYPES
from pipeline.ir import (
    Builder,
    Depends,
    Domain,
    Node,
    ShapeError,
    Spec,
    Tensor,
    Unsupported,
    literal,
    require,
    supported,
)
from pipeline.ir.op import OPSET, Emitter, Op, OpContext, Results, Specs, Values
from pipeline.ops.onnx.float_sizes import fitted_values

FAMILIES: dict[str, type[OnnxOp]] = {}


@functools.cache
def schema_of(kind: str, opset: int = OPSET) -> Any:
    import onnx  # slow to import, and a config of built-in ops does not need it

    try:
        return onnx.defs.get_schema(kind, opset)
    except onnx.defs.SchemaError:
        raise Unsupported(f"ONNX has no op {kind} in opset {opset}") from None


def takes(kind: str, position: int, dtype: str) -> bool:
    """Tells whether an input of an ONNX op can have this type."""
    formals = schema_of(kind).inputs
    return f"tensor({'float' if dtype == 'float32' else dtype})" in formals[min(position, len(formals) - 1)].types


def onnx_node(like: Node, kind: str, operands: Sequence[Tensor | None], /, **attrs: Any) -> Node:
    """Returns a node with the name and the origin of `like`, for this ONNX op. It has no results yet."""
    from pipeline.ops.onnx import onnx_op

    inputs = {f"x{position}": tensor for position, tensor in enumerate(operands) if tensor}
    return replace(like, op=onnx_op(kind).model_construct(attrs=attrs), inputs=inputs, outputs=())


def read_node(builder: Builder, node: Node, opset: int = OPSET, count: int = 1) -> Sequence[Tensor]:
    """Adds a node that `onnx_node` made, as this opset defines its op, and returns its results."""
    assert isinstance(node.op, OnnxOp)
    return node.op.read(builder, node, opset, count)


def sizes(values: Sequence[Size]) -> Tensor:
    return literal(np.array(values, object))


def reshape_node(like: Node, x: Tensor, shape: Shape) -> Node:
    """Returns the one form that every ONNX op which only changes a shape takes in the graph."""
    return onnx_node(like, "Reshape", [x, sizes(shape)], allowzero=1)


@dataclass(frozen=True)
class Steps:
    """Adds the ONNX nodes that stand for one node, each with its name and its origin."""

    builder: Builder
    node: Node

    def __call__(self, kind: str, *operands: Tensor, **attrs: Any) -> Tensor:
        return read_node(self.builder, onnx_node(self.node, kind, operands, **attrs))[0]

    def int64(self, indices: Tensor) -> Tensor:
        """Widens int32 indices, which some ops take only in later opsets."""
        return self("Cast", indices, to=DTYPES["int64"].onnx) if indices.spec.dtype == "int32" else indices

    def reshape(self, x: Tensor, *shape: Size) -> Tensor:
        return self("Reshape", x, sizes(shape), allowzero=1)


def listed(node: Node, position: int) -> list[Any] | None:
    """Returns the values of an input that steers the node, or None if it is left out."""
    if (tensor := node.operand(position)) is None:
        return None
    if tensor.values is None:
        message = f"no formula was found for the shape of {node.op.op}'s result; fix the dims, or narrow them"
        require(tensor.depends != Depends.DIMS, message)
        raise Unsupported(f"the shape of {node.op.op}'s result depends on data, but shapes must follow from the dims")
    return tensor.values.ravel().tolist()


def listed_axes(node: Node, position: int, rank: int) -> list[int] | None:
    axes = listed(node, position)
    for axis in axes or ():
        require(isinstance(axis, int) and -rank <= axis < rank, f"axis {axis} is outside a tensor of {rank} axes")
    return axes and [axis % rank for axis in axes]


def _attributes_as_inputs(node: Node, attrs: Mapping[str, Any]) -> Node:
    """Makes an input of each attribute that a later opset replaced by an input of the same name."""
    formals = [formal.name for formal in schema_of(node.op.op).inputs]
    if attrs.keys().isdisjoint(formals):
        return node
    operands = [node.operand(position) for position in range(len(formals))]
    for name in attrs.keys() & formals:
        floating = any(isinstance(number, float) for number in np.ravel(attrs[name]))
        operands[formals.index(name)] = literal(attrs[name], "float32" if floating else "int64")
    return onnx_node(node, node.op.op, operands, **{key: value for key, value in attrs.items() if key not in formals})


class OnnxOp(Op):
    """A standard ONNX op in the emitter's opset. The slot of its input n is `xn`."""

    kinds: ClassVar[str] = ""
    """The names of the ops that the class is for, with spaces between them."""
    numpy: ClassVar[dict[str, Callable[..., Any]]] = {}
    """By name, what computes an op on constants more quickly than ONNX Runtime. It takes the attributes by name."""
    optional_results: ClassVar[bool] = False
    """Whether results at the end are left out when nothing uses them."""
    expands: ClassVar[bool] = False
    """Whether `build` always replaces it by ops that have kernels."""
    any_dtype = True
    foldable = True

    attrs: dict[str, Any] = {}

    def __init_subclass__(cls) -> None:
        FAMILIES.update(dict.fromkeys(vars(cls).get("kinds", "").split(), cls))

    def attribute(self, name: str) -> Any:
        """Returns an attribute, or else ONNX's default for it, which may be None."""
        import onnx

        default = schema_of(self.op).attributes[name].default_value
        value = self.attrs.get(name, onnx.helper.get_attribute_value(default) if default.name else None)
        return value.decode() if isinstance(value, bytes) else value

    def slots(self, filled: Collection[str]) -> list[str]:
        return [f"x{position}" for position in range(max((int(slot[1:]) + 1 for slot in filled), default=0))]

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        """Brings a node with `count` results from its own opset to the emitter's."""
        return node

    def read(self, builder: Builder, node: Node, opset: int, count: int) -> Sequence[Tensor]:
        """Adds a node as a file or a config states it, and returns its results. Raises ShapeError."""
        schema, operands = schema_of(self.op, min(opset, OPSET)), node.operands
        complete = all(operands[: schema.min_input]) and schema.min_input <= len(operands) <= schema.max_input
        supported(complete, f"{self.op} has {len(node.inputs)} inputs")
        node = _attributes_as_inputs(node, self.attrs)
        assert isinstance(node.op, OnnxOp)
        node = node.op.upgraded(node, opset, count)
        assert isinstance(node.op, OnnxOp)
        supported(not node.attr("training_mode"), "export the model in eval mode")
        for key in node.op.attrs.keys() - schema_of(node.op.op).attributes.keys():
            raise Unsupported(f"{self.op} has no attribute '{key}' in opset {OPSET}")
        return node.op.build(builder, node, count)

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        """Adds an upgraded node, or something simpler that does the same, and returns its results."""
        return builder.add(node, count)

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape] | None:
        """Returns the results' shapes. Without such a rule, a dynamic length must be one that ONNX passes on."""
        return None

    def dtypes(self, node: Node, domain: Domain, count: int) -> Sequence[str]:
        """Returns the results' types. ONNX also checks the attributes here, so that the shape rule can trust them."""
        from pipeline.ops.onnx.inference import inferred_dtypes

        return inferred_dtypes(node, domain, count)

    def results(self, node: Node, domain: Domain, count: int) -> Sequence[Spec]:
        from pipeline.ops.onnx.inference import carried_shapes

        dtypes = self.dtypes(node, domain, count)
        shapes = self.shapes(node, domain, count) or carried_shapes(node, domain, count)
        require(len(shapes) == count, f"{self.op} has {len(shapes)} results here, but {count} are named", "outputs")
        specs = [Spec(dtype, tuple(map(domain.simplified, shape))) for dtype, shape in zip(dtypes, shapes, strict=True)]
        for spec in specs:
            for size in [size for size in spec.shape if domain.values(size).min() < 0]:
                domain.positive(size + 1, f"{self.op} would give {spec}")
        return specs

    def compute(self, arrays: Sequence[np.ndarray | None], count: int) -> list[np.ndarray]:
        from pipeline.ops.onnx.inference import in_onnx_runtime

        try:
            with np.errstate(all="ignore"):
                quick = self.numpy.get(self.op)
                found = quick(*arrays, **self.attrs) if quick else in_onnx_runtime(self.op, self.attrs, arrays, count)
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise ShapeError(f"cannot compute {self.op} on its constant inputs: {error}") from None
        return [np.asarray(array) for array in (found if isinstance(found, tuple) else [found])]

    def fold(self, node: Node, domain: Domain) -> Sequence[np.ndarray] | None:
        if node.result.constant:
            return [tensor.read() for tensor in node.outputs]
        found = self.on_sizes(node, domain) if all(t.values is not None for t in node.inputs.values()) else None
        return found or fitted_values(node, domain)

    def on_sizes(self, node: Node, domain: Domain) -> Sequence[np.ndarray] | None:
        """Computes the op on operands that hold dynamic sizes. Returns None if the results have no formula."""
        steered = any(tensor.sizes and not self.passes_on(slot) for slot, tensor in node.inputs.items())
        if steered or self.op not in self.numpy:
            return None
        return self.compute([tensor.values if tensor else None for tensor in node.operands], len(node.outputs))

    def _float32_only(self, slot: str) -> bool:
        return not takes(self.op, int(slot[1:]), "float16")

    def inlines(self, slot: str, tensor: Tensor) -> bool:
        return tensor.values is not None and (not tensor.spec.floating or self._float32_only(slot))

    def precision_for(self, node: Node, asked: str, pinned: bool) -> str:
        asked = super().precision_for(node, asked, pinned)
        rounded = [slot for slot, t in node.inputs.items() if t.spec.floating and not self.inlines(slot, t)]
        if all(takes(self.op, int(slot[1:]), PRECISION_DTYPES[asked]) for slot in rounded):
            return asked
        require(not pinned, f"ONNX has no {self.op} in {asked}", "precision")
        return "fp32"

    def types(self, context: OpContext, formats: Collection[str]) -> tuple[Specs, Sequence[Spec]]:
        operands, results = super().types(context, formats)
        return {**operands, **{s: spec for s, spec in context.operands.items() if self._float32_only(s)}}, results

    def define(self, g: Emitter, operands: Values) -> Results:
        results = g.node(self.op, list(map(operands.get, self.slots(operands))), self.attrs, len(g.context.results))
        # A floating result has the type of a floating operand. Without one, it is float32.
        if any(spec.floating and not self._float32_only(slot) for slot, spec in g.context.operands.items()):
            return results
        pairs = zip(results, g.context.results, strict=True)
        return [g.cast(value, spec.dtype) if spec.floating else value for value, spec in pairs]


class KeepsDtype(OnnxOp):
    """An op whose results have its first operand's type, and whose shape rule checks everything else."""

    def dtypes(self, node: Node, domain: Domain, count: int) -> Sequence[str]:
        return [node.x.spec.dtype] * count
