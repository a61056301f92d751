"""Shapes, opsets, foreign nodes and quantised files."""

import numpy as np
import onnx
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.passes.precision import eight_bit_share
from tests.frontends.models import BATCH, config_for, from_text, imported, kinds
from tests.harness import ROOT, double, error_of, lower, needs_rtx, noise

LENGTH = {"length": {"min": 4, "opt": 7, "max": 13}}
moves = st.lists(
    st.tuples(st.sampled_from("TSRFC"), st.integers(0, 2), st.integers(-3, 3), st.integers(1, 3)), max_size=5
)


@settings(max_examples=40)
@given(moves)
def test_any_run_of_moves_has_the_files_shapes(tmp_path_factory, moves):
    lines, weights, x = [], {"zero": [0], "one": [1], "two": [2], "three": [3], "rest": [-1]}, "x"
    for n, (move, axis, start, step) in enumerate(moves):
        weights |= {f"axis{n}": [axis], f"step{n}": [step * (-1 if start > 0 else 1)], f"start{n}": [start]}
        weights[f"end{n}"] = [-(2**63) if start > 0 else 2**63 - 1]
        lines.append(
            {
                "T": f"t{n} = Transpose<perm = {np.roll([0, 1, 2], step).tolist()}>({x})",
                "S": f"t{n} = Slice({x}, start{n}, end{n}, axis{n}, step{n})",
                "C": f"t{n} = Concat<axis = {axis}>({x}, {x})",
                "F": f"f{n} = Flatten<axis = {axis}>({x}) t{n} = Unsqueeze(f{n}, axis{n})",
                "R": f"""s{n} = Shape({x}) a{n} = Gather(s{n}, two) b{n} = Slice(s{n}, zero, one)
                    c{n} = Concat<axis = 0>(a{n}, rest, b{n}) t{n} = Reshape({x}, c{n})""",
            }[move]
        )
        x = f"t{n}"
    text = f"g (float[batch, length, 6] x) => (float[] y) {{ {' '.join(lines)} y = Neg({x}) }}"
    network = imported(from_text(tmp_path_factory.mktemp("moves"), text, weights), dims=BATCH | LENGTH)
    assert not kinds(network).keys() & {"Shape", "Gather"}


GRAPHS = {
    "axes as an attribute": (13, "y = ReduceMax<axes = [1, -1], keepdims = 0>(x)"),
    "a split without lengths": (13, "a, y = Split<axis = 1>(x)"),
    "an uneven split": (18, "a, b, y = Split<axis = 3, num_outputs = 3>(x)"),
    "the old name of a mode": (16, 'g = Transpose<perm = [0, 2, 3, 1]>(x) y = GridSample<mode = "bilinear">(x, g)'),
    "a size computed in floats": (
        17,
        """s = Shape(x) f = Cast<to = 1>(s) k = Constant<value = float[4] {1, 1, 0.5, 1.5}>() m = Mul(f, k)
        c = Ceil(m) t = Cast<to = 7>(c) y = Resize(x, , , t)""",
    ),
    "scales": (13, "k = Constant<value = float[4] {1, 1, 2, 2}>() y = Resize(x, , k)"),
    "a size as data": (17, "s = Size(x) f = Cast<to = 1>(s) y = Div(x, f)"),
    "a strided pool": (13, "y, where = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [0, 1, 1, 0]>(x)"),
    "a range": (
        17,
        """s = Shape(x) i = Constant<value_int = 2>() n = Gather(s, i) z = Constant<value_int = 0>()
        r = Range(z, n, i) y = Gather<axis = 2>(x, r)""",
    ),
    "a constant branch": (
        17,
        """s = Shape<start = 1, end = 2>(x) k = Constant<value_ints = [2]>() c = Equal(s, k)
        y = If<then_branch = t () => (float[] a) { a = Relu(x) },
            else_branch = e () => (float[] b) { b = Neg(x) }>(c)""",
    ),
    "dropout and a cast": (15, "d = Dropout(x) k = Constant<value_int = 3>() c = CastLike(k, d) y = Mul(d, c)"),
    "an op of opset 23": (23, "w = Constant<value = float[5] {1, 2, 3, 4, 5}>() y = RMSNormalization(x, w)"),
    "attention of opset 23": (23, "y = Attention<is_causal = 1>(x, x, x)"),
    "an output that is an input": (13, "y = Identity(x)"),
    "an output that is a size": (15, "y = Shape(x) z = Neg(x)"),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph(tmp_path, name):
    opset, body = GRAPHS[name]
    text = f"g (float[batch, 2, length, 5] x) => ({'int64' if 'is a size' in name else 'float'}[] y) {{ {body} }}"
    path = from_text(tmp_path, text, opset=opset)
    network = imported(path, dims=BATCH | LENGTH, precision="fp16")
    x = noise((2, 2, 7, 5))
    expected = pipeline.reference(tmp_path / "model.yaml", {"x": x})["y"]
    assert error_of(CpuModel(lower(network, "tensorrt-rtx"))(x=x)["y"], expected) < 3e-3


def test_functions_are_inlined(tmp_path):
    text = """g (float[batch, 4] x) => (float[] y) { h = acme.Layer(x, w) y = acme.Layer(h, w) }
        <domain: "acme", opset_import: ["": 18]> Layer (a, b) => (c) { p = MatMul(a, b) c = Relu(p) }"""
    assert kinds(imported(from_text(tmp_path, text, {"w": (4, 4)}))) == {"linear": 2, "relu": 2}


@needs_rtx
@pytest.mark.parametrize("dtype", ["float16", "double"])
def test_a_file_in_another_floating_type(tmp_path, dtype):
    text = f"""g ({dtype}[batch, 64] x) => ({dtype}[batch, 64] y) {{
        p = MatMul(x, w) f = Cast<to = 1>(p) s = Softmax(f) y = CastLike(s, x) }}"""
    weights = {"w": noise((64, 64), scale=0.1).astype(dtype)}
    path = from_text(tmp_path, text, weights, save_as_external_data=True, location="w.bin")
    manifest = pipeline.verify(config_for(path, backend="tensorrt-rtx"), out=tmp_path / "out").manifest
    assert manifest.inputs["x"].dtype == manifest.outputs["y"].dtype == dtype.replace("double", "float32")


def test_a_mask_of_float32s_lowest_value_stays_finite_in_fp16(tmp_path):
    text = "g (float[1, 4] x, float[1, 4] hidden) => (float[] y) { m = Mul(hidden, low) s = Add(x, m) y = Softmax(s) }"
    network = imported(from_text(tmp_path, text, {"low": np.float32(-3e37)}), precision="fp16")
    found = CpuModel(lower(network, "tensorrt-rtx"))(x=np.zeros((1, 4), "f"), hidden=np.array([[0, 0, 1, 1]], "f"))
    assert found["y"].tolist() == [[0.5, 0.5, 0, 0]]


DEFORMABLE = {
    "onnx": "DeformConv<strides = [2, 1], pads = [1, 2, 1, 2], group = 2, offset_group = 2>(x, w, offset, b, mask)",
    "uneven": "DeformConv<strides = [2, 1], pads = [1, 2, 0, 2], group = 2, offset_group = 2>(x, w, offset, b, mask)",
    "mmcv": "mmcv.MMCVDeformConv2d<{}, padding = [1, 2], bias = 0, im2col_step = 32>(x, offset, w)",
    "mmdeploy": "mmdeploy.MMCVDeformConv2d<{}, padding = [1, 1, 2, 2]>(x, offset, w)",
    "mmcv, modulated": "mmcv.MMCVModulatedDeformConv2d<{}, padding = [1, 2]>(x, offset, mask, w, b)",
    "mmdeploy, modulated": "mmdeploy.MMCVModulatedDeformConv2d<{}, padding = [1, 2]>(x, offset, mask, w, b)",
}


@pytest.mark.parametrize("name", DEFORMABLE)
def test_deformable_convolutions(tmp_path, name):
    from torchvision.ops import deform_conv2d

    node = DEFORMABLE[name].format("stride = [2, 1], dilation = [1, 1], groups = 2, deform_groups = 2")
    text = f"""g (float[batch, 4, 8, 6] x, float[batch, 36, 4, 8] offset, float[batch, 18, 4, 8] mask) => (float[] y) {{
        y = {node} }}"""
    w, b = noise((6, 2, 3, 3)), noise((6,))
    config = config_for(from_text(tmp_path, text, {"w": w, "b": b}, opset=19))
    inputs = {"x": noise((2, 4, 8, 6)), "offset": noise((2, 36, 4, 8)), "mask": noise((2, 18, 4, 8))}
    bias, mask = (double(b), double(inputs["mask"])) if "mask" in node else (None, None)
    expected = deform_conv2d(double(inputs["x"]), double(inputs["offset"]), double(w), bias, (2, 1), (1, 2), mask=mask)
    assert kinds(pipeline.validate(config).network)["deformable_conv"] == 1
    assert error_of(pipeline.reference(config, inputs)["y"], expected) < 1e-5
    if name == "onnx":
        pytest.importorskip("tensorrt_rtx")
        assert pipeline.verify(config, {"backend": "tensorrt-rtx"}, tmp_path / "out").manifest.verified != "no"


def test_an_unknown_domain_binds_to_the_declaration_that_its_error_shows(tmp_path):
    text = "g (float[batch, 4] x) => (float[] y) { [mine] s = acme.Shift<by = 2.5, sizes = [1, 2]>(x, w) y = Relu(s) }"
    path = from_text(tmp_path, text, {"w": np.arange(4, dtype="f")})
    with pytest.raises(pipeline.ConfigError, match=r"(?s)acme::Shift is not a standard ONNX op.*op mine") as caught:
        pipeline.validate(config_for(path))
    declared = yaml.safe_load(caught.value.problems[0].message.partition("\n\n")[2])
    (tmp_path / "Shift.cu").write_text((ROOT / "pipeline/templates/op.cu.in").read_text())
    (tmp_path / "shift.py").write_text("def shift(x0, x1, by, sizes):\n    return x0 + x1 * by * sizes[1]\n")
    declared["custom_ops"]["Shift"]["reference"] = {"numpy": "shift.py:shift"}
    x = noise((2, 4))
    found = pipeline.reference(config_for(path, **declared), {"x": x})["y"]
    assert error_of(found, np.maximum(x + np.arange(4) * 5, 0)) < 1e-6


QUANTISED = """g (float[batch, 4, 6, 6] x) => (float[] y) {
    xq = QuantizeLinear(x, step, zero)  xd = DequantizeLinear(xq, step, zero)
    wd = DequantizeLinear<axis = 0>(w, steps, zeros)  bd = DequantizeLinear(b, step)
    c = Conv(xd, wd, bd)  r = Relu(c)
    rq = QuantizeLinear(r, other, zero)  f = Flatten(rq)  fd = DequantizeLinear(f, other, zero)
    mq = QuantizeLinear(m, step, signed)  md = DequantizeLinear(mq, step, signed)  mt = Transpose(md)
    p = MatMul(fd, mt)  y = Tanh(p)
}"""


@needs_rtx
@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-7), np.uint8(120)], ids=str)
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_quantised_file_keeps_its_scales(tmp_path, zero, precision):
    scales = {"step": np.float32(0.0312345), "other": np.float32(0.0456789), "steps": np.float32([1e-3, 2e-3, 3.3e-3])}
    weights = {"zero": zero, "signed": np.int8(0), "zeros": np.zeros(3, "int8"), "w": noise((3, 4, 3, 3), "int8")}
    weights |= {"b": np.int32([5, -3, 9]), "m": noise((5, 48), scale=0.1)}
    path = from_text(tmp_path, QUANTISED, scales | weights)
    network = imported(path, precision=precision, backend="tensorrt-rtx")
    bundle = pipeline.verify(tmp_path / "model.yaml", out=tmp_path / "out")
    assert max(case.outputs["y"].relative_error for case in bundle.report.verification.cases) < 2e-3
    graph = onnx.load(bundle.path / "network.onnx").graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor).tolist() for tensor in graph.initializer}
    kept = [stored[node.input[1]] for node in graph.node if node.op_type == "DequantizeLinear"]
    assert all(scales[name].tolist() in kept for name in (["step", "steps"] if zero else scales))
    assert zero or eight_bit_share(network) == 1
