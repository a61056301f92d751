"""The half blocks of other networks than Swin: with the norm at the end, or with a residual from further back."""

import math

import pytest
import torch
import torch.nn.functional as F
from timm.models.swin_transformer_v2 import SwinTransformerV2Block

from pipeline.accuracy.cpu import CpuModel
from pipeline.config.schema import PRECISION_DTYPES
from tests.harness import TOLERANCE, Model, double, error_of, forms, many, noise
from tests.passes.test_fusions import lowered, transformer_mlp


def mlp_of(family, precision, rows, channels):
    """Returns the MLP half of a block as this family has it, and PyTorch's result."""
    model, _ = transformer_mlp(precision, rows, channels)
    (norm, *layers, add), x = model.ops, double(model.inputs["x"])
    w = {name: double(value) for name, value in model.weights.items()}

    def normed(y):
        return F.layer_norm(y, (channels,), w["norm.weight"], w["norm.bias"])

    def mlp(y):
        return F.linear(F.gelu(F.linear(y, w["fc1.weight"], w["fc1.bias"])), w["fc2.weight"], w["fc2.bias"])

    if family == "convnext":
        model.inputs["other"] = noise(x.shape, PRECISION_DTYPES[precision], seed=5)
        model.ops = [norm | {"inputs": ["x"]}, *layers, add | {"inputs": ["other", "fc2"]}]
        return model, double(model.inputs["other"]) + mlp(normed(x))
    if family == "swinv2":
        model.ops = [*layers, norm, add | {"inputs": ["x", "norm"]}]
        return model, x + normed(mlp(x))
    model.ops = [*layers, add, norm]
    return model, normed(x + mlp(x))


def swinv2_attention(precision, batch, sides, channels, window, shift):
    """Returns the attention half of a SwinV2 block, and timm's result."""
    torch.manual_seed(0)
    dtype, heads = PRECISION_DTYPES[precision], channels // 32
    block = SwinTransformerV2Block(channels, sides, heads, window, shift, always_partition=True).requires_grad_(False)
    attention, scales = block.attn, [2.0 + 3 * (head % 3) for head in range(heads)]
    attention.logit_scale.copy_(torch.tensor(list(map(math.log, scales))).view(-1, 1, 1))
    for seed, weight in enumerate([attention.qkv.weight, attention.proj.weight, attention.q_bias, attention.v_bias]):
        weight.copy_(double(noise(weight.shape, dtype, seed, channels**-0.5)))
    weights = {
        "qkv.weight": attention.qkv.weight,
        "qkv.bias": torch.cat([attention.q_bias, attention.k_bias, attention.v_bias]),
        "heads.relative_position_bias_table": 16 * attention.cpb_mlp(attention.relative_coords_table).sigmoid(),
        **{f"proj.{name}": value for name, value in attention.proj.state_dict().items()},
        **{f"norm.{name}": value for name, value in block.norm1.state_dict().items()},
    }
    weights = {name: (w.view(-1, heads) if "table" in name else w).numpy().copy() for name, w in weights.items()}
    x = noise((batch, *sides, channels), dtype)
    expected = double(x) + block.double().norm1(block._attn(double(x)))
    attrs = {"window_size": window, "input_resolution": sides, "shift_size": shift}
    ops = [
        {"name": "windows", "op": "window_partition", "attrs": attrs},
        {"name": "qkv", "op": "linear"},
        {"name": "heads", "op": "window_attention", "attrs": attrs | {"heads": heads, "cosine": True, "scale": scales}},
        {"name": "proj", "op": "linear"},
        {"name": "tokens", "op": "reverse_roll", "attrs": attrs},
        {"name": "norm", "op": "layer_norm"},
        {"name": "y", "op": "add", "inputs": ["x", "norm"]},
    ]
    return Model(ops, {"x": x.reshape(batch, -1, channels)}, weights, precision), expected.flatten(1, 2)


@pytest.mark.parametrize(
    ("make", "kernels"),
    [
        (lambda: mlp_of("convnext", "fp16", 9, 96), ["mlp"]),
        (lambda: mlp_of("swinv2", "fp16", 9, 96), ["mlp", "layer_norm"]),
        (lambda: mlp_of("bert", "int8", 9, 384), ["mlp", "layer_norm"]),
        (lambda: swinv2_attention("fp16", 1, (8, 16), 96, 8, 4), ["attention_block", "layer_norm"]),
    ],
)
def test_fuses_and_simulates_the_block(tmp_path, make, kernels):
    model, expected = make()
    network = lowered(model.write(tmp_path))
    assert [node.kernel.source for node in network.nodes] == kernels
    (found,) = CpuModel(network)(**model.inputs).values()
    assert error_of(found, expected) < 2 * TOLERANCE[model.precision]


def test_a_norm_that_is_also_the_residual_stays_outside_the_block(tmp_path):
    model, _ = transformer_mlp("int8", 9, 384)
    model.ops[-1]["inputs"] = ["norm", "fc2"]
    model.ops.append({"name": "last", "op": "layer_norm", "weights": {"weight": "norm.weight"}})
    first, block, _ = lowered(model.write(tmp_path)).nodes
    assert (block.kernel.source, block.kernel.constants["kAddsInput"], block.x) == ("mlp", True, first.result)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["convnext", "swinv2", "bert"])
@pytest.mark.parametrize(("precision", "channels"), [("fp16", 192), ("int8", 96), ("fp8", 384)])
def test_the_mlp_kernels(family, precision, channels):
    for rows in (49, many(9001, 200)):
        model, expected = mlp_of(family, precision, rows, channels)
        model.check("plugin", expected)


@forms
@pytest.mark.parametrize(
    ("precision", "channels", "window"),
    [("fp32", 64, 4), ("fp16", 96, 8), ("fp16", 384, 8), ("bf16", 64, 12), ("fp16", 128, 7)],
)
def test_cosine_attention_in_windows(form, precision, channels, window):
    for batch, shift in [(1, 0), (many(25, 2) if form == "plugin" else 2, 3)]:
        model, expected = swinv2_attention(precision, batch, (2 * window, 3 * window), channels, window, shift)
        model.check(form, expected, tolerance=2 * TOLERANCE[precision])
