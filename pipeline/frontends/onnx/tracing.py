"""Follows an ONNX file's nodes: folds what is constant, carries sizes as formulas, and gives each tensor a shape."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from pipeline.config.domain import Domain, Misfit, require
from pipeline.dims import Dim, Size, concrete, names, volume
from pipeline.errors import InputError
from pipeline.importing import opsets, shapes
from pipeline.importing.arithmetic import compute, on_sizes, simplified, value_of
from pipeline.importing.foreign import foreign_op
from pipeline.importing.quantized import paired
from pipeline.importing.reading import STANDARD, File, array_of
from pipeline.importing.steps import Depends, Step, Tensor, Unsupported, supported, upstream
from pipeline.ops.custom import CustomOp
from pipeline.ops.inference import Operand, columns_of, dtype_name, formula, infer, probe_points
from pipeline.specs import Spec

SMALL = 1024
"""A constant of up to this many elements is kept in memory. A larger one is read or computed when it is needed."""
MAX_FOLDED = 2**31
MAX_CHECKED = 2**20
MAX_MISFITS = 20
_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_NO_OPS = ("Slice", "Concat", "Expand", "Tile")  # when the shape stays as it is


def known(values: Any, dtype: str = "int64") -> Tensor:
    """Numbers, or dynamic sizes."""
    array = np.asarray(values)
    if array.dtype == object and any(isinstance(size, Dim) for size in array.flat):
        return Tensor(Spec(dtype, array.shape), Depends.DIMS, values=array)
    return Tensor(Spec(dtype, array.shape), Depends.NOTHING, values=array.astype(dtype, copy=False))


class Tracer:
    def __init__(self, file: File, domain: Domain, custom: Mapping[str, type[CustomOp] | None]) -> None:
        self.file, self.fit, self.custom = file, domain, custom
        self.tensors: dict[ir.Value, Tensor | None] = {}
        """None for the result of a node with a mistake, or after one."""
        self.misfits: list[tuple[ir.Node, Exception]] = []
        self._plain = functools.lru_cache(None, typed=True)(functools.partial(simplified, fit=domain))
        self._inferred: dict[str, list[Spec]] = {}

    def tensor(self, value: ir.Value) -> Tensor | None:
        if value not in self.tensors:
            if value.const_value is None:
                raise Unsupported(f"no node makes the tensor '{value.name}'")
            self.tensors[value] = self._stored(value.const_value)
        return self.tensors[value]

    def _stored(self, stored: ir.TensorProtocol) -> Tensor:
        spec = Spec(dtype_name(stored.dtype), tuple(stored.shape.numpy()))
        if stored.size <= SMALL:
            return known(array_of(stored, self.file.path), spec.dtype)
        return Tensor(spec, Depends.NOTHING, load=functools.partial(array_of, stored, self.file.path))

    def trace(self, nodes: Iterable[ir.Node], outputs: Iterable[ir.Value]) -> None:
        """Leaves out the nodes that these outputs do not need."""
        needed, live = set(outputs), []
        for node in reversed(list(nodes)):
            if needed.intersection(node.outputs):
                live.append(node)
                inner = [n for graph in _graphs(node) for n in ir.traversal.RecursiveGraphIterator(graph)]
                needed.update(value for reader in (node, *inner) for value in reader.inputs if value is not None)
                needed.update(value for graph in _graphs(node) for value in graph.outputs)
        for node in reversed(live):
            self.tensors |= dict.fromkeys(node.outputs)
            try:
                operands = [None if value is None else self.tensor(value) for value in node.inputs]
                if all(tensor or value is None for tensor, value in zip(operands, node.inputs, strict=True)):
                    count = max(index + 1 for index, value in enumerate(node.outputs) if value in needed)
                    results = self._node(node, operands, count)
                    supported(len(results) >= count, f"{node.op_type} has no output {count}")
                    self.tensors |= zip(node.outputs, results, strict=False)
            except InputError:
                raise
            except (Misfit, ValueError, OverflowError) as misfit:  # the others are from sizes that grow too large
                self.misfits += [(node, misfit)] * (len(self.misfits) < MAX_MISFITS)

    def _node(self, node: ir.Node, operands: list[Tensor | None], used: int) -> Sequence[Tensor | None]:
        kind, name = node.op_type, node.name or node.op_type
        if node.domain in STANDARD and "sources" not in node.meta:  # the file's own nodes have none
            opsets.check_attributes(node, self.file.opset)
        if node.domain in STANDARD and kind == "Constant":
            supported(len(node.attributes) == len(node.outputs) == 1, "a Constant has one attribute and one output")
            stored = ir.convenience.get_const_tensor(node.outputs[0])
            if stored is None:
                raise Unsupported("the Constant has no dense value")
            return [self._stored(stored)]
        if _graphs(node):
            if kind != "If" or not operands[0] or operands[0].number is None:
                raise Unsupported(
                    f"{kind} is control flow that depends on data or on a dynamic dim, which cannot be imported"
                )
            return self._body(node.attributes["then_branch" if operands[0].number else "else_branch"].as_graph())
        while operands and operands[-1] is None:
            operands.pop()
        attrs = {key: self._attribute(attr) for key, attr in node.attributes.items()}
        step = Step(name, kind, operands, attrs, sources=node.meta.get("sources", [(name, kind)]))
        if node.domain not in STANDARD or kind == "DeformConv":
            return self._foreign(step, node.domain, len(node.outputs))
        supported(kind not in _RANDOM, f"{kind} is random, so no engine with it can be verified")
        if body := opsets.expansion(node, operands, max(self.file.opset, node.version or 0)):
            self.tensors |= zip(body.inputs, operands, strict=False)
            return self._body(body)
        count = used if kind in ("Dropout", "LayerNormalization", "MaxPool") else len(node.outputs)
        return self._standard(opsets.upgraded(step, self.file.opset, count, known), count)

    def _body(self, graph: ir.Graph | ir.Function) -> list[Tensor | None]:
        self.trace(graph, graph.outputs)
        return list(map(self.tensor, graph.outputs))

    def _attribute(self, attr: ir.Attr) -> Any:
        if attr.type == ir.AttributeType.TENSOR:
            return array_of(attr.as_tensor(), self.file.path)
        return list(attr.value) if isinstance(attr.value, tuple) else attr.value

    def _foreign(self, step: Step, domain: str, count: int) -> Sequence[Tensor]:
        op, operands = foreign_op(step, domain, count, self.custom, self._padded(step))
        results = op.results({slot: tensor.spec for slot, tensor in operands.items()}, self.fit, count)
        require(len(results) == count, f"the node has {count} outputs, but {op.op} has {len(results)}")
        bound = Step(step.name, op.op, [*operands.values()], {}, (), step.sources, op, [*operands])
        bound.outputs = [Tensor(spec, Depends.DATA, bound) for spec in results]
        return bound.outputs

    def _padded(self, step: Step) -> Callable[[Tensor, Sequence[int]], Tensor]:
        def pad(x: Tensor, pads: Sequence[int]) -> Tensor:
            return self._standard(Step(f"{step.name}/Pad", "Pad", [x, known(pads)], sources=step.sources), 1)[0]

        return pad

    def _standard(self, step: Step, count: int) -> Sequence[Tensor]:
        kind = step.kind
        if kind == "Shape":
            return [known(np.array(step.x.shape[step.attrs.get("start", 0) : step.attrs.get("end")], object))]
        if kind == "Size":
            return [known(np.array(volume(step.x.shape), object))]
        if kind == "Dropout":
            training = step.operand(2)
            supported(count == 1 and not (training and training.number != 0), "export the model in eval mode")
        if kind in ("Identity", "Dropout") or (kind == "Cast" and dtype_name(step.attrs["to"]) == step.x.spec.dtype):
            return [step.x]
        if kind == "Concat":
            step.operands = [part for part in step.inputs if volume(part.shape) != 0] or step.inputs[:1]
        specs = [spec.shaped(*map(self._plain, spec.shape)) for spec in self._results(step, count)]
        if kind in shapes.RESHAPES:
            step.kind, step.operands, step.attrs = "Reshape", step.inputs[:1], {}
        if self._changes_nothing(step, specs[0]):
            return [step.x]
        depends = max((tensor.depends for tensor in step.inputs), default=Depends.NOTHING)
        step.outputs = [Tensor(spec, depends, step) for spec in specs]
        for spec in specs:
            require(all((self.fit.values(size) >= 0).all() for size in spec.shape), f"{kind} would give {spec}")
        if kind == "Gather" and step.inputs[1].depends == Depends.DIMS:
            self._check_indices(step)
        if kind == "DequantizeLinear" and (pair := paired(step)):
            return [pair]
        return self._folded(step) if depends < Depends.DATA else step.outputs

    def _check_indices(self, step: Step) -> None:
        """A sequence can outgrow its table of positions, and TensorRT would then read zeros."""
        indices, length = step.inputs[1], step.x.shape[step.attrs.get("axis", 0)]
        for case in self.fit.cases(["max"]):
            rows, count = concrete([length, volume(indices.shape)], case.dims)
            if 0 < count <= MAX_CHECKED:
                found = value_of(indices, case.dims)
                at = ", ".join(f"{name} = {value}" for name, value in case.dims.items())
                message = f"Gather reads rows {found.min()} to {found.max()} of {rows} when {at}; narrow the dims"
                require(-rows <= found.min() and found.max() < rows, message)

    def _changes_nothing(self, step: Step, result: Spec) -> bool:
        if step.kind == "Pad":
            return all(self.fit.same(size, 0) for sides in shapes.paddings(step) for size in sides)
        if step.kind == "Slice" and any(stride < 0 for *_, stride in shapes.slice_ranges(step, self.fit)):
            return False
        same = step.kind in ("Reshape", *_NO_OPS) and result.rank == step.x.spec.rank
        return same and all(map(self.fit.same, result.shape, step.x.shape))

    def _results(self, step: Step, count: int) -> list[Spec]:
        if rule := shapes.RESHAPES.get(step.kind):
            return [step.x.spec.shaped(*rule(step, self.fit))]
        if exact := shapes.RULES.get(step.kind):
            return [step.x.spec.shaped(*shape) for shape in exact(step, self.fit)]
        operands = [
            Operand(tensor.spec, tensor.values if tensor.spec.rank <= 1 else None) if tensor else None
            for tensor in step.operands
        ]
        # Values steer only a few ops, and never a floating input of many elements.
        contents = [
            o and (o.spec, o.values.tolist() if o.values is not None and o.values.size <= 16 else None)
            for o in operands
        ]
        if (key := repr((step.kind, step.attrs, contents, count))) not in self._inferred:
            try:
                self._inferred[key] = infer(opsets.schema_of(step.kind), step.attrs, operands, count, self.fit)
            except Misfit:
                if not all(tensor.constant for tensor in step.inputs) or step.kind not in (
                    "NonZero",
                    "Unique",
                    "Compress",
                ):
                    raise
                found = compute(step.kind, step.attrs, [t and value_of(t) for t in step.operands], count)
                return [Spec(array.dtype.name, array.shape) for array in found]
        return self._inferred[key]

    def _folded(self, step: Step) -> Sequence[Tensor]:
        """The results of a step that does not depend on data."""
        sizes = [volume(tensor.shape) for tensor in step.outputs]
        if names(*sizes):
            return step.outputs
        largest = max(concrete(sizes, {}))
        require(largest <= MAX_FOLDED, f"{step.kind} would make a constant of {largest:,} elements")
        if largest > SMALL or step.kind in ("QuantizeLinear", "DequantizeLinear"):
            return step.outputs
        if step.result.constant:
            return [known(value_of(tensor), tensor.spec.dtype) for tensor in step.outputs]
        if all(tensor.values is not None for tensor in step.inputs) and (found := on_sizes(step, self.fit)):
            plain = np.vectorize(self._plain, [object])
            return [known(plain(array), tensor.spec.dtype) for array, tensor in zip(found, step.outputs, strict=True)]
        if (
            step.kind == "Cast"
            and step.x.spec.floating
            and step.result.spec.dtype in ("int32", "int64")
            and largest <= 8
        ):
            return [self._fitted(step.result)]
        return step.outputs

    def _fitted(self, tensor: Tensor) -> Tensor:
        """Sizes that were computed in floating point, such as `int(h * 0.5)`, as formulas if they have any."""
        sources: list[Size] = [
            size
            for step in upstream([tensor], lambda other: other.known)
            for other in step.inputs
            for size in (*other.shape, *Operand(other.spec, other.values).sizes)
        ]
        points = probe_points(names(*sources), self.fit)
        lengths = np.array([value_of(tensor, point).ravel() for point in points], np.int64).T
        found = [formula(column, sources, columns_of(points)) for column in lengths]
        if None in found:
            return tensor
        return known(np.array(found, object).reshape(concrete(tensor.shape, {})), tensor.spec.dtype)


def _graphs(node: ir.Node) -> list[ir.Graph]:
    return [attr.as_graph() for attr in node.attributes.values() if attr.type == ir.AttributeType.GRAPH]
