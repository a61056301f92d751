"""Writes a network as an ONNX file, with its weights in a file beside it. One weight is in memory at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.dtypes import DTYPES, numpy_dtype, widened
from pipeline.expressions import dump_size
from pipeline.graph.network import WEIGHT, Network, Node
from pipeline.ops.emitter import OPSET, Emitter
from pipeline.runtime.bundle import WEIGHTS_FILE
from pipeline.specs import Spec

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
        """Each stored array's type, and its offset in the weights file."""
        (folder / WEIGHTS_FILE).write_bytes(b"")

    def store(self, name: str, array: np.ndarray, dtype: str) -> str:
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

    def operand(self, tensor: str, dtype: str) -> str:
        """The key in `values` of a tensor. A weight is stored in `dtype` on first use."""
        if not tensor.startswith(WEIGHT):
            return tensor
        name = f"{tensor}:{dtype}"
        return name if name in self.values else self.store(name, self.read_weight(tensor), dtype)

    def read_weight(self, tensor: str) -> np.ndarray:
        return self.network.weights.read(tensor.removeprefix(WEIGHT))

    def native(self, node: Node) -> Sequence[ir.Value]:
        site = self.g.site = self.network.site(node)
        operands = {
            slot: self.values[self.operand(name, site.operands[slot].dtype)] for slot, name in node.inputs.items()
        }
        return node.op.define(self.g, operands)

    def simulated(self, node: Node) -> Sequence[ir.Value]:
        """A plugin as its kernel computes it: rounded operands, float32 inside, rounded results."""
        inner: dict[str, ir.Value] = {}
        for part in node.parts or [node]:
            site = self.network.site(part)
            operands = {}
            for slot, name in part.inputs.items():
                dtype = site.operands[slot].dtype
                operands[slot] = inner.get(name) or self.g.cast(self.values[self.operand(name, dtype)], widened(dtype))
            self.g.site = replace(site, dtype="float32")
            inner |= zip(part.outputs, part.op.define(self.g, operands), strict=True)
        return [self.g.cast(inner[name], self.network.tensors[name].dtype) for name in node.outputs]

    def write(self, path: Path, plugin: Callable[[Node], Sequence[ir.Value]]) -> None:
        """`plugin` writes the ONNX nodes for an op that has a kernel."""
        for node in self.network.nodes:
            self.g.scope = node.name
            results = plugin(node) if node.kernel else self.native(node)
            for name, value in zip(node.outputs, results, strict=True):
                value.name = name
                self.values[name] = describe(value, self.network.tensors[name])
        self.graph.outputs.extend(self.values[name] for name in self.network.outputs)
        ir.save(ir.Model(self.graph, ir_version=10, producer_name="trt-pipeline"), path)
