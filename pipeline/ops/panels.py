"""Packs weights for the fused kernels, in the layout that plugin_src/transformer/sm90_fused.cuh describes."""

from collections.abc import Iterable

import numpy as np

from pipeline.base.dtypes import numpy_dtype
from pipeline.ir import Arrays
from pipeline.ir.op import OpContext
from pipeline.ops.quantization import quantize_rows, row_scales

_PLACES = np.arange(32)
# The real column at each of 32 places: of a product's results, and of a 16-bit operand; then of an 8-bit operand.
_ORDER = _PLACES % 8 // 2 * 8 + _PLACES // 8 * 2 + _PLACES % 2
_ORDER_8_BIT = _PLACES % 16 // 4 * 8 + _PLACES // 16 * 4 + _PLACES % 4


def stored(weight: np.ndarray, context: OpContext) -> np.ndarray:
    """Returns a weight `[N, K]` in the type that the tensor cores read."""
    with np.errstate(over="ignore"):
        if context.quantized:
            return quantize_rows(weight, context.precision)
        return weight.astype(numpy_dtype(context.dtype))


def panels(products: Iterable[np.ndarray]) -> np.ndarray:
    """Returns the swizzled bytes of `stored` matrices, one for each GEMM in the order that the kernel runs them."""
    return np.concatenate([_swizzled(matrix) for matrix in products])


def _swizzled(matrix: np.ndarray) -> np.ndarray:
    rows, columns = matrix.shape
    depth_order = _ORDER_8_BIT if matrix.itemsize == 1 else _ORDER
    ordered = matrix.reshape(-1, 32, columns // 32, 32)[:, _ORDER][..., depth_order].reshape(rows, columns)
    size = columns * matrix.itemsize
    depth = 192 if size % 192 == 0 else 128 if size % 128 == 0 else size
    width = next(width for width in (128, 64, 32) if depth % width == 0)
    boxes = np.ascontiguousarray(ordered).view(np.uint8).reshape(rows, -1, width // 16, 16).swapaxes(0, 1)
    row = np.arange(rows)[:, None]
    return boxes[:, row, np.arange(width // 16) ^ (row * width // 128 % (width // 16))].ravel()


def vectors(arrays: Arrays, context: OpContext, norm: str | None, layers: Iterable[str]) -> np.ndarray:
    """Joins the weight and bias of the norm, if there is one, then each layer's bias and, in 8 bits, its scales.

    `norm` and `layers` are the prefixes of those ops' slots.
    """

    def bias(prefix: str) -> np.ndarray:
        return arrays.get(f"{prefix}bias", np.zeros(len(arrays[f"{prefix}weight"])))

    parts = [arrays[f"{norm}weight"], bias(norm)] if norm else []
    for prefix in layers:
        parts.append(bias(prefix))
        if context.quantized:
            parts.append(row_scales(arrays[f"{prefix}weight"], context.precision))
    return np.concatenate(parts)
