import itertools

from pipeline.ir import Domain, Kernel, Match, Pattern, Rewriter, Spec, Strides, expect, followed, rule
from pipeline.ir.op import Emitter, OpContext, Results, Specs, Values
from pipeline.ops.onnx.movement import permutation
from pipeline.ops.recognition import substitute
from pipeline.ops.windows import MERGING, OnMap


@rule(Pattern(transpose="Transpose"), name="patch_merging")
def _by_transpose(graph: Rewriter, match: Match) -> None:
    node, shape = match["transpose"], match["transpose"].x.shape
    if permutation(node) == MERGING and shape[2] == shape[4] == 2:
        op = PatchMerging(input_resolution=(2 * shape[1], 2 * shape[3]))
        substitute(graph, [node], op, {"x": node.x}, node.result, (shape[0], op.tokens, shape[5]))


@rule(Pattern(concat="Concat"), name="patch_merging")
def _by_slices(graph: Rewriter, match: Match) -> None:
    """Recognises four slices of every second row and column, side by side."""
    concat, domain = match["concat"], graph.domain
    traced = [graph.back(part, "Slice") for part in concat.inputs.values()]
    x = traced[0][0]
    if len(traced) != 4 or x.spec.rank != 4 or not all(source is x and path for source, path in traced):
        return
    batch, height, width, channels = x.shape
    if not all(domain.same_shape(path[-1].shape, (batch, height // 2, width // 2, channels)) for _, path in traced):
        return
    expect(concat.attr("axis") in (-1, 3), "the slices are not joined along the channels")
    expect(domain.same(height % 2, 0) and domain.same(width % 2, 0), "the height and the width are not always even")
    for (_, path), (column, row) in zip(traced, itertools.product((0, 1), repeat=2), strict=True):
        wanted = Strides.of(x.shape).sliced(1, row, height // 2, 2, domain).sliced(2, column, width // 2, 2, domain)
        message = "the slices are not in the order top left, bottom left, top right, bottom right"
        expect(followed(graph, x, path).reads_like(wanted, domain), message)
    old = [concat, *graph.producers(tensor for _, path in traced for tensor in path)]
    graph.expect_private(old, concat.result)
    op = PatchMerging(input_resolution=(height, width))
    substitute(graph, old, op, {"x": x}, concat.result, (batch, op.tokens, channels))


class PatchMerging(OnMap):
    """Halves a map `[B, H * W, C]` to `[B, H * W / 4, 4 * C]`. H and W are even.

    The four tokens go side by side in Swin's order: top left, bottom left, top right, bottom right.
    """

    op = "patch_merging"
    any_dtype = True
    moved = ("x",)
    rules = (_by_transpose, _by_slices)

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        self.check_sides(domain, 2, "2")
        batch, channels = self.check_map(specs["x"], domain)
        height, width = self.input_resolution
        return [specs["x"].shaped(batch, (height // 2) * (width // 2), 4 * channels)]

    def define(self, g: Emitter, operands: Values) -> Results:
        batch, _, channels = g.context.operands["x"].shape
        height, width = self.input_resolution
        x = g.Transpose(g.reshape(operands["x"], batch, height // 2, 2, width // 2, 2, channels), perm=MERGING)
        return [g.reshape(x, *g.context.results[0].shape)]

    def kernel(self, context: OpContext) -> Kernel:
        return Kernel("patch_merging", attrs={"width": self.input_resolution[1]})
