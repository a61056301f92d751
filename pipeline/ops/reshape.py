from pipeline.config.fields import SizeField
from pipeline.ir import Domain, Kernel, Node, Spec, require, volume
from pipeline.ir.formulas import Position, Tracer
from pipeline.ir.op import Emitter, Op, OpContext, Results, Specs, Values
from pipeline.ops.shared_traits import Regroups


class Reshape(Regroups, Op):
    """Gives a tensor another shape. Between two plugins it costs no copy."""

    op = "reshape"
    any_dtype = True
    moved = ("x",)
    shape_slot = "shape"

    shape: tuple[SizeField, ...]
    """May use dims. One entry may be -1, for what is left; a 0 keeps the input's axis."""

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        x = specs["x"]
        shape = [x.shape[axis] if size == 0 and axis < x.rank else size for axis, size in enumerate(self.shape)]
        message = f"the input {x} has {volume(x.shape)} elements, which do not fill the shape {list(self.shape)}"
        known = [size for size in shape if size != -1]
        require(len(shape) - len(known) <= 1, f"only one entry of the shape {shape} may be -1", "attrs", "shape")
        for size in known:
            domain.positive(size, message, "attrs", "shape")
        rest = domain.quotient(volume(x.shape), volume(known), message, "attrs", "shape")
        if -1 not in shape:
            domain.equal(rest, 1, message, "attrs", "shape")
        return [x.shaped(*(rest if size == -1 else size for size in shape))]

    def define(self, g: Emitter, operands: Values) -> Results:
        return [g.reshape(operands["x"], *g.context.results[0].shape)]

    def kernel(self, context: OpContext) -> Kernel:
        return Kernel("reshape", aliases={"out": "x"})

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        return f.read_as(node.x, at, node.result.shape)
