"""The normalisation of q and k in cosine attention, as it is defined and as PyTorch exports it."""

import math

from pipeline.ir import Node, Rewriter, Tensor
from pipeline.ir.op import Emitter, Value

NORM_EPSILON = 1e-12
"""The least norm that cosine attention divides by, as in PyTorch's `normalize`."""


def unit_length(g: Emitter, x: Value) -> Value:
    """Divides the last axis by its L2 norm. That is done in float32, as the epsilon is 0 in float16."""
    x = g.cast(x, "float32")
    norm = g.Max(g.ReduceL2(x, g.constant([-1])), g.constant(NORM_EPSILON, "float32"))
    return g.cast(g.Div(x, norm), g.context.dtype)


def normalizing_nodes(graph: Rewriter, tensor: Tensor) -> list[Node]:
    """Returns the nodes that make `tensor` by dividing a last axis by its L2 norm, the division last, or else none."""
    if not (divide := graph.producer(tensor, "Div")):
        return []
    x, (floored, expanded) = divide.x, graph.back(divide.y, "Expand")
    floor = graph.producer(floored, "Clip", "Max")
    norm = floor and len(floor.inputs) == 2 and graph.producer(floor.x, "ReduceL2")
    if not (floor and norm and norm.x is x and math.isclose(floor.y.number or 0, NORM_EPSILON, rel_tol=1e-6)):
        return []
    by_row = graph.domain.same_shape(norm.result.shape, (*x.shape[:-1], 1))
    return [norm, floor, *graph.producers(expanded), divide] if by_row else []
