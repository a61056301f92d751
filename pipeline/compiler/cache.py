"""The cache of plugin libraries.

An entry is keyed by the source, its constants, the flags, the architectures and the compilers. It records a digest of
every header that nvcc read and of the library itself, and counts only while all of them still match.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from pipeline.compiler.toolchain import Target, Toolchain, flags, run_nvcc
from pipeline.compiler.units import PLUGIN_SRC, Unit
from pipeline.files import cache_dir, digest, file_digest, write_json


@dataclass(frozen=True)
class Library:
    path: Path
    """Its name holds a digest of its content."""
    cached: bool


class PluginCache:
    def __init__(self, toolchain: Toolchain, target: Target) -> None:
        self.toolchain, self.target = toolchain, target
        self.folder = cache_dir("plugins")
        self._digests: dict[str, str] = {}

    def _digest(self, path: str) -> str:
        if path not in self._digests:
            self._digests[path] = file_digest(Path(path))
        return self._digests[path]

    def _lookup(self, record: Path) -> Path | None:
        try:
            entry = json.loads(record.read_bytes())
            library = self.folder / entry["library"]
            current = all(self._digest(path) == value for path, value in entry["inputs"].items())
            return library if current and file_digest(library) == entry["digest"] else None
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None  # missing or damaged, so it is built again

    def get(self, unit: Unit) -> Library:
        options = flags(unit, self.target)
        source = str(unit.source.resolve())
        key = digest(source, self._digest(source), unit.preamble, options, self.toolchain, PLUGIN_SRC)
        record = self.folder / f"{key}.json"
        with FileLock(self.folder / f"{key}.lock"):
            if library := self._lookup(record):
                return Library(library, cached=True)
            with tempfile.TemporaryDirectory(prefix=".build-", dir=self.folder) as scratch:
                built, inputs = run_nvcc(self.toolchain, unit, options, Path(scratch))
                content = file_digest(built)
                library = built.replace(self.folder / f"{unit.label}-{content[:16]}.so")
            digests = {str(path): self._digest(str(path)) for path in inputs}
            write_json(record, {"library": library.name, "digest": content, "inputs": digests})
            return Library(library, cached=False)
