import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.commands.scaffold import new_op
from pipeline.config.custom import DTYPE_FORMATS, parse_combination
from pipeline.runtime.engine import UnverifiedWarning
from tests.harness import ROOT, Model, cli, error_of, noise

EXAMPLES = ROOT / "configs/custom"


@pytest.fixture
def scale(tmp_path):
    return new_op("scale", tmp_path)[0]


def test_new_op_builds_and_verifies_as_it_is(tmp_path):
    assert cli("new-op", "twice", cwd=tmp_path).returncode == 0
    done = cli("engine", "twice.yaml", cwd=tmp_path)
    assert done.returncode == 0 and "verified: no" not in done.stdout
    again = cli("new-op", "twice", cwd=tmp_path)
    assert again.returncode == 2 and "already exists" in again.stderr


def test_validate_neither_compiles_nor_runs_the_users_code(scale, tmp_path):
    (tmp_path / "scale.cu").write_text("not CUDA")
    (tmp_path / "scale.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert len(pipeline.validate(scale).network.nodes) == 1 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"formats": ["float16"]}, "has 1 entries, but the op has 2"),
        ({"formats": ["float16:CHW4+float16"]}, "no float16:CHW4"),
        ({"formats": ["int32:HWC8+float16"]}, "int32 takes LINEAR"),
        ({"formats": ["flot16+float16"]}, "did you mean 'float16'"),
        ({"formats": ["int32+int32"]}, "takes int32, but its inputs are floating"),
        ({"formats": ["float16:HWC8+float16"]}, "too few axes for HWC8"),
        ({"outputs.y.shape": ["x[5]"]}, r"cannot compute 'x\[5\]'"),
        ({"outputs.y.shape": ["x[1] - 1024"]}, r"would be \[0\]"),
        ({"outputs.y.shape": "z"}, "'z' is not an input"),
        ({"inputs.x.shape": ["n", 512]}, r"must be \[batch, 512\], but is \[batch, 1024\]"),
        ({"attrs.factor": "int", "attrs.mode": "string"}, "'mode' is missing"),
        ({"attrs.factor.default": "high"}, "found 'high'"),
        ({"attrs.float": "int"}, "reserved"),
        ({"attrs.a;b": "int"}, "letters, digits"),
        ({"source": "gone.cu"}, "there is no file"),
    ],
)
def test_a_bad_declaration_is_refused(scale, change, message):
    with pytest.raises(pipeline.ConfigError, match=message):
        pipeline.validate(scale, {f"custom_ops.scale.{key}": value for key, value in change.items()})


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["Float16", "int8", ":", "+", "hwc8", "CHW4", " ", "x"]), max_size=8).map("".join))
def test_a_format_string_parses_to_valid_pairs_or_is_refused(text):
    with contextlib.suppress(ValueError):
        assert all(layout in DTYPE_FORMATS[dtype] for dtype, layout in parse_combination(text, 2))


def test_the_cuda_back_end_supplies_two_formats():
    other = "float16:CHW2+float16:CHW2"
    path, key = EXAMPLES / "pixel_norm.yaml", "custom_ops.pixel_norm.formats"
    with pytest.raises(pipeline.ConfigError, match="supplies only LINEAR and HWC8, but pixel_norm needs CHW2"):
        pipeline.validate(path, {"backend": "cuda", key: [other]})
    network = pipeline.compile(path, {"backend": "cuda", key: [other, "FLOAT16:hwc8 + float16:HWC8"]}).network
    assert [node.result.spec.format for node in network.nodes] == ["HWC8", "HWC8", "LINEAR"]


def test_without_a_reference_the_op_is_reported_unverified(scale, tmp_path):
    ops = [{"name": "a", "op": "relu"}, {"name": "b", "op": "scale"}, {"name": "y", "op": "gelu"}]
    settings = {"custom_ops.scale.reference": None, "ops": ops, "outputs": ["a", "y"], "backend": "cuda"}
    bundle = pipeline.build(scale, settings, tmp_path / "out")
    assert bundle.manifest.verified == "no" and bundle.report.verification.unverified_ops == ["b"]
    assert "unverified, for want of a reference: b" in (bundle.path / "report.html").read_text()


def test_a_reference_of_the_wrong_shape_is_an_error(scale, tmp_path):
    (tmp_path / "scale.py").write_text("def reference(x, factor): return x[0]")
    with pytest.raises(pipeline.InputError, match=r"returned the shapes \[\[1024\]\]"):
        pipeline.reference(scale, {"x": noise((2, 1024))})


@pytest.mark.gpu
def test_a_wrong_kernel_fails_verification_and_an_unchecked_one_warns(scale, tmp_path):
    source = tmp_path / "scale.cu"
    source.write_text(source.read_text().replace("x[i]", "x[i % 1024]"))  # only the first of a batch is right
    with pytest.raises(pipeline.VerificationError, match="The first op that diverges is y "):
        pipeline.build(scale, {"backend": "cuda"}, tmp_path / "out")
    with pytest.warns(UnverifiedWarning):
        pipeline.load(pipeline.build(scale, {"backend": "cuda", "custom_ops.scale.reference": None}, tmp_path / "out"))


@pytest.mark.gpu
def test_in_place_leaves_an_input_that_is_still_needed(tmp_path):
    ops = [
        {"name": "a", "op": "pixel_norm", "attrs": {"epsilon": 4}},
        {"name": "b", "op": "pixel_norm", "attrs": {"epsilon": 9}},
        {"name": "c", "op": "pixel_norm", "inputs": ["a"]},
        {"name": "normed", "op": "add", "inputs": ["b", "c"]},
    ]
    bundle = pipeline.verify(EXAMPLES / "pixel_norm.yaml", {"ops": ops, "backend": "cuda"}, tmp_path / "out")
    x = noise((2, 20, 7, 9), "fp16")

    def norm(array, epsilon):
        return array / np.sqrt((array.astype(float) ** 2).mean(1, keepdims=True) + epsilon)

    assert error_of(pipeline.load(bundle)(features=x)["normed"], norm(norm(x, 4), 9) + norm(norm(x, 4), 1e-4)) < 2e-3


ECHO = """
__global__ void echo(float* y, Attrs a) {
  const float values[] = {float(a.flag), float(a.small), float(a.large >> 33), a.real, float(a.text == "\\"; é //"),
                          float(a.ints[1]), float(a.longs[9] >> 33), a.reals[0], float(a.texts[1] == "b"),
                          float(a.texts.size), float(a.rows)};
  y[threadIdx.x] = values[threadIdx.x];
}
void launch(const Call& call) { echo<<<1, 11, 0, call.stream>>>(call.y.as<y_type>(), call.attrs); }
"""


@pytest.mark.gpu
def test_every_type_of_attribute_reaches_the_kernel(tmp_path):
    (tmp_path / "echo.cu").write_text(ECHO)
    attrs = {
        "flag": ("bool", True),
        "small": ("int", -2),
        "text": ("string", '"; é //'),
        "large": ("int64", 3 << 33),
        "real": ("float", 0.5),
        "ints": ("ints", [4, 5]),
        "longs": ("int64s", [i << 33 for i in range(10)]),
        "reals": ("floats", [1.5]),
        "texts": ("strings", ["a" * 40, "b", ""]),
        "rows": ("int64", "2 * n"),
    }
    declaration = {
        "source": str(tmp_path / "echo.cu"),
        "inputs": {"x": {}},
        "attrs": {name: kind for name, (kind, _) in attrs.items()},
        "outputs": {"y": {"dtype": "float32", "shape": [11]}},
    }
    ops = [{"name": "y", "op": "echo", "attrs": {name: value for name, (_, value) in attrs.items()}}]
    extra = {"custom_ops": {"echo": declaration}, "dims": {"n": {"min": 1, "opt": 2, "max": 9}}}
    Model(ops, {"x": noise((7,))}, shapes={"x": ["n"]}, extra=extra).check(
        "plugin", [1, -2, 3, 0.5, 1, 5, 9, 1.5, 1, 3, 14]
    )
