"""The layers of transformers, alone and as they fuse, each from its ONNX export and beside eager PyTorch."""

import functools
import math
from collections.abc import Callable

import torch
from timm.layers import Mlp, PatchEmbed
from timm.models.swin_transformer import SwinTransformerBlock
from torch import nn
from torchvision.models.resnet import Bottleneck

from benchmarks.generated import Case, Shape


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class _ChannelsLast(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class _OnMap(nn.Sequential):
    """Runs its layers on tokens `[B, side * side, C]` as a map."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.unflatten(1, (math.isqrt(int(x.shape[1])), -1))).flatten(1, 2)


def _cases(label: str, make: Callable[[Shape], nn.Module], *shapes: Shape, precision: str = "fp16") -> list[Case]:
    """Returns a case for each shape of input. A module is made on first use, which is before the export traces it."""

    @functools.cache
    def module(shape: Shape, dtype: torch.dtype) -> nn.Module:
        torch.manual_seed(0)
        made = make(shape).eval().requires_grad_(False).half()
        return made.to("cuda", dtype, memory_format=torch.channels_last)

    def run(shape: Shape, x: torch.Tensor) -> torch.Tensor:
        return module(shape, x.dtype)(x)

    return [Case(label, functools.partial(run, shape), [shape], "layers", precision) for shape in shapes]


def _plain(label: str, function: Callable[..., torch.Tensor], *inputs: list[Shape]) -> list[Case]:
    return [Case(label, function, shapes, "layers") for shapes in inputs]


def _mlp(shape: Shape) -> nn.Module:
    return _Residual(nn.LayerNorm(shape[-1]), Mlp(shape[-1], 4 * shape[-1]))


def _folded_norm(shape: Shape) -> nn.Module:
    return nn.Sequential(nn.Linear(shape[-1], shape[-1]), nn.LayerNorm(shape[-1]), nn.Linear(shape[-1], 3 * shape[-1]))


def _swin_block(shape: Shape) -> nn.Module:
    sides, channels = (math.isqrt(shape[1]),) * 2, shape[2]
    return _OnMap(SwinTransformerBlock(channels, sides, channels // 32, shift_size=3))


def _patches(size: int, width: int, norm: type[nn.Module] | None = None) -> Callable[[Shape], nn.Module]:
    return lambda shape: PatchEmbed(shape[2:], size, 3, width, norm)


def _bottlenecks(shape: Shape) -> nn.Module:
    return _ChannelsLast(*(Bottleneck(shape[3], shape[3] // 4) for _ in range(3)))


_TOKENS, _ODD_TOKENS = (32, 197, 768), (7, 333, 180)
CASES = [
    *_cases("linear768", lambda shape: nn.Linear(shape[-1], 768), (32, 197, 3072), (1, 128, 768), (1, 1, 25_088)),
    *_cases("linear96", lambda shape: nn.Linear(shape[-1], 96), (32, 12_544, 16), _ODD_TOKENS),
    *_cases("linear151", lambda shape: nn.Linear(shape[-1], 151), (8, 9216, 512)),
    *_cases("layer-norm", lambda shape: nn.LayerNorm(shape[-1]), _TOKENS, _ODD_TOKENS, (1 << 20, 12), (4, 1 << 17)),
    *_cases("layer-norm-residual", lambda shape: _Residual(nn.LayerNorm(shape[-1])), (32, 4096, 96)),
    *_cases("folded-norm", _folded_norm, _TOKENS, (1, 128, 384)),
    *_cases("mlp", _mlp, (32, 3136, 96), (32, 784, 192), (1, 777, 128)),
    *_cases("mlp", _mlp, _TOKENS, precision="int8"),
    *_cases("swin-block", _swin_block, (32, 3136, 96), (32, 196, 512), (1, 196, 384)),
    *_cases("patch-embed16", _patches(16, 768), (32, 3, 224, 224), (1, 3, 224, 224)),
    *_cases("patch-embed14", _patches(14, 384), (8, 3, 518, 518)),
    *_cases("patch-embed4-norm", _patches(4, 96, nn.LayerNorm), (32, 3, 224, 224), (1, 3, 800, 1344)),
    *(
        case
        for precision in ("int8", "fp8")
        for case in _cases("bottlenecks", _bottlenecks, (32, 56, 56, 256), (32, 14, 14, 1024), precision=precision)
    ),
    *_plain("softmax", lambda x: x.softmax(-1), [(32, 12, 197, 197)], [(8, 13_294, 8, 16)], [(4, 50_257)]),
    *_plain("softmax-of-columns", lambda x: x.softmax(1), [(8, 150, 128, 128)]),
    *_plain("transpose", lambda x: x.transpose(1, 2).contiguous(), [(32, 256, 3136)], [(33, 3, 50_177)]),
    *_plain("concat", lambda *parts: torch.cat(parts, -1), [(8, 25_600, 32)] * 4, [(300_000, 4), (300_000, 81)]),
]
