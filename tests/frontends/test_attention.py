"""Attention is recognised however it is spelled, and gives what the file does."""

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch.nn import functional

import pipeline
from pipeline.accuracy.cpu import CpuModel
from tests.frontends.models import BATCH, config_for, from_text, from_torch, imported, kinds, misses
from tests.harness import noise

TOKENS = BATCH | {"tokens": {"min": 2, "opt": 7, "max": 40}}
LOWEST = np.finfo(np.float32).min
NUMBERS = {"zero": 0.0, "one": 1.0, "root": 4.0, "never": -np.inf, "lowest": LOWEST, "low": -1e4, "mild": -3.0}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()}
CONSTANTS |= {"split": [0, 0, 2, 16], "merge": [0, 0, 32], "middle": [1, 2], "first": [0], "second": [1], "step": 1}
CONSTANTS |= {"origin": 0, "window": 30, "by_head": (2, 1, 1), "head_scales": np.float32([[[0.5]], [[0.2]]])}
POSITIONS = """
    sizes = Shape(q)  count = Gather(sizes, step)  key = Range(origin, count, step)  query = Unsqueeze(key, second)
    earlier = LessOrEqual(key, query)
"""


def the_attention(network):
    (node,) = [node for node in network.nodes if node.is_a("attention")]
    return node


def spelled_out(folder, scores, weights="p = Softmax(s)", more_outputs=""):
    """Attention on inputs that are already projected. `scores` makes s from qk, and may use the padding mask `seen`."""
    text = f"""
        g (float[batch, tokens, 32] q, float[batch, tokens, 32] k, float[batch, tokens, 32] v, bool[batch, tokens] mask)
        => (float[] y{more_outputs}) {{
            q4 = Reshape(q, split)  qh = Transpose<perm = [0, 2, 1, 3]>(q4)
            k4 = Reshape(k, split)  kh = Transpose<perm = [0, 2, 3, 1]>(k4)
            v4 = Reshape(v, split)  vh = Transpose<perm = [0, 2, 1, 3]>(v4)
            seen = Unsqueeze(mask, middle)  {POSITIONS}  raw = MatMul(qh, kh)  qk = Div(raw, root)  {scores}  {weights}
            o = MatMul(p, vh)  o4 = Transpose<perm = [0, 2, 1, 3]>(o)  y = Reshape(o4, merge)
        }}"""
    return from_text(folder, text, CONSTANTS)


def agrees_under_hard_masks(path, network):
    """Seeded masks hide few keys. These hide the first keys of one sample, and all of another."""
    inputs = {name: noise((3, 6, 32), seed=seed) for seed, name in enumerate("qkv")}
    inputs["mask"] = np.arange(6) >= np.array([[0], [3], [6]])
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(str(path)).run(["y"], inputs)[0]
    np.testing.assert_allclose(CpuModel(network)(**inputs)["y"], expected, atol=1e-5)


GUARD = "w = Softmax(s)  bad = IsNaN(w)  p = Where(bad, zero, w)"
NEAR = "gap = Sub(query, key)  near = Less(gap, window)"


@pytest.mark.parametrize(
    ("scores", "weights", "causal", "terms"),
    [
        ("m = Where(seen, zero, never)  s = Add(qk, m)", GUARD, False, {"mask": "bool"}),
        ("m = Where(seen, zero, lowest)  s = Add(m, qk)", GUARD, False, {"mask": "bool"}),
        ("m = Where(seen, zero, mild)  t = Add(qk, m)  s = Mul(t, root)", None, False, {"mask": "bool"}),
        ("hidden = Not(seen)  s = Where(hidden, low, qk)", None, False, {"mask": "bool"}),
        (
            "f = Cast<to = 1>(seen)  g = Sub(one, f)  m = Mul(g, lowest)  s = Add(qk, m)",
            None,
            False,
            {"mask": "float32"},
        ),
        ("s = Where(earlier, qk, lowest)", None, True, {}),
        ("both = And(earlier, seen)  s = Where(both, qk, never)", GUARD, True, {"mask": "bool"}),
        ("both = And(earlier, seen)  s = Where(both, qk, lowest)", None, False, {"mask": "bool"}),
        (f"{NEAR}  both = And(earlier, near)  s = Where(both, qk, never)", None, True, {"mask": "bool"}),
        ("m = Where(earlier, zero, mild)  s = Add(qk, m)", None, False, {"mask": "bool"}),
        ("t = Where(earlier, qk, lowest)  s = Where(seen, t, lowest)", None, False, {"mask": "bool"}),
        ("t = Mul(qk, head_scales)  s = Add(t, by_head)", None, False, {"bias": "float32"}),
    ],
)
def test_masks(tmp_path, scores, weights, causal, terms):
    path = spelled_out(tmp_path, scores, weights or "p = Softmax(s)")
    network = imported(path, dims=TOKENS)
    node = the_attention(network)
    assert [node.inputs[name].name for name in "qkv"] == list("qkv") and node.result.name == "y"
    assert node.op.causal == causal
    assert {slot: spec.dtype for slot, spec in node.specs.items() if slot in ("mask", "bias")} == terms
    agrees_under_hard_masks(path, network)


@pytest.mark.parametrize(
    ("scores", "weights", "outputs", "reason"),
    [
        ("s = Identity(qk)", "p = Softmax<axis = 2>(s)", "", "the softmax is not over the keys"),
        ("s = Identity(qk)", "p = Softmax(s)", ", float[] p", "used elsewhere too"),
        ("s = Mul(qk, by_head)", "p = Softmax(s)", "", "does not take its scale"),
    ],
)
def test_what_is_not_attention_is_left_with_a_reason(tmp_path, monkeypatch, scores, weights, outputs, reason):
    monkeypatch.setitem(CONSTANTS, "by_head", np.float32([[[1]], [[-1]]]))
    network = imported(spelled_out(tmp_path, scores, weights, outputs), dims=TOKENS)
    assert "attention" not in kinds(network) and reason in misses(network)


@pytest.mark.parametrize(
    ("inputs", "attrs", "transposes"),
    [
        ("float[batch, tokens, 64] q, float[batch, 9, 32] k, float[batch, 9, 16] v", "is_causal = 1", 0),
        ("float[batch, tokens, 64] q, float[batch, 9, 32] k, float[batch, 9, 32] v, bool[tokens, 9] m", "", 0),
        ("float[2, 4, 5, 16] q, float[2, 4, 9, 16] k, float[2, 4, 9, 16] v, float[2, 1, 5, 9] m", "scale = 0.3", 4),
        ("float[2, 4, 5, 16] q, float[2, 4, 9, 16] k, float[2, 4, 9, 16] v", "", 0),
        ("float[2, 4, 5, 16] q, float[2, 2, 9, 16] k, float[2, 2, 9, 16] v, bool[2, 1, 5, 9] m", "is_causal = 1", 4),
    ],
)
def test_the_onnx_op(tmp_path, inputs, attrs, transposes):
    dynamic = "batch" in inputs
    heads = "q_num_heads = 4, kv_num_heads = 2" if dynamic else ""
    attrs, mask = ", ".join(filter(None, [heads, attrs])), ", m" if inputs.endswith(" m") else ""
    text = f"g ({inputs}) => (float[] y) {{ y = Attention{attrs and f'<{attrs}>'}(q, k, v{mask}) }}"
    path = from_text(tmp_path, text, opset=23 if dynamic else 24)
    validated = pipeline.validate(config_for(path, dims=TOKENS if dynamic else {}))
    network, op = validated.network, the_attention(validated.network).op
    assert (op.causal, op.kv_heads) == ("causal" in attrs, 2 if dynamic or "float[2, 2," in inputs else None)
    assert kinds(network)["transpose"] == transposes
    arrays = validated.samples().draw(network.small_batch(2))
    if mask and arrays["m"].dtype == bool:
        arrays["m"] = noise(arrays["m"].shape) > -0.5
        arrays["m"][..., 1, :] = False
    np.testing.assert_allclose(
        CpuModel(network)(**arrays)["y"], ReferenceEvaluator(str(path)).run(None, arrays)[0], atol=1e-5
    )


class Layer(torch.nn.Module):
    def __init__(self, kind):
        from timm.layers import Attention

        super().__init__()
        self.kind, self.qkv = kind, torch.nn.Linear(32, 96)
        self.mha, self.timm = torch.nn.MultiheadAttention(32, 2), Attention(32, 2)
        self.timm.fused_attn = False

    def forward(self, x, mask):
        if self.kind == "timm":
            return self.timm(x * mask[..., None])
        if self.kind.startswith("mha"):
            x, eager = x.transpose(0, 1), self.kind == "mha_eager"
            return self.mha(x + 1, x, x, key_padding_mask=~mask, need_weights=eager)[0]
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind(0)
        if self.kind == "causal":
            y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            return y.transpose(1, 2).flatten(2) * mask[..., None]
        if self.kind == "rotary":
            q, k = (part + part.roll(8, -1) for part in (q, k[:, :1]))
            return ((q @ k.transpose(2, 3)).masked_fill(~mask[:, None, None], -1e9).softmax(-1) @ v).sum(1)
        return functional.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("kind", "exporter", "wanted", "transposes"),
    [
        ("timm", "torchscript", {"joined": "qkv"}, 0),
        ("sdpa", "torchscript", {"joined": "qkv", "masked_rows": "zero"}, 0),
        ("sdpa", "dynamo", {"joined": "qkv", "masked_rows": "zero"}, 0),
        ("causal", "torchscript", {"joined": "qkv", "causal": True}, 0),
        ("mha", "torchscript", {"joined": "kv", "batch_first": False}, 1),
        ("mha_eager", "torchscript", {"joined": "kv", "batch_first": False}, 1),
        ("rotary", "torchscript", {"joined": "none"}, 6),
    ],
)
def test_pytorchs_exports(tmp_path, kind, exporter, wanted, transposes):
    torch.manual_seed(0)
    inputs = {"x": noise((2, 7, 32)), "mask": np.ones((2, 7), bool)}
    network = imported(from_torch(tmp_path, Layer(kind).eval(), inputs, exporter))
    assert the_attention(network).op.model_dump().items() >= (wanted | {"heads": 2}).items()
    assert kinds(network)["transpose"] == transposes and not misses(network)


def swin_v2_block(folder, channels):
    """Returns an imported block with two heads."""
    from timm.models.swin_transformer_v2 import SwinTransformerV2Block

    torch.manual_seed(0)
    block = SwinTransformerV2Block(channels, (8, 8), 2, window_size=4, shift_size=2).eval()
    torch.nn.init.normal_(block.attn.logit_scale, 2)
    torch.nn.init.ones_(block.norm1.weight)
    return imported(from_torch(folder, block, {"x": noise((2, 8, 8, channels))}))


def test_swin_v2s_cosine_attention_is_window_attention(tmp_path):
    network = swin_v2_block(tmp_path, 32)
    (op,) = [node.op for node in network.nodes if node.is_a("window_attention")]
    assert op.cosine and len({*op.scale}) == 2 and op.shift_size == 2 and not misses(network)


def test_with_other_heads_it_is_attention_that_reads_its_projection_in_place(tmp_path):
    network = swin_v2_block(tmp_path, 24)
    node = the_attention(network)
    assert node.op.cosine and len(node.op.scale) == 2 and not misses(network)
    assert {slot: spec.shape[1:] for slot, spec in node.specs.items()} == {
        "qkv": (16, 72),
        "mask": (1, 16, 16),
        "bias": (2, 16, 16),
    }
