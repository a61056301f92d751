import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import pipeline
from benchmarks.models import build
from pipeline.accuracy.cpu import CpuModel
from pipeline.bundle.manifest import Batching
from pipeline.commands.initialize import init
from pipeline.passes.batching import batching
from tests.frontends.models import config_for, from_text
from tests.harness import ROOT, Model, dynamic, noise, write_config
from tests.swin import small_swin


def network(folder, steps, shape=("n", 4, 4), **extra):
    """Each step is an op, its attributes and, if not just the result before, its inputs."""
    ops = [
        {"name": f"t{index}", "op": op, "attrs": attrs, "inputs": inputs[0] if inputs else [f"t{index - 1}"]}
        for index, (op, attrs, *inputs) in enumerate(steps, 1)
    ]
    model = Model(ops, {"t0": noise((2, 4, 4))}, shapes={"t0": list(shape)}, extra=dynamic(n=(1, 2, 6)) | extra)
    return pipeline.validate(model.write(folder)).network


def test_swin_is_batched(tmp_path):
    assert batching(pipeline.validate(small_swin(tmp_path)[0]).network) == Batching(9)


SWAP, FLAT = ("transpose", {"perm": [1, 0, 2]}), ("reshape", {"shape": ["n", 4, 4]})


@pytest.mark.parametrize(
    ("steps", "mixing"),
    [
        ([("softmax", {"axis": 1})], None),
        ([SWAP, ("softmax", {"axis": 0}), SWAP], None),
        ([("reshape", {"shape": ["n * 4", 4]}), ("relu", {}), FLAT], None),
        ([("matmul", {"transpose_y": True}, ["t0", "t0"])], None),
        ([("softmax", {"axis": 0})], "t1"),
        ([SWAP, ("softmax", {"axis": 1}), SWAP], "t2"),
        ([SWAP, FLAT], "t2"),
        ([("mean", {"axis": 0, "keepdims": True}), ("add", {}, ["t0", "t1"])], "t1"),
        ([("Slice", {"starts": [-1], "ends": [-99], "axes": [0], "steps": [-1]})], "t1"),
        ([("CumSum", {"axis": 0})], "t1"),
        ([SWAP, ("matmul", {"transpose_y": True}, ["t1", "t1"]), ("matmul", {}, ["t2", "t1"]), SWAP], "t2"),
    ],
)
def test_the_op_that_mixes_samples_is_named(tmp_path, steps, mixing):
    found = batching(network(tmp_path, steps))
    assert found.max_batch_size == (0 if mixing else 6)
    assert not mixing or found.reason.startswith(f"op {mixing} ")


def span(low, high, **more):
    return {"min": low, "opt": high, "max": high, **more}


@pytest.mark.parametrize(
    ("shape", "extra", "largest"),
    [
        ([2, 4, "n"], {}, 0),
        (["4 * n", 4, 4], {}, 0),
        (["n", "n", 4], {}, 0),
        (["n", 4, 4], {"dims": {"n": 8}}, 0),
        (["n", 4, 4], {"dims": {"n": span(2, 8)}}, 0),
        (["n", 4, 4], {"dims": {"n": span(2, 8, multiple_of=2)}}, 0),
        (["n", 4, 4], {"profiles": [{"n": 1}, {"n": span(2, 8)}]}, 8),
        (["n", 4, 4], {"profiles": [{"n": 1}, {"n": span(3, 8)}]}, 0),
        (["n", "m", 4], {"profiles": [{"m": span(1, 4)}, {"m": span(5, 9)}]}, 6),
        (["n", "m", 4], {"profiles": [{"m": span(1, 4)}, {"m": span(5, 9), "n": span(1, 2)}]}, 0),
    ],
)
def test_every_batch_that_a_server_may_form_must_fit(tmp_path, shape, extra, largest):
    assert batching(network(tmp_path, [("relu", {})], shape, **extra)).max_batch_size == largest


def test_a_custom_op_is_not_taken_on_trust():
    found = batching(pipeline.validate(ROOT / "configs/custom/pixel_norm.yaml").network)
    assert found.max_batch_size == 0 and found.max_batch_size_if_independent > 1


@pytest.mark.parametrize(
    ("body", "largest"),
    [
        ("y = Softmax<axis=1>(x)", 6),
        ("y = Softmax<axis=0>(x)", 0),
        ("y = LogSoftmax<axis=1>(x)", 6),
        ("y = LogSoftmax<axis=0>(x)", 0),
        ("y = CumSum(x, one)", 6),
        ("y = CumSum(x, zero)", 0),
        ("y = LayerNormalization<axis=1>(x, scale)", 6),
        ("y = LayerNormalization<axis=0>(x, scale)", 0),
        ("y = Slice(x, last, far, ones, last)", 6),
        ("y = Slice(x, last, far, zeros, last)", 0),
        ("y = Pad(x, shift, , ones)", 6),
        ("y = Pad(x, shift, , zeros)", 0),
        ("i = ArgMax<axis=1, keepdims=0>(x) y = Gather<axis=0>(x, i)", 0),
        ("s = Shape(x) t = Expand(scale, s) y = Add(x, t)", 6),
        ("s = Shape<end=1>(x) t = Cast<to=1>(s) y = Div(x, t)", 0),
    ],
)
def test_an_imported_model(tmp_path, body, largest):
    constants = """float[4] scale = {1, 2, 3, 4}, int64 zero = {0}, int64 one = {1}, int64[1] zeros = {0},
        int64[1] ones = {1}, int64[1] last = {-1}, int64[1] far = {-9223372036854775807}, int64[2] shift = {1, -1}"""
    header = '<ir_version: 10, opset_import: ["": 20]> g (float[n, 4] x) => (float[n, 4] y)'
    onnx.save(onnx.parser.parse_model(f"{header} <{constants}> {{ {body} }}"), tmp_path / "model.onnx")
    config = write_config(tmp_path, {"onnx": "model.onnx", **dynamic(n=(1, 2, 6))})
    found = batching(pipeline.validate(config).network)
    assert found.max_batch_size == largest and found.max_batch_size_if_independent is None


def assert_independent(graph, **inputs):
    model = CpuModel(graph)
    parts = [model(**{name: x[rows] for name, x in inputs.items()}) for rows in (slice(2), slice(2, None))]
    for name, together in model(**inputs).items():
        np.testing.assert_allclose(together, np.concatenate([part[name] for part in parts]), rtol=1e-4, atol=1e-5)


SAMPLES = "r = Range(zero, count, one) rows = Unsqueeze(r, ones)"
FLAT_GATHER = SAMPLES + " f = Reshape(x, last) m = Mul(rows, {}) i = Add(m, {}) y = Gather(f, i)"
GATHER_ND = (
    SAMPLES + " e = Expand(rows, shape) own = Unsqueeze(e, last) c = Expand(columns, shape) other = Unsqueeze(c, last)"
    " i = Concat<axis=-1>({}) y = GatherND(x, i)"
)
RESIZE = "u = Reshape(x, lifted) sizes = Concat<axis=0>(ones, n, {}) v = Resize{} y = Reshape(v, shape)"
PICKS = "a = Abs(x) b = Sign(a) picks = Cast<to=7>(b)"


@pytest.mark.parametrize(
    ("body", "batched"),
    [
        (FLAT_GATHER.format("four", "columns"), True),
        (FLAT_GATHER.format("four", "behind"), False),
        (FLAT_GATHER.format("one", "columns"), False),
        (f"{PICKS} " + FLAT_GATHER.format("four", "picks"), False),
        (GATHER_ND.format("own, other"), True),
        (GATHER_ND.format("other, own"), False),
        (GATHER_ND.format("own, own"), False),
        (GATHER_ND.format("other, other"), False),
        (f"{SAMPLES} y = GatherND(x, rows)", True),
        (f"{SAMPLES} i = Add(rows, one) y = GatherND(x, i)", False),
        (f"{SAMPLES} i = Expand(rows, twos) d = GatherND(x, i) t = Unsqueeze(d, ones) y = Add(x, t)", False),
        ("r = Range(zero, count, one) y = Gather(x, r)", True),
        ("r = Range(zero, count, one) i = Sub(zero, r) y = Gather(x, i)", False),
        ("r = Range(zero, count, one) t = Gather(table, r) y = Add(x, t)", False),
        (f"{SAMPLES} t = Cast<to=1>(rows) y = Add(x, t)", False),
        (f"{PICKS} i = Unsqueeze(picks, last) y = GatherND<batch_dims=1>(x, i)", True),
        (f"{PICKS} y = GatherElements<axis=1>(x, picks)", True),
        (f"{PICKS} y = GatherElements<axis=0>(x, picks)", False),
        (f"{PICKS} y = GatherElements<axis=0>(table, picks)", True),
        (f"{PICKS} y = GatherElements<axis=1>(table, picks)", False),
        ('y = Einsum<equation="ij,ik->ij">(x, x)', True),
        ('y = Einsum<equation="...j,...k->...j">(x, x)', True),
        ('y = Einsum<equation="ij,kj->kj">(x, x)', False),
        ('y = Einsum<equation="i...,k...->k...">(x, x)', False),
        (RESIZE.format("fours, ones", "(u, , , sizes)"), True),
        (RESIZE.format("fours, ones", '<mode="linear">(u, , , sizes)'), True),
        (RESIZE.format("fours, ones", '<coordinate_transformation_mode="tf_crop_and_resize">(u, roi, , sizes)'), False),
        ("u = Reshape(x, lifted) v = Resize(u, , same) y = Reshape(v, shape)", True),
        ("u = Reshape(x, lifted) v = Resize(u, , nearly) y = Reshape(v, shape)", False),
        ("t = Resize(table, , , shape) y = Add(x, t)", False),
        ("y = Trilu(x)", False),
    ],
)
def test_indexing_and_resizing_are_batched_only_within_each_sample(tmp_path, body, batched):
    integers = {"zero": 0, "one": 1, "four": 4, "ones": [1], "fours": [4], "last": [-1], "lifted": [1, -1, 2, 2]}
    integers |= {"columns": [3, 2, 1, 0], "twos": [2], "behind": [-1, 0, 1, 2]}
    constants = integers | {"table": (8, 4), "roi": np.float32([0, 1, 0, 0, 1, 0, 1, 1])}
    constants |= {"same": np.float32([1, 1, 1.25, 1]), "nearly": np.float32([1, 1.125, 1, 1])}
    sizes = "shape = Shape(x) n = Shape<end=1>(x) count = Squeeze(n)"
    path = from_text(tmp_path, f"g (float[batch, 4] x) => (float[batch, 4] y) {{ {sizes} {body} }}", constants)
    graph = pipeline.validate(config_for(path, precision="fp32")).network
    found = batching(graph)
    if batched:
        assert found == Batching(5)
        assert_independent(graph, x=noise((5, 4)))
    else:
        assert found.max_batch_size == 0 and "works across the samples" in found.reason


def test_the_samples_numbers_are_not_an_output(tmp_path):
    body = "n = Shape<end=1>(x) count = Squeeze(n) y = Range(zero, count, one) z = Relu(x)"
    text = f"g (float[batch, 4] x) => (int64[batch] y, float[batch, 4] z) {{ {body} }}"
    found = batching(pipeline.validate(config_for(from_text(tmp_path, text, {"zero": 0, "one": 1}))).network)
    assert found.max_batch_size == 0 and "works across the samples" in found.reason


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("kind", ["bert", "detr"])
def test_transformers_are_batched(tmp_path, kind, exporter):
    model = build(kind) if kind == "bert" else replace(build(kind), shapes={"image": ("batch", 3, 64, 64)})
    config, _ = init(model.export(tmp_path / "model.onnx", exporter), tmp_path)
    graph = pipeline.validate(config, {"precision": "fp32"}).network
    assert batching(graph) == Batching(graph.domain.profiles[0]["batch"].max)
    if kind == "bert":
        assert_independent(graph, input_ids=np.arange(35).reshape(5, 7), attention_mask=np.tri(5, 7, 1, np.int64))
    else:
        assert_independent(graph, image=noise((5, 3, 64, 64)))


AXES = st.integers(-3, 2)
STEPS = st.one_of(
    st.tuples(st.just("transpose"), st.fixed_dictionaries({"perm": st.permutations([0, 1, 2])})),
    st.tuples(st.sampled_from(["softmax", "LogSoftmax", "CumSum"]), st.fixed_dictionaries({"axis": AXES})),
    st.tuples(st.just("mean"), st.fixed_dictionaries({"axis": AXES, "keepdims": st.just(True)})),
    st.sampled_from([["n", 4, -1], [4, "n", -1], ["2 * n", 2, -1], [2, -1, "2 * n"]]).map(
        lambda shape: ("reshape", {"shape": shape})
    ),
    AXES.map(lambda axis: ("Slice", {"starts": [-1], "ends": [-999], "axes": [axis], "steps": [-1]})),
    AXES.map(lambda axis: ("Pad", {"pads": [1, -1], "axes": [axis]})),
    st.tuples(st.just("concat"), st.fixed_dictionaries({"axis": AXES}), st.just(["t1", "t1"])),
    st.tuples(st.sampled_from(["add", "matmul"]), st.just({}), st.just(["t1", "t0"])),
)


@settings(max_examples=120)
@given(steps=st.lists(STEPS, min_size=1, max_size=3))
def test_what_is_batched_gives_each_request_the_answer_it_would_get_alone(steps):
    with tempfile.TemporaryDirectory() as folder:
        try:
            graph = network(Path(folder), [*steps, ("reshape", {"shape": ["n", -1]})])
        except pipeline.ConfigError:
            assume(False)
        if batching(graph).max_batch_size:
            assert_independent(graph, t0=noise((5, 4, 4)))
