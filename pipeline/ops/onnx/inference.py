"""Asks ONNX for the types of a node's results, and ONNX Runtime for their values."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from pipeline.base.dtypes import numpy_dtype, widened
from pipeline.base.expressions import dump_size
from pipeline.ir import Domain, Node, Shape, ShapeError, Spec, Unsupported, concrete, names, require
from pipeline.ir.op import OPSET
from pipeline.ops.onnx.base import OnnxOp, schema_of

MAX_REMEMBERED = 4096
STEERING_VALUES = 16
"""An input that sets a shape has at most this many values."""


def dtype_name(code: int) -> str:
    """Names an ONNX element type. float64 counts as float32, like the 16-bit types."""
    require(code in onnx.helper.get_all_tensor_dtypes(), f"{code} is not an ONNX type")
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    return "float32" if name == "float64" else widened(name)


def type_proto(spec: Spec) -> onnx.TypeProto:
    code = onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(spec.dtype))
    return onnx.helper.make_tensor_type_proto(code, list(map(dump_size, spec.shape)))


def _make_node(kind: str, attrs: Mapping[str, Any], operands: Sequence[object], count: int) -> onnx.NodeProto:
    """Names the inputs by position, and leaves out those that are None."""
    inputs = ["" if operand is None else str(index) for index, operand in enumerate(operands)]
    attrs = {key: onnx.numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for key, v in attrs.items()}
    return onnx.helper.make_node(kind, inputs, [f"result {index}" for index in range(count)], **attrs)


_inferred: dict[str, list[onnx.TypeProto.Tensor]] = {}


def _infer(node: Node, count: int, dims: Mapping[str, int] | None) -> list[onnx.TypeProto.Tensor]:
    """Runs ONNX's inference at these dims or, if they are None, with each dynamic size as a symbol."""
    assert isinstance(node.op, OnnxOp)
    specs, data = {}, {}
    for slot, tensor in node.inputs.items():
        specs[slot[1:]] = tensor.spec if dims is None else tensor.spec.shaped(*concrete(tensor.shape, dims))
        steers = tensor.values is not None and tensor.values.size <= STEERING_VALUES
        if steers and (dims is not None or tensor.constant):
            data[slot[1:]] = tensor.read(dims)
    if (key := repr((node.op, node.op.op, specs, {k: v.tolist() for k, v in data.items()}, count))) not in _inferred:
        try:
            proto = _make_node(node.op.op, node.op.attrs, node.operands, count)
            types = {name: type_proto(spec) for name, spec in specs.items()}
            given = {name: onnx.numpy_helper.from_array(array) for name, array in data.items()}
            found = onnx.shape_inference.infer_node_outputs(schema_of(node.op.op), proto, types, given)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, TypeError, ValueError) as error:
            shapes = ", ".join(map(str, specs.values()))
            raise ShapeError(f"ONNX refuses {node.op.op} on {shapes}: {str(error).strip()}", "inputs") from None
        if len(_inferred) >= MAX_REMEMBERED:
            _inferred.clear()
        _inferred[key] = [found.get(name, onnx.TypeProto()).tensor_type for name in proto.output]
    return _inferred[key]


def inferred_dtypes(node: Node, domain: Domain, count: int) -> list[str]:
    return [dtype_name(result.elem_type) for result in _infer(node, count, next(domain.cases(["max"])).dims)]


def _shapes(node: Node, count: int, dims: Mapping[str, int] | None) -> list[Shape] | None:
    """Returns None if ONNX does not know a length."""
    symbols = {str(size): size for tensor in node.inputs.values() for size in tensor.shape}
    shapes = []
    for result in _infer(node, count, dims):
        if not all(axis.HasField("dim_value") or axis.dim_param in symbols for axis in result.shape.dim):
            return None
        shapes.append(tuple(symbols[axis.dim_param] if axis.dim_param else axis.dim_value for axis in result.shape.dim))
    return shapes if all(result.HasField("shape") for result in _infer(node, count, dims)) else None


def carried_shapes(node: Node, domain: Domain, count: int) -> list[Shape]:
    """Returns the results' shapes, if ONNX can state them with the operands' own sizes. Raises ShapeError."""
    dynamic = names(*(size for tensor in node.inputs.values() for size in (*tensor.shape, *tensor.sizes)))
    carried = _shapes(node, count, None)
    # ONNX assumes that a symbol fits whatever it meets, so its answer is checked at real sizes.
    for dims in [*domain.small_points(dynamic), *(case.dims for case in domain.cases())] if dynamic else [{}]:
        if (found := _shapes(node, count, dims)) is None:
            message = f"the shape of {node.op.op}'s result depends on data; inputs such as axes must be constants"
            raise Unsupported(message, "op")
        agrees = carried is not None and [concrete(shape, dims) for shape in carried] == found
        require(agrees, f"{node.op.op} has no shape rule for the dynamic dims {sorted(dynamic)}; fix them", "op")
    return carried or []


@functools.lru_cache(maxsize=64)
def _session(model: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = 4, 1, False
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def in_onnx_runtime(kind: str, attrs: Mapping[str, Any], arrays: Sequence[Any], count: int) -> tuple[np.ndarray, ...]:
    feed = {str(index): np.asarray(array, order="C") for index, array in enumerate(arrays) if array is not None}
    node = _make_node(kind, attrs, arrays, count)
    inputs = [onnx.helper.make_value_info(name, type_proto(Spec(a.dtype.name, a.shape))) for name, a in feed.items()]
    graph = onnx.helper.make_graph([node], kind, inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
    return tuple(_session(model.SerializeToString()).run(None, feed))
