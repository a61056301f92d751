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

from pipeline.dtypes import DTYPES, numpy_dtype
from pipeline.runtime.gpu import Event, Stream, ok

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
    """Someone else's array. It stays alive as long as the view does."""

    owner: object
    device: int
    pointer: int
    dtype: str
    shape: tuple[int, ...]
    strides: list[int] | None
    """In elements; None if it is contiguous."""
    writer: int | None = None
    """The stream that its owner works on, if the reader must order itself after it."""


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


def on_gpu(array: Any, stream: Stream) -> View | None:
    """A view of an array that is on a GPU. Unless it names a `writer`, `stream` may read it."""
    if exchange := _exchange(type(array)):  # type: ignore[arg-type]
        exchange.describe(array, tensor := _Tensor())
        if tensor.device_type not in (CUDA, CUDA_MANAGED):
            return None
        exchange.current_stream(CUDA, tensor.device_id, writer := ctypes.c_void_p())
        return _view(array, tensor, writer.value or 0)
    kind, index = (
        array.__dlpack_device__()
        if hasattr(array, "__dlpack_device__") and not isinstance(array, np.ndarray)
        else (None, None)
    )
    if kind not in (CUDA, CUDA_MANAGED):
        return None
    return view(array.__dlpack__(stream=stream.address if index == stream.gpu.index else -1))


class Glancer:
    """Tells, in few steps, whether arrays are laid out just like some that have been checked. One thread at a time."""

    _header = struct.Struct("QQiI16xQ")

    def __init__(self, device: int) -> None:
        self._device, self._tensor, self._writer = device, _Tensor(), ctypes.c_void_p()

    def __call__(self, arrays: Mapping[str, Any]) -> tuple[tuple, int]:
        """Their names, addresses, devices, types, shapes and strides, and the stream that writes them. Or nothing."""
        tensor, first = self._tensor, None
        layout: list[object] = []
        for name, array in arrays.items():
            if not (exchange := _exchange(type(array))) or exchange is not (first := first or exchange):  # type: ignore[arg-type]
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
    strides = tensor.strides[: tensor.rank] if tensor.strides else []
    step, contiguous = 1, True
    for size, stride in zip(reversed(shape), reversed(strides), strict=False):
        contiguous &= size == 1 or stride == step
        step *= size
    dtype = _NAMES.get((tensor.code, tensor.bits)) or f"DLPack type {tensor.code} of {tensor.bits} bits"
    pointer = (tensor.data or 0) + tensor.offset
    return View(owner, tensor.device_id, pointer, dtype, shape, None if contiguous else strides, writer)


def capsule(owner: object, pointer: int, shape: tuple[int, ...], dtype: str, device: tuple[int, int]) -> object:
    """NumPy makes the capsule, and so keeps `owner` alive with a deleter in C; it never reads the memory."""
    interface = {"version": 3, "data": (pointer, False), "shape": shape, "typestr": f"<u{DTYPES[dtype].size}"}
    made = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    tensor = _Tensor.from_address(_contents(made, b"dltensor"))
    tensor.device_type, tensor.device_id = device
    tensor.code = DTYPES[dtype].dlpack
    return made


def download(array: View, stream: Stream) -> np.ndarray:
    """A strided array's values, on the host."""
    assert array.strides
    dtype = numpy_dtype(array.dtype)
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    first = sum(reach for reach in reaches if reach < 0)
    span = np.empty(sum(map(abs, reaches)) + 1, dtype)
    stream.copy(span.ctypes.data, array.pointer + first * dtype.itemsize, span.nbytes)
    stream.synchronize()
    return np.ndarray(array.shape, dtype, span, -first * dtype.itemsize, [s * dtype.itemsize for s in array.strides])


def _free(pointer: int, ready: Event, readers: set[int]) -> None:
    """In the order of the default stream, after the writer and every reader. Other readers' streams may be gone."""
    cu.cuStreamWaitEvent(cu.CU_STREAM_LEGACY, ready.handle, 0)
    if readers - {cu.CU_STREAM_LEGACY}:
        cu.cuCtxSynchronize()
    cu.cuMemFreeAsync(pointer, cu.CU_STREAM_LEGACY)


class CudaArray:
    """A result on the GPU. `torch.from_dlpack` and `cupy.from_dlpack` take it without a copy."""

    def __init__(self, source: int, shape: tuple[int, ...], dtype: str, stream: Stream, pool: Any) -> None:
        """Copies from `source`, in the order of `stream`."""
        self.shape, self.dtype, self._gpu = shape, dtype, stream.gpu
        self.nbytes = math.prod(shape) * DTYPES[dtype].size
        self._readers: set[int] = set()
        self.pointer = int(ok(cu.cuMemAllocFromPoolAsync(self.nbytes, pool, stream.handle)))
        self._ready = Event(stream.gpu)
        stream.gpu.owns(self, _free, self.pointer, self._ready, self._readers)
        stream.copy(self.pointer, source, self.nbytes)
        stream.record(self._ready)

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._gpu.index

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        if copy or (dl_device and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a CudaArray is only shared as it is; use .numpy() for a copy on the host")
        reader = stream or cu.CU_STREAM_LEGACY
        self._readers.add(reader)
        with self._gpu:
            ok(
                cu.cuEventSynchronize(self._ready.handle)
                if reader < 0
                else cu.cuStreamWaitEvent(reader, self._ready.handle, 0)
            )
        return capsule(self, self.pointer, self.shape, self.dtype, self.__dlpack_device__())

    def numpy(self) -> np.ndarray:
        array = np.empty(self.shape, numpy_dtype(self.dtype))
        with self._gpu:
            ok(cu.cuEventSynchronize(self._ready.handle))
            ok(cu.cuMemcpyDtoH(array.ctypes.data, self.pointer, self.nbytes))
        return array

    def __repr__(self) -> str:
        return f"CudaArray({self.dtype}{list(self.shape)}, device {self._gpu.index})"
