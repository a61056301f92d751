"""Seeded integers suit what the network does with them, and large ones stay out of 16 bits."""

import numpy as np
import pytest

import pipeline
from pipeline.accuracy.cpu import CpuModel
from tests.frontends.models import config_for, from_text
from tests.harness import error_of, lower, noise

ATTENTION = """
g (int64[batch, 9] ids, int64[batch, 9] MASK) => (float[batch, 9, 8] y) {
  e = Gather(table, ids)  k = Transpose<perm = [0, 2, 1]>(e)  s = MatMul(e, k)
  m = Cast<to = 1>(MASK)  u = Unsqueeze(m, axis)  hidden = Sub(one, u)  bias = Mul(hidden, lowest)
  t = Add(s, bias)  p = Softmax(t)  y = MatMul(p, e)
}"""
CONSTANTS = {"table": (1000, 8), "axis": np.array([1]), "one": np.float32(1), "lowest": np.finfo("float32").min}


@pytest.mark.parametrize(("name", "kept"), [("attention_mask", 1), ("second", 1), ("key_padding_mask", 0)])
def test_ids_cover_their_table_and_masks_are_padding(tmp_path, name, kept):
    validated = pipeline.validate(
        config_for(from_text(tmp_path, ATTENTION.replace("MASK", name), CONSTANTS), precision="fp16")
    )
    drawn = validated.samples().draw({"batch": 500})
    assert drawn["ids"].min() in range(10) and drawn["ids"].max() in range(990, 1000)
    visible = drawn[name] == kept
    assert visible[:, 0].all() and (visible[:, 1:] <= visible[:, :-1]).all()
    assert set(visible.sum(axis=1)) == set(range(1, 9 if name == "second" else 10))
    assert {node.precision for node in validated.network.nodes} == {"fp16"}


def test_a_floating_input_that_is_cast_to_an_index_covers_its_table(tmp_path):
    graph = "g (float[batch, 9] ids) => (float[batch, 9, 8] y) { i = Cast<to = 6>(ids)  y = Gather(table, i) }"
    ids = pipeline.validate(config_for(from_text(tmp_path, graph, {"table": (5000, 8)}))).samples().draw({"batch": 99})
    assert ids["ids"].min() >= 0 and 4096 < ids["ids"].max() < 5000 and not (ids["ids"] % 1).any()


def test_an_index_into_a_dynamic_axis_stays_small(tmp_path):
    graph = "g (float[batch, 4] x, int64[3] i) => (float[3, 4] y) { y = Gather(x, i) }"
    assert pipeline.validate(config_for(from_text(tmp_path, graph))).samples().draw({"batch": 2})["i"].max() <= 1


STANDARDISED = """
g (int64[batch, 8] income) => (float[batch, 4] y) {
  f = Cast<to = 1>(income)  d = Sub(f, mean)  z = Div(d, spread)  a = MatMul(z, w)  r = Relu(a)  y = MatMul(r, v)
}"""
SCALER = {"mean": np.float32(5e4), "spread": np.float32(2e4), "w": (8, 8), "v": (8, 4)}


def test_a_wide_integer_is_float32_until_it_has_passed_a_layer(tmp_path):
    path = config_for(from_text(tmp_path, STANDARDISED, SCALER), precision="fp16")
    validated = pipeline.validate(path)
    assert [node.precision for node in validated.network.nodes] == ["fp32"] * 4 + ["fp16"] * 2
    assert validated.samples().draw({"batch": 50})["income"].max() > 65504
    income = (120_000 + 30_000 * noise((5, 8))).astype("int64")
    found = CpuModel(lower(validated.network, "tensorrt-rtx"))(income=income)["y"]
    assert error_of(found, pipeline.reference(path, {"income": income})["y"]) < 2e-3


def test_a_small_range_lets_an_integer_into_16_bits(tmp_path):
    path = config_for(
        from_text(tmp_path, STANDARDISED, SCALER), precision="fp16", inputs={"income": {"range": [0, 99]}}
    )
    assert {node.precision for node in pipeline.validate(path).network.nodes} == {"fp16"}
