"""Reads a dynamically quantised file as a floating one, whose weights keep their quantised values.

Such a file rounds each layer's input to 8 bits, at a scale that it finds over the whole batch as it runs. That is for
speed on a CPU. It makes a sample's result depend on its neighbours, and the smallest error upstream flips roundings, so
no engine could be held to the file's results. The rounding is therefore left out.
"""

from typing import Any

from pipeline.frontends.onnx.expanding import Expander, Expansion
from pipeline.frontends.onnx.onnx_runtime import attention
from pipeline.ir import Tensor, Unsupported, literal

ROUNDING_OPS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")
REMARK = "The file is dynamically quantised. The engine keeps its weights' values, but does not round the activations"


def _dequantized(g: Expansion, stored: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor | None:
    """Returns the floats that a weight stands for, or those that an activation was rounded from."""
    if rounding := g.made_by(stored, "DynamicQuantizeLinear"):
        return rounding.x if rounding.outputs == (stored, scale, zero) else None
    if not all(tensor.constant for tensor in (stored, scale, zero) if tensor):
        return None
    return g.Mul(g.Sub(g.floats(stored), g.floats(zero)) if zero else g.floats(stored), scale)


def _required(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise Unsupported("an 8-bit operand must be a constant, or come straight from DynamicQuantizeLinear")
    return tensor


def _scaled_product(g: Expansion, left: Tensor, right: Tensor) -> Tensor | None:
    """Reads the Mul that ends a quantised layer, `Cast(MatMulInteger(x, w)) * (x_scale * w_scale)`, as that layer."""
    for sums, scale in ((left, right), (right, left)):
        cast = g.made_by(sums, "Cast")
        layer = cast and g.made_by(cast.x, "MatMulInteger", "ConvInteger")
        rounding = layer and g.made_by(layer.x, "DynamicQuantizeLinear")
        if not (layer and rounding):
            continue
        own, scales = rounding.outputs[1], g.made_by(scale, "Mul")
        if scale is not own and not (scales and own in scales.inputs.values()):
            continue
        other = scales.other(own) if scales else literal(1, "float32")
        parameters = [tensor for tensor in (other, layer.operand(3)) if tensor]
        by_column = layer.is_a("MatMulInteger") and all(tensor.spec.rank < 2 for tensor in parameters)
        if by_column or all(tensor.shape in ((), (1,)) for tensor in parameters):
            x, weight = (
                _dequantized(g, layer.x, own, layer.operand(2)),
                _dequantized(g, layer.y, other, layer.operand(3)),
            )
            if x and weight:
                return g.node(layer.op.op.removesuffix("Integer"), x, weight, **vars(layer.op)["attrs"])
    return None


def _dequantized_rows(
    g: Expansion, rows: Tensor, scale: Tensor, zero: Tensor | None = None, **attrs: Any
) -> Tensor | None:
    """Reads a DequantizeLinear of the rows that were gathered from an 8-bit table as a Gather from a floating one."""
    gather = g.made_by(rows, "Gather")
    table = gather and scale.number is not None and _dequantized(g, gather.x, scale, zero)
    return g.Gather(table, gather.y, axis=gather.attr("axis", 0)) if gather and table else None


def _dynamic_matmul(
    g: Expansion, x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    return g.sum(g.MatMul(x, _required(_dequantized(g, weight, scale, zero))), bias)


def _integer_matmul(
    g: Expansion,
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    scale: Tensor,
    x_zero: Tensor | None = None,
    zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    return _dynamic_matmul(g, _required(_dequantized(g, x, x_scale, x_zero)), weight, scale, zero, bias)


def _integer_attention(
    g: Expansion,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    zero: Tensor | None = None,
    /,
    **attrs: Any,
) -> Tensor:
    x, weight = _required(_dequantized(g, x, x_scale, x_zero)), _required(_dequantized(g, weight, scale, zero))
    return attention(g, x, weight, bias, mask, **attrs)


FUSED_LAYERS: dict[str, Expander] = {
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _integer_matmul,
    "QAttention": _integer_attention,
}
"""The ops of the domain com.microsoft."""
LAYER_ENDS: dict[str, Expander] = {"Mul": _scaled_product, "DequantizeLinear": _dequantized_rows}
"""The standard ops that may end a quantised layer. Their expanders decline any other use."""
