"""Compiles the example of the C interface, with the toolchain that compiles the plugins."""

import subprocess
from pathlib import Path

from cuda import pathfinder

from pipeline.compiler.toolchain import find_toolchain
from pipeline.serving.c_export import EXAMPLE_ARGUMENTS


def compile_example(folder: Path) -> Path:
    """Returns the example of an exported folder, linked so that the plugins find the cuBLASLt that Python uses."""
    nvcc = find_toolchain().nvcc
    blas = pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path
    # A library that is already loaded satisfies the plugins, so the example needs no LD_LIBRARY_PATH.
    linking = [f"-L{Path(nvcc).parents[1] / 'lib'}", f"-Xlinker=--no-as-needed,{blas},-rpath,{Path(blas).parent}"]
    subprocess.run([nvcc, *EXAMPLE_ARGUMENTS, *linking], cwd=folder, check=True)
    return folder / "example"
