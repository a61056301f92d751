"""Stage 5: latency, throughput, memory and time per op, measured on the GPU; and error by op, on the GPU or off it."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.checks.metrics import limits_for
from pipeline.config.schema import EIGHT_BIT
from pipeline.dims import concrete, evaluate, names
from pipeline.errors import PipelineError
from pipeline.files import digest
from pipeline.graph.network import Network
from pipeline.graph.precision import raisable, with_precisions
from pipeline.report.floors import Floors
from pipeline.report.progress import progress
from pipeline.runtime.bundle import Bundle
from pipeline.runtime.engine import Engine
from pipeline.runtime.gpu import Gpu
from pipeline.stages.build import start_engine
from pipeline.stages.compile import Compiled, calibrated

MAX_DOUBLINGS = 10


def profile_key(compiled: Compiled) -> str:
    return digest(compiled.validated.config.settings.profile, compiled.gpu)


def _fp16_twin(compiled: Compiled) -> Engine | None:
    """The same network without its 8-bit ops, if it has any that can change."""
    source = compiled.validated.network
    floats = {node.name: "fp16" for node in source.nodes if node.precision in EIGHT_BIT and raisable(source, node)}
    return start_engine(compiled.variant(with_precisions(source, floats))) if floats else None


def sweep_of(network: Network) -> list[dict[str, int]]:
    """The opt dims at each profile's min, opt and max batch, and at doublings between. Empty if the batch is fixed."""
    typical = next(network.domain.cases(["opt"])).dims
    leading = {"batch"} & typical.keys() or names(*next(iter(network.inputs.values())).shape[:1])
    if len(leading) != 1:
        return []
    (dim,) = leading
    sizes = set()
    for profile in network.domain.profiles:
        span, others = profile[dim], [(profile[name], value) for name, value in typical.items() if name != dim]
        if all(other.min <= value <= other.max and value % other.multiple_of == 0 for other, value in others):
            doublings = [size for power in range(40) if span.min < (size := span.multiple_of << power) < span.max]
            sizes |= {span.min, span.opt, span.max, *doublings[:: math.ceil(len(doublings) / MAX_DOUBLINGS) or 1]}
    return [typical | {dim: size} for size in sorted(sizes)] if len(sizes) > 1 else []


def stage_of(op: str) -> str:
    """The part of the model that an op is in: its name up to the first number in it, or else its first word."""
    numbered = re.match(r".*?\.\d+(?=\.|$)", op)
    return numbered[0] if numbered else op.partition(".")[0]


def _ops(network: Network, gpu: Gpu, times: Mapping[str, float], dims: Mapping[str, int]) -> list[dict[str, Any]]:
    """A layer that TensorRT named itself has only its name and time."""
    nodes, floors = {node.name: node for node in network.nodes}, Floors(gpu)
    ops = []
    for name, milliseconds in times.items():
        op: dict[str, Any] = {"name": name, "ms": milliseconds}
        if node := nodes.get(name):
            op |= {"op": node.kind, "precision": node.precision, "covers": list(node.covers)}
            op |= {"stage": stage_of(node.serves or name), **floors.of(network, node, dims)}
        ops.append(op)
    return ops


def profile_bundle(compiled: Compiled, bundle: Bundle) -> dict[str, Any]:
    """The report's `profile`. Ops are timed at the first profile's opt shapes."""
    settings, network = compiled.validated.config.settings.profile, compiled.network
    engine, twin, samples = Engine(bundle), _fp16_twin(compiled), compiled.validated.samples()
    cases, typical, sweep = list(network.domain.cases()), next(network.domain.cases(["opt"])).dims, sweep_of(network)
    first_input, drawn = next(iter(network.inputs.values())), samples.draw(typical)
    op_times: dict[str, float] = {}

    def measure(dims: dict[str, int], inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
        timing = engine.time(inputs, settings.warmup, settings.runs, by_op=dims == typical)
        op_times.update(timing.ops)
        median, p99 = map(float, np.percentile(timing.milliseconds, [50, 99]))
        batch = dims.get("batch") or evaluate((*first_input.shape, 1)[0], dims)
        point = {
            "dims": dims,
            "batch": batch,
            "median_ms": median,
            "p99_ms": p99,
            "throughput_per_s": 1000 * batch / median,
            "device_memory_bytes": timing.device_bytes,
        }
        if twin:
            point["fp16_median_ms"] = float(np.median(twin.time(inputs, settings.warmup, settings.runs).milliseconds))
        advance()
        return point

    def tiled(dims: Mapping[str, int]) -> dict[str, np.ndarray]:
        """Reading photos would take far longer than timing."""
        return {name: np.resize(drawn[name], concrete(spec.shape, dims)) for name, spec in network.inputs.items()}

    between = [dims for dims in sweep if all(dims != case.dims for case in cases)]
    with progress("profiling", len(cases) + len(between)) as advance:
        points = [measure(case.dims, drawn if case.dims == typical else samples.draw(case.dims)) for case in cases]
        points += [measure(dims, tiled(dims)) for dims in between]
    return {
        "backend": compiled.backend,
        "device": engine.gpu.name,
        "runs": settings.runs,
        "shapes": [{"label": case.label, **point} for case, point in zip(cases, points, strict=False)],
        "sweep": sorted((point for point in points if point["dims"] in sweep), key=lambda point: point["batch"]),
        "ops_dims": typical,
        "ops": _ops(network, engine.gpu, op_times, typical),
        "key": profile_key(compiled),
    }


def trace_errors(compiled: Compiled) -> dict[str, Any]:
    """The report's `error_by_op`, at the smallest batch. It explains a verdict and gives none, so it never raises.

    TensorRT's networks are simulated: reading each result out would take another build, with other fusions.
    """
    from pipeline.checks.cpu import CpuModel  # ONNX is slow to import, and a rerun does not need it
    from pipeline.checks.drift import error_by_op

    validated, on_gpu = compiled.validated, compiled.backend == "cuda" and isinstance(compiled.gpu, Gpu)
    dims, limits = validated.network.small_batch(1), limits_for(compiled.network, validated.config.settings.verify)

    def start(network: Network) -> Engine | CpuModel:
        if not on_gpu:
            return CpuModel(calibrated(validated, network)[0])
        # A build tunes at the shapes of the compiled network.
        return start_engine(replace(compiled, network=replace(compiled.network, domain=network.domain)), network)

    about = {"mode": "gpu" if on_gpu else "simulated", "dims": dims}
    try:
        with progress("tracing the error"):
            inputs = validated.samples().draw(dims)
            ops = error_by_op(validated.network, compiled.network, start, dims, inputs, limits)
    except PipelineError as error:
        return about | {"ops": [], "failure": str(error)}
    return about | {"ops": [op | {"stage": stage_of(op["name"])} for op in ops]}
