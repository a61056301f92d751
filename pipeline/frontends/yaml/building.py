"""Builds the network from a config's `ops`: binds operands and weights, and infers every shape."""

import functools
from collections.abc import Sequence

from pipeline.base.dims import SizeError, names, solve
from pipeline.base.dtypes import DTYPES, FLOATS
from pipeline.base.errors import InputError, Problem, suggest
from pipeline.config.blocks import FlatOp
from pipeline.config.fields import parse
from pipeline.config.load import Config
from pipeline.config.schema import MAX_RANK, Choice
from pipeline.frontends.boundary import check_input, finish
from pipeline.frontends.custom_ops import custom_ops
from pipeline.frontends.yaml.checkpoints import with_timm_names
from pipeline.frontends.yaml.hub import SCHEME
from pipeline.frontends.yaml.onnx_ops import OnnxEntry, onnx_entry, onnx_names
from pipeline.frontends.yaml.unused_weights import describe_unused, unused_keys
from pipeline.frontends.yaml.weights import Weights, download, open_weights
from pipeline.frontends.yaml.wiring import MAX_SUGGESTIONS, Wiring
from pipeline.ir import Builder, Domain, Network, Node, ShapeError, Spec, Tensor, WeightFiles, dims_in, require, weight
from pipeline.ir.op import Op
from pipeline.ops import built_in_ops
from pipeline.ops.onnx.base import read_node

_choice = functools.cache(lambda precision, impl: Choice(precision=precision, impl=impl))


def build_network(config: Config, problems: list[Problem]) -> Network:
    """Adds mistakes to `problems`. An op that has one, and the ops after it, are left out."""
    return _Reader(config, problems).network()


class _Reader:
    def __init__(self, config: Config, problems: list[Problem]) -> None:
        self.config, self.problems = config, problems
        self.domain = Domain(config.profiles)
        self.weights = self._open_weights()
        self.inputs = {name: Spec(declared.dtype, declared.shape) for name, declared in config.inputs.items()}
        reserved = [*(output.name for output, _ in config.outputs), *(name for op in config.ops for name in op.outputs)]
        self.builder = Builder(self.domain, self.inputs, reserved)
        self.tensors: dict[str, Tensor] = {}
        self.read: dict[str, Tensor] = {}
        """The weights that ops have bound, by name."""
        self.unlisted: dict[str, str] = {}
        """By the key that an op's unlisted slot would probably take, the advice to list it."""
        self.custom = custom_ops(config, problems)
        self.unreadable = config.profiles[0].keys() - solve([spec.shape for spec in self.inputs.values()]).keys()

    def _open_weights(self) -> Weights | None:
        address = self.config.settings.weights
        if address is None:
            return Weights()
        try:
            path = download(address) if address.startswith(SCHEME) else self.config.file(address, "weights")
            asked = [name for op in self.config.ops for name in (op.name, *(op.entry.weights or {}).values())]
            return with_timm_names(open_weights(path), asked)
        except InputError as error:
            self.problems.append(Problem(self.config.at("weights"), str(error)))
            return None

    def network(self) -> Network:
        for name, tensor in self.builder.inputs.items():
            try:
                self._check_readable(names(*tensor.shape), "shape")
                check_input(self.config.inputs[name], self.domain)
                self.tensors[name] = tensor
            except ShapeError as error:
                self.problems.append(Problem(self.config.at("inputs", name, *error.key), str(error)))
        wiring = Wiring(self.config, self.problems)
        for flat, inputs in wiring.ordered():
            try:
                self._add(flat, inputs, [wiring.public(name) for name in flat.outputs])
            except ShapeError as error:
                self.problems.append(Problem(flat.at(*error.key), str(error), flat.name))
        self._check_unused()
        outputs = self._outputs()
        results = {name: self.tensors[name] for name in outputs}
        nodes = finish(self.builder, results, lambda *_: self.config.at("outputs"))
        files = WeightFiles(tuple(self.weights.paths) if self.weights else ())
        tf32 = self.config.settings.builder.tf32
        return Network(self.config.name, self.domain, self.inputs, outputs, nodes, files, tf32)

    def _check_unused(self) -> None:
        if self.problems or self.weights is None:  # an op with a mistake has not bound its weights
            return
        if unused := unused_keys(self.weights, self.read, self.config.settings.ignore_weights):
            hints = [self.unlisted[key] for key in unused if key in self.unlisted]
            message = describe_unused(self.weights, unused, self.read, hints)
            self.problems.append(Problem(self.config.at("weights"), message))

    def _check_readable(self, dims: set[str], *key: str) -> None:
        if lost := sorted(dims & self.unreadable) if not self.config.broken else []:
            message = f"the dim '{lost[0]}' cannot be read from the inputs' shapes at run time. Some axis of an input"
            message += " must be a multiple of it, plus or times dims that can be read; or fix it"
            raise ShapeError(message, *key)

    def _op(self, flat: FlatOp) -> Op | None:
        name = flat.entry.op
        if name in self.custom and not self.custom[name]:
            return None
        kind = self.custom.get(name) or built_in_ops().get(name) or onnx_entry(name)
        if kind is None:
            known = [*onnx_names(name), *self.custom, *built_in_ops()]
            raise ShapeError(f"unknown op '{name}'; {suggest(name, known)}", "op")
        attrs = {} if flat.entry.attrs is None else flat.entry.attrs
        return parse(kind, attrs, flat.at("attrs"), self.problems, flat.scope, flat.name)

    def _add(self, flat: FlatOp, inputs: Sequence[str | None], outputs: Sequence[str]) -> None:
        if (op := self._op(flat)) is None:
            return
        slots = op.input_slots(len(inputs))
        least = sum(slot not in op.optional and slot not in op.weights for slot in slots)
        message = f"{op.op} takes the inputs {', '.join(slots)}, but gets {len(inputs)}"
        require(least <= len(inputs) <= len(slots), message, "inputs")
        given = {slot: self.tensors.get(name or "") for slot, name in zip(slots, inputs, strict=False)}
        bound = given | self._bind_weights(flat, op, set(given))
        operands = {slot: tensor for slot, tensor in bound.items() if tensor}
        if len(operands) < len(bound) or any(name in self.tensors for name in outputs):  # both are already reported
            return
        for slot, tensor in operands.items():
            message = f"{op.op} takes floating tensors, but {slot} is {tensor.spec.dtype}"
            require(tensor.spec.floating or op.any_dtype, message, "inputs" if slot in given else "weights")
        self._check_readable(dims_in(vars(op).values()), "attrs")
        asked = _choice(flat.entry.precision, flat.entry.impl), flat.inherited
        results = self._results(Node(flat.name, op, operands, (), flat.at, (flat.name,), asked=asked), len(outputs))
        message = f"{op.op} has {len(results)} results here, but {len(outputs)} are named; list them under `outputs`"
        require(len(results) == len(outputs), message, "outputs")
        for result in results:
            require(result.spec.rank <= MAX_RANK, f"a tensor has at most {MAX_RANK} axes", "attrs")
        for name, result in zip(outputs, results, strict=True):
            self.tensors[name] = result
            result.name = result.name if isinstance(op, OnnxEntry) else name  # an ONNX op may give back its operand

    def _results(self, node: Node, count: int) -> Sequence[Tensor]:
        try:
            if not isinstance(node.op, OnnxEntry):
                return self.builder.add(node, count)
            results = read_node(self.builder, node.op.node(node), count=count)
        except SizeError as error:
            raise ShapeError(str(error), "attrs") from None
        except OverflowError:
            raise ShapeError("a size does not fit in 64 bits", "attrs") from None
        for result in results:
            for size in result.shape:
                self.domain.positive(size, f"{node.op.op}'s result is empty: {result.spec}", "op")
        return results

    def _bind_weights(self, flat: FlatOp, op: Op, given: set[str]) -> dict[str, Tensor | None]:
        """Fills the op's weight slots, by default slot s of the op n with `n.s`. None marks a recorded mistake."""
        listed = flat.entry.weights
        for slot in listed or ():
            require(slot in op.weights, f"{op.op} has no weight '{slot}'; {suggest(slot, op.weights)}", "weights", slot)
            require(slot not in given, f"{slot} is given both as an input and as a weight", "weights", slot)
        bound: dict[str, Tensor | None] = {}
        for slot in [slot for slot in op.weights if slot not in given]:
            name = f"{flat.name}.{slot}" if listed is None else listed.get(slot)
            if self.weights is None:
                bound[slot] = None
            elif name in self.weights.specs:
                spec = self.weights.specs[name]
                message = f"the weight '{name}' is {spec.dtype} {spec}, which is empty or of an unsupported type"
                require(spec.dtype in DTYPES and all(spec.shape), message, "weights", slot)
                bound[slot] = self.read.setdefault(name, weight(name, spec, functools.partial(self.weights.read, name)))
            elif slot not in op.optional or slot in (listed or ()):
                message = self._missing(op, slot, name, bool(listed))
                self.problems.append(Problem(flat.at("weights", slot), message, flat.name))
                bound[slot] = None
            elif listed is not None:
                for stem in {flat.name, *(key.rpartition(".")[0] for key in listed.values())}:
                    key = f"{stem}.{slot}"
                    self.unlisted[key] = f"Op {flat.name} lists its weights, so add `{slot}: {key}` to them."
        return bound

    def _missing(self, op: Op, slot: str, name: str | None, listed: bool) -> str:
        assert self.weights
        if name is None or self.weights.path is None or (slot in op.inputs and not listed):
            source = "as an input, or as a weight" if slot in op.inputs else "as a weight"
            no_file = "" if self.weights.path else "; the config has no `weights` file"
            return f"{op.op} needs {slot} {source}{no_file}"
        hint = f"; {suggest(name, self.weights.specs)}" if len(self.problems) < MAX_SUGGESTIONS else ""
        return f"{self.weights.path.name} has no weight '{name}'{hint}"

    def _outputs(self) -> dict[str, Spec]:
        default = next((spec.dtype for spec in self.inputs.values() if spec.floating), "float32")
        outputs = {}
        for output, where in self.config.outputs:
            if tensor := self.tensors.get(output.name):
                spec = tensor.spec
                dtype = output.dtype or (default if spec.floating else spec.dtype)
                if dtype != spec.dtype and not (spec.floating and dtype in FLOATS):
                    kind = "floating" if spec.floating else spec.dtype
                    self.problems.append(Problem(where, f"'{output.name}' is {kind}, so it cannot be {dtype}"))
                outputs[output.name] = spec.typed(dtype)
        return outputs
