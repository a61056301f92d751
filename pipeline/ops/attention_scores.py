"""Follows attention's scores through an ONNX graph, from the product of q and k to the product with v."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.ir import Node, Rewriter, Shape, Tensor
from pipeline.ops.views import scaling

MASKING = -1e4
"""A score that is this much lower than another has a weight of exactly 0."""
SWALLOWING = -1e20
"""Adding any ordinary score to a float32 this low leaves it as it is."""
MAX_STEPS = 16


@dataclass(frozen=True)
class Term:
    """A term is a tensor that is added to the scores: a floating one times `factor`, or a boolean mask."""

    tensor: Tensor
    scores: Shape
    """The shape that the scores have where it is added."""
    factor: float = 1.0
    """For a boolean mask, this is what is added where it hides a key."""
    inverted: bool = False
    """Whether a boolean mask is true where it hides a key."""
    joins_previous: bool = False
    """Whether it and the boolean mask before it add their value only once to a key that both hide."""


@dataclass(frozen=True)
class Scores:
    """The scores are the result of `product`, times `scale` and `factors`, plus the terms."""

    product: Node
    nodes: list[Node] = field(default_factory=list)
    scale: float = 1.0
    factors: list[Term] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)


def uniform(graph: Rewriter, tensor: Tensor) -> float | None:
    """Returns the value of a tensor that is one number, repeated."""
    if node := graph.producer(tensor, "ConstantOfShape"):
        return float(np.ravel(node.attr("value", 0))[0])
    if node := graph.producer(tensor, "Expand", "Reshape", "Cast"):
        return uniform(graph, node.x) if node.x.spec.floating and tensor.spec.floating else None
    values = tensor.read().ravel() if tensor.constant else np.empty(0)
    return float(values[0]) if len(values) and (values == values[0]).all() else None


def _after(graph: Rewriter, scores: Scores, node: Node, x: Tensor) -> Scores | None:
    """Returns the scores after a node that has them as its operand `x`, or None if attention has no such step."""
    scores, shape = replace(scores, nodes=[*scores.nodes, node]), node.result.shape
    if node.is_a("Reshape"):
        return scores
    if not graph.domain.same_shape(x.shape, shape):
        return None
    if node.is_a("Add"):
        return replace(scores, terms=[*scores.terms, Term(node.other(x), shape)])
    if node.is_a("Where"):
        test, if_true, if_false = node.inputs.values()
        fill = uniform(graph, if_true if x is if_false else if_false)
        if fill is None or fill > MASKING:
            return None
        fill = min(fill, SWALLOWING)  # as it replaces the score
        again = any(term.factor == fill for term in scores.terms[-1:])
        return replace(scores, terms=[*scores.terms, Term(test, shape, fill, x is if_false, again)])
    if step := scaling(node):
        terms = [replace(term, factor=term.factor * step[1]) for term in scores.terms]
        return replace(scores, scale=scores.scale * step[1], terms=terms)
    if node.is_a("Mul") and node.other(x).constant and not scores.terms:
        return replace(scores, factors=[*scores.factors, Term(node.other(x), shape)])
    return None


def trace_scores(graph: Rewriter, tensor: Tensor, steps: int = MAX_STEPS) -> Scores | None:
    """Returns how a softmax's operand is made from a matrix product, or None if it is not."""
    node = graph.producer(tensor, "MatMul", "Reshape", "Add", "Mul", "Div", "Where")
    if not (node and steps):
        return None
    if node.is_a("MatMul"):
        return Scores(node)
    # A bias can come from a product too, but the scores are not shared with other layers.
    for x in [x for x in node.inputs.values() if x.spec.floating and graph.only_user(x)]:
        if (before := trace_scores(graph, x, steps - 1)) and (scores := _after(graph, before, node, x)):
            return scores
    return None


def _finds_masked_rows(graph: Rewriter, test: Tensor, weights: Tensor) -> bool:
    """Tells whether `test` is the one of ONNX's Attention: that the largest term in a row is minus infinity."""
    equal, softmax = graph.producer(test, "Equal"), graph.producer(weights, "Softmax")
    if not (equal and softmax and equal.y.number == -math.inf):
        return False
    largest, add = graph.producer(equal.x, "ReduceMax"), graph.producer(softmax.x, "Add")
    if not (largest and add and largest.x is add.y):
        return False
    rows = graph.domain.same_shape(largest.result.shape, (*largest.x.shape[:-1], 1))
    return rows and not graph.producer(add.x, "Add", "Where")


def past_guard(graph: Rewriter, weights: Tensor) -> tuple[Tensor, list[Node]]:
    """Skips the nodes with which exporters zero a row whose scores are all minus infinity."""
    for where in graph.users(weights, "Where"):
        test, zero, kept = where.inputs.values()
        if kept is weights and uniform(graph, zero) == 0:
            if (is_nan := graph.producer(test, "IsNaN")) and is_nan.x is weights:
                return where.result, [is_nan, where]
            if _finds_masked_rows(graph, test, weights) or (test.constant and not test.read().any()):
                return where.result, [where]
    return weights, []
