"""Reading and writing `.npz` files."""

import contextlib
import io
import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from pipeline.dtypes import numpy_dtype
from pipeline.errors import InputError
from pipeline.files import write_atomically


class NpzFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._errors():
            self._zip = zipfile.ZipFile(path)
        self.names = [name.removesuffix(".npy") for name in self._zip.namelist() if name.endswith(".npy")]

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"cannot read {self.path} as an .npz file: {error}") from None

    def _open(self, name: str) -> tuple[IO[bytes], tuple[int, ...], bool, np.dtype]:
        """The array's file, just past its header; its shape; whether it is in Fortran order; and its type."""
        with self._errors():
            file = self._zip.open(f"{name}.npy")
            first = np.lib.format.read_magic(file) == (1, 0)
            return file, *(np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(file)

    def headers(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """Each array's type and shape, without its data."""
        return {name: (dtype, shape) for name in self.names for _, shape, _, dtype in [self._open(name)]}

    def read(self, name: str) -> np.ndarray:
        with self._errors(), self._zip.open(f"{name}.npy") as file:
            return _native(np.lib.format.read_array(file, allow_pickle=False))

    def rows(self, name: str) -> Iterator[np.ndarray]:
        """The entries of the leading axis. Only one is in memory, unless the array is in Fortran order."""
        file, shape, fortran, dtype = self._open(name)
        if fortran or not shape:
            yield from np.atleast_1d(self.read(name))
            return
        with self._errors(), file:
            for _ in range(shape[0]):
                yield _native(np.frombuffer(file.read(math.prod(shape[1:]) * dtype.itemsize), dtype).reshape(shape[1:]))


def _native(array: np.ndarray) -> np.ndarray:
    if array.dtype == "V2":  # how NumPy saves bfloat16
        return array.view(numpy_dtype("bfloat16"))
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    archive = NpzFile(path)
    return {name: archive.read(name) for name in archive.names}


def write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """bfloat16, which the format lacks, is written as float32. Unlike `np.savez`, it takes any name."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array.astype("float32") if array.dtype.name == "bfloat16" else array)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content.getvalue())
