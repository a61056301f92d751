"""Finds the tensors of a weights file that no op reads, which usually means that the config describes another model."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from pipeline.frontends.yaml.weights import Weights

BUFFERS = ("relative_position_index", "relative_coords_table", "attn_mask", "position_ids", "num_batches_tracked")
"""Checkpoints store these, but they follow from the architecture or only count training steps."""
MAX_GROUPS = 12


def unused_keys(weights: Weights, read: Collection[str], ignored: Sequence[str]) -> list[str]:
    """Returns the file's keys that are neither read nor ignored. Names and globs may use the aliases of the keys."""
    named = {*read, *(name for pattern in ignored for name in fnmatch.filter(weights.specs, pattern))}
    covered = {key for name in named for key in weights.keys_of(name)}
    return [key for key in weights.stored_specs if key not in covered and key.rpartition(".")[2] not in BUFFERS]


def _prefixes(key: str) -> Iterator[str]:
    return (key[: dot.end()] for dot in re.finditer(r"\.", key))


def _natural(text: str) -> list[tuple[int, str]]:
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", text)]


def _groups(unused: Iterable[str], read: Iterable[str]) -> list[list[tuple[str, int]]]:
    """Gives each key the widest glob that matches nothing that is read, and joins globs that differ in numbers."""
    shared = {prefix for key in read for prefix in _prefixes(key)}
    counts: dict[str, int] = defaultdict(int)
    for key in unused:
        counts[next((f"{prefix}*" for prefix in _prefixes(key) if prefix not in shared), key)] += 1
    groups = defaultdict(list)
    for glob in sorted(counts, key=_natural):
        groups[re.sub(r"\d+", "0", glob)].append((glob, counts[glob]))
    return list(groups.values())


def describe_unused(weights: Weights, unused: Sequence[str], read: Collection[str], hints: Sequence[str]) -> str:
    """Returns the error message, which lists the keys in groups and gives the fix."""
    assert weights.path
    groups = _groups(unused, [key for name in read for key in weights.keys_of(name)])
    lines = [f"no op reads {len(unused)} of the {len(weights.stored_specs)} tensors in {weights.path.name}:"]
    for group in groups[:MAX_GROUPS]:
        span = group[0][0] if len(group) == 1 else f"{group[0][0]} to {group[-1][0]}"
        lines.append(f"  {span} ({sum(count for _, count in group)})")
    if len(groups) > MAX_GROUPS:
        lines.append(f"  and {len(groups) - MAX_GROUPS} more groups")
    lines += hints[:3]
    if any("lora_" in key for key in unused):
        lines.append("Merge the LoRA adapter into the weights before you save them.")
    lines.append(
        "The engine would differ from the model that was saved. Check the config's depths and ops against it. "
        f"To leave tensors out on purpose, list them, as in `ignore_weights: ['{groups[0][0][0]}']`"
    )
    return "\n".join(lines)
