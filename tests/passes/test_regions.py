"""Which ops share a generated kernel, and the index arithmetic in it. tests/ops/test_generated.py runs the kernels."""

import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.compiler.units import units_of
from pipeline.ir import Domain
from pipeline.ir.formulas import flatten
from pipeline.ir.formulas.indexer import Indexer
from pipeline.passes.precision import float32_reference
from tests.frontends.models import config_for, from_text
from tests.harness import error_of, lower, noise

CONSTANTS = {"one": [1], "three": [3], "two": [2], "zero": [0], "small": np.float32(1e-6), "row": (8,)}
CONSTANTS |= {"last": [-1], "groups": [0, 2, -1], "image": [0, 4, 6, 8], "pair": (2,), "channel": (4, 1, 1)}
CONSTANTS |= {"pads": [0, 0, 1, 0, 0, 0, 1, 0], "repeats": [1, 1, 2, 1], "square": (8, 8)}
REGIONS = {
    "a gate": ("s = Sigmoid(x)  y = Mul(x, s)", ["elementwise"]),
    "a comparison": ("c = Less(x, row)  i = Cast<to=1>(c)  y = Where(c, i, x)", ["elementwise"]),
    "moves": (
        "a = Pad(x, pads)  b = Slice(a, one, three, two)  c = Tile(b, repeats)  "
        "d = Transpose<perm=[0, 2, 1, 3]>(c)  y = Exp(d)",
        ["elementwise"],
    ),
    "an RMS norm": (
        "a = Mul(x, x)  m = ReduceMean(a, last)  b = Add(m, small)  c = Sqrt(b)  d = Div(x, c)  y = Mul(d, row)",
        ["reduction"],
    ),
    "a channel norm": (
        "m = ReduceMean(x, one)  a = Sub(x, m)  n = ReduceL2(a, one)  y = Div(a, n)",
        ["reduction"],
    ),
    "a group norm": (
        "a = Reshape(x, groups)  b = InstanceNormalization(a, pair, pair)  c = Reshape(b, image)  y = Mul(c, channel)",
        ["reduction"],
    ),
    "rows, then columns": ("a = ReduceSum(x, last)  y = ReduceMax(a, one)", ["reduction"] * 2),
    "windows of windows": (
        "a = MaxPool<kernel_shape=[3, 3]>(x)  y = MaxPool<kernel_shape=[3, 3]>(a)",
        ["elementwise"] * 2,
    ),
    "a moved last axis": ("a = Transpose(x)  y = Tanh(a)", ["transpose", "elementwise"]),
    "a detour": ("a = Tanh(x)  b = Softmax(a)  y = Sub(a, b)", ["elementwise", "softmax", "elementwise"]),
    "two results": (
        "a = Tanh(x)  b = Exp(a)  c = Softmax(b)  y = Concat<axis=1>(a, c)",
        ["elementwise", "softmax", "concat"],
    ),
}


def network_of(folder, nodes, **keys):
    path = from_text(folder, f"g (float[batch, 4, 6, 8] x) => (float[] y) {{ {nodes} }}", CONSTANTS)
    return pipeline.validate(config_for(path, backend="cuda", **keys)).network


def sources(network):
    return [node.kernel.source for node in network.nodes]


@pytest.mark.parametrize(("nodes", "launches"), REGIONS.values(), ids=REGIONS)
def test_connected_ops_share_a_launch(tmp_path, nodes, launches):
    network, x = network_of(tmp_path, nodes), noise((3, 4, 6, 8))
    lowered = lower(network, "cuda")
    assert sources(lowered) == launches
    assert sorted(name for node in lowered.nodes for name in node.covers) == sorted(n.name for n in network.nodes)
    assert error_of(CpuModel(lowered)(x=x)["y"], CpuModel(float32_reference(network))(x=x)["y"]) < 1e-6


def test_casts_join_the_region_and_small_numbers_are_not_rounded_away(tmp_path):
    nodes = "tiny = Constant<value_float=1e-12>()  a = Add(x, tiny)  y = Div(x, a)"
    lowered = lower(network_of(tmp_path, nodes, precision="fp16"), "cuda")
    assert sources(lowered) == ["elementwise"]
    assert not CpuModel(lowered)(x=np.zeros((1, 4, 6, 8), np.float32))["y"].any()


def test_without_fusion_each_op_is_a_launch(tmp_path):
    assert sources(lower(network_of(tmp_path, REGIONS["a gate"][0]), "cuda", fusion=False)) == ["elementwise"] * 2


def test_layers_that_differ_in_sizes_and_numbers_share_a_library(tmp_path):
    nodes = "a = LeakyRelu<alpha=0.1>(x)  b = Concat<axis=1>(a, x)  y = LeakyRelu<alpha=0.3>(b)"
    assert [unit.label for unit in units_of(lower(network_of(tmp_path, nodes), "cuda"))] == ["elementwise", "concat"]


def test_a_long_chain_is_cut_into_regions(tmp_path):
    nodes = "t0 = Tanh(x)  " + "".join(f"t{n + 1} = Tanh(t{n})  " for n in range(98)) + "y = Tanh(t98)"
    assert [len(node.parts) for node in lower(network_of(tmp_path, nodes), "cuda").nodes] == [36, 64]


def test_the_generated_source_compiles(tmp_path):
    nodes = REGIONS["moves"][0].replace("y =", "e =") + "  m = ReduceLogSumExp(e, last)  y = ArgMax<axis=1>(m)"
    network_of(tmp_path, nodes)
    settings = {"precision": "fp16", "builder.architectures": ["sm_75", "sm_120"]}
    libraries = pipeline.compile(tmp_path / "model.yaml", settings).libraries.values()
    assert libraries and all(b"-arch sm_120" in library.read_bytes() for library in libraries)


def run(f, blocks, variables):
    """Evaluates the index statements of these blocks in Python."""
    variables = {name: parameter.value for name, parameter in f.program.parameters.items()} | variables
    for block in blocks:
        for name, text in block.statements.items():
            expression = re.sub(r"(\w+)\.quotient\((\w+)\)", r"\2 // \1", text.partition(" = ")[2].rstrip(";"))
            variables[name] = eval(expression, {}, variables)
    return variables


@settings(max_examples=60)
@given(sizes=st.lists(st.integers(1, 6), min_size=1, max_size=4), data=st.data())
def test_offsets_agree_with_numpy_through_reshapes_and_transposes(sizes, data):
    """Goes back from a result to its source as a kernel does, with vectors wherever their conditions hold."""
    shape, source, steps = [*sizes, 4], np.arange(math.prod(sizes) * 4), []
    for _ in range(3):
        shape, perm = data.draw(st.permutations(shape)), data.draw(st.permutations(range(len(shape))))
        source = source.reshape(shape).transpose(perm)
        steps.insert(0, (shape, perm))
    f = Indexer(Domain([{}]), 1, 4)
    with f.vector_loop(source.size, contiguous=True) as loop:
        offset = loop.index
        for shape, perm in steps:
            at = f.unflatten(offset, [shape[axis] for axis in perm])
            offset = flatten([at[perm.index(axis)] for axis in range(len(perm))], shape)
        name = f.text(offset)
    for index, expected in enumerate(source.flat):
        variables = {loop.first: index - index % 4, loop.lane: index % 4}
        assert run(f, [f.program.body, loop.block, loop.lanes], variables)[name] == expected
