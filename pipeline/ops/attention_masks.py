"""Turns the terms that a graph adds to attention's scores into the op's mask, bias and `causal`."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.ir import (
    Depends,
    PatternMismatch,
    Rewriter,
    Shape,
    SizeError,
    Strides,
    Tensor,
    concrete,
    expect,
    literal,
    volume,
)
from pipeline.ops.attention import LOWEST
from pipeline.ops.attention_scores import MASKING, Term, uniform
from pipeline.ops.onnx.base import sizes
from pipeline.ops.views import Replacement, scaling, stretched_strides

MAX_CHECKED = 2**26
"""A larger term that follows from the dims is not computed to see what it holds."""


def _peeled(graph: Rewriter, term: Term) -> Term:
    """Follows a term back through scaling and stretching, and to the booleans that it is made from."""
    while node := graph.producer(term.tensor):
        if node.is_a("Expand", "Not"):
            term = replace(term, tensor=node.x, inverted=term.inverted != node.is_a("Not"))
        elif term.tensor.spec.floating and (step := scaling(node)) and step[1] == 1:
            term = replace(term, tensor=step[0])
        elif term.tensor.spec.floating and node.is_a("Where"):
            test, *choices = node.inputs.values()
            if_true, if_false = (uniform(graph, choice) for choice in choices)
            if if_true is None or if_false is None or max(if_true, if_false) != 0 or if_true == if_false:
                break
            term = Term(test, term.scores, term.factor * min(if_true, if_false), inverted=if_false == 0)
        else:
            break
    return term


def _summands(graph: Rewriter, term: Term) -> list[Term]:
    """Splits a sum into its terms, if one of them does not depend on data and so may be causal."""
    term = _peeled(graph, term)
    add = graph.producer(term.tensor, "Add")
    if not add or all(tensor.depends == Depends.DATA for tensor in add.inputs.values()):
        return [term]
    return [part for tensor in add.inputs.values() for part in _summands(graph, replace(term, tensor=tensor))]


def _conditions(graph: Rewriter, term: Term) -> list[Term]:
    """Splits a boolean mask into those of which each must show a key."""
    both = graph.producer(term.tensor, "Or" if term.inverted else "And")
    if not both:
        return [term]
    parts = [_peeled(graph, replace(term, tensor=tensor)) for tensor in both.inputs.values()]
    return [condition for part in parts for condition in _conditions(graph, part)]


def _always(graph: Rewriter, term: Term, test: Callable[[np.ndarray, tuple[int, ...]], Any]) -> bool:
    """Tests what a term adds, given the scores' shape, at small sizes and at each profile's min, opt and max."""
    if term.tensor.depends == Depends.DATA:
        return False
    domain = graph.domain
    points = [*domain.small_points(set(domain.profiles[0])), *(case.dims for case in domain.cases())]
    for dims in points:
        if math.prod(concrete(term.tensor.shape, dims)) > MAX_CHECKED:
            return False
        values, factor = term.tensor.read(dims), np.float32(term.factor if term.factor >= LOWEST else -math.inf)
        added = values * factor if term.tensor.spec.floating else np.where(values == term.inverted, factor, 0)
        if not test(added, concrete(term.scores, dims)):
            return False
    return True


def _is_causal(most: float, added: np.ndarray, scores: tuple[int, ...]) -> bool:
    """Tells whether a term adds nothing up to the diagonal, and at most `most` beyond it."""
    return bool(np.where(np.tri(scores[-2], scores[-1], dtype=np.bool_), added == 0, added <= most).all())


def four_axes(graph: Rewriter, term: Term, scores: Shape) -> Shape | None:
    """Returns the shape in which the op can read a term as it is, given that of the op's scores."""
    with contextlib.suppress(PatternMismatch, SizeError):
        strides = stretched_strides(Strides.of(term.tensor.shape), term.scores, graph.domain)
        strides = strides.reshaped(scores, graph.domain)
        batch, *others = ([run for run in axis if not graph.domain.same(run[0], 1)] for axis in strides.axes)
        lengths = []
        for runs in (batch[1:] if batch and batch[0][1] == 0 else batch, *others):  # a term may repeat along the batch
            stored = [length for length, stride in runs if stride != 0]
            expect(len(stored) in (0, len(runs)), "a part of the axis is stretched")
            lengths.append(volume(stored))
        return tuple(lengths)
    return None


def _operand(new: Replacement, term: Term, scores: Shape) -> Tensor:
    """Returns a term as a tensor that broadcasts to the op's scores. A boolean one is true where it shows a key."""
    tensor, shape = term.tensor, four_axes(new.graph, term, scores)
    if term.inverted:
        tensor = new.Not(tensor)
    if tensor.spec.floating and term.factor != 1:
        tensor = new.Mul(tensor, literal(term.factor, "float32"))
    return new.reshape(tensor, shape) if shape else new.reshape(new.Expand(tensor, sizes(term.scores)), scores)


def needed_terms(graph: Rewriter, terms: Sequence[Term]) -> list[list[Term]]:
    """Returns each term as a list of conditions, without those that never change a score."""
    groups: list[list[Term]] = []
    for term in (part for whole in terms for part in _summands(graph, whole)):
        parts = [
            part for part in _conditions(graph, term) if not _always(graph, part, lambda added, _: not added.any())
        ]
        groups.append(groups.pop() + parts if term.joins_previous else parts)
    return groups


def read_terms(
    new: Replacement, groups: Sequence[Sequence[Term]], scores: Shape
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the operands and the attributes with which the op adds the terms to scores `[B, H, queries, keys]`."""
    graph, attrs = new.graph, dict[str, Any]()
    # A finite mask is not causal beside another, as a query that the two leave no key then attends to later ones.
    is_causal = functools.partial(_is_causal, MASKING if sum(map(len, groups)) == 1 else -math.inf)
    operands, sums = dict[str, Tensor](), dict[Shape, Tensor]()
    for group in groups:
        aligned = [part for part in group if graph.domain.same_shape(part.scores[-2:], scores[-2:])]
        if causal := [part for part in aligned if _always(graph, part, is_causal)]:
            attrs["causal"] = True
        if not (rest := [part for part in group if part not in causal]):
            continue
        tensor, fill = functools.reduce(new.And, [_operand(new, part, scores) for part in rest]), rest[0].factor
        if not tensor.spec.floating and not operands:
            operands["mask"] = tensor
            attrs["masked_score"] = fill if fill >= LOWEST else None
            continue
        if not tensor.spec.floating:
            tensor = new.Where(tensor, literal(0, "float32"), literal(fill, "float32"))
        sums[tensor.shape] = new.Add(sums[tensor.shape], tensor) if tensor.shape in sums else tensor
    # Terms of different shapes stay apart while there is a slot, as their sum can be as large as the scores.
    added = sorted(sums.values(), key=lambda tensor: tensor.depends)
    if added and not operands and (len(added) > 1 or not added[0].constant):
        operands["mask"] = added.pop()
    return operands | ({"bias": functools.reduce(new.Add, added)} if added else {}), attrs
