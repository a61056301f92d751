"""Stage 1: turns YAML into a graph with shapes and types. Compiles nothing, and needs no GPU."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.accuracy.recorded import Recorded
from pipeline.accuracy.samples import Samples
from pipeline.backends.selection import BACKENDS, refusals
from pipeline.base.arrays import NpzFile
from pipeline.base.errors import ConfigError, InputError, Problem, Problems, Where
from pipeline.base.targets import Target
from pipeline.bundle.manifest import Classes, Preprocessing
from pipeline.config.load import Config, load_config
from pipeline.frontends.images import preprocessing_for, with_uint8_input
from pipeline.frontends.labels import classes_of
from pipeline.frontends.padding import padded
from pipeline.frontends.yaml.building import build_network
from pipeline.ir.network import Network
from pipeline.passes.lowering import Capabilities, architecture_conflicts, conflicts, lower, needs
from pipeline.passes.preparing import prepare


@dataclass(frozen=True)
class Validated:
    config: Config
    network: Network
    classes: Classes | None = None

    @property
    def preprocessing(self) -> Preprocessing | None:
        """How photos become the image input. It is None unless the config says, as a guess would give wrong answers."""
        settings = self.config.settings
        if settings.images.model_fields_set - {"uint8"}:
            with contextlib.suppress(InputError):  # no input takes photos
                return preprocessing_for(self.network.inputs, settings.images)
        return None

    def calibration_file(self) -> Path | None:
        """Returns the path in `calibration.file`, if the config sets it."""
        file = self.config.settings.calibration.file
        return self.config.file(file, "calibration", "file") if file else None

    def files(self) -> set[Path]:
        """Returns the resolved path of every file that building this config reads."""
        self.calibration_file()  # adds it to the config's files
        return self.config.files | {path.resolve() for path in self.network.weights.paths}

    def unfit_backends(self) -> dict[str, str]:
        """Returns the back ends that `backend: auto` would pass over on any machine, each with the first reason."""
        unfit = {}
        for name, backend in BACKENDS.items() if self.config.settings.backend == "auto" else ():
            if refused := refusals(self.network, backend):
                (node, reason), others = refused[0], f" and {len(refused) - 1} more" if refused[1:] else ""
                unfit[name] = f"{reason} (op {node.name}{others})"
        return unfit

    def _data(self, *purposes: str) -> Path | None:
        """Returns the `data` of the first of these keys that has any."""
        given = ((getattr(self.config.settings, purpose).data, purpose) for purpose in purposes)
        return next((self.config.file(data, purpose, "data") for data, purpose in given if data), None)

    def samples(self) -> Samples:
        """Returns the samples to verify and profile on. Without data of their own, they use the calibration's."""
        data = self._data("verify", "calibration")
        return Samples(self.config, self.network, data, self.config.settings.verify.max_samples)

    def calibration_samples(self) -> Samples:
        data = self._data("calibration")
        return Samples(self.config, self.network, data, self.config.settings.calibration.max_samples)

    def steering_samples(self, count: int) -> Samples:
        """Returns the few samples that guide the search for ops to raise."""
        return Samples(self.config, self.network, self._data("calibration", "verify"), count, stream=1)

    def recorded(self) -> Recorded | None:
        """Returns the outputs that `verify.data` holds, if it holds any."""
        if (path := self._data("verify")) is None or path.is_dir():
            return None
        recorded = Recorded(NpzFile(path), self.network)
        return recorded if recorded.dtypes else None


@contextlib.contextmanager
def _mistake_at(where: Where, problems: list[Problem]) -> Iterator[None]:
    """Turns an InputError into a problem at this place in the config."""
    try:
        yield
    except InputError as error:
        problems.append(Problem(where, str(error)))


def validate(path: str | Path, overrides: Mapping[str, Any] | None = None, any_backend: bool = False) -> Validated:
    """Returns the config and its network, or raises a ConfigError that lists every mistake.

    With `any_backend`, it is no mistake that the config's own back end cannot build an op.
    """
    problems = Problems()
    config = load_config(Path(path), overrides or {}, problems)
    if config.settings.onnx is None:
        network = build_network(config, problems)
    else:
        from pipeline.frontends.onnx.building import import_network  # ONNX is slow to import

        config, network = import_network(config)
    if config.settings.images.uint8 and not problems:
        with _mistake_at(config.at("images", "uint8"), problems):
            config, network = with_uint8_input(config, network)
    used = prepare(padded(network, problems), config, problems)
    validated = Validated(config, used)
    if not problems:
        with _mistake_at(config.at("labels"), problems):
            validated = Validated(config, used, classes_of(config, used))

    named = None if any_backend else BACKENDS.get(config.settings.backend)
    backend = named.capabilities if named else Capabilities()
    for node, reason in refusals(used, named) if named else conflicts(used, backend):
        problems.append(Problem(node.where if "impl" in node.pinned else config.at("backend"), reason, node.name))
    if architectures := config.settings.builder.numbers:
        problems += architecture_conflicts(used, Target(architectures))
    if not problems and not config.settings.calibration.data and not config.settings.calibration.file:
        for node, slot in needs(used if "plugin" in backend.implementations else lower(used, backend)).values():
            message = (
                f"a native {node.precision} layer needs the range of {slot}; set calibration.data, or use impl: plugin"
            )
            problems.append(Problem(node.where, message, node.name))
    readers = {
        "verify": lambda: validated.samples() and validated.recorded(),
        "calibration": validated.calibration_samples,
    }
    for purpose, read in readers.items() if not config.broken else ():
        if getattr(config.settings, purpose).data:
            with _mistake_at(config.at(purpose, "data"), problems):
                read()
    if problems:
        raise ConfigError(*problems)
    return validated
