"""Writes docs/ops.md from the ops' declarations. A test checks that the file is current."""

import inspect
import json
import textwrap
from pathlib import Path

from pydantic.fields import FieldInfo

from pipeline.commands.json_schema import field_docs
from pipeline.ir.op import Op
from pipeline.ops import built_in_ops
from pipeline.ops.coverage import onnx_ops_with_kernels

PAGE = Path(__file__).parents[1] / "docs/ops.md"
INTRODUCTION = """\
# Ops

<!-- Written by scripts/op_reference.py. Edit the declarations in pipeline/ops. -->

Every op here runs as a plugin and as native TensorRT layers, with static or dynamic shapes, in fp32, fp16 and bf16.
A slot marked `?` is optional. A whole-number attribute may be an expression.

Any standard ONNX op (opset 22) goes by its ONNX name, such as `LeakyRelu`, with ONNX's attributes. An input after the
first can also be given under `attrs`, as `Slice`'s `starts` and `Resize`'s `scales` must be. Integers there may use
dims, as in `shape: [$(batch), 1, 1]`. Any input can be given under `weights`; for the first, write `inputs: []`. These
ops are [recognised](onnx.md) just as they are in an ONNX file, so `Softmax` gets the kernel of `softmax`, and
[most others](#onnx-ops-with-kernels) get a generated kernel. The rest run native. An op that holds a subgraph is
refused. For a kernel of your own, see [custom ops](custom-ops.md).
"""
COVERAGE = """\
## ONNX ops with kernels

These run on the `cuda` back end, and can be plugins on TensorRT. They take dynamic shapes, the three floating types,
and integers and booleans where ONNX allows them.

{}

The exceptions are convolutions of integers or of three spatial axes, and a `Resize` of
integers that interpolates. `explain` shows whether each op of a model has a kernel. An index that is outside its tensor
makes a gather give 0, and an integer that is divided by 0 gives 0. Any other op needs TensorRT or a
[custom op](custom-ops.md), unless it depends only on constants. An op that is newer than opset 22, such as
`RMSNormalization`, is imported as the ops by which ONNX defines it.
"""


def _attribute(name: str, field: FieldInfo, meaning: str) -> str:
    default = "required" if field.is_required() else "" if field.default is None else f"`{json.dumps(field.default)}`"
    return f"| `{name}` | {default} | {' '.join(meaning.split())} |"


def _section(op: type[Op]) -> list[str]:
    facts = [
        f"{label}: " + ", ".join(f"`{slot}{'?' * (slot in op.optional)}`" for slot in slots) + "."
        for label, slots in (("Inputs", op.inputs), ("Weights", op.weights))
        if slots
    ]
    facts += [f"Also in {' and '.join(op.eight_bit)}."] if op.eight_bit else ["Takes integers too."] * op.any_dtype
    lines = [f"## {op.op}", "", inspect.getdoc(op) or "", "", " ".join(facts), ""]
    if op.model_fields:
        docs = field_docs(op)
        rows = [_attribute(name, field, docs.get(name, "")) for name, field in op.model_fields.items()]
        lines += ["| Attribute | Default | Meaning |", "|---|---|---|", *rows, ""]
    return lines


def render() -> str:
    sections = [line for name in sorted(built_in_ops()) for line in _section(built_in_ops()[name])]
    covered = textwrap.fill(", ".join(f"`{kind}`" for kind in onnx_ops_with_kernels()) + ".", 120)
    return "\n".join([INTRODUCTION, *sections, COVERAGE.format(covered)])


if __name__ == "__main__":
    PAGE.write_text(render())
