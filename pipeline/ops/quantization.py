"""8-bit operands: as the native layers take them, as the kernels compute them, and as they are stored."""

from collections.abc import Callable

import numpy as np

from pipeline.ir import Arrays, Packed
from pipeline.ir.op import Emitter, OpContext, Value

LARGEST = {"int8": 127.0, "fp8": 448.0}
CPP_TYPES = {"int8": "int8_t", "fp8": "__nv_fp8_e4m3"}
BLOCK = 128
"""This many values of a row share a scale. It equals kBlock in plugin_src/gemm/problem.cuh."""
_FLOAT8 = 17  # ONNX's FLOAT8E4M3FN


def storage(precision: str) -> np.dtype:
    import ml_dtypes

    return np.dtype(np.int8 if precision == "int8" else ml_dtypes.float8_e4m3fn)


def operand_type(context: OpContext) -> str:
    """Returns the C++ type that the tensor cores read."""
    return CPP_TYPES.get(context.precision, context.cpp)


def round_to(values: np.ndarray, precision: str) -> np.ndarray:
    values = np.clip(np.rint(values), -128, 127) if precision == "int8" else np.clip(values, -448, 448)
    return values.astype(storage(precision))


def row_scales(rows: np.ndarray, precision: str, scale: float | None = None) -> np.ndarray:
    if scale is not None:
        return np.full(len(rows), scale)
    return np.maximum(np.abs(rows).max(axis=1), 1e-30) / LARGEST[precision]


def quantize_rows(rows: np.ndarray, precision: str, scale: float | None = None) -> np.ndarray:
    """Returns the bytes of a matrix that has been divided by its `row_scales` and rounded to 8 bits."""
    if rows.dtype == np.int8:
        return rows
    scales = row_scales(rows, precision, scale).astype(np.float32)
    with np.errstate(invalid="ignore"):  # a NaN weight has a NaN scale
        return round_to(rows / scales[:, None], precision).view(np.int8)


def packed_rows(
    context: OpContext, slot: str, transposed: bool = False, scale: float | None = None
) -> tuple[Packed | str, Packed | None]:
    """Returns the kernel operands for a weight `[N, K]` and its rows' scales.

    In 8 bits the weight is quantised and padded to multiples of 16. Otherwise it stays as it is, and has no scales.
    """
    if not context.quantized:
        return slot, None

    def rows(arrays: Arrays) -> np.ndarray:
        return arrays[slot].T if transposed else arrays[slot]

    return packed_matrix(context, rows, scale)


def packed_matrix(
    context: OpContext, rows: Callable[[Arrays], np.ndarray], scale: float | None = None
) -> tuple[Packed, Packed]:
    """Returns the matrix that `rows` makes in 8 bits, padded to multiples of 16, and the scales of its rows."""

    def padded(arrays: Arrays) -> np.ndarray:
        values = quantize_rows(rows(arrays), context.precision, scale)
        return np.pad(values, [(0, -size % 16) for size in values.shape])

    return Packed("int8", padded), Packed("float32", lambda arrays: row_scales(rows(arrays), context.precision, scale))


def rounded_steps(g: Emitter, steps: Value, precision: str) -> Value:
    """Rounds float32 values to the nearest that the 8-bit type holds, and returns them as float32."""
    if precision == "fp8":
        return g.cast(g.Cast(steps, to=_FLOAT8), "float32")
    return g.Clip(g.Round(steps), g.constant(-128, "float32"), g.constant(127, "float32"))


def scaled_at_run_time(g: Emitter, value: Value, axis: int, scale: float | None = None) -> Value:
    """Rounds a float32 operand to 8 bits as a kernel does at run time, and returns it as float32."""
    step = g.constant(scale, "float32") if scale else None
    if step is None:
        top = g.Max(g.ReduceMax(g.Abs(value), g.constant([axis])), g.constant(1e-30, "float32"))
        step = g.Div(top, g.constant(LARGEST[g.context.precision], "float32"))
    return g.Mul(rounded_steps(g, g.Div(value, step), g.context.precision), step)


def quantized(
    g: Emitter, value: Value, slot: str, axis: int, scale: float | None = None, dtype: str | None = None
) -> Value:
    """Rounds a GEMM's operand, whose type is `dtype`, to the op's precision. `axis` is the one summed over.

    Natively that is TensorRT's Q/DQ pair: symmetric, per channel for a weight matrix, and else per tensor.
    """
    context, dtype = g.context, dtype or g.context.dtype
    if not context.quantized:
        return value
    if context.impl == "plugin":
        return scaled_at_run_time(g, value, axis, scale)
    thresholds = np.array(context.thresholds.get(slot, np.nan))
    attrs: dict[str, int] = {}
    if scale is None and slot in context.constants:
        weight = np.abs(g.weight(slot))
        if slot == "filter":  # a convolution's, with its output channels first
            weight = weight.reshape(len(weight), -1)
        thresholds, attrs = (weight.max(axis), {"axis": 1 - axis % 2}) if weight.ndim == 2 else (weight.max(), {})
    else:
        assert scale or slot in context.thresholds, f"{slot} has not been calibrated"
    steps = np.asarray(scale or np.maximum(thresholds, 1e-20) / LARGEST[context.precision])
    # Rounded up, so that the threshold stays in range and no scale is zero.
    rounded = steps.astype(dtype)
    rounded = np.where(rounded <= steps * (1 - 1e-6), np.nextafter(rounded, np.inf, dtype=dtype), rounded)
    step, zero = g.constant(rounded, dtype), g.constant(np.zeros(steps.shape), storage(context.precision))
    return g.DequantizeLinear(g.QuantizeLinear(value, step, zero, **attrs), step, zero, **attrs)
