"""The `cuda` back end's build: a list of launches. Memory is planned when the shapes are known."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.backends.network_file import Written
from pipeline.files import write_json
from pipeline.runtime.bundle import PLAN_FILE


def write_plan(written: Written, folder: Path, tuned: Sequence[Mapping[str, Any]] = ()) -> None:
    """Each of `tuned` gives the `tactics`, by op name, for one `gpu` and one set of `dims`."""
    steps = [{"plugin": plugin.dump(), "tensors": tensors} for plugin, tensors in written.steps]
    write_json(folder / PLAN_FILE, {"steps": steps, "weights": written.weights, "tuned": tuned})
