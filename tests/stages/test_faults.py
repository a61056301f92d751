"""Verification catches each kind of fault, and passes correct engines whatever the seed."""

import numpy as np
import pytest

import pipeline
from pipeline.base.dtypes import numpy_dtype
from pipeline.stages.verifier import Verifier
from tests.harness import Model, dynamic, noise
from tests.swin import small_swin

DIMS = dynamic(n=(1, 8, 40), h=(16, 32, 64), w=(16, 32, 64))


def image_model(ops, weights=None, **extra):
    shapes = {"x": ["n", 4, "h", "w"]}
    return Model(ops, {"x": noise((1, 4, 16, 16))}, weights or {}, "fp16", shapes, DIMS | extra)


def with_tail(y, count, value=0.0):
    flat = y.copy().reshape(-1)
    flat[flat.size - count :] = value
    return flat.reshape(y.shape)


# What a faulty engine would make of the right result.
FAULTS = {
    "whole blocks only": lambda y: with_tail(y, y.size % 256),
    "last four values": lambda y: with_tail(y, 4) if y.size > 100_000 else y,
    "height for width": lambda y: y[..., np.minimum(np.arange(y.shape[3]), y.shape[2] - 1)],
    "first sample for all": lambda y: np.broadcast_to(y[:1], y.shape),
    "samples past 32": lambda y: y[np.arange(len(y)) % 32],
    "last row": lambda y: np.concatenate([y[:, :, :-1], y[:, :, -2:-1]], axis=2),
    "channels swapped": lambda y: y[:, [0, 1, 3, 2]],
    "one NaN": lambda y: with_tail(y, 1, np.nan),
    "one wild value": lambda y: with_tail(y, 1, 5.0),
    "wrong scale": lambda y: y * 1.02,
    "lost bias": lambda y: y - 0.02,
    "saturation": lambda y: y.clip(-2.5, 2.5),
    "8 bits in place of 16": lambda y: np.round(y * 16) / 16,
    "flushed small values": lambda y: np.where(np.abs(y) < 0.15, 0, y),
}


def inject(monkeypatch, fault):
    runner = Verifier._runner

    def faulty(self, *arguments):
        run = runner(self, *arguments)
        return lambda dims, inputs: {name: fault(array) for name, array in run(dims, inputs).items()}

    monkeypatch.setattr(Verifier, "_runner", faulty)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    model = image_model([{"name": "y", "op": "add"}], {"y.y": noise((4, 1, 1), scale=0.1)})
    return model.write(tmp_path_factory.mktemp("plain"), backend="cuda", verify={"mend": False})


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_results_is_caught(plain, tmp_path, monkeypatch, fault):
    inject(monkeypatch, FAULTS[fault])
    with pytest.raises(pipeline.VerificationError, match="differs from the float32 reference in 'y'"):
        pipeline.verify(plain, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_in_an_fp32_engine_are_caught(plain, tmp_path, monkeypatch, dtype):
    assert pipeline.verify(plain, {"precision": "fp32"}, tmp_path / "right").manifest.verified != "no"
    inject(monkeypatch, lambda y: y.astype(numpy_dtype(dtype)).astype("float32"))
    with pytest.raises(pipeline.VerificationError, match=r"the limit is 0\.0001"):
        pipeline.verify(plain, {"precision": "fp32"}, tmp_path / "out")


KERNEL = """
// y = x + the value to its left, with one of several faults.
__global__ void blend(const T* x, T* y, int64_t count, int64_t image, int width, Attrs a) {
  const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (i >= count) return;
  const int64_t at = a.fault == "first" ? i % image : a.fault == "past 32" ? i % (32 * image) : i;
  const bool edge = a.fault == "no edge" ? at == 0 : at % width == 0;
  float value = float(x[at]) + (edge ? 0.f : float(x[at - 1]));
  if (a.fault == "tail" && count > 100000 && i >= count - 4) value = 0;
  if (a.fault == "nan" && i == count / 2) value = NAN;
  if (a.fault == "scale") value *= 1.03f;
  if (a.fault == "saturate") value = fminf(value, 3.5f);
  if (a.fault == "coarse") value = rintf(value * 8) / 8;
  if (a.fault == "stale") value += float(y[i]);
  y[i] = T(value);
}
void launch(const Call& call) {
  const int64_t count = call.x.count();
  const int blocks = call.attrs.fault == "blocks" ? count / 256 : ceil_div(count, 256);
  const int width = call.x.dim(call.attrs.fault == "height" ? 2 : 3);
  const int64_t image = count / call.x.dim(0);
  blend<<<blocks, 256, 0, call.stream>>>(call.x.as<T>(), call.y.as<T>(), count, image, width, call.attrs);
}
"""
REFERENCE = """
import numpy as np
def blend(x, fault):
    return x + np.pad(x, [(0, 0)] * 3 + [(1, 0)])[..., :-1]
"""
KERNEL_FAULTS = [
    "blocks",
    "tail",
    "height",
    "first",
    "past 32",
    "no edge",
    "nan",
    "scale",
    "saturate",
    "coarse",
    "stale",
]


@pytest.fixture(scope="module")
def buried(tmp_path_factory):
    """The kernel's results are averaged, and then pass through an int8 layer."""
    folder = tmp_path_factory.mktemp("buried")
    (folder / "blend.cu").write_text(KERNEL)
    (folder / "blend.py").write_text(REFERENCE)
    declaration = {"source": "blend.cu", "inputs": {"x": {}}, "outputs": {"y": {"shape": "x"}}}
    declaration |= {"attrs": {"fault": {"type": "string", "default": ""}}, "reference": {"numpy": "blend.py:blend"}}
    ops = [
        {"name": "kernel", "op": "blend"},
        {"name": "flat", "op": "reshape", "attrs": {"shape": ["n", 4, "h * w"]}},
        {"name": "pooled", "op": "mean", "attrs": {"axis": 2}},
        {"name": "y", "op": "linear", "precision": "int8"},
    ]
    model = image_model(ops, {"y.weight": noise((16, 4))}, custom_ops={"blend": declaration})
    return model.write(folder, backend="cuda", builder={"tune": False})


@pytest.mark.parametrize("where", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_kernel_passes_without_a_fault(buried, tmp_path, where):
    bundle = pipeline.verify(buried, out=tmp_path / "out")
    assert bundle.manifest.verified != "no" and bundle.report.raised == {}


@pytest.mark.gpu
@pytest.mark.parametrize("fault", KERNEL_FAULTS)
def test_a_faulty_kernel_deep_in_a_network_is_caught(buried, tmp_path, fault):
    with pytest.raises(pipeline.VerificationError, match=r"the kernel of op kernel \(blend, fp16\) differs"):
        pipeline.verify(buried, {"ops.kernel.attrs.fault": fault}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("where", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_correct_engine_passes_on_any_seed(tmp_path, precision, where):
    path, _ = small_swin(tmp_path)
    for seed in range(20 if where == "gpu" else 4):
        settings = {"backend": "cuda", "precision": precision, "verify": {"seed": seed, "mend": False}}
        settings |= {} if seed % 2 else {"calibration.data": None}  # photos and noise in turn
        assert pipeline.verify(path, settings, tmp_path / "out").manifest.verified != "no"
