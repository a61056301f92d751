"""Stage 5: measures latency, throughput, memory and time per op on the GPU. Also traces the error op by op."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from pipeline.base.errors import PipelineError
from pipeline.base.files import digest
from pipeline.base.logging import progress
from pipeline.bundle.bundle import Bundle
from pipeline.bundle.report import ErrorTrace, Latency, Mode, OpTime, Profile
from pipeline.config.schema import EIGHT_BIT
from pipeline.ir import Network, concrete, evaluate
from pipeline.ir.sweep import between_cases, sweep_of
from pipeline.passes.precision import raisable, with_precisions
from pipeline.runtime.engine import Engine
from pipeline.runtime.gpu import Gpu
from pipeline.stages.build import start_engine
from pipeline.stages.compile import Compiled, calibrated
from pipeline.stages.floors import Floors


def profile_key(compiled: Compiled) -> str:
    return digest(compiled.validated.config.settings.profile, compiled.gpu)


def _fp16_twin(compiled: Compiled) -> Engine | None:
    """Returns an engine of the same network without its 8-bit ops, if it has any that can change."""
    source = compiled.validated.network
    floats = {node.name: "fp16" for node in source.nodes if node.precision in EIGHT_BIT and raisable(node)}
    return start_engine(compiled.variant(with_precisions(source, floats))) if floats else None


def stage_of(op: str) -> str:
    """Returns the part of the model that an op is in: its name up to the first number in it, or else its first word."""
    numbered = re.match(r".*?\.\d+(?=\.|$)", op)
    return numbered[0] if numbered else op.partition(".")[0]


def _ops(network: Network, gpu: Gpu, times: Mapping[str, float], dims: Mapping[str, int]) -> Iterator[OpTime]:
    nodes, floors = {node.name: node for node in network.nodes}, Floors(gpu)
    for name, ms in times.items():
        if node := nodes.get(name):
            stage = stage_of(node.serves or name)
            yield OpTime(name, ms, node.kind, node.precision, node.covers, stage, **floors.of(network, node, dims))
        else:
            yield OpTime(name, ms)


def profile_bundle(compiled: Compiled, bundle: Bundle) -> Profile:
    """Returns the report's `profile`. Ops are timed at the first profile's opt shapes."""
    settings, network = compiled.validated.config.settings.profile, compiled.network
    engine, twin, samples = Engine(bundle), _fp16_twin(compiled), compiled.validated.samples()
    cases, typical, sweep = list(network.domain.cases()), next(network.domain.cases(["opt"])).dims, sweep_of(network)
    first_input, drawn = next(iter(network.inputs.values())), samples.draw(typical)
    op_times: dict[str, float] = {}

    def measure(dims: dict[str, int], inputs: Mapping[str, np.ndarray]) -> Latency:
        timing = engine.time(inputs, settings.warmup, settings.runs, by_op=dims == typical)
        op_times.update(timing.ops)
        median, p99 = map(float, np.percentile(timing.milliseconds, [50, 99]))
        batch = dims.get("batch") or evaluate((*first_input.shape, 1)[0], dims)
        fp16 = float(np.median(twin.time(inputs, settings.warmup, settings.runs).milliseconds)) if twin else None
        advance()
        return Latency(dims, batch, median, p99, 1000 * batch / median, timing.device_bytes, fp16)

    def tiled(dims: Mapping[str, int]) -> dict[str, np.ndarray]:
        """Repeats the drawn inputs, as reading photos would take far longer than timing."""
        return {name: np.resize(drawn[name], concrete(spec.shape, dims)) for name, spec in network.inputs.items()}

    between = between_cases(network)
    with progress("profiling", len(cases) + len(between)) as advance:
        points = [measure(case.dims, drawn if case.dims == typical else samples.draw(case.dims)) for case in cases]
        points += [measure(dims, tiled(dims)) for dims in between]
    return Profile(
        backend=compiled.backend.name,
        device=engine.gpu.name,
        runs=settings.runs,
        shapes=[replace(point, label=case.label) for case, point in zip(cases, points, strict=False)],
        sweep=sorted((point for point in points if point.dims in sweep), key=lambda point: point.batch),
        ops_dims=typical,
        ops=list(_ops(network, engine.gpu, op_times, typical)),
        key=profile_key(compiled),
    )


def trace_errors(compiled: Compiled) -> ErrorTrace:
    """Returns the report's `error_by_op`, at the smallest batch. It only explains a verdict, so it never raises.

    TensorRT's networks are simulated: reading each result out would take another build, with other fusions.
    """
    from pipeline.accuracy.cpu import CpuModel  # ONNX is slow to import, and a rerun does not need it
    from pipeline.accuracy.divergence import error_by_op

    validated, on_gpu = compiled.validated, compiled.backend.keeps_fusions and isinstance(compiled.gpu, Gpu)
    dims = validated.network.small_batch(1)

    def start(network: Network) -> Engine | CpuModel:
        if not on_gpu:
            return CpuModel(calibrated(validated, network)[0])
        # A build tunes at the shapes of the compiled network.
        return start_engine(replace(compiled, network=replace(compiled.network, domain=network.domain)), network)

    mode: Mode = "gpu" if on_gpu else "simulated"
    try:
        with progress("tracing the error"):
            inputs = validated.samples().draw(dims)
            ops = error_by_op(validated.network, compiled.network, start, dims, inputs)
    except PipelineError as error:
        return ErrorTrace(mode, dims, [], str(error))
    return ErrorTrace(mode, dims, [replace(op, stage=stage_of(op.name)) for op in ops])
