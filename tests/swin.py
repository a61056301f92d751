"""A small Swin with seeded weights, from timm, for tests of whole models."""

import functools
import json

import numpy as np
from safetensors.numpy import save_file

from tests.harness import ROOT


@functools.cache
def timm_swin(size=56, window=7, embed=32, depths=(2, 2), heads=(1, 2)):
    import torch
    from timm.models.swin_transformer import SwinTransformer

    torch.manual_seed(0)
    model = SwinTransformer(size, embed_dim=embed, depths=depths, num_heads=heads, window_size=window, num_classes=24)
    for name, parameter in model.requires_grad_(False).named_parameters():
        # Larger than timm's start values, so that a wrong bias, mask or norm shows.
        spread = 1 if "table" in name else 0.2 if parameter.ndim == 1 else parameter[0].numel() ** -0.5
        parameter.normal_(float("norm" in name and "weight" in name), spread)
    return model.eval()


def small_swin(folder, size=56, window=7, embed=32, depths=(2, 2), heads=(1, 2)):
    """The path of its config, and timm's forward pass on NumPy arrays."""
    import torch

    model = timm_swin(size, window, embed, depths, heads)
    save_file(
        {name: np.ascontiguousarray(value) for name, value in model.state_dict().items()}, folder / "small.safetensors"
    )
    path = folder / "small.yaml"
    path.write_text(
        f"extends: {json.dumps(str(ROOT / 'configs/swin.yaml'))}\n"
        "weights: small.safetensors\n"
        f"params: {{size: {size}, window: {window}, depths: {list(depths)}, heads: {list(heads)}}}\n"
        "dims: {batch: {min: 1, opt: 3, max: 9}}\n"
        f"images: {{resize: {size}}}\n"
    )
    return path, lambda image: model(torch.from_numpy(image)).numpy()
