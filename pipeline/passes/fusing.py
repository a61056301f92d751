"""What the fusion rules share."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.base.targets import Target
from pipeline.ir import Kernel, Match, Network, Node, Rewriter, Spec, Tensor, expect, literal, volume
from pipeline.ops.linear import Linear


class Fuser(Rewriter):
    """Rewrites the plugins of a network whose casts are placed, for a target GPU."""

    def __init__(self, network: Network, target: Target) -> None:
        super().__init__(network)
        self.target, self.context = target, network.context

    def eligible(self, match: Match) -> bool:
        native = [node.name for node in match if node.impl != "plugin"]
        if len(native) == len(match.nodes):
            return False
        expect(not native, f"{''.join(native[:1])} is native")
        return True

    def kernel_of(self, node: Node) -> Kernel | None:
        """Returns the kernel that an earlier fusion gave a node, or else its op's own."""
        return node.kernel or node.op.kernel(self.context(node))

    def alike(self, spec: Spec, other: Spec) -> bool:
        """Tells whether two types are the same, however their sizes are written."""
        return spec.shaped() == other.shaped() and self.domain.same_shape(spec.shape, other.shape)

    def residual_slot(self, add: Node, branch: Tensor) -> str | None:
        """Returns the slot of what `add` adds to `branch`, if a kernel can read that as a residual."""
        slots = [slot for slot, tensor in add.inputs.items() if tensor is not branch and not tensor.constant]
        return next((slot for slot in slots if self.alike(add.inputs[slot].spec, branch.spec)), None)

    def fuse(self, main: Node, parts: Sequence[Node], kernel: Kernel, old: Sequence[Node] = ()) -> None:
        """Puts one node, named after `main`, in the place of `parts`, or of `old` if the parts are changed copies.

        Its slot `x` is the first part's. Slot s of part i is `i.s`, unless another part fills it.
        """
        inputs, inner = {"x": parts[0].x}, {tensor for part in parts for tensor in part.outputs}
        for index, part in enumerate(parts):
            outer = {slot: t for slot, t in part.inputs.items() if t not in inner and (index, slot) != (0, "x")}
            inputs |= {f"{index}.{slot}": tensor for slot, tensor in outer.items()}
        node = replace(main, inputs=inputs, outputs=parts[-1].outputs, kernel=kernel, parts=tuple(parts))
        self.replace(old or parts, [covering(node, *parts)])


def covering(node: Node, *others: Node) -> Node:
    """Returns the node, marked as doing the work of the others too."""
    return replace(node, covers=tuple(dict.fromkeys(name for part in (node, *others) for name in part.covers)))


def plain_linear(node: Node) -> bool:
    """Tells whether a linear layer has neither an activation nor a residual."""
    return node.op == Linear() and "residual" not in node.inputs


def with_exact_numbers(node: Node) -> Node:
    """Makes each floating constant of one element float32, as a generated kernel gets it unrounded."""

    def exact(tensor: Tensor) -> Tensor:
        single = tensor.constant and tensor.spec.floating and volume(tensor.shape) == 1
        return literal(tensor.stored(), "float32") if single else tensor

    return replace(node, inputs={slot: exact(tensor) for slot, tensor in node.inputs.items()})
