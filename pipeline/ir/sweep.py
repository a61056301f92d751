"""The batch sizes at which a network is tuned and profiled."""

import math

from pipeline.base.dims import names
from pipeline.ir.network import Network

MAX_DOUBLINGS = 10


def sweep_of(network: Network) -> list[dict[str, int]]:
    """Returns the opt dims at each profile's min, opt and max batch and at doublings between, if the batch varies."""
    typical = next(network.domain.cases(["opt"])).dims
    leading = {"batch"} & typical.keys() or names(*next(iter(network.inputs.values())).shape[:1])
    if len(leading) != 1:
        return []
    (dim,) = leading
    sizes = set()
    for profile in network.domain.profiles:
        span, others = profile[dim], [(profile[name], value) for name, value in typical.items() if name != dim]
        if all(other.min <= value <= other.max and value % other.multiple_of == 0 for other, value in others):
            doublings = [size for power in range(40) if span.min < (size := span.multiple_of << power) < span.max]
            sizes |= {span.min, span.opt, span.max, *doublings[:: math.ceil(len(doublings) / MAX_DOUBLINGS) or 1]}
    return [typical | {dim: size} for size in sorted(sizes)] if len(sizes) > 1 else []


def between_cases(network: Network) -> list[dict[str, int]]:
    """Returns the dims of the sweep that are not a profile's min, opt or max."""
    named = [case.dims for case in network.domain.cases()]
    return [dims for dims in sweep_of(network) if dims not in named]


def tuning_shapes(network: Network) -> list[dict[str, int]]:
    """Returns the dims of each profile's min, opt and max, and then the rest of the sweep."""
    return [*(case.dims for case in network.domain.cases()), *between_cases(network)]
