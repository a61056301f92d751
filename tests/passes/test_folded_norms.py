"""LayerNorms that are folded into the GEMMs on both sides of them."""

import pytest
import torch.nn.functional as F

from pipeline.accuracy.cpu import CpuModel
from pipeline.base.targets import Target
from tests.harness import TOLERANCE, Model, double, error_of, many, noise
from tests.passes.test_fusions import lowered
from tests.passes.test_post_norm import swinv2_attention


def block(precision, rows, channels, post_norm, biased=True, offset=0.0):
    """Returns a linear layer, a norm and an MLP, and PyTorch's result. The norm's input has a mean of `offset`."""
    shapes = {"first": (channels, 72), "fc1": (1000, channels), "fc2": (channels, 1000)}
    weights = {f"{name}.weight": noise(shape, precision, scale=shape[1] ** -0.5) for name, shape in shapes.items()}
    weights |= {f"{name}.weight": noise((channels,), precision, seed) for seed, name in enumerate(["norm", "last"])}
    if biased:
        weights |= {name.replace("weight", "bias"): noise(w.shape[:1], precision, 7) for name, w in weights.items()}
        weights["first.bias"] = weights["first.bias"] + weights["first.bias"].dtype.type(offset)
    weights["y.weight"] = noise((40, channels), precision, scale=channels**-0.5)
    x, w = noise((rows, 72), precision), {name: double(value) for name, value in weights.items()}

    def linear(name, value):
        return F.linear(value, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def norm(name, value):
        return F.layer_norm(value, (channels,), w[f"{name}.weight"], w.get(f"{name}.bias"))

    first = linear("first", double(x))
    total = linear("fc2", F.gelu(linear("fc1", norm("norm", first)))) + (norm("norm", first) if post_norm else first)
    kinds = {"first": "linear", "norm": "layer_norm", "fc1": "linear", "act": "gelu", "fc2": "linear", "sum": "add"}
    ops = [{"name": name, "op": op} for name, op in (kinds | {"last": "layer_norm", "y": "linear"}).items()]
    ops[5]["inputs"] = ["norm" if post_norm else "first", "fc2"]
    return Model(ops, {"x": x}, weights, precision), linear("y", norm("last", total))


def norms_left(network):
    return [node.name for node in network.nodes if node.kernel.constants.get("kChannels")]


@pytest.mark.parametrize("post_norm", [False, True])
def test_no_norm_is_left_and_every_op_is_covered_once(tmp_path, post_norm):
    model, expected = block("fp16", 9, 384, post_norm)
    network = lowered(model.write(tmp_path))
    assert [len(node.outputs) for node in network.nodes] == [2, 1, 2, 1] and not norms_left(network)
    assert sorted(name for node in network.nodes for name in node.covers) == sorted(op["name"] for op in model.ops)
    assert error_of(CpuModel(network)(**model.inputs)["y"], expected) < TOLERANCE["fp16"]


@pytest.mark.parametrize(
    ("channels", "keys", "target", "left"),
    [
        (384, {"outputs": ["y", "norm"]}, (90,), 1),
        (384, {"overrides": [{"match": "fc1", "precision": "fp32"}]}, (90,), 1),
        (384, {}, (80, 90), 2),
        (320, {}, (90,), 2),
    ],
)
def test_a_norm_stays_where_it_cannot_be_folded(tmp_path, channels, keys, target, left):
    model, _ = block("fp16", 9, channels, post_norm=False)
    assert len(norms_left(lowered(model.write(tmp_path), keys, target=Target(target)))) == left


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "channels", "post_norm"), [("fp16", 384, False), ("fp16", 768, True), ("bf16", 256, True)]
)
def test_the_kernels(precision, channels, post_norm):
    for rows, biased in [(1, False), (203, True), (many(9001, 300), True)]:
        model, expected = block(precision, rows, channels, post_norm, biased)
        model.check("plugin", expected)


@pytest.mark.gpu
def test_a_large_mean_costs_no_more_than_rounding_the_rows_does(tmp_path):
    model, expected = block("fp16", 203, 768, post_norm=True, offset=300)
    rounding = error_of(CpuModel(lowered(model.write(tmp_path)))(**model.inputs)["y"], expected)
    model.check("plugin", expected, tolerance=2 * rounding)


@pytest.mark.gpu
def test_an_attention_block_writes_the_moments(tmp_path):
    for batch in (1, many(25, 2)):
        model, expected = swinv2_attention("fp16", batch, (16, 24), 384, 8, 3)
        weights = {"z.weight": noise((96, 384), "fp16", scale=0.05)}
        model.ops[-1], model.weights = {"name": "z", "op": "linear"}, model.weights | weights
        assert [len(node.outputs) for node in lowered(model.write(tmp_path)).nodes] == [2, 1]
        model.check(
            "plugin", F.linear(expected - double(model.inputs["x"]), double(weights["z.weight"])), tolerance=4e-3
        )
