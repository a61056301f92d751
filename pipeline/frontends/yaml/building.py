"""Builds the network from a config: binds operands and weights, and infers every shape."""

import numpy as np

from pipeline.config.blocks import FlatOp
from pipeline.config.domain import Domain, Misfit, require
from pipeline.config.fields import parse
from pipeline.config.load import Config
from pipeline.config.schema import MAX_RANK, Input
from pipeline.dims import Dim, names, solve
from pipeline.dtypes import DTYPES, FLOATS, widened
from pipeline.errors import InputError, Problem, suggest
from pipeline.graph.checkpoints import with_timm_names
from pipeline.graph.choices import Choices
from pipeline.graph.network import WEIGHT, Network, Node
from pipeline.graph.weights import Weights, download, open_weights
from pipeline.graph.wiring import MAX_SUGGESTIONS, Wiring
from pipeline.ops import OPS
from pipeline.ops.base import Op
from pipeline.ops.declaring import custom_ops
from pipeline.ops.standard import onnx_names, onnx_op
from pipeline.specs import Spec


def build_network(config: Config, problems: list[Problem]) -> Network:
    """Inside it, every floating tensor is float32. Ops with a mistake, and those after them, are left out."""
    return _Builder(config, problems).network()


def check_input(declared: Input, domain: Domain) -> None:
    """Raises Misfit."""
    for axis, size in enumerate(declared.shape):
        domain.positive(size, f"an axis must be positive, but is {size}", "shape", axis)
    if (span := declared.range) and (dtype := declared.dtype) not in FLOATS:
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        require(
            low <= np.ceil(span[0]) <= np.floor(span[1]) <= high, f"range {list(span)} does not fit {dtype}", "range"
        )


class _Builder:
    def __init__(self, config: Config, problems: list[Problem]) -> None:
        self.config, self.problems = config, problems
        self.domain = Domain(config.profiles)
        self.weights = self._open_weights()
        self.inputs = {name: Spec(declared.dtype, declared.shape) for name, declared in config.inputs.items()}
        self.tensors: dict[str, Spec] = {}
        self.custom = custom_ops(config, OPS, problems)
        self.unreadable = config.profiles[0].keys() - solve([spec.shape for spec in self.inputs.values()]).keys()

    def _open_weights(self) -> Weights | None:
        address = self.config.settings.weights
        if address is None:
            return Weights()
        try:
            hosted = address.startswith("hf://")
            return with_timm_names(open_weights(download(address) if hosted else self.config.file(address, "weights")))
        except InputError as error:
            self.problems.append(Problem(self.config.at("weights"), str(error)))
            return None

    def network(self) -> Network:
        for name, spec in self.inputs.items():
            try:
                self._check_input(name, spec)
                self.tensors[name] = spec.typed(widened(spec.dtype))
            except Misfit as misfit:
                self.problems.append(Problem(self.config.at("inputs", name, *misfit.key), str(misfit)))
        wiring = Wiring(self.config, self.problems)
        choices = Choices(self.config, self.problems, {op.name: [op.name] for op in self.config.ops})
        nodes = []
        for flat, inputs in wiring.ordered():
            try:
                if node := self._node(flat, inputs, tuple(map(wiring.public, flat.outputs)), choices):
                    nodes.append(node)
            except Misfit as misfit:
                self.problems.append(Problem(flat.at(*misfit.key), str(misfit), flat.name))
        weights, tf32 = self.weights or Weights(), self.config.settings.builder.tf32
        return Network(self.config.name, self.domain, self.inputs, self._outputs(), nodes, self.tensors, weights, tf32)

    def _check_readable(self, dims: set[str], *key: str) -> None:
        if lost := sorted(dims & self.unreadable) if not self.config.broken else []:
            message = f"the dim '{lost[0]}' cannot be read from the inputs' shapes at run time. Some axis of an input"
            raise Misfit(f"{message} must be a multiple of it, plus or times dims that can be read; or fix it", *key)

    def _check_input(self, name: str, spec: Spec) -> None:
        self._check_readable(names(*spec.shape), "shape")
        check_input(self.config.inputs[name], self.domain)

    def _op(self, flat: FlatOp) -> Op | None:
        name = flat.entry.op
        if name in self.custom and not self.custom[name]:
            return None
        kind = self.custom.get(name) or OPS.get(name) or onnx_op(name)
        if kind is None:
            raise Misfit(f"unknown op '{name}'; {suggest(name, [*onnx_names(name), *self.custom, *OPS])}", "op")
        attrs = {} if flat.entry.attrs is None else flat.entry.attrs
        return parse(kind, attrs, flat.at("attrs"), self.problems, flat.scope, flat.name)

    def _node(self, flat: FlatOp, inputs: list[str | None], outputs: tuple[str, ...], choices: Choices) -> Node | None:
        if (op := self._op(flat)) is None:
            return None
        slots = op.input_slots(len(inputs))
        least = sum(slot not in op.optional and slot not in op.weights for slot in slots)
        message = f"{op.op} takes the inputs {', '.join(slots)}, but gets {len(inputs)}"
        require(least <= len(inputs) <= len(slots), message, "inputs")
        given = dict(zip(slots, inputs, strict=False))
        bound = given | self._bind_weights(flat, op, set(given))
        operands = {slot: name for slot, name in bound.items() if name in self.tensors}
        if len(operands) < len(bound):
            return None
        specs = {slot: self.tensors[name] for slot, name in operands.items()}
        for slot, spec in specs.items():
            message = f"{op.op} takes floating tensors, but {slot} is {spec.dtype}"
            require(spec.floating or op.any_dtype, message, "inputs" if slot in given else "weights")
        self._check_readable(_dims_in(tuple(vars(op).values())), "attrs")
        try:
            results = op.results(specs, self.domain, len(outputs))
        except ValueError as error:
            raise Misfit(str(error), "attrs") from None
        except OverflowError:
            raise Misfit("a size does not fit in 64 bits", "attrs") from None
        message = f"{op.op} has {len(results)} results here, but {len(outputs)} are named; list them under `outputs`"
        require(len(results) == len(outputs), message, "outputs")
        require(all(spec.rank <= MAX_RANK for spec in results), f"a tensor has at most {MAX_RANK} axes", "attrs")
        precision, impl, pinned = choices.of(flat.name, flat.entry, flat.inherited)
        precision = op.precision_for(specs, precision, pinned=flat.entry.precision is not None)
        if any(name in self.tensors for name in outputs):  # already reported, and the first definition stands
            return None
        self.tensors |= zip(outputs, results, strict=True)
        return Node(flat.name, op, operands, outputs, precision, impl, flat.where, pinned, covers=(flat.name,))

    def _bind_weights(self, flat: FlatOp, op: Op, given: set[str]) -> dict[str, str | None]:
        """Without a `weights` key, slot s of the op n is the weight `n.s`. None marks a mistake already recorded."""
        listed = flat.entry.weights
        for slot in listed or ():
            require(slot in op.weights, f"{op.op} has no weight '{slot}'; {suggest(slot, op.weights)}", "weights", slot)
            require(slot not in given, f"{slot} is given both as an input and as a weight", "weights", slot)
        bound: dict[str, str | None] = {}
        for slot in [slot for slot in op.weights if slot not in given]:
            name = f"{flat.name}.{slot}" if listed is None else listed.get(slot)
            if self.weights is None:
                bound[slot] = None
            elif name in self.weights.specs:
                spec = self.weights.specs[name]
                message = f"the weight '{name}' is {spec.dtype} {spec}, which is empty or of an unsupported type"
                require(spec.dtype in DTYPES and all(spec.shape), message, "weights", slot)
                bound[slot] = tensor = f"{WEIGHT}{name}:{spec.dtype}"
                self.tensors[tensor] = spec
            elif slot not in op.optional or slot in (listed or ()):
                self.problems.append(
                    Problem(flat.at("weights", slot), self._missing(op, slot, name, bool(listed)), flat.name)
                )
                bound[slot] = None
        return bound

    def _missing(self, op: Op, slot: str, name: str | None, listed: bool) -> str:
        assert self.weights
        if name is None or self.weights.path is None or (slot in op.inputs and not listed):
            source = "as an input, or as a weight" if slot in op.inputs else "as a weight"
            return f"{op.op} needs {slot} {source}" + (
                "" if self.weights.path else "; the config has no `weights` file"
            )
        hint = f"; {suggest(name, self.weights.specs)}" if len(self.problems) < MAX_SUGGESTIONS else ""
        return f"{self.weights.path.name} has no weight '{name}'{hint}"

    def _outputs(self) -> dict[str, Spec]:
        default = next((spec.dtype for spec in self.inputs.values() if spec.floating), "float32")
        outputs = {}
        for output, where in self.config.outputs:
            if spec := self.tensors.get(output.name):
                dtype = output.dtype or (default if spec.floating else spec.dtype)
                if dtype != spec.dtype and not (spec.floating and dtype in FLOATS):
                    kind = "floating" if spec.floating else spec.dtype
                    self.problems.append(Problem(where, f"'{output.name}' is {kind}, so it cannot be {dtype}"))
                outputs[output.name] = spec.typed(dtype)
        return outputs


def _dims_in(value: object) -> set[str]:
    if isinstance(value, tuple | list):
        return set().union(*map(_dims_in, value))
    return names(value) if isinstance(value, Dim) else set()
