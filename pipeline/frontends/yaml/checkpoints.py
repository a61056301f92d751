"""Gives the weights of a Swin checkpoint from transformers or torchvision timm's names, which the configs use."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from pipeline.frontends.yaml.weights import Weights

_TABLE = "attn.relative_position_bias_table"
# Each pattern matches the start of a name. transformers has two spellings: that of its files, and that of its modules.
_OUTER = {
    r"embeddings\.patch_embeddings\.projection\.": "patch_embed.proj.",
    r"embeddings\.norm\.": "patch_embed.norm.",
    r"layernorm\.": "norm.",
    r"classifier\.": "head.fc.",
    r"features\.0\.0\.": "patch_embed.proj.",
    r"features\.0\.2\.": "patch_embed.norm.",
    r"head\.(?=weight|bias)": "head.fc.",
}
_INNER = {
    r"layernorm_before\.": "norm1.",
    r"layernorm_after\.": "norm2.",
    r"attention\.(self|relative_position_bias)\.relative_position_bias_table": _TABLE,
    r"attention\.(output\.dense|o_proj)\.": "attn.proj.",
    r"(intermediate\.dense|mlp\.0)\.": "mlp.fc1.",
    r"(output\.dense|mlp\.3)\.": "mlp.fc2.",
}
_PROJECTION = re.compile(r"attention\.(?:self\.(q)uery|self\.(k)ey|self\.(v)alue|([qkv])_proj)\.")
_MARKS = re.compile(
    r"(features\.1\.0\.attn|(swin\.)?encoder\.layers\.0\.blocks\.0\.attention\.\w+)\.relative_position_bias_table"
)


def _renamed(name: str, table: dict[str, str]) -> str:
    for pattern, replacement in table.items():
        if match := re.match(pattern, name):
            return replacement + name[match.end() :]
    return name


def timm_name(name: str) -> tuple[str, int | None]:
    """Returns timm's name for a weight and, if the weight is one of the three parts of `qkv`, that part's index."""
    name = name.removeprefix("swin.")
    if match := re.fullmatch(r"encoder\.layers\.(\d+)\.downsample\.(.+)", name):  # timm starts the next stage with it
        return f"layers.{int(match[1]) + 1}.downsample.{match[2]}", None
    if match := re.fullmatch(r"features\.(\d+)\.((?:norm|reduction)\..+)", name):
        return f"layers.{int(match[1]) // 2}.downsample.{match[2]}", None
    if match := re.fullmatch(r"encoder\.layers\.(\d+)\.blocks\.(\d+)\.(.+)", name):
        stage = int(match[1])
    elif match := re.fullmatch(r"features\.(\d*[13579])\.(\d+)\.(.+)", name):
        stage = int(match[1]) // 2
    else:
        return _renamed(name, _OUTER), None
    block, rest = f"layers.{stage}.blocks.{match[2]}.", match[3]
    if part := _PROJECTION.match(rest):
        return f"{block}attn.qkv.{rest[part.end() :]}", "qkv".index(part[part.lastindex or 0])
    return block + _renamed(rest, _INNER), None


def with_timm_names(weights: Weights) -> Weights:
    """Adds timm's names to a Swin checkpoint as aliases of its own. Any other file is returned as it is."""
    if not any(map(_MARKS.fullmatch, weights.specs)):
        return weights
    found: dict[str, dict[int | None, str]] = defaultdict(dict)
    for name in weights.specs:
        alias, part = timm_name(name)
        found[alias][part] = name
    specs, parts = dict(weights.specs), {}
    for alias, names in found.items():
        first = weights.specs[next(iter(names.values()))]
        if alias in specs or any(weights.specs[name] != first for name in names.values()):
            continue
        if names.keys() == {None}:
            specs[alias], parts[alias] = first, [names[None]]
        elif names.keys() == {0, 1, 2} and first.rank:
            specs[alias] = first.shaped(3 * first.shape[0], *first.shape[1:])
            parts[alias] = [names[n] for n in range(3)]

    def stored(name: str) -> np.ndarray:
        arrays = [weights.stored(part) for part in parts.get(name, [name])]
        return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]

    return replace(weights, specs=specs, stored=stored, aliases=parts)
