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

from pipeline.dims import concrete
from pipeline.dtypes import numpy_dtype
from pipeline.errors import InputError
from pipeline.runtime import dlpack
from pipeline.runtime.bundle import PLUGINS_FOLDER, Bundle
from pipeline.runtime.compatibility import check_machine
from pipeline.runtime.executor import Executor, Program
from pipeline.runtime.gpu import DeviceBuffer, Event, Graph, PinnedBuffer, Stream, get_gpu, result_pool
from pipeline.runtime.launcher import Launcher
from pipeline.runtime.memory import ALIGNMENT, padded
from pipeline.runtime.plugins import load_library
from pipeline.runtime.signature import Signature
from pipeline.runtime.tensorrt import TensorRT

MAX_GRAPHS = 256
MAX_IN_PLACE = 4
"""For each set of shapes, how many sets of input addresses get a graph that reads them where they lie."""
SIGHTINGS, MAX_SIGHTED = 3, 64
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
class _Shaped:
    dims: dict[str, int]
    profile: int
    slots: dict[str, _Slot]
    io_bytes: int
    program: Program
    graph: Graph | None = None
    in_place: list[tuple] = field(default_factory=list)
    """The layouts of inputs that have a graph of their own."""
    sighted: Counter[tuple] = field(default_factory=Counter)


@dataclass(frozen=True)
class Timing:
    milliseconds: list[float]
    device_bytes: int
    """Weights, inputs, outputs, activations and workspace."""
    ops: dict[str, float]


class Engine:
    """`engine(image=x)` returns the outputs by name. Threads may share it; their calls take turns."""

    def __init__(self, bundle: Bundle, device: int = 0) -> None:
        self.manifest = manifest = bundle.manifest
        self.signature = Signature.load(manifest)
        self.gpu = gpu = get_gpu(device)
        check_machine(manifest, gpu)
        self._dtypes = {name: numpy_dtype(spec.dtype) for name, spec in self.signature.inputs.items()}
        self._lock = threading.Lock()
        self._shapes: OrderedDict[tuple, _Shaped] = OrderedDict()
        self._in_place: dict[tuple, tuple[_Shaped, Graph]] = {}
        self._glance = dlpack.Glancer(gpu.index)
        self._memory: DeviceBuffer | None = None
        self._pinned: PinnedBuffer | None = None
        with gpu:
            for name, needs in manifest["plugins"].items():
                load_library(bundle.path / PLUGINS_FOLDER / name, needs)
            self._stream, self._taken, self._done = Stream(gpu), Event(gpu), Event(gpu)
            self._last, self._unmarked = self._stream, False
            self._executor: Executor = (Launcher if manifest["backend"] == "cuda" else TensorRT)(
                bundle, gpu, self._stream
            )
        # Its last call may still be running, so all that it owns stays until that is done. This cannot be
        # `__del__`, which in a reference cycle runs after the event's own finalizer.
        gpu.owns(self, lambda owned: cu.cuEventSynchronize(owned["_done"].handle), vars(self))

    def __call__(self, /, **inputs: Any) -> dict[str, Any]:
        """NumPy in, NumPy out. If any input is on the GPU, the results are `CudaArray`s, and may still be on their way.

        PyTorch tensors are read in the order of the current stream, like the operands of any op. Other inputs have been
        read when it returns.
        """
        with self._lock, self.gpu:
            layout, writer = self._glance(inputs)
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
        """The stream at `address`, once it is ordered after the last call, whose memory it will use."""
        if address != self._last.address:
            self._last = self._stream if address == self._stream.address else Stream(self.gpu, address)
            self._last.wait(self._done)
        self._unmarked = True
        return self._last

    def _on_host(self, shaped: _Shaped) -> dict[str, Any]:
        assert self._memory
        outputs = {name: shaped.slots[name] for name in self.signature.outputs}
        for slot in outputs.values():
            self._stream.copy(self._host(shaped).pointer + slot.offset, self._memory.pointer + slot.offset, slot.nbytes)
        self._stream.synchronize()
        return {name: self._staged(shaped, slot).copy() for name, slot in outputs.items()}

    def _on_device(self, shaped: _Shaped) -> dict[str, Any]:
        assert self._memory
        pool, outputs = result_pool(self.gpu), ((name, shaped.slots[name]) for name in self.signature.outputs)
        return {
            name: dlpack.CudaArray(self._memory.pointer + slot.offset, slot.shape, slot.dtype, self._last, pool)
            for name, slot in outputs
        }

    def time(self, inputs: Mapping[str, Any], warmup: int = 10, runs: int = 100, by_op: bool = False) -> Timing:
        """Times the graph with CUDA events, on inputs that are already on the GPU."""
        with self._running(inputs) as shaped:
            assert shaped.graph
            milliseconds = self._stream.time(functools.partial(self._stream.launch, shaped.graph), warmup, runs)
            ops = {}
            if by_op:  # on a program of its own, as timing may leave one unfit for capture
                program = self._executor.program(shaped.dims, shaped.profile, self._stream)
                ops = program.time_ops(*self._addresses(shaped), self._stream, min(runs, 20))
            return Timing(
                milliseconds, self._executor.weight_bytes + shaped.io_bytes + shaped.program.scratch_bytes, ops
            )

    @contextlib.contextmanager
    def prepared(self, inputs: Mapping[str, Any]) -> Iterator[tuple[Program, dict[str, int], int, Stream]]:
        """For tools: the program for these inputs, with the arguments of its `enqueue`."""
        with self._running(inputs) as shaped:
            yield shaped.program, *self._addresses(shaped), self._stream

    @contextlib.contextmanager
    def _running(self, inputs: Mapping[str, Any]) -> Iterator[_Shaped]:
        with self._lock, self.gpu:
            shaped, operands = self._accept(inputs)
            try:
                self._submit(shaped, operands)
                yield shaped
            finally:
                self._stream.synchronize()

    def _operand(self, name: str, value: Any) -> _Operand:
        if (view := dlpack.on_gpu(value, self._stream)) is None:
            array = np.asarray(value)
            if array.dtype != self._dtypes[name]:
                self.signature.check_dtype(name, array.dtype.name)
            return array
        if view.device != self.gpu.index:
            raise InputError(f"the input '{name}' is on GPU {view.device}, but the engine is on GPU {self.gpu.index}")
        self.signature.check_dtype(name, view.dtype)
        return view

    def _upload(self, array: np.ndarray, shaped: _Shaped, slot: _Slot) -> None:
        """Through pinned memory. A large array is copied there by several threads, and sent on piece by piece."""
        assert self._memory
        staged, device, host = (
            self._staged(shaped, slot),
            self._memory.pointer + slot.offset,
            self._host(shaped).pointer + slot.offset,
        )
        if slot.nbytes < 2 * PIECE_BYTES:
            np.copyto(staged, array)
            return self._stream.copy(device, host, slot.nbytes)
        if array.flags.c_contiguous:
            staged, array = staged.reshape(-1), array.reshape(-1)
        rows = max(PIECE_BYTES // staged.strides[0], 1)
        pieces = [slice(first, first + rows) for first in range(0, len(staged), rows)]
        for piece, _ in zip(
            pieces, _copiers().map(lambda part: np.copyto(staged[part], array[part]), pieces), strict=True
        ):
            offset = piece.start * staged.strides[0]
            self._stream.copy(device + offset, host + offset, staged[piece].nbytes)

    def _accept(self, inputs: Mapping[str, Any]) -> tuple[_Shaped, dict[str, _Operand]]:
        """Checks a call. Launches nothing."""
        if inputs.keys() != self.signature.inputs.keys():
            self.signature.check_names(inputs)
        operands = {name: self._operand(name, inputs[name]) for name in self.signature.inputs}
        return self._shaped(tuple([operand.shape for operand in operands.values()])), operands

    def _submit(self, shaped: _Shaped, operands: Mapping[str, _Operand]) -> None:
        """Runs on the engine's own stream."""
        assert self._memory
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
                self._stream.copy(self._memory.pointer + slot.offset, operand.pointer, slot.nbytes)
        self._stream.record(self._taken)
        if shaped.graph is None:
            enqueue = functools.partial(shaped.program.enqueue, *self._addresses(shaped), self._stream)
            enqueue()  # libraries finish setting up on their first run, which a capture does not allow
            shaped.graph = self._stream.capture(enqueue)
        self._stream.launch(shaped.graph)

    def _submit_on(self, writer: int, shaped: _Shaped, layout: tuple, addresses: Sequence[int]) -> None:
        """Runs on the stream that has written the inputs."""
        assert self._memory and shaped.graph
        stream = self._take_turn(writer)
        for name, address in zip(self.signature.inputs, addresses, strict=True):
            stream.copy(self._memory.pointer + shaped.slots[name].offset, address, shaped.slots[name].nbytes)
        stream.launch(shaped.graph)
        # Inputs that keep coming at the same addresses get a graph that reads them there. A TensorRT context has one.
        room = isinstance(self._executor, Launcher) and len(shaped.in_place) < MAX_IN_PLACE
        if not room or any(address % ALIGNMENT for address in addresses):
            return
        if len(shaped.sighted) >= MAX_SIGHTED:
            shaped.sighted.clear()
        shaped.sighted[layout] += 1
        if shaped.sighted[layout] >= SIGHTINGS:
            pointers, scratch = self._addresses(shaped)
            pointers |= zip(self.signature.inputs, addresses, strict=True)
            enqueue = functools.partial(shaped.program.enqueue, pointers, scratch, self._stream)
            self._in_place[layout] = shaped, self._stream.capture(enqueue)
            shaped.in_place.append(layout)

    def _addresses(self, shaped: _Shaped) -> tuple[dict[str, int], int]:
        assert self._memory
        base = self._memory.pointer
        return {name: base + slot.offset for name, slot in shaped.slots.items()}, base + shaped.io_bytes

    def _host(self, shaped: _Shaped) -> PinnedBuffer:
        if self._pinned is None or self._pinned.nbytes < shaped.io_bytes:
            self._pinned = PinnedBuffer(self.gpu, shaped.io_bytes)
        return self._pinned

    def _staged(self, shaped: _Shaped, slot: _Slot) -> np.ndarray:
        return np.ndarray(slot.shape, numpy_dtype(slot.dtype), self._host(shaped).bytes, slot.offset)

    def _shaped(self, shapes: tuple[tuple[int, ...], ...]) -> _Shaped:
        if shaped := self._shapes.get(shapes):
            self._shapes.move_to_end(shapes)
            return shaped
        dims, profile = self.signature.match(shapes)
        slots, end = {}, 0
        for name, spec in {**self.signature.inputs, **self.signature.outputs}.items():
            slots[name] = _Slot(end, spec.nbytes(dims), concrete(spec.shape, dims), spec.dtype)
            end += padded(spec.nbytes(dims))
        shaped = _Shaped(dims, profile, slots, end, self._executor.program(dims, profile, self._stream))
        self._stream.synchronize()
        self._done.synchronize()
        if self._memory is None or self._memory.nbytes < end + shaped.program.scratch_bytes:
            # All shapes share one buffer, as large as the largest so far. The old graphs point into the old one.
            self._shapes.clear()
            self._in_place.clear()
            self._memory = None
            self._memory = DeviceBuffer(self.gpu, end + shaped.program.scratch_bytes)
        if len(self._shapes) >= MAX_GRAPHS:
            for layout in self._shapes.popitem(last=False)[1].in_place:
                del self._in_place[layout]
        self._shapes[shapes] = shaped
        return shaped


def load(path: str | Path | Bundle, device: int = 0) -> Engine:
    """Loads a bundle onto a GPU. Warns if the bundle was not verified on one."""
    bundle = Bundle.open(Path(path))
    bundle.check()
    if (verified := bundle.manifest["verified"]) != "gpu":
        state = "was only checked in a CPU simulation" if verified == "simulated" else "has not been verified"
        warnings.warn(f"{bundle.path} {state}; run `trt-pipeline verify` on a GPU", UnverifiedWarning, stacklevel=3)
    return Engine(bundle, device)
