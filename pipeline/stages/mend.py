"""Proposes ops to raise when a model-wide precision misses the accuracy budget. Each proposal is then verified."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import yaml

from pipeline.accuracy.budget import Precisions, Search, free_ops
from pipeline.accuracy.footprint import activation_bytes
from pipeline.accuracy.judge import Batch
from pipeline.base.dims import concrete
from pipeline.base.errors import PipelineError
from pipeline.base.logging import note
from pipeline.config.schema import EIGHT_BIT
from pipeline.stages.compile import Compiled
from pipeline.stages.verifier import Miss, Verifier

STEERING_SAMPLES = 12
STEERING_BYTES = 192 << 20
"""The search runs the network about a hundred times, so its samples' activations are kept within this."""
TARGETS = (0.85, 0.65, 0.45, 0.25)
"""The search aims at these shares of the budget in turn. The margin is for the samples that the search does not see."""


def _steering_batches(verifier: Verifier) -> list[Batch]:
    source = verifier.validated.network
    dims = source.small_batch(STEERING_SAMPLES)
    if activation_bytes(source, dims) > STEERING_BYTES:
        dims = source.small_batch(1)
    if activation_bytes(source, dims) > STEERING_BYTES / 4:
        dims = next(source.domain.cases(["min"])).dims
    rows = math.prod(concrete(next(iter(source.inputs.values())).shape[:1], dims))
    count = max(min(math.ceil(STEERING_SAMPLES / rows), STEERING_BYTES // activation_bytes(source, dims)), 1)
    samples = verifier.validated.steering_samples(count * rows)
    return [verifier.judge.batch(dims, samples.draw(dims)) for _ in range(count)]


def _simulated(compiled: Compiled, verifier: Verifier, miss: Miss, everything: Precisions) -> Iterator[Precisions]:
    """Yields ever larger sets of ops that the CPU simulation finds sensitive, and last `everything`.

    It yields nothing if even `everything` misses the budget, as when the fault is in an op whose precision is set.
    """

    def search_on(batches: list[Batch]) -> Search:
        return Search(verifier.validated.network, lambda n: verifier.simulation(compiled, n), verifier.judge, batches)

    search = search_on(_steering_batches(verifier))
    if miss.batch and search.error({}) <= 1:
        failed = verifier.judge.piece_of(miss.batch, miss.slot)
        if search_on([failed]).error({}) > 1:
            search = search_on([failed, *search.batches])
    if search.error(everything) > 1:
        return
    # A real engine also rounds inside its kernels. If its error was the larger, the targets shrink to match.
    scale = 1.0 if search.error({}) > 1 else search.error({}) / miss.excess
    for target in TARGETS:
        if (raised := search.raise_ops(target * scale)) is None:
            break
        yield raised
    yield {node.name: "fp16" for node in search.free if node.precision in EIGHT_BIT}
    yield everything


def _candidates(compiled: Compiled, verifier: Verifier, miss: Miss, everything: Precisions) -> Iterator[Precisions]:
    if miss.op:
        yield {miss.op: "fp32"} if miss.op in everything else {}
    elif all(node.op.has_reference for node in verifier.validated.network.nodes):
        with contextlib.suppress(PipelineError):  # ONNX Runtime may lack a mix of types that the back end has
            yield from _simulated(compiled, verifier, miss, everything)
            return
    yield everything


def proposals(compiled: Compiled, verifier: Verifier, miss: Miss) -> Iterator[Precisions]:
    """Yields maps from op names to new precisions. The last raises every op that can be, so fp32 is always tried."""
    everything = {node.name: "fp32" for node in free_ops(verifier.validated.network)}
    if not (verifier.settings.mend and miss.mendable and everything):
        return
    note("verify", f"{miss.message}; looking for ops to raise")
    tried: list[Precisions] = [{}]
    for raised in _candidates(compiled, verifier, miss, everything):
        if raised not in tried:
            tried.append(raised)
            yield raised


def write_overrides(path: Path, raised: dict[str, str]) -> None:
    entries = [{"match": name, "precision": precision} for name, precision in raised.items()]
    heading = "# These ops were raised to meet the accuracy budget. Add them to the config to skip the search.\n"
    body = yaml.safe_dump({"overrides": entries}, default_flow_style=None, allow_unicode=True)
    path.write_text(heading + body, "utf-8")
