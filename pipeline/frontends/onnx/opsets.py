"""Checks a node against its file's opset, and expands an op that is newer than the emitter's.

Each ONNX op upgrades its own older forms. ONNX's converter is not used: it copies every weight, stops at 2 GB, and
cannot lower most ops of newer opsets.
"""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from pipeline.ir import Tensor, Unsupported, supported
from pipeline.ir.op import OPSET
from pipeline.ops.onnx.base import schema_of
from pipeline.ops.onnx.inference import type_proto


def check_attributes(node: ir.Node, opset: int) -> None:
    declared = schema_of(node.op_type, opset).attributes
    for key in [key for key, attr in declared.items() if attr.required and key not in node.attributes]:
        raise Unsupported(f"{node.op_type} needs the attribute '{key}'")
    for key, attr in node.attributes.items():
        supported(key in declared, f"{node.op_type} has no attribute '{key}' in opset {opset}")
        wanted = declared[key].type.name
        supported(attr.type.name == wanted, f"the attribute '{key}' must be {wanted}, but is {attr.type.name}")


def expansion(node: ir.Node, operands: Sequence[Tensor | None], opset: int) -> ir.Function | None:
    """Returns ONNX's definition, in older ops, of an op that is newer than the emitter's opset."""
    if onnx.defs.has(node.op_type, OPSET):
        return None
    operands = operands[: max((index + 1 for index, tensor in enumerate(operands) if tensor), default=0)]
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
        inner_node.meta["source"] = node.meta.get("source", (node.name, node.op_type))
        inner_node.version = opset
    return function
