"""Reading and writing NumPy's `.npz` and `.npy` files."""

import contextlib
import io
import math
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from pipeline.base.dtypes import numpy_dtype
from pipeline.base.errors import InputError
from pipeline.base.files import write_atomically

RESULTS_MARK = b"trt-pipeline results"
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar")
"""PyTorch's checkpoints have these. They hold arrays too, but only PyTorch may open them."""


class NpzFile:
    """Reads the arrays of an `.npz` file one at a time. A damaged file raises InputError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._errors():
            self._zip = zipfile.ZipFile(path)
        self.comment = self._zip.comment
        self.names = [name.removesuffix(".npy") for name in self._zip.namelist() if name.endswith(".npy")]

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"cannot read {self.path} as an .npz file: {error}") from None

    def _open(self, name: str) -> tuple[IO[bytes], tuple[int, ...], bool, np.dtype]:
        """Returns the array's open file, placed after its header, then its shape, Fortran-order flag and dtype."""
        with self._errors():
            file = self._zip.open(f"{name}.npy")
            first = np.lib.format.read_magic(file) == (1, 0)
            return file, *(np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(file)

    def headers(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """Returns each array's dtype and shape, without reading its data."""
        return {name: (dtype, shape) for name in self.names for _, shape, _, dtype in [self._open(name)]}

    def read(self, name: str) -> np.ndarray:
        with self._errors(), self._zip.open(f"{name}.npy") as file:
            return _native(np.lib.format.read_array(file, allow_pickle=False))

    def rows(self, name: str, indices: Iterable[int]) -> Iterator[np.ndarray]:
        """Yields entries of the leading axis, by rising index. Only one is in memory, unless the order is Fortran's."""
        file, shape, fortran, dtype = self._open(name)
        if fortran or not shape:
            yield from np.atleast_1d(self.read(name))[list(indices)]
            return
        with self._errors(), file:
            start, size = file.tell(), math.prod(shape[1:]) * dtype.itemsize
            for index in indices:
                file.seek(start + index * size)
                yield _native(np.frombuffer(file.read(size), dtype).reshape(shape[1:]))


def _native(array: np.ndarray) -> np.ndarray:
    """Returns the array in native byte order, with bfloat16 restored."""
    if array.dtype == "V2":  # how NumPy saves bfloat16
        return array.view(numpy_dtype("bfloat16"))
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    archive = NpzFile(path)
    return {name: archive.read(name) for name in archive.names}


def read_npy(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return _native(np.lib.format.read_array(file, allow_pickle=False))
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read {path} as an .npy file: {error}") from None


def check_replaceable(path: Path, sources: Iterable[Path], names: Collection[str]) -> None:
    """Raises InputError unless results with these names, computed from `sources`, can go to `path` with nothing lost.

    They may replace an empty file, or earlier results.
    """
    if not path.is_file() or not path.stat().st_size:
        return
    if any(source.exists() and path.samefile(source) for source in sources):
        raise InputError(f"--output {path} is the input file; choose another name")
    with contextlib.suppress(InputError):
        archive = NpzFile(path)
        if archive.comment == RESULTS_MARK or {*archive.names} == {*names}:
            return
    raise InputError(f"--output {path} exists, and does not hold earlier results; choose another name, or remove it")


def write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes the arrays atomically, with bfloat16 as float32. Unlike `np.savez`, it accepts any name."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = RESULTS_MARK
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array.astype("float32") if array.dtype.name == "bfloat16" else array)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.getvalue())
