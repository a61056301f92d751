from pipeline.base.dtypes import DTYPES
from pipeline.config.fields import Integer
from pipeline.ir import Depends, Domain, Kernel, Node, Spec, require
from pipeline.ir.formulas import Position, Tracer
from pipeline.ir.op import Emitter, Op, OpContext, Reading, Results, Specs, Values, axis_of
from pipeline.ops.onnx.movement import before_permuting, permutation


class Transpose(Op):
    """Permutes the axes."""

    op = "transpose"
    any_dtype = permutes = mixing_shows = True
    moved = ("x",)
    onnx = ("Transpose",)

    perm: tuple[Integer, ...]
    """For each axis of the result, the input's. Negative counts from the end."""

    @classmethod
    def from_onnx(cls, node: Node) -> Reading:
        return cls(perm=tuple(permutation(node))), {"x": node.x}

    def _axes(self, x: Spec) -> list[int]:
        return [axis_of(x, axis, "perm") for axis in self.perm]

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        x, axes = specs["x"], self._axes(specs["x"])
        message = f"perm {list(self.perm)} must list each axis of the input {x} once"
        require(x.rank and sorted(axes) == list(range(x.rank)), message, "attrs", "perm")
        return [x.shaped(*(x.shape[axis] for axis in axes))]

    def permutation(self, node: Node) -> tuple[int, ...]:
        return tuple(self._axes(node.x.spec))

    def define(self, g: Emitter, operands: Values) -> Results:
        return [g.Transpose(operands["x"], perm=self._axes(g.context.operands["x"]))]

    def kernel(self, context: OpContext) -> Kernel:
        x = context.operands["x"]
        return Kernel("transpose", {"T": f"uint{8 * DTYPES[x.dtype].size}_t"}, {"perm": self._axes(x)})

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        return f.read(node.x, before_permuting(at, self._axes(node.x.spec)))

    def has_formula(self, node: Node) -> bool:
        """Leaves data whose last axis moves to its own kernel, whose tiles keep both reads and writes contiguous."""
        long_axes = [axis for axis in self._axes(node.x.spec) if node.x.shape[axis] != 1]
        return long_axes[-1:] == sorted(long_axes)[-1:] or node.x.depends != Depends.DATA


class Reformat(Op):
    """Converts to or from a custom op's memory format. TensorRT does that work itself."""

    op = "reformat"
    internal = True

    def define(self, g: Emitter, operands: Values) -> Results:
        return [g.Identity(operands["x"])]

    def kernel(self, context: OpContext) -> Kernel:
        return Kernel("reformat")
