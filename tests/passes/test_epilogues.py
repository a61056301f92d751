"""What is fused into a linear layer: the ops after it, a layer scale, and the other projections of an attention."""

import numpy as np
import onnxruntime
import pytest

import pipeline
from pipeline.accuracy.cpu import CpuModel
from tests.frontends.models import config_for, from_text
from tests.harness import TOLERANCE, Model, error_of, launch_plugins, lower, noise

CONSTANTS = {"w": noise((32, 32), scale=0.2), "b": (32,), "gain": (32,)}
NUMBERS = {"zero": 0, "six": 6, "half": 0.5, "one": 1, "three": 3, "c": 0.044715, "k": 0.79788456, "inf": np.inf}
CONSTANTS |= {name: np.float32(number) for name, number in NUMBERS.items()}
# What follows `h`, a linear layer's result, and the kernels that run after the layer's own.
TAILS = {
    "relu6": ("y = Clip(h, zero, six)", []),
    "an infinite bound": ("y = Clip(h, zero, inf)", []),
    "leaky relu": ("y = LeakyRelu<alpha=0.2>(h)", []),
    "residual, then relu": ("a = Add(r, h)  y = Relu(a)", []),
    "silu, then residual": ("s = Sigmoid(h)  a = Mul(h, s)  y = Add(a, r)", []),
    "gelu, then residual": ("a = Gelu(h)  y = Add(a, r)", []),
    "a gate": ("s = HardSigmoid(h)  y = Mul(r, s)", []),
    "tanh gelu": (
        "p = Pow(h, three)  a = Mul(p, c)  d = Add(h, a)  e = Mul(d, k)  t = Tanh(e)  f = Add(t, one)  "
        "g = Mul(h, half)  y = Mul(g, f)",
        [],
    ),
    "a layer scale": ("a = Mul(gain, h)  y = Add(r, a)", []),
    "two residuals": ("a = Add(h, r)  d = Relu(a)  y = Add(d, x)", ["elementwise"]),
    "a scale for each channel": ("a = Relu(h)  y = Mul(a, gain)", ["elementwise"]),
    "needed later": (
        "a = Relu(h)  s = Softmax(a)  y = Add(s, h)",
        ["elementwise", "softmax", "elementwise"],
    ),
    "a long formula": ("y = Mish(h)", ["elementwise"]),
}
INPUTS = {"x": noise((3, 50, 32), "fp16").astype("f"), "r": noise((3, 50, 32), "fp16", 1).astype("f")}


def with_tail(folder, tail, precision, head="m = MatMul(x, w)"):
    """Returns the config, and ONNX Runtime's result."""
    text = f"g (float[batch, 50, 32] x, float[batch, 50, 32] r) => (float[] y) {{ {head}  h = Add(m, b)  {tail} }}"
    path = from_text(folder, text, CONSTANTS, opset=20)
    config = config_for(path, backend="cuda", precision=precision, builder={"tune": False})
    return config, onnxruntime.InferenceSession(path).run(None, INPUTS)[0]


@pytest.mark.parametrize(("tail", "others"), TAILS.values(), ids=TAILS)
def test_what_an_epilogue_takes(tmp_path, tail, others):
    config, expected = with_tail(tmp_path, tail, "fp32")
    network = lower(pipeline.validate(config).network, "cuda")
    assert [node.kernel.source for node in network.nodes] == ["linear", *others]
    assert error_of(CpuModel(network)(**INPUTS)["y"], expected) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "fp16") for name in TAILS), *(("silu, then residual", other) for other in ("fp32", "bf16", "int8"))],
)
def test_epilogues_run(tmp_path, name, precision):
    config, expected = with_tail(tmp_path, TAILS[name][0], precision)
    for (found,) in [*launch_plugins(config, INPUTS), *launch_plugins(config, INPUTS, misaligned=True)]:
        assert error_of(found, expected) < TOLERANCE[precision]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["residual, then relu", "silu, then residual"])
def test_epilogues_run_after_a_fused_norm(tmp_path, name):
    config, expected = with_tail(tmp_path, TAILS[name][0], "fp16", "n = LayerNormalization(x, gain)  m = MatMul(n, w)")
    for (found,) in launch_plugins(config, INPUTS):
        assert error_of(found, expected) < TOLERANCE["fp16"]


def attention_model(sources, widths=(16, 16, 16), heads=None):
    """Returns projections of these inputs to q, k and v, of which k has no bias, and their attention."""
    weights = {
        f"{name}.weight": noise((width, 32), seed=ord(name), scale=0.2)
        for name, width in zip("qkv", widths, strict=True)
    }
    weights |= {"q.bias": noise(widths[:1]), "v.bias": noise(widths[2:], seed=1)}
    ops = [
        {"name": name, "op": "linear", "inputs": [source], "weights": {k[2:]: k for k in weights if k[0] == name}}
        for name, source in zip("qkv", sources, strict=True)
    ]
    ops.append({"name": "y", "op": "attention", "inputs": ["q", "k", "v"], "attrs": {"heads": 2, "kv_heads": heads}})
    return Model(ops, {name: INPUTS[name] for name in sorted({*sources})}, weights)


@pytest.mark.parametrize("form", ["simulated", pytest.param("plugin", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("sources", "widths", "kv_heads", "joined"),
    [
        ("xxx", (16, 16, 16), None, "qkv"),
        ("xrr", (16, 16, 16), None, "kv"),
        ("xxr", (16, 16, 16), None, "qk"),
        ("xrx", (16, 16, 16), None, "none"),
        ("xxx", (32, 16, 16), 1, "qkv"),
        ("xxx", (16, 16, 32), None, "qk"),
    ],
)
def test_projections_of_one_input_are_one_gemm(tmp_path, form, sources, widths, kv_heads, joined):
    model = attention_model(sources, widths, kv_heads)
    ((expected,),) = model.results("native")
    network = lower(pipeline.validate(model.write(tmp_path)).network, "cuda")
    assert network.nodes[-1].op.joined == joined and len(network.nodes) == {"qkv": 2, "none": 4}.get(joined, 3)
    if form == "plugin":
        model.check(form, expected)
    else:
        assert error_of(CpuModel(network)(**model.inputs)["y"], expected) < 1e-5
