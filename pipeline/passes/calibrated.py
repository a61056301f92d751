"""Runs convolutions as 8-bit plugins, with the calibrated ranges that their native form would use.

A quantising pass before each one would cost more than the convolution gains. So the kernel that makes a map also
rounds it, and a residual is read from the same 8 bits as the convolution beside it.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from pipeline.base.targets import Target
from pipeline.ir import Kernel, Namer, Network, Node, Rewriter, Tensor
from pipeline.ir.op import Op, to_channels_first, to_channels_last
from pipeline.ops.calibrated import CalibratedConv, Dequantize, Quantize
from pipeline.ops.conv import Conv2d
from pipeline.ops.quantization import CPP_TYPES, LARGEST
from pipeline.ops.transpose import Transpose
from pipeline.passes.fusing import Fuser, covering


def _has_kernel(network: Network, node: Node, target: Target) -> bool:
    if type(node.op) is not Conv2d or node.x.known:
        return False
    context = network.context(node)
    return node.op.convolution(context).takes_eight_bits(context, target)


def worth_calibrating(network: Network, plugins: Collection[Node], target: Target) -> set[Node]:
    """Returns those of these 8-bit plugins that are convolutions which gain from 8 bits.

    A 1 x 1 convolution is bound by memory, so it gains only where the maps stay in 8 bits. That is taken to be so if
    element-wise ops and other such convolutions connect it to one with a larger filter.
    """
    graph, able = Rewriter(network), {node for node in plugins if _has_kernel(network, node, target)}
    pending = [node for node in able if node.inputs["filter"].shape[2:] != (1, 1)]
    reached = set(pending)
    while pending:
        for tensor in [tensor for tensor in pending.pop().tensors if not tensor.known]:
            near = {*graph.producers([tensor]), *graph.users(tensor)} - reached
            pending += (joined := [node for node in near if node in able or node.op.elementwise])
            reached.update(joined)
    return reached & able


class _Quantizer:
    """Takes a network's nodes in order, and collects the new ones in `nodes`."""

    def __init__(self, network: Network, convolutions: Collection[Node]) -> None:
        self.graph, self.convolutions, self.nodes = Rewriter(network), convolutions, list[Node]()
        self.node_name = Namer(node.name for node in network.nodes)
        self.copies: dict[Tensor, dict[Quantize, Tensor]] = {}

    def _emit(self, near: Node, op: Op, x: Tensor, result: Tensor) -> Tensor:
        node = Node(self.node_name(f"{near.name}:{op.op}"), op, {"x": x}, (result,), near.at, serves=near.name)
        self.nodes.append(replace(node, precision="fp16", impl="plugin"))
        return result

    def _twin(self, tensor: Tensor) -> Tensor:
        return tensor.transposed(self.graph.fresh(f"{tensor.name}@channels_last"), to_channels_last(4))

    def _add_convolution(self, node: Node) -> None:
        x, copies = node.x, self.copies.setdefault(node.x, {})
        op = Quantize(bits=node.precision, step=node.thresholds["x"] / LARGEST[node.precision])
        if op not in copies:
            copies[op] = self._emit(node, op, x, Tensor(self.graph.fresh(f"{x.name}:{op.bits}"), x.spec.typed("int8")))
        operand = self._emit(node, Transpose(perm=to_channels_last(4)), copies[op], self._twin(copies[op]))
        conv, result = CalibratedConv(**vars(node.op), step=op.step), self._twin(node.result)
        self.nodes.append(
            replace(node, op=conv, inputs={**node.inputs, "x": operand}, outputs=(result,), impl="plugin")
        )
        self._emit(node, Transpose(perm=to_channels_first(4)), result, node.result)

    def _residual(self, add: Node, tensor: Tensor) -> Tensor:
        """Returns an operand of a sum. It comes from its 8-bit copy if the map then need not be written in 16 bits."""
        after_convolution = self.graph.producer(add.other(tensor)) in self.convolutions
        readers = [add, *(node for node in self.graph.users(tensor) if node in self.convolutions)]
        if not (after_convolution and len(self.copies.get(tensor, ())) == 1) or self.graph.used_outside(
            readers, tensor
        ):
            return tensor
        ((op, copy),) = self.copies[tensor].items()
        values = Tensor(self.graph.fresh(f"{copy.name}:values"), tensor.spec)
        return self._emit(add, Dequantize(bits=op.bits, step=op.step), copy, values)

    def add(self, node: Node) -> None:
        if node in self.convolutions:
            return self._add_convolution(node)
        if node.is_a("add") and node.precision == "fp16":
            node = replace(node, inputs={slot: self._residual(node, tensor) for slot, tensor in node.inputs.items()})
        self.nodes.append(node)


def with_quantized_maps(network: Network, convolutions: Collection[Node]) -> Network:
    """Has these convolutions, which have their thresholds, read 8-bit maps in channels last."""
    if not convolutions:
        return network
    quantizer = _Quantizer(network, convolutions)
    for node in network.nodes:
        quantizer.add(node)
    return replace(network, nodes=quantizer.nodes)


def _with_settings(kernel: Kernel, constants: Mapping[str, str], attrs: Mapping[str, float]) -> Kernel:
    return replace(kernel, constants={**kernel.constants, **constants}, attrs={**kernel.attrs, **attrs})


def _take_conversions(graph: Fuser, host: Node, kernel: Kernel) -> None:
    old, node = [host], replace(host, parts=host.parts or (host,))
    residual = host.inputs.get(slot := str(kernel.operands["residual"]))
    before = graph.producer(residual) if residual and graph.only_user(residual) else None
    if before and isinstance(before.op, Dequantize):
        kernel = _with_settings(kernel, {"Residual": CPP_TYPES[before.op.bits]}, {"residual_step": before.op.step})
        node = replace(covering(node, before), inputs={**node.inputs, slot: before.x}, parts=(before, *node.parts))
        old.append(before)
    if (after := graph.only_user(host.result)) and isinstance(after.op, Quantize):
        kernel = _with_settings(kernel, {"Out": CPP_TYPES[after.op.bits]}, {"out_step": after.op.step})
        node = replace(covering(node, after), outputs=after.outputs, parts=(*node.parts, after))
        old.append(after)
    if old[1:]:
        graph.replace(old, [replace(node, kernel=kernel)])


def fuse_quantizers(graph: Fuser) -> None:
    """Has each kernel with an `out_step` write 8 bits, and read its residual in 8 bits, where those are wanted."""
    for host in graph.nodes:
        if host.impl == "plugin" and host.op.gemm:
            kernel = graph.kernel_of(host)
            if kernel and "out_step" in kernel.attrs:
                _take_conversions(graph, host, kernel)
