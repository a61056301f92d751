"""Runs work that may crash in a process of its own, which does not outlive this one."""

import ctypes
import os
import signal
import sys
from pathlib import Path


def worker_command(module: str) -> list[str]:
    """Returns the command that runs a module. The module passes its one argument to `die_with`."""
    return [sys.executable, "-P", "-m", module, str(os.getpid())]


def worker_environment() -> dict[str, str]:
    """Returns an environment in which a worker imports this very copy of the package."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path}


def die_with(parent: int) -> None:
    """Has this process killed when its parent dies, or it would write its engine into the next build's folder."""
    ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGKILL))  # PR_SET_PDEATHSIG
    if os.getppid() != parent:
        sys.exit(1)
