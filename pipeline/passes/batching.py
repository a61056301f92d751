"""Whether a server may join requests along the first axis, run them as one, and cut the results apart.

That takes more than a leading dim: a softmax over it has the right shapes, and mixes one client's data into another's.
So the batch is followed through the graph. It must stay on one axis of each tensor, as the outermost part of that axis,
and no op may work along it. An op that is not known here counts as mixing.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.dims import Dim, names, volume
from pipeline.graph.network import Network, Node
from pipeline.ops.custom import CustomOp
from pipeline.specs import Spec

# These can mix samples only in ways that change the shape: they would drop the batch's axis, resize it or double it.
_SHOWN_BY_SHAPE = """
    add mul relu sigmoid gelu linear layer_norm matmul mean transpose concat split
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast
    Ceil Celu Clip Concat Cos Cosh Div Elu Equal Erf Exp Expand Floor Gelu Gemm Greater GreaterOrEqual HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log MatMul Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow
    Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Split Sqrt Sub Sum Tan Tanh
    ThresholdedRelu Tile Transpose Where Xor ConstantOfShape DequantizeLinear QuantizeDequantize QuantizeLinear
""".split()  # noqa: SIM905
# These treat each item of their first axis alone.
_IMAGES = """
    conv2d deformable_conv patch_embed patch_merging window_attention AveragePool BatchNormalization Conv ConvTranspose
    DeformConv DepthToSpace GlobalAveragePool GlobalMaxPool GridSample GroupNormalization InstanceNormalization LRN
    LpPool MaxPool Resize SpaceToDepth
""".split()  # noqa: SIM905
_WINDOWS = ("window_partition", "reverse_roll")
_RESHAPES = ("reshape", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_ALONG_AN_AXIS = ("softmax", "Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "TopK")
# These are told their result's shape, which may name the batch. Elsewhere that makes an answer depend on its size.
_TOLD_A_SHAPE = (*_RESHAPES, "Expand", "Tile", "Resize")


class _Unbatchable(Exception):
    pass


def batching(network: Network) -> dict[str, Any]:
    """The manifest's `batching`: the `max_batch_size`, or 0 and the `reason`. `network` is not lowered."""
    try:
        batch = _leading_dim(network)
        largest = _largest_batch(network, batch)
        for node in network.nodes:
            _follow(network, node, batch)
    except _Unbatchable as error:
        return {"max_batch_size": 0, "reason": str(error)}
    if unknown := [node.op.op for node in network.nodes if not _known(node)]:
        reason = f"nothing says that {unknown[0]} treats each sample alone"
        return {"max_batch_size": 0, "reason": reason, "max_batch_size_if_independent": largest}
    return {"max_batch_size": largest}


def _leading_dim(network: Network) -> str:
    tensors = {**network.inputs, **network.outputs}
    first = next(iter(tensors.values())).shape[:1]
    batch = next((name for name in names(*first) if first == (Dim.named(name),)), "")
    for name, spec in tensors.items():
        if not batch or spec.shape[:1] != first or batch in names(*spec.shape[1:]):
            raise _Unbatchable(f"each input and output must have the same dynamic dim first, and '{name}' is {spec}")
    return batch


def _largest_batch(network: Network, batch: str) -> int:
    """A server may form any batch up to its limit, whatever the other dims are."""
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


def _literals(node: Node) -> dict[int, list[Any]]:
    """The constant inputs of an imported node, by position."""
    return {at: operand.values.ravel().tolist() for at, operand in vars(node.op).get("literals", {}).items()}


def _attr(node: Node, name: str, default: Any = None, position: int = -1) -> Any:
    """A setting of a built-in op, an ONNX op in a config, or an imported node. `position` is that of ONNX's input."""
    fields = vars(node.op)
    found = [fields.get(prefix + name) for prefix in ("", "attr_", "input_")]
    found += [fields.get("attrs", {}).get(name), _literals(node).get(position)]
    return next((value for value in found if value is not None), default)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) else [value]


def _worked_axes(node: Node, slot: str, rank: int) -> Iterable[int] | None:
    """The axes of an operand along which the op may move or combine values. None if that is not known."""
    kind = "" if isinstance(node.op, CustomOp) else node.op.op
    if kind in _SHOWN_BY_SHAPE or kind in _RESHAPES:
        return ()
    if kind in _IMAGES or kind in _WINDOWS:
        per_sample = slot in (node.op.inputs[0], "x0", "offset", "mask") or kind == "GridSample"
        positions = kind == "MaxPool" and len(node.outputs) > 1  # they count from the start of the batch
        return range(1 if per_sample and not positions and not _attr(node, "training_mode") else 0, rank)
    if kind in _ALONG_AN_AXIS:
        return [_attr(node, "axis", -1)]
    if kind == "LayerNormalization":
        return range(_attr(node, "axis", -1) % rank, rank)
    if kind == "Gather":
        return [_attr(node, "axis", 0)] if slot in ("data", "x0") else ()
    if len(node.inputs) > 1:  # the rest need their settings as attributes
        return None
    if kind == "CumSum":
        return _listed(_attr(node, "axis", position=1))
    if kind == "Slice":
        steps = _listed(_attr(node, "steps", (), 4))
        axes = _listed(_attr(node, "axes", range(len(steps)), 3))
        return [axis for axis, step in zip(axes, steps, strict=False) if step != 1]
    if kind == "Pad":
        axes, pads = _listed(_attr(node, "axes", range(rank), 3)), _listed(_attr(node, "pads", position=1))
        return [axis for axis, pad in zip(axes * 2, pads, strict=False) if pad]
    return None


def _known(node: Node) -> bool:
    return _worked_axes(node, "", 1) is not None


def _attribute_dims(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, Dim):
            yield from names(value)
        elif isinstance(value, tuple | list):
            yield from _attribute_dims(value)


def _follow(network: Network, node: Node, batch: str) -> None:
    mixes = _Unbatchable(f"op {node.name} ({node.op.op}) works across the samples of a batch")

    def axis_of(spec: Spec) -> int:
        axes = [axis for axis, size in enumerate(spec.shape) if batch in names(size)]
        if len(axes) != 1 or batch in names(spec.shape[axes[0]] // Dim.named(batch)):
            raise mixes
        return axes[0]

    site, kind = network.site(node), node.op.op
    operands = {slot: spec for slot, spec in site.operands.items() if batch in names(*spec.shape)}
    literals = _literals(node)
    settings = [literals.get(0)] if kind in _TOLD_A_SHAPE else [*vars(node.op).values(), *literals.values()]
    if kind != "ConstantOfShape" and batch in _attribute_dims(settings):
        raise mixes
    for slot, operand in operands.items():
        axis, worked = axis_of(operand), _worked_axes(node, slot, operand.rank)
        if worked is None:
            continue
        if axis in (other % operand.rank for other in worked):
            raise mixes
        for result in site.results:
            out = axis_of(result)
            if kind in _RESHAPES:
                kept = volume(operand.shape[:axis]) == volume(result.shape[:out])
            else:
                kept = kind in _WINDOWS or operand.shape[axis] == result.shape[out]
            if not kept:
                raise mixes
