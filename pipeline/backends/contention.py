"""Finds out whether other work is using the GPU, which would make any timing on it meaningless."""

import itertools
import statistics

from cuda.bindings import driver as cu

from pipeline.runtime.gpu import DeviceBuffer, Event, Stream, ok

PROBE_BYTES, FILLS, INTERVALS = 32 << 20, 12, 80
"""The probe writes 30 GiB, so that it spans several of the time slices that processes get."""
MAX_SLOWDOWN = 1.2


def is_busy(stream: Stream) -> bool:
    """Fills memory in equal intervals, and tells whether they took longer on average than the fast ones did.

    They are all in one graph, so that a slow host cannot delay them.
    """
    memory, events = DeviceBuffer(stream.gpu, PROBE_BYTES), [Event(stream.gpu, timed=True) for _ in range(INTERVALS)]

    def probe() -> None:
        for event in events:
            for _ in range(FILLS):
                ok(cu.cuMemsetD32Async(memory.pointer, 0, PROBE_BYTES // 4, stream.handle))
            stream.record_in_graph(event)

    graph = stream.capture(probe)
    stream.launch(graph)
    stream.synchronize()
    times = [start.milliseconds_to(end) for start, end in itertools.pairwise(events)]
    return statistics.mean(times) > MAX_SLOWDOWN * statistics.quantiles(times)[0]
