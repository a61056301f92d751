"""Whether this machine can run a bundle, decided before any of its code is loaded."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.errors import MachineError
from pipeline.runtime import editions
from pipeline.runtime.gpu import Gpu


def runs_on(architectures: Sequence[int], gpu: Gpu) -> bool:
    """Whether kernels that were compiled for these architectures do."""
    return any(built // 10 == gpu.architecture // 10 and built <= gpu.architecture for built in architectures)


def check_machine(manifest: Mapping[str, Any], gpu: Gpu) -> None:
    _check_gpu(manifest, gpu)
    if manifest["backend"] != "cuda":
        _check_tensorrt(manifest["backend"], manifest["tools"].get(manifest["backend"], "unknown"))


def _check_gpu(manifest: Mapping[str, Any], gpu: Gpu) -> None:
    backend, architectures = manifest["backend"], manifest["architectures"]
    built = ", ".join(f"sm_{number}" for number in architectures)
    mismatch = f"for {built}, but the {gpu.name} is sm_{gpu.architecture}"
    if backend == "cuda" and manifest["plugins"] and not runs_on(architectures, gpu):
        raise MachineError(
            f"the bundle's plugins are {mismatch}. Rebuild it here, or list this GPU in builder.architectures"
        )
    if backend == "tensorrt" and gpu.architecture not in architectures:
        raise MachineError(f"the bundle's TensorRT engine is {mismatch}. Rebuild it on this kind of GPU")
    if backend == "tensorrt-rtx" and gpu.architecture not in architectures:
        raise MachineError(f"the bundle's TensorRT-RTX engine is {mismatch}. Rebuild it with backend: tensorrt or cuda")


def _check_tensorrt(backend: str, built: str) -> None:
    """An engine loads only in the release that built it. Some sources leave out the build number, or add `.post1`."""
    found = editions.installed_version(backend)
    if found and all(a == b for a, b in zip(found.split(".")[:4], built.split("."), strict=False)):
        return
    here = f"this machine has {found}" if found else "it is not installed"
    raise MachineError(
        f"the bundle's engine needs {backend} {built}, and {here}. "
        f"Rebuild the bundle here, or run: {editions.INSTALL[backend]}=={built}"
    )
