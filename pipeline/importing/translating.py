"""Makes the network's nodes from the steps.

A reshape makes no node of its own. Its result is the same tensor, and is reshaped only for an op that needs the other
shape. So a map that a file keeps as `[B, H, W, C]` stays `[B, H * W, C]` from one block to the next, as fusion needs.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pipeline.config.domain import Misfit, require
from pipeline.config.load import Config
from pipeline.config.schema import MAX_RANK
from pipeline.dims import Shape
from pipeline.dtypes import DTYPES
from pipeline.errors import Problem
from pipeline.graph.choices import Choices
from pipeline.graph.network import WEIGHT, Node
from pipeline.graph.precision import original
from pipeline.importing.native import PRODUCTS, OnnxNode, QuantizeDequantize, node_class
from pipeline.importing.opsets import schema_of
from pipeline.importing.quantized import PAIR, quantized_steps
from pipeline.importing.single import built_in
from pipeline.importing.steps import Depends, Graph, Step, Tensor
from pipeline.ops.base import Op
from pipeline.ops.inference import Operand
from pipeline.ops.reshape import Reshape
from pipeline.ops.standard import takes
from pipeline.specs import Spec

_PER_TOKEN = ("linear", "layer_norm")
_PER_ELEMENT = ("gelu", "relu", "sigmoid", "add", "mul")


class Translator:
    def __init__(self, graph: Graph, config: Config, problems: list[Problem]) -> None:
        self.graph, self.config, self.problems = graph, config, problems
        self.nodes: list[Node] = []
        self.specs: dict[str, Spec] = {name: tensor.spec for name, tensor in graph.inputs.items()}
        self.constants: dict[str, Tensor] = {}
        self._held = {tensor: name for name, tensor in graph.inputs.items()}
        """The network's tensor that holds each one's elements, perhaps in another shape."""
        self._reshaped: dict[tuple[str, Shape], str] = {}
        self._taken = {*graph.inputs, *graph.outputs}
        self._quantized = quantized_steps(graph)
        self._positional = _positional(graph)
        self._node_names: set[str] = set()
        self._steps: dict[str, Step] = {}
        """The step that each node was made for."""

    def translate(self) -> None:
        """Fills `nodes`, `specs` and `constants`."""
        for step in self.graph.steps():
            try:
                self._step(step)
            except (Misfit, ValueError) as misfit:
                self.problems.append(Problem(self.config.at("onnx"), str(misfit), step.name))
                return
        self._name_outputs()
        self._choose()

    def _fresh(self, wanted: str, taken: set[str]) -> str:
        wanted = f"_{wanted}_" if wanted.startswith(WEIGHT) or original(wanted) != wanted else wanted
        numbered = (f"{wanted}_{number}" for number in itertools.count(len(taken)))
        taken.add(name := next(name for name in itertools.chain([wanted], numbered) if name not in taken))
        return name

    def _add(self, name: str, op: Op, inputs: Mapping[str, str], step: Step | None, count: int = 1) -> tuple[str, ...]:
        results = op.results({slot: self.specs[tensor] for slot, tensor in inputs.items()}, self.graph.domain, count)
        for spec in [*results, *(self.specs[tensor] for tensor in inputs.values())]:
            require(spec.dtype in DTYPES, f"{op.op} has a {spec.dtype} tensor; the types are {', '.join(DTYPES)}")
            require(spec.rank <= MAX_RANK, f"{op.op} has a tensor {spec}, but a tensor has at most {MAX_RANK} axes")
        name = self._fresh(name, self._node_names)
        outputs = tuple(self._fresh(f"{name}_{i}" if i else name, self._taken) for i in range(len(results)))
        self.specs |= zip(outputs, results, strict=True)
        sources = tuple(dict.fromkeys(source for source, _ in step.sources)) if step else ()
        self.nodes.append(
            Node(name, op, inputs, outputs, "fp32", "auto", self.config.at("onnx"), covers=(name,), sources=sources)
        )
        self._steps |= {name: step} if step else {}
        return outputs

    def _holder(self, tensor: Tensor) -> str:
        if tensor not in self._held and tensor.constant:
            self.constants[key := str(len(self.constants))] = tensor
            self._held[tensor] = name = f"{WEIGHT}{key}:{tensor.spec.dtype}"
            self.specs[name] = tensor.spec
        elif tensor not in self._held:  # dynamic sizes
            op = node_class("Identity", False)(
                literals={0: Operand(tensor.spec, tensor.values)}, inferred=(tensor.spec,)
            )
            (self._held[tensor],) = self._add("sizes", op, {}, None)
        return self._held[tensor]

    def _shaped(self, tensor: Tensor, shape: Shape) -> str:
        source = self._holder(tensor)
        if self.graph.same(self.specs[source].shape, shape):
            return source
        if (source, shape) not in self._reshaped:
            step = tensor.made_by("Reshape")
            name = step.name if step else f"{source.removeprefix(WEIGHT)}/reshape"
            (self._reshaped[source, shape],) = self._add(name, Reshape(shape=shape), {"x": source}, step)
        return self._reshaped[source, shape]

    def _step(self, step: Step) -> None:
        if step.kind == "Reshape" and step not in self._quantized:
            self._held[step.result] = self._holder(step.x)
            return
        op, operands = self._bound(step)
        shapes = {slot: tensor.shape for slot, tensor in operands.items()}
        if step.view:
            shapes["x"] = step.view
        elif not isinstance(op, OnnxNode) and op.op in (*_PER_TOKEN, *_PER_ELEMENT):
            held = self.specs[self._holder(operands["x"])].shape
            if op.op in _PER_TOKEN and self.graph.same(held[-1:], shapes["x"][-1:]):
                shapes["x"] = held
            elif op.op in _PER_ELEMENT and all(
                self.graph.same(s, shapes["x"]) and not operands[slot].known for slot, s in shapes.items()
            ):
                shapes = dict.fromkeys(shapes, held)
        inputs = {slot: self._shaped(tensor, shapes[slot]) for slot, tensor in operands.items()}
        self._held |= zip(step.outputs, self._add(step.name, op, inputs, step, len(step.outputs)), strict=True)

    def _bound(self, step: Step) -> tuple[Op, dict[str, Tensor]]:
        if step.op:
            return step.op, dict(zip(step.slots, step.inputs, strict=True))
        settings, bits = self.config.settings, self._quantized.get(step)
        eight_bit_conv = settings.backend != "cuda" and settings.impl != "plugin"
        if not bits and (found := built_in(step, self.graph.domain, eight_bit_conv)):
            return found[0], {slot: tensor for slot, tensor in found[1].items() if tensor}
        literals = {n: Operand(t.spec, t.values) for n, t in enumerate(step.operands) if t and _is_literal(step, n, t)}
        operands = {f"x{n}": tensor for n, tensor in enumerate(step.operands) if tensor and n not in literals}
        if step.kind == "Reshape":
            literals[1] = Operand(Spec("int64", (step.result.spec.rank,)), np.array(step.result.shape, object))
        kind = QuantizeDequantize if step.kind == PAIR else node_class(step.kind, bool(bits))
        fields = {"attrs": step.attrs, "literals": literals, "inferred": tuple(t.spec for t in step.outputs)}
        return kind.model_validate(fields | ({"bits": bits} if bits else {})), operands

    def _name_outputs(self) -> None:
        renamed: dict[str, str] = {}
        for name, tensor in self.graph.outputs.items():
            source = self._shaped(tensor, tensor.shape)
            if source in renamed or source in self.graph.inputs or source.startswith(WEIGHT):
                (source,) = self._add(name, Reshape(shape=tensor.shape), {"x": source}, None)
            renamed[source] = name
        self.specs = {renamed.get(name, name): spec for name, spec in self.specs.items()}
        self.nodes = [
            replace(
                node,
                inputs={slot: renamed.get(name, name) for slot, name in node.inputs.items()},
                outputs=tuple(renamed.get(name, name) for name in node.outputs),
            )
            for node in self.nodes
        ]

    def _choose(self) -> None:
        """Settles each node's precision and implementation. A pattern on names wins over one on types."""
        by_name, by_type = defaultdict(list), defaultdict(list)
        for node in self.nodes:
            step = self._steps.get(node.name)
            for name in {node.name, *node.sources}:
                by_name[name].append(node.name)
            for kind in {node.op.op, *([step.sources[0][1]] if step else [])}:
                by_type[kind].append(node.name)
        choices = Choices(self.config, self.problems, by_name, by_type)
        makers = {name: index for index, node in enumerate(self.nodes) for name in node.outputs}
        for index, node in enumerate(self.nodes):
            step, (precision, impl, pinned) = self._steps.get(node.name), choices.of(node.name)
            remark = self._remark(step) if step else ""
            before = makers.get(node.inputs.get("x", ""))
            if "precision" not in pinned and remark:
                precision = "fp32"
            elif "precision" not in pinned and isinstance(node.op, Reshape) and before is not None:
                precision = self.nodes[before].precision  # or else it would round what it only passes on
            precision = node.op.precision_for({s: self.specs[n] for s, n in node.inputs.items()}, precision, False)
            self.nodes[index] = replace(node, precision=precision, impl=impl, pinned=pinned, remark=remark)

    def _remark(self, step: Step) -> str:
        """Why the step does not follow the model's precision, if it does not."""
        if step in self._quantized:
            return "the file is quantised here"
        if step.kind == "GridSample":
            return "coordinates need float32"
        return "it computes positions or masks from the dims" if step in self._positional else ""


def _positional(graph: Graph) -> set[Step]:
    """The steps that depend only on the dims, up to the first learned layer. 16 bits cannot count past 2048."""
    found: set[Step] = set()
    for step in graph.steps():
        plain = step.result.depends == Depends.DIMS and not (step.kind in PRODUCTS and step.inputs[1].constant)
        if plain and all(tensor.known or tensor.step in found for tensor in step.inputs):
            found.add(step)
    return found


def _is_literal(step: Step, position: int, tensor: Tensor) -> bool:
    """Whether an input is written into the node: integers that are known, and floats that must stay float32."""
    if step.kind == PAIR:
        return position > 0
    if tensor.values is None:
        return False
    return not tensor.spec.floating or not takes(schema_of(step.kind), position, "float16")
