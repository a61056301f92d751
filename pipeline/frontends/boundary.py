"""What both front ends do with a network's inputs and outputs."""

from collections.abc import Callable, Mapping

import numpy as np

from pipeline.base.dtypes import FLOATS
from pipeline.base.errors import Where
from pipeline.config.schema import Input
from pipeline.ir import Builder, Depends, Domain, Node, Tensor, require
from pipeline.ir.op import Op
from pipeline.ops.onnx.base import reshape_node


def check_input(declared: Input, domain: Domain) -> None:
    """Raises ShapeError if an axis can be empty, or if the `range` does not fit the dtype."""
    for axis, size in enumerate(declared.shape):
        domain.positive(size, f"an axis must be positive, but is {size}", "shape", axis)
    if (span := declared.range) and (dtype := declared.dtype) not in FLOATS:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        fits = low <= np.ceil(span[0]) <= np.floor(span[1]) <= high
        require(fits, f"range {list(span)} does not fit {dtype}", "range")


def finish(builder: Builder, outputs: Mapping[str, Tensor], at: Callable[..., Where]) -> list[Node]:
    """Names a result after each output, and returns the nodes. An input, a constant or another output is copied."""
    named = set()
    for name, tensor in outputs.items():
        if tensor.known or tensor in named or tensor not in builder.producers:
            copy = reshape_node(Node("", Op(), {}, (), at), tensor, tensor.shape)
            tensor = builder.append(copy, [tensor.spec], max(tensor.depends, Depends.DIMS)).result
        named.add(tensor)
        tensor.name = name
    return builder.nodes
