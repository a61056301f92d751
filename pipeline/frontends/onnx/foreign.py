"""Nodes that TensorRT's parser does not know: deformable ones, and those that bind to a custom op."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import yaml

from pipeline.base.errors import Problem, Where
from pipeline.config.fields import parse
from pipeline.frontends.onnx.expanding import Operands
from pipeline.ir import Builder, Node, Tensor, Unsupported, literal, require, supported
from pipeline.ir.op import Op
from pipeline.ops.custom import CustomOp
from pipeline.ops.deformable_attention_onnx import mmdeploy_node
from pipeline.ops.deformable_conv import DeformableConv
from pipeline.ops.onnx.base import onnx_node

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


def add_foreign(
    builder: Builder,
    like: Node,
    domain: str,
    operands: Operands,
    attrs: Mapping[str, Any],
    count: int,
    custom: Mapping[str, type[CustomOp] | None],
) -> Sequence[Tensor]:
    """Adds the node that `like` names, as a custom op or a deformable one, and returns its results."""
    kind = like.onnx_type
    operands = operands[: max((index + 1 for index, tensor in enumerate(operands) if tensor), default=0)]
    if declared := custom.get(kind):
        node = _bound(like, declared, attrs, declared.inputs, operands)
    elif domain in ("mmcv", "mmdeploy") and kind in _MMCV_SLOTS:
        attrs = {_MMCV_ATTRS.get(key, key): value for key, value in attrs.items()}
        supported(not attrs.pop("bias", 0), f"{kind} has no input for a bias")
        if isinstance(sides := attrs.get("paddings"), list) and len(sides) == 4:  # MMDeploy writes each twice
            supported(sides[::2] == sides[1::2], f"padding must be [h, h, w, w], but is {sides}")
            attrs["paddings"] = sides[::2]
        node = _bound(like, DeformableConv, attrs, _MMCV_SLOTS[kind], operands)
    elif domain in ("mmcv", "mmdeploy") and kind == "MMCVMultiScaleDeformableAttention":
        node = mmdeploy_node(like, operands, builder.domain)
    elif kind == "DeformConv" and domain in ("", "ai.onnx"):
        attrs = {_ONNX_ATTRS.get(key, key): value for key, value in attrs.items() if key != "kernel_shape"}
        supported(len(pads := attrs.pop("pads", [0] * 4)) == 4, "only a two-dimensional DeformConv can be imported")
        if pads[:2] != pads[2:]:  # outside the image counts as 0, so padding it first changes nothing
            sides = literal([0, 0, *pads[:2], 0, 0, *pads[2:]])
            pad = onnx_node(replace(like, name=f"{like.name}/Pad"), "Pad", [operands[0], sides])
            operands, pads = [*builder.add(pad), *operands[1:]], [0] * 4
        slots = ("x", "filter", "offset", "bias", "mask")
        node = _bound(like, DeformableConv, attrs | {"paddings": pads[:2]}, slots, operands)
    else:
        raise Unsupported(
            f"{domain}::{kind} is not a standard ONNX op. Declare it in the config, and write its kernel "
            f"(`trt-pipeline new-op` makes one to start from):\n\n{_declaration(kind, operands, attrs, count)}"
        )
    if isinstance(node.op, DeformableConv):
        supported(node.inputs["filter"].constant, "the filter of a deformable convolution must be a constant")
    results = builder.add(node, count)
    require(len(results) == count, f"the node has {count} outputs, but {node.op.op} has {len(results)}")
    return results


def _bound(like: Node, kind: type[Op], attrs: Mapping[str, Any], slots: Sequence[str], operands: Operands) -> Node:
    problems: list[Problem] = []
    if (op := parse(kind, attrs, Where(""), problems)) is None:
        raise Unsupported(f"the node's attributes do not fit {kind.op}: " + "; ".join(p.message for p in problems))
    inputs = {slot: tensor for slot, tensor in zip(slots, operands, strict=False) if tensor}
    fits = len(operands) <= len(slots) and {*slots} - {*op.optional} <= inputs.keys()
    supported(fits, f"{op.op} takes the inputs {', '.join(slots)}, but the node has {sum(map(bool, operands))}")
    return replace(like, op=op, inputs=inputs)


def _declaration(kind: str, operands: Operands, attrs: Mapping[str, Any], count: int) -> str:
    def attr_type(value: Any) -> str:
        if isinstance(value, list):
            return (attr_type(value[0]) if value else "float") + "s"
        return _ATTR_TYPES.get(type(value), "float")

    inputs = {
        f"x{index}": {"optional": True} if not tensor else {} if tensor.spec.floating else {"dtype": tensor.spec.dtype}
        for index, tensor in enumerate(operands)
    }
    body = {
        "source": re.sub(r"\W", "_", kind) + ".cu",
        "inputs": inputs,
        "outputs": {f"y{index}": {"shape": "x0"} for index in range(count)},
    } | ({"attrs": {key: attr_type(value) for key, value in attrs.items()}} if attrs else {})
    text = yaml.safe_dump({"custom_ops": {kind: body}}, sort_keys=False, default_flow_style=None)
    shapes = ", ".join(str(tensor.spec) for tensor in operands if tensor)
    return textwrap.indent(f"{text}# Set each output's shape. The inputs here are {shapes}.\n", "    ")
