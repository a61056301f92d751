"""The ONNX op that thins out overlapping boxes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from pipeline.ir import Builder, Domain, Kernel, Node, Shape, Size, literal, require, volume
from pipeline.ir.op import Emitter, OpContext, Results, Value, Values, expect_shape, ranked
from pipeline.ops.onnx.compaction import Compacts, true_offsets


class NonMaxSuppression(Compacts):
    """A box whose score is NaN or minus infinity is never kept, even if there is no score threshold."""

    kinds = "NonMaxSuppression"
    beats_native = native_synchronizes = True
    float32_slots: ClassVar[dict[str, str]] = {"x0": "it computes the boxes of NonMaxSuppression"}

    @property
    def centred(self) -> bool:
        """Whether a box is its centre and its size, and not two opposite corners."""
        return bool(self.attrs.get("center_point_box"))

    def normalized(self, builder: Builder, node: Node) -> Node:
        batch, _, boxes = ranked(node.y.spec, "[batch, classes, boxes]", "scores")
        expect_shape({"boxes": node.x.spec}, builder.domain, "boxes", (batch, boxes, 4), "inputs")
        inputs = {"x0": node.x, "x1": node.y}
        defaults = {"x2": literal(0), "x3": literal(0, "float32"), "x4": literal(-np.inf, "float32")}
        for slot, default in defaults.items():
            given = node.inputs.get(slot)
            inputs[slot] = given if given and volume(given.shape) != 0 else default
            require(volume(inputs[slot].shape) == 1, f"{self.op}'s limit and thresholds are single values", "inputs")
        iou = inputs["x3"].number
        require(iou is None or 0 <= iou <= 1, f"iou_threshold must be from 0 to 1, but is {iou}", "inputs")
        return replace(node, inputs=inputs)

    def bound(self, node: Node, domain: Domain) -> Size:
        (batch, classes, boxes), limit = node.y.shape, node.inputs["x2"].values
        return batch * classes * (boxes if limit is None else domain.least(boxes, domain.most(limit.item(), 0)))

    def list_shape(self, node: Node, length: Size) -> Shape:
        return (length, 3)

    def prefix_slots(self, node: Node) -> Sequence[str]:
        return ["x0"]

    def neutral(self, node: Node, slot: str) -> float:
        return -np.inf

    def define(self, g: Emitter, operands: Values) -> Results:
        (batch, classes, _), total = g.context.operands["x1"].shape, g.context.results[0].shape[0]
        capacity = total // (batch * classes)
        kept = g.reshape(self._suppressed(g, operands, capacity), total)
        places, count = true_offsets(g, g.GreaterOrEqual(kept, g.constant(0)), total)
        groups = g.Div(places, g.size(capacity))
        indices = g.Where(g.Less(g.arange(total), count), g.Gather(kept, places), g.constant(0))
        columns = g.Div(groups, g.size(classes)), g.Mod(groups, g.size(classes)), indices
        return [g.Concat(*(g.reshape(column, total, 1) for column in columns), axis=1), count]

    def _corners(self, g: Emitter, boxes: Value) -> list[Value]:
        """Writes the left, top, right and bottom of the boxes, each as `[batch, boxes]`."""
        a, b, c, d = (g.Gather(boxes, g.constant(column), axis=2) for column in range(4))
        if not self.centred:
            return [g.Min(a, c), g.Min(b, d), g.Max(a, c), g.Max(b, d)]
        across, down = (g.Mul(side, g.scalar(0.5)) for side in (c, d))
        return [g.Sub(a, across), g.Sub(b, down), g.Add(a, across), g.Add(b, down)]

    def _suppressed(self, g: Emitter, operands: Values, capacity: Size) -> Value:
        """Writes the indices that each class keeps, as `[batch, classes, capacity]` padded with -1.

        Each turn of a loop keeps the best box that is left in every class, and drops those that overlap it. ONNX's own
        op would not do: TensorRT-RTX cannot build it, and TensorRT looks at 5,000 boxes and orders its rows otherwise.
        """
        batch, classes, boxes = g.context.operands["x1"].shape
        limit, iou_threshold, score_threshold = (g.reshape(operands[slot], 1) for slot in ("x2", "x3", "x4"))
        sides, dropped = self._corners(g, operands["x0"]), g.scalar(-np.inf)
        sides.append(g.Mul(g.Sub(sides[2], sides[0]), g.Sub(sides[3], sides[1])))
        last, middle = g.constant([2]), g.constant([1])
        left, top, right, bottom, area = (g.Unsqueeze(side, middle) for side in sides)
        numbers, places = g.arange(boxes), g.arange(capacity)

        def keep_best(turn: Value, scores: Value, kept: Value) -> list[Value]:
            best, found = g.ArgMax(scores, axis=2, keepdims=0), g.Greater(g.ReduceMax(scores, last), dropped)
            chosen = [g.Unsqueeze(g.GatherElements(side, best, axis=1), last) for side in sides]
            width = g.Relu(g.Sub(g.Min(right, chosen[2]), g.Max(left, chosen[0])))
            height = g.Relu(g.Sub(g.Min(bottom, chosen[3]), g.Max(top, chosen[1])))
            common, best = g.Mul(width, height), g.Unsqueeze(best, last)
            overlaps = g.Greater(g.Div(common, g.Sub(g.Add(area, chosen[4]), common)), iou_threshold)
            scores = g.Where(g.Or(overlaps, g.Equal(numbers, best)), dropped, scores)
            kept = g.Where(g.And(found, g.And(g.Equal(places, turn), g.Less(places, limit))), best, kept)
            return [g.Greater(g.ReduceMax(scores, keepdims=0), dropped), scores, kept]

        scores = g.Where(g.Greater(operands["x1"], score_threshold), operands["x1"], dropped)
        none = g.ConstantOfShape(g.sizes([batch, classes, capacity]), value=np.full(1, -1, "int64"))
        return g.loop(capacity, keep_best, {scores: "float32", none: "int64"})[1]

    def kernel(self, context: OpContext) -> Kernel:
        names = ("boxes", "scores", "limit", "iou_threshold", "score_threshold")
        operands = dict(zip(names, context.operands, strict=True))
        return Kernel("non_max_suppression", {}, {"centred": self.centred}, operands, results=("rows", "count"))
