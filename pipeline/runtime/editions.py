"""Finds, imports and initialises the two editions of TensorRT: standard and RTX."""

import collections
import contextlib
import functools
import importlib
import importlib.metadata
import importlib.util
import logging
from typing import Any

from pipeline.base.errors import MachineError

MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}
INSTALL = {"tensorrt": "pip install tensorrt-cu13", "tensorrt-rtx": "pip install tensorrt-rtx-cu13"}
RTX_ARCHITECTURES = (75, 80, 86, 89, 120, 121)
MAX_ERRORS = 20

log = logging.getLogger("pipeline.tensorrt")
"""TensorRT's warnings and errors go here as they come, so that a crash does not lose them."""


def installed_version(backend: str) -> str | None:
    """Returns an edition's version, or None if it is not installed. It avoids the slow import where it can."""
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


def drain(messages: collections.deque[str]) -> list[str]:
    """Removes and returns all the messages. Other threads may use the queue meanwhile."""
    taken = []
    with contextlib.suppress(IndexError):
        while True:
            taken.append(messages.popleft())
    return taken


@functools.cache
def start(trt: Any) -> Any:
    """Initialises an edition, and returns its logger, whose `errors` holds TensorRT's latest error messages.

    TensorRT keeps the first logger that it is given for as long as the process lives.
    """

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: collections.deque[str] = collections.deque(maxlen=MAX_ERRORS)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)
                log.error(message)
            elif int(severity) == int(trt.ILogger.WARNING):
                log.warning("TensorRT warns: %s", message)

    logger = Logger()
    if trt.__name__ == MODULES["tensorrt"]:  # its parser makes some standard ops, such as RoiAlign, of its own plugins
        trt.init_libnvinfer_plugins(logger, "")
    return logger
