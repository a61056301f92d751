"""Turns a config file into typed parts, going on past mistakes so that all of them are found at once."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.base.dims import Dim, Size
from pipeline.base.errors import ConfigError, Problem, Where, suggest
from pipeline.config.blocks import Expander, FlatOp
from pipeline.config.fields import M, Model, Name, parse
from pipeline.config.layers import read_layers, resolve_path
from pipeline.config.schema import Block, ImportedInput, ImportedOutput, Input, Names, Output, Range, Settings
from pipeline.config.templates import Filler
from pipeline.config.tree import Map, Seq, locate

KEYS = (*Settings.model_fields, *Names.model_fields, "extends", "inputs", "blocks", "custom_ops", "ops", "outputs")


class _InputName(Model):
    name: Name


@dataclass(frozen=True)
class Config:
    """A loaded config, with its expressions evaluated and its blocks expanded."""

    path: Path
    tree: Map
    """The config as written, after `extends` and `--set`."""
    settings: Settings
    profiles: list[dict[str, Range]]
    """The dynamic dims of each profile. There is at least one profile."""
    inputs: dict[str, Input]
    ops: list[FlatOp]
    outputs: list[tuple[Output, Where]]
    aliases: dict[str, tuple[str, Where]]
    broken: set[str]
    """Tensors whose definition has a mistake."""
    dims: dict[str, Size]
    """Each dim's number if it is fixed, or else its symbol."""
    files: set[Path]
    """The resolved paths of the config's own YAML files, and of every path that `file` has returned."""

    @property
    def name(self) -> str:
        return self.settings.name or self.path.stem

    def at(self, *path: Any) -> Where:
        """Returns the place in the config of the key at `path`."""
        return locate(self.tree, path, Where(str(self.path), 1))

    def file(self, text: str, *key: str) -> Path:
        """Returns the path `text`, which stands at `key`, and adds it to `files`."""
        path = resolve_path(text, self.at(*key))
        self.files.add(Path(os.path.realpath(path)))
        return path


def load_config(path: Path, overrides: Mapping[str, Any], problems: list[Problem]) -> Config:
    """Loads a config and adds its mistakes to `problems`. Raises only if they leave nothing more to check."""
    tree, files = read_layers(path, overrides)
    top = Where(str(path), 1)
    for key in [key for key in tree if key not in KEYS]:
        problems.append(Problem(tree.places[key], f"unknown key '{key}'; {suggest(key, KEYS)}"))
    filler = Filler(problems)
    before = len(problems)
    params = filler.params(tree.get("params"), {})
    sizes = filler.fill(_only(tree, ["dims", "profiles"]), params, top)
    if tree.get("params") is not None:
        sizes.put("params", tree["params"], tree.places["params"])
    names = parse(Names, sizes, top, problems, params) if len(problems) == before else None
    settings = _settings(filler.fill(_only(tree, Settings.model_fields), params, top), top, problems, params)
    if names is None:
        raise ConfigError(*problems)

    profiles = [names.dims | profile for profile in names.profiles] or [names.dims]
    scope = dict(params)
    for name, first in profiles[0].items():
        fixed = all(profile[name].min == profile[name].max == first.min for profile in profiles)
        scope[name] = first.min if fixed else Dim.named(name)
    profiles = [{name: span for name, span in p.items() if isinstance(scope[name], Dim)} for p in profiles]

    def section(key: str, kind: type[Map | Seq], required: bool = True) -> Any:
        value = tree.get(key)
        if (value and isinstance(value, kind)) or not (value or required):
            return value or kind()
        expected = "mapping" if kind is Map else "list"
        problems.append(Problem(locate(tree, [key], top), f"'{key}' must be a {expected} with at least one entry"))
        return kind()

    def typed(model: type[M], parent: Map | Seq, key: Any) -> M | None:
        before = len(problems)
        filled = filler.fill(parent[key], scope, parent.places[key])
        return parse(model, filled, parent.places[key], problems, scope) if len(problems) == before else None

    dims = {name: size for name, size in scope.items() if name not in params}
    if tree.get("onnx") is not None:
        for key in _only(tree, ["ops", "blocks", "weights", "ignore_weights"]):
            problems.append(Problem(tree.places[key], f"`onnx` stands in place of `{key}`; remove one of them"))
        given, chosen = section("inputs", Map, required=False), section("outputs", Seq, required=False)
        changes: dict[str, Input] = {str(n): found for n in given if (found := typed(ImportedInput, given, n))}
        kept: list[tuple[Output, Where]] = [
            (one, chosen.places[i]) for i in range(len(chosen)) if (one := typed(ImportedOutput, chosen, i))
        ]
        if problems:
            raise ConfigError(*problems)
        return Config(path, tree, settings, profiles, changes, [], kept, {}, set(), dims, set(files))

    declared = section("inputs", Map)
    for name in declared:
        parse(_InputName, {"name": name}, declared.places[name], problems)
    inputs = {name: parsed for name in declared if (parsed := typed(Input, declared, name))}
    blocks: dict[str, tuple[Block, Map] | None] = {}
    for name, body in section("blocks", Map, required=False).items():
        block = parse(Block, body, tree["blocks"].places[name], problems)
        blocks[name] = (block, body) if block else None
    expander = Expander(blocks, scope, filler)
    expander.expand(section("ops", Seq), list(declared))
    listed = section("outputs", Seq)
    outputs = [(output, listed.places[i]) for i in range(len(listed)) if (output := typed(Output, listed, i))]
    if not declared or not expander.entries:
        raise ConfigError(*problems)
    broken = expander.broken | (declared.keys() - inputs.keys())
    return Config(
        path, tree, settings, profiles, inputs, expander.ops, outputs, expander.aliases, broken, dims, set(files)
    )


def _only(tree: Map, keys: Iterable[str]) -> Map:
    """Returns the entries that have these keys. A key with no value counts as absent."""
    return tree.only(key for key in keys if tree.get(key) is not None)


def _settings(tree: Map, top: Where, problems: list[Problem], scope: Mapping[str, Any]) -> Settings:
    """Parses the settings. One with a mistake takes its default, so that the graph can still be checked."""
    sound = [key for key in tree if parse(Settings, _only(tree, [key]), top, problems, scope)]
    return Settings.model_validate(_only(tree, sound), context=scope)
