"""Brings a node from its file's opset to the emitter's.

ONNX's own converter is not used: it copies every weight, stops at 2 GB, and cannot lower most ops of newer opsets.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.dtypes import DTYPES
from pipeline.importing.shapes import even_parts
from pipeline.importing.steps import Step, Tensor, Unsupported, supported
from pipeline.ops.emitter import OPSET
from pipeline.ops.inference import type_proto

_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}
# Later opsets added these for types that the pipeline does not have.
_LATER = {"Cast": "round_mode", "QuantizeLinear": "precision", "DequantizeLinear": "output_dtype"}


@functools.cache
def schema_of(kind: str, opset: int = OPSET) -> Any:
    try:
        return onnx.defs.get_schema(kind, opset)
    except onnx.defs.SchemaError:
        raise Unsupported(f"ONNX has no op {kind} in opset {opset}") from None


def check_attributes(node: ir.Node, opset: int) -> None:
    declared = schema_of(node.op_type, opset).attributes
    for key in [key for key, attr in declared.items() if attr.required and key not in node.attributes]:
        raise Unsupported(f"{node.op_type} needs the attribute '{key}'")
    for key, attr in node.attributes.items():
        supported(key in declared, f"{node.op_type} has no attribute '{key}' in opset {opset}")
        wanted = declared[key].type.name
        supported(attr.type.name == wanted, f"the attribute '{key}' must be {wanted}, but is {attr.type.name}")


def upgraded(step: Step, opset: int, count: int, known: Callable[[Any], Tensor]) -> Step:
    """`known` makes a tensor of integers."""
    kind, attrs, operands = step.kind, dict(step.attrs), list(step.operands)
    attrs.pop(_LATER.get(kind, ""), None)
    if kind == "CastLike" and len(step.inputs) == 2 and step.inputs[1].spec.dtype in DTYPES:
        kind, attrs, operands = "Cast", {"to": DTYPES[step.inputs[1].spec.dtype].onnx}, operands[:1]
    schema = schema_of(kind)
    supported(
        kind not in ("NonZero", "Unique", "Compress", "NonMaxSuppression") or all(t.constant for t in step.inputs),
        f"the shape of {kind}'s result depends on data, not only on the dims; leave it out of the export",
    )
    supported(
        schema.min_input <= len(step.inputs) and len(operands) <= schema.max_input, f"{kind} has {len(operands)} inputs"
    )
    if kind.startswith("Reduce") and "axes" in attrs:
        operands.append(known(attrs.pop("axes")))
    elif kind == "Split" and len(operands) == 1:
        attrs.pop("num_outputs", None)
        operands.append(known(np.array(even_parts(step.x, attrs.get("axis", 0), count), object)))
    elif kind == "GridSample" and "mode" in attrs:
        attrs["mode"] = _GRID_MODES.get(attrs["mode"], attrs["mode"])
    elif kind == "RoiAlign" and opset < 16:
        attrs["coordinate_transformation_mode"] = "output_half_pixel"
    elif kind == "DFT" and opset < 20:
        operands = [step.x, step.operand(1), known(attrs.pop("axis", 1))]
    elif kind == "Resize":  # an empty tensor stands for an input that is left out
        operands = [tensor if tensor and 0 not in tensor.shape else None for tensor in operands]
    supported(
        kind != "GroupNormalization" or opset >= 21, "ONNX withdrew this GroupNormalization; use opset 17, or 21 up"
    )
    supported(not attrs.get("training_mode"), "export the model in eval mode")
    for key in attrs.keys() - schema.attributes.keys():
        raise Unsupported(f"{kind} has no attribute '{key}' in opset {OPSET}")
    step.kind, step.attrs, step.operands = kind, attrs, operands
    return step


def expansion(node: ir.Node, operands: Sequence[Tensor | None], opset: int) -> ir.Function | None:
    """For an op that is newer than the emitter's opset, ONNX's definition of it in older ones."""
    if onnx.defs.has(node.op_type, OPSET):
        return None
    schema, proto = schema_of(node.op_type, opset), ir.serde.serialize_node(node)
    if schema.has_context_dependent_function:
        types = [(type_proto(tensor.spec) if tensor else onnx.TypeProto()).SerializeToString() for tensor in operands]
        body = onnx.FunctionProto.FromString(schema.get_context_dependent_function(proto.SerializeToString(), types))
    else:
        supported(schema.has_function, f"{node.op_type} is newer than opset {OPSET}; export the model with that opset")
        body = schema.function_body
    supported(body.node, f"ONNX cannot expand this {node.op_type}; export the model with opset {OPSET}")
    given = {key: attr.default_value for key, attr in schema.attributes.items() if attr.default_value.name}
    given |= {attr.name: attr for attr in proto.attribute}
    for index, inner in enumerate(body.node):
        inner.name = f"{node.name}/{inner.op_type}_{index}"
        for attr in [attr for attr in inner.attribute if attr.ref_attr_name]:
            name, value = attr.name, given.get(attr.ref_attr_name)
            inner.attribute.remove(attr)
            if value:
                inner.attribute.append(value)
                inner.attribute[-1].name = name
    made = {name for inner in body.node for name in inner.output}
    for index, name in enumerate(body.output):  # an output that the node leaves out is not computed
        body.output[index] = name if name in made and index < len(proto.output) else body.output[0]
    function = ir.serde.deserialize_function(body)
    for inner_node in function:
        inner_node.meta["sources"] = [(node.name, node.op_type)]
    return function
