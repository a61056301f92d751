"""A built bundle on disk."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pipeline.base.errors import InputError, VerificationError
from pipeline.base.files import digest, file_digest, write_json
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.migrations import FORMAT_VERSION, migrated
from pipeline.bundle.plan import Plan
from pipeline.bundle.records import Malformed, Record, dump, load

if TYPE_CHECKING:
    from pipeline.bundle.report import Report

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
UNLISTED_FILES = (MANIFEST_FILE, REPORT_FILE, PAGE_FILE)

SEALED = ("backend", "inputs", "outputs", "profiles", "batching", "plugins", "files", "trimmed")
"""The manifest's keys that its `checksum` covers. Memory is sized from them, so they must be as they were built."""
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
"""Reading a JSON file of an unexpected structure can raise any of these."""
_FILE_NAME = re.compile(rf"({PLUGINS_FOLDER}/)?\w[\w.-]{{0,200}}")


def seal(manifest: Mapping[str, Any]) -> str:
    return digest([manifest.get(key) for key in SEALED if key != "trimmed" or key in manifest])


def _checked(stored: Mapping[str, Any]) -> Manifest:
    """Returns the stored manifest as a record, or raises a ValueError that says what is wrong with it."""
    manifest = load(Manifest, stored)
    for name in [*manifest.files, *(f"{PLUGINS_FOLDER}/{name}" for name in manifest.plugins)]:
        if not _FILE_NAME.fullmatch(name):
            raise ValueError(f"{name!r:.200} is not a file inside the bundle")
    if stored.get("checksum") != seal(stored):
        raise ValueError(f"one of {', '.join(SEALED)} does not match its checksum")
    return manifest


def read(kind: type[Record], file: Path) -> Record:
    """Reads a plan or a report of this release or an earlier one. Raises OSError if the file cannot be read."""
    name = kind.__name__.lower()
    try:
        stored = migrated(name, json.loads(file.read_bytes()))
        if stored["format_version"] != FORMAT_VERSION:
            raise Malformed("format_version")
        return load(kind, stored)
    except _DAMAGE as error:
        cause = error if isinstance(error, ValueError) else "its structure is another's"
        raise InputError(f"{file} is not a {name} of this release ({cause}). Rebuild the bundle") from None


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> Self:
        """Reads and checks a bundle's manifest. `check` covers the files that it lists."""
        try:
            stored = json.loads((path / MANIFEST_FILE).read_bytes())
            version = stored["format_version"]
            stored = migrated("manifest", stored)
        except OSError as error:
            raise InputError(f"{path} is not a bundle: cannot read {MANIFEST_FILE} ({error.strerror})") from None
        except _DAMAGE:
            raise InputError(f"{path / MANIFEST_FILE} is damaged, or is not a bundle's. Rebuild the bundle") from None
        if stored["format_version"] != FORMAT_VERSION:
            message = f"{path} has format version {version!r:.40}, and this release reads 1 to {FORMAT_VERSION}"
            raise InputError(f"{message}. Upgrade trt-pipeline, or rebuild the bundle")
        try:
            return cls(path, _checked(stored))
        except ValueError as error:
            raise InputError(f"{path / MANIFEST_FILE} is damaged or was edited: {error}. Rebuild the bundle") from None

    def write_manifest(self) -> None:
        stored = dump(self.manifest)
        write_json(self.path / MANIFEST_FILE, stored | {"checksum": seal(stored)})

    def check(self) -> None:
        """Refuses a bundle that is not fit to run: one that has failed verification, or whose files have changed."""
        if self.manifest.verified == "failed":
            cause = self.manifest.failure
            raise VerificationError(f"{self.path} failed its last verification, so build it again. The cause: {cause}")
        self.check_files()

    def check_files(self) -> None:
        """Compares each file with its checksum."""
        for name, expected in self.manifest.files.items():
            if not (self.path / name).is_file() or file_digest(self.path / name) != expected:
                raise InputError(f"{self.path / name} is missing or does not match its checksum. Rebuild the bundle")

    @property
    def files(self) -> set[str]:
        """Returns every file that the pipeline wrote, relative to the bundle."""
        return {*self.manifest.files, *UNLISTED_FILES}

    @property
    def report(self) -> "Report":
        from pipeline.bundle.report import Report  # loading an engine does not need it

        return read(Report, self.path / REPORT_FILE)

    @property
    def plan(self) -> Plan:
        return read(Plan, self.path / PLAN_FILE)

    def __fspath__(self) -> str:
        return str(self.path)
