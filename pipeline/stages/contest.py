"""Settles `backend: auto` where both a TensorRT and `cuda` can run: each builds, verifies and is timed.

A trial is the ordinary flow with its back end named. It has a process of its own, so that neither a crash nor a
broken CUDA context harms the other.
"""

import contextlib
import json
import pickle
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.accuracy.footprint import check_host_memory
from pipeline.backends.backend import Backend
from pipeline.backends.selection import BACKENDS, refusals
from pipeline.backends.workers import worker_command, worker_environment
from pipeline.base.errors import MachineError, PipelineError, VerificationError, shortened
from pipeline.base.files import cache_dir, digest
from pipeline.base.logging import logger, note, progress, quiet
from pipeline.bundle import publishing
from pipeline.bundle.report import BackendChoice, BackendTrial
from pipeline.compiler.scratch import scratch_folder
from pipeline.compiler.toolchain import find_toolchain
from pipeline.runtime.gpu import Gpu, find_gpu
from pipeline.stages.build import fingerprint
from pipeline.stages.compile import choose_backend, compile_plugins, target_for
from pipeline.stages.measure import read_cached, write_cached
from pipeline.stages.validate import Validated
from pipeline.stages.verify import verification_key

TIE = 1.05
"""TensorRT is kept unless it takes more than this multiple of the `cuda` back end's time."""
CUDA = BACKENDS["cuda"]
WORKER = "pipeline.stages.contest_worker"


@dataclass(frozen=True)
class Job:
    """What a trial builds, and where."""

    config: str | Path
    overrides: Mapping[str, Any]
    out: Path

    @property
    def result_file(self) -> Path:
        """The trial writes its latency in ms here as JSON, or else the message of its failure."""
        return self.out.with_name(f"{self.out.name}.json")


@dataclass(frozen=True)
class Chosen:
    backend: Backend
    record: BackendChoice | None = None
    """The trials, if there was more than one back end to try."""
    bundle: Path | None = None
    """The winner's verified bundle, if it has just been built."""


def contenders(validated: Validated) -> list[Backend]:
    """Returns the back end that `auto` takes first, followed by `cuda` if both can run the config on this machine."""
    first, settings, gpu = choose_backend(validated), validated.config.settings, find_gpu()
    if settings.backend != "auto" or first is CUDA or not isinstance(gpu, Gpu) or first.cannot_run(gpu):
        return [first]
    if refusals(validated.network, CUDA) or not target_for(settings).runs_on(gpu.architecture):
        return [first]
    try:
        find_toolchain()
    except MachineError:
        return [first]
    return [first, CUDA]


@contextlib.contextmanager
def settle_backend(validated: Validated, job: Job) -> Iterator[Chosen]:
    """Yields the back end for the build that `job` describes. The winner's bundle lasts as long as the context."""
    backends = contenders(validated)
    if len(backends) == 1:
        yield Chosen(backends[0])
        return
    check_host_memory(validated.network)
    key = digest([_inputs_of_trial(validated, backend) for backend in backends], validated.config.settings.profile)
    path = cache_dir("backends") / f"{key[:32]}.json"
    if (record := read_cached(BackendChoice, path)) and record.kept:
        note("compile", f"kept {record.kept}, as an earlier build has tried both back ends")
        yield Chosen(BACKENDS[record.kept], record)
        return
    with scratch_folder() as folder:
        # `cuda` goes first, as it tunes on real operands and TensorRT's plugins then find its tactics in the cache.
        trials = [_try(backend.name, replace(job, out=folder / backend.name)) for backend in reversed(backends)][::-1]
        record = BackendChoice(winner(*trials), trials)
        if not record.kept:
            yield Chosen(_to_report_failure(trials, job.out), record)
            return
        write_cached(path, record)
        note("compile", f"kept {record.kept}")
        yield Chosen(BACKENDS[record.kept], record, folder / record.kept)


def winner(tensorrt: BackendTrial, cuda: BackendTrial) -> str | None:
    """Returns the name of the back end to keep, or None if both failed."""
    if tensorrt.ms is not None and (cuda.ms is None or tensorrt.ms <= TIE * cuda.ms):
        return tensorrt.backend
    return None if cuda.ms is None else cuda.backend


def _inputs_of_trial(validated: Validated, backend: Backend) -> object:
    """Returns a value that changes whenever the trial could end differently."""
    try:
        with quiet():
            compiled = compile_plugins(validated, backend)
            return fingerprint(compiled), verification_key(compiled)
    except PipelineError as error:
        return str(error)  # the trial meets it again, and reports it


def _try(backend: str, job: Job) -> BackendTrial:
    note("compile", f"trying the {backend} back end")
    with progress(f"building, verifying and timing {backend}"):
        done = run_worker(replace(job, overrides={**job.overrides, "backend": backend}))
    for line in done.stdout.decode(errors="replace").splitlines():
        logger.info("%s", line)
    if job.result_file.exists():
        result = json.loads(job.result_file.read_bytes())
    elif done.returncode < 0:
        result = f"it crashed ({signal.Signals(-done.returncode).name})"
    else:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]  # the end of a traceback
        result = last_line or f"it exited with {done.returncode}"
    if isinstance(result, str):
        note("compile", f"{backend} failed: {result}")
        return BackendTrial(backend, None, shortened(" ".join(result.split()), 600), done.returncode)
    note("compile", f"{backend} verified, and takes {result:.3g} ms")
    return BackendTrial(backend, result)


def run_worker(job: Job) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(
        worker_command(WORKER), input=pickle.dumps(job), capture_output=True, env=worker_environment()
    )


def _to_report_failure(trials: Sequence[BackendTrial], out: Path) -> Backend:
    """Returns the back end that the flow goes on with when both have failed, so that it ends with the usual error.

    One that got as far as verification is preferred. That of the published bundle comes first, so that the bundle is
    checked again and marked as failed.
    """
    missed = {trial.backend for trial in trials if trial.exit_code == VerificationError.exit_code}
    published = publishing.existing(out)
    names = [published and published.manifest.backend, CUDA.name, trials[0].backend]
    return next((BACKENDS[name] for name in names if name and name in missed), CUDA)
