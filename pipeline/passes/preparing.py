"""The passes that turn what either front end made into the network that is lowered and verified."""

import functools
from dataclasses import replace

from pipeline.base.errors import Problem
from pipeline.config.load import Config
from pipeline.ir import Network
from pipeline.ops.onnx.base import OnnxOp
from pipeline.passes.choices import choose
from pipeline.passes.coordinates import keep_coordinates_wide
from pipeline.passes.integers import keep_integers_wide
from pipeline.passes.quantized import keep_quantized_parts
from pipeline.passes.recognition import read_single_nodes, recognize_patterns
from pipeline.passes.reshapes import drop_reshapes


def _translated(network: Network) -> Network:
    return drop_reshapes(read_single_nodes(keep_quantized_parts(network)))


def _literal(network: Network, config: Config) -> Network:
    return choose(_translated(network), config, [])  # an override may name an op that only recognition makes


def prepare(network: Network, config: Config, problems: list[Problem]) -> Network:
    """Adds the config's mistakes to `problems`. With any, the network is only fit for finding more."""
    imported = network.nodes
    if not problems and (network.onnx or any(isinstance(node.op, OnnxOp) for node in network.nodes)):
        network = network.yielding(network.outputs)
        literal = functools.partial(_literal, network, config)
        network = recognize_patterns(network) if config.settings.builder.recognize else network
        network = replace(_translated(network), literal=literal)
    network = choose(network, config, problems, imported)
    if problems:
        return network
    return keep_coordinates_wide(keep_integers_wide(network.yielding(network.outputs), config.inputs))
