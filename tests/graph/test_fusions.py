from collections import Counter

import numpy as np
import pytest
import torch.nn.functional as F

import pipeline
from pipeline.checks.cpu import CpuModel
from pipeline.graph.lowering import lower
from tests.harness import Model, double, error_of, noise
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
    assert survivor in {node.op.op for node in lowered(path, change).nodes}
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


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [5, 96])
def test_the_merging_norm_kernel(channels):
    x, weight = noise((3, 6, 10, channels), "fp16"), noise((4 * channels,), "fp16")
    merged = np.concatenate([x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]], -1)
    expected = F.layer_norm(double(merged), (4 * channels,), double(weight)).flatten(1, 2)
    ops = [
        {"name": "merge", "op": "patch_merging", "attrs": {"input_resolution": [6, 10]}},
        {"name": "norm", "op": "layer_norm"},
    ]
    Model(ops, {"x": x.reshape(3, 60, -1)}, {"norm.weight": weight}, "fp16").check("plugin", expected)
