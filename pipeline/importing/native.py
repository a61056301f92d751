"""The ops for nodes that stay as they are. They run native."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import onnx_ir as ir
from pydantic import create_model

from pipeline.config.domain import Domain
from pipeline.config.schema import EIGHT_BIT, PRECISION_DTYPES
from pipeline.dims import Size, volume
from pipeline.dtypes import DTYPES, widened
from pipeline.importing.opsets import schema_of
from pipeline.ops.base import Kernel, Op, Results, Site, Specs, Values
from pipeline.ops.conv import Conv2d
from pipeline.ops.inference import Operand
from pipeline.ops.quantization import quantized
from pipeline.ops.standard import takes
from pipeline.specs import Spec

if TYPE_CHECKING:
    from pipeline.ops.emitter import Emitter

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def literal(g: Emitter, operand: Operand) -> ir.Value:
    if not operand.sizes:
        return g.constant(operand.values, np.dtype(operand.spec.dtype))
    sizes = g.sizes(operand.sizes)
    sizes = sizes if operand.spec.rank == 1 else g.reshape(sizes, *operand.spec.shape)
    return sizes if operand.spec.dtype == "int64" else g.cast(sizes, operand.spec.dtype)


class OnnxNode(Op):
    """A standard node. The slot of its input n is `xn`, unless that input is among `literals`."""

    any_dtype = True

    attrs: dict[str, Any] = {}
    literals: dict[int, Any] = {}
    """The Operands that are written into the node, by position."""
    inferred: tuple[Any, ...]

    def infer(self, t: Specs, fit: Domain) -> Sequence[Spec]:
        return self.inferred

    def precision_for(self, t: Specs, asked: str, pinned: bool) -> str:
        asked = super().precision_for(t, asked, pinned)
        floating = [int(slot[1:]) for slot, spec in t.items() if spec.floating]
        return asked if all(takes(schema_of(self.op), n, PRECISION_DTYPES[asked]) for n in floating) else "fp32"

    def define(self, g: Emitter, v: Values) -> Results:
        values = {int(slot[1:]): value for slot, value in v.items()}
        values |= {position: literal(g, operand) for position, operand in self.literals.items()}
        attrs = {key: ir.tensor(value) if isinstance(value, np.ndarray) else value for key, value in self.attrs.items()}
        if self.op == "Cast":
            attrs = {"to": DTYPES[g.site.results[0].dtype].onnx}
        results = g.node(self.op, [values.get(n) for n in range(max(values) + 1)], attrs, len(self.inferred))
        # A floating result has the type of a floating input. Without one, it is float32.
        follows = self.op == "Cast" or any(spec.floating for spec in g.site.operands.values())
        return [
            value if follows or not spec.floating else g.cast(value, spec.dtype)
            for value, spec in zip(results, g.site.results, strict=True)
        ]

    def flops(self, site: Site) -> Size:
        if self.op not in PRODUCTS or not {"x0", "x1"} <= site.operands.keys():
            return 0
        x, weight = site.operands["x0"].shape, site.operands["x1"].shape
        if self.op.startswith("Conv"):
            return 2 * volume(site.results[0].shape if self.op == "Conv" else x) * volume(weight[1:])
        return 2 * volume(site.results[0].shape) * x[0 if self.attrs.get("transA") else -1]


class QuantizedNode(OnnxNode):
    """A node in a quantised part of the file. It stays in float32, so that the scales are exact and TensorRT sees the
    pattern that it turns into 8-bit layers."""

    bits: str

    def precision_for(self, t: Specs, asked: str, pinned: bool) -> str:
        return self.bits

    def types(self, site: Site, formats: Collection[str]) -> tuple[Specs, Sequence[Spec]]:
        operands = {slot: spec.typed(widened(spec.dtype)) for slot, spec in site.operands.items()}
        return operands, [spec.typed(widened(spec.dtype)) for spec in site.results]


class QuantizeDequantize(QuantizedNode):
    """A Q/DQ pair. Its literals are the scale and the zero point.

    TensorRT takes only symmetric pairs, so any other is written out in arithmetic.
    """

    op = "QuantizeDequantize"

    def define(self, g: Emitter, v: Values) -> Results:
        scale, zero = (self.literals[position].values for position in (1, 2))
        if symmetric(zero):
            pair = g.constant(scale, "float32"), g.constant(zero, zero.dtype)
            return [g.DequantizeLinear(g.QuantizeLinear(v["x0"], *pair, **self.attrs), *pair, **self.attrs)]
        rank, span = g.site.results[0].rank, np.iinfo(zero.dtype)
        shape = (-1, *[1] * (rank - 1 - self.attrs.get("axis", 1) % rank)) if scale.size > 1 else ()
        step, low, high = (
            g.constant(np.reshape(array, shape), "float32")
            for array in (scale, span.min - zero.astype(float), span.max - zero.astype(float))
        )
        return [g.Mul(g.Min(g.Max(g.Round(g.Div(v["x0"], step)), low), high), step)]


def symmetric(zero: np.ndarray) -> bool:
    return zero.dtype.name in ("int8", "float8_e4m3fn") and not zero.astype(np.float32).any()


@functools.cache
def node_class(kind: str, quantised: bool) -> type[OnnxNode]:
    made: type[OnnxNode] = create_model(kind, __base__=QuantizedNode if quantised else OnnxNode)
    made.op, made.eight_bit = kind, EIGHT_BIT if quantised and kind in PRODUCTS else ()
    return made


class EightBitConv2d(Conv2d):
    """A convolution that is quantised as a native layer, with a scale for each output channel. Its kernel is 16-bit."""

    eight_bit: ClassVar[tuple[str, ...]] = EIGHT_BIT

    def calibrated(self, site: Site) -> tuple[str, ...]:
        return ("x",)

    def define(self, g: Emitter, v: Values) -> Results:
        return super().define(
            g, {**v, "x": quantized(g, v["x"], "x", 1), "filter": quantized(g, v["filter"], "filter", 1)}
        )

    def kernel(self, site: Site) -> Kernel | None:  # type: ignore[override]
        return None if site.quantized else super().kernel(site)
