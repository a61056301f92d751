"""What scripts see: JSON, plain text and exit codes."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.runtime.gpu import find_gpu
from tests.harness import ROOT, cli, noise, one_op


@pytest.fixture
def config(tmp_path):
    return one_op("gelu", [noise((2, 8))]).write(tmp_path, backend="cuda")


def test_json_is_all_that_standard_output_holds(config, tmp_path):
    def result(*command):
        done = cli(*command, config, "--json", cwd=tmp_path)
        assert done.returncode == 0 and done.stderr, done.stderr
        return json.loads(done.stdout)

    assert result("validate")["outputs"]["y"]["shape"] == [2, 8]
    assert [Path(path).exists() for path in result("compile")["plugins"]] == [True]
    folder = tmp_path / "build/model"
    assert result("engine") == {"bundle": str(folder), **json.loads((folder / "report.json").read_text())}
    assert result("compare", "--precision", "fp32")["reports"]["fp32"]["verification"]["cases"]


def test_a_failure_is_json_too(config):
    done = cli("engine", config, "--set", "precision=fp17", "--json")
    error = json.loads(done.stdout)["error"]
    assert (done.returncode, error["exit_code"], error["kind"]) == (2, 2, "ConfigError") and "fp17" in done.stderr
    assert [(problem["file"], problem["key"]) for problem in error["problems"]] == [("--set", "precision")]


def test_output_is_plain_unless_it_goes_to_a_terminal(config, tmp_path):
    for command in (["engine", config], ["--help"], ["engine", "--nonsense"]):
        done = cli(*command, cwd=tmp_path, NO_COLOR="", FORCE_COLOR="1", GITHUB_ACTIONS="true")
        text = done.stdout + done.stderr
        assert text and text.isascii() and "\x1b" not in text and " \n" not in text
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "pipeline", "engine", config, "--out", tmp_path / "build/model"]
    subprocess.run(command, cwd=ROOT, stdout=terminal, env=os.environ | {"TERM": "xterm", "NO_COLOR": ""}, check=True)
    assert b"\x1b[1m" in os.read(reader, 1 << 16)
    os.close(reader), os.close(terminal)


@pytest.mark.parametrize("where", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_doctor_says_what_works(where):
    done = cli("doctor", "--json")
    result, has_gpu = json.loads(done.stdout), not isinstance(find_gpu(), str)
    checks = {check["name"]: check for check in result["checks"]}
    assert done.returncode == 0 and checks["nvcc"]["found"].startswith("13.") and checks["GPU"]["ok"] == has_gpu
    assert result["backends"]["cuda"]["builds"] and result["backends"]["cuda"]["runs"] == has_gpu
    assert all(check["ok"] or check["fix"] for check in checks.values()) and (where == "here" or checks["driver"]["ok"])


def test_doctor_says_what_to_do(config):
    done = cli("doctor", NVCC="/nowhere/nvcc", TRT_PIPELINE_CACHE=str(config))
    assert "pip install 'cuda-toolkit" in done.stdout and "Set TRT_PIPELINE_CACHE" in done.stdout
    assert "back end cuda: cannot build here: it needs nvcc" in done.stdout


def test_examples_never_overwrites(tmp_path):
    assert cli("examples", cwd=tmp_path).returncode == 0
    assert cli("validate", "configs/ops/deformable_block.yaml", cwd=tmp_path).returncode == 0
    assert "wrote 0 files" in cli("examples", cwd=tmp_path).stdout
    (tmp_path / "configs/swin.yaml").write_text("mine")
    done = cli("examples", cwd=tmp_path)
    assert done.returncode == 2 and "swin.yaml already exists" in done.stderr
    assert (tmp_path / "configs/swin.yaml").read_text() == "mine"


@pytest.mark.parametrize("text", ["", "a: 1\na: 2\n", "inputs:\n\tx: 1\n", "extends: bad.yaml\n"])
def test_a_bad_file_exits_with_2_and_no_traceback(tmp_path, text):
    (tmp_path / "bad.yaml").write_text(text)
    done = cli("engine", "bad.yaml", cwd=tmp_path)
    assert done.returncode == 2 and done.stderr.startswith("error: bad.yaml:") and done.stderr.count("\n") == 1
