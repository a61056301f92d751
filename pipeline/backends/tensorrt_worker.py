"""The process that calls TensorRT's builder. It reads a `Job` as JSON from its standard input.

Each warning and error is written to standard error at once, as a line that `RECORD` starts, so a crash loses none.
"""

import json
import logging
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from pipeline.backends.workers import die_with
from pipeline.base.errors import InputError, PipelineError, needing_space
from pipeline.base.files import write_atomically
from pipeline.bundle.bundle import ENGINE_FILE, NETWORK_FILE, PLUGINS_FOLDER
from pipeline.runtime import adapter, editions
from pipeline.runtime.plugins import load_library

RECORD = "\x01"
"""This marks a logging level and a message, in JSON, among whatever else the libraries print."""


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
    network_file: str = NETWORK_FILE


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
    if not parser.parse_from_file(str(folder / job.network_file)):
        errors = map(parser.get_error, range(min(parser.num_errors, editions.MAX_ERRORS)))
        raise InputError("\n".join(map(_refusal, errors)))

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
    # TensorRT may work around a callback that failed, or not notice it.
    if (failures := adapter.take_failures()) or engine is None:
        raise PipelineError("\n".join(failures))
    (folder / ENGINE_FILE).write_bytes(engine)
    if job.timing_cache:
        with FileLock(f"{job.timing_cache}.lock"):  # other builds may have added to it meanwhile
            timings.combine(_read_timings(config, Path(job.timing_cache)), ignore_mismatch=False)
            write_atomically(Path(job.timing_cache), bytes(timings.serialize()))


def _refusal(error: Any) -> str:
    """Returns a readable message for an ONNX parser error, whose own description is often a C++ condition."""
    cause = error.desc().removeprefix(f"Invalid Node - {error.node_name()}\n")
    if quoted := re.search(r'&& "(.+)"\)*$', cause):
        cause = quoted[1]
    cause = re.sub(r"^Assertion failed: .*?: ", "", cause)
    if error.node() < 0:
        return f"input {error.file()}: {cause}" if error.func() == "importInput" else cause
    subject, kind = f"op {error.node_name().partition('|')[0]}", error.node_operator()
    if cause == "false" or (cause.startswith("Plugin not found") and kind != adapter.NAME):
        return f"{subject}: TensorRT does not support the ONNX op {kind}"
    return f"{subject}: TensorRT refuses its {kind} node: {cause}"


def _read_timings(config: Any, path: Path) -> Any:
    return config.create_timing_cache(path.read_bytes() if path.exists() else b"") or config.create_timing_cache(b"")


class _Records(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(RECORD + json.dumps([record.levelno, record.getMessage()]), file=sys.stderr, flush=True)


def main() -> None:
    editions.log.addHandler(_Records())
    try:
        build(Job(**json.load(sys.stdin)))
    except PipelineError as error:
        editions.log.critical(str(error))
        sys.exit(error.exit_code)


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    main()
