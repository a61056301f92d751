"""The traits and shape rules that a built-in op shares with the ONNX op that does the same."""

from collections.abc import Sequence

from pipeline.ir import Dim, Domain, Node, SampleIndex, Shape, Spec, Traits, require, volume
from pipeline.ir.op import axis_of


class Adds(Traits):
    commutative = epilogue = True

    def sample_index(self, node: Node, given: Sequence[SampleIndex | None], batch: Dim) -> SampleIndex | None:
        x, y = given
        return x and y and SampleIndex(x.stride + y.stride, x.low + y.low, x.high + y.high)


class Multiplies(Traits):
    commutative = epilogue = True

    def sample_index(self, node: Node, given: Sequence[SampleIndex | None], batch: Dim) -> SampleIndex | None:
        x, y = given
        if not (x and y and x.exact and y.exact) or (x.stride and y.stride):
            return None
        return SampleIndex(x.stride * y.low + y.stride * x.low, x.low * y.low, x.low * y.low)


def joined_shape(parts: Sequence[Spec], along: int, domain: Domain) -> Shape:
    first, axis = parts[0], axis_of(parts[0], along)
    for index, spec in enumerate(parts):
        require(spec.dtype == first.dtype, f"the inputs are {first.dtype} and {spec.dtype}", "inputs", index)
        message = f"the inputs {first} and {spec} may differ only in axis {along}"
        require(spec.rank == first.rank, message, "inputs", index)
        for other in set(range(first.rank)) - {axis}:
            domain.equal(first.shape[other], spec.shape[other], message, "inputs", index)
    return (*first.shape[:axis], sum(spec.shape[axis] for spec in parts), *first.shape[axis + 1 :])


class Joins(Traits):
    mixing_shows = True

    def moves(self, slot: str) -> bool:
        return True

    def joined_axis(self, node: Node) -> int | None:
        return next((axis for axis, size in enumerate(node.x.shape) if size != node.result.shape[axis]), None)

    def sample_index(self, node: Node, given: Sequence[SampleIndex | None], batch: Dim) -> SampleIndex | None:
        """Finds coordinates whose first is the sample's number."""
        first, *others = given
        alone = node.x.shape[-1] == 1 != node.result.shape[-1] and not any(other and other.stride for other in others)
        return first._replace(coordinates=True) if first and first.stride and alone else None


class Regroups(Traits):
    permutes = reshapes = mixing_shows = True

    def keeps_axis(self, operand: Shape, axis: int, result: Shape, out: int) -> bool:
        return volume(operand[:axis]) == volume(result[:out])
