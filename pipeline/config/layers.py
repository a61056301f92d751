"""Stacks a config on the files that it `extends`, then applies `--set`."""

import copy
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pipeline.base.arrays import PICKLE_SUFFIXES
from pipeline.base.errors import ConfigError, Problem, Where, suggest
from pipeline.base.files import shipped
from pipeline.config.tree import MAX_DEPTH, Map, Seq, read_yaml

MAX_FILE_BYTES = 8 << 20
MAX_EXTENDS = 32
COMMAND_LINE = "--set"
SHIPPED = "shipped:"
"""`extends: shipped:swin.yaml` names a config that comes with the package, wherever that is installed."""


def is_onnx(path: Path) -> bool:
    """Tells whether a path that stands for a config is an ONNX file. Its config is `onnx: FILE` alone."""
    return path.suffix.lower() == ".onnx"


def read_layers(path: Path, overrides: Mapping[str, Any]) -> tuple[Map, list[Path]]:
    """Returns the merged config, and the resolved path of each file that went into it."""
    files: list[Path] = []
    where = Where(str(path))
    if path.suffix.lower() in (".safetensors", *PICKLE_SUFFIXES) or path.parts[:1] == ("hf:",):
        raise ConfigError(Problem(where, "this is a checkpoint, not a config; `trt-pipeline init` writes one for it"))
    tree = _placed({"onnx": path.name}, where) if is_onnx(path) else _read(path, where, files)
    for key, value in overrides.items():
        where = Where(COMMAND_LINE, 0, key)
        tree = _assign(tree, key.split("."), _placed(value, where), where)
    return tree, files


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parses `KEY=VALUE` strings into overrides. Each value is read as YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        where = Where(COMMAND_LINE, 0, key.strip())
        if not equals or not where.key:
            raise ConfigError(Problem(where, "expected KEY=VALUE, as in precision=fp16 or dims.batch=8"))
        overrides[where.key] = read_yaml(text, where)
    return overrides


def resolve_path(text: str, where: Where) -> Path:
    """Returns the path `text`, taken from the folder of its config file, or from the current one for `--set`."""
    return Path(where.file).parent / (Path.home() / text[2:] if text.startswith("~/") else text)


def _read(path: Path, asked_at: Where, children: list[Path]) -> Map:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(Problem(asked_at, f"cannot read {path}: {getattr(error, 'strerror', error)}")) from None
    if path.resolve() in children:
        raise ConfigError(Problem(asked_at, "a cycle: " + " -> ".join(p.name for p in [*children, path])))
    if len(text) > MAX_FILE_BYTES or len(children) > MAX_EXTENDS:
        limit = f"a config is at most {MAX_FILE_BYTES >> 20} MiB and extends at most {MAX_EXTENDS} files"
        raise ConfigError(Problem(asked_at, limit))
    where = Where(str(path), 1)
    tree = read_yaml(text, where)
    if not isinstance(tree, Map):
        found = "the file is empty" if tree is None else "the file is not a mapping"
        raise ConfigError(Problem(where, f"{found}; a config needs keys such as inputs, ops and outputs"))
    children.append(path.resolve())
    if "extends" not in tree:
        return tree
    parent, where = tree.pop("extends"), tree.places["extends"]
    if not isinstance(parent, str):
        raise ConfigError(Problem(where, f"expected the path of one config, found {reprlib.repr(parent)}"))
    path = (
        shipped("configs") / parent.removeprefix(SHIPPED) if parent.startswith(SHIPPED) else resolve_path(parent, where)
    )
    base = _read(path, where, children)
    base.pop("name", None)
    return _merge(base, tree)


def _copy(tree: Any) -> Any:
    """Returns a shallow copy to edit. YAML aliases share their value, so a tree must not be changed in place."""
    duplicate = copy.copy(tree)
    duplicate.places = dict(tree.places)
    return duplicate


def _merge(base: Any, top: Any) -> Any:
    if not (isinstance(base, Map) and isinstance(top, Map)):
        return top
    merged = _copy(base)
    for key, value in top.items():
        merged.put(key, _merge(base.get(key), value), top.places[key])
    return merged


def _placed(value: Any, where: Where, depth: int = 0) -> Any:
    """Returns a plain Python value as a tree whose entries are all located at `where`."""
    if depth > MAX_DEPTH:
        raise ConfigError(Problem(where, f"nested more than {MAX_DEPTH} deep"))
    if isinstance(value, Mapping | list | tuple):
        tree = Map() if isinstance(value, Mapping) else Seq()
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            tree.put(key, _placed(item, where.child(key), depth + 1), where.child(key))
        return tree
    return str(value) if isinstance(value, Path) else value


def _assign(tree: Any, path: list[str], value: Any, where: Where) -> Any:
    """Returns a copy of `tree` with `value` at `path`."""
    if not path:
        return value
    if len(path) > MAX_DEPTH:
        raise ConfigError(Problem(where, f"nested more than {MAX_DEPTH} deep"))
    tree = _copy(tree) if isinstance(tree, Map | Seq) else Map()
    if isinstance(tree, Map):
        tree.put(path[0], _assign(tree.get(path[0]), path[1:], value, where), tree.places.get(path[0], where))
        if len(path) == 1:
            tree.places[path[0]] = where
        return tree
    # A list item goes by its index, or by its name, which may itself hold dots.
    labels = {str(index): index for index in range(len(tree))}
    labels |= {str(item["name"]): i for i, item in enumerate(tree) if isinstance(item, Map) and "name" in item}
    for length in range(len(path), 0, -1):
        if (index := labels.get(".".join(path[:length]))) is not None:
            tree.put(index, _assign(tree[index], path[length:], value, where), tree.places[index])
            return tree
    raise ConfigError(Problem(where, f"the list has no item '{path[0]}'; {suggest(path[0], reversed(labels))}"))
