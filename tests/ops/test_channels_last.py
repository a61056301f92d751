"""The kernels that convolve in channels last, with their epilogues. A transpose on each side lets them run alone."""

import pytest
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.accuracy.cpu import CpuModel
from tests.harness import TOLERANCE, Model, double, error_of, lower, noise, precisions

pairs = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))  # noqa: E731
geometries = {
    "batch": st.integers(1, 3),
    "sides": pairs(9, 15),
    "steps": st.tuples(pairs(1, 2), pairs(0, 3), pairs(1, 2)),
    "biased": st.booleans(),
}
PLAIN = ((1, 1), (1, 1), (1, 1))
epilogues = pytest.mark.parametrize("epilogue", [False, True])


def case(precision, batch, channels, sides, kernel, steps, biased, epilogue, reads_last=True):
    """Returns the model and PyTorch's result. The epilogue is a residual and then a ReLU."""
    inputs, outputs, groups = channels
    x = noise((batch, inputs, *sides), precision)
    weights = {"filter": noise((outputs, inputs // groups, *kernel), precision, scale=0.1)}
    weights |= {"bias": noise((outputs,), precision)} if biased else {}
    expected = F.conv2d(double(x), double(weights["filter"]), double(weights.get("bias")), *steps, groups)
    expected = expected.permute(0, 2, 3, 1)
    attrs = {"strides": steps[0], "paddings": steps[1], "dilations": steps[2], "groups": groups}
    ops = [
        {"name": "first", "op": "transpose", "inputs": ["x"], "attrs": {"perm": [0, 3, 1, 2]}},
        {"name": "conv", "op": "conv2d", "attrs": attrs, "weights": {slot: slot for slot in weights}},
        {"name": "last", "op": "transpose", "attrs": {"perm": [0, 2, 3, 1]}},
    ]
    arrays = {"x": x.transpose(0, 2, 3, 1).copy()}
    if not reads_last:
        ops, arrays = [ops[1] | {"inputs": ["x"]}, ops[2]], {"x": x}
    if epilogue:
        arrays["residual"] = noise(expected.shape, precision, seed=1)
        ops += [{"name": "sum", "op": "add", "inputs": ["last", "residual"]}, {"name": "y", "op": "relu"}]
        expected = F.relu(expected + double(arrays["residual"]))
    return Model(ops, arrays, weights, precision), expected


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("reads_last", [False, True])
@epilogues
@given(channels=st.sampled_from([(8, 5, 1), (6, 64, 1), (48, 20, 2), (32, 22, 2)]), kernel=pairs(2, 4), **geometries)
@example(batch=2, channels=(128, 300, 1), sides=(7, 5), kernel=(3, 3), steps=PLAIN, biased=True)  # K is split
@example(batch=2, channels=(72, 100, 1), sides=(6, 7), kernel=(1, 1), steps=((2, 2), (0, 0), (1, 1)), biased=True)
def test_dense(precision, reads_last, epilogue, batch, channels, sides, kernel, steps, biased):
    model, expected = case(precision, batch, channels, sides, kernel, steps, biased, epilogue, reads_last)
    model.check("plugin", expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "epilogue"), [("fp16", False), ("fp16", True), ("bf16", True)])
@given(channels=st.sampled_from([(32, 8, 1), (72, 104, 1), (64, 264, 1)]), kernel=pairs(2, 4), **geometries)
@example(batch=2, channels=(256, 64, 1), sides=(7, 5), kernel=(3, 3), steps=PLAIN, biased=True)  # K is split
@example(batch=9, channels=(64, 64, 1), sides=(67, 71), kernel=(3, 3), steps=PLAIN, biased=True)  # tiles in turn
@example(batch=3, channels=(72, 96, 1), sides=(6, 7), kernel=(1, 1), steps=((2, 2), (0, 0), (1, 1)), biased=True)
@example(batch=1, channels=(32, 8, 1), sides=(1, 1), kernel=(3, 3), steps=((1, 1), (200, 1), (1, 1)), biased=True)
def test_dense_with_many_channels(precision, epilogue, batch, channels, sides, kernel, steps, biased):
    model, expected = case(precision, batch, channels, sides, kernel, steps, biased, epilogue)
    model.check("plugin", expected)


@pytest.mark.gpu
@pytest.mark.parametrize("reads_last", [False, True])
@pytest.mark.parametrize(
    ("precision", "channels", "kernel", "steps", "epilogue"),
    [
        ("fp16", (3, 64, 1), (7, 7), ((2, 2), (3, 3), (1, 1)), True),
        ("fp16", (1, 21, 1), (2, 5), ((1, 3), (0, 2), (2, 1)), True),
        ("bf16", (4, 96, 1), (11, 11), ((4, 4), (2, 2), (1, 1)), False),
    ],
)
def test_stem(precision, channels, kernel, steps, epilogue, reads_last):
    for batch, sides, biased in [(3, (45, 77), True), (1, (11, 12), False)]:
        model, expected = case(precision, batch, channels, sides, kernel, steps, biased, epilogue, reads_last)
        model.check("plugin", expected)
    model.inputs["x"] = model.inputs["x"].astype("float32")
    model.check("plugin", expected)


def test_a_stem_converts_its_input(tmp_path):
    model, expected = case("fp16", 2, (3, 8, 1), (5, 6), (3, 3), PLAIN, biased=True, epilogue=True, reads_last=False)
    model.inputs["x"] = model.inputs["x"].astype("float32")
    network = lower(pipeline.validate(model.write(tmp_path)).network, "cuda")
    assert (network.nodes[0].kernel.source, network.nodes[0].kernel.constants["In"]) == ("stem_conv", "float")
    assert error_of(CpuModel(network)(**model.inputs)["y"], expected) < TOLERANCE["fp16"]


@pytest.mark.gpu
@precisions
@epilogues
@settings(max_examples=2)  # each window is a kernel of its own
@given(channels=st.sampled_from([3, 8, 36]), kernel=pairs(1, 5), **geometries)
@example(batch=2, channels=96, sides=(14, 14), kernel=(7, 7), steps=((1, 1), (3, 3), (1, 1)), biased=True)
@example(batch=2, channels=36, sides=(19, 17), kernel=(3, 5), steps=((2, 1), (1, 2), (1, 2)), biased=True)
@example(batch=1, channels=8, sides=(1, 1), kernel=(3, 3), steps=PLAIN, biased=False)
def test_depthwise(precision, epilogue, batch, channels, sides, kernel, steps, biased):
    model, expected = case(precision, batch, (channels,) * 3, sides, kernel, steps, biased, epilogue)
    model.check("plugin", expected)


@pytest.mark.parametrize(("groups", "source"), [(1, "conv"), (8, "depthwise_conv")])
def test_is_one_launch_that_compiles(tmp_path, groups, source):
    model, _ = case("fp16", 2, (8, 8, groups), (5, 6), (3, 3), PLAIN, biased=True, epilogue=True)
    compiled = pipeline.compile(model.write(tmp_path, backend="cuda", builder={"architectures": ["sm_80"]}))
    assert [node.kernel.source for node in compiled.network.nodes] == [source]


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [(32, 256, 1), (96, 192, 1)])
def test_pixels_that_fill_half_a_step(channels):
    for kernel in [(3, 3), (2, 2)]:
        model, expected = case("fp16", 3, channels, (33, 35), kernel, PLAIN, biased=True, epilogue=True)
        model.check("plugin", expected)
