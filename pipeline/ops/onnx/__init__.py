"""The standard ONNX ops, by family. They run native, unless a built-in op is read from them."""

import functools
import importlib
import pkgutil

from pydantic import create_model

from pipeline.ops.onnx.base import FAMILIES, OnnxOp, schema_of


@functools.cache
def families() -> dict[str, type[OnnxOp]]:
    """Returns the class that has each ONNX op's shape rule and traits."""
    for family in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{family.name}")
    return FAMILIES


@functools.cache
def onnx_op(kind: str) -> type[OnnxOp]:
    """Returns the class of the ONNX op with this name. Raises Unsupported if the emitter's opset has none."""
    schema_of(kind)
    made: type[OnnxOp] = create_model(kind, __base__=families().get(kind, OnnxOp))
    made.op = kind
    return made
