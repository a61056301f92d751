"""Chooses the kernel for a convolution, and packs the filter as that kernel reads it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.base.dtypes import numpy_dtype
from pipeline.base.targets import Target
from pipeline.ir import Arrays, Kernel, Operand, Packed, Shape, Size, concrete
from pipeline.ir.op import OpContext
from pipeline.ops.quantization import operand_type, packed_matrix

NO_EPILOGUE = {"Epilogue": "void", "kResidual": False}
MAX_DEPTHWISE_TAPS = 256
"""The depthwise kernel unrolls its loops over the filter."""
MAX_DEPTHWISE_STEP = 64
"""It also unrolls those over the pixels under a tile, whose number grows with the stride and the dilation."""
MAX_STEM_STRIDE, MAX_STEM_EXTENT = 4, 11
"""With these, the pixels under a tile of the stem's kernel fit into shared memory."""
MAX_TMA_STRIDE, MAX_TMA_EXTENT = 8, 120
"""TMA's im2col mode takes such windows, with any padding that is less than their extent."""
MAX_EIGHT_BIT_DEPTH = {"int8": 1 << 16, "fp8": 9 * 512}
"""The tensor cores' accumulators overflow in int8 on much deeper filters, and lose accuracy in fp8."""


@dataclass(frozen=True)
class Convolution:
    """A two-dimensional convolution, with the kernels that can run it."""

    filter_shape: Shape
    strides: Sequence[int]
    paddings: Sequence[Size]
    """The padding before each axis. That after it follows from the size of the result."""
    dilations: Sequence[int]
    groups: int
    offset_groups: int = 1

    def kernel(
        self,
        context: OpContext,
        x: str,
        weight: str,
        bias: str,
        arrange: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> Kernel:
        """Returns the kernel for the operands in these slots.

        Tensor cores need a constant filter, which `arrange` brings to `filter_shape` before it is packed.
        """
        segment, block, warps, packed, deformable = 0, 0, 1, None, "offset" in context.operands
        if context.dtype != "float32" and weight in context.constants:
            outputs, depth, height, width = concrete(self.filter_shape, {})
            # A segment is the channels that share a group and a deformable group. A lone one can be padded.
            segment = math.gcd(depth, depth * self.groups // self.offset_groups)
            if self.groups == self.offset_groups == 1:
                segment += -segment % 8
            block = 64 if segment % 64 == 0 else segment
            if segment % 8 == 0 and height * width <= 49:
                warps = min(8, 1 << ((outputs // self.groups - 1) // 32).bit_length())
                if deformable and height * width > 32:  # a table of 64 pixels' samples would not fit sm_75's 64 KiB
                    warps = max(warps, 2)
                packed = Packed(
                    context.dtype,
                    lambda arrays: pack_filter(arrange(arrays[weight]), self.groups, segment, block, warps),
                )
        constants = {
            "T": context.cpp,
            "kDeformable": deformable,
            "kTensorCores": packed is not None,
            "kWarpsDown": warps,
            "kReadsLast": False,
            "kWritesLast": False,
            **NO_EPILOGUE,
        }
        attrs = {
            "kernel_height": self.filter_shape[2],
            "kernel_width": self.filter_shape[3],
            "strides": self.strides,
            "padding_y": self.paddings[0],
            "padding_x": self.paddings[1],
            "dilations": self.dilations,
            "groups": self.groups,
            "deformable_groups": self.offset_groups,
            "segment_channels": segment,
            "block_channels": block,
        }
        operands: dict[str, Operand] = {
            "x": x,
            "offset": "offset",
            "mask": "mask",
            "filter": packed or weight,
            "bias": bias,
            "residual": None,
        }
        return Kernel("conv", constants, attrs, operands, ("cutlass",) if packed else ())

    def channels_last_kernel(
        self, context: OpContext, reads_last: bool, target: Target, x: str, weight: str, bias: str
    ) -> Kernel | None:
        """Returns the kernel that `Op.channels_last_kernel` asks for, or None if this convolution has none."""
        if weight not in context.constants:
            return None
        outputs, depth, height, width = concrete(self.filter_shape, {})
        slots, stride, dense = (x, weight, bias), max(self.strides), self.groups == 1 and context.dtype != "float32"
        if depth == 1 and outputs == self.groups > 1:
            fits = height * width <= MAX_DEPTHWISE_TAPS and max(stride, *self.dilations) <= MAX_DEPTHWISE_STEP
            return self._depthwise_kernel(context, *slots) if fits and reads_last else None
        if dense and depth <= 4 and stride <= MAX_STEM_STRIDE and self._extent <= MAX_STEM_EXTENT:
            return self._stem_kernel(context, reads_last, *slots)
        wide = depth >= 32 and depth % 8 == outputs % 8 == 0
        if dense and wide and self._fits_tma(target):
            return self.hopper_kernel(context, *slots) if reads_last else None
        kernel = self.kernel(context, *slots)
        if not kernel.constants["kTensorCores"] or (reads_last and depth * self.groups % 8):
            return None
        constants = {**kernel.constants, "kReadsLast": reads_last, "kWritesLast": True}
        return replace(kernel, constants=constants, open_epilogue=True)

    @property
    def _extent(self) -> int:
        taps = concrete(self.filter_shape[2:], {})
        return max((size - 1) * dilation + 1 for size, dilation in zip(taps, self.dilations, strict=True))

    def _fits_tma(self, target: Target) -> bool:
        return target.only_wgmma and max(self.strides) <= MAX_TMA_STRIDE and self._extent <= MAX_TMA_EXTENT

    def takes_eight_bits(self, context: OpContext, target: Target) -> bool:
        """Tells whether `hopper_kernel` can run it in the context's 8-bit precision, with no half-empty boxes."""
        outputs, depth, *taps = concrete(self.filter_shape, {})
        shallow = depth * math.prod(taps) <= MAX_EIGHT_BIT_DEPTH[context.precision]
        return self.groups == 1 and depth % 64 == outputs % 16 == 0 and shallow and self._fits_tma(target)

    def _window(self) -> dict[str, int]:
        """Returns the sizes of the window, as the compile-time constants that plugin_src/conv/window.cuh reads."""
        sizes = {"Taps": concrete(self.filter_shape[2:], {}), "Stride": self.strides, "Dilation": self.dilations}
        return {f"k{name}{axis}": size for name, pair in sizes.items() for axis, size in zip("YX", pair, strict=True)}

    def _writing_last(
        self, source: str, context: OpContext, x: str, packed: Operand, bias: str, **constants: int | str
    ) -> Kernel:
        """Returns a kernel that writes channels last, and takes an epilogue."""
        attrs = {"padding_y": self.paddings[0], "padding_x": self.paddings[1]}
        operands: dict[str, Operand] = {"x": x, "filter": packed, "bias": bias, "residual": None}
        return Kernel(source, {"T": context.cpp, **constants, **NO_EPILOGUE}, attrs, operands, open_epilogue=True)

    def _depthwise_kernel(self, context: OpContext, x: str, weight: str, bias: str) -> Kernel:
        def taps(arrays: Arrays) -> np.ndarray:
            """The kernel computes in float32, so the filter is stored so. It is still rounded as any weight is."""
            with np.errstate(over="ignore"):
                return arrays[weight].reshape(self.groups, -1).T.astype(numpy_dtype(context.dtype)).astype(np.float32)

        return self._writing_last(
            "depthwise_conv", context, x, Packed("float32", taps), bias, kChannels=self.groups, **self._window()
        )

    def _stem_kernel(self, context: OpContext, reads_last: bool, x: str, weight: str, bias: str) -> Kernel:
        outputs, depth = concrete(self.filter_shape[:2], {})
        chunk = 32 if -outputs % 64 >= 32 else 64
        packed = Packed(context.dtype, lambda arrays: pack_stem_filter(arrays[weight], chunk))
        sizes = {"kChannels": depth, "kOutputs": chunk, "kReadsLast": reads_last, **self._window()}
        return self._writing_last("stem_conv", context, x, packed, bias, In=context.cpp, **sizes)

    def hopper_kernel(self, context: OpContext, x: str, weight: str, bias: str, step: float = 1.0) -> Kernel:
        """Returns the kernel from channels last to channels last. In 8 bits, `step` is the scale of x."""

        def rows(arrays: Arrays) -> np.ndarray:
            return np.moveaxis(arrays[weight], 1, -1).reshape(len(arrays[weight]), -1)

        packed, scales = packed_matrix(context, rows) if context.quantized else (Packed(context.dtype, rows), None)
        box = 64 if self.filter_shape[1] * (1 if context.quantized else 2) % 128 == 64 else 128
        types = {"Q": operand_type(context), "Out": context.cpp, "Residual": context.cpp}
        kernel = self._writing_last("hopper_conv", context, x, packed, bias, kBoxBytes=box, **types)
        window = {"taps": concrete(self.filter_shape[2:], {}), "strides": self.strides, "dilations": self.dilations}
        attrs = {**kernel.attrs, **window, "step": step, "residual_step": 1.0, "out_step": 1.0}
        return replace(kernel, attrs=attrs, operands={**kernel.operands, "scales": scales}, libraries=("cutlass",))


def pack_stem_filter(weight: np.ndarray, chunk: int) -> np.ndarray:
    """Packs a filter as plugin_src/ops/stem_conv reads it: for each `chunk` outputs and four taps, B fragments."""
    weight = weight.reshape(*weight.shape[:2], -1)
    weight = np.pad(weight, [(0, -size % step) for size, step in zip(weight.shape, (chunk, 4, 4), strict=True)])
    # chunk, 32 outputs, the lane that gets the output, two tiles, tile, pair; channel; step, the lane's tap
    split = weight.reshape(-1, chunk // 32, 4, 2, 2, 2, 4, weight.shape[2] // 4, 4)
    return split.transpose(0, 7, 1, 3, 2, 5, 8, 4, 6).ravel()


def pack_filter(weight: np.ndarray, groups: int, segment: int, block: int, warps: int) -> np.ndarray:
    """Packs a filter as plugin_src/conv/sm80.cuh reads it: for each 32 outputs and 16 of K, two A fragments."""
    outputs, depth = len(weight) // groups, weight.shape[1]
    weight = np.pad(
        weight.reshape(groups, outputs, depth, -1),
        [(0, 0), (0, -outputs % (32 * warps)), (0, -depth % segment), (0, 0)],
    )
    rows, taps = weight.shape[0] * weight.shape[1], weight.shape[3]
    by_segment = weight.reshape(rows, -1, block, taps).swapaxes(2, 3).reshape(rows, -1, segment * taps)
    by_segment = np.pad(by_segment, [(0, 0), (0, 0), (0, -segment * taps % 64)])
    # warp, tile, lower rows, lane's row; 16 of K, later columns, lane's column, pair
    return by_segment.reshape(rows // 32, 2, 2, 8, -1, 2, 4, 2).transpose(0, 4, 1, 3, 6, 5, 2, 7).reshape(rows, -1)
