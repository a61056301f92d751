"""Calibration files that the released version wrote still give its results."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.ops import built_in_ops
from pipeline.stages.compile import calibrated
from tests.harness import lower


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parent / "released", tmp_path / "released")


def simulated(folder, name, overrides=None):
    validated = pipeline.validate(folder / f"{name}.yaml", overrides)
    network, _ = calibrated(validated, lower(validated.network, "tensorrt-rtx"))
    return CpuModel(network)(x=np.load(folder / "data.npz")["x"])["y"]


@pytest.mark.parametrize("with_data", [False, True])
@pytest.mark.parametrize("name", ["ops", "imported"])
def test_its_thresholds_are_kept(folder, name, with_data, caplog):
    caplog.set_level("INFO", "pipeline")
    before = json.loads((folder / f"{name}.json").read_text())["thresholds"]
    for _ in range(2):
        found = simulated(folder, name, {"calibration.data": folder / "data.npz"} if with_data else {})
        np.testing.assert_allclose(found, np.load(folder / "results.npz")[name], rtol=2e-3)
    assert json.loads((folder / f"{name}.json").read_text())["thresholds"] == before and "calibrated" not in caplog.text


def test_it_fits_an_op_that_has_gained_an_attribute(folder):
    validated = pipeline.validate(folder / "windows.yaml")
    _, stored = calibrated(validated, lower(validated.network, "tensorrt-rtx"))
    assert stored["thresholds"] == json.loads((folder / "windows.json").read_text())["thresholds"]
    with pytest.raises(pipeline.InputError, match="has none for this model"):
        simulated(folder, "windows", {"ops.y.attrs.cosine": True})


def test_it_is_not_used_for_other_weights(folder):
    np.savez(folder / "weights.npz", **{name: 2 * value for name, value in np.load(folder / "weights.npz").items()})
    with pytest.raises(pipeline.InputError, match="has none for this model"):
        simulated(folder, "ops")


def test_each_released_op_keeps_the_names_that_go_into_the_digest(folder):
    """A new attribute belongs in `added_attrs`."""
    for op, names in json.loads((folder / "attrs.json").read_text()).items():
        kind = built_in_ops()[op]
        assert [kind.__name__, *(name for name in kind.model_fields if name not in kind.added_attrs)] == names
