import pytest
import torch
import torch.nn.functional as F

import pipeline
from pipeline.accuracy.cpu import CpuModel
from tests.harness import TOLERANCE, Model, double, error_of, lower, many, noise
from tests.launches.recording import check_limits


def excitation(precision, shape, hidden, activation="relu", biased=True):
    """Returns a block on a map `[N, ..., C]`, and PyTorch's result."""
    channels, axes = shape[-1], list(range(1, len(shape) - 1))
    x = noise(shape, precision) + noise((shape[0], *[1] * len(axes), channels), precision, seed=1)
    shapes = {"first": (hidden, channels), "second": (channels, hidden)}
    weights = {f"{name}.weight": noise(size, precision, 2, size[1] ** -0.5) for name, size in shapes.items()}
    weights |= {f"{name}.bias": noise(size[:1], precision, 3) for name, size in shapes.items() if biased}
    ops = [
        {"name": "mean", "op": "mean", "attrs": {"axis": axes, "keepdims": True}},
        {"name": "first", "op": "linear"},
        *([{"name": "activation", "op": activation}] if activation else []),
        {"name": "second", "op": "linear"},
        {"name": "gate", "op": "sigmoid"},
        {"name": "y", "op": "mul", "inputs": ["gate", "x"]},
    ]
    w = {name: double(value) for name, value in weights.items()}
    inner = F.linear(double(x).mean(axes, keepdim=True), w["first.weight"], w.get("first.bias"))
    inner = getattr(F, activation)(inner) if activation else inner
    gate = torch.sigmoid(F.linear(inner, w["second.weight"], w.get("second.bias")))
    return Model(ops, {"x": x}, weights, precision), double(x) * gate


def lowered(model, folder):
    return lower(pipeline.validate(model.write(folder)).network, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "channels", "hidden", "activation", "biased"),
    [("fp16", 144, 6, "gelu", True), ("bf16", 24, 70, "", False), ("fp32", 960, 240, "relu", True)],
)
def test_agrees_with_pytorch(precision, channels, hidden, activation, biased):
    for outer in [(3, 7, 5), (1, 1, 1), (2, 131), (1, many(150, 20), 131), (many(300, 5), 3, 3)]:
        model, expected = excitation(precision, (*outer, channels), hidden, activation, biased)
        model.check("plugin", expected)


@pytest.mark.parametrize("activation", ["relu", ""])
def test_is_one_plugin_that_simulates_the_block(tmp_path, activation):
    model, expected = excitation("fp16", (2, 5, 7, 24), 6, activation)
    network = lowered(model, tmp_path)
    assert [node.kernel.source for node in network.nodes] == ["squeeze_excite"]
    assert error_of(CpuModel(network)(**model.inputs)["y"], expected) < TOLERANCE["fp16"]


@pytest.mark.parametrize("change", ["the gate is an output", "another map is scaled", "odd channels"])
def test_a_near_miss_is_left_alone(tmp_path, change):
    model, _ = excitation("fp16", (2, 5, 7, 20 if change == "odd channels" else 24), 6)
    if change == "the gate is an output":
        model.extra = {"outputs": ["y", "gate"]}
    elif change == "another map is scaled":
        model.inputs["other"], model.ops[0]["inputs"], model.ops[-1]["inputs"] = (
            model.inputs["x"],
            ["x"],
            ["gate", "other"],
        )
    assert "squeeze_excite" not in {node.kernel.source for node in lowered(model, tmp_path).nodes}


def test_its_launches_fit_every_gpu(tmp_path):
    assert check_limits(excitation("fp16", (2, 14, 14, 672), 28)[0].write(tmp_path)) == ["squeeze_excite"]
