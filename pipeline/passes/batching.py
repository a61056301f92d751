"""Whether a server may join requests along the first axis, run them as one, and cut the results apart.

That takes more than a leading dim: a softmax over it has the right shapes, and mixes one client's data into another's.
So the batch is followed through the graph. It must stay on one axis of each tensor, as the outermost part of that axis,
and no op may work along it. An op that declares no `mixed_axes` counts as mixing, unless the batch
never reaches it.

A `Range` over the batch numbers the samples, and those numbers change when requests are joined. They are followed too,
and may only be used to gather each sample's own rows, as the masks of Hugging Face's transformers do.
"""

from collections import defaultdict
from typing import Any

from pipeline.bundle.manifest import Batching
from pipeline.ir import Dim, Network, Node, SampleIndex, Spec, Tensor, dims_in, names

_INDEX_DTYPES = ("int32", "int64")


class _Unbatchable(Exception):
    pass


def batching(network: Network) -> Batching:
    """Returns how a server may batch a network, which must not be lowered yet."""
    try:
        batch = _leading_dim(network)
        largest = _largest_batch(network, batch)
        indices: dict[Tensor, SampleIndex] = {}
        for node in network.nodes:
            _follow(network, node, batch, indices)
    except _Unbatchable as error:
        return Batching(0, str(error))
    if unknown := [node.op.op for node in network.nodes if not _known(node, batch)]:
        return Batching(0, f"nothing says that {unknown[0]} treats each sample alone", largest)
    return Batching(largest)


def _leading_dim(network: Network) -> str:
    tensors = {**network.inputs, **network.outputs}
    first = next(iter(tensors.values())).shape[:1]
    batch = next((name for name in names(*first) if first == (Dim.named(name),)), "")
    for name, spec in tensors.items():
        if not batch or spec.shape[:1] != first or batch in names(*spec.shape[1:]):
            raise _Unbatchable(f"each input and output must have the same dynamic dim first, and '{name}' is {spec}")
    return batch


def _largest_batch(network: Network, batch: str) -> int:
    """Returns the largest batch. A server may form any batch up to it, whatever the other dims are."""
    groups = defaultdict(list)
    for profile in network.domain.profiles:
        others = sorted((name, span.min, span.max) for name, span in profile.items() if name != batch)
        groups[tuple(others)].append(profile[batch])
    limits = set()
    for spans in groups.values():
        covered = 0
        for span in sorted(spans, key=lambda span: span.min):
            if span.min <= covered + 1 and (span.multiple_of == 1 or span.min == span.max):
                covered = max(covered, span.max)
        limits |= {covered, max(span.max for span in spans)}
    if len(limits) > 1:
        raise _Unbatchable(f"the profiles do not all take every {batch} from 1 to {max(limits)}")
    return limits.pop()


def _batched(node: Node, batch: str) -> dict[str, Spec]:
    return {slot: spec for slot, spec in node.specs.items() if batch in names(*spec.shape)}


def _known(node: Node, batch: str) -> bool:
    """Tells whether there is a rule for each operand that holds the batch, or for the op if it brings the batch in."""
    if slots := _batched(node, batch):
        return all(node.op.mixed_axes(node, slot) is not None for slot in slots)
    return bool(node.op.shape_slot) or not any(batch in names(*result.shape) for result in node.outputs)


def _index_of(tensor: Tensor | None, indices: dict[Tensor, SampleIndex]) -> SampleIndex | None:
    if not (tensor and tensor.known and tensor.spec.dtype in _INDEX_DTYPES):
        return indices.get(tensor) if tensor else None
    values: list[Any] = tensor.sizes or tensor.read().ravel().tolist()
    ordered = len(values) == 1 or not tensor.sizes
    return SampleIndex(0, min(values), max(values)) if values and ordered else None


def _follow(network: Network, node: Node, batch: str, indices: dict[Tensor, SampleIndex]) -> None:
    """Raises if the node mixes samples. Adds its result to `indices` if that can be described."""
    mixes = _Unbatchable(f"op {node.name} ({node.op.op}) works across the samples of a batch")
    op, operands, dim = node.op, _batched(node, batch), Dim.named(batch)

    def axis_of(spec: Spec) -> int:
        axes = [axis for axis, size in enumerate(spec.shape) if batch in names(size)]
        if len(axes) != 1 or batch in names(spec.shape[axes[0]] // dim):
            raise mixes
        return axes[0]

    settings = vars(op) | {slot: tensor.sizes for slot, tensor in node.inputs.items()}
    if batch in dims_in(value for key, value in settings.items() if not op.may_name(node, key, dim)):
        raise mixes

    given = [_index_of(tensor, indices) for tensor in node.operands]
    numbered = [position for position, index in enumerate(given) if index and index.stride]
    describable = node.result.spec.dtype in _INDEX_DTYPES and not any(index and index.coordinates for index in given)
    made = op.sample_index(node, given, dim) if describable else None
    if made and not (made.stride and node.result.name in network.outputs):
        indices[node.result] = made
    elif op.counts and batch in names(*node.result.shape):
        raise mixes
    elif numbered:  # the samples' numbers may only gather each sample's own rows
        if not op.gathers or numbered != [1] or (data := node.slots[0]) not in operands:
            raise mixes
        index, axis, worked = given[1], axis_of(operands[data]), op.mixed_axes(node, data)
        assert index
        addressed = worked and worked[0] == axis and index.coordinates == (len(worked) > 1)
        if not addressed or not index.stays_within(operands.pop(data).shape[axis] // dim):
            raise mixes

    for slot, operand in operands.items():
        axis, worked = axis_of(operand), op.mixed_axes(node, slot)
        if worked is None:
            continue
        kept = all(op.keeps_axis(operand.shape, axis, result.shape, axis_of(result.spec)) for result in node.outputs)
        if not kept or axis in (other % operand.rank for other in worked):
            raise mixes
