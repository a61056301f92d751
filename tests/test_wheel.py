import os
import subprocess
import sys
import zipfile

import pytest

from tests.classifiers import saved_by_transformers
from tests.harness import ROOT


def test_the_wheel_builds_an_engine_away_from_the_checkout(tmp_path):
    pytest.importorskip("hatchling")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        held = set(wheel.namelist())
    for folder, inside in (("pipeline", ""), ("plugin_src", "pipeline/"), ("configs", "pipeline/")):
        files = [path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts]
        assert {f"{inside}{path.relative_to(ROOT)}" for path in files} <= held
    assert any(name.endswith("licenses/LICENSE") for name in held)

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "TRT_PIPELINE_CACHE": str(tmp_path / "cache")}
    saved_by_transformers(tmp_path / "tuned", "swin")
    for command in (
        ["examples"],
        ["engine", "configs/ops/reverse_roll.yaml", "--set", "backend=cuda"],
        ["init", "tuned"],
        ["reference", "tuned.yaml", "--input", "configs/photos/coffee.jpg"],
    ):
        arguments = [sys.executable, "-m", "pipeline", *command]
        done = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert done.stdout.count("%  kind ") == 5 and "site" not in (tmp_path / "tuned.yaml").read_text()
    records = "".join(path.read_text() for path in (tmp_path / "cache/plugins").glob("*.json"))
    assert "site/pipeline/plugin_src" in records and str(ROOT / "plugin_src") not in records
