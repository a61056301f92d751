import numpy as np
import pytest
import torch.nn.functional as F

from tests.harness import Model, double, noise


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_float32_pixels_are_not_rounded_to_16_bits(precision):
    x = 2 + noise((2, 3, 20, 28), scale=0.02)
    weight = noise((96, 3, 2, 4), precision)
    weights = {"embed.weight": np.concatenate([weight, -weight], 2), "norm.weight": np.ones(96, weight.dtype)}
    edges = F.conv2d(double(x), double(weights["embed.weight"]), stride=4)
    ops = [{"name": "embed", "op": "patch_embed"}, {"name": "norm", "op": "layer_norm"}]
    Model(ops, {"x": x}, weights, precision).check("plugin", F.layer_norm(edges.flatten(2).mT, (96,)))
