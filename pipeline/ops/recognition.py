"""What the rules that recognise built-in ops in ONNX nodes share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from pipeline.ir import Node, PatternMismatch, Rewriter, Shape, Tensor, expect, volume, weight
from pipeline.ir.op import Op
from pipeline.ops.onnx.base import reshape_node

AnyOp = TypeVar("AnyOp", bound=Op)


def checked(kind: type[AnyOp], **attrs: Any) -> AnyOp:
    """Makes an op from attributes that a file gave. Raises PatternMismatch if they are outside its limits."""
    try:
        return kind(**attrs)
    except ValidationError as error:
        raise PatternMismatch(f"{kind.op} does not take its {error.errors()[0]['loc'][0]}") from None


def expect_alike(nodes: Sequence[Node]) -> None:
    """Raises PatternMismatch unless the config's entries for these nodes ask for the same."""
    asked = {node.asked for node in nodes if node.name}
    expect(len(asked) <= 1, "the config sets another precision or impl for a part of it")


def substitute(
    graph: Rewriter,
    old: Sequence[Node],
    op: Op,
    operands: Mapping[str, Tensor | None],
    result: Tensor,
    view: Shape | None = None,
    onnx_type: str = "",
) -> None:
    """Replaces the old nodes by one that runs `op` and is named after the first of them.

    The op reads its `x` in the shape `view`, if that is given, and its result is reshaped to the shape of `result`.
    Those reshapes have no name, and cost nothing unless a neighbour needs the other shape. `onnx_type` is the
    ONNX op that the old nodes spell out, which `overrides` can then match.
    """
    expect_alike(old)
    sources = tuple(dict.fromkeys(source for node in old for source in node.sources))
    inputs = {slot: tensor for slot, tensor in operands.items() if tensor}
    unnamed, before = replace(old[0], name="", sources=(), onnx_type=""), []
    if view and not graph.domain.same_shape(view, (x := inputs["x"]).shape):
        inputs["x"] = Tensor(graph.fresh(x.name), x.spec.shaped(*view))
        before = [replace(reshape_node(unnamed, x, view), outputs=(inputs["x"],))]
    node = replace(old[0], op=op, inputs=inputs, outputs=(result,), sources=sources)
    node = replace(node, onnx_type=node.onnx_type and (onnx_type or node.onnx_type))
    (spec,) = op.results(node, graph.domain, 1)
    if graph.domain.same_shape(spec.shape, result.shape):
        return graph.replace(old, [*before, node])
    node = replace(node, outputs=(Tensor(graph.fresh(result.name), spec),))
    graph.replace(old, [*before, node, replace(reshape_node(unnamed, node.result, result.shape), outputs=(result,))])


def as_vector(tensor: Tensor, like: Tensor, scale: float = 1) -> Tensor | None:
    """Returns a constant that is applied along the last axis of `like` as a vector, or None if it is not one."""
    length = like.shape[-1:]
    if not (tensor.constant and 0 < tensor.spec.rank <= like.spec.rank):
        return None
    if tensor.shape[-1:] != length or (volume(tensor.shape),) != length:
        return None
    if (tensor.spec.rank, scale) == (1, 1):
        return tensor
    return weight(tensor.name, tensor.spec.shaped(*length), lambda: tensor.read().ravel() * np.float32(scale))


def with_bias(graph: Rewriter, nodes: Sequence[Node]) -> tuple[list[Node], Tensor | None]:
    """Returns the nodes and, if one follows the last of them, the Add of a bias, with that bias."""
    result = nodes[-1].result
    add = graph.only_user(result, "Add")
    bias = add and add.asked == nodes[-1].asked and as_vector(add.other(result), result)
    return ([*nodes, add], bias) if add and bias else (list(nodes), None)
