"""A loaded bundle. Each set of shapes is captured once as a CUDA graph, and replayed from then on."""

import contextlib
import functools
import threading
import warnings
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from pipeline.base.dims import concrete
from pipeline.base.dtypes import numpy_dtype
from pipeline.base.errors import InputError
from pipeline.bundle.bundle import PLUGINS_FOLDER, Bundle
from pipeline.bundle.signature import Signature
from pipeline.runtime import dlpack
from pipeline.runtime.executor import Executor, Program
from pipeline.runtime.gpu import DeviceBuffer, Event, Graph, PinnedBuffer, Stream, get_gpu, result_pool
from pipeline.runtime.launcher import Launcher
from pipeline.runtime.memory import ALIGNMENT, padded
from pipeline.runtime.plugins import load_library
from pipeline.runtime.tensorrt import TensorRT, TensorRTRTX

EXECUTORS: dict[str, type[Executor]] = {"cuda": Launcher, "tensorrt": TensorRT, "tensorrt-rtx": TensorRTRTX}
MAX_GRAPHS = 256
MAX_IN_PLACE = 4
"""For each set of shapes, at most this many sets of input addresses get a graph that reads them without a copy."""
HITS_TO_CAPTURE, MAX_COUNTED = 3, 64
"""A layout of inputs gets such a graph after HITS_TO_CAPTURE calls. At most MAX_COUNTED layouts are counted at once."""
PIECE_BYTES = 2 << 20
_copiers = functools.cache(lambda: ThreadPoolExecutor(8, "trt-pipeline-copy"))


_Operand = np.ndarray | dlpack.View


class UnverifiedWarning(UserWarning):
    """The bundle has not been checked on a GPU."""


@dataclass(frozen=True)
class _Slot:
    """Where an input or output lives, in both the device's buffer and the pinned one."""

    offset: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: str


@dataclass
class _ShapeEntry:
    dims: dict[str, int]
    profile: int
    slots: dict[str, _Slot]
    base: int
    """The address of the engine's device buffer. All entries are dropped before that buffer is replaced."""
    io_bytes: int
    program: Program
    graph: Graph | None = None
    in_place: list[tuple] = field(default_factory=list)
    """The layouts of inputs that have a graph of their own."""
    hits: Counter[tuple] = field(default_factory=Counter)

    def addresses(self) -> tuple[dict[str, int], int]:
        """Returns the device address of each input and output, and that of the scratch memory after them."""
        return {name: self.base + slot.offset for name, slot in self.slots.items()}, self.base + self.io_bytes


@dataclass(frozen=True)
class Timing:
    milliseconds: list[float]
    device_bytes: int
    """The GPU memory of the weights, inputs, outputs, activations and workspace."""
    ops: dict[str, float]


class Engine:
    """`engine(image=x)` returns the outputs by name. Threads may share it; their calls take turns."""

    def __init__(self, bundle: Bundle, device: int = 0, trims: bool = True) -> None:
        """Without `trims`, an output whose length depends on data stays padded, and the counts are outputs too."""
        self.manifest = manifest = bundle.manifest
        self.signature: Signature = manifest
        self.gpu = gpu = get_gpu(device)
        EXECUTORS[manifest.backend].check_machine(manifest, gpu)
        self._dtypes = {name: numpy_dtype(spec.dtype) for name, spec in self.signature.inputs.items()}
        self._counts = self.signature.counts if trims else set()
        self._lock = threading.Lock()
        self._shapes: OrderedDict[tuple, _ShapeEntry] = OrderedDict()
        self._in_place: dict[tuple, tuple[_ShapeEntry, Graph]] = {}
        self._read_layout = dlpack.LayoutReader(gpu.index)
        self._memory: DeviceBuffer | None = None
        self._pinned: PinnedBuffer | None = None
        with gpu:
            for name, needs in manifest.plugins.items():
                load_library(bundle.path / PLUGINS_FOLDER / name, needs)
            self._stream, self._taken, self._done = Stream(gpu), Event(gpu), Event(gpu)
            self._last, self._unmarked = self._stream, False
            # Other threads wait for events of the engine's stream at any time, so captures have a stream of their own.
            self._capturing = Stream(gpu)
            self._executor = EXECUTORS[manifest.backend](bundle, gpu, self._stream)
        # Its last call may still be running, so all that it owns stays until that is done. This cannot be
        # `__del__`, which in a reference cycle runs after the event's own finalizer.
        gpu.owns(self, lambda owned: cu.cuEventSynchronize(owned["_done"].handle), vars(self))

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        """Returns NumPy arrays or, if any input is on the GPU, `CudaArray`s that are filled asynchronously.

        PyTorch tensors are read in the order of the current stream, like the operands of any op. Other inputs have been
        read when it returns. If the length of an output depends on data, the call waits for the GPU to find it.
        """
        with self._lock, self.gpu:
            layout, writer = self._read_layout(inputs)
            try:
                if known := self._in_place.get(layout):
                    self._take_turn(writer).launch(known[1])
                    return self._on_device(known[0])
                shaped, operands = self._accept(inputs)
                views = [operand for operand in operands.values() if isinstance(operand, dlpack.View)]
                if layout and shaped.graph and len(views) == len(operands) and not any(v.strides for v in views):
                    self._submit_on(writer, shaped, layout, [view.pointer for view in views])
                    return self._on_device(shaped)
                self._submit(shaped, operands)
                if not views:
                    return self._on_host(shaped)
                results = self._on_device(shaped)
                self._taken.synchronize()
                return results
            finally:
                if self._unmarked:
                    self._unmarked = False
                    self._last.record(self._done)

    def _take_turn(self, address: int) -> Stream:
        """Returns the stream at `address`, once it is ordered after the last call, whose memory it will use."""
        if address != self._last.address:
            self._last = self._stream if address == self._stream.address else Stream(self.gpu, address)
            self._last.wait(self._done)
        self._unmarked = True
        return self._last

    def _download(self, shaped: _ShapeEntry, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
        """Waits for the call, and returns the leading part of each of these outputs that has the given shape."""
        parts = {}
        for name, shape in shapes.items():
            slot = shaped.slots[name]
            part, nbytes = self._staged(shaped, slot), slot.nbytes
            if shape != slot.shape:
                part, nbytes = part[tuple(map(slice, shape))], shape[0] * part.strides[0]
            self._last.copy(self._host(shaped).pointer + slot.offset, shaped.base + slot.offset, nbytes)
            parts[name] = part
        self._last.synchronize()
        return {name: part.copy() for name, part in parts.items()}

    def _result_shapes(self, shaped: _ShapeEntry) -> dict[str, tuple[int, ...]]:
        if not self._counts:
            return {name: shaped.slots[name].shape for name in self.signature.outputs}
        return self.signature.true_shapes(shaped.dims, self._download(shaped, dict.fromkeys(self._counts, (1,))))

    def _on_host(self, shaped: _ShapeEntry) -> dict[str, Any]:
        return self._download(shaped, self._result_shapes(shaped))

    def _on_device(self, shaped: _ShapeEntry) -> dict[str, Any]:
        pool, results = result_pool(self.gpu), {}
        for name, shape in self._result_shapes(shaped).items():
            slot = shaped.slots[name]
            results[name] = dlpack.CudaArray(shaped.base + slot.offset, shape, slot.dtype, self._last, pool, slot.shape)
        return results

    def time(self, inputs: Mapping[str, Any], warmup: int = 10, runs: int = 100, by_op: bool = False) -> Timing:
        """Times the graph with CUDA events, on inputs that are already on the GPU."""
        with self._running(inputs) as shaped:
            milliseconds = self._stream.time(functools.partial(self._launch, shaped), warmup, runs)
            ops = {}
            if by_op:  # on a program of its own, as timing may leave one unfit for capture
                program = self._executor.program(shaped.dims, shaped.profile, self._stream)
                ops = program.time_ops(*shaped.addresses(), self._stream, min(runs, 20))
            device_bytes = self._executor.weight_bytes + shaped.io_bytes + shaped.program.scratch_bytes
            return Timing(milliseconds, device_bytes, ops)

    @contextlib.contextmanager
    def prepared(self, inputs: Mapping[str, Any]) -> Iterator[tuple[Program, dict[str, int], int, Stream]]:
        """Yields the program for these inputs, with the arguments of its `enqueue`."""
        with self._running(inputs) as shaped:
            yield shaped.program, *shaped.addresses(), self._stream

    @contextlib.contextmanager
    def _running(self, inputs: Mapping[str, Any]) -> Iterator[_ShapeEntry]:
        with self._lock, self.gpu:
            shaped, operands = self._accept(inputs)
            try:
                self._submit(shaped, operands)
                yield shaped
            finally:
                self._stream.synchronize()

    def _operand(self, name: str, value: Any) -> _Operand:
        value = dlpack.resolved(value)
        if (view := dlpack.on_gpu(value, self._stream)) is None:
            array = np.asarray(value)
            if array.dtype != self._dtypes[name]:
                self.signature.check_dtype(name, array.dtype.name)
            return array
        if view.device != self.gpu.index:
            raise InputError(f"the input '{name}' is on GPU {view.device}, but the engine is on GPU {self.gpu.index}")
        self.signature.check_dtype(name, view.dtype)
        return view

    def _upload(self, array: np.ndarray, shaped: _ShapeEntry, slot: _Slot) -> None:
        """Uploads through pinned memory. A large array is copied there by several threads, and sent on in pieces."""
        staged = self._staged(shaped, slot)
        device, host = shaped.base + slot.offset, self._host(shaped).pointer + slot.offset
        if slot.nbytes < 2 * PIECE_BYTES:
            np.copyto(staged, array)
            return self._stream.copy(device, host, slot.nbytes)
        if array.flags.c_contiguous:
            staged, array = staged.reshape(-1), array.reshape(-1)
        rows = max(PIECE_BYTES // staged.strides[0], 1)
        pieces = [slice(first, first + rows) for first in range(0, len(staged), rows)]
        copies = _copiers().map(lambda part: np.copyto(staged[part], array[part]), pieces)
        for piece, _ in zip(pieces, copies, strict=True):
            offset = piece.start * staged.strides[0]
            self._stream.copy(device + offset, host + offset, staged[piece].nbytes)

    def _accept(self, inputs: Mapping[str, Any]) -> tuple[_ShapeEntry, dict[str, _Operand]]:
        """Checks a call's inputs without launching anything, and returns the entry for their shapes and their views."""
        if inputs.keys() != self.signature.inputs.keys():
            self.signature.check_names(inputs)
        operands = {name: self._operand(name, inputs[name]) for name in self.signature.inputs}
        return self._shaped(tuple([operand.shape for operand in operands.values()])), operands

    def _submit(self, shaped: _ShapeEntry, operands: Mapping[str, _Operand]) -> None:
        """Copies the inputs in and launches the graph, on the engine's own stream. The first call captures it."""
        self._take_turn(self._stream.address)
        for name, operand in operands.items():
            slot = shaped.slots[name]
            if isinstance(operand, np.ndarray):
                self._upload(operand, shaped, slot)
                continue
            if operand.writer is not None:
                Stream(self.gpu, operand.writer).record(self._taken)
                self._stream.wait(self._taken)
            if operand.strides:
                self._upload(dlpack.download(operand, self._stream), shaped, slot)
            else:
                self._stream.copy(shaped.base + slot.offset, operand.pointer, slot.nbytes)
        self._stream.record(self._taken)
        if shaped.graph is None and not self.manifest.synchronizing_op:
            # Libraries finish setting up on their first run, which a capture does not allow.
            shaped.program.enqueue(*shaped.addresses(), self._stream)
            shaped.graph = self._capture(shaped.program, *shaped.addresses())
        self._launch(shaped)

    def _launch(self, shaped: _ShapeEntry) -> None:
        if shaped.graph:
            self._stream.launch(shaped.graph)
        else:
            shaped.program.enqueue(*shaped.addresses(), self._stream)

    def _capture(self, program: Program, pointers: Mapping[str, int], scratch: int) -> Graph:
        return self._capturing.capture(functools.partial(program.enqueue, pointers, scratch, self._capturing))

    def _submit_on(self, writer: int, shaped: _ShapeEntry, layout: tuple, addresses: Sequence[int]) -> None:
        """Copies the inputs in and launches the graph, on the stream `writer` that has written them."""
        assert shaped.graph
        stream = self._take_turn(writer)
        for name, address in zip(self.signature.inputs, addresses, strict=True):
            stream.copy(shaped.base + shaped.slots[name].offset, address, shaped.slots[name].nbytes)
        stream.launch(shaped.graph)
        # Inputs that keep coming at the same addresses get a graph that reads them there. A TensorRT context has one.
        room = isinstance(self._executor, Launcher) and len(shaped.in_place) < MAX_IN_PLACE
        if not room or any(address % ALIGNMENT for address in addresses):
            return
        if len(shaped.hits) >= MAX_COUNTED:
            shaped.hits.clear()
        shaped.hits[layout] += 1
        if shaped.hits[layout] >= HITS_TO_CAPTURE:
            pointers, scratch = shaped.addresses()
            pointers |= zip(self.signature.inputs, addresses, strict=True)
            self._in_place[layout] = shaped, self._capture(shaped.program, pointers, scratch)
            shaped.in_place.append(layout)

    def _host(self, shaped: _ShapeEntry) -> PinnedBuffer:
        if self._pinned is None or self._pinned.nbytes < shaped.io_bytes:
            self._pinned = PinnedBuffer(self.gpu, shaped.io_bytes)
        return self._pinned

    def _staged(self, shaped: _ShapeEntry, slot: _Slot) -> np.ndarray:
        return np.ndarray(slot.shape, numpy_dtype(slot.dtype), self._host(shaped).bytes, slot.offset)

    def _shaped(self, shapes: tuple[tuple[int, ...], ...]) -> _ShapeEntry:
        if shaped := self._shapes.get(shapes):
            self._shapes.move_to_end(shapes)
            return shaped
        dims, profile = self.signature.match(shapes)
        slots, end = {}, 0
        for name, spec in {**self.signature.inputs, **self.signature.outputs}.items():
            slots[name] = _Slot(end, spec.nbytes(dims), concrete(spec.shape, dims), spec.dtype)
            end += padded(spec.nbytes(dims))
        program = self._executor.program(dims, profile, self._stream)
        self._stream.synchronize()
        self._done.synchronize()
        if self._memory is None or self._memory.nbytes < end + program.scratch_bytes:
            # All shapes share one buffer, as large as the largest so far. The old graphs point into the old one.
            self._shapes.clear()
            self._in_place.clear()
            self._memory = None
            self._memory = DeviceBuffer(self.gpu, end + program.scratch_bytes)
        if len(self._shapes) >= MAX_GRAPHS:
            for layout in self._shapes.popitem(last=False)[1].in_place:
                del self._in_place[layout]
        shaped = self._shapes[shapes] = _ShapeEntry(dims, profile, slots, self._memory.pointer, end, program)
        return shaped


def load(path: str | Path | Bundle, device: int = 0) -> Engine:
    """Loads a bundle onto a GPU. Warns if the bundle was not verified on one."""
    bundle = Bundle.open(Path(path))
    bundle.check()
    if (verified := bundle.manifest.verified) != "gpu":
        state = "was only checked in a CPU simulation" if verified == "simulated" else "has not been verified"
        warnings.warn(f"{bundle.path} {state}; run `trt-pipeline verify` on a GPU", UnverifiedWarning, stacklevel=3)
    return Engine(bundle, device)
