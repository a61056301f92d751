"""Stage 5: latency, throughput, memory and time per op, measured on the GPU."""

from typing import Any

import numpy as np

from pipeline.config.schema import EIGHT_BIT
from pipeline.dims import evaluate
from pipeline.files import digest
from pipeline.graph.precision import raisable, with_precisions
from pipeline.report.floors import Floors
from pipeline.report.progress import progress
from pipeline.runtime.bundle import Bundle
from pipeline.runtime.engine import Engine
from pipeline.stages.build import start_engine
from pipeline.stages.compile import Compiled


def profile_key(compiled: Compiled) -> str:
    return digest(compiled.validated.config.settings.profile, compiled.gpu)


def _fp16_twin(compiled: Compiled) -> Engine | None:
    """The same network without its 8-bit ops, if it has any that can change."""
    source = compiled.validated.network
    floats = {node.name: "fp16" for node in source.nodes if node.precision in EIGHT_BIT and raisable(source, node)}
    return start_engine(compiled.variant(with_precisions(source, floats))) if floats else None


def profile_bundle(compiled: Compiled, bundle: Bundle) -> dict[str, Any]:
    """The report's `profile`. Ops are timed at the first profile's opt shapes."""
    settings, network = compiled.validated.config.settings.profile, compiled.network
    engine, samples = Engine(bundle), compiled.validated.samples()
    cases, typical = list(network.domain.cases()), next(network.domain.cases(["opt"]))
    first_input = next(iter(network.inputs.values()))
    nodes = {node.name: node for node in network.nodes}
    twin, floors = _fp16_twin(compiled), Floors(engine.gpu)
    shapes, ops = [], []
    with progress("profiling", len(cases)) as advance:
        for case in cases:
            inputs = samples.draw(case.dims)
            timing = engine.time(inputs, settings.warmup, settings.runs, by_op=case.dims == typical.dims)
            median, p99 = map(float, np.percentile(timing.milliseconds, [50, 99]))
            batch = case.dims.get("batch") or evaluate((*first_input.shape, 1)[0], case.dims)
            shapes.append(
                {
                    "label": case.label,
                    "dims": case.dims,
                    "batch": batch,
                    "median_ms": median,
                    "p99_ms": p99,
                    "throughput_per_s": 1000 * batch / median,
                    "device_memory_bytes": timing.device_bytes,
                }
            )
            if twin:
                shapes[-1]["fp16_median_ms"] = float(
                    np.median(twin.time(inputs, settings.warmup, settings.runs).milliseconds)
                )
            for name, milliseconds in timing.ops.items():
                node = nodes.get(name)
                about = {"op": node.kind, "precision": node.precision, "covers": list(node.covers)} if node else {}
                ops.append(
                    {"name": name, "ms": milliseconds, **about, **(floors.of(network, node, case.dims) if node else {})}
                )
            advance()
    return {
        "backend": compiled.backend,
        "device": engine.gpu.name,
        "runs": settings.runs,
        "shapes": shapes,
        "ops_dims": typical.dims,
        "ops": ops,
        "key": profile_key(compiled),
    }
