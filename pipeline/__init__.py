"""One YAML file to a verified, profiled inference engine.

Each function imports what it needs when it is called, so that `load` pulls in none of the build-time code.
`overrides` maps dotted keys to values, like `--set`.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.base.errors import ConfigError, InputError, MachineError, PipelineError, VerificationError

if TYPE_CHECKING:
    import numpy as np

    from pipeline.bundle.bundle import Bundle
    from pipeline.runtime.engine import Engine
    from pipeline.stages.compile import Compiled
    from pipeline.stages.validate import Validated

__version__ = "0.1.0"
__all__ = [
    "ConfigError",
    "InputError",
    "MachineError",
    "PipelineError",
    "VerificationError",
    "build",
    "compile",
    "load",
    "profile",
    "reference",
    "validate",
    "verify",
]

Overrides = Mapping[str, Any] | None


def validate(config: str | Path, overrides: Overrides = None) -> Validated:
    """Checks a config. Raises a ConfigError that lists every mistake."""
    from pipeline.stages.validate import validate

    return validate(config, overrides)


def compile(config: str | Path, overrides: Overrides = None) -> Compiled:
    """Validates, then compiles the plugins into the cache."""
    from pipeline.stages.compile import compile_plugins

    return compile_plugins(validate(config, overrides))


def build(
    config: str | Path, overrides: Overrides = None, out: str | Path | None = None, *, check: bool = True
) -> Bundle:
    """Makes a bundle, verified and profiled as far as the machine allows. Without `check`, it stops after building."""
    from pipeline.stages.flow import run

    return run("engine" if check else "build", config, overrides, out)


def verify(config: str | Path, overrides: Overrides = None, out: str | Path | None = None) -> Bundle:
    """Runs the stages up to verification."""
    from pipeline.stages.flow import run

    return run("verify", config, overrides, out)


def profile(config: str | Path, overrides: Overrides = None, out: str | Path | None = None) -> Bundle:
    """Runs every stage, and measures afresh. Needs a GPU."""
    from pipeline.stages.flow import run

    return run("profile", config, overrides, out)


def reference(
    config: str | Path, inputs: Mapping[str, np.ndarray], overrides: Overrides = None
) -> dict[str, np.ndarray]:
    """Returns the config's outputs in float32, computed on the CPU."""
    from pipeline.commands.evaluate import reference

    return reference(config, inputs, overrides)


def load(bundle: str | Path | Bundle, device: int = 0) -> Engine:
    """Loads a bundle onto a GPU. Warns if the bundle was not verified on one."""
    from pipeline.runtime.engine import load

    return load(bundle, device)
