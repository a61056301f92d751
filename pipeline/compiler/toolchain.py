"""Finds nvcc and the libraries that kernels use, and runs it."""

import errno
import functools
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cuda import pathfinder

from pipeline.base.errors import InputError, MachineError, PipelineError
from pipeline.base.targets import Target
from pipeline.compiler.units import PLUGIN_SRC, Unit

INSTALL = "pip install 'cuda-toolkit[nvcc,cccl]==13.0.*'"
LEAST_FREE_BYTES = 32 << 20
"""If a compile fails with less than this free, the error blames the full disk."""
_FLAGS = ["-std=c++17", "-O3", "-shared", "-lineinfo", "--expt-relaxed-constexpr", "-diag-suppress=128,177"]
_HOST_FLAGS = ["-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing", "-Xlinker=--exclude-libs=ALL"]


@dataclass(frozen=True)
class Toolchain:
    nvcc: str
    version: str
    host_version: str


def _version(*command: str) -> str:
    try:
        return subprocess.run([*command, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


@functools.cache
def find_toolchain() -> Toolchain:
    """Returns $NVCC if it is set; or else the first CUDA 13 nvcc on the PATH, in NVIDIA's wheels or in $CUDA_HOME."""
    chosen = os.environ.get("NVCC")
    candidates = [chosen] if chosen else [shutil.which("nvcc"), pathfinder.find_nvidia_binary_utility("nvcc")]
    seen = []
    for nvcc in filter(None, candidates):
        release = re.search(r"\bV(\d+\.\d+\.\d+)", _version(nvcc))
        if release and release[1].startswith("13."):
            if not (host := _version(os.environ.get("NVCC_CCBIN", "g++"))):
                raise MachineError("nvcc needs a C++ compiler, and g++ was not found. Install it, or set NVCC_CCBIN")
            return Toolchain(nvcc, release[1], host.splitlines()[0])
        seen.append(f" ({nvcc} is {release[1] if release else 'not usable'})")
    raise MachineError(f"plugins need nvcc from CUDA 13, and none was found{''.join(seen)}. Run: {INSTALL}")


@functools.cache
def _library_flags(library: str) -> list[str]:
    if library == "cutlass":
        package = importlib.util.find_spec("cutlass_library")
        if not (package and package.origin):
            raise MachineError("the Hopper kernels need CUTLASS's headers. Run: pip install 'nvidia-cutlass==4.2.*'")
        return ["-isystem", str(Path(package.origin).parent / "source" / "include")]
    headers = pathfinder.find_nvidia_header_directory("cublas")
    if not headers:
        raise MachineError("cuBLASLt's headers were not found. Run: pip install 'nvidia-cublas==13.*'")
    folders = [Path(headers).parent / name for name in ("lib", "lib64", f"lib/{os.uname().machine}-linux-gnu")]
    # After nvcc's own headers, as a wheel's folder may hold those of another CUDA release.
    return [f"-Xcompiler=-idirafter{headers}", *(f"-L{folder}" for folder in folders), "-l:libcublasLt.so.13"]


def flags(unit: Unit, target: Target) -> list[str]:
    wgmma = "cutlass" in unit.libraries and target.wgmma
    names = [f"{number}a" if wgmma and number == 90 else str(number) for number in target.architectures]
    libraries = [library for library in unit.libraries if wgmma or library != "cutlass"]
    return [
        *_FLAGS,
        *_HOST_FLAGS,
        "-DNDEBUG",
        f"-DPIPELINE_HOPPER={int(wgmma)}",
        *(f"-gencode=arch=compute_{name},code=sm_{name}" for name in names),
        *(flag for library in libraries for flag in _library_flags(library)),
    ]


def compile_unit(toolchain: Toolchain, unit: Unit, options: list[str], folder: Path) -> tuple[Path, list[Path]]:
    """Compiles a kernel between the plugin headers, and returns what `run_nvcc` does."""
    parts = [
        '#include "common/plugin.cuh"',
        unit.preamble,
        '#include "kernel_source.cu"',
        '#include "common/exports.cuh"',
    ]
    (folder / "plugin.cu").write_text("\n".join(parts) + "\n")
    links = {"builtin": PLUGIN_SRC, "source": unit.source.parent, "kernel_source.cu": unit.source}
    return run_nvcc(toolchain, unit.source, links, ["plugin.cu", "-Isource", "-Ibuiltin", *options], folder)


def run_nvcc(
    toolchain: Toolchain, source: Path, links: Mapping[str, Path], arguments: list[str], folder: Path
) -> tuple[Path, list[Path]]:
    """Compiles in `folder`, and writes nowhere else. Returns the library, and every outside file that went into it."""
    # nvcc hands its arguments to a shell, so paths that users choose go in as links.
    for name, path in links.items():
        (folder / name).symlink_to(path.absolute())
    wheel_libraries = Path(toolchain.nvcc).parents[1] / "lib" if Path(toolchain.nvcc).is_absolute() else "."
    done = subprocess.run(
        [toolchain.nvcc, "-o", "plugin.so", "-MD", "-MF", "plugin.d", f"-L{wheel_libraries}", *arguments],
        cwd=folder,
        env=os.environ | {"TMPDIR": "."},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        output = (done.stdout + done.stderr).replace("kernel_source.cu", str(source)).strip()
        # Not all of nvcc's tools say why they could not write.
        said = any(os.strerror(code) in output for code in (errno.ENOSPC, errno.EDQUOT))
        if said or shutil.disk_usage(folder).free < LEAST_FREE_BYTES:
            raise MachineError(
                f"the disk that holds the cache is full, so nvcc could not compile {source}. "
                f"Free some space, or set TRT_PIPELINE_CACHE to another folder.\n{output}"
            )
        kind = PipelineError if source.is_relative_to(PLUGIN_SRC) else InputError
        raise kind(f"nvcc could not compile {source}:\n{output}")
    rule = (folder / "plugin.d").read_text().partition(":")[2].replace("\\\n", " ")
    listed = {(folder / name.replace("\\ ", " ")).resolve() for name in re.findall(r"(?:\\ |\S)+", rule)}
    return folder / "plugin.so", sorted(path for path in listed if not path.is_relative_to(folder.resolve()))
