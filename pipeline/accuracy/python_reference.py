"""Runs a custom op's NumPy reference. This is the only place where the pipeline runs a user's Python."""

import runpy
import traceback
from collections.abc import Mapping

import numpy as np

from pipeline.dims import Dim, concrete, evaluate
from pipeline.dtypes import numpy_dtype, widened
from pipeline.errors import InputError
from pipeline.graph.network import WEIGHT, Network, Node
from pipeline.ops.custom import CustomOp


class PythonReference:
    def __init__(self, network: Network, node: Node) -> None:
        assert isinstance(node.op, CustomOp) and node.op.declared.numpy
        self.network, self.node, self.attrs = network, node, node.op.values
        self.path, self.name = node.op.declared.numpy
        try:
            self.function = runpy.run_path(str(self.path))[self.name]
        except Exception as error:
            raise InputError(f"cannot load the reference {self.name} from {self.path}: {error!r}") from None

    def _rounded(self, array: object, tensor: str) -> np.ndarray:
        dtype = self.network.tensors[tensor].dtype
        with np.errstate(over="ignore"):
            return np.asarray(array).astype(numpy_dtype(dtype)).astype(widened(dtype))

    def __call__(self, tensors: Mapping[str, np.ndarray], dims: Mapping[str, int]) -> dict[str, np.ndarray]:
        arguments = dict.fromkeys(self.node.op.inputs) | {
            slot: self._rounded(self.network.read_weight(name) if name.startswith(WEIGHT) else tensors[name], name)
            for slot, name in self.node.inputs.items()
        }
        attrs = {key: evaluate(value, dims) if isinstance(value, Dim) else value for key, value in self.attrs.items()}
        try:
            results = self.function(**arguments, **attrs)
        except Exception:
            raise InputError(f"the reference of op {self.node.name} failed:\n{traceback.format_exc(-1)}") from None
        results = results if isinstance(results, tuple | list) else [results]
        found = [list(np.shape(result)) for result in results]
        declared = [list(concrete(self.network.tensors[name].shape, dims)) for name in self.node.outputs]
        if found != declared:
            raise InputError(
                f"the reference of op {self.node.name} returned the shapes {found}, but the op declares {declared}"
            )
        return {name: self._rounded(result, name) for name, result in zip(self.node.outputs, results, strict=True)}
