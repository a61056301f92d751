from pipeline.base.dtypes import DTYPES
from pipeline.ir import Domain, Kernel, Match, Pattern, Rewriter, Size, Spec, Strides, followed, rule, volume
from pipeline.ir.op import Emitter, Op, OpContext, Results, Specs, Values, expect_weight, ranked
from pipeline.ops.recognition import substitute


@rule(Pattern(conv="Conv x weight"), name="patch_embed")
def _strided_convolution(graph: Rewriter, match: Match) -> None:
    """Recognises a convolution whose windows tile the image, and whose result is then read with its channels last."""
    conv, weight, domain = match["conv"], match.tensors["weight"], graph.domain
    constant = all(tensor.constant for tensor in list(conv.inputs.values())[1:])
    if weight.spec.rank != 4 or not constant or conv.attr("group", 1) != 1:
        return
    patch = weight.shape[2]
    tiles = [weight.shape[3], *conv.attr("strides", [1, 1])] == [patch] * 3 and patch != 1
    plain = not any(conv.attr("pads", ())) and {*conv.attr("dilations", [1])} == {1}
    if not (tiles and plain and all(domain.same(side % patch, 0) for side in conv.x.shape[2:])):
        return
    path = graph.onward(conv.result, "Reshape", "Transpose")
    tokens = Strides.of(conv.result.shape).transposed(0, 2, 3, 1)
    for end, last in enumerate(path, 1):
        if graph.producer(last, "Transpose") and followed(graph, conv.result, path[:end]).reads_like(tokens, domain):
            operands = {"x": conv.x, "weight": weight, "bias": conv.operand(2)}
            return substitute(graph, [conv, *graph.producers(path[:end])], PatchEmbed(), operands, last)


class PatchEmbed(Op):
    """Turns an image `[B, C, H, W]` into tokens `[B, H * W / p^2, N]`, one for each p x p patch, in row order.

    The weight is that of a convolution with stride p: `[N, C, p, p]`. p divides H and W.
    """

    op = "patch_embed"
    weights = ("weight", "bias")
    optional = ("bias",)
    converts_input = gemm = True
    per_image = ("x",)
    rules = (_strided_convolution,)

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        batch, channels, *sides = ranked(specs["x"], "[B, C, H, W]")
        embed, _, patch, _ = ranked(specs["weight"], "[N, C, p, p]", "weight")
        expect_weight(specs, domain, "weight", embed, channels, patch, patch)
        expect_weight(specs, domain, "bias", embed)
        message = f"the patch size {patch} must divide the height and width of the input {specs['x']}"
        tokens = volume(domain.quotient(side, patch, message, "inputs") for side in sides)
        return [specs["x"].shaped(batch, tokens, embed)]

    def define(self, g: Emitter, operands: Values) -> Results:
        batch, tokens, embed = g.context.results[0].shape
        patch = list(g.context.operands["weight"].shape[2:])
        x = g.Conv(operands["x"], operands["weight"], operands.get("bias"), kernel_shape=patch, strides=patch)
        return [g.Transpose(g.reshape(x, batch, embed, tokens), perm=[0, 2, 1])]

    def kernel(self, context: OpContext) -> Kernel:
        constants = {"T": context.cpp, "In": DTYPES[context.operands["x"].dtype].cpp, "kTf32": context.tf32}
        return Kernel("patch_embed", constants, operands=self.by_slot(context), libraries=("cublasLt",))

    def flops(self, context: OpContext) -> Size:
        return 2 * volume(context.results[0].shape) * volume(context.operands["weight"].shape[1:])
