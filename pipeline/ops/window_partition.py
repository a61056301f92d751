from pipeline.ir import Domain, Kernel, Match, Pattern, Rewriter, Spec, rule
from pipeline.ir.op import Emitter, OpContext, Results, Specs, Values
from pipeline.ops.onnx.movement import paddings
from pipeline.ops.recognition import substitute
from pipeline.ops.rolls import pads_to_windows, rolls_before, window_of
from pipeline.ops.windows import Windowed


@rule(Pattern(transpose="Transpose"), name="windows")
def _roll_and_cut(graph: Rewriter, match: Match) -> None:
    """Recognises a transpose of six axes, with the rolls and the padding before it."""
    transpose = match["transpose"]
    if not (window := window_of(graph, transpose, reverse=False)):
        return
    batch, rows, _, columns, _, channels = transpose.x.shape
    shape = (batch, rows * window, columns * window, channels)
    rolled, path = graph.back(transpose.x, "Reshape")
    rolls = rolls_before(graph, rolled)
    shift, source, sides, before = rolls.shift(graph, shape, 1), rolls.far, shape[1:3], list(rolls.nodes)
    if (pad := graph.producer(source, "Pad")) and (before or graph.only_user(source)):
        fill = pad.operand(2)
        zeros = pad.attr("mode", "constant") == "constant" and (not fill or fill.number == 0)
        after = all(first == 0 for first, _ in paddings(pad)) and graph.domain.same_shape(source.shape, shape)
        if zeros and after and pads_to_windows(graph, pad.x.shape, shape, window):
            source, sides = pad.x, (pad.x.shape[1], pad.x.shape[2])
            before.append(pad)
    # Reshapes alone cost nothing, so others may use them.
    old, source = ([transpose, *graph.producers(path), *before], source) if before else ([transpose], transpose.x)
    graph.expect_private(old, transpose.result)
    op = WindowPartition(window_size=window, input_resolution=sides, shift_size=shift, pad=sides != shape[1:3])
    substitute(graph, old, op, {"x": source}, transpose.result, (batch, op.tokens, channels))


class WindowPartition(Windowed):
    """Shifts a map `[B, H * W, C]` and cuts it into windows `[B * windows, window_size^2, C]`.

    `reverse_roll` is its inverse.
    """

    op = "window_partition"
    any_dtype = True
    beats_native = True
    moved = ("x",)
    rules = (_roll_and_cut,)

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        self.check_grid(domain)
        batch, channels = self.check_map(specs["x"], domain)
        return [specs["x"].shaped(batch * self.count, self.window_size**2, channels)]

    def define(self, g: Emitter, operands: Values) -> Results:
        batch, _, channels = g.context.operands["x"].shape
        return [self.partition(g, operands["x"], batch, channels)]

    def kernel(self, context: OpContext) -> Kernel:
        return Kernel("reverse_roll", {"kPartition": True}, self.geometry)
