"""Ops on an axis whose length depends on data, against ONNX Runtime on the file as it is."""

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.passes.precision import float32_reference
from pipeline.stages.build import start_engine
from tests.frontends.models import config_for, from_text, from_torch
from tests.harness import noise

CONSTANTS = {
    "zero": np.float32(0),
    "half": np.float32(0.5),
    "first": np.array([0]),
    "one": np.array([1]),
    "three": np.array([3]),
    "last": np.array([-1]),
    "far": np.array([2**62]),
    "many": np.array([40]),
    "scalar_0": np.array(0),
    "scalar_1": np.array(1),
    "table": noise((5, 4)),
    "w": noise((4, 4)),
}
# `rows` is [n, 4], `keys` is [n], `picked` is their indices and `n` their number. A second mask gives `others`, [m, 4].
SELECT = """
  column = Gather<axis = 1>(x, scalar_0)  mask = Greater(column, zero)
  found = NonZero(mask)  picked = Squeeze(found, first)  rows = Gather(x, picked)  keys = Gather(column, picked)
  n = Shape<end = 1>(rows)  length = Squeeze(n)
  high = Greater(column, half)  others = Compress<axis = 0>(x, high)
"""
HANDLED = {
    "elementwise": "e = Exp(rows) y = Mul(e, rows)",
    "linear": "p = MatMul(rows, w) y = Softmax(p)",
    "transposed": "y = Transpose(rows)",
    "flattened": "y = Reshape(rows, last)",
    "two lengths": "t = Transpose(others) y = MatMul(rows, t)",
    "the same mask again": "m = Greater(column, zero) c = Compress<axis = 0>(x, m) y = Add(c, rows)",
    "a second selection": "m = Less(rows, half) i = NonZero(m) t = Transpose(i) y = GatherND(rows, t)",
    "sum": "e = Exp(rows) y = ReduceSum(e, first)",
    "maximum": "e = Neg(rows) y = ReduceMax(e, first)",
    "product": "y = ReduceProd(keys)",
    "pairs": "t = Transpose(rows) p = MatMul(rows, t) y = ReduceSum<keepdims = 0>(p, one)",
    "softmax": "y = Softmax<axis = 0>(rows)",
    "cumsum": "y = CumSum<reverse = 1>(rows, scalar_0)",
    "top k": "k = Min(n, three) y, i = TopK<largest = 0>(keys, k)",
    "the first three": "y = Slice(rows, first, three)",
    "all but the first": "y = Slice(rows, one, far)",
    "all but the last": "y = Slice(rows, first, last)",
    "as many of another tensor": "y = Slice(table, first, n)",
    "the length": "y = Cast<to = 1>(n)",
    "the length as a factor": "f = Cast<to = 1>(n) y = Mul(x, f)",
    "numbered": "r = Range(scalar_0, length, scalar_1) f = Cast<to = 1>(r) y = Add(keys, f)",
    "backwards": "r = Range(scalar_0, length, scalar_1) i = Sub(last, r) y = Gather(rows, i)",
    "padded by the model": "rest = Sub(many, n) p = Concat<axis = 0>(first, first, rest, first) y = Pad(rows, p, half)",
    "side by side": "y = Concat<axis = 1>(rows, rows)",
    "end to end": "y = Concat<axis = 0>(rows, table, others, rows)",
    "written back": "i = Transpose(found) e = Exp(rows) y = ScatterND(x, i, e)",
    "added up": 'i = Mod(picked, three) y = ScatterElements<reduction = "add">(flat_table, i, keys)',
    "indices that only the mask makes valid": (
        "s = Sign(keys) c = Cast<to = 7>(s) d = Sub(c, one) i = Mul(d, many) y = Gather(table, i)"
    ),
    "a divisor that only the mask keeps from zero": (
        "r = Relu(keys) c = Ceil(r) i = Cast<to = 7>(c) d = Div(many, i) y = Cast<to = 1>(d)"
    ),
}
ON_GPU = ["two lengths", "a second selection", "maximum", "top k", "padded by the model", "end to end", "written back"]
REFUSED = {
    "y = ReduceMean(rows, first)": "ReduceMean may work along an axis of",
    "y = Slice(rows, last, far)": "Slice may work along",
    "b = Neg(far) y = Slice(rows, last, b, first, last)": "Slice may work along",
    "t = Transpose(rows) y = Reshape(t, last)": "Reshape may work along",
    "t = Transpose(rows) y = MatMul(t, rows)": "MatMul may work along",
    "t = Transpose(rows) p = MatMul(rows, t) y = MatMul(p, p)": "MatMul may work along",
    "y = Tile(keys, three)": "Tile may work along",
    "r = Sub(many, n) y = ConstantOfShape(r)": "ConstantOfShape makes an axis of length",
    "p = Concat<axis = 0>(n, first) y = Pad(keys, p)": "depends on data",
    "y = Add(rows, others)": "must hold for any count and count_",
    "y, i = TopK(keys, three)": "must hold for any count",
    "y = Unique(keys)": "Unique's result depends on data",
}


def selecting(folder, nodes):
    text = f"g (float[batch, 4] x) => (float[] y) {{ {SELECT} flat_table = Reshape(table, last) {nodes} }}"
    return from_text(folder, text, CONSTANTS)


def check(form, path, samples, precision="fp32", **keys):
    """Every output must have the file's own shape and values, on each sample."""
    config = config_for(path, backend="cuda", precision=precision, builder={"tune": False}, **keys)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options)
    if form == "plugin":
        run = start_engine(pipeline.compile(config), trims=True)
    else:
        network = pipeline.validate(config, {"backend": "auto"}).network
        model, signature = CpuModel(float32_reference(network)), network.signature

        def run(**inputs):
            return signature.trim(signature.match([array.shape for array in inputs.values()])[0], model(**inputs))

    for inputs in samples:
        found = run(**inputs)
        assert list(found) == [output.name for output in session.get_outputs()]
        for ours, theirs in zip(found.values(), session.run(None, inputs), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("form", "name"),
    [
        *(("native", name) for name in HANDLED),
        *(pytest.param("plugin", name, marks=pytest.mark.gpu) for name in ON_GPU),
    ],
)
def test_the_padding_never_reaches_a_result(tmp_path, form, name):
    some, one = noise((30, 4)), -np.abs(noise((9, 4)))
    some[0], one[4, 0] = [-2, np.inf, np.nan, 1e30], 0.7  # the padding holds copies of row 0, which is not selected
    samples = [some, one, np.abs(noise((5, 4))) + 1, -np.abs(noise((3, 4)))]
    dims = {"batch": {"min": 1, "opt": 8, "max": 30}}
    check(form, selecting(tmp_path, HANDLED[name]), [{"x": x} for x in samples], dims=dims)


@pytest.mark.parametrize("nodes", REFUSED)
def test_an_op_that_would_mix_the_padding_in_is_refused(tmp_path, nodes):
    with pytest.raises(pipeline.ConfigError, match=REFUSED[nodes]):
        pipeline.validate(config_for(selecting(tmp_path, nodes)))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        boxes = torch.cat([x[:, :2], x[:, :2] + x[:, 2:4].exp()], dim=1)
        return self.function(boxes, x[:, 4], (x[:, 5] > 0).long())


def plain_nms(boxes, scores, labels):
    return boxes[torchvision.ops.nms(boxes, scores, 0.3)[:20]]


def filtered_batched_nms(boxes, scores, labels):
    mask = scores > 0.1
    boxes, scores, labels = boxes[mask], scores[mask], labels[mask]
    kept = torchvision.ops.batched_nms(boxes, scores, labels, 0.3)[:20]
    return torch.cat([boxes[kept], scores[kept].view(-1, 1), labels[kept].view(-1, 1).float()], dim=1)


def padded_to_a_fixed_length(boxes, scores, labels):
    kept = plain_nms(boxes[scores > 0.1], scores[scores > 0.1], None)
    return torch.nn.functional.pad(kept, (0, 0, 0, 20 - kept.shape[0]))


def masked_elements(boxes, scores, labels):
    return boxes[boxes > 9]


def masked_assignment(boxes, scores, labels):
    result = boxes.clone()
    result[scores > 0] = boxes[scores > 0] * 2
    return result


@pytest.mark.parametrize(
    ("form", "function", "exporter"),
    [
        ("native", plain_nms, "torchscript"),
        ("native", filtered_batched_nms, "torchscript"),
        ("native", padded_to_a_fixed_length, "torchscript"),
        ("native", masked_elements, "torchscript"),
        ("native", masked_assignment, "torchscript"),
        ("native", plain_nms, "dynamo"),
        ("native", masked_elements, "dynamo"),
        pytest.param("plugin", filtered_batched_nms, "torchscript", marks=pytest.mark.gpu),
    ],
)
def test_pytorchs_spellings(tmp_path, form, function, exporter):
    samples = [{"x": x} for x in (noise((150, 6), scale=2), noise((7, 6)), -np.abs(noise((4, 6))))]
    path = from_torch(tmp_path, Function(function), samples[0], exporter)
    check(form, path, samples, dims={"batch": {"min": 2, "opt": 50, "max": 200}})
