"""Digests, atomic writes, and the paths of the cache and of the package's data folders."""

import hashlib
import json
import os
import uuid
from pathlib import Path

from pipeline.base.errors import InputError


def shipped(folder: str) -> Path:
    """Returns the path of a data folder, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / folder if (package / folder).is_dir() else package.parent / folder


def cache_dir(part: str) -> Path:
    """Returns the cache's subfolder `part`, creating it if needed."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trt-pipeline"
    folder = Path(os.environ.get("TRT_PIPELINE_CACHE") or base).absolute() / part
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*parts: object) -> str:
    """Returns the SHA-256 of `parts` as JSON. An object that JSON cannot hold is hashed by its `repr`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file so that readers see either the old content or the new, never a partial file."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    write_atomically(path, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")


def refuse_pickle(path: Path, remedy: str) -> None:
    if path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".pkl"):
        raise InputError(f"{path} is a pickle, which can run code when it is opened. {remedy}")
