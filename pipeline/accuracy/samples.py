"""Draws inputs for verification, calibration and profiling. Every slot of a batch gets a different sample."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.accuracy.photos import list_photos, photo_row, pick_photos
from pipeline.accuracy.seeded import seeded_values
from pipeline.base.arrays import NpzFile
from pipeline.base.dtypes import numpy_dtype
from pipeline.base.errors import InputError, suggest
from pipeline.base.files import digest, file_digest
from pipeline.config.load import Config
from pipeline.frontends.images import preprocessing_for
from pipeline.ir import Network, Spec, concrete
from pipeline.passes.integers import Role, input_roles


class Samples:
    """Hands out the data, then variations of it when it runs out. An input with no data gets seeded values."""

    def __init__(self, config: Config, network: Network, data: Path | None, limit: int, stream: int = 0) -> None:
        """Checks the data against the inputs, and reads none of it yet.

        At most `limit` samples are used, chosen from all over the data. Another `stream` makes other random choices.
        """
        self.config, self.network, self.inputs, self.data, self.limit = config, network, network.inputs, data, limit
        self.seed = [config.settings.verify.seed, stream]
        self.random = np.random.default_rng(self.seed)
        self.used = dict.fromkeys(self.inputs, 0)
        self.counts: dict[str, int] = {}
        """How many samples the data has for each input that it covers."""
        self.photos: list[Path] = []
        self._streams = {name: self._stream(name) for name in self.inputs}
        if data and data.is_dir():
            self._open_photos(data)
        elif data:
            self._open_archive(data)

    def _open_photos(self, folder: Path) -> None:
        self.preprocessing = preprocessing_for(self.inputs, self.config.settings.images)
        self.photos = list_photos(folder)
        self.counts[self.preprocessing.input] = len(self.photos)

    def _open_archive(self, path: Path) -> None:
        self.archive = NpzFile(path)
        headers = self.archive.headers()
        for name, spec in self.inputs.items():
            if name not in headers:
                raise InputError(f"{path} has no array '{name}'; {suggest(name, headers)}")
            dtype, shape = headers[name]
            fits = len(shape) == spec.rank and all(shape)
            if not fits or any(isinstance(a, int) and a != b for a, b in zip(spec.shape[1:], shape[1:], strict=True)):
                raise InputError(f"'{name}' in {path} is {list(shape)}, but the input is {spec}")
            if dtype.kind not in ("fV" if spec.floating else "iub"):
                raise InputError(f"'{name}' in {path} is {dtype}, but the input is {spec.dtype}")
            self.counts[name] = shape[0] if shape else 1

    def digest(self) -> str:
        files = [(path, path.stat()) for path in self.photos or filter(None, [self.data])]
        return digest([_digest_of(path, (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)) for path, s in files])

    def unused(self) -> bool:
        """Tells whether some of the chosen samples have not been handed out."""
        return any(self.used[name] < min(count, self.limit) for name, count in self.counts.items())

    @functools.cached_property
    def _roles(self) -> dict[str, Role]:
        return input_roles(self.network)

    def draw(self, dims: Mapping[str, int]) -> dict[str, np.ndarray]:
        batch = {}
        for name, spec in self.inputs.items():
            shape = concrete(spec.shape, dims)
            if name in self.counts:
                rows = [self._row(name, spec, shape[1:]) for _ in range(math.prod(shape[:1]))]
                values = np.stack(rows).reshape(shape)
            else:
                span = self.config.inputs[name].range
                values = seeded_values(name, spec, shape, self._roles[name], span, self.random)
            batch[name] = np.asarray(values).astype(numpy_dtype(spec.dtype), copy=False)
        return batch

    def _stream(self, name: str) -> Iterator[tuple[int, Any]]:
        """Cycles through the chosen photo paths or array rows, and yields each with the number of earlier passes."""
        random = np.random.default_rng(self.seed)  # anew for each input, so that their rows stay together
        if self.photos:
            photos = pick_photos(self.photos, self.limit, random)
        else:
            picked = pick_rows(self.counts[name], self.limit, random)
        for turn in itertools.count():
            for item in photos if self.photos else self.archive.rows(name, picked):
                yield turn, item

    def _row(self, name: str, spec: Spec, shape: tuple[int, ...]) -> np.ndarray:
        turn, item = next(self._streams[name])
        self.used[name] += 1
        if self.photos:
            return photo_row(item, spec, shape, self.preprocessing, self.random if turn else None)
        row = checked_values(np.asarray(item), spec, f"'{name}' in {self.data}")
        if row.shape != shape:  # a dynamic axis is cut or tiled
            row = row[np.ix_(*(np.arange(want) % have for want, have in zip(shape, row.shape, strict=True)))]
        if turn and shape:  # the same values in other places, so that they stay valid
            row = np.roll(row, turn if row.ndim == 1 else (turn // shape[-1], turn), tuple(range(row.ndim))[-2:])
        return row


def pick_rows(count: int, limit: int, random: np.random.Generator) -> list[int]:
    """Chooses up to `limit` rows, in order. Data is often sorted by class, so the first rows would not do."""
    return sorted(random.choice(count, min(count, limit), replace=False).tolist())


@functools.lru_cache(maxsize=1 << 16)
def _digest_of(path: Path, stamp: tuple[int, ...]) -> str:
    """Returns a file's digest. The file is read again only if its `stamp` changed."""
    return file_digest(path)


def checked_values(array: np.ndarray, spec: Spec, label: str) -> np.ndarray:
    """Returns the array in the input's dtype. Raises InputError if a value is not finite or does not fit."""
    with np.errstate(over="ignore"):
        converted = array.astype(numpy_dtype(spec.dtype), copy=False)
    if not (np.isfinite(converted).all() if spec.floating else np.array_equal(converted, array)):
        raise InputError(f"{label} holds NaN, infinity or values that do not fit in {spec.dtype}")
    return converted
