"""ONNX Runtime's fused ops, MMDeploy's names, dynamically quantised files, and ops newer than the emitter's opset."""

import onnx
import onnxruntime
import pytest

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.passes.precision import float32_reference
from tests.frontends.models import BATCH, config_for, from_text, imported, kinds
from tests.harness import double, error_of, noise

DIMS = BATCH | {"length": {"min": 2, "opt": 5, "max": 9}}
INPUTS = "float[batch, length, 16] x, int32[batch, length] attention_mask, int32[batch, length] ids"
WEIGHTS = {"c": (16,), "d": (16,), "square": (16, 16), "qkv": (16, 48), "b": (48,), "table": (9, 16), "angles": (9, 4)}
WEIGHTS |= {"filter": (16, 16, 1), "one": [1], "halves": [0, 0, 2, 8], "rows": [-1, 16]}
HEADS = "r = Reshape(x, halves) h = Transpose<perm = [0, 2, 1, 3]>(r)"
BIAS = f"{HEADS} bias = ms.FusedMatMul<transB = 1, alpha = 0.1>(h, h)"
EMBED = "e, lengths, sum = ms.EmbedLayerNormalization(ids, attention_mask, table, table, square, c, d, attention_mask)"
FUSED = [
    "y = ms.Gelu(x)",
    "y = ms.BiasGelu(x, c)",
    "y = ms.FastGelu(x, c)",
    "y = ms.QuickGelu(x)",
    "y = ms.FusedMatMul<transA = 1, alpha = 0.5>(x, x)",
    "y = ms.FusedMatMul<transBatchA = 1, transBatchB = 1, transB = 1>(x, x)",
    'r = Reshape(x, rows) y = ms.FusedGemm<transB = 1, activation = "LeakyRelu", activation_alpha = 0.2>(r, square, c)',
    *(
        f"t = Transpose<perm = [0, 2, 1]>(x) y = ms.FusedConv<{activation}>(t, filter, c{residual})"
        for activation, residual in [
            ('activation = "Relu"', ", t"),
            ('activation = "Clip", activation_params = [0.0, 6.0]', ""),
            ('activation = "HardSigmoid", activation_params = [0.3, 0.4]', ""),
        ]
    ),
    "y = LayerNormalization<epsilon = 0.1>(x, c, d)",
    "y = SimplifiedLayerNormalization<epsilon = 0.1>(x, c)",
    "s = Sin(x) n, m, v, sum = ms.SkipLayerNormalization(x, s, c, d, c) y = Mul(n, sum)",
    "s = Sin(x) y = ms.SkipSimplifiedLayerNormalization<epsilon = 0.1>(x, s, c)",
    f"{EMBED} y = Mul(e, sum)",
    f"{EMBED} y = ms.Attention<num_heads = 2>(e, qkv, b, lengths)",
    "y = ms.Attention<num_heads = 2, scale = 0.1>(x, qkv, b, attention_mask)",
    "y = ms.Attention<num_heads = 2, unidirectional = 1, qkv_hidden_sizes = [8, 8, 32]>(x, qkv, b)",
    f"{BIAS} y = ms.Attention<num_heads = 2>(x, qkv, b, attention_mask, , bias)",
    f"{BIAS} s = Sin(x) y = ms.MultiHeadAttention<num_heads = 2>(x, s, x, b, attention_mask, bias)",
    f"{HEADS} y = ms.MultiHeadAttention<num_heads = 2>(x, h, h, b)",
    "p = Cast<to = 7>(ids) y = ms.RotaryEmbedding<interleaved = 1>(x, p, angles, angles)",
]


def model(folder, body, opset=13):
    text = f"g ({INPUTS}) => (float[] y) {{ {body.replace('ms.', 'com.microsoft.')} }}"
    return from_text(folder, text, WEIGHTS, opset)


@pytest.mark.parametrize("body", FUSED)
def test_a_fused_op_agrees_with_onnx_runtime(tmp_path, body):
    assert kinds(imported(model(tmp_path, body), 1e-4, dims=DIMS))["attention"] == body.count("Attention")


def test_attention_layers_share_their_mask(tmp_path):
    layer = "ms.Attention<num_heads = 2>({}, qkv, b, attention_mask)"
    path = model(tmp_path, f"a = {layer.format('x')} s = Sin(a) y = {layer.format('s')}")
    assert kinds(imported(path, 1e-3, dims=DIMS))["Cast"] == 1


@pytest.mark.parametrize(
    "body",
    [
        "y = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x)",
        f"{BIAS} y = Attention<scale = 0.2>(h, h, h, bias)",
        f"{HEADS} y = Attention<is_causal = 1, softcap = 2.0>(h, h, h)",
        f"{HEADS} k = ReduceMean(h, one) y = Attention(h, k, k)",
        "y = RMSNormalization<axis = -1>(x, c)",
        "p = Cast<to = 7>(ids) y = RotaryEmbedding<num_heads = 2>(x, angles, angles, p)",
    ],
)
@pytest.mark.parametrize("opset", [23, 24])
def test_an_op_that_is_newer_than_the_emitters_opset(tmp_path, body, opset):
    assert imported(model(tmp_path, body, opset), 1e-4, dims=DIMS).nodes


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = ms.Attention<num_heads = 2, do_rotary = 1>(x, qkv, b)", "attention with do_rotary cannot be imported"),
        ("y = ms.Attention<num_heads = 2>(x, qkv, b, , x)", "past keys and values"),
        ("y = ms.Attention<num_heads = 3>(x, qkv, b)", "3 heads do not divide"),
        ("n, y = ms.SkipLayerNormalization(x, x, c)", "output 2 of SkipLayerNormalization cannot be imported"),
        ("y = ms.SkipLayerNormalization(x, , c)", "needs the input 'skip'"),
        ("y = ms.QuickGelu<beta = 1.0>(x)", "unexpected keyword argument 'beta'"),
        ('y = ms.QuickGelu<alpha = "a">(x)', "must be of the type float"),
        ("y = ms.GemmaRotaryEmbedding(x)", "is not a standard ONNX op"),
    ],
)
def test_what_cannot_be_expanded_is_named(tmp_path, body, message):
    with pytest.raises(pipeline.ConfigError, match=message):
        pipeline.validate(config_for(model(tmp_path, body), dims=DIMS))


def mmdeploy_cases():
    from torch import arange
    from torch.nn import functional

    return {
        "grid_sampler<interpolation_mode = 0, padding_mode = 1, align_corners = 1>(x, grid)": lambda x, grid, c: (
            functional.grid_sample(x, grid, "bilinear", "border", True)
        ),
        "grid_sampler<interpolation_mode = 1>(x, grid)": lambda x, grid, c: functional.grid_sample(
            x, grid, "nearest", "zeros", False
        ),
        "TRTBicubicInterpolate<scale_factor = [2.0, 1.5], align_corners = 0>(x)": lambda x, grid, c: (
            functional.interpolate(x, scale_factor=(2, 1.5), mode="bicubic")
        ),
        "TRTInstanceNormalization<epsilon = 0.1>(x, c, c)": lambda x, grid, c: functional.instance_norm(
            x, weight=c, bias=c, eps=0.1
        ),
        "LayerNorm<affine = 1, epsilon = 0.1>(x, c, c)": lambda x, grid, c: functional.layer_norm(x, [4], c, c, 0.1),
        "Gelu(x)": lambda x, grid, c: functional.gelu(x),
        "GatherTopk(x, picks)": lambda x, grid, c: x[arange(2)[:, None], [[3, 0], [1, 1]]],
        'Mark<func = "head", id = 0>(x)': lambda x, grid, c: x,
    }


def test_mmdeploys_names_agree_with_pytorch(tmp_path):
    x, grid, c = noise((2, 4, 6, 4)), noise((2, 3, 5, 2)), noise((4,))
    for node, expected in mmdeploy_cases().items():
        text = f"g (float[2, 4, 6, 4] x, float[2, 3, 5, 2] grid) => (float[] y) {{ y = mmdeploy.{node} }}"
        config = config_for(from_text(tmp_path, text, {"c": c, "picks": [[3, 0], [1, 1]]}, opset=11))
        found = pipeline.reference(config, {"x": x, "grid": grid})["y"]
        assert error_of(found, expected(double(x), double(grid), double(c))) < 1e-5, node


LAYERS = {
    "linear": "p = MatMul(x, square) y = Add(p, c)",
    "convolution": "t = Transpose<perm = [0, 2, 1]>(x) y = Conv(t, filter, c)",
    "embedding": "e = Gather(table, ids) s = Add(e, x) y = MatMul(s, square)",
    "attention": "y = ms.Attention<num_heads = 2>(x, small, b, attention_mask)",
}


@pytest.mark.parametrize("fused", [False, True], ids=["plain", "optimised"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_dynamically_quantised_file_runs_in_floats(tmp_path, name, fused):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    text = f"g ({INPUTS}) => (float[a, b, c] y) {{ {LAYERS[name].replace('ms.', 'com.microsoft.')} }}"
    source = from_text(tmp_path, text, WEIGHTS | {"small": noise((16, 48), scale=0.2)}, 13)
    path, options = tmp_path / "quantised.onnx", onnxruntime.SessionOptions()
    weight_type = QuantType.QUInt8 if name == "convolution" else QuantType.QInt8
    # With weights of the full 8 bits, ONNX Runtime's own sums saturate on x86 processors that lack VNNI.
    quantize_dynamic(source, path, per_channel=name == "linear", weight_type=weight_type, reduce_range=True)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    rounding = onnxruntime.InferenceSession(path, options)
    validated = pipeline.validate(config_for(tmp_path / "optimised.onnx" if fused else path, dims=DIMS))
    assert all(spec.dtype not in ("int8", "uint8") for spec in validated.network.tensors.values())

    inputs = validated.samples().draw({"batch": 3, "length": 7})
    found = CpuModel(float32_reference(validated.network))(**inputs)["y"]
    (original,), (rounded,) = onnxruntime.InferenceSession(source).run(None, inputs), rounding.run(None, inputs)
    assert error_of(found, original) < error_of(rounded, original) and error_of(found, rounded) < 0.03
    assert error_of(pipeline.reference(tmp_path / "model.yaml", inputs)["y"], found) < 1e-5


@pytest.mark.gpu
def test_a_fused_and_dynamically_quantised_file_runs_on_cuda(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    body = f"""{EMBED} a = ms.Attention<num_heads = 1>(e, small, b, lengths) p = MatMul(a, square)
        act = ms.BiasGelu(p, c) y = ms.SkipLayerNormalization(act, x, c, d)""".replace("ms.", "com.microsoft.")
    weights = WEIGHTS | {"small": noise((16, 48), scale=0.1)}
    source = from_text(tmp_path, f"g ({INPUTS}) => (float[a, b, c] y) {{ {body} }}", weights, 13)
    path, options = tmp_path / "quantised.onnx", {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(source, path, op_types_to_quantize=["Attention", "MatMul"], extra_options=options)
    bundle = pipeline.verify(config_for(path, dims=DIMS, backend="cuda", precision="fp16"), out=tmp_path / "out")
    assert bundle.manifest.verified == "gpu"
