from pipeline.ir import Domain, Node, Spec
from pipeline.ir.formulas import Position, Tracer
from pipeline.ir.op import Emitter, Op, Reading, Results, Specs, Values, broadcast
from pipeline.ops.onnx.formulas import CHEAP, FORMULAS
from pipeline.ops.shared_traits import Adds, Multiplies


class Pointwise(Op):
    """An element-wise op that does what the ONNX op in `onnx` does, with the same formula."""

    elementwise = True

    @classmethod
    def from_onnx(cls, node: Node) -> Reading:
        """Puts a constant second, where it can be a weight."""
        return cls(), dict(zip(cls.inputs, sorted(node.inputs.values(), key=lambda t: t.constant), strict=True))

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        x, y = specs["x"], specs.get("y", specs["x"])
        return [x.shaped(*broadcast(domain, x.shape, y.shape, f"the shapes {x} and {y} do not broadcast"))]

    def cheap(self, node: Node) -> bool:
        return not CHEAP.isdisjoint(self.onnx)

    def define(self, g: Emitter, operands: Values) -> Results:
        return g.node(self.onnx[0], [operands[slot] for slot in self.inputs], {}, 1)

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        return FORMULAS[self.onnx[0]].format(*(f.read(node.inputs[slot], at) for slot in self.inputs))


class Add(Adds, Pointwise):
    """`x + y`, with NumPy's broadcasting."""

    op = "add"
    onnx = ("Add",)
    inputs = ("x", "y")
    weights = ("y",)


class Mul(Multiplies, Pointwise):
    """`x * y`, with NumPy's broadcasting."""

    op = "mul"
    onnx = ("Mul",)
    inputs = ("x", "y")
    weights = ("y",)


class Relu(Pointwise):
    """`max(x, 0)`."""

    op = "relu"
    onnx = ("Relu",)
    epilogue = True


class Sigmoid(Pointwise):
    """`1 / (1 + exp(-x))`."""

    op = "sigmoid"
    onnx = ("Sigmoid",)


class Cast(Pointwise):
    """Converts between floating types."""

    op = "cast"
    internal = True

    def define(self, g: Emitter, operands: Values) -> Results:
        return [g.cast(operands["x"], g.context.results[0].dtype)]

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        return f.read(node.x, at)
