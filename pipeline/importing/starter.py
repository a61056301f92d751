"""What `init` can tell about a file: ranges for its dims, and the values that its integer inputs take."""

from collections.abc import Iterator, Mapping

from pipeline.dims import Shape, Size, names
from pipeline.graph.network import WEIGHT, Network

Ranges = dict[str, int | dict[str, int]]
_BATCH = {"min": 1, "opt": 8, "max": 32}
_FROZEN_BATCHES = (1, 2, 3, 4, 8, 16, 32, 64)
# For the other dims, from the widest to the narrowest.
_SIDES: tuple[int | dict[str, int], ...] = (
    {"min": 224, "opt": 512, "max": 800, "multiple_of": 32},
    {"min": 224, "opt": 448, "max": 896, "multiple_of": 224},
    *(224, 256, 384, 512),
)
# Three tokens are the shortest text. On fewer, fp16 is too noisy to verify.
_LENGTHS: tuple[int | dict[str, int], ...] = (
    *({"min": low, "opt": high // 4, "max": high} for low in (3, 8) for high in (512, 128, 64, 32)),
    {"min": 64, "opt": 128, "max": 512, "multiple_of": 64},
    {"min": 4000, "opt": 16000, "max": 64000},
    *(16, 8),
)


def guesses(shapes: Mapping[str, Shape]) -> Iterator[Ranges]:
    """Ranges to try in turn. The last ones fix the batch, for an export that froze it inside the model."""
    leading = names(*next((shape[:1] for shape in shapes.values() if shape), ()))
    others = sorted(names(*(size for shape in shapes.values() for size in shape)) - leading)
    sides = names(*(size for shape in shapes.values() if len(shape) == 4 for size in shape[2:]))
    for frozen in (None, *_FROZEN_BATCHES) if leading else (None,):
        batch = frozen or (_BATCH | {"opt": 1, "max": 4} if sides else _BATCH)
        for index in range(max([len(_SIDES if name in sides else _LENGTHS) for name in others], default=1)):
            ranges = {
                name: _SIDES[min(index, len(_SIDES) - 1)] if name in sides else _LENGTHS[index] for name in others
            }
            yield {**dict.fromkeys(sorted(leading), batch), **ranges}


def table_sizes(network: Network) -> dict[str, int]:
    """For each integer input that indexes a table, such as token ids, the number of rows."""
    source = {name: name for name in network.inputs}
    rows: dict[str, Size] = {}
    for node in network.nodes:
        first, second = [*node.inputs.values(), "", ""][:2]
        if node.op.op in ("reshape", "Cast") and first in source:
            source[node.outputs[0]] = source[first]
        elif node.op.op == "Gather" and first.startswith(WEIGHT) and second in source:
            count = network.tensors[first].shape[getattr(node.op, "attrs", {}).get("axis", 0)]
            rows[source[second]] = min(count, rows.get(source[second], count))  # type: ignore[type-var]
    return {name: count for name, count in rows.items() if isinstance(count, int)}
