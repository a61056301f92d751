"""The guides, run as they are written."""

import os
import re
import shlex
import subprocess
import sys

import pytest

import pipeline
from scripts import op_reference
from tests.harness import ROOT, cli


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    return tmp_path


def test_the_op_reference_is_current():
    assert op_reference.PAGE.read_text() == op_reference.render(), "run: python scripts/op_reference.py"


@pytest.mark.parametrize("where", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_guide_to_custom_ops(folder, where):
    for language, suffix in (("yaml", "yaml"), ("cuda", "cu"), ("python", "py")):
        (folder / f"clamp.{suffix}").write_text(blocks("docs/custom-ops.md", language)[0])
    for line in "".join(blocks("docs/custom-ops.md", "sh")).splitlines():
        done = cli(*shlex.split(line)[1:], cwd=folder)
        assert done.returncode == 0, done.stderr
    assert ("verified: gpu" if where == "gpu" else "verified: ") in done.stdout and "verified: no" not in done.stdout


def test_the_configs_in_the_manual_are_valid(folder):
    first, profiles, with_blocks = blocks("docs/config.md", "yaml")
    for text, ops in ((first, 2), (first + profiles, 2), (with_blocks, 7)):
        (folder / "example.yaml").write_text(text)
        assert len(pipeline.validate(folder / "example.yaml").network.nodes) == ops


def test_the_command_in_the_guide_to_precision(folder):
    (line,) = blocks("docs/precision.md", "sh")
    done = cli(*shlex.split(line)[1:], "--set", "backend=cuda", cwd=folder)
    assert done.returncode == 0 and "Precisions side by side" in done.stdout


@pytest.mark.gpu
def test_the_python_example(folder):
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", blocks("docs/runtime.md", "python")[0]]
    done = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.stdout == "(2, 8, 16, 16)\n", done.stderr


def test_make_passes_its_variables_on():
    command = ["make", "validate", "CONFIG=configs/ops/split.yaml", "BACKEND=cuda", "SET=dims.batch=3 dims.length=50"]
    done = subprocess.run([*command, f"PYTHON={sys.executable}"], cwd=ROOT, capture_output=True, text=True)
    assert "input x: float16 [3, 50, 96]" in done.stdout, done.stderr
