"""Element types, by the names that YAML and NumPy use."""

from typing import Literal, NamedTuple

import numpy as np

DType = Literal["float32", "float16", "bfloat16", "int8", "int32", "int64", "uint8", "bool"]


class Traits(NamedTuple):
    """A dtype's size in bytes, and its name or code in C++, ONNX, TensorRT and DLPack."""

    size: int
    cpp: str
    onnx: int
    tensorrt: str
    dlpack: int


# The order is that of `DType` in plugin_src/common/abi.h.
DTYPES = {
    "float32": Traits(4, "float", 1, "FLOAT", 2),
    "float16": Traits(2, "__half", 10, "HALF", 2),
    "bfloat16": Traits(2, "__nv_bfloat16", 16, "BF16", 4),
    "int8": Traits(1, "int8_t", 3, "INT8", 0),
    "int32": Traits(4, "int32_t", 6, "INT32", 0),
    "int64": Traits(8, "int64_t", 7, "INT64", 0),
    "uint8": Traits(1, "uint8_t", 2, "UINT8", 1),
    "bool": Traits(1, "bool", 9, "BOOL", 6),
}
FLOATS = ("float32", "float16", "bfloat16")


def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes  # slow to import, and most engines never need it

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def widened(name: str) -> str:
    """Returns the dtype that the float32 reference uses in place of `name`."""
    return "float32" if name in FLOATS else name
