import shutil

import numpy as np
import pytest

import pipeline
from pipeline.accuracy import footprint
from pipeline.accuracy.cpu import CpuModel
from pipeline.commands.scaffold import new_op
from tests.harness import Model, cli, dynamic, needs_rtx, noise, one_op
from tests.stages.test_precision import NATIVE, three_layers
from tests.stages.test_verify import overflowing


def test_output_replaces_only_earlier_results(tmp_path):
    path = overflowing(tmp_path)
    np.savez(tmp_path / "in.npz", x=noise((4, 8)))
    (tmp_path / "link.npz").symlink_to("in.npz")
    for name in ("in.npz", "link.npz", "weights.npz", path.name):
        before = (tmp_path / name).read_bytes()
        done = cli("reference", path, "--input", tmp_path / "in.npz", "--output", tmp_path / name)
        assert (
            done.returncode == 2 and "choose another name" in done.stderr and (tmp_path / name).read_bytes() == before
        )
    for output in ("shrink", "first"):
        arguments = ["--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz", "--set", f"outputs=[{output}]"]
        assert cli("reference", path, *arguments).returncode == 0 and np.load(tmp_path / "out.npz").files == [output]


def test_a_build_keeps_the_overrides_that_its_config_extends(tmp_path):
    path, out = overflowing(tmp_path), tmp_path / "out"
    pipeline.verify(path, {"precision": "fp16"}, out)
    overrides = (out / "overrides.yaml").read_text()
    path.write_text(f"extends: out/overrides.yaml\n{path.read_text()}")
    for _ in range(2):
        assert pipeline.verify(path, {"precision": "fp16"}, out).report.raised == {}
        assert (out / "overrides.yaml").read_text() == overrides


@needs_rtx
def test_a_build_keeps_the_calibration_file_that_its_config_names(tmp_path):
    path, out = three_layers(tmp_path), tmp_path / "out"
    pipeline.build(path, NATIVE, out, check=False)
    scales = (out / "calibration.json").read_bytes()
    for precision in ("fp16", "int8"):
        settings = NATIVE | {"precision": precision, "calibration": {"file": out / "calibration.json"}}
        pipeline.build(path, settings, out, check=False).check()
        assert (out / "calibration.json").read_bytes() == scales


def test_a_build_does_not_change_a_file_that_its_config_reads(tmp_path):
    path, out = overflowing(tmp_path), tmp_path / "out"
    pipeline.verify(path, {"precision": "fp16"}, out)
    shutil.copy(path, out / "overrides.yaml")
    shutil.copy(tmp_path / "weights.npz", out)
    with pytest.raises(
        pipeline.InputError, match=r"the config reads .*overrides\.yaml, which the new bundle would change"
    ):
        pipeline.verify(out / "overrides.yaml", {"precision": "fp16", "name": "model"}, out)
    assert (out / "overrides.yaml").read_text() == path.read_text()


def test_editing_a_module_that_a_reference_imports_verifies_again(tmp_path):
    path = new_op("scale", tmp_path)[0]
    (tmp_path / "scale.py").write_text("from scale_helper import reference")
    (tmp_path / "scale_helper.py").write_text("def reference(x, factor): return x * factor")
    assert pipeline.verify(path, out=tmp_path / "out").manifest.verified != "no"
    (tmp_path / "scale_helper.py").write_text("def reference(x, factor): return x[:, :7]  ")
    with pytest.raises(pipeline.InputError, match="returned the shapes"):
        pipeline.verify(path, out=tmp_path / "out")


def test_a_size_that_cannot_fit_is_refused_with_the_dim_to_lower(tmp_path):
    model = one_op("gelu", [noise((1,))], shapes={"x0": ["n", "length"]})
    model.extra = dynamic(n=(1, 2, 4), length=(1, 64, 2**38))
    done = cli("engine", model.write(tmp_path, backend="cuda"), "--out", tmp_path / "out")
    assert done.returncode == 3 and "Traceback" not in done.stderr
    assert f"Lower the max of the dim 'length' from {2**38} to " in done.stderr


@pytest.mark.parametrize(("axis", "largest"), [(1, 2), (0, 64)])
def test_the_cpu_takes_a_batch_in_pieces_unless_its_samples_mix(tmp_path, monkeypatch, axis, largest):
    model = Model([{"name": "y", "op": "softmax", "attrs": {"axis": axis}}], {"x": noise((1, 64))})
    model.shapes, model.extra = {"x": ["n", 64]}, dynamic(n=(8, 16, 64))
    sizes, call = [], CpuModel.__call__
    monkeypatch.setattr(footprint, "PIECE_BYTES", 2 * footprint.CPU_OVERHEAD * 256)
    monkeypatch.setattr(CpuModel, "__call__", lambda self, x: sizes.append(len(x)) or call(self, x=x))
    monkeypatch.setattr("pipeline.stages.flow.trace_errors", lambda _: None)
    pipeline.verify(model.write(tmp_path, backend="cuda"), out=tmp_path / "out")
    assert max(sizes) == largest
