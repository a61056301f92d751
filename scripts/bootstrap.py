"""Prints the path of a Python that has the project's packages and the given extras, and makes .venv if none does.

It uses the standard library alone, as nothing is installed yet.
"""

import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
# What a Python must have to be used as it is. The tests skip what needs the rest of their extra.
MODULES = {
    "base": "cuda.bindings cuda.pathfinder cutlass_library filelock huggingface_hub jinja2 ml_dtypes numpy onnx "
    "onnx_ir onnxruntime onnxscript PIL pydantic rich safetensors typer yaml",
    "bench": "timm torch torchvision transformers",
    "test": "hypothesis pytest timm torch torchvision transformers xdist",
    "lint": "clang_format importlinter mypy ruff",
}


def say(message: str) -> None:
    print(f"setup    {message}", file=sys.stderr)


def importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def is_complete(extras: list[str]) -> bool:
    return all(importable(module) for extra in ["base", *extras] for module in MODULES[extra].split())


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout if shutil.which(command[0]) else ""


def install(extras: list[str]) -> bool:
    say(f"installing the project with {', '.join(extras)} into {VENV}")
    command = [str(VENV / "bin/python"), "-m", "pip", "install", "--quiet", "--editable", f".[{','.join(extras)}]"]
    return subprocess.run(command, cwd=ROOT, stdout=sys.stderr).returncode == 0


def prepare(extras: list[str]) -> None:
    """A stamp for each extra records the pyproject.toml that it was installed from."""
    version = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()

    def stale(extra: str) -> bool:
        stamp = VENV / f".installed-{extra}"
        return not stamp.exists() or stamp.read_text() != version

    if not (VENV / "bin/pip").exists():
        venv.create(VENV, with_pip=True)
    has_nvcc = "release 13." in output_of(os.environ.get("NVCC", "nvcc"), "--version")
    missing = list(filter(stale, ["rtx", *extras, *([] if has_nvcc else ["nvcc"])]))
    if missing and not install(missing):
        probe = [str(VENV / "bin/python"), __file__, "--check", *extras]
        if subprocess.run(probe).returncode:
            sys.exit("error: pip could not install the packages; see its message above")
        say("pip failed, so the packages that are already there will be used")
        return
    if stale("tensorrt") and "GPU" in output_of("nvidia-smi", "-L"):
        missing.append("tensorrt")
        if not install(["tensorrt"]):
            say("standard TensorRT could not be installed, so the other back ends will be used")
    for extra in missing:
        (VENV / f".installed-{extra}").write_text(version)


def main(extras: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before the project's own requirement is checked)
        sys.exit("error: Python 3.11 or later is needed. Name one with: make PYTHON=python3.11")
    if is_complete(extras):
        print(sys.executable)
        return
    VENV.mkdir(exist_ok=True)
    with (VENV / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        prepare(extras)
    print(VENV / "bin/python")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--check"]:
        sys.exit(not is_complete(sys.argv[2:]))
    main(sys.argv[1:])
