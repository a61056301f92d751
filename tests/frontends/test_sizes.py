"""Values that follow from the dims can set a shape, however the file computes them."""

import numpy as np
import pytest

import pipeline
from pipeline.base.dims import Dim
from pipeline.base.expressions import load_size
from tests.frontends.models import BATCH, config_for, from_text, imported

DIMS = BATCH | {"h": {"min": 5, "opt": 12, "max": 40}, "w": {"min": 6, "opt": 9, "max": 23}}
FLOATS = {"f0": 0, "f1": 1, "half": 0.5, "f8": 8, "f10": 10}
WEIGHTS = {f"i{n}": np.int64(n) for n in (0, 1, 2, 7, 10)} | {name: np.float32(n) for name, n in FLOATS.items()}
WEIGHTS |= {"first": [0], "ten": [10], "rest": [-1]}
SIDES = "s = Shape(x) h = Gather(s, i1) w = Gather(s, i2) hf = Cast<to = 1>(h) wf = Cast<to = 1>(w)"


def model(folder, body):
    return from_text(folder, f"g (float[batch, h, w] x) => (float[] y) {{ {SIDES} {body} }}", WEIGHTS)


@pytest.mark.parametrize(
    ("body", "formula"),
    [
        ("c = Less(i10, h) n = Where(c, i10, h)", "min(h, 10)"),
        ("c = Less(w, h) n = Where(c, w, h)", "min(w, h)"),
        ("n = Clip(h, i7, i10)", "max(min(h, 10), 7)"),
        ("n = Clip(h, i0, w)", "min(h, w)"),
        ("u = Unsqueeze(h, first) c = Concat<axis = 0>(u, ten) n = ReduceMin<keepdims = 0>(c)", "min(h, 10)"),
        ("m = Mul(hf, half) c = Min(m, f10) n = Cast<to = 7>(c)", "min(h // 2, 10)"),
        ("d = Div(hf, f8) c = Ceil(d) m = Mul(c, f8) n = Cast<to = 7>(m)", "(h + 7) // 8 * 8"),
        ("m = Mul(hf, wf) n = Cast<to = 7>(m)", "h * w"),
        ("m = Mod(h, i2) odd = Cast<to = 9>(m) more = Add(h, i1) n = Where(odd, more, h)", "(h + 1) // 2 * 2"),
    ],
)
def test_a_computed_length(tmp_path, body, formula):
    path = model(tmp_path, f"{body} shape = Unsqueeze(n, first) m2 = ReduceMax<keepdims = 0>(x) y = Expand(m2, shape)")
    network = imported(path, dims=DIMS)
    assert network.domain.same(network.outputs["y"].shape[0], load_size(formula))


@pytest.mark.parametrize(
    "body",
    [
        "r = Range(f0, wf, f1)",
        "r = Range(half, wf, f1)",
        "e = Mul(wf, f8) r = Range(f0, e, f8)",
        "b = Neg(f1) r = Range(wf, f0, b)",
        "e = Mul(h, w) i = Range(i0, e, h) r = Cast<to = 1>(i)",
    ],
)
def test_a_range_over_a_side(tmp_path, body):
    network = imported(model(tmp_path, f"{body} y = Add(x, r)"), dims=DIMS)
    assert network.outputs["y"].shape[2] == Dim.named("w")


def test_k_is_the_smaller_of_a_number_and_a_length(tmp_path):
    body = "c = Less(i10, w) n = Where(c, i10, w) k = Unsqueeze(n, first) y, i = TopK(x, k)"
    assert str(imported(model(tmp_path, body), dims=DIMS).outputs["y"]) == "[batch, h, min(w, 10)]"


def test_scales_that_are_computed_but_never_change(tmp_path):
    body = "a = Cast<to = 1>(s) b = Add(a, a) k = Div(b, a) y = Resize(x, , k)"
    assert str(imported(model(tmp_path, body), dims=DIMS).outputs["y"]) == "[batch * 2, h * 2, w * 2]"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("q = Sqrt(hf) y = Range(f0, q, half)", "no formula was found for the length of the Range"),
        (
            "q = Exp(hf) l = Sqrt(q) n = Cast<to = 7>(l) k = Unsqueeze(n, first) y = Expand(f1, k)",
            "no formula was found for the shape of Expand",
        ),
        (
            """c = Less(h, i10) y = If<then_branch = t () => (float[] a) { a = Relu(x) },
                else_branch = e () => (float[] b) { b = Neg(x) }>(c)""",
            "both of its branches",
        ),
    ],
)
def test_what_has_no_formula_is_not_blamed_on_data(tmp_path, body, message):
    with pytest.raises(pipeline.ConfigError, match=message):
        pipeline.validate(config_for(model(tmp_path, body), dims=DIMS))


def test_a_reshape_cancels_factors_that_are_spelled_differently(tmp_path):
    body = """more = Add(h, i1) a = Div(more, i2) b = Div(h, i2) ab = Mul(a, w) bb = Mul(b, w)
        u = Unsqueeze(ab, first) v = Unsqueeze(bb, first) one = Concat<axis = 0>(first, u, rest)
        two = Concat<axis = 0>(rest, v) r = Reshape(x, one) y = Reshape(r, two)"""
    even = DIMS | {"h": {"min": 4, "opt": 6, "max": 40, "multiple_of": 2}}
    assert imported(model(tmp_path, body), dims=even).outputs["y"].shape[0] == Dim.named("batch") * 2
