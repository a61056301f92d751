"""Runs `torch.compile` in processes of its own, so that all the peers compile at once."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import torch

from benchmarks.measure import Timer, graph_timer

Setup = Callable[[], tuple[torch.nn.Module, Sequence[torch.Tensor]]]
"""Returns a module and its inputs, on the GPU. It must be picklable."""
Timing = Callable[[Callable[[], object]], Timer]


def _serve(pipe: Connection, setup: Setup, timing: Timing) -> None:
    """Compiles, says how much memory a call takes, and then times on request."""
    torch.set_num_threads(1)
    module, inputs = setup()
    call = functools.partial(torch.compile(module, dynamic=False), *inputs)
    call()
    torch.cuda.reset_peak_memory_stats()
    call()
    memory = torch.cuda.max_memory_allocated()
    timer = timing(call)
    pipe.send(memory)
    with contextlib.suppress(EOFError):  # the benchmark is over
        while pipe.recv():
            pipe.send(timer())


class Peer:
    """A `Timer` for a compiled module. Reading `memory` waits for the compile, and raises EOFError if that failed."""

    def __init__(self, setup: Setup, timing: Timing = graph_timer) -> None:
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, setup, timing), daemon=True).start()

    @functools.cached_property
    def memory(self) -> int:
        return self.pipe.recv()

    def __call__(self) -> list[float]:
        self.pipe.send(True)
        return self.pipe.recv()
