"""Builds an engine with either edition of TensorRT, in a process of its own so that a crash becomes a message."""

import json
import logging
import re
import signal
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from pipeline.backends.backend import Backend
from pipeline.backends.tensorrt_worker import RECORD, Job
from pipeline.backends.workers import worker_command, worker_environment
from pipeline.base.dims import concrete
from pipeline.base.errors import InputError, MachineError, PipelineError
from pipeline.base.files import cache_dir, digest
from pipeline.base.logging import note
from pipeline.config.schema import Builder, Range
from pipeline.ir.network import Network
from pipeline.runtime.gpu import find_gpu

CORNERS = ("min", "opt", "max")
MAX_LINES = 20
_NOISE = re.compile(
    # The parser logs each of its errors again, and the bindings print each exception that the adapter has reported.
    r"While parsing node number|--- (Begin|End) node ---|ERROR: .* In function "
    r"|^\[ERROR\] Exception (caught in|thrown from) .*(Pipeline|Input|Machine)Error|^At:$|^  \S.*\(\d+\): \S+$"
    # The runtime binds every tensor in its own type.
    r"|has Int64 binding"
)
_NO_GPU = re.compile(r"\n?.*catchCudaError.*cudaError (35|100):.*")
"""TensorRT-RTX logs this error where there is no driver or no GPU, and builds all the same."""


def build_engine(
    backend: Backend, network: Network, options: Builder, plugins: Mapping[str, Sequence[str]], file: Path
) -> None:
    """Builds the ONNX `file`, which is in a bundle's folder, and writes the engine beside it."""
    profiles = [_corner_shapes(network, profile) for profile in network.domain.profiles]
    timed = options.timing_cache and backend.times_kernels
    cache = cache_dir("timing") / digest(backend.version(), find_gpu())[:32] if timed else None
    job = Job(
        backend.name,
        str(file.parent),
        profiles,
        dict(plugins),
        options.workspace_mib,
        options.optimization_level,
        options.tf32,
        str(cache) if cache else None,
        file.name,
    )
    run_worker(worker_command(Job.__module__), job)


def _corner_shapes(network: Network, profile: Mapping[str, Range]) -> dict[str, list[tuple[int, ...]]]:
    """Returns each input's min, opt and max shape in one profile."""
    corners = [{dim: getattr(span, corner) for dim, span in profile.items()} for corner in CORNERS]
    return {name: [concrete(spec.shape, dims) for dims in corners] for name, spec in network.inputs.items()}


def _read_messages(stderr: str) -> list[str]:
    """Returns the worker's distinct log messages, the most severe first, then the last lines that libraries printed."""
    records, printed = [], []
    for line in stderr.split("\n"):
        text, _, record = line.partition(RECORD)
        try:
            level, message = json.loads(record)
        except (ValueError, TypeError):  # there is none, or a crash cut it short
            text += record
        else:
            if level == logging.CRITICAL or not _NOISE.search(message):
                records.append((level, _NO_GPU.sub("", message)))
        if text.strip() and not _NOISE.search(text):
            printed.append(text)

    logged = _distinct(message for _, message in sorted(records, key=lambda record: -record[0]))
    if len(logged) > MAX_LINES:
        logged[MAX_LINES:] = [f"and {len(logged) - MAX_LINES} more messages from TensorRT"]
    return _distinct([*logged, *printed[-MAX_LINES:]])


def _distinct(messages: Iterable[str]) -> list[str]:
    """Drops each message that is part of an earlier one, ignoring the prefix that the C++ adapter adds."""
    kept: list[str] = []
    for message in dict.fromkeys(filter(None, messages)):
        if not any(message.removeprefix("trt-pipeline: ") in earlier for earlier in kept):
            kept.append(message)
    return kept


def run_worker(command: Sequence[str], job: Job) -> None:
    done = subprocess.run(
        command,
        input=json.dumps(asdict(job)),
        capture_output=True,
        text=True,
        errors="replace",
        env=worker_environment(),
    )
    messages = _read_messages(done.stderr)
    if done.returncode == 0:
        for message in messages:
            note("build", message)
        return
    output = "\n".join(messages)
    if done.returncode < 0:
        raise PipelineError(
            f"{job.backend} crashed while building ({signal.Signals(-done.returncode).name}).\n{output}"
        )
    kind = {error.exit_code: error for error in (InputError, MachineError)}.get(done.returncode, PipelineError)
    raise kind(f"{job.backend} could not build the engine.\n{output}")
