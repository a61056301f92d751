"""The types of a standard ONNX op's results, from ONNX's own inference.

ONNX carries a dynamic size through an op, but cannot compute with it. Where it would have to, the op is probed at many
sizes, and the lengths are fitted with a formula.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from pipeline.config.domain import Domain, Misfit, require
from pipeline.dims import Size, concrete, evaluate, names, volume
from pipeline.dtypes import numpy_dtype, widened
from pipeline.expressions import dump_size
from pipeline.specs import Spec

PROBES = 96


@dataclass(frozen=True)
class Operand:
    spec: Spec
    values: np.ndarray | None = None
    """If they are known. An array of objects holds dynamic sizes."""

    @property
    def sizes(self) -> list[Size]:
        """The dynamic sizes among its values."""
        return list(self.values.flat) if self.values is not None and self.values.dtype == object else []

    def at(self, dims: Mapping[str, int]) -> "Operand":
        spec = self.spec.shaped(*concrete(self.spec.shape, dims))
        if not self.sizes:
            return Operand(spec, self.values)
        return Operand(spec, np.array(concrete(self.sizes, dims), spec.dtype).reshape(concrete(spec.shape, {})))


def dtype_name(code: int) -> str:
    """For an ONNX element type. float64 counts as float32, like the 16-bit types."""
    require(code in onnx.helper.get_all_tensor_dtypes(), f"{code} is not an ONNX type")
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    return "float32" if name == "float64" else widened(name)


def type_proto(spec: Spec) -> onnx.TypeProto:
    code = onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(spec.dtype))
    return onnx.helper.make_tensor_type_proto(code, list(map(dump_size, spec.shape)))


def make_node(kind: str, attrs: Mapping[str, Any], operands: Sequence[object], count: int) -> onnx.NodeProto:
    """Its inputs are named by position. An operand that is None is left out."""
    inputs = ["" if operand is None else str(index) for index, operand in enumerate(operands)]
    attrs = {key: onnx.numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for key, v in attrs.items()}
    return onnx.helper.make_node(kind, inputs, [f"result {index}" for index in range(count)], **attrs)


def _once(schema: Any, attrs: Mapping[str, Any], operands: Sequence[Operand | None], count: int) -> list[Spec] | None:
    """None if a size is unknown."""
    given = {str(index): operand for index, operand in enumerate(operands) if operand}
    data = {
        name: onnx.numpy_helper.from_array(operand.values)
        for name, operand in given.items()
        if operand.values is not None and not operand.sizes
    }
    try:
        node = make_node(schema.name, attrs, operands, count)
        types = {name: type_proto(operand.spec) for name, operand in given.items()}
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, TypeError, ValueError) as error:
        shapes = ", ".join(str(operand.spec) for operand in given.values())
        raise Misfit(f"ONNX refuses {schema.name} on {shapes}: {str(error).strip()}", "inputs") from None
    symbols = {str(size): size for operand in given.values() for size in operand.spec.shape}
    results = []
    for name in node.output:
        if name not in found or not (tensor := found[name].tensor_type).HasField("shape"):
            return None
        axes = [
            axis.dim_value if axis.HasField("dim_value") else symbols.get(axis.dim_param) for axis in tensor.shape.dim
        ]
        if None in axes:
            return None
        results.append(Spec(dtype_name(tensor.elem_type), tuple(size for size in axes if size is not None)))
    return results


def probe_points(dims: set[str], fit: Domain) -> list[dict[str, int]]:
    """The smallest values of these dims, a seeded sample, and the largest."""
    grid = fit.grid(dims) if dims else {}
    total = max(map(len, grid.values()), default=1)
    rows = np.unique(
        [*range(min(total, PROBES // 3)), total - 1, *np.random.default_rng(0).integers(total, size=PROBES)]
    )
    return [{name: int(column[row]) for name, column in grid.items()} for row in rows]


def columns_of(points: Sequence[Mapping[str, int]]) -> dict[str, np.ndarray]:
    return {name: np.array([point[name] for point in points]) for name in points[0]}


def infer(
    schema: Any, attrs: Mapping[str, Any], operands: Sequence[Operand | None], count: int, fit: Domain
) -> list[Spec]:
    """Raises Misfit unless the operands fit at every size that is probed."""
    given = [operand for operand in operands if operand]
    dims = names(*(size for operand in given for size in (*operand.spec.shape, *operand.sizes)))

    def at(point: Mapping[str, int]) -> list[Spec]:
        found = _once(schema, attrs, [operand and operand.at(point) for operand in operands], count)
        if found is None:
            message = f"the shape of {schema.name}'s result depends on data; inputs such as axes must be constants"
            raise Misfit(message, "op")
        return found

    if not dims:
        return at({})
    points = probe_points(dims, fit)
    # ONNX assumes that a symbol fits whatever it meets, so its answer is checked at real sizes.
    if (carried := _once(schema, attrs, operands, count)) and all(
        [concrete(spec.shape, point) for spec in carried] == [spec.shape for spec in at(point)]
        for point in (points[0], points[len(points) // 2], points[-1])
    ):
        return carried
    results = []
    for probes in zip(*map(at, points), strict=True):
        require(len({spec.rank for spec in probes}) == 1, f"the rank of {schema.name}'s result varies", "op")
        shape = [
            formula(axis, _candidates(given), columns_of(points))
            for axis in np.array([spec.shape for spec in probes]).T
        ]
        require(
            None not in shape, f"cannot tell how {schema.name}'s result depends on the dynamic dims; fix them", "op"
        )
        results.append(probes[0].shaped(*(size for size in shape if size is not None)))
    return results


def formula(lengths: np.ndarray, sizes: Iterable[Size], points: Mapping[str, np.ndarray]) -> Size | None:
    """`(a * size + b) // c`, for one of `sizes`, that gives these lengths at the points."""
    if (lengths == lengths[0]).all():
        return int(lengths[0])
    candidates = [(size, evaluate(size, points)) for size in dict.fromkeys(sizes) if names(size)]
    for divisor, (size, values) in itertools.product(range(1, 65), candidates):
        slope = np.ptp(lengths) / max(np.ptp(values), 1)
        for scale in dict.fromkeys([round(slope * divisor), 1]):
            slack = lengths * divisor - scale * values
            if np.ptp(slack) < divisor:
                return (scale * size + int(slack.max())) // divisor
    return None


def _candidates(operands: Sequence[Operand]) -> Iterator[Size]:
    shapes = [operand.spec.shape for operand in operands]
    sizes = [size for operand in operands for size in operand.sizes]
    yield from sizes
    for length in range(1, 9):
        yield from (volume(shape[start : start + length]) for shape in shapes for start in range(len(shape)))
    yield from map(sum, zip(*shapes, strict=False))
    yield from (right - left for left, right in itertools.pairwise(sizes))
