"""The CUDA driver: devices, memory, streams, graphs and timing."""

import contextlib
import ctypes
import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from cuda.bindings import driver as cu

from pipeline.base.errors import MachineError, PipelineError

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def ok(result: tuple[Any, ...]) -> Any:
    """Returns the value of a driver call, or raises its error."""
    if not result[0]:
        return result[1] if len(result) == 2 else result[1:]
    if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MachineError("the GPU is out of memory. Use a smaller batch, or free the memory that others hold")
    raise PipelineError(f"CUDA failed with {result[0].name}: {cu.cuGetErrorString(result[0])[1].decode()}")


class _Thread(threading.local):
    """A thread's stream capture modes from before each `with gpu:` that it is inside."""

    def __init__(self) -> None:
        self.capture_modes: list[Any] = []


_thread = _Thread()


@dataclass(frozen=True)
class Gpu:
    """A CUDA device. `with gpu:` makes its primary context, which PyTorch and CuPy share, current.

    It also relaxes the thread's stream capture mode. In the default mode, allocating, freeing or waiting would
    invalidate a capture that any other thread has begun, as `torch.cuda.graph` does.
    """

    index: int
    name: str
    architecture: int

    @functools.cached_property
    def context(self) -> Any:
        return ok(cu.cuDevicePrimaryCtxRetain(ok(cu.cuDeviceGet(self.index))))

    def __enter__(self) -> Self:
        ok(cu.cuCtxPushCurrent(self.context))
        _thread.capture_modes.append(cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1])
        return self

    def __exit__(self, *_: object) -> None:
        cu.cuThreadExchangeStreamCaptureMode(_thread.capture_modes.pop())
        cu.cuCtxPopCurrent()

    def release(self, function: Callable[..., object], *handles: object) -> None:
        """Frees something from a finalizer, which may run on any thread, or in a forked process that has no context."""
        with contextlib.suppress(PipelineError), self:
            function(*handles)

    def owns(self, holder: object, function: Callable[..., object], *handles: object) -> None:
        """Calls `function` when `holder` is collected. At exit, the driver cleans up."""
        weakref.finalize(holder, self.release, function, *handles).atexit = False


@functools.cache
def get_gpu(index: int = 0) -> Gpu:
    try:
        status = cu.cuInit(0)[0]
    except RuntimeError:
        raise MachineError("no GPU: the NVIDIA driver is not installed") from None
    if status != cu.CUresult.CUDA_SUCCESS:
        raise MachineError(f"no GPU: the NVIDIA driver reports {status.name}")
    if (version := ok(cu.cuDriverGetVersion())) < 13000:
        raise MachineError(
            f"no usable GPU: the driver is for CUDA {version // 1000}; CUDA 13 needs release 580 or later"
        )
    if not 0 <= index < (count := ok(cu.cuDeviceGetCount())):
        raise MachineError(f"there is no GPU {index}; this machine has {count}")
    device, attribute = ok(cu.cuDeviceGet(index)), cu.CUdevice_attribute
    major = ok(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    minor = ok(cu.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    return Gpu(index, ok(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode().strip(), 10 * major + minor)


def find_gpu() -> Gpu | str:
    """Returns the first GPU, or why there is none."""
    try:
        return get_gpu()
    except MachineError as error:
        return str(error)


class DeviceBuffer:
    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self.nbytes = nbytes
        self.pointer = int(ok(cu.cuMemAlloc(max(nbytes, 1))))
        gpu.owns(self, cu.cuMemFree, self.pointer)


class PinnedBuffer:
    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self.nbytes = nbytes
        self.pointer = int(ok(cu.cuMemHostAlloc(max(nbytes, 1), 0)))
        self.bytes = np.ctypeslib.as_array(ctypes.cast(self.pointer, ctypes.POINTER(ctypes.c_uint8)), (nbytes,))
        gpu.owns(self, cu.cuMemFreeHost, self.pointer)


class Event:
    def __init__(self, gpu: Gpu, timed: bool = False) -> None:
        self.handle = ok(cu.cuEventCreate(0 if timed else int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        gpu.owns(self, cu.cuEventDestroy, self.handle)

    def synchronize(self) -> None:
        ok(cu.cuEventSynchronize(self.handle))

    def milliseconds_to(self, later: "Event") -> float:
        return ok(cu.cuEventElapsedTime(self.handle, later.handle))


class Graph:
    def __init__(self, gpu: Gpu, handle: Any) -> None:
        self.handle = handle
        gpu.owns(self, cu.cuGraphExecDestroy, handle)


class Stream:
    def __init__(self, gpu: Gpu, address: int | None = None) -> None:
        """Creates a stream, or else wraps someone else's at `address`."""
        if address is None:
            address = int(ok(cu.cuStreamCreate(int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))))
            gpu.owns(self, cu.cuStreamDestroy, address)
        self.gpu, self.address, self.handle = gpu, address, cu.CUstream(address)

    def synchronize(self) -> None:
        ok(cu.cuStreamSynchronize(self.handle))

    def copy(self, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            ok(cu.cuMemcpyAsync(to, source, nbytes, self.handle))

    def record(self, event: Event) -> None:
        ok(cu.cuEventRecord(event.handle, self.handle))

    def record_in_graph(self, event: Event) -> None:
        """Has the graph that is being captured record the event each time that it runs."""
        external = int(cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
        ok(cu.cuEventRecordWithFlags(event.handle, self.handle, external))

    def wait(self, event: Event) -> None:
        ok(cu.cuStreamWaitEvent(self.handle, event.handle, 0))

    def launch(self, graph: Graph) -> None:
        ok(cu.cuGraphLaunch(graph.handle, self.handle))

    def capture(self, enqueue: Callable[[], object]) -> Graph:
        # Relaxed, because Python may free another engine's memory at any moment.
        ok(cu.cuStreamBeginCapture(self.handle, _RELAXED))
        try:
            enqueue()
        finally:
            ended = cu.cuStreamEndCapture(self.handle)
        graph = ok(ended)
        try:
            return Graph(self.gpu, ok(cu.cuGraphInstantiate(graph, 0)))
        finally:
            cu.cuGraphDestroy(graph)

    def time(self, enqueue: Callable[[], object], warmup: int, runs: int) -> list[float]:
        """Returns the GPU time, in milliseconds, of each of `runs` calls that are queued back to back."""
        events = [Event(self.gpu, timed=True) for _ in range(runs + 1)]
        for _ in range(warmup):
            enqueue()
        self.record(events[0])
        for event in events[1:]:
            enqueue()
            self.record(event)
        self.synchronize()
        return [start.milliseconds_to(end) for start, end in itertools.pairwise(events)]


class ResultPool:
    """The memory of results, which is reused only after every stream on the device has finished reading it.

    A reader may hand a result to a stream that DLPack never names, and PyTorch's `record_stream` ignores any tensor
    that came through DLPack. So dropped results are set aside, and one wait for the device frees many of them.
    """

    MAX_DROPPED, MAX_DROPPED_BYTES = 256, 128 << 20
    KEPT_BYTES = 256 << 20
    """The pool keeps this much of what is freed, so that calls do not wait for the system."""

    def __init__(self, gpu: Gpu) -> None:
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = gpu.index
        self.handle = ok(cu.cuMemPoolCreate(properties))
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        ok(cu.cuMemPoolSetAttribute(self.handle, threshold, cu.cuuint64_t(self.KEPT_BYTES)))
        self.stream = Stream(gpu)
        # This shares the driver's block with the allocation that `_free_waiting` makes, so that one maps no memory.
        self._anchor = DeviceBuffer(gpu, 1)
        self._dropped: deque[tuple[int, int]] = deque()
        self._waiting: list[int] = []
        self._waiting_bytes = 0
        self._lock = threading.Lock()

    def allocate(self, holder: object, nbytes: int, stream: Stream) -> int:
        """Returns memory that `stream` may write, and that lives at least as long as `holder`."""
        pointer = int(ok(cu.cuMemAllocFromPoolAsync(nbytes, self.handle, stream.handle)))
        weakref.finalize(holder, self._drop, pointer, nbytes).atexit = False
        return pointer

    def _drop(self, pointer: int, nbytes: int) -> None:
        # A finalizer may interrupt the thread that holds the lock, so it leaves its work to that thread.
        self._dropped.append((pointer, nbytes))
        while self._dropped and self._lock.acquire(blocking=False):
            try:
                self._set_aside()
            finally:
                self._lock.release()

    def _set_aside(self) -> None:
        while self._dropped:
            pointer, nbytes = self._dropped.popleft()
            self._waiting.append(pointer)
            self._waiting_bytes += nbytes
        if len(self._waiting) >= self.MAX_DROPPED or self._waiting_bytes >= self.MAX_DROPPED_BYTES:
            self.stream.gpu.release(self._free_waiting)

    def _free_waiting(self) -> None:
        # Freeing a plain allocation waits for every stream. Unlike cuCtxSynchronize and cuCtxRecordEvent, it does not
        # invalidate the stream captures that are under way.
        ok(cu.cuMemFree(ok(cu.cuMemAlloc(1))))
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        for pointer in waiting:
            cu.cuMemFreeAsync(pointer, self.stream.handle)
        self.stream.synchronize()  # which is when the pool gives back what it does not keep


result_pool = functools.cache(ResultPool)
