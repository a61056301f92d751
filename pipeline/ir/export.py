"""Writes a network as an ONNX file, with its weights in a file beside it. One weight is in memory at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from pipeline.dtypes import DTYPES, numpy_dtype, widened
from pipeline.expressions import dump_size
from pipeline.graph.network import Network, Node
from pipeline.ops.base import Site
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

    def value(self, tensor: str) -> ir.Value:
        """A weight is stored on first use."""
        if tensor not in self.values:
            self.store(tensor, self.network.read_weight(tensor), self.network.tensors[tensor].dtype)
        return self.values[tensor]

    def _define(self, node: Node, site: Site, operands: Mapping[str, ir.Value]) -> Sequence[ir.Value]:
        self.g.site, self.g.weight = site, lambda slot: self.network.read_weight(node.inputs[slot])
        return node.op.define(self.g, operands)

    def native(self, node: Node) -> Sequence[ir.Value]:
        return self._define(
            node, self.network.site(node), {slot: self.value(name) for slot, name in node.inputs.items()}
        )

    def simulated(self, node: Node) -> Sequence[ir.Value]:
        """A plugin as its kernel computes it: rounded operands, float32 inside, rounded results."""
        inner: dict[str, ir.Value] = {}
        for part in node.parts or [node]:
            site = self.network.site(part)
            operands = {
                slot: inner.get(name) or self.g.cast(self.value(name), widened(site.operands[slot].dtype))
                for slot, name in part.inputs.items()
            }
            results = [spec.typed(widened(spec.dtype)) for spec in site.results]
            inner |= zip(
                part.outputs, self._define(part, replace(site, dtype="float32", results=results), operands), strict=True
            )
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
