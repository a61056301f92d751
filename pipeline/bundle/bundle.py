"""A built bundle on disk."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pipeline.errors import InputError
from pipeline.files import digest, file_digest

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
NETWORK_FILE = "network.onnx"
WEIGHTS_FILE = "weights.bin"
ENGINE_FILE = "model.engine"
PLAN_FILE = "plan.json"
CALIBRATION_FILE = "calibration.json"
OVERRIDES_FILE = "overrides.yaml"
PLUGINS_FOLDER = "plugins"
ADAPTER_FILE = f"{PLUGINS_FOLDER}/libtrt_pipeline.so"
REPORT_FILE = "report.json"
PAGE_FILE = "report.html"

SEALED = ("backend", "inputs", "outputs", "profiles", "batching", "plugins", "files")
"""The manifest's keys that its `checksum` covers. Memory is sized from them, so they must be as they were built."""
_FILE_NAME = re.compile(rf"({PLUGINS_FOLDER}/)?\w[\w.-]{{0,200}}")


def seal(manifest: Mapping[str, Any]) -> str:
    return digest([manifest.get(key) for key in SEALED])


def _all(values: Any, container: type, item: type) -> bool:
    items = values.values() if isinstance(values, dict) else values
    return type(values) is container and all(isinstance(value, item) for value in items)


def _are_ops(ops: Any) -> bool:
    return _all(ops, list, dict) and all(
        isinstance(op.get(key), str) for op in ops for key in ("name", "op", "precision", "impl")
    )


_KEYS: dict[str, Callable[[Any], object]] = {
    "name": lambda name: isinstance(name, str),
    "verified": lambda verified: verified in ("gpu", "simulated", "no"),
    "tools": lambda tools: _all(tools, dict, str),
    "architectures": lambda numbers: numbers and _all(numbers, list, int),
    "ops": _are_ops,
    "plugins": lambda plugins: _all(plugins, dict, list),
    "files": lambda files: _all(files, dict, str),
}


def _fault(manifest: Mapping[str, Any]) -> str | None:
    for key, valid in _KEYS.items():
        if not valid(manifest.get(key)):
            return f"'{key}' is missing or not valid"
    for name in [*manifest["files"], *(f"{PLUGINS_FOLDER}/{name}" for name in manifest["plugins"])]:
        if not _FILE_NAME.fullmatch(name):
            return f"{name!r:.200} is not a file inside the bundle"
    if manifest.get("checksum") != seal(manifest):
        return f"one of {', '.join(SEALED)} does not match its checksum"
    return None


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> Self:
        """Checks the manifest, but not yet the files that it lists."""
        try:
            manifest = json.loads((path / MANIFEST_FILE).read_bytes())
            version = manifest["format_version"]
        except OSError as error:
            raise InputError(f"{path} is not a bundle: cannot read {MANIFEST_FILE} ({error.strerror})") from None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise InputError(f"{path / MANIFEST_FILE} is damaged, or is not a bundle's. Rebuild the bundle") from None
        if version != FORMAT_VERSION:
            message = f"{path} has format version {version!r:.40}, and this release reads version {FORMAT_VERSION}"
            raise InputError(f"{message}. Upgrade trt-pipeline, or rebuild the bundle")
        if fault := _fault(manifest):
            raise InputError(f"{path / MANIFEST_FILE} is damaged or was edited: {fault}. Rebuild the bundle")
        return cls(path, manifest)

    def check(self) -> None:
        """Compares each file with its checksum."""
        for name, expected in self.manifest["files"].items():
            if not (self.path / name).is_file() or file_digest(self.path / name) != expected:
                raise InputError(f"{self.path / name} is missing or does not match its checksum. Rebuild the bundle")

    @property
    def files(self) -> set[str]:
        """Every file that the pipeline wrote, relative to the bundle."""
        return {*self.manifest["files"], MANIFEST_FILE, REPORT_FILE, PAGE_FILE}

    @property
    def report(self) -> dict[str, Any]:
        return json.loads((self.path / REPORT_FILE).read_bytes())

    def __fspath__(self) -> str:
        return str(self.path)
