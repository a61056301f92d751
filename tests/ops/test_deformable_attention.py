import itertools

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.base.errors import ConfigError
from tests.frontends.models import config_for, from_text, from_torch, imported, kinds, misses
from tests.harness import dynamic, forms, needs_rtx, noise, one_op, precisions


def by_tent_weights(value, locations, weights, levels, points):
    """Every pixel counts by how near it is to a sample, which is bilinear sampling with zeros outside."""
    value, locations, weights = (np.asarray(array, np.float64) for array in (value, locations, weights))
    locations, weights = locations.reshape(*weights.shape[:3], -1, 2), weights.reshape(*weights.shape[:3], -1)
    shares = []
    for (height, width), end, count in zip(levels, itertools.accumulate(points), points, strict=True):
        across, down = (
            np.maximum(1 - abs(locations[..., end - count : end, axis, None] * side - 0.5 - np.arange(side)), 0)
            for axis, side in enumerate((width, height))
        )
        share = np.einsum("bqhp,bqhpy,bqhpx->bqhyx", weights[..., end - count : end], down, across)
        shares.append(share.reshape(*weights.shape[:3], -1))
    return np.einsum("bqhs,bshd->bqhd", np.concatenate(shares, -1), value).reshape(*weights.shape[:2], -1)


def operands(precision, batch, queries, heads, depth, levels, *samples):
    value = noise((batch, sum(height * width for height, width in levels), heads, depth), precision)
    locations = 0.5 + noise((batch, queries, heads, *samples, 2), scale=0.4)
    return [value, locations, noise(locations.shape[:-1], precision)]


@forms
@precisions
@settings(max_examples=4)
@given(
    batch=st.integers(1, 3),
    queries=st.sampled_from([1, 5, 70]),
    heads=st.integers(1, 3),
    depth=st.sampled_from([1, 6, 8, 32]),
    levels=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=3, max_size=3),
    points=st.integers(1, 4),
)
@example(batch=2, queries=100, heads=8, depth=32, levels=[(20, 13), (10, 7), (5, 4)], points=4)
def test_agrees_with_numpy(form, precision, batch, queries, heads, depth, levels, points):
    arrays = operands(precision, batch, queries, heads, depth, levels, 3, points)
    expected = by_tent_weights(*arrays, levels, [points] * 3)
    one_op("deformable_attention", arrays, {"levels": levels}, precision=precision).check(form, expected)


def uneven_and_dynamic():
    levels, points = [(6, 10), (3, 5), (1, 1)], [3, 6, 2]
    arrays = operands("fp16", 2, 7, 2, 16, levels, 11)
    arrays[1][0, 0, 0, :2] = [[1e6, 0.5], [0.5, -1e6]]
    shapes = {"x0": ["B", "15 * S + 1", 2, 16], "x1": ["B", 7, 2, 11, 2], "x2": ["B", 7, 2, 11]}
    attrs = {"levels": [[6, "2 * S"], [3, "S"], [1, 1]], "points": points}
    extra = dynamic(B=(1, 2, 3), S=(1, 4, 8))
    model = one_op("deformable_attention", arrays, attrs, precision="fp16", shapes=shapes, extra=extra)
    return model, by_tent_weights(*arrays, levels, points)


@forms
def test_dynamic_levels_with_different_numbers_of_points(form):
    model, expected = uneven_and_dynamic()
    model.check(form, expected)


@needs_rtx
def test_the_native_form_builds(tmp_path):
    uneven_and_dynamic()[0].build_with_rtx(tmp_path)


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"levels": [[4, 4], [2, 3]]}, "the levels have 22 pixels"),
        ({"levels": [[4, 5]]}, r"locations must be \[1, 3, 2, 1, 4, 2\]"),
        ({"levels": [[-4, -4], [2, 2]]}, "the side -4 of a level must be positive"),
        ({"levels": [[4, 4], [2, 2]], "points": [8]}, "points has 1 entries, for 2 levels"),
    ],
)
def test_refusals(tmp_path, attrs, message):
    model = one_op("deformable_attention", operands("fp32", 1, 3, 2, 8, [(4, 4), (2, 2)], 2, 4), attrs)
    with pytest.raises(ConfigError, match=message):
        pipeline.validate(model.write(tmp_path))


class Transformers(torch.nn.Module):
    def __init__(self, levels, points):
        super().__init__()
        self.levels, self.points = levels, points

    def forward(self, value, locations, weights):
        from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention
        from transformers.models.rt_detr_v2.modeling_rt_detr_v2 import multi_scale_deformable_attention_v2

        if self.points:
            return multi_scale_deformable_attention_v2(value, self.levels, locations, weights, self.points)
        return MultiScaleDeformableAttention()(value, None, self.levels, None, locations, weights, 64)


@pytest.mark.parametrize(
    ("levels", "points", "exporter"),
    [
        ([(6, 5), (3, 2)], None, "torchscript"),
        ([(6, 5), (3, 2)], None, "dynamo"),
        ([(6, 5)], None, "torchscript"),
        ([(6, 5), (3, 2)], [3, 5], "torchscript"),
    ],
)
def test_is_recognised_in_the_exports_of_transformers(tmp_path, levels, points, exporter):
    arrays = operands("fp32", 2, 7, 3, 8, levels, *([8] if points else [len(levels), 4]))
    inputs = dict(zip(("value", "locations", "weights"), arrays, strict=True))
    network = imported(from_torch(tmp_path, Transformers(levels, points), inputs, exporter))
    assert kinds(network) == {"deformable_attention": 1} and not misses(network)


def test_mmdeploys_op_is_imported(tmp_path):
    levels = [(4, 3), (2, 2)]
    text = """g (float[2, 16, 2, 8] v, float[2, 5, 2, 2, 4, 2] at, float[2, 5, 2, 2, 4] w) => (float[] y) {
        y = mmdeploy.MMCVMultiScaleDeformableAttention<im2col_step = 64>(v, shapes, starts, at, w) }"""
    path = from_text(tmp_path, text, {"shapes": np.array(levels), "starts": [0, 12]})
    arrays = operands("fp32", 2, 5, 2, 8, levels, 2, 4)
    network = pipeline.validate(config_for(path)).network
    found = CpuModel(network)(**dict(zip(network.inputs, arrays, strict=True)))["y"]
    np.testing.assert_allclose(found, by_tent_weights(*arrays, levels, [4, 4]), atol=1e-5)
    with pytest.raises(ConfigError, match="levels do not follow one another"):
        pipeline.validate(config_for(from_text(tmp_path, text, {"shapes": np.array(levels), "starts": [4, 0]})))
