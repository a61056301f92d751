"""How far each op's result is from the float32 reference: where error enters a network, and how it grows."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.checks.cpu import CpuModel
from pipeline.checks.divergence import Runner
from pipeline.checks.metrics import Limits, compare
from pipeline.config.domain import Domain
from pipeline.config.schema import Range
from pipeline.graph.network import Network, Node
from pipeline.graph.precision import float32_reference, original

MAX_TAPS = 512
MAX_TAPPED_BYTES = 256 << 20


def _taps(source: Network, lowered: Network, dims: Mapping[str, int]) -> dict[str, Node]:
    """The floating results that both networks have, up to the first op with no reference. Too many are thinned."""
    checked = itertools.takewhile(lambda node: node.op.has_reference, source.nodes)
    known = {name for node in checked for name in node.outputs if source.tensors[name].floating}
    taps = [
        (name, node)
        for node in lowered.nodes
        for name in node.outputs
        if node.covers and original(name) in known and lowered.tensors[name].format == "LINEAR"
    ]
    size = sum(source.tensors[original(name)].nbytes(dims) for name, _ in taps)
    step = max(math.ceil(len(taps) / MAX_TAPS), math.ceil(size / MAX_TAPPED_BYTES), 1)
    return dict(taps[::-step][::-1])


def error_by_op(
    source: Network,
    lowered: Network,
    start: Callable[[Network], Runner],
    dims: Mapping[str, int],
    inputs: Mapping[str, np.ndarray],
    limits: Limits,
) -> list[dict[str, Any]]:
    """One run of each network. An op's error includes that of the ops before it, and is None if it is not finite."""
    if not (taps := _taps(source, lowered, dims)):
        return []
    wanted = {original(name): source.tensors[original(name)] for name in taps}
    expected = CpuModel(float32_reference(source.yielding(wanted)))(**inputs)
    # Built for this shape alone, as the results would all be held at the largest.
    domain = Domain([{name: Range.model_validate(value) for name, value in dims.items()}])
    found = start(replace(lowered.yielding({name: lowered.tensors[name] for name in taps}), domain=domain))(**inputs)
    errors: dict[str, float] = {}
    for name, node in taps.items():
        error = compare(found[name], expected[original(name)], limits).relative_error
        errors[node.name] = max(errors.get(node.name, 0), math.inf if math.isnan(error) else error)
    return [
        {
            "name": name,
            "op": node.kind,
            "precision": node.precision,
            "relative_error": errors[name] if math.isfinite(errors[name]) else None,
        }
        for name, node in {node.name: node for node in taps.values()}.items()
    ]
