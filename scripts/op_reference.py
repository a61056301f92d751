"""Writes docs/ops.md from the ops' declarations. A test checks that the file is current."""

import inspect
import json
from pathlib import Path

from pydantic.fields import FieldInfo

from pipeline.ops import OPS
from pipeline.ops.base import Op

PAGE = Path(__file__).parents[1] / "docs/ops.md"
INTRODUCTION = """\
# Ops

<!-- Written by scripts/op_reference.py. Edit the declarations in pipeline/ops. -->

Every op here runs as a plugin and as native TensorRT layers, with static or dynamic shapes, in fp32, fp16 and bf16.
A slot marked `?` is optional. A whole-number attribute may be an expression.

Any other standard ONNX op (opset 22) goes by its ONNX name, such as `LeakyRelu`, and runs native. Its attributes are
ONNX's. An input after the first can also be given under `attrs`, as `Slice`'s `starts` and `Resize`'s `scales` must be,
or under `weights`. An op whose result's shape depends on its data, or that holds a subgraph, is refused.
For a kernel of your own, see [custom ops](custom-ops.md).
"""


def _attribute(name: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else "" if field.default is None else f"`{json.dumps(field.default)}`"
    return f"| `{name}` | {default} | {' '.join((field.description or '').split())} |"


def _section(op: type[Op]) -> list[str]:
    facts = [
        f"{label}: " + ", ".join(f"`{slot}{'?' * (slot in op.optional)}`" for slot in slots) + "."
        for label, slots in (("Inputs", op.inputs), ("Weights", op.weights))
        if slots
    ]
    facts += [f"Also in {' and '.join(op.eight_bit)}."] if op.eight_bit else ["Takes integers too."] * op.any_dtype
    lines = [f"## {op.op}", "", inspect.getdoc(op) or "", "", " ".join(facts), ""]
    if op.model_fields:
        rows = [_attribute(name, field) for name, field in op.model_fields.items()]
        lines += ["| Attribute | Default | Meaning |", "|---|---|---|", *rows, ""]
    return lines


def render() -> str:
    return "\n".join([INTRODUCTION, *(line for name in sorted(OPS) for line in _section(OPS[name]))])


if __name__ == "__main__":
    PAGE.write_text(render())
