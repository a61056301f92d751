"""The `model.py` of a bundle that Triton's Python back end serves. The bundle and the runtime are copied beside it."""

import ctypes
import json
import math
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))  # Triton puts it last, where another release would hide this one

import pipeline  # noqa: E402
from pipeline.base.dtypes import numpy_dtype  # noqa: E402
from pipeline.runtime import dlpack  # noqa: E402

Arrays = Mapping[str, np.ndarray]
CPU = (1, 0)


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        self.batched = json.loads(args["model_config"])["max_batch_size"] > 0
        self.engine = pipeline.load(HERE / "bundle", int(args["model_instance_device_id"]))

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        """Runs the requests that Triton has gathered as one batch. A bad one fails alone."""
        responses: list[Any] = [None] * len(requests)
        groups: dict[object, dict[int, Arrays]] = defaultdict(dict)
        for index, request in enumerate(requests):
            try:
                inputs = self._read(request)
            except pipeline.InputError as error:
                responses[index] = _failure(error)
            else:
                key = tuple(array.shape[1:] for array in inputs.values()) if self.batched else index
                groups[key][index] = inputs
        for group in groups.values():
            try:
                answers = [self._response(outputs) for outputs in self._run(list(group.values()))]
            except pipeline.PipelineError as error:
                answers = [_failure(error) for _ in group]
            for index, answer in zip(group, answers, strict=True):
                responses[index] = answer
        return responses

    def _read(self, request: Any) -> Arrays:
        inputs = {}
        for name, spec in self.engine.signature.inputs.items():
            array = _array(triton.get_input_tensor_by_name(request, name))
            inputs[name] = array if spec.rank else array.reshape(())
        self.engine.signature.match([array.shape for array in inputs.values()])
        return inputs

    def _run(self, group: Sequence[Arrays]) -> Sequence[Arrays]:
        if len(group) == 1:
            return [self.engine(**group[0])]
        outputs = self.engine(**{name: np.concatenate([inputs[name] for inputs in group]) for name in group[0]})
        ends = np.cumsum([len(next(iter(inputs.values()))) for inputs in group])
        return [{name: array[a:b] for name, array in outputs.items()} for a, b in zip([0, *ends], ends, strict=False)]

    def _response(self, outputs: Arrays) -> Any:
        return triton.InferenceResponse([_tensor(name, array) for name, array in outputs.items()])


def _failure(error: Exception) -> Any:
    code = triton.TritonError.INVALID_ARG if isinstance(error, pipeline.InputError) else triton.TritonError.INTERNAL
    return triton.InferenceResponse(error=triton.TritonError(str(error), code))


# Tensors pass through DLPack in both directions. Triton's NumPy interface has no bfloat16, and in release 24.10 it is
# built with pybind11 2.10, which reads every item size of NumPy 2 as 0. There `as_numpy` repeats an input's first
# element, and `Tensor(name, array)` holds no bytes, both without an error.
def _array(tensor: Any) -> np.ndarray:
    """Views an input where it lies, in host memory that Triton keeps for as long as the request."""
    view = dlpack.view(tensor.to_dlpack())
    dtype = numpy_dtype(view.dtype)
    content = (ctypes.c_char * (math.prod(view.shape) * dtype.itemsize)).from_address(view.pointer)
    return np.ndarray(view.shape, dtype, memoryview(content))


def _tensor(name: str, array: np.ndarray) -> Any:
    """Wraps an output, which the capsule keeps alive until Triton has copied it. A scalar gains an axis."""
    array = np.ascontiguousarray(array)
    return triton.Tensor.from_dlpack(name, dlpack.capsule(array, array.ctypes.data, array.shape, array.dtype.name, CPU))
