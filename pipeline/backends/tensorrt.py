"""Builds an engine with either edition of TensorRT, in a process of its own so that a crash becomes a message."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from pipeline.backends.tensorrt_worker import Job
from pipeline.config.schema import Builder
from pipeline.dims import concrete
from pipeline.errors import InputError, MachineError, PipelineError
from pipeline.files import cache_dir, digest
from pipeline.graph.network import Network
from pipeline.runtime import editions
from pipeline.runtime.gpu import find_gpu

CORNERS = ("min", "opt", "max")


def build_engine(
    backend: str, network: Network, options: Builder, plugins: Mapping[str, Sequence[str]], folder: Path
) -> None:
    profiles = [
        {
            name: [
                concrete(spec.shape, {dim: getattr(span, corner) for dim, span in profile.items()})
                for corner in CORNERS
            ]
            for name, spec in network.inputs.items()
        }
        for profile in network.domain.profiles
    ]
    # TensorRT-RTX times nothing while it builds.
    timed = options.timing_cache and backend == "tensorrt"
    cache = cache_dir("timing") / digest(editions.installed_version(backend), find_gpu())[:32] if timed else None
    job = Job(
        backend,
        str(folder),
        profiles,
        dict(plugins),
        options.workspace_mib,
        options.optimization_level,
        options.tf32,
        str(cache) if cache else None,
    )
    run_worker([sys.executable, "-P", "-m", Job.__module__, str(os.getpid())], job)


def run_worker(command: Sequence[str], job: Job) -> None:
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        command,
        input=json.dumps(asdict(job)),
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"PYTHONPATH": path},
    )
    if done.returncode == 0:
        return
    output = "\n".join(done.stderr.strip().splitlines()[-20:])
    if done.returncode < 0:
        raise PipelineError(
            f"{job.backend} crashed while building ({signal.Signals(-done.returncode).name}).\n{output}"
        )
    kind = {error.exit_code: error for error in (InputError, MachineError)}.get(done.returncode, PipelineError)
    raise kind(f"{job.backend} could not build the engine.\n{output}")
