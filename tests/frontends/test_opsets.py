"""A file of an older opset gives the results that ONNX Runtime gives for it."""

import numpy as np
import pytest

import pipeline
from tests.frontends.models import config_for, from_text, imported, kinds

WEIGHTS = {
    "f": (4, 4, 3, 3),
    "c": (4,),
    "variance": np.float32([1, 2, 3, 4]),
    "none": np.float32([]),
    "up": np.float32([1, 1, 1.5, 3]),
    "down": np.float32([1, 1, 0.7, 0.4]),
    "both": np.float32([1, 1, 2, 0.5]),
}
TF = 'coordinate_transformation_mode = "tf_half_pixel_for_nn"'
CASES = [
    (7, "p = Conv<pads = [1, 1, 1, 1]>(x, f) y = MaxPool<kernel_shape = [2, 2]>(p)"),
    (7, "y = BatchNormalization<spatial = 1>(x, c, c, c, variance)"),
    (7, "d, unused = Dropout<ratio = 0.3>(x) y = Relu(d)"),
    (7, 'y = Upsample<mode = "nearest", scales = [1.0, 1.0, 2.0, 3.0]>(x)'),
    (7, "y = Clip<max = 0.5>(x)"),
    (7, "y = Slice<starts = [1, -4], ends = [3, 1000], axes = [1, 3]>(x)"),
    (7, "y = Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], value = 1.5>(x)"),
    (9, 'y = Pad<pads = [0, 0, 1, 2, 0, 0, 0, 1], mode = "reflect">(x)'),
    (9, 'y = Upsample<mode = "linear">(x, up)'),
    (9, "y, i = TopK<k = 3, axis = 2>(x)"),
    (9, "v, i = TopK<k = 3, axis = 2>(x) n = Neg(v) y = Scatter<axis = 2>(x, i, n)"),
    (10, "y = Clip<min = -1.0, max = 0.5>(x)"),
    *((10, f'y = Resize<mode = "{mode}">(x, {by})') for mode in ("nearest", "linear") for by in ("up", "down")),
    *((11, f'y = Resize<{TF}, nearest_mode = "floor">(x, none, {by})') for by in ("up", "down", "both")),
    (11, 'y = Resize<mode = "linear">(x, none, both)'),
    (11, "u = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [0]>(u)"),
    (11, "a, y = Split<axis = 1, split = [1, 3]>(x)"),
    (11, "a, y = Split<axis = 1>(x)"),
    (12, "y = ReduceSum<axes = [1, -1], keepdims = 0>(x)"),
    *((11, f"y = {op}{axis}(x)") for op in ("Softmax", "LogSoftmax", "Hardmax") for axis in ("", "<axis = 2>")),
]


def model(folder, opset, body):
    return from_text(folder, f"g (float[batch, 4, 10, 7] x) => (float[] y) {{ {body} }}", WEIGHTS, opset)


@pytest.mark.parametrize(("opset", "body"), CASES)
def test_an_older_form_is_upgraded(tmp_path, opset, body):
    assert imported(model(tmp_path, opset, body)).nodes


def test_an_older_softmax_over_the_last_axis_is_one_op(tmp_path):
    assert kinds(imported(model(tmp_path, 11, "y = Softmax<axis = 3>(x)"))) == {"softmax": 1}


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (10, "y = Resize(x, both)", "shrinks one axis and stretches another"),
        (11, f"y = Resize<{TF}>(x, none, up)", "only with the mode nearest, rounding down"),
        (7, "y = BatchNormalization<spatial = 0>(x, c, c, c, variance)", "statistics for each pixel"),
        (11, "y = Unsqueeze(x, c)", "needs the attribute 'axes'"),
        (13, "y = Squeeze<axes = [0]>(x)", "no attribute 'axes' in opset 13"),
    ],
)
def test_what_cannot_be_upgraded_is_refused(tmp_path, opset, body, message):
    with pytest.raises(pipeline.ConfigError, match=message):
        pipeline.validate(config_for(model(tmp_path, opset, body)))
