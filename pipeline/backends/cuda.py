"""The `cuda` back end's build: a list of launches. Memory is planned when the shapes are known."""

from pathlib import Path

from pipeline.backends.network_file import Written
from pipeline.files import write_json
from pipeline.runtime.bundle import PLAN_FILE


def write_plan(written: Written, folder: Path) -> None:
    steps = [{"plugin": plugin.dump(), "tensors": tensors} for plugin, tensors in written.steps]
    write_json(folder / PLAN_FILE, {"steps": steps, "weights": written.weights})
