"""A config's ONNX ops and a file's nodes become the same graph, through the same rewriter."""

import numpy as np
import pytest

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.ir.rewriter import Pattern, Rewriter, expect, rule
from tests.frontends.models import config_for, from_text, kinds, misses
from tests.harness import Model, error_of, lower, noise, one_op

X = noise((2, 4, 6, 6))


def test_an_onnx_op_in_a_config_has_the_kernel_that_it_has_in_a_file(tmp_path):
    from_config = pipeline.validate(one_op("Relu", [X]).write(tmp_path, backend="cuda")).network
    path = from_text(tmp_path, "g (float[2, 4, 6, 6] x0) => (float[] y) { [y] y = Relu(x0) }")
    from_file = pipeline.validate(config_for(path, backend="cuda")).network
    assert lower(from_config, "cuda").nodes[0].kernel == lower(from_file, "cuda").nodes[0].kernel is not None


def gelu_in_pieces(**scaled):
    ops = [
        {"name": "scaled", "op": "Div", "attrs": {"B": 2**0.5}, **scaled},
        {"name": "erf", "op": "Erf"},
        {"name": "gate", "op": "Add", "attrs": {"B": 1}},
        {"name": "gated", "op": "Mul", "inputs": ["gate", "x"]},
        {"name": "y", "op": "Mul", "attrs": {"B": 0.5}},
    ]
    return Model(ops, {"x": X})


def test_a_pattern_is_recognised_in_a_config_and_checked_against_its_pieces(tmp_path):
    path = gelu_in_pieces().write(tmp_path, overrides=[{"match": "gate", "precision": "bf16"}])
    network = pipeline.validate(path).network
    assert [(node.op.op, node.precision) for node in network.nodes] == [("gelu", "bf16")]
    assert kinds(network.literal()) == {"Div": 1, "Erf": 1, "add": 1, "mul": 2}
    assert error_of(CpuModel(network)(x=X)["y"], pipeline.reference(path, {"x": X})["y"]) < 1e-2


def test_ops_that_ask_for_different_precisions_are_not_joined(tmp_path):
    network = pipeline.validate(gelu_in_pieces(precision="fp16").write(tmp_path)).network
    assert "gelu" not in kinds(network) and "another precision" in misses(network)


@pytest.mark.parametrize("front_end", ["config", "file"])
def test_a_convolution_has_8_bits_wherever_it_can_be_native(tmp_path, front_end):
    weight = noise((8, 4, 3, 3))
    if front_end == "config":
        path = one_op("conv2d", [X], weights={"filter": weight}, precision="int8").write(tmp_path)
    else:
        np.savez(tmp_path / "data.npz", x=X)
        file = from_text(tmp_path, "g (float[2, 4, 6, 6] x) => (float[] y) { y = Conv(x, w) }", {"w": weight})
        path = config_for(file, precision="int8", calibration={"data": "data.npz"})
    for backend, runs_in in (("cuda", "fp16"), ("tensorrt-rtx", "int8"), ("tensorrt", "int8")):
        network = pipeline.validate(path, {"backend": backend}).network
        assert [node.precision for node in network.nodes] == ["int8"]
        assert [node.precision for node in lower(network, backend).nodes if node.covers] == [runs_in]


GATE = Pattern(sigmoid="sigmoid x", product="mul sigmoid x")


@pytest.mark.parametrize(
    ("operands", "outputs", "matched", "reason"),
    [
        (["s", "a"], ["y"], True, ""),
        (["a", "s"], ["y"], True, ""),
        (["s", "b"], ["y"], False, "gate: its nodes are wired another way"),
        (["s", "a"], ["y", "s"], False, "gate: the result of s is used elsewhere too: it is an output of the model"),
    ],
)
def test_a_pattern_that_branches_and_joins(tmp_path, operands, outputs, matched, reason):
    ops = [{"name": "s", "op": "sigmoid", "inputs": ["a"]}, {"name": "y", "op": "mul", "inputs": operands}]
    graph, seen = Rewriter(pipeline.validate(Model(ops, {"a": X, "b": X}).write(tmp_path, outputs=outputs)).network), []
    graph.apply(rule(GATE, name="gate", telltale=1)(lambda _, match: seen.append(match.tensors["x"].name)))
    assert seen == (["a"] if matched else []) and misses(graph.finish()) == reason


def test_a_rule_gives_its_reason_but_its_bug_is_not_a_near_match(tmp_path):
    graph = Rewriter(pipeline.validate(one_op("relu", [X]).write(tmp_path)).network)
    graph.apply(rule(Pattern(relu="relu"))(lambda *_: expect(False, "it is too small")))
    assert misses(graph.finish()) == "relu: it is too small"
    with pytest.raises(ValueError, match="invalid literal"):
        graph.apply(rule(Pattern(relu="relu"))(lambda *_: int("bug")))
