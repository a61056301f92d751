from collections.abc import Sequence
from typing import Literal

import numpy as np

from pipeline.ir import (
    Domain,
    Kernel,
    Match,
    Node,
    Operand,
    Pattern,
    Rewriter,
    Size,
    Spec,
    Tensor,
    concrete,
    require,
    rule,
    volume,
    weight,
)
from pipeline.ir.op import (
    Emitter,
    Op,
    OpContext,
    Reading,
    Results,
    Specs,
    Value,
    Values,
    expect_shape,
    expect_weight,
    ranked,
)
from pipeline.ops.quantization import BLOCK, operand_type, packed_rows, quantized
from pipeline.ops.recognition import as_vector, substitute, with_bias


def linear_operands(node: Node) -> dict[str, Tensor | None] | None:
    """Returns the operands with which `linear` does what a MatMul or a Gemm does, or None if it cannot."""
    x, matrix = node.x, node.y
    if x.constant or not (matrix.constant and matrix.spec.floating and matrix.spec.rank == 2) or node.attr("transA"):
        return None
    rows, alpha, order = matrix, node.attr("alpha", 1), 1 if node.attr("transB") else -1
    if (alpha, order) != (1, 1):

        def load() -> np.ndarray:
            array = np.ascontiguousarray(matrix.read().transpose((0, 1)[::order]))
            return array if alpha == 1 else array * np.float32(alpha)

        rows = weight(matrix.name, matrix.spec.shaped(*matrix.shape[::order]), load)
    added = node.operand(2)
    bias = added and as_vector(added, node.result, node.attr("beta", 1))
    return None if added and not bias else {"x": x, "weight": rows, "bias": bias}


def joined_weights(layers: Sequence[Node]) -> dict[str, Tensor]:
    """Returns the weight and the bias of one linear layer whose result holds those of these layers, side by side."""
    first = layers[0].inputs["weight"]
    widths = concrete([layer.result.shape[-1] for layer in layers], {})

    def joined(slot: str, *depth: Size) -> Tensor:
        def load() -> np.ndarray:
            parts = zip((layer.inputs.get(slot) for layer in layers), widths, strict=True)
            return np.concatenate([part.read() if part else np.zeros(width, np.float32) for part, width in parts])

        return weight(layers[0].name, first.spec.shaped(sum(widths), *depth), load)

    has_bias = any("bias" in layer.inputs for layer in layers)
    return {"weight": joined("weight", first.shape[1]), **({"bias": joined("bias")} if has_bias else {})}


@rule(Pattern(product="MatMul|Gemm x matrix"), name="linear")
def _with_constant_weight(graph: Rewriter, match: Match) -> None:
    old = [match["product"]]
    if operands := linear_operands(old[0]):
        if not operands["bias"]:
            old, operands["bias"] = with_bias(graph, old)
        substitute(graph, old, Linear(), operands, old[-1].result)


class Linear(Op):
    """`activation(x . weight^T + bias) + residual`, over the last axis. The weight is `[out, in]`, as in PyTorch."""

    op = "linear"
    inputs = ("x", "residual")
    weights = ("weight", "bias")
    optional = ("residual", "bias")
    eight_bit = ("int8", "fp8")
    gemm = per_row = mixing_shows = True
    onnx = ("Gemm",)
    rules = (_with_constant_weight,)

    activation: Literal["none", "gelu"] = "none"
    """Cannot be combined with a residual."""

    @classmethod
    def from_onnx(cls, node: Node) -> Reading:
        operands = linear_operands(node)
        return (cls(), operands) if operands else None

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        x = specs["x"]
        require(x.rank, "the input must have at least one axis", "inputs")
        features, depth = ranked(specs["weight"], "[out, in]", "weight")
        message = f"the weight {specs['weight']} takes {depth} features, but the input {x} has {x.shape[-1]}"
        domain.equal(x.shape[-1], depth, message, "weights", "weight")
        expect_weight(specs, domain, "bias", features)
        result = x.shaped(*x.shape[:-1], features)
        expect_shape(specs, domain, "residual", result.shape, "inputs", 1)
        message = "an activation cannot be combined with a residual; use an `add` op"
        require("residual" not in specs or self.activation == "none", message, "attrs", "activation")
        return [result]

    def calibrated(self, context: OpContext) -> tuple[str, ...]:
        return ("x",)

    def _operand(self, g: Emitter, x: Value) -> Value:
        return quantized(g, x, "x", -1)

    def define(self, g: Emitter, operands: Values) -> Results:
        matrix = g.Transpose(quantized(g, operands["weight"], "weight", -1), perm=[1, 0])
        y = g.sum(g.MatMul(self._operand(g, operands["x"]), matrix), operands.get("bias"))
        return [g.sum(g.Gelu(y) if self.activation == "gelu" else y, operands.get("residual"))]

    def kernel(self, context: OpContext, prefix: str = "") -> Kernel:
        """Returns the kernel. `prefix` starts the names of its slots in a fused op."""
        constants = {
            "T": context.cpp,
            "Q": operand_type(context),
            "kGelu": self.activation == "gelu",
            "kResidual": "residual" in context.operands,
            "Epilogue": "void",
            "kTf32": context.tf32,
            "kChannels": 0,
            "kMerge": False,
            **dict.fromkeys(("kFoldsInput", "kFoldsResidual", "kMoments"), False),
            "kFoldedChannels": 0,
        }
        rows, scales = packed_rows(context, f"{prefix}weight")
        libraries = ("cublasLt",) if context.dtype == "float32" else ("cublasLt", "cutlass")
        operands: dict[str, Operand] = {
            "x": "x",
            "residual": f"{prefix}residual",
            "weight": rows,
            "bias": f"{prefix}bias",
        }
        operands |= {"scales": scales, "moments": None, "gain": None}
        return Kernel("linear", constants, {"epsilon": 0.0, "width": 2}, operands, libraries, open_epilogue=True)

    def flops(self, context: OpContext) -> Size:
        return 2 * volume(context.results[0].shape) * context.operands["x"].shape[-1]


class BlockScaledLinear(Linear):
    """The second layer of a fused MLP. In 8 bits its input has a scale for each block of a row."""

    def _operand(self, g: Emitter, x: Value) -> Value:
        shape = g.context.operands["x"].shape
        return g.reshape(quantized(g, g.reshape(x, -1, BLOCK), "x", -1), *shape)
