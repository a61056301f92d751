"""The built-in op for a step that is one on its own, so that it has a kernel and takes part in fusion."""

from collections.abc import Mapping

from pipeline.config.domain import Domain, Misfit
from pipeline.importing.native import EightBitConv2d
from pipeline.importing.steps import Step, Tensor
from pipeline.importing.strides import permutation
from pipeline.ops.base import Op
from pipeline.ops.concat import Concat
from pipeline.ops.conv import Conv2d
from pipeline.ops.matmul import Matmul
from pipeline.ops.pointwise import Add, Gelu, Mul, Relu, Sigmoid
from pipeline.ops.softmax import Softmax
from pipeline.ops.split import MAX_PARTS, Split
from pipeline.ops.transpose import Transpose

Bound = tuple[Op, Mapping[str, Tensor | None]]


def _convolution(step: Step, eight_bit: bool) -> Bound | None:
    attrs, pads = step.attrs, step.attrs.get("pads", [0] * 4)
    plain = step.x.spec.rank == 4 and attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID") and pads[:2] == pads[2:]
    if not (plain and all(tensor.constant for tensor in step.inputs[1:])):
        return None
    given = {key: attrs[key] for key in ("strides", "dilations") if key in attrs}
    op = (EightBitConv2d if eight_bit else Conv2d)(paddings=pads[:2], groups=attrs.get("group", 1), **given)
    return op, {"x": step.x, "filter": step.inputs[1], "bias": step.operand(2)}


def _candidate(step: Step, eight_bit_conv: bool) -> Bound | None:
    kind, attrs, x = step.kind, step.attrs, step.x
    if kind == "Transpose":
        return Transpose(perm=tuple(permutation(step))), {"x": x}
    if kind == "Concat" and len(step.inputs) <= MAX_PARTS:
        return Concat(axis=attrs["axis"]), {f"x{index}": part for index, part in enumerate(step.inputs)}
    if kind == "Split" and len(step.outputs) <= MAX_PARTS:
        axis = attrs.get("axis", 0)
        return Split(axis=axis, sections=tuple(part.shape[axis] for part in step.outputs)), {"x": x}
    if not x.spec.floating:
        return None
    if kind in ("Add", "Mul"):
        first, second = sorted(step.inputs, key=lambda tensor: tensor.constant)
        return Add() if kind == "Add" else Mul(), {"x": first, "y": second}
    if kind in ("Relu", "Sigmoid"):
        return Relu() if kind == "Relu" else Sigmoid(), {"x": x}
    if kind == "Gelu" and attrs.get("approximate", "none") == "none":
        return Gelu(), {"x": x}
    if kind == "Softmax":
        return Softmax(axis=attrs.get("axis", -1)), {"x": x}
    if kind == "MatMul":
        return Matmul(transpose_x=False, transpose_y=False), {"x": x, "y": step.inputs[1]}
    return _convolution(step, eight_bit_conv) if kind == "Conv" else None


def built_in(step: Step, fit: Domain, eight_bit_conv: bool) -> Bound | None:
    """None if no op does just what the step does."""
    tensors = [*step.inputs, *step.outputs]
    if any(0 in tensor.shape for tensor in tensors) or any(
        t.known and not t.constant for t in step.inputs[: 1 if step.kind == "Split" else None]
    ):
        return None
    try:
        if found := _candidate(step, eight_bit_conv):
            found[0].infer({slot: tensor.spec for slot, tensor in found[1].items() if tensor}, fit)
        return found
    except (Misfit, ValueError):
        return None
