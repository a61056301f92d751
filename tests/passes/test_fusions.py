from collections import Counter

import numpy as np
import pytest
import torch.nn.functional as F
from torchvision.models.swin_transformer import ShiftedWindowAttention

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.config.schema import PRECISION_DTYPES
from tests.harness import TOLERANCE, Model, double, error_of, forms, lower, many, noise
from tests.swin import small_swin


def lowered(path, overrides=None, **options):
    return lower(pipeline.validate(path, overrides).network, "cuda", **options)


def simulates_the_reference(path, inputs, overrides=None):
    expected, found = pipeline.reference(path, inputs, overrides), CpuModel(lowered(path, overrides))(**inputs)
    return all(error_of(found[name], expected[name]) < 1e-5 for name in expected)


def test_swin_fuses_and_gives_the_same_results(tmp_path):
    path, _ = small_swin(tmp_path)
    kinds = Counter(node.op.op for node in lowered(path).nodes)
    assert not kinds.keys() & {"window_partition", "reverse_roll", "gelu", "add", "patch_merging"}
    assert simulates_the_reference(path, {"image": noise((2, 3, 56, 56))}, {"precision": "fp32"})


def test_every_op_is_covered_once(tmp_path):
    path, _ = small_swin(tmp_path)
    names = sorted(node.name for node in pipeline.validate(path).network.nodes)
    for fusion in (True, False):
        assert sorted(name for node in lowered(path, fusion=fusion).nodes for name in node.covers) == names
    assert all(len(node.covers) <= 1 for node in lowered(path, fusion=False).nodes)


@pytest.mark.parametrize(
    ("change", "survivor"),
    [
        ({"blocks.attention.ops.tokens.attrs.shift_size": 1}, "reverse_roll"),
        ({"outputs": ["logits", "layers.0.blocks.0.attn.qkv"]}, "window_partition"),
        ({"outputs": ["logits", "layers.0.blocks.0.mlp.fc1"]}, "gelu"),
        ({"blocks.transformer.ops.add2.inputs": ["mlp", "mlp"]}, "add"),
    ],
)
def test_a_near_miss_is_left_alone(tmp_path, change, survivor):
    path, _ = small_swin(tmp_path)
    nodes = lowered(path, change).nodes
    generated = [part for node in nodes if node.kernel.code for part in node.parts]
    assert survivor in {node.op.op for node in [*nodes, *generated]}
    assert simulates_the_reference(path, {"image": noise((2, 3, 56, 56))}, {"precision": "fp32", **change})


def test_ops_of_different_precision_do_not_fuse(tmp_path):
    path, _ = small_swin(tmp_path)
    network = lowered(path, {"overrides": [{"match": "*.act", "precision": "fp32"}]})
    assert {node.precision for node in network.nodes if node.op.op == "gelu"} == {"fp32"}


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize(("embed", "source"), [(96, "fp32"), (128, "fp16")])
def test_the_patch_embed_norm_kernel(precision, embed, source):
    x = noise((3, 3, 20, 28), precision).astype(noise((), source).dtype)
    shapes = {"embed.weight": (embed, 3, 4, 4), "embed.bias": (embed,), "norm.weight": (embed,), "norm.bias": (embed,)}
    weights = {name: noise(shape, precision, seed) for seed, (name, shape) in enumerate(shapes.items())}
    w = list(map(double, weights.values()))
    expected = F.layer_norm(F.conv2d(double(x), w[0], w[1], stride=4).flatten(2).mT, (embed,), w[2], w[3])
    ops = [{"name": "embed", "op": "patch_embed"}, {"name": "norm", "op": "layer_norm"}]
    Model(ops, {"x": x}, weights, precision).check("plugin", expected)


def merged(x):
    """`patch_merging` of a map `[B, H, W, C]`, as tokens."""
    return np.concatenate([x[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], -1).reshape(len(x), -1, 4 * x.shape[-1])


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [5, 96])
def test_the_merging_norm_kernel(channels):
    x, weight = noise((3, 6, 10, channels), "fp16"), noise((4 * channels,), "fp16")
    expected = F.layer_norm(double(merged(x)), (4 * channels,), double(weight))
    ops = [
        {"name": "merge", "op": "patch_merging", "attrs": {"input_resolution": [6, 10]}},
        {"name": "norm", "op": "layer_norm"},
    ]
    Model(ops, {"x": x.reshape(3, 60, -1)}, {"norm.weight": weight}, "fp16").check("plugin", expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "channels", "merge"),
    [("fp16", 384, False), ("fp16", 768, True), ("fp16", 1024, False), ("bf16", 96, False), ("int8", 384, True)],
)
def test_a_norm_and_a_linear_layer_are_one_plugin_for_few_rows_and_for_many(tmp_path, precision, channels, merge):
    dtype = PRECISION_DTYPES[precision]
    for images, features in [(1, 72), (11, 1496), (18, 904), (many(90, 1), 200)]:
        x = noise((images, 6, 10, channels // 4) if merge else (images, 15, channels), dtype) + noise((1,), dtype)
        weights = {
            "norm.weight": noise((channels,), dtype),
            "y.weight": noise((features, channels), dtype, scale=channels**-0.5),
            **({"norm.bias": noise((channels,), dtype, 1), "y.bias": noise((features,), dtype)} if images > 1 else {}),
        }
        ops = [{"name": "norm", "op": "layer_norm"}, {"name": "y", "op": "linear"}]
        if merge:
            ops.insert(0, {"name": "merge", "op": "patch_merging", "attrs": {"input_resolution": [6, 10]}})
        w = {name: double(value) for name, value in weights.items()}
        normed = F.layer_norm(double(merged(x) if merge else x), (channels,), w["norm.weight"], w.get("norm.bias"))
        model = Model(ops, {"x": x.reshape(images, -1, x.shape[-1])}, weights, precision)
        assert len(lowered(model.write(tmp_path)).nodes) == 1
        model.check("plugin", F.linear(normed, w["y.weight"], w.get("y.bias")))


def transformer_mlp(precision, rows, channels):
    dtype = PRECISION_DTYPES[precision]
    shapes = {"norm": (channels,), "fc1": (4 * channels, channels), "fc2": (channels, 4 * channels)}
    weights = {f"{name}.bias": noise(shape[:1], dtype, 1, 0.3) for name, shape in shapes.items()}
    weights |= {
        f"{name}.weight": noise(shape, dtype, 2, shape[-1] ** -0.5 if name != "norm" else 1)
        for name, shape in shapes.items()
    }
    x, w = noise((rows, channels), dtype, scale=0.3), {name: double(value) for name, value in weights.items()}
    hidden = F.linear(
        F.layer_norm(double(x), (channels,), w["norm.weight"], w["norm.bias"]), w["fc1.weight"], w["fc1.bias"]
    )
    ops = [
        {"name": name, "op": op}
        for name, op in (("norm", "layer_norm"), ("fc1", "linear"), ("act", "gelu"), ("fc2", "linear"))
    ]
    ops.append({"name": "y", "op": "add", "inputs": ["x", "fc2"]})
    return Model(ops, {"x": x}, weights, precision), double(x) + F.linear(
        F.gelu(hidden), w["fc2.weight"], w["fc2.bias"]
    )


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_an_8_bit_mlp_is_one_plugin(tmp_path, precision):
    model, expected = transformer_mlp(precision, 50, 96)
    network = lowered(model.write(tmp_path))
    assert [node.kernel.source for node in network.nodes] == ["mlp"]
    assert 2e-3 < error_of(CpuModel(network)(**model.inputs)["y"], expected) < TOLERANCE[precision]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16", "int8", "fp8"])
@pytest.mark.parametrize("channels", [96, 128, 192, 384, 768])
def test_the_mlp_kernels(precision, channels):
    for rows in (49, many(30_001, 200) if channels < 384 else 200):
        model, expected = transformer_mlp(precision, rows, channels)
        model.check("plugin", expected)


def transformer_attention(precision, batch, sides, channels, window, shift):
    """The attention half of a block, against torchvision's, which pads as the detection models do."""
    dtype, heads = PRECISION_DTYPES[precision], channels // 32
    shapes = {"norm": (channels,), "qkv": (3 * channels, channels), "proj": (channels, channels)}
    weights = {f"{name}.bias": noise(shape[:1], dtype, 1, 0.3) for name, shape in shapes.items()}
    weights |= {
        f"{name}.weight": noise(shape, dtype, 2, shape[-1] ** -0.5 if name != "norm" else 0.7)
        for name, shape in shapes.items()
    }
    weights["heads.relative_position_bias_table"] = noise(((2 * window - 1) ** 2, heads), dtype)
    x, w = noise((batch, *sides, channels), dtype, scale=0.3), {name: double(value) for name, value in weights.items()}
    module = ShiftedWindowAttention(channels, [window] * 2, [shift] * 2, heads).double().requires_grad_(False)
    module.load_state_dict({name.removeprefix("heads."): value for name, value in w.items()}, strict=False)
    expected = double(x) + module(F.layer_norm(double(x), (channels,), w["norm.weight"], w["norm.bias"]))
    attrs = {
        "window_size": window,
        "input_resolution": sides,
        "shift_size": shift,
        "pad": any(side % window for side in sides),
    }
    ops = [
        {"name": "norm", "op": "layer_norm"},
        {"name": "windows", "op": "window_partition", "attrs": attrs},
        {"name": "qkv", "op": "linear"},
        {"name": "heads", "op": "window_attention", "attrs": attrs | {"heads": heads}},
        {"name": "proj", "op": "linear"},
        {"name": "tokens", "op": "reverse_roll", "attrs": attrs},
        {"name": "y", "op": "add", "inputs": ["tokens", "x"]},
    ]
    return Model(ops, {"x": x.reshape(batch, -1, channels)}, weights, precision), expected.flatten(1, 2)


@forms
def test_padding_to_whole_windows_without_fusion(form):
    model, expected = transformer_attention("fp32", 2, (9, 17), 32, 7, 3)
    model.check(form, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "channels", "window"),
    [
        *(
            (precision, channels, 7)
            for precision in ("fp16", "int8")
            for channels in (96, 128, 192, 256, 384, 512, 768)
        ),
        ("bf16", 96, 7),
        ("fp8", 96, 7),
        ("fp8", 384, 7),
        ("fp16", 96, 8),
    ],
)
def test_the_attention_block_kernels(precision, channels, window):
    images = many(83 if channels == 96 else 23, 1)
    for batch, sides, shift in [(2, (2 * window, 3 * window), 3), (images, (10, 17), 2), (1, (window, window), 0)]:
        model, expected = transformer_attention(precision, batch, sides, channels, window, shift)
        model.check("plugin", expected, tolerance=1.5 * TOLERANCE[precision])
