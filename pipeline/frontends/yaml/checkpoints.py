"""Lets a checkpoint be read under timm's names, which the shipped configs use, whatever saved it."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from pipeline.frontends.yaml.weights import Weights

_WRAPPERS = re.compile(r"^(?:(?:module|_orig_mod|model|timm_model)\.)+|(?<=\.)_orig_mod\.")
"""DataParallel, torch.compile, Lightning and transformers add these to the names of a model that they wrap."""
_PART = re.compile(r"\[([qkv])[a-z]*\]")
"""A rule marks a weight as one of the three parts of `qkv` by writing `[q]`, `[query]` and so on for `qkv`."""

Rules = Mapping[str, str | Callable[[re.Match[str]], str]]


@dataclass(frozen=True)
class Naming:
    """One library's names for the weights of one family of models."""

    family: str
    library: str
    mark: str
    """A pattern for a whole name that only this library gives to this family."""
    rules: Rules
    """Substitutions that lead to timm's names. All of them are applied, in order."""

    def timm_name(self, name: str) -> tuple[str, int | None]:
        """Returns timm's name for a weight and, if the weight is one of the three parts of `qkv`, that part's index."""
        for pattern, replacement in self.rules.items():
            name = re.sub(pattern, replacement, name, count=1)
        part = _PART.search(name)
        return _PART.sub("qkv", name), "qkv".index(part[1]) if part else None


# transformers has two spellings: that of its files, and that of its modules.
_TRANSFORMERS_BLOCK: Rules = {
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.(?:self|attention)\.(query|key|value)\.": r".attn.[\1].",
    r"\.attention\.([qkv])_proj\.": r".attn.[\1].",
    r"\.attention\.(output\.dense|o_proj)\.": ".attn.proj.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
    r"^embeddings\.patch_embeddings\.projection\.": "patch_embed.proj.",
    r"^layernorm\.": "norm.",
}
_TORCHVISION_MLP: Rules = {r"\.mlp\.(0|linear_1)\.": ".mlp.fc1.", r"\.mlp\.(3|linear_2)\.": ".mlp.fc2."}
# The others end a stage with its patch merging, and timm starts the next stage with it.
_LATER_DOWNSAMPLE: Rules = {r"^layers\.(\d+)\.downsample\.": lambda match: f"layers.{int(match[1]) + 1}.downsample."}
_SWIN_HEAD: Rules = {r"^(head|classifier)\.(?=weight|bias)": "head.fc."}
_SWIN_TABLE = r"layers\.0\.blocks\.0\.attn\.relative_position_bias_table"

_TRANSFORMERS_SWIN = Naming(
    "swin",
    "transformers",
    r"(swin\.)?encoder\.layers\.0\.blocks\.0\.attention\.\w+\.relative_position_bias_table",
    {
        r"^(swin\.)?(encoder\.)?": "",
        r"^embeddings\.norm\.": "patch_embed.norm.",
        r"\.attention\.\w+\.(?=relative_position_bias_table)": ".attn.",
        **_TRANSFORMERS_BLOCK,
        **_LATER_DOWNSAMPLE,
        **_SWIN_HEAD,
    },
)
timm_name = _TRANSFORMERS_SWIN.timm_name
MICROSOFT_SWIN = Naming(
    "swin", "Microsoft", r"layers\.0\.downsample\.reduction\.weight", {**_LATER_DOWNSAMPLE, **_SWIN_HEAD}
)

NAMINGS = (
    _TRANSFORMERS_SWIN,
    Naming(
        "swin",
        "torchvision",
        r"features\.1\.0\.attn\.relative_position_bias_table",
        {
            r"^features\.0\.0\.": "patch_embed.proj.",
            r"^features\.0\.2\.": "patch_embed.norm.",
            r"^features\.(\d+)\.(?=norm|reduction)": lambda match: f"layers.{int(match[1]) // 2}.downsample.",
            r"^features\.(\d*[13579])\.": lambda match: f"layers.{int(match[1]) // 2}.blocks.",
            **_TORCHVISION_MLP,
            **_SWIN_HEAD,
        },
    ),
    MICROSOFT_SWIN,
    Naming("swin", "timm", _SWIN_TABLE, {}),
    Naming(
        "vit",
        "transformers",
        r"(vit\.)?embeddings\.cls_token",
        {
            r"^vit\.": "",
            r"^(encoder\.layer|layers)\.": "blocks.",
            r"^embeddings\.cls_token": "cls_token",
            r"^embeddings\.position_embeddings": "pos_embed",
            r"^classifier\.": "head.",
            **_TRANSFORMERS_BLOCK,
        },
    ),
    Naming(
        "vit",
        "torchvision",
        r"encoder\.pos_embedding",
        {
            r"^class_token": "cls_token",
            r"^conv_proj\.": "patch_embed.proj.",
            r"^encoder\.pos_embedding": "pos_embed",
            r"^encoder\.layers\.encoder_layer_": "blocks.",
            r"\.ln_(\d)\.": r".norm\1.",
            r"\.self_attention\.in_proj_": ".attn.qkv.",
            r"\.self_attention\.out_proj\.": ".attn.proj.",
            r"^encoder\.ln\.": "norm.",
            r"^heads\.head\.": "head.",
            **_TORCHVISION_MLP,
        },
    ),
    Naming("vit", "timm", "cls_token", {}),
    Naming(
        "resnet",
        "transformers",
        r"(resnet\.)?embedder\.embedder\.convolution\.weight",
        {
            r"^resnet\.": "",
            r"^embedder\.embedder\.convolution\.": "conv1.",
            r"^embedder\.embedder\.normalization\.": "bn1.",
            r"^encoder\.stages\.(\d+)\.layers\.": lambda match: f"layer{int(match[1]) + 1}.",
            r"\.shortcut\.convolution\.": ".downsample.0.",
            r"\.shortcut\.normalization\.": ".downsample.1.",
            r"\.layer\.(\d)\.convolution\.": lambda match: f".conv{int(match[1]) + 1}.",
            r"\.layer\.(\d)\.normalization\.": lambda match: f".bn{int(match[1]) + 1}.",
            r"^classifier\.1\.": "fc.",
        },
    ),
    Naming("resnet", "timm or torchvision", r"layer1\.0\.bn1\.running_mean", {}),
)


def naming_of(weights: Weights) -> Naming | None:
    """Returns the family and the library that a checkpoint's keys point to."""
    names = [_WRAPPERS.sub("", key) for key in weights.stored_specs]
    return next((naming for naming in NAMINGS if any(re.fullmatch(naming.mark, name) for name in names)), None)


def with_timm_names(weights: Weights, asked: Collection[str] = ()) -> Weights:
    """Adds aliases for a checkpoint's keys: each without its wrappers' prefixes, and timm's name for it.

    Microsoft's Swin and timm's use some names for different tensors. timm's meaning wins, unless `asked`, the names in
    the config, shows that the config was written for Microsoft's.
    """
    naming = naming_of(weights)
    if naming is MICROSOFT_SWIN and any("layers.0.downsample." in name for name in asked):
        naming = None
    unwrapped = {key: _WRAPPERS.sub("", key) for key in weights.stored_specs}
    if len(set(unwrapped.values())) < len(unwrapped):  # the prefixes tell several models apart
        return weights
    aliases = {name: [key] for key, name in unwrapped.items() if name != key}
    found: dict[str, dict[int | None, str]] = defaultdict(dict)
    for key, name in unwrapped.items():
        alias, part = naming.timm_name(name) if naming else (name, None)
        found[alias][part] = key
    for alias, keys in found.items():
        specs = {weights.stored_specs[key] for key in keys.values()}
        if keys.keys() == {None} and keys[None] != alias:
            aliases[alias] = [keys[None]]
        elif keys.keys() == {0, 1, 2} and len(specs) == 1 and specs.pop().rank:
            aliases[alias] = [keys[part] for part in range(3)]
    return replace(weights, aliases=aliases)
