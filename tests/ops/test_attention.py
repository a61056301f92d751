import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.base.errors import ConfigError
from tests.harness import Model, double, dynamic, error_of, forms, lower, needs_rtx, noise, precisions

lengths = st.sampled_from([1, 7, 16, 63, 64, 65, 130, 197])
LOWEST = float(np.finfo(np.float32).min)


def attention(precision, attrs, weights=None, **inputs):
    attrs = attrs | {"joined": next((name for name in ("qkv", "qk", "kv") if name in inputs), "none")}
    entry = {
        "name": "y",
        "op": "attention",
        "inputs": [*inputs],
        "attrs": attrs,
        "weights": {s: s for s in weights or {}},
    }
    return Model([entry], inputs, weights or {}, precision)


def pytorch(q, k, v, heads, kv_heads=None, added=None, prepare=lambda x: x, **options):
    q, k, v = (
        double(x).unflatten(-1, (count, -1)).transpose(1, 2)
        for x, count in zip((q, k, v), (heads, *[kv_heads or heads] * 2), strict=True)
    )
    y = functional.scaled_dot_product_attention(prepare(q), prepare(k), v, double(added), enable_gqa=True, **options)
    return y.transpose(1, 2).flatten(2).numpy()


def projections(precision, batch, queries, keys, *widths):
    shapes = zip((queries, keys, keys), widths, strict=True)
    return [noise((batch, tokens, width), precision, seed) for seed, (tokens, width) in enumerate(shapes)]


def random_mask(*shape):
    return np.random.default_rng(0).random(shape) < 0.6


@forms
@pytest.mark.parametrize(
    ("precision", "depth", "value_depth"),
    [
        *(("fp16", *depths) for depths in [(16, 16), (64, 64), (128, 128), (15, 15), (40, 80)]),
        *(("bf16", *depths) for depths in [(32, 32), (72, 72)]),
        *(("fp32", *depths) for depths in [(64, 64), (128, 128), (15, 6)]),
    ],
)
@settings(max_examples=3)
@given(batch=st.integers(1, 3), queries=lengths, keys=lengths, causal=st.booleans(), batch_first=st.booleans())
@example(batch=2, queries=197, keys=197, causal=True, batch_first=True)
@example(batch=1, queries=300, keys=700, causal=False, batch_first=True)  # every stage is refilled
@example(batch=2, queries=130, keys=77, causal=False, batch_first=False)
def test_agrees_with_pytorch(form, precision, depth, value_depth, batch, queries, keys, causal, batch_first):
    q, k, v = projections(precision, batch, queries, keys, 2 * depth, 2 * depth, 2 * value_depth)
    expected = pytorch(q, k, v, 2, is_causal=causal)
    if not batch_first:
        q, k, v, expected = (np.ascontiguousarray(x.swapaxes(0, 1)) for x in (q, k, v, expected))
    attrs = {"heads": 2, "causal": causal, "batch_first": batch_first}
    attention(precision, attrs, q=q, k=k, v=v).check(form, expected)


@forms
@pytest.mark.parametrize("tensors", ["qkv", "qk v", "q kv"])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_reads_joined_projections_and_grouped_heads(form, tensors, kv_heads):
    parts = dict(zip("qkv", projections("fp16", 2, 70, 70, 64, 16 * kv_heads, 16 * kv_heads), strict=True))
    inputs = {names: np.concatenate([parts[name] for name in names], -1) for names in tensors.split()}
    expected = pytorch(*parts.values(), 4, kv_heads, scale=0.4)
    attention("fp16", {"heads": 4, "kv_heads": kv_heads, "scale": 0.4}, **inputs).check(form, expected)


@forms
@precisions
@pytest.mark.parametrize("shape", [(3, 1, 1, 131), (3, 1, 1, 132), (3, 2, 70, 132), (70, 131), (3, 1, 70, 1)])
def test_a_boolean_mask_broadcasts(form, precision, shape):
    q, k, v = projections(precision, 3, 70, max(shape[-1], 131), 64, 64, 64)
    mask = random_mask(*shape)
    mask[0, ..., :70] = False  # a whole tile of keys, before the first that counts
    expected = pytorch(q, k, v, 2, added=np.where(mask, 0, -np.inf))
    attention(precision, {"heads": 2}, q=q, k=k, v=v, mask=mask).check(form, expected)


@forms
@precisions
def test_a_floating_mask_a_bias_and_a_causal_mask_add_up(form, precision):
    q, k, v = projections(precision, 2, 99, 99, 64, 64, 64)
    mask, bias = noise((2, 1, 1, 99), precision), noise((2, 99, 99), precision)
    mask[1, ..., 50:] = -np.inf
    added = mask.astype(float) + bias.astype(float) + np.triu(np.full((99, 99), -np.inf), 1)
    model = attention(precision, {"heads": 2, "causal": True}, {"bias": bias.astype("f4")}, q=q, k=k, v=v, mask=mask)
    model.check(form, pytorch(q, k, v, 2, added=added))


@forms
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_query_that_sees_no_key(form, precision):
    q, k, v = projections(precision, 2, 5, 70, 64, 64, 64)
    mask = np.stack([np.ones((1, 1, 70), bool), np.zeros((1, 1, 70), bool)])
    mean = v[1].astype(float).mean(0)
    for attrs, wanted in [({}, 0), ({"masked_rows": "nan"}, np.nan), ({"masked_score": LOWEST}, mean)]:
        expected = pytorch(q, k, v, 2)
        expected[1] = wanted
        if (form, precision, "masked_score" in attrs) != ("native", "fp16", True):  # ONNX Runtime adds in float32
            for (found,) in attention(precision, {"heads": 2} | attrs, q=q, k=k, v=v, mask=mask).results(form):
                np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.gpu
def test_the_lowest_float16_in_a_mask_swallows_the_scores_as_the_lowest_float32_does():
    q, k, v = projections("fp16", 1, 5, 70, 64, 64, 64)
    mask = np.full((1, 1, 1, 70), -65504, np.float16)
    expected = np.broadcast_to(v.astype(float).mean(1), q.shape)
    attention("fp16", {"heads": 2}, q=q, k=k, v=v, mask=mask).check("plugin", expected)


@forms
@precisions
@pytest.mark.parametrize("tokens", [64, 144])
def test_cosine_attention_in_shifted_windows(form, precision, tokens):
    q, k, v = projections(precision, 6, tokens, tokens, 64, 64, 64)
    k[:, -3:] = 0  # as padding leaves them
    scales, bias = [3.0, 0.5], noise((2, tokens, tokens), precision)
    mask = np.where(random_mask(3, 1, tokens, tokens), 0, -100).astype(np.float32)
    roots = torch.tensor(scales).double().sqrt().view(2, 1, 1)
    added = np.tile(mask, (2, 1, 1, 1)) + bias.astype(float)
    expected = pytorch(q, k, v, 2, added=added, prepare=lambda x: functional.normalize(x, dim=-1) * roots, scale=1.0)
    attrs, weights = {"heads": 2, "cosine": True, "scale": scales}, {"mask": mask, "bias": bias.astype("f4")}
    attention(precision, attrs, weights, qkv=np.concatenate([q, k, v], -1)).check(form, expected)


def dynamic_model(precision):
    q, k, v = projections(precision, 3, 9, 70, 64, 64, 64)
    mask = random_mask(3, 1, 1, 70) | (np.arange(70) == 0)
    model = attention(precision, {"heads": 2, "causal": True}, q=q, kv=np.concatenate([k, v], -1), mask=mask)
    model.shapes = {"q": ["B", "M", 64], "kv": ["B", "N", 128], "mask": ["B", 1, 1, "N"]}
    model.extra = dynamic(B=(1, 2, 4), M=(1, 8, 20), N=(1, 8, 100))
    return model, pytorch(q, k, v, 2, added=np.where(mask & np.tri(9, 70, dtype=bool), 0, -np.inf))


@forms
def test_dynamic_shapes(form):
    model, expected = dynamic_model("fp16")
    model.check(form, expected)


@needs_rtx
def test_the_native_form_builds(tmp_path):
    dynamic_model("fp16")[0].build_with_rtx(tmp_path)


@pytest.mark.parametrize(
    ("attrs", "shapes", "message"),
    [
        ({"heads": 5}, {"qkv": (1, 4, 96)}, r"96 channels, which is not a multiple of 5 \+ 5 \+ 5 heads"),
        ({"heads": 1}, {"qkv": (1, 4, 480)}, "a head has 160 channels, but the limit is 128"),
        ({"heads": 4, "kv_heads": 3}, {"qkv": (1, 4, 160)}, "kv_heads 3 must divide heads 4"),
        ({"heads": 2, "scale": [1, 2, 3]}, {"qkv": (1, 4, 96)}, "scale has 3 entries, for 2 heads"),
        ({"heads": 2}, {"qkv": (1, 2, 4, 48)}, r"qkv must be \[B, tokens, channels\]"),
        ({"heads": 2}, {"q": (1, 4, 32), "kv": (1, 4, 32)}, "a head of q has 16 channels, but one of k has 8"),
        ({"heads": 2}, {"q": (1, 4, 32), "kv": (2, 4, 64)}, "differ in B"),
        ({"heads": 2}, {"qk": (1, 4, 64), "v": (1, 5, 32)}, "may differ only in their channels"),
        ({"heads": 2}, {"qkv": (3, 4, 96), "mask": (3, 4)}, r"does not broadcast to the scores \[3, 2, 4, 4\]"),
        ({"heads": 2}, {"qkv": (3, 4, 96), "mask": (2, 1, 1, 4)}, "does not broadcast"),
    ],
)
def test_refusals(tmp_path, attrs, shapes, message):
    with pytest.raises(ConfigError, match=message):
        pipeline.validate(attention("fp32", attrs, **{s: noise(shape) for s, shape in shapes.items()}).write(tmp_path))


@pytest.mark.parametrize("form", ["simulated", pytest.param("plugin", marks=pytest.mark.gpu)])
def test_odd_heads_are_padded_through_the_weights_around_them(tmp_path, form):
    shapes = {"qkv.weight": (270, 64), "qkv.bias": (270,), "y.weight": (64, 90)}
    x, weights = noise((2, 50, 64), "fp16"), {name: noise(shape, "fp16", scale=0.15) for name, shape in shapes.items()}
    heads = {"name": "heads", "op": "attention", "attrs": {"heads": 3, "joined": "qkv"}}
    model = Model([{"name": "qkv", "op": "linear"}, heads, {"name": "y", "op": "linear"}], {"x": x}, weights, "fp16")
    network = lower(pipeline.validate(model.write(tmp_path)).network, "cuda")
    assert network.nodes[1].kernel.constants["kHeadDim"] == 32
    first, bias, second = map(double, weights.values())
    expected = pytorch(*functional.linear(double(x), first, bias).chunk(3, -1), 3) @ second.numpy().T
    (found,) = model.results(form)[0] if form == "plugin" else CpuModel(network)(x=x).values()
    assert error_of(found, expected) < 2e-3
