"""ONNX's MatMul, Gemm and Einsum in the forms that are not `matmul` or `linear` as they stand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.accuracy.cpu import CpuModel
from tests.frontends.models import config_for, from_text, imported, kinds
from tests.harness import dynamic, error_of, forms, lower, needs_rtx, noise, one_op


def exact(*arrays):
    return [array.astype("float64") for array in arrays]


@forms
@pytest.mark.parametrize("dtype", ["fp16", "int32"])
@pytest.mark.parametrize("shapes", [[(5,), (5,)], [(5,), (2, 5, 3)], [(2, 3, 5), (5,)], [(2, 1, 3, 5), (4, 5, 6)]])
def test_matmul_takes_vectors_and_integers(form, dtype, shapes):
    x, y = (noise(shape, dtype, seed) for seed, shape in enumerate(shapes))
    x, y = (x % 100, y % 100) if dtype == "int32" else (x, y)
    one_op("MatMul", [x, y], precision="fp16").check(form, np.matmul(*exact(x, y)))


@forms
@pytest.mark.parametrize(
    ("attrs", "added"),
    [
        ({}, None),
        ({"transA": 1, "alpha": 0.5}, ()),
        ({"transB": 1, "beta": -2.0}, (3, 1)),
        ({"transA": 1, "transB": 1, "alpha": 3.0, "beta": 0.25}, (3, 4)),
        ({"beta": 0.0}, (4,)),
    ],
)
def test_gemm_of_two_inputs(form, attrs, added):
    x, y, c = noise((3, 5), "fp16"), noise((5, 4), "fp16"), noise(added or (), "fp16")
    inputs = [x.T if attrs.get("transA") else x, y.T if attrs.get("transB") else y]
    expected = attrs.get("alpha", 1) * np.matmul(*exact(x, y))
    expected += 0 if added is None else attrs.get("beta", 1) * c
    one_op("Gemm", inputs, attrs, {"C": None if added is None else c}, "fp16").check(form, expected)


@forms
@pytest.mark.parametrize("shape", [(5,), (2, 5, 3)])
def test_gemm_of_any_rank(form, shape):
    x, y, c = noise(shape), noise((4, 5)), noise((4,))
    model = one_op("Gemm", [x], {"transA": 1, "transB": 1}, {"B": y, "C": c})
    model.check(form, (x.mT if x.ndim > 1 else x) @ y.T.astype("float64") + c)


def test_a_linear_layer_has_its_kernel_without_recognition(tmp_path):
    text = "g (float[batch, 4] x) => (float[] y) { y = Gemm<transB = 1>(x, w, b) }"
    network = imported(from_text(tmp_path, text, {"w": (3, 4), "b": (3,)}), builder={"recognize": False})
    assert kinds(network) == {"linear": 1}


EQUATIONS = {
    "bqc,bchw->bqhw": [(2, 3, 8), (2, 8, 4, 5)],
    "bhid, bhjd -> bhij": [(2, 3, 4, 8), (2, 3, 5, 8)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 6)],
    "bhwc,hkc->bhwk": [(2, 3, 4, 8), (3, 5, 8)],
    "i,j->ji": [(3,), (4,)],
    "i,i": [(5,), (5,)],
    "ba": [(3, 4)],
    "...ii->...i": [(2, 4, 4)],
    "ij,jk,kl->li": [(2, 3), (3, 4), (4, 5)],
    "ijk,jl->i": [(2, 1, 3), (4, 5)],
}


@forms
@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum(form, equation):
    arrays = [noise(shape, seed=seed) for seed, shape in enumerate(EQUATIONS[equation])]
    one_op("Einsum", arrays, {"equation": equation}).check(form, np.einsum(equation, *exact(*arrays)))


@settings(max_examples=40)
@given(st.lists(st.text("abcD", min_size=1, max_size=4), min_size=1, max_size=3), st.data())
def test_any_einsum_agrees_with_numpy_and_has_kernels(tmp_path_factory, terms, data):
    labels = sorted({*"".join(terms)})
    result = data.draw(st.none() | st.lists(st.sampled_from(labels), unique=True))
    equation, lengths = ",".join(terms) + ("" if result is None else "->" + "".join(result)), {"a": 2, "b": 3, "c": 1}
    arrays = [1 + noise([lengths.get(label, 4) for label in term], seed=n) ** 2 for n, term in enumerate(terms)]
    model = one_op("Einsum", arrays, {"equation": equation})
    if "D" in labels:
        model.shapes = {f"x{n}": [lengths.get(label, "d") for label in term] for n, term in enumerate(terms)}
        model.extra = dynamic(d=(1, 2, 5))
    model.check("native", np.einsum(equation, *exact(*arrays)))
    network = pipeline.validate(model.write(tmp_path_factory.mktemp("einsum"))).network
    assert all(node.kernel for node in lower(network, "cuda").nodes)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ('Einsum<equation = "bqc,bchw->bqhw">(x, map)', {"matmul"}),
        ('Einsum<equation = "oc,bqc->bqo">(w, x)', {"linear"}),
    ],
)
def test_an_einsum_that_needs_no_transpose_gets_none(tmp_path, node, expected):
    text = f"g (float[batch, 3, 8] x, float[batch, 8, 4, 5] map) => (float[] y) {{ y = {node} }}"
    assert kinds(imported(from_text(tmp_path, text, {"w": (6, 8)}))).keys() - {"reshape"} == expected


@needs_rtx
def test_einsum_builds_with_tensorrt_rtx(tmp_path):
    arrays = [noise(shape, "fp16") for shape in EQUATIONS["...ij,...jk"]]
    one_op("Einsum", arrays, {"equation": "...ij,...jk->...ki"}, precision="fp16").build_with_rtx(tmp_path)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ('Einsum<equation = "ij,jk">(x)', "no equation for 1 operands"),
        ('Einsum<equation = "i..j">(x)', "no equation"),
        ('Einsum<equation = "ijk...">(x)', "does not label the axes"),
        ('Einsum<equation = "ij->k">(x)', "that no operand has"),
        ('Einsum<equation = "ij,jk">(x, x)', "'j' have the lengths 4 and 3"),
        ("Gemm<transB = 1>(x, x, x)", "broadcast"),
    ],
)
def test_mistakes_are_refused(tmp_path, node, message):
    path = from_text(tmp_path, f"g (float[3, 4] x) => (float[] y) {{ y = {node} }}")
    with pytest.raises(pipeline.ConfigError, match=message):
        pipeline.validate(config_for(path))


@pytest.mark.parametrize("form", ["simulated", pytest.param("plugin", marks=pytest.mark.gpu)])
def test_a_matmul_takes_the_transposes_before_it(tmp_path, form):
    x, y = noise((2, 3, 24, 9), "fp16"), noise((2, 3, 17, 24), "fp16")
    model = one_op("Einsum", [x, y], {"equation": "bhdi,bhjd->bhij"}, precision="fp16")
    network = lower(pipeline.validate(model.write(tmp_path)).network, "cuda")
    assert [node.kernel.source for node in network.nodes] == ["matmul"]
    (found,) = model.results(form)[0] if form == "plugin" else CpuModel(network)(**model.inputs).values()
    assert error_of(found, np.einsum("bhdi,bhjd->bhij", np.float64(x), np.float64(y))) < 2e-3
