"""ONNX's Conv and ConvTranspose in the forms that `conv2d` does not take, and the folding of BatchNorm."""

import numpy as np
import pytest
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import pipeline
from tests.frontends.models import config_for, from_text, imported, kinds
from tests.harness import Model, double, dynamic, forms, lower, needs_rtx, noise, one_op, precisions

# Channels, outputs and groups.
CHANNELS = [(3, 5, 1), (6, 4, 2), (5, 5, 5), (32, 12, 2), (64, 20, 1)]
# For each spatial axis: its length, the taps, the stride, the dilation, and the padding before and after.
AXES = st.lists(
    st.tuples(*(st.integers(*span) for span in [(10, 13), (1, 4), (1, 4), (1, 3), (0, 4), (0, 4)])),
    min_size=1,
    max_size=2,
)


def case(op, precision, channels, axes, weights_are_data=False, output_padding=0, stated=None, batch=2):
    """`stated` holds attributes that replace `pads`, and must imply the paddings in `axes`."""
    (inputs, outputs, groups), (sides, taps, strides, dilations, before, after) = channels, zip(*axes, strict=True)
    shape = (outputs, inputs // groups) if op == "Conv" else (inputs, outputs // groups)
    x, w = noise((batch, inputs, *sides), precision), noise((*shape, *taps), precision, scale=0.1)
    bias = noise((outputs,), precision, scale=0.1)
    attrs = {"strides": strides, "dilations": dilations, "group": groups} | (stated or {"pads": before + after})
    steps = {"stride": strides, "dilation": dilations, "groups": groups}
    pads = np.array([before, after]).T[::-1]
    if op == "Conv":
        expected = getattr(F, f"conv{len(axes)}d")(F.pad(double(x), pads.ravel().tolist()), double(w), **steps)
    else:
        attrs["output_padding"] = extra = [min(output_padding, stride - 1) for stride in strides]
        whole = getattr(F, f"conv_transpose{len(axes)}d")(double(x), double(w), output_padding=extra, **steps)
        expected = F.pad(whole, (-pads).ravel().tolist())
    expected += double(bias).reshape(-1, *[1] * len(axes))
    if weights_are_data:
        return one_op(op, [x, w, bias], attrs, precision=precision), expected
    return one_op(op, [x], attrs, {"W": w, "B": bias}, precision), expected


@forms
@precisions
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@given(channels=st.sampled_from(CHANNELS), axes=AXES, data=st.booleans(), extra=st.integers(0, 3))
@example(channels=CHANNELS[4], axes=[(9, 4, 2, 1, 1, 1), (7, 3, 3, 2, 4, 0)], data=False, extra=1)
@example(channels=CHANNELS[3], axes=[(9, 3, 1, 2, 0, 3), (7, 2, 2, 4, 1, 2)], data=False, extra=0)
@example(channels=CHANNELS[1], axes=[(9, 3, 2, 3, 2, 0), (7, 1, 3, 1, 0, 1)], data=True, extra=2)
@example(channels=CHANNELS[0], axes=[(40, 16, 8, 1, 4, 5)], data=False, extra=0)
def test_agrees_with_pytorch(form, precision, op, channels, axes, data, extra):
    model, expected = case(op, precision, channels, axes, data, extra)
    model.check(form, expected)


@forms
@pytest.mark.parametrize(
    ("op", "stated", "axes"),
    [
        ("Conv", {"auto_pad": "SAME_UPPER"}, [(8, 3, 2, 1, 0, 1), (7, 4, 2, 1, 1, 2)]),
        ("Conv", {"auto_pad": "SAME_UPPER"}, [(7, 3, 2, 1, 1, 1), (8, 1, 2, 1, 0, 0)]),
        ("Conv", {"auto_pad": "SAME_LOWER"}, [(8, 3, 2, 1, 1, 0), (7, 4, 2, 1, 2, 1)]),
        ("ConvTranspose", {"auto_pad": "SAME_UPPER"}, [(8, 3, 2, 1, 0, 1), (7, 7, 2, 1, 2, 3)]),
        ("ConvTranspose", {"auto_pad": "SAME_LOWER"}, [(8, 3, 2, 1, 1, 0), (7, 7, 2, 1, 3, 2)]),
        ("ConvTranspose", {"output_shape": [16, 14]}, [(8, 3, 2, 1, 1, 0), (7, 5, 2, 1, 2, 1)]),
        ("ConvTranspose", {"output_shape": [18, 15]}, [(8, 3, 2, 1, 0, -1), (7, 3, 2, 1, 0, 0)]),
    ],
)
def test_padding_that_follows_from_the_result(form, op, stated, axes):
    model, expected = case(op, "fp16", CHANNELS[3], axes, stated=stated)
    if "auto_pad" in stated:
        model.shapes, model.extra = {"x0": ["n", 32, "h", "w"]}, dynamic(n=(1, 2, 4), h=(1, 5, 20), w=(1, 6, 20))
    model.check(form, expected)


@forms
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_a_filter_of_dynamic_size(form, op):
    model, expected = case(op, "fp16", CHANNELS[1], [(12, 5, 2, 1, 1, 0)], weights_are_data=True)
    model.shapes = {"x0": [2, 6, "length"], "x1": [*model.inputs["x1"].shape[:2], "taps"]}
    model.extra = dynamic(length=(8, 9, 20), taps=(1, 3, 7))
    model.check(form, expected)


@needs_rtx
def test_a_transposed_convolution_compiles_and_stays_native_on_tensorrt(tmp_path):
    model, _ = case("ConvTranspose", "fp16", CHANNELS[2], [(9, 4, 2, 1, 1, 1)])
    model.build_with_rtx(tmp_path)
    compiled = pipeline.compile(model.write(tmp_path, backend="cuda"))
    assert [node.kernel.source for node in compiled.network.nodes] == ["conv_transpose"]


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Conv(x, w, three)", r"the bias must be \[4\]"),
        ("ConvTranspose(x, w, three)", r"the bias must be \[4\]"),
        ("Conv<kernel_shape = [2]>(x, w)", "kernel_shape"),
        ("Conv<group = 2>(x, odd)", "group 2 must divide"),
        ("ConvTranspose(x, odd)", "does not take the input"),
        ("ConvTranspose<pads = [6, 4]>(x, w)", "leaves nothing"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, node, message):
    weights = {"w": (4, 4, 3), "odd": (3, 2, 3), "three": (3,)}
    path = from_text(tmp_path, f"g (float[batch, 4, 8] x) => (float[] y) {{ y = {node} }}", weights)
    with pytest.raises(pipeline.ConfigError, match=message):
        pipeline.validate(config_for(path))


NORM = "BatchNormalization<epsilon = 0.1>(c, gain, shift, mean, variance)"
WEIGHTS = {
    **dict.fromkeys(["gain", "shift", "mean", "b"], (4,)),
    **{"w": (4, 2, 3, 3), "line": (4, 4, 3), "channel": (4, 1, 1), "full": (1, 4, 1, 1), "row": (4,)},
    **{"variance": np.float32([0.5, 1, 2, 3]), "two": np.float32(2), "flat": [0, 0, -1]},
    "masked": np.float32([0, -np.inf, 0, 0]).reshape(4, 1, 1),
}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"c = Conv<group = 2>(x, w) y = {NORM}", ["conv2d"]),
        (f"c = ConvTranspose<group = 2, strides = [2, 1]>(x, w, b) y = {NORM}", ["ConvTranspose"]),
        (f"r = Reshape(x, flat) c = Conv(r, line, b) y = {NORM}", ["reshape", "Conv"]),
        ("c = Conv<group = 2>(x, w, b) m = Mul(full, c) y = Add(m, channel)", ["conv2d"]),
        ("c = Conv<group = 2>(x, w) s = Sub(c, channel) d = Div(s, full) y = Mul(d, two)", ["conv2d"]),
        ("c = Conv<group = 2>(x, w) y = Sub(channel, c)", 2),
        ("c = Conv<group = 2>(x, w) y = Mul(c, row)", 2),
        ("c = Conv<group = 2>(x, w) y = Mul(c, c)", 2),
        ("c = Conv<group = 2>(x, w) a = Add(c, masked) y = Relu(a)", 3),
        (f"c = Conv<group = 2>(x, w) n = {NORM} y = Add(n, c)", 3),
    ],
)
def test_scales_and_shifts_are_folded(tmp_path, body, expected):
    network = imported(from_text(tmp_path, f"g (float[batch, 4, 6, 6] x) => (float[] y) {{ {body} }}", WEIGHTS))
    assert len(network.nodes) == expected if isinstance(expected, int) else list(kinds(network)) == expected
    if not isinstance(expected, int):
        assert all(node.kernel for node in lower(network, "cuda").nodes)


def test_an_override_for_a_folded_batch_norm_goes_to_its_convolution(tmp_path):
    text = f"g (float[batch, 4, 6, 6] x) => (float[] y) {{ c = Conv<group = 2>(x, w) n = {NORM} y = Relu(n) }}"
    overrides = [{"match": "BatchNormalization", "precision": "fp32"}]
    network = imported(from_text(tmp_path, text, WEIGHTS), precision="fp16", overrides=overrides)
    assert [node.precision for node in network.nodes] == ["fp32", "fp16"]


@pytest.mark.parametrize("op", ["conv2d", "deformable_conv"])
def test_batch_norm_is_folded_in_a_config(tmp_path, op):
    x, w, norm = noise((2, 4, 5, 5)), noise((6, 4, 3, 3)), {}
    for seed, name in enumerate(["input_mean", "input_var", "scale", "B"]):
        norm[f"norm.{name}"] = np.abs(noise((6,), seed=seed))
    inputs = {"x": x} | ({"offset": np.zeros((2, 18, 3, 3), "float32")} if op == "deformable_conv" else {})
    ops = [{"name": "conv", "op": op, "inputs": list(inputs)}, {"name": "norm", "op": "BatchNormalization"}]
    model = Model(ops, inputs, {"conv.filter": w, **norm})
    assert list(kinds(pipeline.validate(model.write(tmp_path)).network)) == [op]
    model.check("native", F.batch_norm(F.conv2d(double(x), double(w)), *map(double, norm.values())))
