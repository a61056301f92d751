"""Writes a bundle as one model of a Triton Inference Server repository.

DIR/NAME/config.pbtxt
DIR/NAME/1/{model.plan,plugins/}          for Triton's TensorRT back end
DIR/NAME/1/{model.py,bundle/,pipeline/}   for its Python back end
DIR/serve.sh                              starts the server on every model in DIR
"""

import contextlib
import json
import os
import re
import shutil
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from pipeline.backends.selection import BACKENDS
from pipeline.base.errors import InputError, needing_space
from pipeline.base.files import file_digest, write_atomically, write_json
from pipeline.base.targets import Target
from pipeline.bundle.bundle import ADAPTER_FILE, ENGINE_FILE, MANIFEST_FILE, PLUGINS_FOLDER, Bundle
from pipeline.bundle.swapping import settle, swap
from pipeline.runtime.engine import UnverifiedWarning
from pipeline.serving.triton_config import model_config

RECORD_FILE = "export.json"
"""This file lists what an export wrote, with checksums, so that the next export replaces nothing else."""
SCRIPT_FILE = "serve.sh"
REQUIREMENTS = ("cuda-bindings>=13.0,<14", "cuda-pathfinder>=1.3", "ml_dtypes>=0.5", "numpy>=2.1")
RUNTIME_PACKAGES = ("base", "bundle", "runtime")
_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Exported:
    model: Path
    script: Path
    backend: str
    """The name of Triton's back end."""
    max_batch_size: int
    unbatched: str | None
    """Why requests are not batched."""
    needs: str
    """What the server must have."""


@needing_space()
def export_triton(
    bundle: str | Path | Bundle,
    repository: str | Path,
    name: str | None = None,
    instances: int = 1,
    python: bool | None = None,
    assume_independent: bool = False,
    cuda_graphs: bool = False,
) -> Exported:
    """Writes a bundle as a model in a Triton repository.

    `python` says whether a standard TensorRT bundle goes through the Python back end, as the others always do.
    By default it does if a dim has a `multiple_of`, which Triton's TensorRT back end checks only through plugins,
    or if the length of an output depends on data, as that back end returns such an output padded.

    `cuda_graphs` turns on the CUDA graphs of Triton's TensorRT back end. They are off by default, as that back end
    captures them all from one execution context, and has been reported to return earlier requests' results with them.
    The Python back end always runs graphs, which are this project's own.
    """
    bundle, repository = Bundle.open(Path(bundle)), Path(repository)
    bundle.check()
    manifest, batching = bundle.manifest, bundle.manifest.batching
    name = manifest.name if name is None else name
    if not re.fullmatch(r"\w[\w.-]{0,200}", name) or name == SCRIPT_FILE:
        raise InputError(f"{name!r} cannot name a model: give --name one of letters, digits, '_', '.' and '-'")
    if instances < 1:
        raise InputError(f"a model needs at least one instance, not {instances}")
    for folder in (repository / name, *(repository / name).parents):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"cannot write a model into {folder}, which is a file")
    if manifest.verified != "gpu":
        message = f"{bundle.path} has not been verified on a GPU; run `trt-pipeline verify` on one before you serve it"
        warnings.warn(message, UnverifiedWarning, stacklevel=2)

    if python is None:
        stepped = any(span["multiple_of"] > 1 for profile in manifest.profiles for span in profile.values())
        python = stepped or bool(manifest.trimmed)
    python = python or BACKENDS[manifest.backend].triton_backend == "python"
    largest = batching.max_batch_size
    if assume_independent:
        largest = batching.max_batch_size_if_independent or largest
    if cuda_graphs and manifest.synchronizing_op:
        cause = f"the engine waits on the host for op {manifest.synchronizing_op}, so it cannot run as a CUDA graph"
        raise InputError(f"{cause}. Export it without graphs, or build it with impl: auto")
    config = model_config(name, manifest, python, largest, instances, cuda_graphs)
    files: dict[str, Path | str] = {"config.pbtxt": config}
    files |= _python_model(bundle) if python else _plan_model(bundle)
    _publish(files, repository, name)

    architectures = Target(manifest.architectures)
    if python:
        needs = f"a GPU for {architectures}, and: pip install -r {repository / name / 'requirements.txt'}"
    else:
        needs = f"a GPU for {architectures}, and a Triton release that has TensorRT {manifest.tools.get('tensorrt')}"
    reason = None if largest else batching.reason
    if reason and batching.max_batch_size_if_independent is not None:
        reason += ". If it does, export with --assume-independent"
    backend = "python" if python else "tensorrt"
    return Exported(repository / name, repository / SCRIPT_FILE, backend, largest, reason, needs)


def _plan_model(bundle: Bundle) -> dict[str, Path | str]:
    listed = bundle.manifest.files
    files: dict[str, Path | str] = {"1/model.plan": bundle.path / ENGINE_FILE}
    files |= {f"1/{name}": bundle.path / name for name in listed if name.startswith(f"{PLUGINS_FOLDER}/")}
    if bundle.manifest.plugins and ADAPTER_FILE not in listed:
        from pipeline.compiler.adapter import compile_adapter, find_headers

        files[f"1/{ADAPTER_FILE}"] = compile_adapter(find_headers(bundle.manifest.tools.get("tensorrt")))
    return files


def _python_model(bundle: Bundle) -> dict[str, Path | str]:
    """Returns the files of a model for Triton's Python back end.

    They include the runtime, so the server needs no build tools, and the format versions agree.
    """
    manifest, backend = bundle.manifest, bundle.manifest.backend
    requirements = list(REQUIREMENTS)
    if any(manifest.plugins.values()):
        requirements.append("nvidia-cublas>=13.0,<14")
    if version := manifest.tools.get(backend):
        requirements.append(f"{backend}-cu13=={version}")
    runtime = [_PACKAGE / "__init__.py", *(path for part in RUNTIME_PACKAGES for path in _PACKAGE.glob(f"{part}/*.py"))]
    return {
        "requirements.txt": "\n".join([*requirements, ""]),
        "1/model.py": _PACKAGE / "serving" / "triton_model.py",
        **{f"1/bundle/{name}": bundle.path / name for name in [*manifest.files, MANIFEST_FILE]},
        **{f"1/pipeline/{path.relative_to(_PACKAGE)}": path for path in runtime},
    }


def _written_before(model: Path, names: Collection[str]) -> set[str]:
    """Returns the files of the last export. Refuses to go on if one that the user made or changed would be lost."""
    try:
        record = dict(json.loads((model / RECORD_FILE).read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError):
        record = {}
    present = {str(path.relative_to(model)): path for path in model.rglob("*") if not path.is_dir()}
    ours = {name for name, path in present.items() if name in record and record[name] == file_digest(path)}
    ours |= {RECORD_FILE} if record else set()
    for name in sorted({*names, RECORD_FILE, *present.keys() & record.keys()} - ours):
        if os.path.lexists(model / name):
            cause = "has been changed since the last export" if name in record else "was not written by an export"
            raise InputError(f"{model / name} {cause}, and would be lost. Move it, or choose another --name or folder")
    return ours


def _publish(files: Mapping[str, Path | str], repository: Path, name: str) -> None:
    """Writes the model's files atomically. The draft is inside its folder, as Triton takes any sibling for a model."""
    model = repository / name
    draft = model / ".exporting"
    model.mkdir(parents=True, exist_ok=True)
    with FileLock(repository / ".export.lock"):
        shutil.rmtree(draft, ignore_errors=True)  # what a killed export left
        settle(model)
        old = _written_before(model, files)
        try:
            for relative, source in files.items():
                (target := draft / relative).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(source, Path):
                    shutil.copyfile(source, target)
                else:
                    target.write_text(source)
            write_json(draft / RECORD_FILE, {"files": {relative: file_digest(draft / relative) for relative in files}})
            swap(model, old, draft)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            with contextlib.suppress(OSError):
                model.rmdir()  # if it is empty, which would stop the server from starting
        if not (script := repository / SCRIPT_FILE).exists():  # it suits any model, and may have been edited
            write_atomically(script, (_PACKAGE / "serving" / SCRIPT_FILE).read_bytes())
            script.chmod(0o755)
