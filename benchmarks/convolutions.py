"""One-dimensional, unevenly padded and transposed convolutions, and Einsum, each beside PyTorch in fp16."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from benchmarks.measure import repeated_timer
from benchmarks.ops import Setup, case_of, random_values


def _beside_pytorch(
    op: str, attrs: dict[str, Any], peer: Callable[..., torch.Tensor], *inputs: torch.Tensor, **weights: torch.Tensor
) -> Setup:
    """`peer` takes the inputs, and then the weights."""
    operands = [*inputs, *weights.values()]
    expected = peer(*(operand.double() for operand in operands))
    timers = {"PyTorch": repeated_timer(lambda: peer(*operands))}
    return Setup(op, attrs, inputs, [expected], 2e-3, timers, {f"y.{slot}": value for slot, value in weights.items()})


def conv(shape: tuple[int, ...], outputs: int, taps: int, stride: int, pads: tuple[int, int]) -> Setup:
    """`pads` is the padding before and after each spatial axis. PyTorch needs a pass of its own if they differ."""
    rank = len(shape) - 2
    convolve = functools.partial(getattr(functional, f"conv{rank}d"), stride=stride)

    def peer(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        if pads[0] == pads[1]:
            return convolve(x, *weights, padding=pads[0])
        return convolve(functional.pad(x, pads * rank), *weights)

    attrs = {"strides": [stride] * rank, "pads": [side for side in pads for _ in range(rank)]}
    weight = random_values(outputs, shape[1], *[taps] * rank) / 32
    return _beside_pytorch("Conv", attrs, peer, random_values(*shape), W=weight, B=random_values(outputs))


def conv_transpose(shape: tuple[int, ...], outputs: int, taps: int, stride: int) -> Setup:
    rank, padding = len(shape) - 2, (taps - stride) // 2
    peer = functools.partial(getattr(functional, f"conv_transpose{rank}d"), stride=stride, padding=padding)
    attrs = {"strides": [stride] * rank, "pads": [padding] * 2 * rank}
    weight = random_values(shape[1], outputs, *[taps] * rank) / 32
    return _beside_pytorch("ConvTranspose", attrs, peer, random_values(*shape), W=weight, B=random_values(outputs))


def einsum(equation: str, *shapes: tuple[int, ...]) -> Setup:
    inputs = (random_values(*shape) for shape in shapes)
    return _beside_pytorch("Einsum", {"equation": equation}, functools.partial(torch.einsum, equation), *inputs)


CASES = [
    case_of("8x512x3000,k3,stride2", conv, (8, 512, 3000), 512, 3, 2, (1, 1)),
    case_of("32x128x56x56,k3,stride2,same", conv, (32, 128, 56, 56), 256, 3, 2, (0, 1)),
    case_of("8x256x64x64,k2,stride2", conv_transpose, (8, 256, 64, 64), 128, 2, 2),
    case_of("8x256x32x32,k4,stride2", conv_transpose, (8, 256, 32, 32), 256, 4, 2),
    case_of("4x512x800,k16,stride8", conv_transpose, (4, 512, 800), 256, 16, 8),
    case_of("bqc,bchw->bqhw", einsum, "bqc,bchw->bqhw", (8, 100, 256), (8, 256, 96, 96)),
    case_of("bhid,bhjd->bhij", einsum, "bhid,bhjd->bhij", (8, 12, 512, 64), (8, 12, 512, 64)),
]
