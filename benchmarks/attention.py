"""Attention beside PyTorch's `scaled_dot_product_attention`, and deformable attention beside its `grid_sample` form."""

import torch
from timm.models.swin_transformer import get_relative_position_index
from torch.nn import functional

from benchmarks.measure import repeated_timer
from benchmarks.ops import Setup, case_of, random_values

LIMITS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def attention(
    batch: int, tokens: int, heads: int, depth: int, kind: str = "", dtype: torch.dtype = torch.float16
) -> Setup:
    """Both sides read one joined projection, and write `[B, tokens, channels]`. `kind` is causal, padded or cosine."""
    inputs = [random_values(batch, tokens, 3 * heads * depth, dtype=dtype)]
    if kind == "padded":
        hidden = torch.arange(tokens, device="cuda") >= torch.randint(1, tokens + 1, (batch, 1, 1, 1), device="cuda")
        inputs.append(hidden.to(dtype) * -10_000)
    elif kind == "cosine":
        inputs.append(random_values(1, heads, tokens, tokens, dtype=dtype))
    scale = 10 if kind == "cosine" else None

    def peer(qkv: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        q, k, v = qkv.unflatten(-1, (3, heads, depth)).permute(2, 0, 3, 1, 4)
        if kind == "cosine":
            q, k = functional.normalize(q, dim=-1), functional.normalize(k, dim=-1)
        y = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal", scale=scale)
        return y.transpose(1, 2).flatten(2)

    attrs = {"heads": heads, "joined": "qkv", "causal": kind == "causal", "cosine": kind == "cosine", "scale": scale}
    expected, timers = peer(*(x.double() for x in inputs)), {"PyTorch": repeated_timer(lambda: peer(*inputs))}
    return Setup("attention", attrs, inputs, [expected], LIMITS[dtype], timers)


def window_attention(
    batch: int, side: int, heads: int, window: int, dtype: torch.dtype = torch.float16, cosine: bool = False
) -> Setup:
    """Takes Swin's windows of a map, with heads of 32 channels. The peer gets its position bias ready-made."""
    qkv = random_values(batch * (side // window) ** 2, window**2, 3 * heads * 32, dtype=dtype)
    table = random_values((2 * window - 1) ** 2, heads, dtype=dtype)
    bias = table[get_relative_position_index(window, window)].permute(2, 0, 1)[None].contiguous()

    def peer(qkv: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        q, k, v = qkv.unflatten(-1, (3, heads, 32)).permute(2, 0, 3, 1, 4)
        if cosine:
            q, k = functional.normalize(q, dim=-1), functional.normalize(k, dim=-1)
        y = functional.scaled_dot_product_attention(q, k, v, bias, scale=10 if cosine else None)
        return y.transpose(1, 2).flatten(2)

    attrs: dict[str, object] = {"window_size": window, "input_resolution": side, "heads": heads, "cosine": cosine}
    attrs |= {"scale": 10} if cosine else {}
    expected, timers = peer(qkv.double(), bias.double()), {"PyTorch": repeated_timer(lambda: peer(qkv, bias))}
    weights = {"y.relative_position_bias_table": table}
    return Setup("window_attention", attrs, [qkv], [expected], LIMITS[dtype], timers, weights)


def deformable_attention(batch: int, queries: int, levels: list[tuple[int, int]]) -> Setup:
    """Has 8 heads of 32 channels, and 4 points on each level, as Deformable DETR and RT-DETR have."""
    pixels, samples = [height * width for height, width in levels], (batch, queries, 8, len(levels), 4)
    centres = torch.linspace(0, 1, queries, device="cuda").view(-1, 1, 1, 1, 1)
    locations = (centres + random_values(*samples, 2) / 20).half()
    inputs = [random_values(batch, sum(pixels), 8, 32), locations, random_values(*samples).softmax(-1)]

    def peer(value: torch.Tensor, locations: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        maps = value.permute(0, 2, 3, 1).flatten(0, 1).split(pixels, -1)
        grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
        sampled = [
            functional.grid_sample(image.unflatten(-1, level), grid, align_corners=False)
            for image, level, grid in zip(maps, levels, grids, strict=True)
        ]
        total = (torch.cat(sampled, -1) * weights.transpose(1, 2).reshape(batch * 8, 1, queries, -1)).sum(-1)
        return total.view(batch, -1, queries).transpose(1, 2).contiguous()

    expected, timers = peer(*(x.double() for x in inputs)), {"PyTorch": repeated_timer(lambda: peer(*inputs))}
    return Setup("deformable_attention", {"levels": list(map(list, levels))}, inputs, [expected], 2e-3, timers)


CASES = [
    case_of("vit-b,batch1", attention, 1, 197, 12, 64),
    case_of("vit-b,batch32", attention, 32, 197, 12, 64),
    case_of("vit-b,batch32,fp32", attention, 32, 197, 12, 64, dtype=torch.float32),
    case_of("bert-base,batch32,padded", attention, 32, 128, 12, 64, "padded"),
    case_of("minilm,batch32,padded", attention, 32, 128, 12, 32, "padded"),
    case_of("swinv2-t,batch32,cosine", attention, 2048, 64, 3, 32, "cosine"),
    case_of("512x16x8x64", attention, 512, 16, 8, 64),
    case_of("8x512x12x64", attention, 8, 512, 12, 64),
    case_of("2x4096x8x64", attention, 2, 4096, 8, 64),
    case_of("whisper,batch4", attention, 4, 1500, 8, 64),
    case_of("1x4096x16x128,causal,bf16", attention, 1, 4096, 16, 128, "causal", torch.bfloat16),
    case_of("swin-t,batch32", window_attention, 32, 56, 3, 7),
    case_of("swin-t,batch32,fp32", window_attention, 32, 56, 3, 7, torch.float32),
    case_of("swin-t,batch1,last-stage", window_attention, 1, 7, 24, 7),
    case_of("swinv2-t,batch32,cosine", window_attention, 32, 16, 12, 8, cosine=True),
    case_of("swin-b384,batch8", window_attention, 8, 24, 16, 12),
    case_of("encoder,batch2", deformable_attention, 2, 13_294, [(100, 100), (50, 50), (25, 25), (13, 13)]),
    case_of("decoder,batch8", deformable_attention, 8, 300, [(80, 80), (40, 40), (20, 20)]),
]
