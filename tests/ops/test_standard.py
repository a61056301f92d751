import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pipeline
from tests.harness import Model, double, dynamic, needs_rtx, noise, one_op

CASES = [
    ("LeakyRelu", {"alpha": 0.2}, lambda x: F.leaky_relu(x, 0.2)),
    ("MaxPool", {"kernel_shape": [3, 3], "strides": [2, 3]}, lambda x: F.max_pool2d(x, 3, (2, 3))),
    ("Flatten", {"axis": 1}, lambda x: x.flatten(1)),
    ("Pad", {"pads": [0, 0, 1, 2, 0, 0, 3, 4]}, lambda x: F.pad(x, (2, 4, 1, 3))),
    ("Slice", {"starts": [1], "ends": [1000], "axes": [2], "steps": [2]}, lambda x: x[:, :, 1::2]),
    ("Clip", {"min": -0.5, "max": 1}, lambda x: x.clamp(-0.5, 1)),
    ("Resize", {"scales": [1, 1, 2, 2]}, lambda x: F.interpolate(x, scale_factor=2)),
    ("ArgMax", {"axis": 1, "keepdims": 0}, lambda x: x.argmax(1)),
]


def model(op, attrs, x):
    extra = dynamic(n=(1, 2, 4), h=(5, 8, 40), w=(5, 8, 40))
    return one_op(op, [x], attrs, precision="fp16", shapes={"x0": ["n", 3, "h", "w"]}, extra=extra)


@pytest.mark.parametrize(("op", "attrs", "function"), CASES, ids=[case[0] for case in CASES])
def test_values_and_shapes_hold_at_any_size(tmp_path, op, attrs, function):
    x = noise((3, 3, 23, 38), "fp16")
    expected = function(double(x))
    model(op, attrs, x).check("native", expected)
    result = pipeline.validate(model(op, attrs, x).write(tmp_path)).network.outputs["y"]
    assert result.nbytes({"n": 3, "h": 23, "w": 38}) == expected.numel() * (8 if op == "ArgMax" else 2)


def test_several_inputs_and_a_weight():
    x, y = noise((2, 4)), noise((4,), seed=1)
    one_op("Sum", [x, x, x]).check("native", 3 * x)
    one_op("PRelu", [x], weights={"slope": y}).check("native", torch.prelu(double(x), double(y)))


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        ("LeakyRelu", {"alhpa": 1}, "did you mean 'alpha'"),
        ("LeakyReLU", {}, "did you mean 'LeakyRelu'"),
        ("MaxPool", {}, "'kernel_shape' is missing"),
        ("Unique", {}, "depends on data"),
        ("Not", {}, "ONNX refuses Not"),
    ],
)
def test_mistakes_are_refused(tmp_path, op, attrs, message):
    with pytest.raises(pipeline.ConfigError, match=message):
        pipeline.validate(model(op, attrs, noise((1, 3, 8, 8), "fp16")).write(tmp_path))


@needs_rtx
def test_an_op_that_tensorrt_lacks_is_named(tmp_path):
    with pytest.raises(pipeline.InputError, match="op y"):
        one_op("Det", [noise((3, 3))]).build_with_rtx(tmp_path)


@pytest.mark.parametrize(("pads", "axes"), [([1, 2], [0]), ([1, 0, 0, 2, 0, 0], [0, 2, 1])])
def test_a_pad_between_transposes_keeps_its_axes(pads, axes):
    x, turn = noise((2, 3, 4)), {"op": "transpose", "attrs": {"perm": [1, 0, 2]}}
    ops = [
        {"name": "a", **turn},
        {"name": "b", "op": "Pad", "attrs": {"pads": pads, "axes": axes}},
        {"name": "y", **turn},
    ]
    Model(ops, {"x": x}).check("native", np.pad(x, [(0, 0), (1, 2), (0, 0)]))


def test_the_first_input_may_be_a_weight_and_sizes_may_use_dims():
    x, token = noise((3, 4)), noise((1, 4))
    expand = {"op": "Expand", "inputs": [], "weights": {"input": "token"}, "attrs": {"shape": ["$(n)", 1]}}
    ops = [{"name": "tokens", **expand}, {"name": "y", "op": "concat", "inputs": ["tokens", "x"], "attrs": {"axis": 1}}]
    model = Model(ops, {"x": x}, {"token": token}, shapes={"x": ["n", 4]}, extra=dynamic(n=(1, 2, 4)))
    model.check("native", np.hstack([token.repeat(3, axis=0), x]))
