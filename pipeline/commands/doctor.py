"""`doctor`: looks for each tool in the way that a build does, and says how to get those that are missing."""

import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from cuda.bindings import driver as cu

from pipeline import __version__
from pipeline.backends.selection import BACKENDS
from pipeline.base.errors import MachineError
from pipeline.base.files import cache_dir
from pipeline.base.targets import DEFAULT_TARGET
from pipeline.compiler.adapter import find_headers
from pipeline.compiler.toolchain import find_toolchain, flags
from pipeline.compiler.units import Unit
from pipeline.config.schema import Architecture
from pipeline.runtime import editions
from pipeline.runtime.gpu import Gpu, find_gpu, ok

ROOM_BYTES = 1 << 30


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    found: str
    fix: str = ""


@dataclass(frozen=True)
class Ability:
    builds: bool
    runs: bool
    reason: str | None

    def __str__(self) -> str:
        if self.runs:
            return "builds and runs"
        return f"{'builds, but does not run' if self.builds else 'cannot build'} here: {self.reason}"


def _probed(name: str, probe: Callable[[], str]) -> Finding:
    """Runs a probe. If it fails, the first sentence of its error is the finding, and the rest is the fix."""
    try:
        return Finding(name, True, probe())
    except MachineError as error:
        return Finding(name, False, *str(error).split(". ", 1))


def _driver() -> str:
    fix = "Install NVIDIA's driver, release 580 or later; in a container, pass --gpus all"
    try:
        version = ok(cu.cuDriverGetVersion())
    except RuntimeError:
        raise MachineError(f"not installed. {fix}") from None
    found = f"for CUDA {version // 1000}.{version % 1000 // 10}"
    if version < 13000:
        raise MachineError(f"{found}. {fix}")
    return found


def _gpu(gpu: Gpu | str) -> str:
    if isinstance(gpu, str):
        raise MachineError(
            f"{gpu}. Check nvidia-smi and CUDA_VISIBLE_DEVICES. Without one, builds are checked on the CPU"
        )
    found = f"{gpu.name}, sm_{gpu.architecture}"
    if f"sm_{gpu.architecture}" not in get_args(Architecture):
        raise MachineError(f"{found}. The kernels are made for {', '.join(get_args(Architecture))}; try impl: native")
    return found


def _nvcc() -> str:
    toolchain = find_toolchain()
    return f"{toolchain.version} at {toolchain.nvcc}, with {toolchain.host_version}"


def _library(name: str) -> str:
    flags(Unit(name, Path(), "", (name,)), DEFAULT_TARGET)
    return "headers found"


def _edition(backend: str) -> str:
    if not (version := editions.installed_version(backend)):
        raise MachineError(f"not installed. For the {backend} back end, run: {editions.INSTALL[backend]}")
    editions.load(backend)
    return version


def _headers() -> str:
    if isinstance(headers := find_headers(), str):
        raise MachineError(f"{headers}. Only serving plugins without Python needs them")
    return f"{'.'.join(map(str, headers.version))} in {headers.folder}"


def _cache() -> str:
    fix = "Set TRT_PIPELINE_CACHE to another folder"
    try:
        folder = cache_dir("")
    except OSError as error:
        raise MachineError(f"{error}. {fix}") from None
    if not os.access(folder, os.W_OK):
        raise MachineError(f"{folder} cannot be written to. {fix}")
    free = shutil.disk_usage(folder).free
    found = f"{folder}, with {free / 2**30:,.1f} GiB free"
    if free < ROOM_BYTES:
        raise MachineError(f"{found}. {fix}, or free some space")
    return found


def examine() -> tuple[list[Finding], dict[str, Ability]]:
    """Returns a finding for each part of the machine, and what each back end can do with them."""
    gpu = find_gpu()
    probes: dict[str, Callable[[], str]] = {
        "trt-pipeline": lambda: f"{__version__}, on Python {sys.version.split()[0]}",
        "driver": _driver,
        "GPU": lambda: _gpu(gpu),
        "nvcc": _nvcc,
        "cuBLASLt": lambda: _library("cublasLt"),
        "CUTLASS": lambda: _library("cutlass"),
        "TensorRT": lambda: _edition("tensorrt"),
        "TensorRT-RTX": lambda: _edition("tensorrt-rtx"),
        "TensorRT headers": _headers,
        "cache": _cache,
    }
    findings = {name: _probed(name, probe) for name, probe in probes.items()}
    backends = {}
    for name, backend in BACKENDS.items():
        lacking = [check for check in backend.requires if not findings[check].ok]
        unbuildable = f"it needs {' and '.join(lacking)}" if lacking else backend.cannot_build(gpu)
        reason = unbuildable or backend.cannot_run(gpu)
        backends[name] = Ability(not unbuildable, not reason, reason)
    return list(findings.values()), backends
