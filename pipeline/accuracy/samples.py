"""Inputs for verification and profiling. Every slot of a batch gets a different sample."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.arrays import NpzFile
from pipeline.checks.photos import list_photos, read_photo
from pipeline.config.load import Config
from pipeline.dims import concrete
from pipeline.dtypes import numpy_dtype
from pipeline.errors import InputError, suggest
from pipeline.files import digest, file_digest
from pipeline.specs import Spec


class Samples:
    """Hands out the data in order. When it runs out, variations of it follow; without data, seeded values."""

    def __init__(self, config: Config, inputs: Mapping[str, Spec], data: Path | None) -> None:
        """Checks the data against the inputs, and reads none of it yet."""
        self.config, self.inputs, self.data = config, inputs, data
        self.random = np.random.default_rng(config.settings.verify.seed)
        self.used = dict.fromkeys(inputs, 0)
        self.counts: dict[str, int] = {}
        """How many samples the data has for each input that it covers."""
        self.photos: list[Path] = []
        self._part, self._first_turn = slice(None), 0
        self._streams = {name: self._stream(name) for name in inputs}
        if data and data.is_dir():
            self._open_photos(data)
        elif data:
            self._open_archive(data)

    def _open_photos(self, folder: Path) -> None:
        images = [
            name for name, spec in self.inputs.items() if spec.floating and spec.rank == 4 and spec.shape[1] in (1, 3)
        ]
        if len(images) != 1:
            raise InputError(
                f"photos need exactly one floating input of [N, 1 or 3, H, W], but there are {len(images)}"
            )
        options, channels = self.config.settings.images, self.inputs[images[0]].shape[1]
        if not {len(options.mean), len(options.std)} <= {1, channels}:
            raise InputError(f"images.mean and images.std must have 1 or {channels} values, to suit '{images[0]}'")
        self.photos = list_photos(folder)
        self.counts[images[0]] = len(self.photos)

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

    def half(self, which: int) -> "Samples":
        """Keeps the even (0) or odd (1) samples, and a random stream of their own. A lone sample is only varied."""
        self.random = np.random.default_rng([self.config.settings.verify.seed, which + 1])
        if min(self.counts.values(), default=0) > 1:
            self._part = slice(which, None, 2)
            self.counts = {name: len(range(count)[self._part]) for name, count in self.counts.items()}
        elif which == 0:
            self._first_turn = 1000
        return self

    def digest(self) -> str:
        files = [(path, path.stat()) for path in self.photos or filter(None, [self.data])]
        return digest([_digest_of(path, (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)) for path, s in files])

    def unused(self, limit: int) -> bool:
        """Whether some of the first `limit` samples have not been handed out."""
        return any(self.used[name] < min(count, limit) for name, count in self.counts.items())

    def draw(self, dims: Mapping[str, int]) -> dict[str, np.ndarray]:
        batch = {}
        for name, spec in self.inputs.items():
            shape = concrete(spec.shape, dims)
            if name in self.counts:
                values = np.stack([self._row(name, spec, shape[1:]) for _ in range(math.prod(shape[:1]))]).reshape(
                    shape
                )
            else:
                values = self._seeded(name, spec, shape)
            batch[name] = np.asarray(values).astype(numpy_dtype(spec.dtype), copy=False)
        return batch

    def _stream(self, name: str) -> Iterator[tuple[int, Any]]:
        """Each photo's path or array's row, over and over, with how many times the data has been gone through."""
        for turn in itertools.count(self._first_turn):
            for item in itertools.islice(
                self.photos or self.archive.rows(name), self._part.start, None, self._part.step
            ):
                yield turn, item

    def _row(self, name: str, spec: Spec, shape: tuple[int, ...]) -> np.ndarray:
        turn, item = next(self._streams[name])
        self.used[name] += 1
        if self.photos:
            return read_photo(item, shape, self.config.settings.images, self.random if turn else None)
        row = checked_values(np.asarray(item), spec, f"'{name}' in {self.data}")
        if row.shape != shape:  # a dynamic axis is cut or tiled
            row = row[np.ix_(*(np.arange(want) % have for want, have in zip(shape, row.shape, strict=True)))]
        if turn and shape:  # the same values in other places, so that they stay valid
            row = np.roll(row, turn if row.ndim == 1 else (turn // shape[-1], turn), tuple(range(row.ndim))[-2:])
        return row

    def _seeded(self, name: str, spec: Spec, shape: tuple[int, ...]) -> np.ndarray:
        span = self.config.inputs[name].range
        if not spec.floating:
            low, high = span or (0, 1)
            return self.random.integers(math.ceil(low), math.floor(high), shape, endpoint=True)
        if span:
            return span[0] + (span[1] - span[0]) * self.random.random(shape, np.float32)
        return self.random.standard_normal(shape, np.float32)


@functools.lru_cache(maxsize=1 << 16)
def _digest_of(path: Path, stamp: tuple[int, ...]) -> str:
    """A file is read again only if its `stamp` changed."""
    return file_digest(path)


def checked_values(array: np.ndarray, spec: Spec, label: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = array.astype(numpy_dtype(spec.dtype), copy=False)
    if not (np.isfinite(converted).all() if spec.floating else np.array_equal(converted, array)):
        raise InputError(f"{label} holds NaN, infinity or values that do not fit in {spec.dtype}")
    return converted
