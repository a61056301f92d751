"""Stage 1: from YAML to a graph with shapes and types. Compiles nothing, and needs no GPU."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.checks.calibration import needs
from pipeline.checks.samples import Samples
from pipeline.config.load import Config, load_config
from pipeline.errors import ConfigError, InputError, Problem, Problems
from pipeline.graph.building import build_network
from pipeline.graph.lowering import architecture_conflicts, conflicts, lower
from pipeline.graph.network import Network


@dataclass(frozen=True)
class Validated:
    config: Config
    network: Network

    def samples(self, purpose: str = "verify") -> Samples:
        """`purpose` is the key whose `data` they come from."""
        data = getattr(self.config.settings, purpose).data
        return Samples(self.config, self.network.inputs, data and self.config.file(data, purpose, "data"))

    @functools.cached_property
    def _steers_on_calibration_data(self) -> bool:
        calibration, verify = self.samples("calibration"), self.samples()
        return bool(calibration.data and verify.data) and calibration.digest() != verify.digest()

    def steering_samples(self) -> Samples:
        """For the search that raises ops. They never overlap with `judging_samples`."""
        return self.samples("calibration") if self._steers_on_calibration_data else self.samples().half(0)

    def judging_samples(self) -> Samples:
        return self.samples() if self._steers_on_calibration_data else self.samples().half(1)


def validate(path: str | Path, overrides: Mapping[str, Any] | None = None) -> Validated:
    """Raises a ConfigError that lists every mistake."""
    problems = Problems()
    config = load_config(Path(path), overrides or {}, problems)
    if config.settings.onnx is None:
        network = build_network(config, problems)
    else:
        from pipeline.importing.building import import_network  # ONNX is slow to import

        config, network = import_network(config)
    used = network if problems else network.yielding(network.outputs)
    validated = Validated(config, used)

    backend = config.settings.backend
    for node, reason in conflicts(used, None if backend == "auto" else backend):
        problems.append(Problem(node.where if "impl" in node.pinned else config.at("backend"), reason, node.name))
    if architectures := config.settings.builder.numbers:
        problems += architecture_conflicts(used, min(architectures))
    if not problems and not config.settings.calibration.data and not config.settings.calibration.file:
        for node, slot in needs(lower(used, "tensorrt-rtx") if backend == "tensorrt-rtx" else used).values():
            message = (
                f"a native {node.precision} layer needs the range of {slot}; set calibration.data, or use impl: plugin"
            )
            problems.append(Problem(node.where, message, node.name))
    for purpose in ("verify", "calibration") if not config.broken else ():
        try:
            validated.samples(purpose)
        except InputError as error:
            problems.append(Problem(config.at(purpose, "data"), str(error)))
    if problems:
        raise ConfigError(*problems)
    return validated
