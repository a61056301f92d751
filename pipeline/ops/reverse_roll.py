from pipeline.config.fields import SizeField
from pipeline.ir import Domain, Kernel, Match, Pattern, Rewriter, Spec, rule, volume
from pipeline.ir.op import Emitter, OpContext, Results, Specs, Values
from pipeline.ops.onnx.movement import slice_ranges
from pipeline.ops.recognition import substitute
from pipeline.ops.rolls import pads_to_windows, rolls_after, window_of
from pipeline.ops.windows import Windowed


@rule(Pattern(transpose="Transpose"), name="windows")
def _merge_and_roll(graph: Rewriter, match: Match) -> None:
    """Recognises a transpose of six axes, with the rolls and the crop after it."""
    transpose = match["transpose"]
    if not (window := window_of(graph, transpose, reverse=True)):
        return
    batch, rows, columns, _, _, channels = transpose.x.shape
    shape = (batch, rows * window, columns * window, channels)
    path = graph.onward(transpose.result, "Reshape")
    rolls = rolls_after(graph, [transpose.result, *path][-1])
    shift, result, sides = rolls.shift(graph, shape, -1), rolls.far, shape[1:3]
    old = [transpose, *graph.producers(path), *rolls.nodes]
    if (crops := graph.producers(graph.onward(result, "Slice")[:2])) and graph.domain.same_shape(result.shape, shape):
        kept = crops[-1].result
        corner = all(first == 0 and by == 1 for crop in crops for first, _, by in slice_ranges(crop, graph.domain))
        if corner and pads_to_windows(graph, kept.shape, shape, window):
            old, result, sides = [*old, *crops], kept, (kept.shape[1], kept.shape[2])
    graph.expect_private(old, result)
    op = ReverseRoll(window_size=window, input_resolution=sides, shift_size=shift, pad=sides != shape[1:3])
    substitute(graph, old, op, {"x": transpose.x}, result, (batch * rows * columns, window * window, channels))


class ReverseRoll(Windowed):
    """Merges windows `[B * windows, window_size^2, C]` into a map `[B, H * W, C]`, and undoes the cyclic shift."""

    op = "reverse_roll"
    any_dtype = True
    beats_native = True
    moved = ("x",)
    rules = (_merge_and_roll,)

    window_number: SizeField | None = None
    """If given, the number of windows in one image."""
    window_len: SizeField | None = None
    """If given, the number of tokens in one window."""

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        length = self.window_size**2
        if self.window_len is not None:
            message = f"window_len is {self.window_len}, but window_size {self.window_size} squared is {length}"
            domain.equal(self.window_len, length, message, "attrs", "window_len")
        if self.window_number is not None:
            covered = self.window_number * length
            message = f"window_number {self.window_number} * window_len {length} is {covered}, but H * W is"
            domain.equal(covered, volume(self.padded), f"{message} {volume(self.padded)}", "attrs", "window_number")
        batch, channels = self.check_windows(specs["x"], domain)
        return [specs["x"].shaped(batch, self.tokens, channels)]

    def define(self, g: Emitter, operands: Values) -> Results:
        batch, _, channels = g.context.results[0].shape
        return [self.merge(g, operands["x"], batch, channels)]

    def kernel(self, context: OpContext) -> Kernel:
        return Kernel("reverse_roll", {"kPartition": False}, self.geometry)
