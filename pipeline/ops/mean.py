from typing import Annotated

from pydantic import Field

from pipeline.config.fields import Integer, Many
from pipeline.ir import Domain, Match, Node, Pattern, Rewriter, Spec, Strides, followed, require, rule, volume
from pipeline.ir.formulas import Position, Rows, Tracer
from pipeline.ir.op import Emitter, Op, Reading, Results, Specs, Values, axis_of, to_channels_first
from pipeline.ops.onnx.base import listed_axes
from pipeline.ops.onnx.reductions import mean
from pipeline.ops.recognition import substitute


@rule(Pattern(mean="ReduceMean|GlobalAveragePool"), name="mean")
def _over_neighbouring_axes(graph: Rewriter, match: Match) -> None:
    """Also drops a transpose that only brings the axes to the end, as before a pooling."""
    node = match["mean"]
    x, rank = node.x, node.x.spec.rank
    if not x.spec.floating or not rank or node.attr("noop_with_empty_axes"):
        return
    axes = sorted(range(2, rank) if node.is_a("GlobalAveragePool") else listed_axes(node, 1, rank) or range(rank))
    if not axes or axes != list(range(axes[0], axes[-1] + 1)):
        return
    before, length, after = map(volume, (x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :]))
    source, path = graph.back(x, "Reshape", "Transpose")
    transposed = any(graph.producer(tensor, "Transpose") for tensor in path)
    if after == 1 and axes[0] and transposed and all(map(graph.only_user, path)):
        view = (volume(x.shape[: axes[0] - 1]), length, x.shape[axes[0] - 1])
        if followed(graph, source, path).reads_like(Strides.of(view).transposed(0, 2, 1), graph.domain):
            return substitute(graph, [node, *graph.producers(path)], Mean(axis=(1,)), {"x": source}, node.result, view)
    if after == 1:
        return substitute(graph, [node], Mean(axis=tuple(axes)), {"x": x}, node.result)
    substitute(graph, [node], Mean(axis=(1,)), {"x": x}, node.result, (before, length, after))


class Mean(Op):
    """The mean over one axis, or over neighbouring axes. The sum is float32 in every precision."""

    op = "mean"
    mixing_shows = True
    late_rules = (_over_neighbouring_axes,)

    axis: Annotated[Many[Integer], Field(min_length=1)]
    """An axis, or a list of neighbouring ones. Negative counts from the end."""
    keepdims: bool = False
    """Whether the axes stay, with length 1."""

    def _axes(self, x: Spec) -> list[int]:
        return sorted(axis_of(x, axis) for axis in self.axis)

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        x, axes = specs["x"], self._axes(specs["x"])
        message = f"the axes {list(self.axis)} must be distinct neighbours; use one `mean` for each run of them"
        require(axes == list(range(axes[0], axes[-1] + 1)), message, "attrs", "axis")
        return [x.shaped(*x.shape[: axes[0]], *[1] * len(axes) * self.keepdims, *x.shape[axes[-1] + 1 :])]

    def define(self, g: Emitter, operands: Values) -> Results:
        axes = g.constant(self._axes(g.context.operands["x"]))
        mean = g.ReduceMean(g.cast(operands["x"], "float32"), axes, keepdims=int(self.keepdims))
        return [g.cast(mean, g.context.dtype)]

    def channels_last(self, node: Node) -> Reading:
        """Takes the mean over all the spatial axes, or over the channels."""
        rank, axes = node.x.spec.rank, self._axes(node.x.spec)
        if axes not in ([1], list(range(2, rank))):
            return None
        return Mean(axis=tuple(to_channels_first(rank)[axis] for axis in axes), keepdims=self.keepdims), node.inputs

    def rows(self, node: Node) -> Rows:
        return Rows(node.x.shape, self._axes(node.x.spec))

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        rows = self.rows(node)
        return mean(f, rows, rows.first(node.result, at), lambda at: f.read(node.x, at))
