"""The Q/DQ pairs of a model that is already quantised, which keep their scales."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import create_model

from pipeline.base.dtypes import widened
from pipeline.config.schema import EIGHT_BIT
from pipeline.ir import Builder, Domain, Node, Spec, Tensor, weight
from pipeline.ir.op import Emitter, OpContext, Results, Specs, Values
from pipeline.ops.onnx.base import OnnxOp, onnx_node


def _spread(values: np.ndarray, rank: int, axis: int) -> np.ndarray:
    """Shapes a scale or a zero point so that it broadcasts along `axis`."""
    return values.reshape(-1, *[1] * (rank - 1 - axis % rank)) if values.size > 1 else values.reshape(())


def _dequantize(x: np.ndarray, scale: np.ndarray, zero: Any = None, axis: int = 1, block_size: int = 0) -> Any:
    def along(values: np.ndarray) -> np.ndarray:
        blocks = np.take(values, np.arange(x.shape[axis]) // block_size, axis) if block_size else None
        return (_spread(values, x.ndim, axis) if blocks is None else blocks).astype(np.float32)

    return (x.astype(np.float32) - (0 if zero is None else along(zero))) * along(scale)


def _symmetric(zero: np.ndarray) -> bool:
    return zero.dtype.name in ("int8", "float8_e4m3fn") and not zero.astype(np.float32).any()


def _axis(node: Node) -> int:
    return node.attr("axis", 1) % max(node.x.spec.rank, 1)


def _parameters(node: Node, stored: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the scale and the zero point, if they are constants for the tensor or for its channels."""
    if not all(tensor.constant for tensor in list(node.inputs.values())[1:]) or node.attr("block_size"):
        return None
    scale, zero = node.y.read(), node.operand(2)
    zeros = zero.read() if zero else np.zeros(scale.shape, stored.spec.dtype)
    return (scale.reshape(()), zeros.reshape(())) if scale.size == 1 else (scale, zeros)


class InQuantizedPart(OnnxOp):
    """A node in a quantised part of a file.

    It stays in float32, so that the scales are exact and TensorRT sees the pattern that it turns into 8-bit layers.
    """

    bits: str = ""
    """The precision that it is reported in."""

    def precision_for(self, node: Node, asked: str, pinned: bool) -> str:
        return self.bits

    def types(self, context: OpContext, formats: Collection[str]) -> tuple[Specs, Sequence[Spec]]:
        operands = {slot: spec.typed(widened(spec.dtype)) for slot, spec in context.operands.items()}
        return operands, [spec.typed(widened(spec.dtype)) for spec in context.results]


@functools.cache
def in_quantized_part(op: type[OnnxOp]) -> type[InQuantizedPart]:
    """Returns the form of an ONNX op that stays as a quantised file has it."""
    if issubclass(op, InQuantizedPart):
        return op
    bases: Any = (InQuantizedPart, op)
    made: type[InQuantizedPart] = create_model(op.op, __base__=bases)
    made.op, made.eight_bit = op.op, EIGHT_BIT if op.gemm else ()
    return made


class QuantizeDequantize(InQuantizedPart):
    """A Q/DQ pair as one op. TensorRT takes only symmetric pairs, so any other is written out in arithmetic."""

    op = "QuantizeDequantize"
    mixing_shows = True

    scale: Any
    zero: Any

    def quantizes(self, node: Node) -> str:
        return "fp8" if self.zero.dtype.name == "float8_e4m3fn" else "int8"

    def inlines(self, slot: str, tensor: Tensor) -> bool:
        return False

    def results(self, node: Node, domain: Domain, count: int) -> Sequence[Spec]:
        return [node.x.spec]

    def define(self, g: Emitter, operands: Values) -> Results:
        x, zero = operands["x0"], self.zero
        if _symmetric(zero):
            pair = g.constant(self.scale, "float32"), g.constant(zero, zero.dtype)
            return [g.DequantizeLinear(g.QuantizeLinear(x, *pair, **self.attrs), *pair, **self.attrs)]
        span = np.iinfo(zero.dtype)
        step, low, high = (
            g.constant(_spread(np.asarray(array), g.context.results[0].rank, self.attrs.get("axis", 1)), "float32")
            for array in (self.scale, span.min - zero.astype(float), span.max - zero.astype(float))
        )
        return [g.Mul(g.Min(g.Max(g.Round(g.Div(x, step)), low), high), step)]


class Quantizer(OnnxOp):
    kinds = "QuantizeLinear DequantizeLinear"
    numpy = {"DequantizeLinear": _dequantize}
    mixing_shows = True

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        """Drops the attribute that a later opset added for floating types, which are all float32 here."""
        later = "precision" if self.op == "QuantizeLinear" else "output_dtype"
        return onnx_node(node, self.op, node.operands, **{k: v for k, v in self.attrs.items() if k != later})

    def quantizes(self, node: Node) -> str:
        return "fp8" if any(tensor.spec.dtype == "float8_e4m3fn" for tensor in node.tensors) else "int8"

    def fold(self, node: Node, domain: Domain) -> None:
        """Leaves even a small constant as it is, so that its pair can be found."""

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        results = builder.add(node, count)
        pair = self.op == "DequantizeLinear" and _paired(builder, builder.producers[results[0]])
        return [pair] if pair else results


def _paired(builder: Builder, dequantize: Node) -> Tensor | None:
    """Adds one node that does the work of a Q/DQ pair, and returns its result. None leaves the nodes as they are.

    A stored weight is turned to floats, which the pair turns back exactly.
    """
    stored, moves = dequantize.x, []
    if not (parameters := _parameters(dequantize, stored)):
        return None
    scale, zero = parameters
    while not scale.ndim and (move := builder.producers.get(stored)) and move.op.permutes:
        moves.append(move)
        stored = move.x
    quantize = builder.producers.get(stored)
    theirs = quantize and quantize.is_a("QuantizeLinear") and _parameters(quantize, stored)
    if quantize and theirs and all(map(np.array_equal, parameters, theirs)):
        if not (_symmetric(zero) or zero.dtype.kind in "iu") or (scale.ndim and _axis(quantize) != _axis(dequantize)):
            return None
        x, sources = quantize.x, (*dequantize.sources, *quantize.sources)
    elif stored.constant and _symmetric(zero):
        floats = dequantize.result
        x, sources, moves = weight(floats.name, floats.spec, floats.read), dequantize.sources, []
    else:
        return None
    op = QuantizeDequantize(attrs={"axis": _axis(dequantize)} if scale.ndim else {}, scale=scale, zero=zero)
    # Even on a weight it counts as depending on data, so that it is not folded away.
    result = builder.append(replace(dequantize, op=op, inputs={"x0": x}, sources=sources), [x.spec]).result
    for move in reversed(moves):  # those between the two now move floats
        again = replace(move, inputs={**move.inputs, "x0": result})
        result = builder.append(again, [x.spec.shaped(*move.result.shape)]).result
    return result
