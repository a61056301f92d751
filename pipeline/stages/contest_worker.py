"""The process of one trial in `contest`. It reads a pickled `Job` from standard input, and prints its notes."""

import logging
import pickle
import sys

from pipeline.backends.workers import die_with
from pipeline.base.errors import PipelineError, needing_space
from pipeline.base.files import write_json
from pipeline.base.logging import NoteHandler, logger
from pipeline.stages.contest import Job
from pipeline.stages.flow import run
from pipeline.stages.measure import latency
from pipeline.stages.validate import validate


def run_trial(job: Job) -> int:
    """Builds, verifies and times an engine, writes the job's result file, and returns the exit code."""
    try:
        with needing_space():
            bundle = run("verify", job.config, job.overrides, job.out)
            write_json(job.result_file, latency(validate(job.config, job.overrides), bundle))
    except PipelineError as error:
        write_json(job.result_file, str(error))
        return error.exit_code
    return 0


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    logger.addHandler(NoteHandler())
    logger.setLevel(logging.INFO)
    sys.exit(run_trial(pickle.load(sys.stdin.buffer)))
