"""Lets an ONNX file stand in for a config, with the settings that `init` would write."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.config.layers import is_onnx


def with_defaults(config: str | Path, overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the overrides to build `config` with. For an ONNX file, `init`'s settings come before the user's."""
    if not is_onnx(Path(config)):
        return dict(overrides or {})
    from pipeline.commands.initialize import default_settings  # ONNX is slow to import

    return {**default_settings(Path(config)), **(overrides or {})}
