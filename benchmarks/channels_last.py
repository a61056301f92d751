"""Convolutions in channels last with their epilogues, each beside eager PyTorch with cuDNN in the same layout."""

import functools

import torch
from torch.nn import functional

from benchmarks.generated import Case, Shape


@functools.cache
def _weights(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a filter and a bias. They are made on first use, which is before the export traces the function."""
    taps = torch.randn(shape, dtype=torch.half, device="cuda") / (shape[1] * shape[2] * shape[3]) ** 0.5
    return taps.to(memory_format=torch.channels_last), torch.randn(shape[0], dtype=torch.half, device="cuda")


def _case(
    shape: Shape, outputs: int | None, taps: int, stride: int = 1, activation: str = "", residual: bool = False
) -> Case:
    """`shape` is [N, H, W, C]. Without `outputs`, the convolution is depthwise."""
    groups, channels = 1 if outputs else shape[3], outputs or shape[3]

    def convolve(x: torch.Tensor, *residuals: torch.Tensor) -> torch.Tensor:
        weight, bias = (tensor.to(x.dtype) for tensor in _weights(channels, shape[3] // groups, taps, taps))
        y = functional.conv2d(x.permute(0, 3, 1, 2), weight, bias, stride, taps // 2, groups=groups).permute(0, 2, 3, 1)
        y = y + residuals[0] if residuals else y
        return getattr(functional, activation)(y) if activation else y

    words = [f"to{outputs}" if outputs else "depthwise", f"k{taps}", f"stride{stride}"]
    words += filter(None, ["residual" if residual else "", activation])
    return Case("-".join(words), convolve, [shape, (*shape[:3], channels)] if residual else [shape], "channels-last")


def _squeeze_excite(shape: Shape, hidden: int) -> Case:
    def excite(x: torch.Tensor) -> torch.Tensor:
        first, second = (
            [tensor.to(x.dtype) for tensor in _weights(*sizes, 1, 1)]
            for sizes in [(hidden, shape[3]), (shape[3], hidden)]
        )
        x = x.permute(0, 3, 1, 2)
        gate = functional.conv2d(functional.conv2d(x.mean((2, 3), True), *first).relu(), *second).sigmoid()
        return (x * gate).permute(0, 2, 3, 1)

    return Case(f"squeeze-excite{hidden}", excite, [shape], "channels-last")


CASES = [
    # ResNet
    _case((32, 224, 224, 3), 64, 7, stride=2, activation="relu"),
    _case((32, 56, 56, 64), 64, 3, activation="relu"),
    _case((32, 14, 14, 256), 256, 3, activation="relu", residual=True),
    _case((1, 7, 7, 512), 512, 3, activation="relu"),
    _case((32, 56, 56, 256), 512, 1, stride=2),
    _case((32, 56, 56, 64), 256, 1, activation="relu", residual=True),
    _case((32, 7, 7, 2048), 512, 1, activation="relu"),
    # ConvNeXt and EfficientNet
    _case((32, 56, 56, 96), None, 7),
    _case((32, 14, 14, 384), None, 7),
    _case((1, 7, 7, 768), None, 7),
    _case((32, 112, 112, 96), None, 3, stride=2, activation="silu"),
    _case((32, 14, 14, 672), None, 5, activation="silu"),
    _case((32, 112, 112, 16), 96, 1, activation="silu"),
    _case((32, 224, 224, 3), 32, 3, stride=2, activation="silu"),
    _squeeze_excite((32, 56, 56, 144), 6),
    _squeeze_excite((32, 7, 7, 1152), 48),
    _squeeze_excite((1, 200, 336, 72), 24),
    # Lopsided and odd sizes
    _case((1, 400, 672, 32), 32, 3, activation="silu"),
    _case((3, 61, 77, 72), 100, 3),
    _case((1, 1, 100_000, 64), None, 3),
    _case((5, 37, 41, 58), None, 3, activation="hardswish"),
]
