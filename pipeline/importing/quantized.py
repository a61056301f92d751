"""Keeps the Q/DQ pairs of a model that is already quantised, and finds the steps that belong with them."""

from collections.abc import Mapping

import numpy as np

from pipeline.importing.arithmetic import value_of
from pipeline.importing.native import PRODUCTS, symmetric
from pipeline.importing.steps import Depends, Graph, Step, Tensor, derived, upstream
from pipeline.specs import Spec

PAIR = "QuantizeDequantize"
_MOVES = ("Reshape", "Transpose")
_EPILOGUES = ("Add", "Mul", "Relu", "Clip", "BatchNormalization")


def _parameters(step: Step, stored: Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    """The scale and the zero point, if they are constants for the tensor or for its channels."""
    if not all(tensor.constant for tensor in step.inputs[1:]) or step.attrs.get("block_size"):
        return None
    scale, zero = value_of(step.inputs[1]), step.operand(2)
    zeros = value_of(zero) if zero else np.zeros(scale.shape, stored.spec.dtype)
    return (scale.reshape(()), zeros.reshape(())) if scale.size == 1 else (scale, zeros)


def _axis(step: Step) -> int:
    return step.attrs.get("axis", 1) % max(step.x.spec.rank, 1)


def paired(step: Step) -> Tensor | None:
    """For a DequantizeLinear, the result of one step that does the work of the pair. None leaves it as it is.

    A stored weight is turned to floats, which the pair turns back exactly.
    """
    stored = step.x
    if not (parameters := _parameters(step, stored)):
        return None
    scale, zero = parameters
    moves = []
    while not scale.ndim and stored.step and stored.step.kind in _MOVES:
        moves.append(stored.step)
        stored = stored.step.x
    quantize = stored.step if stored.step and stored.step.kind == "QuantizeLinear" else None
    if quantize and (theirs := _parameters(quantize, stored)) and all(map(np.array_equal, parameters, theirs)):
        if not (symmetric(zero) or zero.dtype.kind in "iu") or (scale.ndim and _axis(quantize) != _axis(step)):
            return None
        x, sources = quantize.x, [*step.sources, *quantize.sources]
    elif stored.constant and symmetric(zero):
        floats = step.result
        x, sources, moves = derived(floats.shape, lambda: value_of(floats)), list(step.sources), []
    else:
        return None
    constants = [Tensor(Spec(array.dtype.name, array.shape), Depends.NOTHING, values=array) for array in parameters]
    pair = Step(step.name, PAIR, [x, *constants], {"axis": _axis(step)} if scale.ndim else {}, sources=sources)
    # Even on a weight it is not a constant, so that it is not folded away.
    pair.outputs = [result := Tensor(x.spec, Depends.DATA, pair)]
    for move in reversed(moves):  # those between the two now move floats
        again = Step(move.name, move.kind, [result], move.attrs, sources=move.sources)
        again.outputs = [result := Tensor(x.spec.shaped(*move.result.shape), Depends.DATA, again)]
    return result


def quantized_steps(graph: Graph) -> Mapping[Step, str]:
    """The pairs, the steps that read them, and those that TensorRT fuses into a layer before a pair.

    Each has the precision that it is reported in.
    """
    found: dict[Step, str] = {}
    rounded: dict[Tensor, str] = {}
    steps = upstream(graph.outputs.values(), lambda tensor: tensor.known)
    for step in steps:
        if step.kind in (PAIR, "QuantizeLinear", "DequantizeLinear"):
            types = [tensor.spec.dtype for tensor in (*step.inputs, step.result)]
            found[step] = rounded[step.result] = "fp8" if "float8_e4m3fn" in types else "int8"
        elif bits := [rounded[tensor] for tensor in step.inputs if tensor in rounded]:
            found[step] = "fp32" if step.kind in PRODUCTS and len(bits) < 2 else bits[0]
            rounded |= {step.result: bits[0]} if step.kind in _MOVES else {}
    for step in reversed(steps):
        user = step.result.user
        if step.kind in _EPILOGUES and user in found and user and user.kind in (PAIR, "QuantizeLinear", *_EPILOGUES):
            found.setdefault(step, found[user])
    return found
