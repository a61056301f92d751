"""Checks each custom kernel alone, on the operands that it gets inside the engine.

At the network's outputs, a few wrong values may have been averaged away, or hidden by the error of 8-bit ops.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from pipeline.accuracy.cpu import CpuModel
from pipeline.accuracy.footprint import Start
from pipeline.accuracy.limits import limits_for
from pipeline.accuracy.metrics import Comparison, compare
from pipeline.config.schema import Verify
from pipeline.ir import Arrays, Network, Node, Spec
from pipeline.ops.custom import CustomOp

MAX_TAPPED_BYTES = 1 << 30
"""At a shape where the operands and results take more than this, only the network's outputs are checked."""


def _distinct_kernels(source: Network, lowered: Network) -> list[Node]:
    """Returns one op for each way in which a custom kernel is launched, unless the outputs already show it alone."""
    plugins = {node.name for node in lowered.nodes if node.kernel}
    found: dict[str, Node] = {}
    for node in source.nodes:
        if isinstance(node.op, CustomOp) and node.op.has_reference and node.name in plugins:
            first = all(name in source.inputs for name in node.input_names)
            if not (first and source.outputs.keys() >= {*node.result_names}):
                found.setdefault(repr((node.op.op, node.op, source.context(node))), node)
    return list(found.values())


class KernelCheck:
    """Reads each custom kernel's operands and results out of an engine, and compares them with its reference."""

    def __init__(self, source: Network, lower: Callable[[Network], Network], start: Start, settings: Verify) -> None:
        """`lower` lowers a part of `source` as the whole was lowered, and `start` builds an engine of one."""
        self._taps: dict[str, Spec] = {}
        self._alone = []
        for node in _distinct_kernels(source, lower(source)):
            computed = {name: source.tensors[name] for name in node.input_names if name not in source.inputs}
            results = {name: source.tensors[name] for name in node.result_names}
            self._taps |= computed | results
            alone = lower(replace(source, inputs={**source.inputs, **computed}, outputs=results, nodes=[node]))
            self._alone.append((node, CpuModel(alone), limits_for(alone, settings)))
        self._engine = start(source.yielding(self._taps)) if self._taps else None

    def __call__(self, dims: Mapping[str, int], inputs: Arrays) -> Iterator[tuple[Node, Comparison]]:
        if self._engine is None or sum(spec.nbytes(dims) for spec in self._taps.values()) > MAX_TAPPED_BYTES:
            return
        tensors = {**inputs, **self._engine(**inputs)}
        for node, model, limits in self._alone:
            for name, expected in model(**{name: tensors[name] for name in model.network.inputs}).items():
                yield node, compare(tensors[name], expected, limits[name])
