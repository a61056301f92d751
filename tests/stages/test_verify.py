import json

import numpy as np
import pytest

import pipeline
from pipeline.runtime.gpu import find_gpu
from tests.harness import Model, cli, dynamic, error_of, noise
from tests.swin import small_swin

MODE = "simulated" if isinstance(find_gpu(), str) else "gpu"
anywhere = pytest.mark.parametrize("mode", ["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def only_in_its_mode(request):
    if getattr(request.node, "callspec", None) and request.node.callspec.params.get("mode", MODE) != MODE:
        pytest.skip("a machine with a GPU does not simulate")


def overflowing(folder):
    """`grow` passes 65504, and `shrink` brings the values back."""
    ops = [{"name": name, "op": op} for name, op in (("first", "gelu"), ("grow", "linear"), ("shrink", "linear"))]
    weights = {"grow.weight": np.eye(8) * 6e4, "shrink.weight": np.eye(8) * 1e-3}
    model = Model(ops, {"x": noise((4, 8))}, weights, shapes={"x": ["n", 8]}, extra=dynamic(n=(2, 16, 64)))
    return model.write(folder, backend="cuda")


@anywhere
def test_swin_is_checked_at_min_opt_and_max(tmp_path, mode):
    bundle = pipeline.verify(small_swin(tmp_path)[0], {"backend": "cuda"}, tmp_path / "out")
    verification = bundle.report["verification"]
    assert bundle.manifest["verified"] == verification["mode"] == mode
    assert [case["dims"]["batch"] for case in verification["cases"]] == [1, 3, 9]
    assert all(1e-5 < case["outputs"]["logits"]["relative_error"] < 5e-3 for case in verification["cases"])


@anywhere
def test_a_failure_exits_4_names_the_op_and_keeps_the_last_good_bundle(tmp_path, mode):
    path = overflowing(tmp_path)
    good = pipeline.verify(path, out=tmp_path / "out").manifest
    pinned = ["--set", "ops.grow.precision=fp16"]
    for stages in (["engine"], ["build", "verify"]):
        done = [cli(stage, path, *pinned, "--out", tmp_path / "out") for stage in stages][-1]
        assert done.returncode == 4
        assert "The first op that diverges is grow " in done.stderr and "NaN or infinite" in done.stderr
        assert json.loads((tmp_path / "out/manifest.json").read_text()) == good


@anywhere
def test_a_failed_bundle_is_never_published(tmp_path, mode):
    with pytest.raises(pipeline.VerificationError):
        pipeline.verify(overflowing(tmp_path), {"ops.grow.precision": "fp16"}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_reference_agrees_with_timm(tmp_path):
    path, forward = small_swin(tmp_path, size=96, window=12, depths=(2, 2), heads=(2, 4))
    image = noise((2, 3, 96, 96))
    np.savez(tmp_path / "in.npz", image=image)
    assert cli("reference", path, "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz").returncode == 0
    assert error_of(np.load(tmp_path / "out.npz")["logits"], forward(image)) < 1e-5
