"""Runs a custom op's NumPy reference. This is the only place where the pipeline runs a user's Python."""

import contextlib
import runpy
import site
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from pipeline.base.dtypes import numpy_dtype, widened
from pipeline.base.errors import InputError
from pipeline.ir import Dim, Node, Tensor, concrete, evaluate
from pipeline.ops.custom import CustomOp


@contextlib.contextmanager
def _fresh_imports(folder: Path) -> Iterator[None]:
    """Lets a reference import the modules beside it, and forgets the user's modules afterwards, so that edits count."""
    known, wrote_bytecode, entry = set(sys.modules), sys.dont_write_bytecode, str(folder.absolute())
    sys.path.append(entry)
    sys.dont_write_bytecode = True  # Python would miss an edit within the same second
    try:
        yield
    finally:
        sys.path.remove(entry)
        sys.dont_write_bytecode = wrote_bytecode
        installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
        for name in sys.modules.keys() - known:
            file = str(vars(sys.modules[name]).get("__file__"))
            if file.endswith(".py") and name.partition(".")[0] not in known and not file.startswith(installed):
                del sys.modules[name]


class PythonReference:
    def __init__(self, node: Node) -> None:
        assert isinstance(node.op, CustomOp) and node.op.declared.numpy
        self.node, self.attrs = node, node.op.values
        self.path, self.name = node.op.declared.numpy
        try:
            with _fresh_imports(self.path.parent):
                self.function = runpy.run_path(str(self.path))[self.name]
        except Exception as error:
            raise InputError(f"cannot load the reference {self.name} from {self.path}: {error!r}") from None

    def _rounded(self, array: object, tensor: Tensor) -> np.ndarray:
        dtype = tensor.spec.dtype
        with np.errstate(over="ignore"):
            return np.asarray(array).astype(numpy_dtype(dtype)).astype(widened(dtype))

    def __call__(self, tensors: Mapping[str, np.ndarray], dims: Mapping[str, int]) -> dict[str, np.ndarray]:
        arguments = dict.fromkeys(self.node.op.inputs) | {
            slot: self._rounded(tensor.stored() if tensor.constant else tensors[tensor.name], tensor)
            for slot, tensor in self.node.inputs.items()
        }
        attrs = {key: evaluate(value, dims) if isinstance(value, Dim) else value for key, value in self.attrs.items()}
        try:
            with _fresh_imports(self.path.parent):
                results = self.function(**arguments, **attrs)
        except Exception:
            raise InputError(f"the reference of op {self.node.name} failed:\n{traceback.format_exc(-1)}") from None
        results = results if isinstance(results, tuple | list) else [results]
        found = [list(np.shape(result)) for result in results]
        declared = [list(concrete(tensor.shape, dims)) for tensor in self.node.outputs]
        if found != declared:
            raise InputError(
                f"the reference of op {self.node.name} returned the shapes {found}, but the op declares {declared}"
            )
        return {t.name: self._rounded(result, t) for t, result in zip(self.node.outputs, results, strict=True)}
