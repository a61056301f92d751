"""ONNX's Einsum, which is read as transposes, sums and matrix products."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from pipeline.ir import Builder, Domain, Node, Size, Tensor, literal, require, volume
from pipeline.ops.onnx.base import OnnxOp, Steps, sizes

_TERM = r"[A-Za-z]*(?:\.\.\.[A-Za-z]*)?"
Labels = Sequence[str]


class Term(NamedTuple):
    """A tensor with a label for each axis."""

    tensor: Tensor
    labels: Labels


def _ellipsis(rank: int) -> list[str]:
    """Labels the axes that `...` stands for. They are numbered from the end, as that is how they broadcast."""
    return [f"...[{axis}]" for axis in range(-rank, 0)]


def _expanded(text: str, ellipsis: Labels) -> list[str]:
    before, dots, after = text.partition("...")
    return [*before, *(ellipsis if dots else ()), *after]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[Term], Labels]:
    """Returns the labelled operands, and the result's labels."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts, terms, broadcast = left.split(","), [], 0
    valid = all(re.fullmatch(_TERM, text) for text in [*texts, right])
    require(valid and len(texts) == len(operands), f"'{equation}' is no equation for {len(operands)} operands", "attrs")
    for text, tensor in zip(texts, operands, strict=True):
        spare = tensor.spec.rank - len(text.replace("...", ""))
        terms.append(Term(tensor, _expanded(text, _ellipsis(spare))))
        require(
            len(terms[-1].labels) == tensor.spec.rank, f"'{text}' does not label the axes of {tensor.spec}", "attrs"
        )
        broadcast = max(broadcast, spare)
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    valid = all(right.count(letter) == 1 and letter in left for letter in right if letter.isalpha())
    require(valid, f"the result of '{equation}' repeats a label, or has one that no operand has", "attrs")
    return terms, _expanded(right, _ellipsis(broadcast))


def _lengths(terms: Sequence[Term], domain: Domain) -> dict[str, Size]:
    """Returns the length of each label's axes. An axis of length 1 stretches."""
    lengths: dict[str, Size] = {}
    for term in terms:
        for label, length in zip(term.labels, term.tensor.shape, strict=True):
            if lengths.get(label, 1) == 1:
                lengths[label] = length
            elif length != 1:
                message = f"Einsum's axes '{label}' have the lengths {lengths[label]} and {length}"
                domain.equal(length, lengths[label], message, "inputs")
    return lengths


class _Contraction:
    def __init__(self, steps: Steps, lengths: Mapping[str, Size], result: Labels) -> None:
        self.steps, self.lengths = steps, lengths
        self.order = list(dict.fromkeys([*result, *lengths]))
        """Axes are kept in the result's order where there is a choice, which spares transposes."""

    def grouped(self, term: Term, groups: Sequence[Labels]) -> Tensor:
        """Returns the tensor with one axis for each group of labels. A label that it lacks has length 1."""
        groups = [[label for label in group if label in term.labels] for group in groups]
        perm = [term.labels.index(label) for group in groups for label in group]
        tensor = term.tensor if perm == sorted(perm) else self.steps("Transpose", term.tensor, perm=perm)
        return self.steps.reshape(tensor, *(volume(self.lengths[label] for label in group) for group in groups))

    def distinct(self, term: Term) -> Term:
        """Drops the axes that stretch, and takes the diagonal of any two that have the same label."""
        axes = zip(term.labels, term.tensor.shape, strict=True)
        labels = [label for label, length in axes if length != 1 or self.lengths[label] == 1]
        tensor = self.steps.reshape(term.tensor, *(self.lengths[label] for label in labels))
        while twice := next((label for label in labels if labels.count(label) > 1), None):
            perm, side = sorted(range(len(labels)), key=lambda axis: labels[axis] == twice), self.lengths[twice]
            tensor, labels = self.steps("Transpose", tensor, perm=perm), [labels[axis] for axis in perm[:-1]]
            start, limit, delta, pitch = (self.steps.reshape(sizes([size])) for size in (0, side, 1, side + 1))
            diagonal = self.steps("Mul", self.steps("Range", start, limit, delta), pitch)
            tensor = self.steps(
                "Gather", self.steps.reshape(tensor, *tensor.shape[:-2], side * side), diagonal, axis=-1
            )
        return Term(tensor, labels)

    def summed(self, term: Term, kept: Collection[str]) -> Term:
        axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
        tensor = self.steps("ReduceSum", term.tensor, literal(axes), keepdims=0) if axes else term.tensor
        return Term(tensor, [label for label in term.labels if label in kept])

    def product(self, x: Term, y: Term, kept: Collection[str]) -> Term:
        """Multiplies two terms, and sums over the labels that are not kept."""
        x, y = self.summed(x, {*kept, *y.labels}), self.summed(y, {*kept, *x.labels})
        labels = [label for label in self.order if label in kept and label in (*x.labels, *y.labels)]
        if x.tensor.constant or (labels and labels[-1] not in y.labels and not y.tensor.constant):
            x, y = y, x  # a weight goes second, where `linear` takes it, and so does the result's last axis
        inner = [label for label in x.labels if label not in kept]
        if not inner:
            return Term(
                self.steps("Mul", *(self.grouped(term, [[label] for label in labels]) for term in (x, y))), labels
            )
        rows, columns = ([label for label in labels if label not in other.labels] for other in (y, x))
        shared = [label for label in labels if label not in (*rows, *columns)]
        batch = [[label] for label in shared]
        product = self.steps(
            "MatMul", self.grouped(x, [*batch, rows, inner]), self.grouped(y, [*batch, inner, columns])
        )
        labels = [*shared, *rows, *columns]
        return Term(self.steps.reshape(product, *(self.lengths[label] for label in labels)), labels)


class Einsum(OnnxOp):
    kinds = "Einsum"
    expands = True

    def build(self, builder: Builder, node: Node, count: int) -> Sequence[Tensor]:
        """Multiplies the operands from left to right, and sums over each label as soon as no later one has it."""
        terms, result = _parse(self.attrs.get("equation", ""), list(node.inputs.values()))
        contraction = _Contraction(Steps(builder, node), _lengths(terms, builder.domain), result)
        total, *others = map(contraction.distinct, terms)
        for index, term in enumerate(others, 1):
            total = contraction.product(total, term, {*result, *(label for t in others[index:] for label in t.labels)})
        return [contraction.grouped(contraction.summed(total, result), [[label] for label in result])]
