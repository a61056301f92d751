"""Estimates a network's memory, to split a large batch for the CPU and to refuse shapes that cannot fit."""

import bisect
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from cuda.bindings import driver as cu

from pipeline.base.errors import MachineError
from pipeline.config.schema import Range
from pipeline.ir import Domain, Network, names
from pipeline.passes.batching import batching
from pipeline.runtime.gpu import Gpu, ok
from pipeline.runtime.memory import Lifetime, place

Runner = Callable[..., Mapping[str, np.ndarray]]
"""A network that is ready to run. It takes the inputs as keyword arguments."""
Start = Callable[[Network], Runner]
"""A function that makes a network ready to run, in the same way as the engine under test."""

PIECE_BYTES = 256 << 20
CPU_OVERHEAD = 4
"""ONNX Runtime holds about this many times a network's live tensors, as each op is several nodes there."""
INPUT_COPIES, OUTPUT_COPIES = 3, 14
"""An input takes this many times its float32 size while it is drawn, and an output while it is compared."""


def activation_bytes(network: Network, dims: Mapping[str, int]) -> int:
    """Returns the size of the ops' results, when those that are not alive at the same time share memory."""
    last_use = {name: index for index, node in enumerate(network.nodes) for name in node.input_names}
    return place(
        Lifetime(name, network.tensors[name].nbytes(dims), index, last_use.get(name, index))
        for index, node in enumerate(network.nodes)
        for name in node.result_names
    )[1]


def sample_dim(network: Network) -> str | None:
    """Returns the dim that leads every input and output, if the network treats each sample along it alone."""
    leading = names(*next(iter(network.inputs.values())).shape[:1])
    if len(leading) != 1:
        return None
    any_batch = dict.fromkeys(leading, Range(min=1, opt=1, max=2))
    relaxed = replace(network, domain=Domain([{**profile, **any_batch} for profile in network.domain.profiles]))
    return leading.pop() if batching(relaxed).max_batch_size else None


def piece_size(network: Network, dim: str, dims: Mapping[str, int]) -> int:
    """Returns how many samples the CPU takes at a time."""
    step = max(profile[dim].multiple_of for profile in network.domain.profiles)
    if dims[dim] <= step:  # there is only one piece, and planning its memory is slow
        return step
    return step * max(PIECE_BYTES // (CPU_OVERHEAD * activation_bytes(network, {**dims, dim: step})), 1)


def _host_bytes(network: Network, dim: str | None, dims: Mapping[str, int]) -> int:
    piece = {**dims, dim: min(piece_size(network, dim, dims), dims[dim])} if dim else dims
    inputs, outputs = (sum(network.tensors[n].nbytes(dims) for n in side) for side in (network.inputs, network.outputs))
    return INPUT_COPIES * inputs + OUTPUT_COPIES * outputs + CPU_OVERHEAD * activation_bytes(network, piece)


def _device_bytes(lowered: Network, dims: Mapping[str, int]) -> int:
    return sum(spec.nbytes(dims) for spec in lowered.inputs.values()) + activation_bytes(lowered, dims)


def _check(domain: Domain, needed: Callable[[Mapping[str, int]], int], available: int, subject: str, of: str) -> None:
    for profile in domain.profiles:
        largest = {name: span.max for name, span in profile.items()}
        if needed(largest) <= available:
            continue
        advice = "Make the inputs smaller"
        if dynamic := [name for name, span in profile.items() if span.min < span.max]:
            dim = min(dynamic, key=lambda name: needed({**largest, name: profile[name].min}))
            sizes = range(profile[dim].min, profile[dim].max + 1, profile[dim].multiple_of)
            fitting = bisect.bisect_right(sizes, available, key=lambda size: needed({**largest, dim: size}))
            bound = f" to {sizes[fitting - 1]} or less" if fitting else ", and of the other dims too"
            advice = f"Lower the max of the dim '{dim}' from {largest[dim]}{bound}"
        sizes_in_gib = f"about {needed(largest) / 2**30:,.1f} GiB of memory, and {of} has {available / 2**30:,.1f}"
        raise MachineError(f"at its largest shapes, {subject} needs {sizes_in_gib}. {advice}")


def check_host_memory(network: Network) -> None:
    """Raises MachineError, with the dim to lower, if this machine could not verify the largest shapes."""
    available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    needed = functools.partial(_host_bytes, network, sample_dim(network))
    _check(network.domain, needed, available, "verification", "this machine")


def check_device_memory(lowered: Network, gpu: Gpu) -> None:
    """Raises MachineError, with the dim to lower, if the GPU could not run the largest shapes."""
    available = ok(cu.cuDeviceTotalMem(ok(cu.cuDeviceGet(gpu.index))))
    _check(lowered.domain, functools.partial(_device_bytes, lowered), available, "the engine", f"the {gpu.name}")
