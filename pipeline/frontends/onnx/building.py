"""Builds the network from a config that names an ONNX file."""

import functools
from dataclasses import replace

from pipeline.config.domain import Domain
from pipeline.config.load import Config
from pipeline.dtypes import widened
from pipeline.errors import ConfigError, InputError, Problem, Problems
from pipeline.graph.network import Network, Origin
from pipeline.graph.weights import Weights
from pipeline.importing.arithmetic import value_of
from pipeline.importing.boundary import chosen_outputs, frozen_batch_in, output_spec, settled_inputs
from pipeline.importing.pieces import join_pieces
from pipeline.importing.reading import read_model
from pipeline.importing.recognition import recognize
from pipeline.importing.steps import Depends, Graph, Tensor, Unsupported
from pipeline.importing.tracing import Tracer
from pipeline.importing.translating import Translator
from pipeline.ops import OPS
from pipeline.ops.declaring import custom_ops
from pipeline.specs import Spec

SIZE_HINT = ". If the export froze a size inside the model, fix that dim at it, or export the model again"


def import_network(config: Config) -> tuple[Config, Network]:
    """The config with the file's inputs filled in, and the network. Raises ConfigError."""
    try:
        return _import(config)
    except ConfigError:
        raise
    except InputError as error:
        raise ConfigError(Problem(config.at("onnx"), str(error))) from None


def _stop_on(problems: list[Problem]) -> None:
    if problems:
        raise ConfigError(*problems)


def _literal(config: Config) -> Network:
    builder = config.settings.builder.model_copy(update={"recognize": False})
    return import_network(
        replace(config, settings=config.settings.model_copy(update={"builder": builder, "overrides": ()}))
    )[1]


def _import(config: Config) -> tuple[Config, Network]:
    settings, domain = config.settings, Domain(config.profiles)
    problems = Problems()
    custom = custom_ops(config, OPS, problems)
    file = read_model(config.file(settings.onnx or "", "onnx"), custom)
    declared, wanted = settled_inputs(file, config, domain, problems), list(chosen_outputs(file, config, problems))
    _stop_on(problems)
    inputs = {name: Spec(given.dtype, given.shape) for name, given in declared.items()}
    near_misses = join_pieces(file) if settings.builder.recognize else []

    values = {value.name or "": value for value in (*file.model.graph.inputs, *file.model.graph.outputs)}
    sources = {name: Tensor(spec.typed(widened(spec.dtype)), Depends.DATA) for name, spec in inputs.items()}
    tracer = Tracer(file, domain, custom)
    tracer.tensors |= {values[name]: tensor for name, tensor in sources.items()}
    tracer.trace(file.model.graph, [values[name] for name in wanted])
    for node, misfit in tracer.misfits:
        message = f"in {file.path.name}, {misfit}" + SIZE_HINT * (
            bool(config.dims) and not isinstance(misfit, Unsupported)
        )
        problems.append(Problem(config.at("onnx"), message, node.name or ""))
    _stop_on(problems)
    if lost := [name for name in wanted if values[name] not in tracer.tensors and values[name].const_value is None]:
        raise InputError(f"in {file.path}, no node makes the output '{lost[0]}'")
    results = {name: tensor for name in wanted if (tensor := tracer.tensor(values[name]))}
    for name, result in results.items():
        if frozen := frozen_batch_in(values[name], result.spec, domain):
            raise InputError(f"in {file.path.name}, {frozen}{SIZE_HINT}")

    graph = Graph(sources, results, domain)
    if settings.builder.recognize:
        recognize(graph)
    translator = Translator(graph, config, problems)
    translator.translate()
    _stop_on(problems)
    outputs = {name: output_spec(values[name], translator.specs[name], config, problems) for name in wanted}
    _stop_on(problems)
    constants = translator.constants
    specs = {name: tensor.spec for name, tensor in constants.items()}
    weights = Weights(file.path, specs, lambda name: value_of(constants[name]), file.data_files)
    origin = Origin(file.path, [*near_misses, *graph.near_misses], functools.partial(_literal, config))
    network = Network(
        config.name, domain, inputs, outputs, translator.nodes, translator.specs, weights, settings.builder.tf32, origin
    )
    return replace(config, inputs=declared), network
