"""Triton's `config.pbtxt` for a bundle."""

import re
from collections.abc import Iterator

from pipeline.base.errors import InputError
from pipeline.base.specs import Spec
from pipeline.bundle.signature import Signature

_TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16"}
SMALL_BATCH = 16
"""Each batch size up to this gets a CUDA graph. Launches take the largest share of a small batch's time."""


def triton_type(dtype: str) -> str:
    """Returns the name of a dtype in Triton's protocol."""
    return _TYPES.get(dtype, dtype.upper())


def _quoted(text: str) -> str:
    return '"' + re.sub(rb"[^\w./:-]", lambda byte: b"\\%03o" % byte[0][0], text.encode()).decode() + '"'


def _tensor(side: str, name: str, spec: Spec, batched: bool, python: bool) -> Iterator[str]:
    """Yields the lines that declare an input or output. Triton's `dims` omit the batch axis, and cannot be empty."""
    if not spec.shape and not python:
        raise InputError(
            f"Triton's TensorRT back end takes no scalars, and '{name}' is one. Reshape it, or use --python"
        )
    dims = [size if isinstance(size, int) else -1 for size in spec.shape[batched:]]
    yield f"{side} {{"
    yield f"  name: {_quoted(name)}"
    yield f"  data_type: TYPE_{triton_type(spec.dtype)}"
    yield f"  dims: {dims or [1]}"
    if batched and not dims:
        yield "  reshape { shape: [] }"
    yield "}"


def _cuda_graphs(signature: Signature, max_batch_size: int) -> Iterator[str]:
    """Yields the lines that have Triton's TensorRT back end capture CUDA graphs, with the other dims at opt.

    There is no `graph_lower_bound`, under which Triton would pad a smaller request with uninitialised memory.
    """
    yield from ["optimization {", "  cuda {", "    graphs: true"]
    if max_batch_size:
        batch = str(next(iter(signature.inputs.values())).shape[0])
        tuned = [profile[batch][point] for profile in signature.profiles for point in ("opt", "max")]
        sizes = {size for size in [*range(1, SMALL_BATCH + 1), *tuned, max_batch_size] if size <= max_batch_size}
        yield from (f"    graph_spec {{ batch_size: {size} }}" for size in sorted(sizes))
    yield from ["  }", "}"]


def model_config(
    name: str, signature: Signature, python: bool, max_batch_size: int, instances: int, cuda_graphs: bool = False
) -> str:
    """Returns the text of `config.pbtxt`.

    With a `max_batch_size` of 0 the shapes include every axis, which also stops Triton from enabling batching itself.
    """
    lines = [f"name: {_quoted(name)}"]
    lines += ['backend: "python"'] if python else ['backend: "tensorrt"', 'platform: "tensorrt_plan"']
    lines += [f"max_batch_size: {max_batch_size}"]
    for side, specs in (("input", signature.inputs), ("output", signature.results if python else signature.outputs)):
        for tensor, spec in specs.items():
            lines += _tensor(side, tensor, spec, max_batch_size > 0, python)
    if max_batch_size:
        lines += ["dynamic_batching {}"]
    if cuda_graphs and not python:
        lines += _cuda_graphs(signature, max_batch_size)
    lines += ["instance_group {", "  kind: KIND_GPU", f"  count: {instances}"]
    if not python and len(signature.profiles) > 1:  # or else Triton uses only the first
        lines += [f'  profile: "{number}"' for number in range(len(signature.profiles))]
    return "\n".join([*lines, "}", ""])
