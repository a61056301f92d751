"""Computes the tensors that do not depend on data. The ops that exporters use for shapes are done in NumPy."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from pipeline.config.domain import Domain, Misfit
from pipeline.dims import Dim, Size, arithmetic, concrete, names
from pipeline.importing.steps import Step, Tensor, upstream
from pipeline.ops.emitter import OPSET
from pipeline.ops.inference import Operand, dtype_name, formula, make_node, type_proto
from pipeline.specs import Spec

LONG_FORMULA = 120


def _slice(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = slice(starts[i], ends[i], 1 if steps is None else steps[i])
    return x[tuple(index)]


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _spread(values: np.ndarray, x: np.ndarray, axis: int, block_size: int) -> np.ndarray:
    """A scale or zero point, shaped to broadcast with x."""
    values = values.astype(np.float32)
    if block_size:
        return np.take(values, np.arange(x.shape[axis]) // block_size, axis)
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.size > 1 else values.reshape(())


def _dequantize(
    x: np.ndarray, scale: np.ndarray, zero: Any = None, axis: int = 1, block_size: int = 0, **_: Any
) -> Any:
    offset = 0 if zero is None else _spread(zero, x, axis, block_size)
    return (x.astype(np.float32) - offset) * _spread(scale, x, axis, block_size)


# These only move values, or add and multiply them, so they take dynamic sizes too.
ON_SIZES: dict[str, Callable[..., Any]] = {
    "Reshape": lambda x, shape: x.reshape(shape),
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Slice": _slice,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Split": lambda x, lengths, axis=0: tuple(np.split(x, np.cumsum(lengths)[:-1], axis)),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Where": np.where,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "ReduceProd": lambda x, axes=None, keepdims=1, noop_with_empty_axes=0: np.prod(
        x, None if axes is None else tuple(axes), x.dtype, keepdims=bool(keepdims)
    ),
}
COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
_NUMPY: dict[str, Callable[..., Any]] = {
    **ON_SIZES,
    **COMPARISONS,
    "Cast": lambda x, to, **_: x.astype(dtype_name(to)),
    "ConstantOfShape": lambda shape, value=None: np.full(shape, np.float32(0) if value is None else value.flat[0]),
    "DequantizeLinear": _dequantize,
    "Div": _divide,
    "Mod": lambda x, y, fmod=0: np.fmod(x, y) if fmod else np.mod(x, y),
    "Not": np.logical_not,
    "Sqrt": np.sqrt,
}


@functools.lru_cache(maxsize=64)
def _session(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = 4, 1, False
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _in_onnx_runtime(kind: str, attrs: Mapping[str, Any], arrays: Sequence[Any], count: int) -> Any:
    feed = {str(index): np.asarray(array, order="C") for index, array in enumerate(arrays) if array is not None}
    node = make_node(kind, attrs, arrays, count)
    inputs = [onnx.helper.make_value_info(name, type_proto(Spec(a.dtype.name, a.shape))) for name, a in feed.items()]
    graph = onnx.helper.make_graph([node], kind, inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
    return tuple(_session(model.SerializeToString()).run(None, feed))


def compute(kind: str, attrs: Mapping[str, Any], arrays: Sequence[Any], count: int) -> list[np.ndarray]:
    """Raises Misfit."""
    try:
        with np.errstate(all="ignore"):
            found = _NUMPY[kind](*arrays, **attrs) if kind in _NUMPY else _in_onnx_runtime(kind, attrs, arrays, count)
    except Exception as error:  # ONNX Runtime's errors have no common base
        raise Misfit(f"cannot compute {kind} on its constant inputs: {error}") from None
    return [np.asarray(array) for array in (found if isinstance(found, tuple) else [found])]


def value_of(tensor: Tensor, dims: Mapping[str, int] | None = None) -> np.ndarray:
    """A tensor that does not depend on data, at these dims."""
    dims = dims or {}
    steps = upstream([tensor], lambda other: other.values is not None or other.load is not None)
    last_use = {operand: step for step in steps for operand in step.inputs}
    found: dict[Tensor, np.ndarray] = {}

    def read(other: Tensor) -> Any:
        if other in found:
            return found[other]
        return other.load() if other.load else Operand(other.spec, other.values).at(dims).values

    for step in steps:
        attrs = {"shape": concrete(step.result.shape, dims)} if step.kind == "Reshape" else step.attrs
        arrays = [operand and read(operand) for operand in step.operands]
        found |= zip(step.outputs, compute(step.kind, attrs, arrays, len(step.outputs)), strict=True)
        for operand in step.inputs:
            if last_use[operand] is step:
                found.pop(operand, None)
    return read(tensor)


def small_points(fit: Domain, dims: set[str]) -> Iterator[dict[str, int]]:
    """Small values, which differ from dim to dim. No profile's range is left."""
    seen = []
    for profile in fit.profiles:
        for steps in (0, 2):
            point = {
                name: min(span.min + (steps + index * bool(steps)) * span.multiple_of, span.max)
                for index, (name, span) in enumerate(profile.items())
            }
            if (key := [point[name] for name in sorted(dims)]) not in seen:
                seen.append(key)
                yield point


def simplified(size: Size, fit: Domain) -> Size:
    """Nested divisions, as padding to whole windows makes, often come to one within the dims' ranges.

    A short formula stays, as products of sizes divide exactly only while their factors are spelled alike.
    """
    if isinstance(size, int) or len(str(size)) < LONG_FORMULA:
        return size
    dims = names(size)
    found = formula(fit.values(size), map(Dim.named, dims) if len(dims) == 1 else (), fit.grid(dims))
    return size if found is None or len(str(found)) >= len(str(size)) else found


def least(left: Size, right: Size, fit: Domain) -> Size:
    gap = fit.values(left - right)
    return left if (gap <= 0).all() else right if (gap >= 0).all() else arithmetic("min", left, right)


def most(left: Size, right: Size, fit: Domain) -> Size:
    return -least(-left, -right, fit)


def on_sizes(step: Step, fit: Domain) -> list[np.ndarray] | None:
    """The results, as arrays of objects, of a step whose inputs hold dynamic sizes. None if they have no formula."""
    kind, arrays = step.kind, [operand.values if operand else None for operand in step.operands]
    sized = [array is not None and array.dtype == object for array in arrays]
    if kind == "Cast":
        return [np.asarray(step.x.values)] if step.result.spec.dtype in ("int32", "int64") else None
    if kind in ON_SIZES:
        steering = sized[:1] if kind == "Where" else sized[1:] * (kind not in ("Concat", "Add", "Sub", "Mul"))
        if any(steering):
            return None
        attrs = {"shape": step.result.shape} if kind == "Reshape" else step.attrs
        return compute(kind, attrs, arrays, len(step.outputs))

    def pair(left: Size, right: Size) -> Size | bool | None:
        if kind in COMPARISONS:
            holds = COMPARISONS[kind](fit.values(left - right), 0)
            return bool(holds[0]) if holds.all() or not holds.any() else None
        if kind in ("Min", "Max"):
            return (least if kind == "Min" else most)(left, right, fit)
        floors = kind == "Mod" and not step.attrs.get("fmod")
        if ((fit.values(left) < 0).any() and not floors) or (fit.values(right) <= 0).any():
            return None
        return left // right if kind == "Div" else left % right

    if kind not in (*COMPARISONS, "Min", "Max", "Div", "Mod") or len(arrays) != 2:
        return None
    sides = (array.astype(object).flat for array in np.broadcast_arrays(*map(np.asarray, arrays)))
    found = list(itertools.starmap(pair, zip(*sides, strict=True)))
    return None if None in found else [np.array(found, object).reshape(concrete(step.result.shape, {}))]
