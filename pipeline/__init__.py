"""One YAML file to a verified, profiled inference engine.

Each function imports what it needs when it is called, so that `load` pulls in none of the build-time code.
`overrides` maps dotted keys to values, like `--set`. An ONNX file can stand in for a `config`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.base.errors import ConfigError, InputError, MachineError, PipelineError, VerificationError

if TYPE_CHECKING:
    import numpy as np

    from pipeline.bundle.bundle import Bundle
    from pipeline.commands.evaluate import Photos
    from pipeline.commands.predictions import Prediction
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
    "classify",
    "compile",
    "load",
    "profile",
    "reference",
    "validate",
    "verify",
]

Overrides = Mapping[str, Any] | None


def _settings(config: str | Path, overrides: Overrides) -> Overrides:
    from pipeline.commands.onnx_defaults import with_defaults

    return with_defaults(config, overrides)


def validate(config: str | Path, overrides: Overrides = None) -> Validated:
    """Checks a config. Raises a ConfigError that lists every mistake."""
    from pipeline.stages.validate import validate

    return validate(config, _settings(config, overrides))


def compile(config: str | Path, overrides: Overrides = None) -> Compiled:
    """Validates, then compiles the plugins into the cache."""
    from pipeline.stages.compile import compile_plugins

    return compile_plugins(validate(config, overrides))


def build(
    config: str | Path, overrides: Overrides = None, out: str | Path | None = None, *, check: bool = True
) -> Bundle:
    """Makes a bundle, verified and profiled as far as the machine allows. Without `check`, it stops after building."""
    from pipeline.stages.flow import run

    return run("engine" if check else "build", config, _settings(config, overrides), out)


def verify(config: str | Path, overrides: Overrides = None, out: str | Path | None = None) -> Bundle:
    """Runs the stages up to verification."""
    from pipeline.stages.flow import run

    return run("verify", config, _settings(config, overrides), out)


def profile(config: str | Path, overrides: Overrides = None, out: str | Path | None = None) -> Bundle:
    """Runs every stage, and measures afresh. Needs a GPU."""
    from pipeline.stages.flow import run

    return run("profile", config, _settings(config, overrides), out)


def reference(
    config: str | Path, inputs: Mapping[str, np.ndarray], overrides: Overrides = None
) -> dict[str, np.ndarray]:
    """Returns the config's outputs in float32, computed on the CPU."""
    from pipeline.commands.evaluate import Model

    return Model.of_config(config, overrides).on_arrays(inputs)


def classify(
    model: str | Path | Bundle | Engine,
    photos: Photos,
    top: int = 5,
    run: Callable[..., Mapping[str, np.ndarray]] | None = None,
) -> list[list[Prediction]]:
    """Returns the most likely labels for each photo, the best first. A photo is a path, a folder or a PIL image.

    A loaded engine or a bundle runs on the GPU, and a config as its reference on the CPU. `run` takes the engine's
    place, and is called like one: it might send each batch to a server.
    """
    from pipeline.commands.evaluate import classify

    return classify(model, photos, top, run)


def load(bundle: str | Path | Bundle, device: int = 0) -> Engine:
    """Loads a bundle onto a GPU. Warns if the bundle was not verified on one."""
    from pipeline.runtime.engine import load

    return load(bundle, device)
