"""Writes a `cuda` bundle as a folder that a C or C++ program can run, with the source of the C interface.

DIR/{plan.bin,weights.bin,plugins/}   what `trtp_load` reads
DIR/src/                              the header, its implementation and an example, which are the same for every model
"""

import shutil
import tempfile
import warnings
import zlib
from pathlib import Path

from pipeline.base.errors import InputError, VerificationError, needing_space
from pipeline.base.files import shipped
from pipeline.bundle.bundle import PLUGINS_FOLDER, WEIGHTS_FILE, Bundle
from pipeline.runtime.engine import UnverifiedWarning
from pipeline.serving.c_plan import encode_plan

PLAN_FILE = "plan.bin"
SOURCE_FOLDER = "src"
SOURCES = (
    "c/trt_pipeline.h",
    "c/trt_pipeline.cpp",
    "c/plan.h",
    "c/example.c",
    "common/abi.h",
    "tensorrt/description.h",
    "tensorrt/kernels.h",
)
EXAMPLE_ARGUMENTS = ("-O2", "-Isrc", "src/example.c", "src/trt_pipeline.cpp", "-o", "example")
"""With these arguments, nvcc compiles the example inside an exported folder."""


@needing_space()
def export_c(bundle: str | Path | Bundle, folder: str | Path) -> Path:
    """Writes a bundle for the C interface into `folder`, which must not exist yet, and returns that folder."""
    bundle, folder = Bundle.open(Path(bundle)), Path(folder)
    bundle.check()
    manifest = bundle.manifest
    if manifest.backend != "cuda":
        raise InputError(
            f"the C interface runs cuda bundles, and {bundle.path} is a {manifest.backend} one. "
            "Run its engine with TensorRT's own C++ API, or build it with backend: cuda"
        )
    if manifest.verified == "no":
        raise VerificationError(f"{bundle.path} has not been verified. Run `trt-pipeline verify` before you export it")
    for path in (folder, *folder.parents):
        if path.exists() and (path == folder or not path.is_dir()):
            raise InputError(f"{path} is in the way, and an export replaces nothing. Remove it, or choose a new folder")
    if manifest.verified != "gpu":
        message = f"{bundle.path} was only checked in a CPU simulation; run `trt-pipeline verify` on a GPU"
        warnings.warn(message, UnverifiedWarning, stacklevel=3)

    stored = [WEIGHTS_FILE, *(f"{PLUGINS_FOLDER}/{name}" for name in manifest.plugins)]
    files = {name: bundle.path / name for name in stored}
    plan = encode_plan(manifest, bundle.plan, {name: zlib.crc32(path.read_bytes()) for name, path in files.items()})
    files |= {f"{SOURCE_FOLDER}/{name.removeprefix('c/')}": shipped("plugin_src") / name for name in SOURCES}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        for name, source in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, draft / name)
        (draft / PLAN_FILE).write_bytes(plan)
        draft.rename(folder)
    return folder
