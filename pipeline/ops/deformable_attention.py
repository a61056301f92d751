from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Annotated

from pydantic import Field

from pipeline.config.fields import Positive, SizeField
from pipeline.ir import Domain, Kernel, Match, Pattern, Rewriter, Spec, require, rule, volume
from pipeline.ir.op import Emitter, Op, OpContext, Results, Specs, Values, expect_shape, ranked

MAX_LEVELS = 16


@rule(Pattern(total="ReduceSum weighted", weighted="Mul samples weights"), name="deformable_attention")
def _with_grid_samples(graph: Rewriter, match: Match) -> None:
    from pipeline.ops.deformable_attention_onnx import recognize  # it needs this module's class

    recognize(graph, match)


class DeformableAttention(Op):
    """Multi-scale deformable attention, as in Deformable DETR: a weighted sum of bilinear samples of feature maps.

    `value` is `[B, pixels, heads, D]`, with the pixels of all levels one after another. `locations` is
    `[B, queries, heads, levels, points, 2]`, as x and y from 0 to 1 across a map; outside a map, values count as 0.
    `weights` is `[B, queries, heads, levels, points]`. The result is `[B, queries, heads * D]`. The locations are read
    as float32 in every precision.
    """

    op = "deformable_attention"
    inputs = ("value", "locations", "weights")
    per_image = inputs
    beats_native = True
    rules = (_with_grid_samples,)

    levels: Annotated[tuple[tuple[SizeField, SizeField], ...], Field(min_length=1, max_length=MAX_LEVELS)]
    """The height and the width of each level's map. They may use dims."""
    points: tuple[Positive, ...] | None = None
    """The number of points on each level, where they differ. Then one axis takes the place of levels and points."""

    def _points(self, specs: Specs) -> tuple[int, ...]:
        if self.points:
            return self.points
        count = ranked(specs["locations"], "[B, queries, heads, levels, points, 2]", "locations")[4]
        require(isinstance(count, int), f"the points of the locations {specs['locations']} must be fixed", "inputs", 1)
        assert isinstance(count, int)
        return (count,) * len(self.levels)

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        value, points = specs["value"], self._points(specs)
        batch, pixels, heads, depth = ranked(value, "[B, pixels, heads, D]", "value")
        require(isinstance(depth, int), f"the channels of the value {value} must be fixed", "inputs", 0)
        message = f"points has {len(points)} entries, for {len(self.levels)} levels"
        require(len(points) == len(self.levels), message, "attrs", "points")
        for side in (side for level in self.levels for side in level):
            domain.positive(side, f"the side {side} of a level must be positive", "attrs", "levels")
        total = sum(map(volume, self.levels))
        domain.equal(total, pixels, f"the levels have {total} pixels, but the value is {value}", "attrs", "levels")
        queries = (*specs["locations"].shape, 1, 1)[1]
        samples = (batch, queries, heads, *([sum(points)] if self.points else [len(points), points[0]]))
        expect_shape(specs, domain, "locations", (*samples, 2), "inputs", 1)
        expect_shape(specs, domain, "weights", samples, "inputs", 2)
        return [value.shaped(batch, queries, heads * depth)]

    def types(self, context: OpContext, formats: Collection[str]) -> tuple[Specs, Sequence[Spec]]:
        operands, results = super().types(context, formats)
        return {**operands, "locations": operands["locations"].typed("float32")}, results

    def define(self, g: Emitter, operands: Values) -> Results:
        """Samples in float32, as TensorRT's GridSample takes a float32 grid only with float32 data."""
        batch, _, heads, depth = g.context.operands["value"].shape
        queries, points = g.context.results[0].shape[1], self._points(g.context.operands)
        maps = g.Transpose(g.cast(operands["value"], "float32"), perm=[0, 2, 3, 1])
        grid = g.Sub(g.Add(operands["locations"], operands["locations"]), g.constant(1, "float32"))
        grid = g.Transpose(g.reshape(grid, batch, queries, heads, sum(points), 2), perm=[0, 2, 1, 3, 4])
        pixel_bounds, point_bounds = ([0, *accumulate(counts)] for counts in (map(volume, self.levels), points))
        samples = []
        for index, level in enumerate(self.levels):
            image, places = (
                g.Slice(whole, g.size(bounds[index]), g.size(bounds[index + 1]), g.size(3))
                for whole, bounds in ((maps, pixel_bounds), (grid, point_bounds))
            )
            image = g.reshape(image, batch * heads, depth, *level)
            samples.append(g.GridSample(image, g.reshape(places, batch * heads, queries, points[index], 2)))
        weights = g.reshape(g.cast(operands["weights"], "float32"), batch, queries, heads, sum(points))
        weights = g.reshape(g.Transpose(weights, perm=[0, 2, 1, 3]), batch * heads, 1, queries, sum(points))
        total = g.ReduceSum(g.Mul(g.Concat(*samples, axis=3), weights), g.constant([3]), keepdims=0)
        return [g.Transpose(g.reshape(g.cast(total, g.context.dtype), batch, heads * depth, queries), perm=[0, 2, 1])]

    def kernel(self, context: OpContext) -> Kernel:
        attrs = {
            f"{name}_{index}": size
            for index, (level, count) in enumerate(zip(self.levels, self._points(context.operands), strict=True))
            for name, size in zip(("height", "width", "points"), (*level, count), strict=True)
        }
        constants = {"T": context.cpp, "kLevels": len(self.levels)}
        return Kernel("deformable_attention", constants, attrs, self.by_slot(context))
