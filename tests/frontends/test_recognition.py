"""Each pattern is found, and a graph that is nearly the pattern stays as it is. Both give the file's results."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.ops import rolls
from tests.frontends.models import BATCH, config_for, from_text, from_torch, imported, kinds, misses
from tests.harness import noise

WINDOW_OPS = {"window_partition", "window_attention", "reverse_roll"}


@dataclass(eq=False)
class Block(torch.nn.Module):
    """Swin's attention on a map, with a knob for each way to be nearly that."""

    height: int = 8
    width: int = 12
    size: int = 4
    shifts: tuple = (1, 1)
    axes: tuple = (1, 2)
    perm: tuple = (0, 1, 3, 2, 4, 5)
    back_axes: tuple = (1, 2)
    masked: float = -100
    relative: bool = True
    interleaved: bool = False
    softmax_axis: int = -1
    also: str = ""
    """An intermediate result that is an output too."""

    def __post_init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.proj, n = torch.nn.Linear(8, 24), torch.nn.Linear(8, 8), self.size
        y, x = torch.arange(n * n) // n, torch.arange(n * n) % n
        table = torch.randn(2, 2 * n - 1, 2 * n - 1)[:, y[:, None] - y, x[:, None] - x]
        self.bias = table if self.relative else torch.randn(2, n * n, n * n)
        self.padded = [side + -side % n for side in (self.height, self.width)]
        rows, columns = (torch.arange(side) < side - self.shifts[0] for side in self.padded)
        regions = self.cut((2 * rows[:, None] + columns)[None, :, :, None], (0, 1, 3, 2, 4, 5))
        self.mask = (regions != regions.transpose(1, 2))[:, None] * float(self.masked)

    def cut(self, x, perm):
        (height, width), n, channels = self.padded, self.size, x.shape[-1]
        return x.reshape(-1, height // n, n, width // n, n, channels).permute(perm).reshape(-1, n * n, channels)

    def forward(self, x):
        (height, width), n = self.padded, self.size
        x = torch.nn.functional.pad(x, (0, 0, 0, width - self.width, 0, height - self.height))
        rolled = torch.roll(x, [-shift for shift in self.shifts], self.axes)
        qkv = self.qkv(self.cut(rolled, self.perm))
        qkv = qkv.reshape(-1, n * n, 2, 3, 4).transpose(2, 3) if self.interleaved else qkv.reshape(-1, n * n, 3, 2, 4)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        scores = (q @ k.transpose(2, 3) / 3 + self.bias).reshape(-1, len(self.mask), 2, n * n, n * n) + self.mask
        weights = scores.reshape(-1, 2, n * n, n * n).softmax(self.softmax_axis)
        y = self.proj((weights @ v).transpose(1, 2).reshape(-1, n * n, 8))
        merged = y.reshape(-1, height // n, width // n, n, n, 8).transpose(2, 3).reshape(-1, height, width, 8)
        y = torch.roll(merged, self.shifts, self.back_axes)[:, : self.height, : self.width]
        return (y, locals()[self.also]) if self.also else y


def block_file(folder, **knobs):
    block = Block(**knobs)
    outputs = ["y", "other"] if block.also else ["y"]
    return from_torch(folder, block, {"x": noise((2, block.height, block.width, 8))}, outputs=outputs)


@settings(max_examples=12)
@given(st.integers(2, 4), st.integers(5, 12), st.integers(5, 12), st.integers(0, 3))
def test_window_attention_of_any_geometry(tmp_path_factory, size, height, width, shift):
    path = block_file(
        tmp_path_factory.mktemp("block"), size=size, height=height, width=width, shifts=(shift % size,) * 2
    )
    network = imported(path)
    assert kinds(network).keys() == {*WINDOW_OPS, "linear", "reshape"}, misses(network)
    assert {node.op.shift_size for node in network.nodes if node.op.op in WINDOW_OPS} == {shift % size}


@pytest.mark.parametrize(
    ("knobs", "found", "reason"),
    [
        ({"perm": (0, 3, 1, 2, 4, 5)}, {"reverse_roll"}, "its permutation is [0, 3, 1, 2, 4, 5]"),
        ({"axes": (1, 3)}, {"reverse_roll"}, "the roll is over the axes [1, 3]"),
        ({"back_axes": (2, 3)}, WINDOW_OPS - {"reverse_roll"}, "the roll is over the axes [2, 3]"),
        ({"shifts": (1, 2)}, set(), "rolled by different amounts"),
        ({"also": "rolled"}, {"reverse_roll"}, "is an output of the model"),
        ({"also": "merged"}, WINDOW_OPS - {"reverse_roll"}, "is an output of the model"),
        ({"also": "weights"}, WINDOW_OPS - {"window_attention"}, "is an output of the model"),
        ({"also": "k"}, WINDOW_OPS - {"window_attention"}, "is an output of the model"),
        ({"masked": -3}, WINDOW_OPS - {"window_attention"}, "not a relative position bias with Swin's mask"),
        ({"relative": False}, WINDOW_OPS - {"window_attention"}, "not a relative position bias"),
        ({"interleaved": True}, WINDOW_OPS - {"window_attention"}, "q is not cut from the tokens' channels"),
        ({"softmax_axis": 2}, WINDOW_OPS - {"window_attention"}, "the softmax is not over the keys"),
    ],
)
def test_a_near_miss_of_window_attention(tmp_path, knobs, found, reason):
    network = imported(block_file(tmp_path, **knobs))
    assert kinds(network).keys() & WINDOW_OPS == found and reason in misses(network)


def test_verification_does_not_trust_recognition(tmp_path, monkeypatch):
    monkeypatch.setattr(rolls, "WINDOWS", [0, 3, 1, 2, 4, 5])
    config = config_for(block_file(tmp_path, perm=(0, 3, 1, 2, 4, 5)), backend="tensorrt-rtx")
    pytest.importorskip("tensorrt_rtx")
    with pytest.raises(pipeline.VerificationError, match="differs from the file in 'y' even in float32"):
        pipeline.verify(config, out=tmp_path / "out")
    assert pipeline.verify(config, {"builder.recognize": False}, tmp_path / "out").manifest.verified != "no"


class Merging(torch.nn.Module):
    def __init__(self, corners):
        super().__init__()
        self.corners = corners

    def forward(self, x):
        return torch.cat([x[:, row::2, column::2] for row, column in self.corners], -1)


@pytest.mark.parametrize(("second", "third", "found"), [((1, 0), (0, 1), 1), ((0, 1), (1, 0), 0)])
def test_patch_merging_with_dynamic_sides(tmp_path, second, third, found):
    axes = {0: "batch", 1: "height", 2: "width"}
    path = from_torch(tmp_path, Merging([(0, 0), second, third, (1, 1)]), {"x": noise((2, 4, 6, 3))}, axes=axes)
    side = {"min": 2, "opt": 4, "max": 10, "multiple_of": 2}
    network = imported(path, dims=BATCH | {"height": side, "width": side | {"opt": 6}})
    assert kinds(network)["patch_merging"] == found and bool(misses(network)) != found


LAYER_NORM = """g (float[batch, 6, 6] x) => (float[] y{more}) {{
    mean = ReduceMean<axes = [{axis}]>(x)
    centred = Sub(x, mean)
    square = Pow(centred, power)
    variance = ReduceMean<axes = [-1]>(square)
    shifted = Add(variance, epsilon)
    deviation = Sqrt(shifted)
    unit = Div(centred, deviation)
    scaled = Mul(weight, unit)
    y = Add(scaled, bias)
}}"""


@pytest.mark.parametrize(
    ("axis", "power", "more", "reason"),
    [
        (-1, 2, "", ""),
        (2, 2, "", ""),
        (1, 2, "", "last axis"),
        (-1, 4, "", "power"),
        (-1, 2, ", float[] centred", "elsewhere"),
    ],
)
def test_layer_norm_in_pieces(tmp_path, axis, power, more, reason):
    weights = {"power": noise(()) * 0 + power, "epsilon": noise(()) * 0 + 1e-12, "weight": (6,), "bias": (6,)}
    network = imported(from_text(tmp_path, LAYER_NORM.format(axis=axis, more=more), weights, opset=13))
    if reason:
        assert not kinds(network)["layer_norm"] and reason in misses(network)
    else:
        (node,) = network.nodes
        assert node.op.epsilon == pytest.approx(1e-12, rel=1e-6, abs=0) and len(node.sources) == 9


@pytest.mark.parametrize("root", [2**0.5, 1.4])
@pytest.mark.parametrize(
    "ending",
    ["p = Mul(x, gate) y = Mul(p, half)", "p = Mul(half, gate) y = Mul(x, p)", "p = Mul(x, half) y = Mul(gate, p)"],
)
def test_gelu_in_pieces(tmp_path, root, ending):
    text = f"""g (float[batch, 6] x) => (float[] y)
        <float root = {{{root}}}, float one = {{1}}, float half = {{0.5}}> {{
        scaled = Div(x, root) erf = Erf(scaled) gate = Add(one, erf) {ending} }}"""
    network = imported(from_text(tmp_path, text))
    assert (
        (kinds(network) == {"gelu": 1}) if root != 1.4 else (kinds(network)["Erf"] and "constants" in misses(network))
    )


@pytest.mark.parametrize(
    ("body", "bias", "expected"),
    [
        ("p = MatMul(x, w) y = Add(b, p)", (1, 4), {"linear": 1}),
        ("p = MatMul(x, w) y = Add(p, b)", (4, 1), {"linear": 1, "add": 1}),
        ("p = MatMul(x, w) q = Add(p, b) y = Mul(p, q)", (4,), {"linear": 1, "add": 1, "mul": 1}),
        ("y = Gemm<alpha = 2.0, beta = 3.0, transB = 1>(x, w, b)", (4,), {"linear": 1}),
        ("y = Gemm<transA = 1>(x, w, b)", (4,), {"transpose": 1, "linear": 1}),
        ("y = Gemm(x, w, b)", (4, 4), {"linear": 1, "add": 1}),
    ],
)
def test_linear_layers(tmp_path, body, bias, expected):
    path = from_text(tmp_path, f"g (float[4, 4] x) => (float[] y) {{ {body} }}", {"w": (4, 4), "b": bias})
    assert kinds(imported(path)) == expected


@pytest.mark.parametrize(
    ("perm", "stride", "found"), [("0, 2, 3, 1", 2, 1), ("0, 3, 2, 1", 2, 0), ("0, 2, 3, 1", 1, 0)]
)
def test_patch_embedding(tmp_path, perm, stride, found):
    text = f"""g (float[batch, 3, 4, 4] x) => (float[] y) {{
        map = Conv<strides = [{stride}, {stride}]>(x, w) y = Transpose<perm = [{perm}]>(map) }}"""
    assert kinds(imported(from_text(tmp_path, text, {"w": (5, 3, 2, 2)})))["patch_embed"] == found


@pytest.mark.parametrize("match", ["softmax", "Softmax", "matmul", "attention"])
def test_an_override_for_a_part_of_attention_goes_to_the_whole(tmp_path, match):
    text = """g (float[batch, 2, 5, 16] x) => (float[] y) {
        k = Transpose<perm=[0, 1, 3, 2]>(x)  s = MatMul(x, k)  p = Softmax(s)  o = MatMul(p, x)  y = Tanh(o) }"""
    network = imported(from_text(tmp_path, text), precision="fp16", overrides=[{"match": match, "precision": "fp32"}])
    precisions = {node.op.op: node.precision for node in network.nodes}
    assert (precisions["attention"], precisions["Tanh"]) == ("fp32", "fp16")
