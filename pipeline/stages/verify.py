"""Stage 4: compares the engine with the float32 reference. With no GPU, the lowered network is simulated."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from pipeline.checks.metrics import Limits, compare
from pipeline.checks.samples import Samples
from pipeline.config.domain import Case
from pipeline.errors import PipelineError, VerificationError
from pipeline.files import digest, file_digest
from pipeline.graph.network import Network
from pipeline.ops.custom import CustomOp
from pipeline.report.progress import progress
from pipeline.runtime.bundle import Bundle
from pipeline.runtime.engine import Engine
from pipeline.runtime.gpu import Gpu
from pipeline.stages.build import start_engine
from pipeline.stages.compile import Compiled, calibrated

if TYPE_CHECKING:
    from pipeline.checks.divergence import Runner


def verification_key(compiled: Compiled) -> str:
    """Changes whenever the same engine would be checked differently."""
    validated, config = compiled.validated, compiled.validated.config
    scripts = {
        n.op.declared.numpy[0] for n in validated.network.nodes if isinstance(n.op, CustomOp) and n.op.declared.numpy
    }
    settings = (
        config.settings.verify,
        config.settings.images,
        config.inputs,
        [sorted(n.pinned) for n in validated.network.nodes],
    )
    return digest(settings, validated.samples().digest(), sorted(map(file_digest, scripts)), compiled.gpu)


def _cases(compiled: Compiled, samples: Samples) -> Iterator[Case]:
    domain = compiled.network.domain
    yield from domain.cases()
    while samples.unused(compiled.validated.config.settings.verify.max_samples):
        yield next(domain.cases(["opt"]))


def _unaffected(network: Network) -> Network:
    """The part that does not depend on an op with no reference."""
    tainted: set[str] = set()
    for node in network.nodes:
        if not node.op.has_reference or tainted.intersection(node.inputs.values()):
            tainted.update(node.outputs)
    return network.yielding({name: spec for name, spec in network.outputs.items() if name not in tainted})


def verify_bundle(
    compiled: Compiled, bundle: Bundle, samples: Samples, limits: Limits, diagnose: bool = True
) -> dict[str, Any]:
    """The report's `verification`. Raises VerificationError.

    An op with no reference is taken at its word on a GPU, so that the ops after it can still be checked.
    """
    from pipeline.checks.cpu import CpuModel  # ONNX is slow to import, and a rerun does not need it
    from pipeline.checks.divergence import first_divergence
    from pipeline.checks.reference import reference_of, wrong_import

    source, lowered, on_gpu = compiled.validated.network, compiled.network, isinstance(compiled.gpu, Gpu)
    subject = "the engine" if on_gpu else "the simulated network"
    unverified = [node for node in source.nodes if not node.op.has_reference]
    trusted = {name: source.tensors[name] for node in unverified for name in node.outputs}
    witness = start_engine(compiled.variant(source.yielding(trusted))) if trusted and on_gpu else None
    if not on_gpu:
        source, lowered = _unaffected(source), _unaffected(lowered)

    def start(network: Network) -> Runner:
        return start_engine(compiled, network) if on_gpu else CpuModel(calibrated(compiled.validated, network)[0])

    (reference, label), runner = reference_of(source), Engine(bundle) if on_gpu else start(lowered)
    cases = []
    ranked: Counter[str] = Counter()
    agreed: Counter[str] = Counter()
    with progress("verifying") as advance:
        for case in _cases(compiled, samples) if source.outputs else ():
            inputs = samples.draw(case.dims)
            given = inputs | (witness(**inputs) if witness else {})
            expected, found = reference(**given), runner(**inputs)
            results = {name: compare(found[name], expected[name], limits, rank=bool(samples.data)) for name in expected}
            for name, result in results.items():
                if failure := result.failure(limits):
                    shape = "".join(f", {dim} = {value}" for dim, value in case.dims.items())
                    try:
                        cause = diagnose and (
                            wrong_import(source, given, expected, limits)
                            or first_divergence(source, lowered, start, case.dims, given, limits)
                        )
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
        "reference": label,
        "limits": asdict(limits),
        "cases": cases,
        "unverified_ops": [node.name for node in unverified],
    }
