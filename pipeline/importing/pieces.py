"""LayerNorm and GELU in pieces, as older opsets have them, become one node each. onnxscript's rewriter finds them.

Only these rules run. The rewriter's default ones would delete a small epsilon.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from pipeline.graph.network import NearMiss
from pipeline.importing.reading import File

Pattern = Callable[..., Any]


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    while value is not None and (node := value.producer()) and node.op_type == "Identity":
        value = node.inputs[0]
    return None if value is None else ir.convenience.get_const_tensor(value)


def _number(value: ir.Value | None) -> float:
    """NaN unless it is one constant number."""
    stored = _constant(value)
    return (
        float(stored.numpy().item()) if stored is not None and stored.size == 1 and len(stored.shape) <= 1 else math.nan
    )


def _is(value: ir.Value, number: float) -> bool:
    """As near as the constant's own type can hold it."""
    stored = _constant(value)
    rounded = stored is not None and _number(value) == float(stored.dtype.numpy().type(number))
    return rounded or math.isclose(_number(value), number, rel_tol=1e-6)


def _over_last_axis(mean: ir.Node) -> bool:
    stored = _constant(mean.inputs[1]) if len(mean.inputs) > 1 else None
    axes = list(mean.attributes.get_ints("axes", ())) if stored is None else stored.numpy().ravel().tolist()
    shape = mean.inputs[0].shape if mean.inputs[0] is not None else None
    return axes in ([-1], [len(shape or ()) - 1]) and mean.attributes.get_int("keepdims", 1) == 1


def _layer_norm_patterns() -> Iterator[Pattern]:
    def variant(squares_by_power: bool) -> Pattern:
        def pattern(op: Any, x: Any, epsilon: Any, weight: Any) -> Any:
            centred = op.Sub(x, op.ReduceMean(x, _allow_other_inputs=True, _outputs=["mean"]))
            square = (
                op.Pow(centred, _allow_other_inputs=True, _outputs=["square"])
                if squares_by_power
                else op.Mul(centred, centred, _outputs=["square"])
            )
            variance = op.ReduceMean(square, _allow_other_inputs=True, _outputs=["variance"])
            return op.Mul(op.Div(centred, op.Sqrt(op.Add(variance, epsilon), _outputs=["anchor"])), weight)

        return pattern

    return map(variant, (True, False))


def _check_layer_norm(mean: Any, square: Any, variance: Any, epsilon: Any, weight: Any, **_: Any) -> str | None:
    if not (_over_last_axis(mean.producer()) and _over_last_axis(variance.producer())):
        return "its means are not both over the last axis"
    if square.producer().op_type == "Pow" and _number(square.producer().inputs[1]) != 2:
        return "its power is not 2"
    if not _number(epsilon) >= 0:
        return "its epsilon is not a constant of 0 or more"
    stored = _constant(weight)
    return None if stored is not None and len(stored.shape) == 1 else "its weight is not a constant vector"


def _gelu_patterns() -> Iterator[Pattern]:
    def variant(scaling: str, halved: str) -> Pattern:
        def pattern(op: Any, x: Any, root: Any, one: Any, half: Any) -> Any:
            gate = op.Add(op.Erf(getattr(op, scaling)(x, root, _outputs=["scaled"]), _outputs=["anchor"]), one)
            if halved == "product":
                return op.Mul(op.Mul(x, gate), half)
            return op.Mul(x, op.Mul(gate, half)) if halved == "gate" else op.Mul(op.Mul(x, half), gate)

        return pattern

    return itertools.starmap(variant, itertools.product(("Div", "Mul"), ("product", "gate", "x")))


def _check_gelu(scaled: Any, root: Any, one: Any, half: Any, **_: Any) -> str | None:
    wanted = math.sqrt(2) if scaled.producer().op_type == "Div" else math.sqrt(0.5)
    fits = _is(root, wanted) and _number(one) == 1 and _number(half) == 0.5
    return None if fits else f"its constants are not {wanted:.7g}, 1 and 0.5"


def _kinds_before(node: ir.Node, distance: int) -> set[str]:
    nodes = {node}
    for _ in range(distance):
        nodes = {far for near in nodes for far in near.predecessors()}
    return {far.op_type for far in nodes}


def _anchors(graph: ir.Graph) -> dict[ir.Node, str]:
    """The nodes that may be the heart of a pattern."""
    found = {}
    for node in graph:
        if node.op_type == "Erf":
            found[node] = "gelu"
        elif node.op_type == "Sqrt" and "Sub" in _kinds_before(node, 4) and "ReduceMean" in _kinds_before(node, 2):
            found[node] = "layer_norm"
    return found


def join_pieces(file: File) -> list[NearMiss]:
    """Changes the file's graph. A new node has the nodes that it stands for in `meta["sources"]`."""
    if not (anchors := _anchors(file.model.graph)):
        return []
    from onnxscript.rewriter import pattern as rewriter

    reasons: dict[ir.Node, str] = {}
    matched: dict[str, Sequence[ir.Node]] = {}

    def rule(pattern: Pattern, check: Callable[..., str | None], build: Pattern) -> Any:
        def condition(context: Any, anchor: Any, **bound: Any) -> bool:
            if reason := check(**bound):
                reasons[anchor.producer()] = reason
            matched["nodes"] = [anchor.producer(), *context.nodes]
            return reason is None

        def replacement(op: Any, **bound: Any) -> Any:
            result = build(op, **bound)
            node, parts = result.producer(), matched["nodes"]
            node.name = parts[0].name
            node.meta["sources"] = [(node.name, node.op_type), *((part.name, part.op_type) for part in parts)]
            del anchors[parts[0]]
            return result

        return rewriter.RewriteRule(pattern, replacement, condition)

    def layer_norm(op: Any, x: Any, weight: Any, epsilon: Any, **_: Any) -> Any:
        return op.LayerNormalization(x, weight, axis=-1, epsilon=_number(epsilon))

    rules = []
    if "layer_norm" in anchors.values():
        rules += [rule(pattern, _check_layer_norm, layer_norm) for pattern in _layer_norm_patterns()]
    if "gelu" in anchors.values():
        rules += [rule(pattern, _check_gelu, lambda op, x, **_: op.Gelu(x)) for pattern in _gelu_patterns()]
    rewriter.RewriteRuleSet(rules, commute=True).apply_to_model(file.model)
    otherwise = "its nodes are wired another way, or a result inside it is used elsewhere"
    return [NearMiss(pattern, node.name or "", reasons.get(node, otherwise)) for node, pattern in anchors.items()]
