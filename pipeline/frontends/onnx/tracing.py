"""Reads an ONNX file's nodes into the graph."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from pipeline.base.errors import Where
from pipeline.frontends.custom_ops import reads_data
from pipeline.frontends.onnx import opsets
from pipeline.frontends.onnx.dynamic_quantization import FUSED_LAYERS, LAYER_ENDS
from pipeline.frontends.onnx.empty_guards import check_needless, length_tested_for_zero
from pipeline.frontends.onnx.expanding import Expansion, Operands
from pipeline.frontends.onnx.foreign import add_foreign
from pipeline.frontends.onnx.mmdeploy import RENAMED
from pipeline.frontends.onnx.onnx_runtime import FUSED, UNOFFICIAL
from pipeline.frontends.onnx.reading import STANDARD, File, array_of
from pipeline.ir import (
    Builder,
    Depends,
    Node,
    ShapeError,
    SizeError,
    Spec,
    Tensor,
    Unsupported,
    literal,
    require,
    supported,
    weight,
)
from pipeline.ir.builder import SMALL
from pipeline.ir.op import Op
from pipeline.ops.custom import CustomOp
from pipeline.ops.onnx.base import OnnxOp, onnx_node
from pipeline.ops.onnx.inference import dtype_name

MAX_ERRORS = 20
_EXPANDERS = {"": LAYER_ENDS, "com.microsoft": FUSED | FUSED_LAYERS, "mmdeploy": RENAMED, "mmcv": RENAMED}
"""By domain and op type, what writes a node as other nodes."""


class Tracer:
    def __init__(
        self, file: File, builder: Builder, custom: Mapping[str, type[CustomOp] | None], at: Callable[..., Where]
    ) -> None:
        self.file, self.builder, self.custom, self.at = file, builder, custom, at
        self.tensors: dict[ir.Value, Tensor | None] = {}
        """The graph's tensor for each of the file's. It is None at a node with a mistake, and after one."""
        self._shared: dict[Hashable, Tensor] = {}
        self.errors: list[tuple[ir.Node, Exception]] = []

    def tensor(self, value: ir.Value) -> Tensor | None:
        if value not in self.tensors:
            if value.const_value is None:
                raise Unsupported(f"no node makes the tensor '{value.name}'")
            self.tensors[value] = self._stored(value.name or "", value.const_value)
        return self.tensors[value]

    def _stored(self, name: str, stored: ir.TensorProtocol) -> Tensor:
        spec = Spec(dtype_name(stored.dtype), tuple(stored.shape.numpy()))
        if stored.size <= SMALL:
            return literal(array_of(stored, self.file.path), spec.dtype)
        return weight(name, spec, lambda: array_of(stored, self.file.path))

    def trace(self, nodes: Iterable[ir.Node], outputs: Iterable[ir.Value]) -> None:
        """Reads the nodes that these outputs need."""
        needed, live = set(outputs), []
        for node in reversed(list(nodes)):
            if needed.intersection(node.outputs):
                live.append(node)
                inner = [n for graph in _graphs(node) for n in ir.traversal.RecursiveGraphIterator(graph)]
                needed.update(value for reader in (node, *inner) for value in reader.inputs if value is not None)
                needed.update(value for graph in _graphs(node) for value in graph.outputs)
        for node in reversed(live):
            self.tensors |= dict.fromkeys(node.outputs)
            try:
                operands = [None if value is None else self.tensor(value) for value in node.inputs]
                if all(tensor or value is None for tensor, value in zip(operands, node.inputs, strict=True)):
                    count = max(index + 1 for index, value in enumerate(node.outputs) if value in needed)
                    results = self._node(node, operands, count)
                    supported(len(results) >= count, f"{node.op_type} has no output {count}")
                    self.tensors |= zip(node.outputs, results, strict=False)
            except (ShapeError, SizeError, OverflowError) as error:
                if len(self.errors) < MAX_ERRORS:
                    self.errors.append((node, error))

    def _node(self, node: ir.Node, operands: list[Tensor | None], used: int) -> Sequence[Tensor | None]:
        kind, name = node.op_type, node.name or node.op_type
        opset = max(self.file.opset, node.version or 0)
        if "source" not in node.meta:  # only the nodes of an expansion have one
            if results := self._expanded(node, operands):
                return results
            if node.domain in STANDARD:
                opsets.check_attributes(node, opset)
        if node.domain in STANDARD and kind == "Constant":
            supported(len(node.attributes) == len(node.outputs) == 1, "a Constant has one attribute and one output")
            stored = ir.convenience.get_const_tensor(node.outputs[0])
            if stored is None:
                raise Unsupported("the Constant has no dense value")
            return [self._stored(name, stored)]
        if kind == "If" and (size := length_tested_for_zero(self.builder, operands[0] if operands else None)):
            early, usual = (self._body(node.attributes[key].as_graph()) for key in ("then_branch", "else_branch"))
            check_needless(self.builder.domain, size, early, usual)
            return usual
        if _graphs(node):
            if kind != "If" or not operands[0] or operands[0].number is None:
                on_dims = kind == "If" and operands[0] and operands[0].depends == Depends.DIMS
                require(not on_dims, "If takes both of its branches within the ranges of the dims; narrow them")
                raise Unsupported(f"{kind} is control flow that depends on data, which cannot be imported")
            return self._body(node.attributes["then_branch" if operands[0].number else "else_branch"].as_graph())
        attrs = self._attributes(node)
        source, source_type = node.meta.get("source", (name, kind))
        like = Node(name, Op(), {}, (), self.at, (source,), source_type)
        replaced = kind in self.custom and "source" not in node.meta and reads_data(operands)
        if node.domain not in STANDARD or kind == "DeformConv" or replaced:
            return add_foreign(self.builder, like, node.domain, operands, attrs, len(node.outputs), self.custom)
        if body := opsets.expansion(node, operands, opset):
            self.tensors |= zip(body.inputs, operands, strict=False)
            return self._body(body)
        read = onnx_node(like, kind, operands, **attrs)
        assert isinstance(read.op, OnnxOp)
        count = used if read.op.optional_results else len(node.outputs)
        return read.op.read(self.builder, read, opset, count)

    def _expanded(self, node: ir.Node, operands: Operands) -> Operands | None:
        """Adds the standard nodes that stand for a node, if it has any and no custom op takes its name."""
        kind = node.op_type
        expander = _EXPANDERS.get("" if node.domain in STANDARD else node.domain, {}).get(kind)
        if node.domain in STANDARD and not onnx.defs.has(kind, self.file.opset):
            expander = UNOFFICIAL.get(kind)
        if expander is None or kind in self.custom:
            return None
        expansion = Expansion(node, self.builder, functools.partial(self._node, used=1), self._shared)
        return expansion.expand(expander, operands, self._attributes(node))

    def _body(self, graph: ir.Graph | ir.Function) -> list[Tensor | None]:
        self.trace(graph, graph.outputs)
        return list(map(self.tensor, graph.outputs))

    def _attributes(self, node: ir.Node) -> dict[str, Any]:
        return {key: self._attribute(attr) for key, attr in node.attributes.items()}

    def _attribute(self, attr: ir.Attr) -> Any:
        if attr.type == ir.AttributeType.TENSOR:
            return array_of(attr.as_tensor(), self.file.path)
        return list(attr.value) if isinstance(attr.value, tuple) else attr.value


def _graphs(node: ir.Node) -> list[ir.Graph]:
    return [attr.as_graph() for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH]
