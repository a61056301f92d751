"""The two editions of TensorRT."""

import functools
import importlib
import importlib.metadata
import importlib.util
from typing import Any

from pipeline.errors import MachineError

MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}
INSTALL = {"tensorrt": "pip install tensorrt-cu13", "tensorrt-rtx": "pip install tensorrt-rtx-cu13"}
RTX_ARCHITECTURES = (75, 80, 86, 89, 120, 121)


def installed_version(backend: str) -> str | None:
    """Without importing it, which is slow."""
    module = MODULES[backend]
    spec = importlib.util.find_spec(module)
    if not (spec and spec.origin):  # any folder of that name, such as one with the headers, has a spec
        return None
    found = (next(iter(importlib.metadata.distributions(name=name)), None) for name in (f"{module}_cu13", module))
    return next((package.version for package in found if package), None) or load(backend).__version__


def load(backend: str) -> Any:
    try:
        return importlib.import_module(MODULES[backend])
    except (ImportError, OSError) as error:
        raise MachineError(f"cannot import {MODULES[backend]} ({error}). Run: {INSTALL[backend]}") from None


@functools.cache
def start(trt: Any) -> Any:
    """Readies an edition, and gives its logger, whose `errors` lists what TensorRT has complained of.

    TensorRT keeps the first logger that it is given for as long as the process lives.
    """

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors = [*self.errors[-9:], message]

    logger = Logger()
    if trt.__name__ == MODULES["tensorrt"]:  # its parser makes some standard ops, such as RoiAlign, of its own plugins
        trt.init_libnvinfer_plugins(logger, "")
    return logger
