import json

import numpy as np
import pytest

import pipeline
from pipeline.bundle.bundle import Bundle
from pipeline.runtime.gpu import find_gpu
from tests.frontends.models import config_for, from_text
from tests.harness import Model, cli, dynamic, error_of, needs_rtx, noise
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
    verification = bundle.report.verification
    assert bundle.manifest.verified == verification.mode == mode
    batches = [case.dims["batch"] for case in verification.cases]
    assert batches[:3] == [1, 3, 9] and batches[3:] and set(batches[3:]) <= {5, 7}
    assert all(1e-5 < case.outputs["logits"].relative_error < 5e-3 for case in verification.cases)


@anywhere
def test_a_failure_exits_4_names_the_op_and_keeps_the_last_good_bundle(tmp_path, mode):
    path = overflowing(tmp_path)
    good = pipeline.verify(path, out=tmp_path / "out").manifest
    pinned = ["--set", "ops.grow.precision=fp16"]
    for stages in (["engine"], ["build", "verify"]):
        done = [cli(stage, path, *pinned, "--out", tmp_path / "out") for stage in stages][-1]
        assert done.returncode == 4
        assert "The first op that diverges is grow " in done.stderr and "NaN or infinite" in done.stderr
        assert Bundle.open(tmp_path / "out").manifest == good


@anywhere
def test_a_failed_bundle_is_never_published(tmp_path, mode):
    with pytest.raises(pipeline.VerificationError):
        pipeline.verify(overflowing(tmp_path), {"ops.grow.precision": "fp16"}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_each_output_is_held_to_the_ops_that_feed_it(tmp_path):
    ops = [{"name": "rough", "op": "linear", "precision": "int8"}, {"name": "fine", "op": "linear", "inputs": ["x"]}]
    model = Model(ops, {"x": noise((8, 32))}, {"rough.weight": noise((8, 32)), "fine.weight": noise((8, 32), seed=1)})
    bundle = pipeline.verify(model.write(tmp_path, backend="cuda", outputs=["rough", "fine"]), out=tmp_path / "out")
    (case,) = bundle.report.verification.cases
    assert {name: result.limit for name, result in case.outputs.items()} == {"rough": 0.12, "fine": 1e-4}


@pytest.mark.parametrize(("op", "span", "value"), [("relu", [-2, -1], 0), ("sigmoid", [50, 60], 1)])
def test_a_reference_that_never_varies_proves_nothing(tmp_path, op, span, value):
    path = Model([{"name": "y", "op": op}], {"x": noise((4, 8))}).write(tmp_path, backend="cuda")
    with pytest.raises(pipeline.VerificationError, match=f"every value of 'y' in the float32 reference is {value},"):
        pipeline.verify(path, {"inputs.x.range": span}, tmp_path / "out")


@needs_rtx
def test_nan_from_the_file_itself_is_not_blamed_on_the_import(tmp_path):
    path = config_for(
        from_text(tmp_path, "g (float[2, 8] x) => (float[2, 8] y) { y = Sqrt(x) }"), backend="tensorrt-rtx"
    )
    with pytest.raises(pipeline.VerificationError, match=r"from model\.onnx, itself gives \d+ NaN in 'y'"):
        pipeline.verify(path, out=tmp_path / "out")


@pytest.mark.parametrize("raised", [False, True])
def test_a_published_engine_that_fails_a_later_check_is_no_longer_verified(tmp_path, raised):
    path, out = overflowing(tmp_path), tmp_path / "out"
    settings = {"precision": "fp16" if raised else "fp32"}
    assert bool(pipeline.verify(path, settings, out).report.raised) == raised
    with pytest.raises(pipeline.VerificationError):
        pipeline.verify(path, settings | {"verify.data": wrong_outputs(tmp_path)}, out)
    for _ in range(2):
        assert json.loads((out / "manifest.json").read_text())["verified"] == "failed"
        assert "failed verification" in (out / "report.html").read_text()
        with pytest.raises(pipeline.VerificationError, match="failed its last verification"):
            pipeline.load(out)
        done = cli("export", "triton", out, tmp_path / "models")
        assert done.returncode == 4 and not (tmp_path / "models").exists()
        pipeline.build(path, settings, out, check=False)
    assert pipeline.verify(path, settings, out).manifest.verified == MODE


def wrong_outputs(folder):
    np.savez(folder / "mine.npz", x=noise((4, 8)), shrink=noise((4, 8)))
    return folder / "mine.npz"


def test_the_reference_agrees_with_timm(tmp_path):
    path, forward = small_swin(tmp_path, size=96, window=12, depths=(2, 2), heads=(2, 4))
    image = noise((2, 3, 96, 96))
    np.savez(tmp_path / "in.npz", image=image)
    assert cli("reference", path, "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz").returncode == 0
    assert error_of(np.load(tmp_path / "out.npz")["logits"], forward(image)) < 1e-5
