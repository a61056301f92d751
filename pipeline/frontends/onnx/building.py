"""Builds the network from a config that names an ONNX file."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from pipeline.base.errors import ConfigError, InputError, Problem, Problems, Where
from pipeline.config.load import Config
from pipeline.frontends.boundary import finish
from pipeline.frontends.custom_ops import custom_ops
from pipeline.frontends.onnx.boundary import chosen_outputs, frozen_batch_in, output_spec, settled_inputs
from pipeline.frontends.onnx.reading import read_model
from pipeline.frontends.onnx.tracing import Tracer
from pipeline.ir import Builder, Domain, Network, ShapeError, Spec, Tensor, Unsupported, WeightFiles, names
from pipeline.ir.domain import Condition
from pipeline.ir.tensor import recipes

SIZE_HINT = ". If the export froze a size inside the model, fix that dim at it, or export the model again"


@dataclass(frozen=True)
class SizeFailure:
    """A node that could not be imported, but might be at other sizes."""

    op: str
    reason: str
    condition: Condition | None
    dims: set[str]
    """The dims of the node's operands."""

    @staticmethod
    def of(op: str, error: Exception, operands: Iterable[Tensor | None] = ()) -> "SizeFailure":
        condition = error.condition if isinstance(error, ShapeError) else None
        sources = [tensor for operand in operands if operand for tensor in (operand, *_ingredients(operand))]
        dims = names(*(size for tensor in sources for size in (*tensor.shape, *tensor.sizes)))
        without_advice = re.split("; (?:narrow|fix) ", str(error))[0]
        return SizeFailure(op, f"at {op}: {without_advice}", condition, dims)


def _ingredients(tensor: Tensor) -> list[Tensor]:
    return [operand for node in recipes(tensor) for operand in node.inputs.values()]


class SizeFailures(ConfigError):
    """The mistakes in an import, of which other ranges of the dims might mend some."""

    def __init__(self, problems: Iterable[Problem], failures: Sequence[SizeFailure]) -> None:
        super().__init__(*problems)
        self.failures = failures


def import_network(config: Config) -> tuple[Config, Network]:
    """Returns the config with the file's inputs filled in, and the network. Raises ConfigError."""
    try:
        return _import(config)
    except ConfigError:
        raise
    except InputError as error:
        raise ConfigError(Problem(config.at("onnx"), str(error))) from None


def _stop_on(problems: list[Problem]) -> None:
    if problems:
        raise ConfigError(*problems)


def _import(config: Config) -> tuple[Config, Network]:
    settings, domain = config.settings, Domain(config.profiles)
    problems = Problems()
    custom = custom_ops(config, problems)
    file = read_model(config.file(settings.onnx or "", "onnx"), custom)
    declared, wanted = settled_inputs(file, config, domain, problems), list(chosen_outputs(file, config, problems))
    _stop_on(problems)
    inputs = {name: Spec(given.dtype, given.shape) for name, given in declared.items()}
    values = {value.name or "": value for value in (*file.model.graph.inputs, *file.model.graph.outputs)}
    builder = Builder(domain, inputs, wanted)

    def at(*_: object) -> Where:
        return config.at("onnx")

    tracer = Tracer(file, builder, custom, at)
    tracer.tensors |= {values[name]: tensor for name, tensor in builder.inputs.items()}
    tracer.trace(file.model.graph, [values[name] for name in wanted])
    failures = []
    for node, error in tracer.errors:
        name, hint = node.name or "", SIZE_HINT if config.dims and not isinstance(error, Unsupported) else ""
        problems.append(Problem(at(), f"in {file.path.name}, {error}{hint}", name))
        if hint:
            failures.append(SizeFailure.of(name, error, (tracer.tensors.get(value) for value in node.inputs if value)))
    if failures:
        raise SizeFailures(problems, failures)
    _stop_on(problems)
    if lost := [name for name in wanted if values[name] not in tracer.tensors and values[name].const_value is None]:
        raise InputError(f"in {file.path}, no node makes the output '{lost[0]}'")
    results = {name: tensor for name in wanted if (tensor := tracer.tensor(values[name]))}
    for name, result in results.items():
        if frozen := frozen_batch_in(values[name], result, domain):
            problem = Problem(at(), f"in {file.path.name}, {frozen}{SIZE_HINT}")
            raise SizeFailures([problem], [SizeFailure.of(name, frozen)])

    outputs = {name: output_spec(values[name], results[name].spec, config, problems) for name in wanted}
    _stop_on(problems)
    nodes, files = finish(builder, results, at), WeightFiles((file.path, *file.data_files))
    network = Network(config.name, domain, inputs, outputs, nodes, files, settings.builder.tf32, file.path)
    return replace(config, inputs=declared), network
