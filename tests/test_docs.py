"""The guides, run as they are written."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import typer

import pipeline
from pipeline.cli import app
from scripts import op_reference
from tests.frontends.models import from_text
from tests.harness import PYTHONPATH, ROOT

PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/*.md"))]
TUTORIAL = "docs/tutorial.md"  # tests/test_tutorial.py runs it
# These take minutes or the network. .ci/run runs the make commands, and tests/test_wheel.py tries the package.
ELSEWHERE = r"make |pip |python -m benchmarks|.*\b(configs|build)/swin"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line and not re.match(ELSEWHERE, line)]


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    return tmp_path


def test_the_op_reference_is_current():
    assert op_reference.PAGE.read_text() == op_reference.render(), "run: python scripts/op_reference.py"


@pytest.mark.parametrize("where", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) and page != TUTORIAL])
def test_a_pages_commands_run_in_order(folder, page, where):
    if page == "docs/custom-ops.md":
        for language, suffix in (("yaml", "yaml"), ("cuda", "cu"), ("python", "py")):
            (folder / f"clamp.{suffix}").write_text(blocks(page, language)[0])
    if page == "docs/onnx.md":
        graph = "g (float[batch, 16] x) => (float[batch, 8] y) { p = MatMul(x, w)  y = Relu(p) }"
        from_text(folder, graph, {"w": (16, 8)})
    python = f"PYTHONPATH={shlex.quote(PYTHONPATH)} {shlex.quote(sys.executable)}"
    program = f'trt-pipeline() {{ {python} -m pipeline "$@"; }}'
    for line in commands(page):
        done = subprocess.run(["bash", "-c", f"{program}; {line}"], cwd=folder, capture_output=True, text=True)
        said = done.stdout + done.stderr
        busy = set(re.findall(r"regression: (\w+)", said)) == {"latency"}  # other tests may share the GPU
        assert done.returncode == int(busy), f"{line}\n{said}"
    verdicts = {json.loads(path.read_text())["verified"] for path in folder.glob("build/**/manifest.json")}
    assert verdicts and verdicts <= ({"gpu"} if where == "gpu" else {"gpu", "simulated"})


@pytest.mark.parametrize("page", PAGES)
def test_what_a_page_mentions_exists(page):
    """In running text too: commands and their options, make's targets, configs, and links with their anchors."""
    text = (ROOT / page).read_text()
    for words, rest in re.findall(r"(?:^|`)trt-pipeline ((?:export )?[a-z][a-z-]*)([^`\n]*)", text, re.M):
        command = typer.main.get_command(app)
        for word in words.split():
            command = command.commands[word]
        assert set(re.findall(r"--[a-z-]+", rest)) <= {name for one in command.params for name in one.opts}, words
    targets = re.search(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text())[1].split()
    assert set(re.findall(r"(?:^|`)make ([a-z]+)", text, re.M)) <= set(targets)
    assert all((ROOT / path).exists() for path in re.findall(r"\bconfigs/[\w/]+\.\w+", text))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], file


@pytest.mark.parametrize("where", ["not gpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_built_in_op_takes_three_files(tmp_path, where):
    for name in ("pipeline", "plugin_src", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    page = (ROOT / "docs/architecture.md").read_text()
    files = re.findall(r"^`(\S+)` [^\n]*\n(?:.+\n)*\n```\w+\n((?s:.*?))```", page, re.M)
    assert len(files) == 3
    for name, text in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-m", where, files[-1][0]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


def test_the_configs_in_the_manual_are_valid(folder):
    first, profiles, with_blocks = blocks("docs/config.md", "yaml")
    for text, ops in ((first, 2), (first + profiles, 2), (with_blocks, 7)):
        (folder / "example.yaml").write_text(text)
        assert len(pipeline.validate(folder / "example.yaml").network.nodes) == ops


@pytest.mark.gpu
def test_the_python_example(folder):
    command = [sys.executable, "-c", blocks("docs/runtime.md", "python")[0]]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": PYTHONPATH}, capture_output=True, text=True
    )
    assert done.stdout == "(2, 8, 16, 16)\n", done.stderr


def test_make_passes_its_variables_on():
    command = ["make", "validate", "CONFIG=configs/ops/split.yaml", "BACKEND=cuda", "SET=dims.batch=3 dims.length=50"]
    done = subprocess.run([*command, f"PYTHON={sys.executable}"], cwd=ROOT, capture_output=True, text=True)
    assert "input x: float16 [3, 50, 96]" in done.stdout, done.stderr
