"""`init` writes the widest ranges that the model takes, and says why it chose them."""

import numpy as np
import pytest
import yaml

import pipeline
from pipeline.commands.initialize import init
from tests.frontends.models import from_text

BATCH, IMAGES = {"min": 1, "opt": 8, "max": 32}, {"min": 1, "opt": 1, "max": 4}
SIDE, LENGTH = {"min": 224, "opt": 512, "max": 800, "multiple_of": 32}, {"min": 3, "opt": 128, "max": 512}


def initialized(folder, inputs, body, **weights):
    """Returns the config that `init` writes, and what it says."""
    path, said = init(from_text(folder, f"g ({inputs}) => (float[] y) {{ {body} }}", weights), folder)
    return yaml.safe_load(path.read_text()), said


def test_says_what_each_dim_was_taken_for(tmp_path):
    config, said = initialized(tmp_path, "float[a, b, c, 3] x", "y = Relu(x)")
    assert config["dims"] == {"a": IMAGES, "b": SIDE, "c": SIDE}
    assert "b, c: 224 to 800 in steps of 32, the usual range for a side of an image." in said
    assert "# a: 1 to 4, the usual range for a batch." in (tmp_path / "model.yaml").read_text()


@pytest.mark.parametrize("side", [224, 518])
def test_says_why_it_fixed_a_size(tmp_path, side):
    body = "p = Conv<strides = [14, 14]>(x, f) t = Reshape(p, flat) [embed] y = Add(t, positions)"
    weights = {"f": (2, 3, 14, 14), "flat": [0, 2, -1], "positions": (2, (side // 14) ** 2)}
    config, said = initialized(tmp_path, "float[batch, 3, h, w] x", body, **weights)
    assert config["dims"] == {"batch": IMAGES, "h": side, "w": side}
    assert f"h, w: fixed at {side}, because the usual ranges fail at embed: the shapes" in said and "froze" not in said


def test_finds_sides_that_differ(tmp_path):
    config, _ = initialized(tmp_path, "float[1, c, h, w] x", "y = Add(x, mean)", mean=(3, 36, 28))
    assert config["dims"] == {"c": 3, "h": 36, "w": 28}


def test_finds_the_height_of_a_text_recogniser(tmp_path):
    body = """c = Conv<strides = [16, 4]>(x, f) p = AveragePool<kernel_shape = [3, 2], strides = [3, 2]>(c)
        y = Squeeze(p, rows)"""
    config, _ = initialized(tmp_path, "float[batch, 3, h, w] x", body, f=(2, 3, 1, 1), rows=[2])
    assert config["dims"] == {"batch": IMAGES, "h": 48, "w": {"min": 32, "opt": 320, "max": 1280, "multiple_of": 8}}


@pytest.mark.parametrize(
    ("body", "shortest"),
    [
        ("y = Conv<strides = [128]>(x, f)", 256),
        ("y = MaxPool<kernel_shape = [8], ceil_mode = 1>(x)", 8),
        ("y = Gather<axis = 2>(x, ten)", 16),
        ("y = Slice(x, ten, far, last)", 16),
    ],
)
def test_leaves_no_layer_empty(tmp_path, body, shortest):
    weights = {"f": (2, 1, 256), "ten": [10], "far": [10**9], "last": [2]}
    config, said = initialized(tmp_path, "float[batch, 1, n] x", body, **weights)
    assert config["dims"]["n"]["min"] == shortest and "because the usual ranges fail" in said
    assert pipeline.reference(tmp_path / "model.yaml", {"x": np.ones((1, 1, shortest), "f")})["y"].size


def test_keeps_within_a_table_of_positions(tmp_path):
    body = "s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) p = Gather(table, r) y = Add(x, p)"
    config, said = initialized(tmp_path, "float[batch, n] x", body, table=(77,), zero=0, one=1)
    assert config["dims"]["n"]["max"] == 77 and "of 77" in said


@pytest.mark.parametrize(("rows", "longest"), [(514, 512), (513, 256)])
def test_keeps_counted_positions_within_their_table(tmp_path, rows, longest):
    body = """padding = Equal(x, one) real = Not(padding) flags = Cast<to = 7>(real) count = CumSum(flags, one)
        kept = Mul(count, flags) positions = Add(kept, one) y = Gather(table, positions)"""
    config, _ = initialized(tmp_path, "int64[batch, n] x", body, table=(rows, 4), one=1)
    assert config["dims"]["n"]["max"] == longest
    assert pipeline.reference(tmp_path / "model.yaml", {"x": np.full((1, longest), 5)})["y"].shape == (1, longest, 4)


def test_merges_dims_that_must_be_equal(tmp_path):
    config, said = initialized(tmp_path, "float[a, b] x, float[c, d] mask", "y = Mul(x, mask)")
    assert config["dims"] == {"a": BATCH, "b": LENGTH} and config["inputs"] == {"mask": {"shape": ["a", "b"]}}
    assert "d is merged into b" in said


def test_fixes_a_dim_that_has_no_formula(tmp_path):
    body = "s = Shape(x) n = Gather(s, one) f = Cast<to = 1>(n) q = Sqrt(f) r = Range(step, q, step) y = Add(x, r)"
    config, _ = initialized(tmp_path, "float[batch, n, 1] x", body, one=1, step=np.float32(0.1))
    assert config["dims"] == {"batch": BATCH, "n": 128}


def test_gives_small_images_to_a_model_that_does_much_work_on_each_pixel(tmp_path):
    body = "t0 = Conv(x, f) " + " ".join(f"t{i + 1} = Conv<pads = [3, 3, 3, 3]>(t{i}, g)" for i in range(8))
    weights = {"f": (128, 3, 1, 1), "g": (128, 128, 7, 7)}
    config, said = initialized(tmp_path, "float[batch, 3, h, w] x", f"{body} y = Relu(t8)", **weights)
    assert config["dims"]["h"] == config["dims"]["w"] == {"min": 32, "opt": 64, "max": 128, "multiple_of": 32}
    assert "too long to verify" in said


def test_lowers_ranges_that_would_fill_the_memory(tmp_path):
    body = "c = Conv(x, f) y = GlobalMaxPool(c)"
    config, said = initialized(tmp_path, "float[batch, 3, h, w] x", body, f=(256, 3, 1, 1))
    batch, h, w = (span["max"] for span in config["dims"].values())
    assert 2**26 < batch * 256 * h * w <= 2**28 and batch > 1 and "too much memory to verify" in said


@pytest.mark.parametrize(
    "inputs",
    [
        "float[3, h, w] x",
        "float[35, batch, 8] x",
        "float[1, 2] scale, float[n, 4] x",
        "float[4] x",
        "float[sequence, 1, 8] x",
    ],
)
def test_reports_no_frozen_batch_where_there_is_none(tmp_path, inputs):
    assert "froze" not in initialized(tmp_path, inputs, "y = Relu(x)")[1]


def test_keeps_a_language_models_logits_small_enough_to_verify(tmp_path):
    config, said = initialized(tmp_path, "float[batch, length, 2] x", "y = MatMul(x, head)", head=(2, 50_000))
    assert 2**25 < config["dims"]["batch"]["max"] * config["dims"]["length"]["max"] * 50_000 <= 2**26
    assert "too much memory to verify" in said
