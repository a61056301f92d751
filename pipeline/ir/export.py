"""Writes a network as an ONNX file, with its weights in a file beside it. One weight is in memory at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.base.dtypes import DTYPES, numpy_dtype, widened
from pipeline.base.expressions import dump_size
from pipeline.base.specs import Spec
from pipeline.bundle.bundle import WEIGHTS_FILE
from pipeline.ir.emitter import Emitter
from pipeline.ir.network import Namer, Network, Node
from pipeline.ir.op import OPSET, OpContext
from pipeline.ir.tensor import Tensor

ALIGNMENT = 256


def describe(value: ir.Value, spec: Spec) -> ir.Value:
    value.dtype = ir.DataType(DTYPES[spec.dtype].onnx)
    value.shape = ir.Shape([dump_size(size) for size in spec.shape])
    return value


class Exporter:
    def __init__(self, network: Network, folder: Path) -> None:
        self.network, self.folder = network, folder
        self.values = {name: describe(ir.Value(name=name), spec) for name, spec in network.inputs.items()}
        self.graph = ir.Graph(list(self.values.values()), [], nodes=[], opset_imports={"": OPSET}, name=network.name)
        self.g = Emitter(self.graph, network.inputs)
        self.stored: dict[str, tuple[Spec, int]] = {}
        """Each stored array's type and its offset in the weights file, by the name that it has in the ONNX file."""
        self._weights: dict[Tensor, str] = {}
        self._fresh = Namer(network.tensors)
        (folder / WEIGHTS_FILE).write_bytes(b"")

    def store(self, name: str, array: np.ndarray, dtype: str) -> str:
        """Appends an array to the weights file, and returns the name that it gets, which is `name` if that is free."""
        name = self._fresh(name)
        with np.errstate(over="ignore"):  # a weight that overflows its type fails verification
            data = array.astype(numpy_dtype(dtype), copy=False).tobytes()
        with (self.folder / WEIGHTS_FILE).open("ab") as file:
            offset = file.tell()
            file.write(data)
            file.write(bytes(-len(data) % ALIGNMENT))
        shape, onnx_type = ir.Shape(array.shape), ir.DataType(DTYPES[dtype].onnx)
        tensor = ir.ExternalTensor(
            WEIGHTS_FILE, offset, len(data), onnx_type, shape=shape, name=name, base_dir=self.folder
        )
        self.values[name] = ir.Value(name=name, const_value=tensor)
        self.graph.register_initializer(self.values[name])
        self.stored[name] = (Spec(dtype, array.shape), offset)
        return name

    def name_of(self, tensor: Tensor) -> str:
        """Returns a tensor's name in `values`. A constant is stored on first use."""
        if tensor.constant and tensor not in self._weights:
            self._weights[tensor] = self.store(tensor.name, tensor.stored(), tensor.spec.dtype)
        return self._weights.get(tensor, tensor.name)

    def _operand(self, node: Node, slot: str) -> ir.Value:
        tensor = node.inputs[slot]
        return self.g.literal(tensor) if node.op.inlines(slot, tensor) else self.values[self.name_of(tensor)]

    def _define(self, node: Node, context: OpContext, operands: Mapping[str, ir.Value]) -> Sequence[ir.Value]:
        self.g.context, self.g.weight = context, lambda slot: node.inputs[slot].stored()
        return node.op.define(self.g, operands)

    def native(self, node: Node) -> Sequence[ir.Value]:
        return self._define(node, self.network.context(node), {slot: self._operand(node, slot) for slot in node.inputs})

    def simulated(self, node: Node) -> Sequence[ir.Value]:
        """Writes a plugin as its kernel computes it: rounded operands, float32 inside, rounded results."""
        inner: dict[Tensor, ir.Value] = {}
        for part in node.parts or [node]:
            context = self.network.context(part)
            operands = {
                slot: inner.get(tensor) or self.g.cast(self._operand(part, slot), widened(tensor.spec.dtype))
                for slot, tensor in part.inputs.items()
            }
            results = [spec.typed(widened(spec.dtype)) for spec in context.results]
            values = self._define(part, replace(context, dtype="float32", results=results), operands)
            inner |= zip(part.outputs, values, strict=True)
        return [self.g.cast(inner[tensor], tensor.spec.dtype) for tensor in node.outputs]

    def write(self, path: Path, plugin: Callable[[Node], Sequence[ir.Value]]) -> None:
        """Writes the file. `plugin` writes the ONNX nodes for an op that has a kernel."""
        for node in self.network.nodes:
            self.g.scope = node.name
            results = plugin(node) if node.kernel else self.native(node)
            for tensor, value in zip(node.outputs, results, strict=True):
                value.name = tensor.name
                self.values[tensor.name] = describe(value, tensor.spec)
        self.graph.outputs.extend(self.values[name] for name in self.network.outputs)
        ir.save(ir.Model(self.graph, ir_version=10, producer_name="trt-pipeline"), path)
