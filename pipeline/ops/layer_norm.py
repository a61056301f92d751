import math
from typing import Annotated

from pydantic import Field

from pipeline.ir import Domain, Kernel, Match, Node, Pattern, Rewriter, Size, Spec, expect, require, rule
from pipeline.ir.formulas import Position, Rows, Tracer
from pipeline.ir.op import Emitter, Op, OpContext, Results, Specs, Values, expect_weight
from pipeline.ops.onnx.base import listed
from pipeline.ops.onnx.reductions import is_long, standardized
from pipeline.ops.recognition import checked, substitute, with_bias


@rule(Pattern(norm="LayerNormalization x weight"), name="layer_norm")
def _whole(graph: Rewriter, match: Match) -> None:
    node = match["norm"]
    x, *weights = node.inputs.values()
    last = node.attr("axis", -1) in (-1, x.spec.rank - 1)
    if last and len(node.outputs) == 1 and all(t.constant and t.shape == x.shape[-1:] for t in weights):
        old, bias = ([node], weights[1]) if weights[1:] else with_bias(graph, [node])
        op = checked(LayerNorm, epsilon=node.attr("epsilon", 1e-5))
        substitute(graph, old, op, {"x": x, "weight": weights[0], "bias": bias}, old[-1].result)


@rule(
    *(
        Pattern(
            deviation="Sqrt padded",
            padded="Add variance epsilon",
            variance="ReduceMean square",
            square=square,
            centred="Sub x mean",
            mean="ReduceMean x",
            unit="Div centred deviation",
            y="Mul unit weight",
        )
        for square in ("Pow centred power", "Mul centred centred")
    ),
    name="layer_norm",
    telltale=5,
)
def _in_pieces(graph: Rewriter, match: Match) -> None:
    """Recognises `(x - mean) / sqrt(variance + epsilon) * weight + bias`, as opsets before 17 spell it."""
    x, weight, epsilon = match.tensors["x"], match.tensors["weight"], match.tensors["epsilon"].number
    for mean in (match["mean"], match["variance"]):
        last = listed(mean, 1) in ([-1], [x.spec.rank - 1]) and mean.attr("keepdims", 1)
        expect(last, "its means are not both over the last axis")
    expect(match["square"].is_a("Mul") or match["square"].y.number == 2, "its power is not 2")
    expect(epsilon is not None and 0 <= epsilon < math.inf, "its epsilon is not a constant of 0 or more")
    expect(weight.constant and weight.shape == x.shape[-1:], "its weight is not a constant vector")
    old, bias = with_bias(graph, list(match))
    op, operands = checked(LayerNorm, epsilon=epsilon), {"x": x, "weight": weight, "bias": bias}
    substitute(graph, old, op, operands, old[-1].result, onnx_type="LayerNormalization")


class LayerNorm(Op):
    """Normalises the last axis. The statistics are float32 in every precision."""

    op = "layer_norm"
    weights = ("weight", "bias")
    optional = ("bias",)
    per_row = mixing_shows = True
    rules = (_in_pieces, _whole)

    epsilon: Annotated[float, Field(ge=0)] = 1e-5
    """Added to the variance."""

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        require(specs["x"].rank, "the input must have at least one axis", "inputs")
        for slot in self.weights:
            expect_weight(specs, domain, slot, specs["x"].shape[-1])
        return [specs["x"]]

    def define(self, g: Emitter, operands: Values) -> Results:
        x, weight = g.cast(operands["x"], "float32"), g.cast(operands["weight"], "float32")
        bias = g.cast(operands["bias"], "float32") if "bias" in operands else None
        return [g.cast(g.LayerNormalization(x, weight, bias, axis=-1, epsilon=self.epsilon), g.context.dtype)]

    def has_formula(self, node: Node) -> bool:
        return is_long(node.x.shape[-1])

    def rows(self, node: Node) -> Rows:
        return Rows(node.x.shape, [node.x.spec.rank - 1])

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        scaled = f"{standardized(f, node.x, self.rows(node), at, self.epsilon)} * {f.read(node.inputs['weight'], at)}"
        return f"{scaled} + {f.read(node.inputs['bias'], at)}" if "bias" in node.inputs else scaled

    def kernel(self, context: OpContext) -> Kernel | None:
        return None if is_long(context.operands["x"].shape[-1]) else self.warp_kernel(context)

    def warp_kernel(self, context: OpContext, merged_width: Size | None = None) -> Kernel:
        """Returns the kernel that gives a row to a warp, or to part of one.

        With `merged_width`, x is a map of that width whose patches the kernel merges first.
        """
        channels = context.operands["weight"].shape[0]
        assert isinstance(channels, int)
        return Kernel(
            "layer_norm",
            {"T": context.cpp, "kChannels": channels, "kMerge": merged_width is not None, "kAddsResidual": False},
            {"epsilon": self.epsilon, "width": merged_width or 2},
            {**self.by_slot(context), "residual": None},
        )
