"""The cache of plugin libraries.

An entry is keyed by the source, its constants, the flags, the architectures and the compilers. It records a digest of
every header that nvcc read and of the library itself, and counts only while all of them still match.
"""

import functools
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from pipeline.base.files import cache_dir, digest, file_digest, write_json
from pipeline.base.targets import Target
from pipeline.compiler.scratch import scratch_folder
from pipeline.compiler.toolchain import Toolchain, compile_unit, flags
from pipeline.compiler.units import PLUGIN_SRC, Unit


@dataclass(frozen=True)
class Library:
    path: Path
    """The library's file, whose name holds a digest of its content."""
    cached: bool


class LibraryCache:
    def __init__(self) -> None:
        self.folder = cache_dir("plugins")
        self._digest = functools.cache(file_digest)

    def _lookup(self, record: Path) -> Path | None:
        try:
            entry = json.loads(record.read_bytes())
            library = self.folder / entry["library"]
            current = all(self._digest(Path(path)) == value for path, value in entry["inputs"].items())
            return library if current and file_digest(library) == entry["digest"] else None
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return None  # missing or damaged, so it is built again

    def fetch(self, key: str, label: str, build: Callable[[Path], tuple[Path, list[Path]]]) -> Library:
        """Returns the library for `key`, and builds it if the cache has no valid entry.

        `build` gets an empty folder, and returns the library and the files that it was made from.
        """
        record = self.folder / f"{key}.json"
        with FileLock(self.folder / f"{key}.lock"):
            if library := self._lookup(record):
                return Library(library, cached=True)
            with scratch_folder() as scratch:
                started = scratch.stat().st_ctime_ns
                built, inputs = build(scratch)
                content = file_digest(built)
                library = self.folder / f"{label}-{content[:16]}.so"
                digests = {str(path): file_digest(path) for path in inputs}
                write_json(scratch / record.name, {"library": library.name, "digest": content, "inputs": digests})
                # A file that was saved during the compile may not be what the compiler read.
                ended = scratch.stat().st_ctime_ns
                if not any(started < path.stat().st_ctime_ns <= ended for path in inputs):
                    shutil.move(scratch / record.name, record)  # first, so that a kill leaves no library unlisted
                shutil.move(built, library)
            return Library(library, cached=False)


class PluginCache(LibraryCache):
    def __init__(self, toolchain: Toolchain, target: Target) -> None:
        super().__init__()
        self.toolchain, self.target = toolchain, target

    def get(self, unit: Unit) -> Library:
        options = flags(unit, self.target)
        source = unit.source.resolve()
        key = digest(str(source), self._digest(source), unit.preamble, options, self.toolchain, PLUGIN_SRC)
        return self.fetch(key, unit.label, functools.partial(compile_unit, self.toolchain, unit, options))
