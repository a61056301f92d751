"""Convolutional networks in channels last: which transposes remain, and that the results stay the same."""

import re
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.accuracy.divergence import error_by_op
from pipeline.commands.explain import explain
from tests.frontends.models import config_for, from_text
from tests.harness import error_of, launch_plugins, lower, noise

FILTERS = {"dense": (8, 8, 3, 3), "point": (8, 8, 1, 1), "deep": (8, 1, 3, 3), "half": (8, 16, 1, 1), "square": (8, 8)}
CONSTANTS = {name: noise(shape, scale=np.prod(shape[1:]) ** -0.5) for name, shape in FILTERS.items()}
CONSTANTS |= {"bias": (8,), "gain": (8, 1, 1), "ones": np.ones(8, np.float32), "plane": (1, 8, 6, 6)}
CONSTANTS |= {"twice": np.float32([1, 1, 2, 2]), "border": [0, 0, 1, 0, 0, 0, 0, 1], "one": [1], "sections": [3, 5]}
CONSTANTS |= {"tokens": [0, 8, 36], "image": [0, 8, 6, 6], "groups": [0, 2, 4, 6, 6]}

# Each block turns a map [batch, 8, 6, 6], `x`, into another, `y`. `z` is some earlier map.
BLOCKS = {
    "dense": "y = Conv<pads=[1, 1, 1, 1]>(x, dense, bias)",
    "unevenly padded": "y = Conv<pads=[2, 0, 0, 2]>(x, dense)",
    "pointwise": "y = Conv(x, point, bias)",
    "depthwise": "y = Conv<pads=[1, 1, 1, 1], group=8>(x, deep)",
    "relu": "y = Relu(x)",
    "silu": "a = Sigmoid(x)  y = Mul(a, x)",
    "residual": "y = Add(z, x)",
    "prelu": "y = PRelu(x, gain)",
    "constant map": "y = Sub(plane, x)",
    "batch norm": "y = BatchNormalization(x, bias, bias, bias, ones)",
    "instance norm": "y = InstanceNormalization(x, ones, bias)",
    "channel mean": "a = ReduceMean(x, one)  y = Sub(x, a)",
    "squeeze and excite": "a = GlobalAveragePool(x)  b = Conv(a, point)  c = Sigmoid(b)  y = Mul(x, c)",
    "pool and resize": "a = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)  y = Resize(a, , twice)",
    "pad and pool": "a = Pad(x, border)  y = AveragePool<kernel_shape=[2, 2]>(a)",
    "concat": "a = Concat<axis=1>(x, z)  y = Conv(a, half)",
    "split": "a, b = Split<axis=1>(x, sections)  y = Concat<axis=-3>(b, a)",
    "flip the sides": "y = Transpose<perm=[0, 1, 3, 2]>(x)",
    "shuffle": "a = Reshape(x, groups)  b = Transpose<perm=[0, 2, 1, 3, 4]>(a)  y = Reshape(b, image)",
    "per pixel": "a = Transpose<perm=[0, 2, 3, 1]>(x)  b = MatMul(a, square)  y = Transpose<perm=[0, 3, 1, 2]>(b)",
    "per token": "a = Reshape(x, tokens)  b = Transpose<perm=[0, 2, 1]>(a)  c = LayerNormalization(b, ones)  "
    "d = Transpose<perm=[0, 2, 1]>(c)  y = Reshape(d, image)",
}


def model_of(folder, blocks, tapped=None, **keys):
    """Returns the file and the config of a chain of blocks. `tapped` numbers a map that is an output too."""
    nodes = []
    for index, block in enumerate(blocks):
        names = {"x": f"m{index}", "y": f"m{index + 1}", "z": f"m{max(index - 2, 0)}"}
        names |= {inner: f"{inner}{index}" for inner in "abcd"}
        nodes.append(re.sub(r"\b[xyzabcd]\b", lambda name, names=names: names[name[0]], BLOCKS[block]))
    outputs = ", ".join(f"float[] m{index}" for index in sorted({len(blocks), tapped or len(blocks)}))
    path = from_text(folder, f"g (float[batch, 8, 6, 6] m0) => ({outputs}) {{ {'  '.join(nodes)} }}", CONSTANTS)
    return path, config_for(path, **{"backend": "cuda", "precision": "fp16", "builder": {"tune": False}} | keys)


def launches(config):
    """Returns the kernels, apart from the conversions of the input and the output, and reshapes, which are free."""
    nodes = lower(pipeline.validate(config).network, "cuda").nodes
    return [node.kernel.source for node in nodes if node.kind not in ("cast", "reshape")]


@pytest.mark.parametrize(
    ("blocks", "kernels"),
    [
        (["dense"], "conv"),
        (["dense", "instance norm", "dense"], "conv reduction conv"),
        (["dense", "pointwise", "dense", "residual", "relu"], "conv linear conv transpose"),
        (["dense", "silu", "depthwise", "silu", "pointwise"], "conv depthwise_conv linear transpose"),
        (["dense", "pool and resize", "batch norm", "unevenly padded"], "conv elementwise elementwise conv transpose"),
        (["dense", "squeeze and excite", "dense"], "conv reduction linear elementwise conv transpose"),
        (["dense", "split", "dense"], "conv split concat conv transpose"),
        (["dense", "per pixel", "depthwise"], "conv linear depthwise_conv transpose"),
        (["dense", "per token", "depthwise"], "conv layer_norm depthwise_conv transpose"),
    ],
)
def test_transposes_remain_only_at_the_ends(tmp_path, blocks, kernels):
    assert launches(model_of(tmp_path, blocks)[1]) == kernels.split()


chains = given(
    blocks=st.lists(st.sampled_from([*BLOCKS, *["dense", "pointwise", "depthwise"] * 3]), min_size=3, max_size=8),
    tapped=st.integers(0, 3),
    precision=st.sampled_from(["fp16", "fp16", "fp32"]),
)


def check_chain(run, blocks, tapped, precision):
    with tempfile.TemporaryDirectory() as folder:
        path, config = model_of(Path(folder), blocks, tapped, precision=precision)
        inputs = {"m0": noise((3, 8, 6, 6))}
        expected = onnxruntime.InferenceSession(path).run(None, inputs)
        for outputs in run(config, inputs):
            for found, wanted in zip(outputs, expected, strict=True):
                assert error_of(found, wanted) < (5e-3 if precision == "fp16" else 1e-5)


@settings(max_examples=60)
@chains
def test_any_chain_computes_the_same_and_accounts_for_every_op(blocks, tapped, precision):
    def simulate(config, inputs):
        source = pipeline.validate(config).network
        lowered = lower(source, "cuda")
        assert sorted(name for node in lowered.nodes for name in node.covers) == sorted(n.name for n in source.nodes)
        return [CpuModel(lowered)(**inputs).values()]

    check_chain(simulate, blocks, tapped, precision)


@pytest.mark.gpu
@chains
def test_any_chain_runs(blocks, tapped, precision):
    check_chain(launch_plugins, blocks, tapped, precision)


def test_errors_are_traced_through_maps_in_channels_last(tmp_path):
    config = model_of(tmp_path, ["dense", "relu", "depthwise", "per pixel", "pointwise"])[1]
    source = pipeline.validate(config).network
    errors = error_by_op(source, lower(source, "cuda"), CpuModel, {"batch": 2}, {"m0": noise((2, 8, 6, 6))})
    assert [op.op for op in errors] == ["conv", "depthwise_conv", "linear", "linear"]
    assert all(0 < op.relative_error < 2e-3 for op in errors)
    assert len(explain(config)[0].rows) == len(source.nodes)
