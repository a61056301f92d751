"""Gives each node the precision and the implementation that the config asks for."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from pipeline.base.errors import Problem, suggest
from pipeline.config.load import Config
from pipeline.config.schema import Choice
from pipeline.ir import Depends, Network, Node, ShapeError, Tensor
from pipeline.ops import built_in_ops


def _matching_overrides(
    config: Config, labels: Sequence[Mapping[str, Sequence[str]]], others: Collection[str], problems: list[Problem]
) -> dict[str, list[Choice]]:
    """Returns the overrides that match each node, the most specific first.

    Each of `labels` maps what a pattern can match to the nodes that it stands for, and an earlier one wins. A pattern
    is a mistake if it matches none of these, and none of `others`.
    """
    matches: dict[str, list[Choice]] = defaultdict(list)
    # A pattern with more literal characters is more specific. Between equals, the later wins.
    ranked = sorted(enumerate(config.settings.overrides), key=lambda item: (_literals(item[1].match), item[0]))
    unused = dict(ranked)
    for names in labels:
        for index, override in reversed(ranked):
            for label in [override.match] if override.match in names else fnmatch.filter(names, override.match):
                unused.pop(index, None)
                for name in names[label]:
                    matches[name].append(override)
    for index, override in unused.items():
        if not fnmatch.filter(others, override.match):
            hint = suggest(override.match, [label for names in reversed(labels) for label in names])
            where = config.at("overrides", index, "match")
            problems.append(Problem(where, f"'{override.match}' matches no op; {hint}"))
    return matches


def _labels(network: Network, imported: Sequence[Node]) -> list[dict[str, list[str]]]:
    """Returns the nodes by the names of their sources and, for an ONNX file, by their types.

    A type that is left only inside other ops, as a folded BatchNormalization is, stands for those ops. So does the
    name of the built-in op that it would have been on its own.
    """
    by_name, by_type, inside = defaultdict(list), defaultdict(list), defaultdict(list)
    types = {source: node.onnx_type for node in imported if node.onnx_type for source in node.sources}
    for node in network.nodes:
        for name in {node.name, *node.sources}:
            by_name[name].append(node.name)
        for kind in {node.op.op, node.onnx_type or node.op.op} if network.onnx else ():
            by_type[kind].append(node.name)
        for kind in {types[source] for source in node.sources if source in types}:
            for label in [kind, *(op.op for op in built_in_ops().values() if kind in op.onnx)]:
                inside[label].append(node.name)
    return [by_name, inside | by_type]


def choose(network: Network, config: Config, problems: list[Problem], imported: Sequence[Node] = ()) -> Network:
    """Takes the first choice among the op's own key, `overrides`, the blocks around it and the model's.

    `imported` holds the nodes as they were before recognition.
    """
    gone = [*config.broken, *(op.name for op in config.ops)]
    matches = _matching_overrides(config, _labels(network, imported), gone, problems)
    precisions: dict[Tensor, str] = {}
    positions: set[Tensor] = set()
    nodes = []
    for node in network.nodes:
        own, inherited = node.asked
        levels = [level for level in (own, *matches.get(node.name, ()), inherited) if level]
        asked = {
            "precision": next((level.precision for level in levels if level.precision), None),
            "impl": next((level.impl for level in levels if level.impl), None),
        }
        remark = node.remark or node.op.needs_float32
        # What depends only on the dims is a position or a mask until a learned layer. 16 bits cannot count past 2048.
        if node.result.depends == Depends.DIMS and not (node.op.gemm and node.y.constant):  # noqa: SIM102
            if all(tensor.known or tensor in positions for tensor in node.inputs.values()):
                positions.update(node.outputs)
                remark = remark or "it computes positions or masks from the dims"
        default: str = config.settings.precision
        if remark:
            default = "fp32"
        elif node.op.reshapes:
            default = precisions.get(node.x, default)  # or else it would round what it only passes on
        try:
            precision = node.op.precision_for(node, asked["precision"] or default, bool(own and own.precision))
        except ShapeError as error:
            problems.append(Problem(node.at(*error.key), str(error), node.name))
            continue
        precisions |= dict.fromkeys(node.outputs, precision)
        pinned = frozenset(key for key, value in asked.items() if value)
        impl = asked["impl"] or config.settings.impl
        nodes.append(replace(node, precision=precision, impl=impl, pinned=pinned, remark=remark, covers=(node.name,)))
    return replace(network, nodes=nodes)


def _literals(pattern: str) -> int:
    return len(re.sub(r"\*|\?|\[.*?\]", "", pattern))
