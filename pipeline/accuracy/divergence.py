"""Compares the ops' results with the float32 reference, to show where a network diverges and how its error grows."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from pipeline.accuracy.cpu import CpuModel
from pipeline.accuracy.footprint import Start
from pipeline.accuracy.judge import Batch
from pipeline.accuracy.limits import Limits
from pipeline.accuracy.metrics import compare, relative_error
from pipeline.bundle.report import OpError
from pipeline.config.schema import Range
from pipeline.ir import Arrays, Domain, Network, Node, Tensor
from pipeline.passes.precision import float32_reference

MAX_GROUP_BYTES = 512 << 20
"""The search for the first op that diverges reads out about this much in one run."""
MAX_TAPS = 512
MAX_TAPPED_BYTES = 256 << 20
"""The error trace is a single run, so it skips results to stay near this size."""


def _read_out(
    source: Network, lowered: Network, start: Start, taps: Collection[Tensor], given: Arrays
) -> dict[Tensor, tuple[np.ndarray, np.ndarray]]:
    """Runs both networks, and returns each tapped tensor's values in `lowered` and in the reference."""
    wanted = {tensor.original.name: tensor.original.spec for tensor in taps}
    expected = CpuModel(float32_reference(source.yielding(wanted)))(**given)
    runner = start(lowered.yielding({tensor.name: tensor.spec for tensor in taps}))
    found = runner(**{name: given[name] for name in source.inputs})
    return {t: (found[t.name], expected[t.original.name].transpose(t.axes or range(t.spec.rank))) for t in taps}


def _groups(source: Network, lowered: Network, dims: Mapping[str, int]) -> Iterator[dict[Tensor, Node]]:
    """Yields the tensors that both networks have, in order, in groups that fit in memory."""
    group: dict[Tensor, Node] = {}
    size = 0
    for node in lowered.nodes:
        for tensor in node.outputs:
            if tensor.original.name in source.tensors and tensor.spec.format == "LINEAR":
                group[tensor] = node
                size += tensor.original.spec.nbytes(dims)
        if size > MAX_GROUP_BYTES:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _describe(node: Node, source: Network) -> str:
    """Names a node for an error message. A conversion is blamed on the op that it serves."""
    if node.covers:
        others = f", fused with {', '.join(node.covers[1:])}" if node.covers[1:] else ""
        return f"{node.name} ({node.op.op}, {node.precision}, {node.impl}{others})"
    served = next(other for other in source.nodes if other.name == node.serves)
    return f"{served.name} ({served.op.op}, {served.precision}), at the {node.op.op} {node.name}"


def first_divergence(
    source: Network, lowered: Network, start: Start, batch: Batch, limits: Mapping[str, Limits]
) -> str | None:
    """Returns a message that names the first op to miss its limits on the batch, if one does."""
    for group in _groups(source, lowered, batch.dims):
        for tensor, (found, expected) in _read_out(source, lowered, start, group, batch.inputs).items():
            if failure := compare(found, expected, limits[tensor.name]).failure:
                return f"The first op that diverges is {_describe(group[tensor], source)}: {failure}"
    return None


def _taps(source: Network, lowered: Network, dims: Mapping[str, int]) -> dict[Tensor, Node]:
    """Returns up to MAX_TAPS floating results that both networks have, before the first op with no reference."""
    checked = itertools.takewhile(lambda node: node.op.has_reference, source.nodes)
    known = {tensor for node in checked for tensor in node.outputs if tensor.spec.floating}
    results = ((tensor, node) for node in lowered.nodes if node.covers for tensor in node.outputs)
    taps = [(tensor, node) for tensor, node in results if tensor.original in known and tensor.spec.format == "LINEAR"]
    size = sum(tensor.original.spec.nbytes(dims) for tensor, _ in taps)
    step = max(math.ceil(len(taps) / MAX_TAPS), math.ceil(size / MAX_TAPPED_BYTES), 1)
    return dict(taps[::-step][::-1])


def error_by_op(
    source: Network, lowered: Network, start: Start, dims: Mapping[str, int], inputs: Arrays
) -> list[OpError]:
    """Returns each op's relative error, which includes that of the ops before it, from one run of each network."""
    if not (taps := _taps(source, lowered, dims)):
        return []
    # Built for this shape alone, as the results would all be held at the largest.
    domain = Domain([{name: Range.model_validate(value) for name, value in dims.items()}])
    errors = dict.fromkeys(taps.values(), 0.0)
    for tensor, (found, expected) in _read_out(source, replace(lowered, domain=domain), start, taps, inputs).items():
        errors[taps[tensor]] = max(errors[taps[tensor]], relative_error(found, expected))
    return [
        OpError(node.name, node.kind, node.precision, error if math.isfinite(error) else None)
        for node, error in errors.items()
    ]
