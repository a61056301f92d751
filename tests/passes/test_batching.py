import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.checks.cpu import CpuModel
from pipeline.graph.batching import batching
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
    assert batching(pipeline.validate(small_swin(tmp_path)[0]).network) == {"max_batch_size": 9}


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
    assert found["max_batch_size"] == (0 if mixing else 6)
    assert not mixing or found["reason"].startswith(f"op {mixing} ")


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
    assert batching(network(tmp_path, [("relu", {})], shape, **extra))["max_batch_size"] == largest


def test_a_custom_op_is_not_taken_on_trust():
    found = batching(pipeline.validate(ROOT / "configs/custom/pixel_norm.yaml").network)
    assert found["max_batch_size"] == 0 and found["max_batch_size_if_independent"] > 1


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
    assert found["max_batch_size"] == largest and "max_batch_size_if_independent" not in found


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
        if batching(graph)["max_batch_size"]:
            model, x = CpuModel(graph), noise((5, 4, 4))
            (together,), *alone = (model(t0=part).values() for part in (x, x[:2], x[2:]))
            np.testing.assert_allclose(together, np.concatenate([y for (y,) in alone]), rtol=1e-4, atol=1e-5)
