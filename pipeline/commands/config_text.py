"""What every form of `init` needs in order to write a config."""

import json
import os
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pipeline.base.errors import ConfigError, InputError
from pipeline.commands.predictions import printable
from pipeline.config.tree import plain_scalar
from pipeline.stages.validate import validate

HEADING = "# Build it with `trt-pipeline engine`. `trt-pipeline explain` shows how each node will run."


def flow(value: Any) -> str:
    """Returns YAML on one line that reads back as this value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    word = isinstance(value, str) and re.fullmatch(r"(hf://)?[A-Za-z_./][\w./@-]*", value, re.ASCII)
    if word and plain_scalar(value) == value:
        return value
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in quoted)


def comment(text: str) -> list[str]:
    return textwrap.wrap(printable(text), 120, initial_indent="# ", subsequent_indent="#   ")


def path_from(folder: Path, file: Path) -> str:
    """Returns a file's path as a config in `folder` writes it. A link keeps its own name."""
    path = os.path.relpath(file.parent.resolve() / file.name, folder.resolve())
    if "$(" in path:
        raise InputError(f"a config would read the `$(` in {file} as an expression; rename the file")
    return path


def new_config(folder: Path, name: str) -> Path:
    path = folder / f"{name}.yaml"
    if os.path.lexists(path):
        raise InputError(f"{path} already exists; move it away, or choose another folder with --out")
    return path


def write_config(path: Path, paragraphs: Iterable[Sequence[str]]) -> None:
    """Writes a config and validates it. One that is not valid stays, for the user to complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n", "utf-8")
    try:
        validate(path)
    except ConfigError as error:
        raise InputError(f"wrote {path}, but it does not build yet:\n{error}") from None
