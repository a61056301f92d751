"""The process that calls TensorRT's builder. It reads a `Job` as JSON from its standard input."""

import ctypes
import json
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.errors import InputError, PipelineError, needing_space
from pipeline.files import write_atomically
from pipeline.runtime import adapter, editions
from pipeline.runtime.bundle import ENGINE_FILE, NETWORK_FILE, PLUGINS_FOLDER
from pipeline.runtime.plugins import load_library


@dataclass(frozen=True)
class Job:
    backend: str
    folder: str
    profiles: Sequence[Mapping[str, Sequence[Sequence[int]]]]
    """Each input's min, opt and max shape."""
    plugins: Mapping[str, Sequence[str]]
    workspace_mib: int | None
    optimization_level: int
    tf32: bool
    timing_cache: str | None


@needing_space()
def build(job: Job) -> None:
    trt, folder = editions.load(job.backend), Path(job.folder)
    for name, needs in job.plugins.items():
        load_library(folder / PLUGINS_FOLDER / name, needs)
    if job.plugins:
        adapter.register(trt, folder)
    logger = editions.start(trt)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(folder / NETWORK_FILE)):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        lines = [f"op {error.node_name().partition('|')[0]}: {error.desc()}" for error in errors]
        raise InputError("\n".join([*lines, *(line for line in logger.errors if "ModelImporter" not in line)]))

    config = builder.create_builder_config()
    config.builder_optimization_level = job.optimization_level
    (config.set_flag if job.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if job.workspace_mib:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job.workspace_mib << 20)
    for shapes in job.profiles:
        profile = builder.create_optimization_profile()
        for name, corners in shapes.items():
            profile.set_shape(name, *corners)
        config.add_optimization_profile(profile)
    if job.timing_cache:
        timings = _read_timings(config, Path(job.timing_cache))
        if not config.set_timing_cache(timings, ignore_mismatch=False):  # from another GPU of the same name
            config.set_timing_cache(timings := config.create_timing_cache(b""), ignore_mismatch=False)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise PipelineError("\n".join(logger.errors))
    (folder / ENGINE_FILE).write_bytes(engine)
    if job.timing_cache:
        with FileLock(f"{job.timing_cache}.lock"):  # other builds may have added to it meanwhile
            timings.combine(_read_timings(config, Path(job.timing_cache)), ignore_mismatch=False)
            write_atomically(Path(job.timing_cache), bytes(timings.serialize()))


def _read_timings(config: Any, path: Path) -> Any:
    return config.create_timing_cache(path.read_bytes() if path.exists() else b"") or config.create_timing_cache(b"")


def die_with(parent: int) -> None:
    """Left running after a killed build, it would write its engine into the folder of the next one."""
    ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGKILL))  # PR_SET_PDEATHSIG
    if os.getppid() != parent:
        sys.exit(1)


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    try:
        build(Job(**json.load(sys.stdin)))
    except PipelineError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
