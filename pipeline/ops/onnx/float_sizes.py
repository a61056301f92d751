"""Finds exact formulas for sizes that a file computes in floating point or by choosing, as in `int(h * 0.5)`.

A tensor's recipe is evaluated at every value of its dims at once, along an extra last axis, and a formula is fitted.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.base.dims import arithmetic
from pipeline.ir import Dim, Domain, Node, ShapeError, Size, Tensor, concrete, evaluate, names, volume
from pipeline.ir.tensor import evaluate_recipes, recipes

MAX_ELEMENTS = 8
"""A tensor with more elements than the longest shape is not taken for sizes."""
MAX_CALLS = 4096
"""An op that cannot take the extra axis is computed once for each distinct input, at most this many times."""


class _TooManyInputs(Exception):
    pass


@dataclass(frozen=True)
class Table:
    """The values of some small tensors at every point of the grid of their dims."""

    domain: Domain
    sources: Sequence[Size]
    """The sizes that the tensors are computed from."""
    values: list[np.ndarray]
    """For each tensor, a row for each element and a column for each point."""

    def formula(self, lengths: np.ndarray) -> Size | None:
        """Finds the formula of an integer that was computed from the values."""
        dims, lengths = names(*self.sources), lengths.astype(np.int64)
        pairs = itertools.combinations(self.sources[:MAX_ELEMENTS], 2)
        combined = (arithmetic(operation, *pair) for pair in pairs for operation in ("*", "+", "min", "max"))
        for sizes in ([*self.sources, *map(Dim.named, sorted(dims))], combined):
            if (found := self.domain.formula(lengths, dims, sizes)) is not None:
                return found
        return None


def _is_small(tensor: Tensor) -> bool:
    count = volume(tensor.shape)
    return isinstance(count, int) and 0 < count <= MAX_ELEMENTS


def tabulated(tensors: Sequence[Tensor], domain: Domain) -> Table | None:
    """Evaluates tensors that do not depend on data, some of them on the dims. Returns None unless all is small."""
    nodes = [node for tensor in tensors if tensor.recipe for node in recipes(tensor)]
    involved = [*tensors, *(other for node in nodes for other in node.tensors)]
    if not all(_is_small(tensor) and (tensor.recipe or tensor.values is not None) for tensor in involved):
        return None
    sources = list(dict.fromkeys(size for tensor in involved for size in tensor.sizes if isinstance(size, Dim)))
    if not sources:
        return None
    grid = domain.grid(names(*sources))
    points = len(next(iter(grid.values())))

    def leaf(tensor: Tensor) -> np.ndarray:
        assert tensor.values is not None
        if not tensor.sizes:
            return tensor.values[..., None]
        columns = [np.broadcast_to(evaluate(size, grid), points) for size in tensor.sizes]
        return np.array(columns, tensor.spec.dtype).reshape(*tensor.values.shape, -1)

    def apply(node: Node, arrays: list[Any]) -> Sequence[np.ndarray]:
        if node.op.elementwise:
            with contextlib.suppress(ShapeError):  # the bounds of a Clip must be scalars, so they cannot vary
                scalars = [a if a is None or a.size > 1 else a.reshape(()) for a in arrays]
                return [node.op.compute(scalars, 1)[0].reshape(*concrete(node.result.shape, {}), -1)]
        elif all(tensor.constant or node.op.moves(slot) for slot, tensor in node.inputs.items()):
            return _moved(node, arrays, points)
        return _point_by_point(node, arrays, points)

    try:
        values = [evaluate_recipes(tensor, leaf, apply) for tensor in tensors]
    except _TooManyInputs:
        return None
    return Table(domain, sources, [_rows(array, points) for array in values])


def _rows(array: np.ndarray, points: int) -> np.ndarray:
    return np.broadcast_to(array, (*array.shape[:-1], points)).reshape(-1, points)


def _moved(node: Node, arrays: list[Any], points: int) -> list[np.ndarray]:
    """Computes an op that only moves values, by having it move the rows' numbers in place of the rows."""
    rows: list[np.ndarray] = []
    for position, (slot, array) in enumerate(zip(node.slots, arrays, strict=True)):
        if node.op.moves(slot):
            arrays[position] = np.arange(len(rows), len(rows) + array[..., 0].size).reshape(array.shape[:-1])
            rows += list(_rows(array, points))
        elif array is not None:
            arrays[position] = array[..., 0]
    return [np.array(rows)[numbers] for numbers in node.op.compute(arrays, len(node.outputs))]


def _point_by_point(node: Node, arrays: list[Any], points: int) -> list[np.ndarray]:
    inputs = np.concatenate([_rows(array, points) for array in arrays if array is not None])
    _, distinct, inverse = np.unique(inputs, return_index=True, return_inverse=True, axis=1)
    if len(distinct) > MAX_CALLS:
        raise _TooManyInputs
    calls = [
        node.op.compute([a if a is None else a[..., point % a.shape[-1]] for a in arrays], len(node.outputs))
        for point in distinct
    ]
    return [np.stack(results, -1)[..., inverse.ravel()] for results in zip(*calls, strict=True)]


def fitted_values(node: Node, domain: Domain) -> list[np.ndarray] | None:
    """Returns the values of a node's results if they are the same at all dims, or are sizes that have formulas."""
    if (table := tabulated(node.outputs, domain)) is None:
        return None
    found = []
    for tensor, rows in zip(node.outputs, table.values, strict=True):
        if (rows == rows[:, :1]).all():
            values = rows[:, 0]
        elif tensor.spec.dtype in ("int32", "int64") and None not in (sizes := list(map(table.formula, rows))):
            values = np.array(sizes, object)
        else:
            return None
        found.append(values.reshape(concrete(tensor.shape, {})))
    return found
