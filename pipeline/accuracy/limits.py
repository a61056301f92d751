"""Sets how far each tensor may be from the float32 reference, from the least exact op that feeds it."""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline.config.schema import FLOAT_PRECISIONS, Verify
from pipeline.ir.network import Network


class _Defaults(NamedTuple):
    relative_error: float
    element_error: float
    top1: float


DEFAULTS = {
    "fp32": _Defaults(1e-4, 0.004, 1.0),
    "fp16": _Defaults(0.01, 0.16, 0.995),
    "bf16": _Defaults(0.08, 0.5, 0.98),
    "int8": _Defaults(0.12, 2, 0.95),
    "fp8": _Defaults(0.12, 2, 0.95),
}
_RESOLUTIONS = {"float16": 2.0**-11, "bfloat16": 2.0**-8}
TAIL_ALLOWANCE = 64
FLOAT32_NOISE = 1e-5
"""Two float32 computations that add in different orders differ by up to this share of a value."""


@dataclass(frozen=True)
class Limits:
    relative_error: float
    element_error: float
    cosine: float
    top1: float
    resolution: float = FLOAT32_NOISE
    """The relative error that storing the tensor in its own type causes."""
    rounded: bool = False
    """Whether int8 values come from rounding, and so need not be equal."""
    tail_allowance: float = 0
    """An element's error may reach this multiple of the 99.9th percentile, where that exceeds `element_error`.

    Some networks amplify rounding at a few tokens, which gives the errors a long tail. A fault stands apart from it.
    """


def limits_of(precisions: frozenset[str], dtype: str, settings: Verify) -> Limits:
    """Returns the limits for a tensor of this type that ops in these precisions have fed."""
    default = max(DEFAULTS[precision] for precision in {*precisions, FLOAT_PRECISIONS.get(dtype, "fp32")})
    error = default.relative_error if settings.relative_error is None else settings.relative_error
    element = default.element_error * max(error / default.relative_error, 1)
    return Limits(
        error,
        element if settings.element_error is None else settings.element_error,
        max(1 - max(error, 1e-6) ** 2, -1) if settings.cosine is None else settings.cosine,
        default.top1 if settings.top1 is None else settings.top1,
        _RESOLUTIONS.get(dtype, FLOAT32_NOISE),
        "int8" in precisions,
        TAIL_ALLOWANCE if settings.element_error is None else 0,
    )


def feeding_precisions(lowered: Network) -> dict[str, frozenset[str]]:
    """Returns, for each op's result, the precisions of all the ops that it depends on."""
    fed: dict[str, frozenset[str]] = {}
    for node in lowered.nodes:
        own = frozenset(part.precision for part in (node, *node.parts) if node.floating or node.op.eight_bit)
        fed |= dict.fromkeys(node.result_names, own.union(*(fed.get(name, ()) for name in node.input_names)))
    return fed


def limits_for(lowered: Network, settings: Verify) -> dict[str, Limits]:
    """Returns the limits of each op's result in a lowered network, the outputs among them."""
    fed = feeding_precisions(lowered)
    return {name: limits_of(precisions, lowered.tensors[name].dtype, settings) for name, precisions in fed.items()}
