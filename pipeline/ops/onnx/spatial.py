"""The ONNX ops on images `[N, C, ...]`, which treat each of the N alone."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from pipeline.ir import Builder, Domain, Node, Shape, Size, Tensor, require, volume
from pipeline.ir.formulas import Index, Position, Tracer, flatten
from pipeline.ir.op import ranked
from pipeline.ops.onnx.base import OnnxOp, Steps, listed, onnx_node
from pipeline.ops.onnx.movement import before_permuting

COORDINATES = "coordinate_transformation_mode"


class PerImage(OnnxOp):
    per_image: ClassVar[tuple[str, ...]] = ("x0",)


class Sliding(PerImage):
    """An op that slides a window over the spatial axes."""

    @property
    def pads_to_same(self) -> bool:
        return bool(self.attrs.get("auto_pad", "").startswith("SAME"))

    def padding_before(self, total: Size) -> Size:
        """Returns the part of an implied padding that goes before the axis. SAME_UPPER puts an odd cell after it."""
        return total // 2 if self.attrs.get("auto_pad") == "SAME_UPPER" else (total + 1) // 2

    def windows(self, node: Node, kernel: Sequence[Size]) -> Iterator[tuple[Size, Size, int, int, int]]:
        """Yields each spatial axis's length, the window's extent, its stride, and the padding before and after."""
        rank = len(kernel)
        strides, dilations = (self.attrs.get(key) or [1] * rank for key in ("strides", "dilations"))
        pads = self.attrs.get("pads") or [0] * 2 * rank
        fits = node.x.spec.rank - 2 == len(strides) == len(dilations) == len(pads) / 2 == rank and min(strides) > 0
        require(fits, f"the attributes of {self.op} do not suit the input {node.x.spec}", "attrs")
        for axis, (side, size) in enumerate(zip(node.x.shape[2:], kernel, strict=True)):
            yield side, dilations[axis] * (size - 1) + 1, strides[axis], pads[axis], pads[rank + axis]

    def sides(self, node: Node, kernel: Sequence[Size], domain: Domain) -> Iterator[Size]:
        for side, extent, stride, before, after in self.windows(node, kernel):
            room = side + before + after - extent
            if self.pads_to_same:
                yield (side + stride - 1) // stride
            elif self.attrs.get("ceil_mode"):  # the last window must start before the padding at the end
                yield domain.least((room + stride - 1) // stride + 1, (side + before + stride - 1) // stride)
            else:
                domain.positive(room + 1, f"the window of {self.op} is larger than the input {node.x.spec}")
                yield room // stride + 1


class MaxUnpool(Sliding):
    kinds = "MaxUnpool"
    per_image = ()

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        windows = self.windows(node, self.attrs["kernel_shape"])
        sides = ((side - 1) * stride + extent - before - after for side, extent, stride, before, after in windows)
        return [tuple(listed(node, 2) or (*node.x.shape[:2], *sides))]


class Blocks(PerImage):
    kinds = "DepthToSpace SpaceToDepth"

    def read(self, builder: Builder, node: Node, opset: int, count: int) -> Sequence[Tensor]:
        """A later opset gives SpaceToDepth a mode. Its CRD is its DCR on each channel as an image of its own."""
        if self.op == "DepthToSpace" or "mode" not in self.attrs:
            return super().read(builder, node, opset, count)
        steps, block = Steps(builder, node), self.attrs["blocksize"]
        if self.attrs["mode"] != "CRD":
            return [steps(self.op, node.x, blocksize=block)]
        batch, channels, *sides = ranked(node.x.spec, "[N, C, H, W]")
        stacks = steps(self.op, steps.reshape(node.x, batch * channels, 1, *sides), blocksize=block)
        return [steps.reshape(stacks, batch, channels * block**2, *stacks.shape[2:])]

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        (batch, channels, *sides), block = node.x.shape, self.attrs["blocksize"]
        message = f"the block size {block} does not divide the input {node.x.spec}"
        if self.op == "DepthToSpace":
            return [(batch, domain.quotient(channels, block * block, message), *(side * block for side in sides))]
        return [(batch, channels * block * block, *(domain.quotient(side, block, message) for side in sides))]

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        """Transposes between the image, as `[N, C, H, block, W, block]`, and the stack of its blocks."""
        block, to_space = self.attrs["blocksize"], self.op == "DepthToSpace"
        batch, channels, height, width = (node.result if to_space else node.x).shape
        image = (batch, channels, height // block, block, width // block, block)
        perm = (0, 1, 3, 5, 2, 4) if self.attrs.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
        stack, offset = [image[axis] for axis in perm], flatten(at, node.result.shape)
        if to_space:
            within = f.unflatten(offset, image)
            return f.read_as(node.x, [within[axis] for axis in perm], stack)
        return f.read_as(node.x, before_permuting(f.unflatten(offset, stack), perm), image)


class Col2Im(PerImage):
    kinds = "Col2Im"

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        return [(node.x.shape[0], node.x.shape[1] // volume(listed(node, 2) or ()), *(listed(node, 1) or ()))]


class AffineGrid(PerImage):
    kinds = "AffineGrid"

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        sides = (listed(node, 1) or [])[2:]
        return [(node.x.shape[0], *sides, len(sides))]

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        image, *pixel, row = at
        terms = [f.read(node.x, [image, row, Index() + len(pixel)])]
        for column, (index, side) in enumerate(zip(pixel[::-1], node.result.shape[-2::-1], strict=False)):
            point = f"grid_point<{self.attribute('align_corners')}>({f.text(index)}, {f.size(side)})"
            terms.append(f"{point} * {f.read(node.x, [image, row, Index() + column])}")
        return " + ".join(terms)


class RoiAlign(OnnxOp):
    kinds = "RoiAlign"

    def upgraded(self, node: Node, opset: int, count: int) -> Node:
        older = {COORDINATES: "output_half_pixel"} if opset < 16 else {}
        return onnx_node(node, self.op, node.operands, **{**self.attrs, **older})
