"""A built bundle on disk."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pipeline.errors import InputError
from pipeline.files import file_digest

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
NETWORK_FILE = "network.onnx"
WEIGHTS_FILE = "weights.bin"
ENGINE_FILE = "model.engine"
PLAN_FILE = "plan.json"
CALIBRATION_FILE = "calibration.json"
OVERRIDES_FILE = "overrides.yaml"
PLUGINS_FOLDER = "plugins"
REPORT_FILE = "report.json"
PAGE_FILE = "report.html"


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            manifest = json.loads((path / MANIFEST_FILE).read_bytes())
            version = manifest["format_version"]
        except OSError as error:
            raise InputError(f"{path} is not a bundle: cannot read {MANIFEST_FILE} ({error.strerror})") from None
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{path / MANIFEST_FILE} is not a bundle's manifest, or is damaged") from None
        if version != FORMAT_VERSION:
            message = f"{path} has format version {version}, and this release reads version {FORMAT_VERSION}"
            raise InputError(f"{message}. Upgrade trt-pipeline, or rebuild the bundle")
        if not isinstance(manifest.get("files"), dict):
            raise InputError(f"{path / MANIFEST_FILE} lists no files. Rebuild the bundle")
        return cls(path, manifest)

    def check(self) -> None:
        for name, digest in self.manifest["files"].items():
            if not (self.path / name).is_file() or file_digest(self.path / name) != digest:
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
