"""The shape rules of the ONNX ops give the shapes that ONNX Runtime does, at seeded sizes."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.base.dims import concrete
from tests.frontends.models import config_for, from_text

DIMS = {name: {"min": 9, "opt": 20, "max": 90} for name in ("h", "w")} | {"batch": {"min": 1, "opt": 2, "max": 3}}
EVEN = DIMS | {name: {"min": 10, "opt": 20, "max": 90, "multiple_of": 2} for name in ("h", "w")}
SIZES = "s = Shape(x) sides = Shape<start = 2>(x) hs = Shape<start = 2, end = 3>(x) height = Squeeze(hs)"
CONSTANTS = {"zero": 0, "one": 1, "three": 3, "ones": [1], "twos": [2], "last": [-1], "pair": [2, 2], "f": (4, 2, 3, 2)}


def check(folder, body, weights=None, dims=DIMS):
    text = f"g (float[batch, 4, h, w] x) => (float[] y) {{ {SIZES} {body} }}"
    path = from_text(folder, text, CONSTANTS | (weights or {}), opset=21)
    shape = pipeline.validate(config_for(path, dims=dims, builder={"recognize": False})).network.outputs["y"].shape
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    session, random = onnxruntime.InferenceSession(path, options), np.random.default_rng(0)
    for _ in range(12):
        at = {n: int(random.choice(range(r["min"], r["max"] + 1, r.get("multiple_of", 1)))) for n, r in dims.items()}
        (y,) = session.run(["y"], {"x": np.zeros((at["batch"], 4, at["h"], at["w"]), "float32")})
        assert concrete(shape, at) == y.shape, at


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


@settings(max_examples=60)
@given(st.sampled_from(["MaxPool", "AveragePool"]), pairs(2, 4), pairs(1, 4), pairs(0, 1), pairs(0, 1), st.booleans())
def test_pools(tmp_path_factory, op, kernel, strides, before, after, ceil):
    attrs = f"kernel_shape = {kernel}, strides = {strides}, pads = {before + after}, ceil_mode = {int(ceil)}"
    check(tmp_path_factory.mktemp("pool"), f"y = {op}<{attrs}>(x)")


@settings(max_examples=60)
@given(
    st.sampled_from(["Conv", "ConvTranspose"]),
    st.sampled_from(["pads = [0, 1, 2, 1]", "pads = [1, 1, 1, 1]", 'auto_pad = "VALID"', 'auto_pad = "SAME_UPPER"']),
    pairs(1, 3),
    pairs(1, 2),
)
def test_convolutions(tmp_path_factory, op, padding, strides, dilations):
    assume("SAME" not in padding or (dilations == [1, 1] and max(strides) < 3))  # ONNX Runtime has no other
    check(
        tmp_path_factory.mktemp("conv"),
        f"y = {op}<{padding}, strides = {strides}, dilations = {dilations}, group = 2>(x, f)",
    )


@pytest.mark.parametrize("scale", [0.7, 0.3, 1 / 3, 0.5, 0.9, 1.1, 1.5, 2, 0.333])
@pytest.mark.parametrize("dims", [DIMS, {name: {"min": 20, "opt": 20, "max": 20} for name in DIMS}])
def test_resize(tmp_path, scale, dims):
    check(tmp_path, "y = Resize(x, , scales)", {"scales": np.float32([1, 1, scale, 2 * scale])}, dims)


def test_a_scale_whose_rounding_has_no_formula_is_refused(tmp_path):
    with pytest.raises(pipeline.ConfigError, match="has no exact formula in float32"):
        check(tmp_path, "y = Resize(x, , scales)", {"scales": np.float32([1, 1, 1 - 2**-23, 1])})


BODIES = [
    "y = DepthToSpace<blocksize = 2>(x)",
    "y = SpaceToDepth<blocksize = 2>(x)",
    "t = Transpose<perm = [0, 1, 3, 2]>(x) y = MatMul(x, t)",
    "r = Range(one, height, three) y = Gather<axis = 2>(x, r)",
    "m = Neg(three) r = Range(height, one, m) y = Cast<to = 1>(r)",
    "y = ConstantOfShape(sides)",
    "k = Div(hs, twos) y, i = TopK<axis = 2>(x, k)",
    "y = CenterCropPad<axes = [3]>(x, hs)",
    "i = ArgMax<axis = 1>(x) v = Constant<value = float[2] {0, 1}>() y = OneHot<axis = 1>(i, height, v)",
    "p, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)"
    " y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(p, i)",
    "u = Unsqueeze(x, last) y = DFT<onesided = 1>(u, , three)",
    "b = Shape<end = 1>(x) n = Concat<axis = 0>(b, last, ones)"
    " u = Reshape(x, n) e = Add(three, one) y = STFT(u, three, , e)",
    "b = Shape<end = 1>(x) n = Concat<axis = 0>(b, twos, ones) c = ConstantOfShape(n)"
    " t = Concat<axis = 2>(c, c, c) y = AffineGrid(t, s)",
    "r = Constant<value_ints = [0, 0, -1]>() u = Reshape(x, r) big = Add(sides, ones) y = Col2Im(u, big, pair)",
    "y = HannWindow(height)",
    "m = ReduceMax(x, twos) y = Max(m, x)",
    "g = Cast<to = 1>(sides) k = Constant<value_float = 0.7>() m = Mul(g, k)"
    " t = Cast<to = 7>(m) y = ConstantOfShape(t)",
    "g = Cast<to = 1>(s) e = Gather(g, three) k = Constant<value_float = 3.0>() m = Div(e, k) c = Ceil(m)"
    " u = Unsqueeze(c, last) j = Concat<axis = 0>(u, u) t = Cast<to = 7>(j) y = ConstantOfShape(t)",
]


@pytest.mark.parametrize("body", BODIES)
def test_the_other_rules(tmp_path, body):
    check(tmp_path, body, dims=EVEN if "SpaceToDepth" in body or "MaxUnpool" in body else DIMS)
