from pipeline.ir import Domain, Node, Spec
from pipeline.ir.formulas import Position, Tracer
from pipeline.ir.op import Emitter, Op, Results, Specs, Values


class NormalizeImage(Op):
    """Computes `x * scale + shift` for each channel of `[N, H, W, C]`, and may move the channels first.

    Unlike a transpose, it has a formula, so it shares one launch with the casts before and after it.
    """

    op = "normalize_image"
    internal = True
    weights = ("scale", "shift")
    per_image = ("x",)
    needs_float32 = "the network gets the same values as from a float32 input"

    channels_first: bool

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        batch, height, width, channels = specs["x"].shape
        return [specs["x"].shaped(batch, channels, height, width) if self.channels_first else specs["x"]]

    def define(self, g: Emitter, operands: Values) -> Results:
        normalized = g.Add(g.Mul(operands["x"], operands["scale"]), operands["shift"])
        return [g.Transpose(normalized, perm=[0, 3, 1, 2]) if self.channels_first else normalized]

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        source = [at[0], at[2], at[3], at[1]] if self.channels_first else at
        x, scale, shift = (f.read(node.inputs[slot], source) for slot in ("x", "scale", "shift"))
        return f"{x} * {scale} + {shift}"
