"""Arrays on the GPU, exchanged through DLPack."""

import ctypes
import functools
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from pipeline.base.dtypes import DTYPES, numpy_dtype
from pipeline.runtime.gpu import Event, ResultPool, Stream, ok

CUDA = 2
CUDA_MANAGED = 13
_NAMES = {(traits.dlpack, 8 * traits.size): name for name, traits in DTYPES.items()} | {(2, 64): "float64"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(slots=True)
class View:
    """An array that another library owns. The view keeps it alive."""

    owner: object
    device: int
    pointer: int
    dtype: str
    shape: tuple[int, ...]
    strides: list[int] | None
    """The strides in elements, or None if the array is contiguous."""
    writer: int | None = None
    """The stream that writes the array, if a reader must wait for that stream."""


class _Exchange(ctypes.Structure):
    """DLPack's table of C functions, which is many times faster than calling `__dlpack__`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("describe", ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_Tensor))),
        (
            "current_stream",
            ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p)),
        ),
    )


@functools.cache
def _exchange(kind: type) -> _Exchange | None:
    table = getattr(kind, "__dlpack_c_exchange_api__", None)
    exchange = _Exchange.from_address(_contents(table, b"dlpack_exchange_api")) if table else None
    return exchange if exchange and exchange.major == 1 and exchange.describe else None


def _is_negated(array: Any) -> bool:
    """Tells whether PyTorch holds the array's negation as a lazy flag, which DLPack does not carry."""
    return hasattr(array, "is_neg") and array.is_neg()


def resolved(array: Any) -> Any:
    """Returns the array, or a copy of it if its memory does not hold its values."""
    return array.resolve_neg() if _is_negated(array) else array


def on_gpu(array: Any, stream: Stream) -> View | None:
    """Returns a view of an array, or None if it is not on a GPU. `stream` must wait for the view's `writer`, if any."""
    if exchange := _exchange(type(array)):  # type: ignore[arg-type]
        exchange.describe(array, tensor := _Tensor())
        if tensor.device_type not in (CUDA, CUDA_MANAGED):
            return None
        exchange.current_stream(CUDA, tensor.device_id, writer := ctypes.c_void_p())
        return _view(array, tensor, writer.value or 0)
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return None
    kind, index = array.__dlpack_device__()
    if kind not in (CUDA, CUDA_MANAGED):
        return None
    return view(array.__dlpack__(stream=stream.address if index == stream.gpu.index else -1))


class LayoutReader:
    """Reads a cheap key of the inputs' layout, so that a repeated call can skip its checks. It is not thread-safe."""

    _header = struct.Struct("QQiI16xQ")

    def __init__(self, device: int) -> None:
        self._device, self._tensor, self._writer = device, _Tensor(), ctypes.c_void_p()

    def __call__(self, arrays: Mapping[str, Any]) -> tuple[tuple, int]:
        """Returns the arrays' names, addresses, devices, types, shapes and strides, and the stream that writes them.

        The layout is empty unless all of them are on a GPU, and have DLPack's fast exchange.
        """
        tensor, first = self._tensor, None
        layout: list[object] = []
        for name, array in arrays.items():
            if not (exchange := _exchange(type(array))) or exchange is not (first := first or exchange):  # type: ignore[arg-type]
                return (), 0
            if _is_negated(array):
                return (), 0
            exchange.describe(array, tensor)
            header = self._header.unpack_from(tensor)
            layout += name, header, *tensor.shape[: header[2]], *tensor.strides[: header[2]]
        if not first or tensor.device_type != CUDA:
            return (), 0
        first.current_stream(CUDA, self._device, self._writer)
        return tuple(layout), self._writer.value or 0


def view(capsule: object) -> View:
    return _view(capsule, _Tensor.from_address(_contents(capsule, b"dltensor")))


def _view(owner: object, tensor: _Tensor, writer: int | None = None) -> View:
    shape = tuple(tensor.shape[: tensor.rank])
    # CuPy divides a negative stride in bytes as an unsigned number. Wrapping the product to 64 bits restores it.
    width = max(tensor.bits // 8, 1)
    strides = (
        [ctypes.c_int64(s * width).value // width for s in tensor.strides[: tensor.rank]] if tensor.strides else []
    )
    step, contiguous = 1, True
    for size, stride in zip(reversed(shape), reversed(strides), strict=False):
        contiguous &= size == 1 or stride == step
        step *= size
    dtype = _NAMES.get((tensor.code, tensor.bits)) or f"DLPack type {tensor.code} of {tensor.bits} bits"
    pointer = (tensor.data or 0) + tensor.offset
    return View(owner, tensor.device_id, pointer, dtype, shape, None if contiguous else strides, writer)


def capsule(owner: object, pointer: int, shape: tuple[int, ...], dtype: str, device: tuple[int, int]) -> object:
    """Returns a DLPack capsule of the memory at `pointer`.

    NumPy makes the capsule, and so keeps `owner` alive with a deleter in C. It never reads the memory.
    """
    interface = {"version": 3, "data": (pointer, False), "shape": shape, "typestr": f"<u{DTYPES[dtype].size}"}
    made = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    tensor = _Tensor.from_address(_contents(made, b"dltensor"))
    tensor.device_type, tensor.device_id = device
    tensor.code = DTYPES[dtype].dlpack
    return made


def download(array: View, stream: Stream) -> np.ndarray:
    """Copies a strided array's values to the host."""
    assert array.strides
    dtype = numpy_dtype(array.dtype)
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    first = sum(reach for reach in reaches if reach < 0)
    span = np.empty(sum(map(abs, reaches)) + 1, dtype)
    stream.copy(span.ctypes.data, array.pointer + first * dtype.itemsize, span.nbytes)
    stream.synchronize()
    return np.ndarray(array.shape, dtype, span, -first * dtype.itemsize, [s * dtype.itemsize for s in array.strides])


class CudaArray:
    """A result on the GPU. `torch.from_dlpack` and `cupy.from_dlpack` take it without a copy."""

    def __init__(
        self, source: int, shape: tuple[int, ...], dtype: str, stream: Stream, pool: ResultPool, padded: tuple[int, ...]
    ) -> None:
        """Allocates the array from `pool`, and enqueues a copy on `stream`.

        The address `source` holds an array of the shape `padded`, and this one is its leading part along each axis.
        """
        self.shape, self.dtype, self._gpu, self._pool = shape, dtype, stream.gpu, pool
        self.nbytes = math.prod(shape) * DTYPES[dtype].size
        self.pointer = pool.allocate(self, max(self.nbytes, 1), stream)
        self._ready = Event(stream.gpu)
        if shape[1:] == padded[1:]:
            stream.copy(self.pointer, source, self.nbytes)
        elif self.nbytes:
            self._copy_runs(source, padded, stream)
        stream.record(self._ready)

    def _copy_runs(self, source: int, padded: tuple[int, ...], stream: Stream) -> None:
        """Copies a leading part that is not contiguous, one contiguous run at a time."""
        last = max(axis for axis, length in enumerate(self.shape) if length != padded[axis])
        run, pitch = (math.prod(shape[last:]) * DTYPES[self.dtype].size for shape in (self.shape, padded))
        for number, index in enumerate(np.ndindex(self.shape[:last])):
            stream.copy(
                self.pointer + number * run, source + int(np.ravel_multi_index(index, padded[:last])) * pitch, run
            )

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._gpu.index

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        if copy or (dl_device and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a CudaArray is only shared as it is; use .numpy() for a copy on the host")
        reader = stream or cu.CU_STREAM_LEGACY
        with self._gpu:
            if reader < 0:
                self._ready.synchronize()
            else:
                ok(cu.cuStreamWaitEvent(reader, self._ready.handle, 0))
        return capsule(self, self.pointer, self.shape, self.dtype, self.__dlpack_device__())

    def numpy(self) -> np.ndarray:
        array = np.empty(self.shape, numpy_dtype(self.dtype))
        with self._gpu:
            self._ready.synchronize()
            self._pool.stream.copy(array.ctypes.data, self.pointer, self.nbytes)
            self._pool.stream.synchronize()
        return array

    def __repr__(self) -> str:
        return f"CudaArray({self.dtype}{list(self.shape)}, device {self._gpu.index})"
