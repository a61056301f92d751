"""Stage 4: compares the engine with the float32 reference. With no GPU, the lowered network is simulated."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.checks.metrics import compare, limits_for
from pipeline.checks.samples import Samples
from pipeline.config.domain import Case
from pipeline.errors import PipelineError, VerificationError
from pipeline.files import digest
from pipeline.graph.network import Network
from pipeline.graph.precision import float32_reference
from pipeline.report.progress import progress
from pipeline.runtime.bundle import Bundle
from pipeline.runtime.engine import Engine
from pipeline.runtime.gpu import Gpu
from pipeline.stages.build import build_bundle
from pipeline.stages.compile import Compiled

if TYPE_CHECKING:
    from pipeline.checks.divergence import Runner


def verification_key(compiled: Compiled) -> str:
    """Changes whenever the same engine would be checked differently."""
    config = compiled.validated.config
    data = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in compiled.validated.samples().files()]
    return digest(config.settings.verify, config.settings.images, config.inputs, data, compiled.gpu)


def _cases(compiled: Compiled, samples: Samples) -> Iterator[Case]:
    domain = compiled.network.domain
    yield from domain.cases()
    while samples.unused(compiled.validated.config.settings.verify.max_samples):
        yield next(domain.cases(["opt"]))


def verify_bundle(compiled: Compiled, bundle: Bundle) -> dict[str, Any]:
    """The report's `verification`. Raises VerificationError."""
    from pipeline.checks.cpu import CpuModel  # ONNX is slow to import, and a rerun does not need it
    from pipeline.checks.divergence import first_divergence

    source, on_gpu = compiled.validated.network, isinstance(compiled.gpu, Gpu)
    limits = limits_for(compiled.network, compiled.validated.config.settings.verify)
    subject = "the engine" if on_gpu else "the simulated network"

    def start(network: Network) -> Runner:
        if not on_gpu:
            return CpuModel(network)
        with tempfile.TemporaryDirectory(prefix="trt-pipeline-") as folder:
            return Engine(build_bundle(compiled, Path(folder), network))

    samples, reference = compiled.validated.samples(), CpuModel(float32_reference(source))
    runner = Engine(bundle) if on_gpu else CpuModel(compiled.network)
    cases = []
    ranked: Counter[str] = Counter()
    agreed: Counter[str] = Counter()
    with progress("verifying") as advance:
        for case in _cases(compiled, samples):
            inputs = samples.draw(case.dims)
            expected, found = reference(**inputs), runner(**inputs)
            results = {name: compare(found[name], expected[name], limits, rank=bool(samples.data)) for name in expected}
            for name, result in results.items():
                if failure := result.failure(limits):
                    shape = "".join(f", {dim} = {value}" for dim, value in case.dims.items())
                    try:
                        cause = first_divergence(source, compiled.network, start, case.dims, inputs, limits)
                    except PipelineError as error:
                        cause = f"The search for the first op that diverges failed too: {error}"
                    message = (
                        f"{subject} differs from the float32 reference in '{name}' ({case.label}{shape}): {failure}"
                    )
                    raise VerificationError(f"{message}.\n{cause or 'No op diverges when each result is read out.'}")
                ranked[name] += result.ranked
                agreed[name] += result.same_top1 + result.near_ties
            cases.append({"label": case.label, "dims": case.dims, "outputs": {n: r.dump() for n, r in results.items()}})
            advance()
    for name, rows in ranked.items():
        if agreed[name] < limits.top1 * rows:
            message = f"{subject} has the reference's top-1 in '{name}' on {agreed[name]} of {rows} samples"
            raise VerificationError(f"{message}, and the limit is {limits.top1:.1%}")
    return {
        "mode": "gpu" if on_gpu else "simulated",
        "device": compiled.gpu.name if isinstance(compiled.gpu, Gpu) else "CPU",
        "data": "seeded values" if samples.data is None else samples.data.name,
        "limits": asdict(limits),
        "cases": cases,
        "key": verification_key(compiled),
    }
