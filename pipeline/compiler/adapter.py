"""Finds TensorRT's headers, and compiles the C++ adapter against them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from pipeline.base.errors import MachineError
from pipeline.base.files import digest
from pipeline.compiler.cache import LibraryCache
from pipeline.compiler.toolchain import find_toolchain, run_nvcc
from pipeline.compiler.units import PLUGIN_SRC

SOURCE = PLUGIN_SRC / "tensorrt" / "adapter.cpp"
OLDEST = (10, 13)
SYSTEM_FOLDERS = (
    f"/usr/include/{os.uname().machine}-linux-gnu",
    "/usr/include",
    "/usr/local/include",
    "/usr/local/tensorrt/include",
)
HOW_TO_GET = (
    "Install libnvinfer-headers-dev, or set TENSORRT_ROOT to TensorRT's tar package or a clone of "
    "github.com/NVIDIA/TensorRT"
)
# `nodelete`, because a registry keeps the creator after `dlclose`.
_FLAGS = [
    "-std=c++17",
    "-O2",
    "-shared",
    "-cudart=none",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-Wno-deprecated-declarations",
    "-Xlinker=-z,nodelete",
    "-ldl",
]


@dataclass(frozen=True)
class Headers:
    folder: Path
    version: tuple[int, ...]
    """The major and minor version numbers."""


def find_headers(tensorrt: str | None = None) -> Headers | str:
    """Returns the headers under $TENSORRT_ROOT if it is set, or else the system's; or why there are none.

    `tensorrt` is the version that they must suit. Its interfaces change only with the major version.
    """
    root = os.environ.get("TENSORRT_ROOT")
    folders = [Path(root).expanduser() / part for part in ("include", "")] if root else map(Path, SYSTEM_FOLDERS)
    cause = f"TENSORRT_ROOT ({root}) has no include/NvInferRuntime.h" if root else "TensorRT's headers were not found"
    for folder in folders:
        if not all((folder / name).is_file() for name in ("NvInferRuntime.h", "NvInferVersion.h")):
            continue
        text = (folder / "NvInferVersion.h").read_text(errors="replace")
        found = (re.search(rf"#define (?:TRT_{p}_ENTERPRISE|NV_TENSORRT_{p}) +(\d+)", text) for p in ("MAJOR", "MINOR"))
        version = tuple(int(number[1]) if number else 0 for number in found)
        if version >= OLDEST and (not tensorrt or tensorrt.partition(".")[0] == str(version[0])):
            return Headers(folder.resolve(), version)
        wanted = tensorrt or f"{OLDEST[0]}.{OLDEST[1]} or later"
        cause = f"the headers in {folder} are TensorRT {version[0]}.{version[1]}'s, not those of {wanted}"
    return f"{cause}. {HOW_TO_GET}"


def compile_adapter(headers: Headers | str) -> Path:
    """Returns the adapter's path in the cache, compiling it if needed. `headers` is what `find_headers` returned."""
    if isinstance(headers, str):
        raise MachineError(f"cannot compile the C++ adapter: {headers}")
    toolchain = find_toolchain()

    def build(folder: Path) -> tuple[Path, list[Path]]:
        links = {"builtin": PLUGIN_SRC, "headers": headers.folder}
        arguments = ["builtin/tensorrt/adapter.cpp", "-Ibuiltin", "-Iheaders", *_FLAGS]
        return run_nvcc(toolchain, SOURCE, links, arguments, folder)

    return LibraryCache().fetch(digest(SOURCE, headers.folder, _FLAGS, toolchain), "adapter", build).path
