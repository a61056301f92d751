"""Keeps the maps of a convolutional network in channels last, from one convolution to the next.

A map `[N, C, ...]` may get a twin `[N, ..., C]`. A convolution writes the twin, and the ops after it follow if they
can. Each form is made from the other by a transpose, which stays only if something reads its result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pipeline.base.targets import Target
from pipeline.ir import Kernel, Namer, Network, Node, Tensor, concrete, evaluate, volume, weight
from pipeline.ir.op import Op, to_channels_first, to_channels_last
from pipeline.ops.calibrated import CalibratedConv
from pipeline.ops.reshape import Reshape
from pipeline.ops.transpose import Transpose
from pipeline.passes.fusing import covering


def _is_map(tensor: Tensor) -> bool:
    return tensor.spec.rank > 2 and tensor.spec.format == "LINEAR" and not tensor.known


def _last_kernel(network: Network, target: Target, node: Node, reads_last: bool) -> Kernel | None:
    return node.op.channels_last_kernel(network.context(node), reads_last, target)


def _convolves_last(network: Network, target: Target, node: Node) -> bool:
    """Tells whether the node is a convolution that can write channels last."""
    if not (node.impl == "plugin" and node.op.gemm and _is_map(node.x)):
        return False
    return bool(node.op.channels_last(node)) or any(_last_kernel(network, target, node, last) for last in (True, False))


def _can_follow(node: Node) -> bool:
    """Tells whether the node can work on the twins of its maps as well as on the maps."""
    if node.impl != "plugin" or node.op.permutation(node) or not any(map(_is_map, node.inputs.values())):
        return False
    if node.op.reshapes:
        return _is_map(node.result) and node.x.shape[:2] == node.result.shape[:2]
    if node.op.channels_last(node):
        return all(tensor.constant or _is_map(tensor) for tensor in node.inputs.values())
    if not node.op.has_formula(node) or node.op.rows(node) or len(node.outputs) > 1:
        return False
    data = [t for t in node.inputs.values() if not t.constant and volume(t.shape) != 1]
    return all(_is_map(t) and t.spec.rank == node.result.spec.rank for t in (data if node.op.elementwise else [node.x]))


def _wanted_last(network: Network, target: Target) -> set[Tensor]:
    """Returns the maps that are on their way to a convolution, a global pooling, or a transpose to channels last."""
    wanted: set[Tensor] = set()
    for node in reversed(network.nodes):
        axes = node.op.permutation(node)
        if _convolves_last(network, target, node) or (axes and axes == to_channels_last(len(axes))):
            wanted.add(node.x)
        elif _can_follow(node) and (wanted.intersection(node.outputs) or not _is_map(node.result)):
            wanted.update(node.inputs.values())
    return wanted


def _permuting(source: Tensor, axes: Sequence[int]) -> Op:
    """Returns the op that permutes a tensor's axes. Where only axes of length 1 move, that costs no copy."""
    long_axes = [axis for axis in axes if source.shape[axis] != 1]
    if long_axes == sorted(long_axes):
        return Reshape.model_construct(shape=tuple(source.shape[axis] for axis in axes))
    return Transpose(perm=tuple(axes))


class _Layout:
    """Takes a network's nodes in order, and collects the new ones in `nodes`."""

    def __init__(self, network: Network, target: Target) -> None:
        self.network, self.target = network, target
        self.wanted, self.nodes = _wanted_last(network, target), list[Node]()
        self.fresh, self.node_name = Namer(network.tensors), Namer(node.name for node in network.nodes)
        self.twins: dict[Tensor, Tensor] = {}
        self.born_last: set[Tensor] = set()
        """The maps whose twin is made first, so that reading the twin saves a transpose."""
        self.cancelled: dict[Tensor, Tensor] = {}
        """The result of each transpose that has cancelled, with the twin that takes its place."""

    def add(self, node: Node) -> None:
        node = replace(node, inputs={slot: self.cancelled.get(tensor, tensor) for slot, tensor in node.inputs.items()})
        if _convolves_last(self.network, self.target, node):
            self._add_convolution(node)
        elif node.impl == "plugin" and (axes := node.op.permutation(node)):
            self._add_transpose(node, axes)
        elif _can_follow(node) and self._gains_by_following(node):
            self._add_on_twins(node)
        else:
            self.nodes.append(node)

    def _add_convolution(self, node: Node) -> None:
        """Leaves a convolution as it is if it can read channels first, and neither of its neighbours would gain."""
        from_last, from_first = (_last_kernel(self.network, self.target, node, last) for last in (True, False))
        if node.op.channels_last(node):
            self._add_on_twins(node)
        elif from_last and (node.x in self.born_last or not from_first):
            self._add_between_transposes(node, node.slots[:1], from_last)
        elif node.result in self.wanted:
            self._add_between_transposes(node, [], from_first)
        else:
            self.nodes.append(node)

    def _add_transpose(self, node: Node, axes: tuple[int, ...]) -> None:
        to_first = to_channels_first(len(axes))
        if node.x not in self.born_last:
            self.nodes.append(replace(node, op=_permuting(node.x, axes)))
            # A transpose that serves an op follows a convolution that has written channels last.
            if axes == to_first and (node.result in self.wanted or node.serves) and _is_map(node.x):
                self.twins[node.result] = node.x
                self.born_last.add(node.result)
            return
        twin, composed = self.twins[node.x], [to_first[axis] for axis in axes]
        if composed == sorted(composed) and node.result.name not in self.network.outputs:
            self.cancelled[node.result] = twin
        else:
            self.nodes.append(replace(node, op=_permuting(twin, composed), inputs={"x": twin}))

    def _gains_by_following(self, node: Node) -> bool:
        """Tells whether a transpose after the node would be dropped, or be no larger than those before it."""
        if not (given := [tensor for tensor in node.inputs.values() if tensor in self.born_last]):
            return False
        growth = sum(volume(tensor.shape) for tensor in node.outputs) - sum(volume(tensor.shape) for tensor in given)
        dims = next(self.network.domain.cases(["opt"])).dims
        return not self.wanted.isdisjoint(node.outputs) or evaluate(growth, dims) <= 0

    def _add_on_twins(self, node: Node) -> None:
        rank = node.result.spec.rank
        if node.op.reshapes:
            op = Reshape.model_construct(shape=tuple(node.result.shape[axis] for axis in to_channels_last(rank)))
            self._add_in_place_of(node, op, {"x": self.twins[node.x]}, rank)
        elif reading := node.op.channels_last(node):
            rank, operands = node.x.spec.rank, {slot: tensor for slot, tensor in reading[1].items() if tensor}
            inputs = {s: self._read_last(node, t, rank) if t.spec.rank == rank else t for s, t in operands.items()}
            self._add_in_place_of(node, reading[0], inputs, rank)
        elif node.op.elementwise:
            inputs = {s: t if volume(t.shape) == 1 else self._read_last(node, t, rank) for s, t in node.inputs.items()}
            self._add_in_place_of(node, node.op, inputs, rank)
        else:
            self._add_between_transposes(node, [s for s, t in node.inputs.items() if t in self.born_last], None)

    def _add_in_place_of(self, node: Node, op: Op, inputs: Mapping[str, Tensor], rank: int) -> None:
        """Adds an op that writes the twins of those among the node's results that have this rank."""
        transposes = [self._write_last(node, tensor) for tensor in node.outputs if tensor.spec.rank == rank]
        outputs = tuple(self.twins.get(tensor, tensor) for tensor in node.outputs)
        self.nodes += [replace(node, op=op, inputs=inputs, outputs=outputs), *transposes]

    def _add_between_transposes(self, node: Node, slots: Sequence[str], kernel: Kernel | None) -> None:
        """Adds one plugin that transposes these slots' twins, runs the node, and transposes its result.

        The transposes are only index arithmetic, in `kernel` or else in the kernel that will be generated.
        """
        twins = {slot: self._read_last(node, node.inputs[slot], node.inputs[slot].spec.rank) for slot in slots}
        inner = {slot: replace(node.inputs[slot]) for slot in slots}
        result, back = replace(node.result), self._write_last(node, node.result)
        parts = (
            *(self._transpose(node, twins[s], inner[s], to_channels_first(inner[s].spec.rank)) for s in slots),
            replace(node, inputs={**node.inputs, **inner}, outputs=(result,)),
            self._transpose(node, result, back.x, to_channels_last(result.spec.rank)),
        )
        fused = replace(node, inputs={**node.inputs, **twins}, outputs=(back.x,), kernel=kernel, parts=parts)
        self.nodes += [fused, back]

    def _read_last(self, node: Node, tensor: Tensor, rank: int) -> Tensor:
        """Returns the twin of an operand. A constant of a lower rank gets leading axes first, as in broadcasting."""
        axes = to_channels_last(rank)
        if tensor.constant:
            shape = (*[1] * (rank - tensor.spec.rank), *tensor.shape)
            spec = tensor.spec.shaped(*(shape[axis] for axis in axes))
            return weight(tensor.name, spec, lambda: tensor.read().reshape(concrete(shape, {})).transpose(axes))
        if tensor not in self.twins:
            self.nodes.append(self._transpose(node, tensor, self._new_twin(tensor), axes))
        return self.twins[tensor]

    def _write_last(self, node: Node, tensor: Tensor) -> Node:
        """Gives a result its twin, and returns the transpose that makes the result from it."""
        self.born_last.add(tensor)
        return self._transpose(node, self._new_twin(tensor), tensor, to_channels_first(tensor.spec.rank))

    def _new_twin(self, tensor: Tensor) -> Tensor:
        name = self.fresh(f"{tensor.name}@channels_last")
        self.twins[tensor] = tensor.transposed(name, to_channels_last(tensor.spec.rank))
        return self.twins[tensor]

    def _transpose(self, near: Node, source: Tensor, result: Tensor, axes: Sequence[int]) -> Node:
        node = Node(self.node_name(result.name), _permuting(source, axes), {"x": source}, (result,), near.at)
        return replace(node, precision=near.precision, impl="plugin", serves=near.serves or near.name)


def _with_every_op_covered(old: Sequence[Node], new: Sequence[Node]) -> list[Node]:
    """Counts each transpose or reshape that is gone as a part of an op that read its result."""
    remaining, hosts = {node.name: node for node in new}, dict[Tensor, str]()
    for node in reversed(old):
        host = node.name if node.name in remaining else next(hosts[t] for t in node.outputs if t in hosts)
        remaining[host] = covering(remaining[host], node)
        hosts |= dict.fromkeys(node.inputs.values(), host)
    return list(remaining.values())


def keep_channels_last(network: Network, target: Target) -> Network:
    if not any(isinstance(node.op, CalibratedConv) or _convolves_last(network, target, node) for node in network.nodes):
        return network
    layout = _Layout(network, target)
    for node in network.nodes:
        layout.add(node)
    needed = replace(network, nodes=layout.nodes).yielding(network.outputs).nodes
    return replace(network, nodes=_with_every_op_covered(network.yielding(network.outputs).nodes, needed))
