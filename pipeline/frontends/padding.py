"""Gives each axis whose length depends on data its upper bound, so that every shape follows from the dims.

A padded tensor holds the true one in its leading corner: the first entries along each axis. The rest is padding, which
may hold any values. Each op that meets padding must leave its true result in the leading corner too. It does so if it
treats the entries along that axis independently, or once the padding holds a value that it ignores. Any other op is
refused. A length that is used as a value is read from the count that its op leaves on the device.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.base.dtypes import DTYPES
from pipeline.base.errors import ConfigError, Problem
from pipeline.frontends.boundary import finish
from pipeline.ir import (
    Builder,
    Dim,
    Domain,
    Network,
    Node,
    Shape,
    ShapeError,
    Size,
    SizeError,
    Tensor,
    Unsupported,
    evaluate,
    literal,
    names,
    supported,
)
from pipeline.ir.op import size_arithmetic
from pipeline.ops.onnx.base import Steps, sizes
from pipeline.ops.onnx.compaction import Compacts


def padded(network: Network, problems: list[Problem]) -> Network:
    """Returns the network with its bounds in place, and the counts that its outputs need as further outputs.

    Raises ConfigError, with the `problems` found so far, for an op that would mix padding into its result.
    """
    if not network.domain.lengths:
        return network
    padder = _Padder(network)
    for node in _needed(network):
        try:
            padder.add(node)
        except (ShapeError, SizeError) as error:
            raise ConfigError(*problems, Problem(node.where, str(error), node.name)) from None
    trimmed = {name: spec.shape for name, spec in network.outputs.items() if padder.lengths_in(*spec.shape)}
    made = {tensor.name: tensor for node in network.nodes for tensor in node.outputs}
    results = {name: padder.tensors[made[name]] for name in network.outputs}
    outputs = {name: spec.shaped(*results[name].shape) for name, spec in network.outputs.items()}
    for name in sorted(padder.lengths_in(*(size for shape in trimmed.values() for size in shape))):
        results[name], outputs[name] = padder.counts[name], padder.counts[name].spec
    nodes = finish(padder.builder, results, network.nodes[-1].at)
    return replace(network, domain=padder.builder.domain, outputs=outputs, nodes=nodes, trimmed=trimmed)


def _mentioned(node: Node) -> set[str]:
    """Returns the dims in the shapes of a node's tensors, and in their values."""
    return names(*(size for tensor in node.tensors for size in (*tensor.shape, *tensor.sizes)))


def _needed(network: Network) -> list[Node]:
    """Returns the nodes that the outputs need, with those that only find a length that another uses."""
    tensors, dims, nodes = set(network.outputs), set[str](), []
    for node in reversed(network.nodes):
        if tensors.intersection(node.result_names) or (isinstance(node.op, Compacts) and str(node.op.length) in dims):
            tensors.update(node.input_names)
            dims |= _mentioned(node)
            nodes.append(node)
    return nodes[::-1]


def _filler(value: float, dtype: str) -> Tensor:
    """Returns a scalar of this type. An infinity stands for the type's extreme."""
    if dtype == "bool":
        return literal(value > 0, dtype)
    if np.isinf(value) and dtype != "float32":
        return literal(np.iinfo(dtype).max if value > 0 else np.iinfo(dtype).min, dtype)
    return literal(value, dtype)


class _Padder:
    def __init__(self, network: Network) -> None:
        self.domain, lengths = network.domain, network.domain.lengths
        profiles = [{name: span for name, span in p.items() if name not in lengths} for p in self.domain.profiles]
        self.builder = Builder(Domain(profiles), network.inputs, [*network.tensors, *lengths])
        self.tensors: dict[Tensor, Tensor] = {}
        """The padded form of each result."""
        self.bounds: dict[str, Size] = {name: Dim.named(name) for name in profiles[0]}
        self.counts: dict[str, Tensor] = {}
        """For each length, the tensor that holds it at run time."""
        self._listed: set[Tensor] = set()
        """The tensors that hold only what a `Compacts` op listed: indices that are not negative, padded with zeros."""
        self._emit = Steps(self.builder, network.nodes[0])
        """Adds ONNX nodes on behalf of the node that is being padded."""

    def lengths_in(self, *sizes: Size) -> set[str]:
        return names(*sizes) & self.domain.lengths.keys()

    def _padded_axes(self, tensor: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(tensor.shape) if self.lengths_in(size)]

    def add(self, node: Node) -> None:
        operands = {slot: self.tensors.get(tensor, tensor) for slot, tensor in node.inputs.items()}
        if operands == node.inputs and _mentioned(node).isdisjoint(self.domain.lengths):
            self.builder.nodes.append(node)
            self.builder.producers |= dict.fromkeys(node.outputs, node)
            self.tensors |= {tensor: tensor for tensor in node.outputs}
            return
        asked = (None, node.asked[0] or node.asked[1])
        self._emit = Steps(self.builder, replace(node, name=f"{node.name}/padding", asked=asked))
        for slot, tensor in node.inputs.items():
            if self.lengths_in(*tensor.sizes):
                operands[slot] = self._with_lengths(node, slot)
        self.tensors |= zip(node.outputs, self._results(node, operands), strict=True)
        values = [tensor for slot, tensor in node.inputs.items() if node.op.moves(slot)]
        steering = [tensor for tensor in node.inputs.values() if tensor not in values]
        if values and self._listed.issuperset(values) and all(tensor.known for tensor in steering):
            # An op that shortens the axis leaves indices in the padding, which are as harmless as zeros.
            self._listed.update(result for result in node.outputs if result.spec.dtype == node.x.spec.dtype)

    def _results(self, node: Node, operands: dict[str, Tensor]) -> Sequence[Tensor]:
        for size in [size for result in node.outputs for size in result.shape]:
            supported(self.domain.grows_with_lengths(size), self._refusal(node, f"makes an axis of length {size}"))
        if (axes := node.op.indexed_axes(node)) is not None:
            return self._indexing(node, operands, axes)
        if (axis := node.op.joined_axis(node)) is not None:
            return [self._joined(node, operands, axis)]
        for slot, tensor in node.inputs.items():
            neutral = node.op.neutral(node, slot)
            if not self._padded_axes(tensor) or slot in node.op.prefix_slots(node):
                continue
            # An element-wise op has a neutral value only if others can make it fail, as a zero does a division.
            if neutral is not None and (node.op.elementwise or not self._keeps_apart(node, slot)):
                operands[slot] = self._filled(tensor, operands[slot], _filler(neutral, tensor.spec.dtype))
            elif not self._keeps_apart(node, slot):
                raise Unsupported(self._refusal(node, f"may work along an axis of {tensor.spec}"))
        if not isinstance(node.op, Compacts):
            return self._again(node, operands)
        name, op = str(node.op.length), node.op.model_copy(update={"length": None})
        new = replace(node, op=op, inputs=operands)
        new = self.builder.append(new, op.results(new, self.builder.domain, 2))
        self.bounds[name], self.counts[name] = op.bound(new, self.builder.domain), new.outputs[1]
        self._listed.add(node.result)
        return new.outputs

    def _again(self, node: Node, operands: dict[str, Tensor]) -> Sequence[Tensor]:
        return self.builder.add(replace(node, inputs=operands, outputs=()), len(node.outputs))

    def _refusal(self, node: Node, what: str) -> str:
        return (
            f"{node.op.op} {what}, whose length depends on data. Such an axis is padded to an upper bound, and this op "
            "would mix the padding into its result. End the model before it, and compute the rest from the outputs"
        )

    def _keeps_apart(self, node: Node, slot: str) -> bool:
        """Tells whether each padded axis of an operand becomes an axis of each result, with its entries in order."""
        op, operand, axes = node.op, node.inputs[slot], self._padded_axes(node.inputs[slot])
        mixed = op.mixed_axes(node, slot)
        if mixed is None or any(axis % operand.spec.rank in axes for axis in mixed):
            return False
        if op.gemm and len({operand.shape[axis] for axis in axes}) < len(axes):  # its shapes would hide the sum
            return False
        for result in node.outputs:
            free = self._padded_axes(result)
            for axis in axes:
                kept = [out for out in free if op.keeps_axis(operand.shape, axis, result.shape, out)]
                if op.shape_slot and not op.reshapes:  # it may make a new axis of the same length
                    kept = [out for out in kept if out - result.spec.rank == axis - operand.spec.rank]
                if not kept:
                    return False
                free.remove(kept[0])
            if free and op.reshapes:
                return False
        return True

    # Sizes, at their bounds and as they are at run time.

    def _with_lengths(self, node: Node, slot: str) -> Tensor:
        """Returns an operand that holds lengths: at their bounds if it spells out a shape, or else as they are."""
        tensor = node.inputs[slot]
        if slot in node.op.prefix_slots(node) and not node.op.moves(slot):
            bounds = [self.builder.domain.substituted(size, self.bounds) for size in tensor.sizes]
            return literal(np.array(bounds, object).reshape(tensor.shape), tensor.spec.dtype)
        return self._true(tensor.sizes, tensor.shape, tensor.spec.dtype)

    def _true(self, wanted: Sequence[Size], shape: Shape = (), dtype: str = "int64") -> Tensor:
        """Returns a tensor that holds these sizes at run time."""

        def tensor(value: Tensor | Size) -> Tensor:
            return value if isinstance(value, Tensor) else sizes([value])

        def apply(operation: str, left: Tensor | Size, right: Tensor | Size) -> Tensor:
            return size_arithmetic(self._emit, operation, tensor(left), tensor(right))

        values = {**self.bounds, **self.counts}
        parts = [tensor(evaluate(size, values, apply) if self.lengths_in(size) else size) for size in wanted]
        return self._emit(
            "Cast", self._emit.reshape(self._emit("Concat", *parts, axis=0), *shape), to=DTYPES[dtype].onnx
        )

    def _positions(self, length: Size) -> Tensor:
        return self._emit("Range", literal(0), literal(np.array(length, object)), literal(1))

    # Ways to keep padding out of a result.

    def _filled(self, true: Tensor, tensor: Tensor, filler: Tensor) -> Tensor:
        """Returns `tensor`, which is the padded form of `true`, with `filler` in its padding."""
        masks = []
        for axis in self._padded_axes(true):
            inside = self._emit("Less", self._positions(tensor.shape[axis]), self._true([true.shape[axis]]))
            masks.append(self._emit.reshape(inside, tensor.shape[axis], *[1] * (tensor.spec.rank - 1 - axis)))
        mask = functools.reduce(functools.partial(self._emit, "And"), masks)
        if tensor.spec.dtype != "bool":
            return self._emit("Where", mask, tensor, filler)
        # ONNX Runtime has no Where on booleans.
        return self._emit("Or", tensor, self._emit("Not", mask)) if filler.number else self._emit("And", tensor, mask)

    def _indexing(self, node: Node, operands: dict[str, Tensor], axes: Sequence[int]) -> Sequence[Tensor]:
        """Adds a gather or a scatter. An index in the padding reads entry 0, or writes to an entry that is dropped."""
        (data_slot, slot, *_), data, indices = node.slots, node.x, node.y
        dtype, shape = indices.spec.dtype, (len(axes),) if len(axes) > 1 else ()
        drops = node.op.scatters and bool(self._padded_axes(indices))
        lengths = [data.shape[axis] for axis in axes]
        from_start = indices in self._listed or (indices.constant and (indices.read() >= 0).all())
        if (drops or self.lengths_in(*lengths)) and not from_start:  # a negative index counts from the true end
            wrapped = self._emit("Add", operands[slot], self._true(lengths, shape, dtype))
            negative = self._emit("Less", operands[slot], literal(0, dtype))
            operands[slot] = self._emit("Where", negative, wrapped, operands[slot])
        if not drops:
            if self._padded_axes(indices) and indices not in self._listed:
                operands[slot] = self._filled(indices, operands[slot], literal(0, dtype))
            return self._again(node, operands)
        along, end = literal([axes[0]]), operands[data_slot].shape[axes[0]]
        spare = literal(np.array([end, *[0] * (len(axes) - 1)], object).reshape(shape), dtype)
        operands[slot] = self._filled(indices, operands[slot], spare)
        operands[data_slot] = self._emit(
            "Pad", operands[data_slot], literal([0, 1]), literal(0, data.spec.dtype), along
        )
        return [self._emit("Slice", self._again(node, operands)[0], literal([0]), sizes([end]), along)]

    def _joined(self, node: Node, operands: dict[str, Tensor], axis: int) -> Tensor:
        """Adds a concatenation, and then a gather that closes the gaps which the parts' padding leaves."""
        (joined,), parts = self._again(node, operands), list(node.inputs.items())
        if not self.lengths_in(*(part.shape[axis] for _, part in parts[:-1])):
            return joined
        sources = positions = self._positions(joined.shape[axis])
        true_start: Size = 0
        start: Size = 0
        for slot, part in parts[:-1]:
            true_start, start = true_start + part.shape[axis], start + operands[slot].shape[axis]
            moved = self._emit("Add", positions, self._true([start - true_start]))
            sources = self._emit("Where", self._emit("Less", positions, self._true([true_start])), sources, moved)
        last = literal(np.array(joined.shape[axis] - 1, object))
        return self._emit("Gather", joined, self._emit("Min", sources, last), axis=axis)
