"""When a model-wide precision misses the accuracy budget, proposes ops to raise. Verification is still the judge."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import yaml

from pipeline.checks.metrics import Limits
from pipeline.dims import concrete
from pipeline.graph.network import Network
from pipeline.report.progress import note
from pipeline.stages.compile import Compiled, calibrated, lowered_for

STEERING_SAMPLES = 12
TARGETS = (0.85, 0.65, 0.45)
"""Shares of the budget to aim at in turn. The margin is for the samples that the search does not see."""


def proposals(compiled: Compiled, limits: Limits) -> Iterator[dict[str, str]]:
    """Each maps op names to their new precisions."""
    from pipeline.checks.budget import Search  # ONNX is slow to import, and a rerun does not need it

    validated, source = compiled.validated, compiled.validated.network
    if not validated.config.settings.verify.mend or not all(node.op.has_reference for node in source.nodes):
        return
    if all("precision" in node.pinned or node.precision == "fp32" for node in source.nodes):
        return
    note("verify", "the engine misses its accuracy budget; looking for ops to raise")

    def lowered(network: Network) -> Network:
        return calibrated(validated, lowered_for(replace(validated, network=network), compiled.backend))[0]

    samples, dims = validated.steering_samples(), source.small_batch(STEERING_SAMPLES)
    rows = math.prod(concrete(next(iter(source.inputs.values())).shape[:1], dims))
    search = Search(source, lowered, [samples.draw(dims) for _ in range(math.ceil(STEERING_SAMPLES / rows))], limits)
    previous: dict[str, str] = {}
    for target in TARGETS:
        if (raised := search.raise_ops(target)) is None:
            return
        if raised != previous:
            yield (previous := raised)


def write_overrides(path: Path, raised: dict[str, str]) -> None:
    entries = [{"match": name, "precision": precision} for name, precision in raised.items()]
    heading = "# These ops were raised to meet the accuracy budget. Add them to the config to skip the search.\n"
    path.write_text(
        heading + yaml.safe_dump({"overrides": entries}, default_flow_style=None, allow_unicode=True), "utf-8"
    )
