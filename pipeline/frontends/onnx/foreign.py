"""Nodes that TensorRT's parser does not know: deformable convolutions, and those that bind to a custom op."""

import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import yaml

from pipeline.config.fields import parse
from pipeline.errors import Problem, Where
from pipeline.importing.steps import Step, Tensor, Unsupported, supported
from pipeline.ops.base import Op
from pipeline.ops.conv import DeformableConv
from pipeline.ops.custom import CustomOp

Pad = Callable[[Tensor, Sequence[int]], Tensor]
_MMCV_SLOTS = {
    "MMCVDeformConv2d": ("x", "offset", "filter"),
    "MMCVModulatedDeformConv2d": ("x", "offset", "mask", "filter", "bias"),
}
_MMCV_ATTRS = {
    "stride": "strides",
    "padding": "paddings",
    "dilation": "dilations",
    "deform_groups": "deformable_groups",
}
_ONNX_ATTRS = {"group": "groups", "offset_group": "deformable_groups"}
_ATTR_TYPES = {int: "int64", float: "float", str: "string"}


def foreign_op(
    step: Step, domain: str, count: int, custom: Mapping[str, type[CustomOp] | None], pad: Pad
) -> tuple[Op, dict[str, Tensor]]:
    """The op, and its operands by slot. `pad` adds a Pad before it."""
    if kind := custom.get(step.kind):
        op = _parsed(kind, step.attrs)
        return op, _bound(step, op, op.inputs)
    if domain in ("mmcv", "mmdeploy") and step.kind in _MMCV_SLOTS:
        attrs = {_MMCV_ATTRS.get(key, key): value for key, value in step.attrs.items()}
        supported(not attrs.pop("bias", 0), f"{step.kind} has no input for a bias")
        if isinstance(sides := attrs.get("paddings"), list) and len(sides) == 4:  # MMDeploy writes each twice
            supported(sides[::2] == sides[1::2], f"padding must be [h, h, w, w], but is {sides}")
            attrs["paddings"] = sides[::2]
        return _deformable(step, attrs, _MMCV_SLOTS[step.kind])
    if step.kind == "DeformConv" and domain in ("", "ai.onnx"):
        attrs = {_ONNX_ATTRS.get(key, key): value for key, value in step.attrs.items() if key != "kernel_shape"}
        supported(len(pads := attrs.pop("pads", [0] * 4)) == 4, "only a two-dimensional DeformConv can be imported")
        if pads[:2] != pads[2:]:  # outside the image counts as 0, so padding it first changes nothing
            step.operands = [pad(step.x, [0, 0, *pads[:2], 0, 0, *pads[2:]]), *step.operands[1:]]
            pads = [0] * 4
        return _deformable(step, attrs | {"paddings": pads[:2]}, ("x", "filter", "offset", "bias", "mask"))
    raise Unsupported(
        f"{domain}::{step.kind} is not a standard ONNX op. Declare it in the config, and write its kernel "
        f"(`trt-pipeline new-op` makes one to start from):\n\n{_declaration(step, count)}"
    )


def _deformable(step: Step, attrs: Mapping[str, Any], slots: Sequence[str]) -> tuple[Op, dict[str, Tensor]]:
    op = _parsed(DeformableConv, attrs)
    operands = _bound(step, op, slots)
    supported(operands["filter"].constant, "the filter of a deformable convolution must be a constant")
    return op, operands


def _parsed(kind: type[Op], attrs: Mapping[str, Any]) -> Op:
    problems: list[Problem] = []
    if (op := parse(kind, attrs, Where(""), problems)) is None:
        raise Unsupported(f"the node's attributes do not fit {kind.op}: " + "; ".join(p.message for p in problems))
    return op


def _bound(step: Step, op: Op, slots: Sequence[str]) -> dict[str, Tensor]:
    operands = {slot: tensor for slot, tensor in zip(slots, step.operands, strict=False) if tensor}
    fits = len(step.operands) <= len(slots) and {*slots} - {*op.optional} <= operands.keys()
    supported(fits, f"{op.op} takes the inputs {', '.join(slots)}, but the node has {len(step.inputs)}")
    return operands


def _declaration(step: Step, count: int) -> str:
    def attr_type(value: Any) -> str:
        many = isinstance(value, list)
        return _ATTR_TYPES.get(type(value[0] if many and value else value), "float") + "s" * many

    inputs = {
        f"x{index}": {"optional": True} if not tensor else {} if tensor.spec.floating else {"dtype": tensor.spec.dtype}
        for index, tensor in enumerate(step.operands)
    }
    body = {
        "source": re.sub(r"\W", "_", step.kind) + ".cu",
        "inputs": inputs,
        "outputs": {f"y{index}": {"shape": "x0"} for index in range(count)},
    } | ({"attrs": {key: attr_type(value) for key, value in step.attrs.items()}} if step.attrs else {})
    text = yaml.safe_dump({"custom_ops": {step.kind: body}}, sort_keys=False, default_flow_style=None)
    shapes = ", ".join(str(tensor.spec) for tensor in step.inputs)
    return textwrap.indent(f"{text}# Set each output's shape. The inputs here are {shapes}.\n", "    ")
