"""Reading and writing `.npz` files."""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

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

    def headers(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """Each array's type and shape, without its data."""
        found = {}
        for name in self.names:
            with self._errors(), self._zip.open(f"{name}.npy") as file:
                first = np.lib.format.read_magic(file) == (1, 0)
                read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
                shape, _, dtype = read(file)
                found[name] = (dtype, shape)
        return found

    def read(self, name: str) -> np.ndarray:
        with self._errors(), self._zip.open(f"{name}.npy") as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
        # NumPy saves bfloat16 as two raw bytes.
        if array.dtype == "V2":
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
