"""The time and peak memory of `validate` on Swin-T's ONNX file, and on one with ten times its nodes. Needs no GPU."""

import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import onnx
import torch
import typer
from timm.models.swin_transformer import SwinTransformer

from pipeline.report.tables import Table
from pipeline.report.terminal import print_table

DEPTHS = {"Swin-T": (2, 2, 6, 2), "120 blocks": (2, 2, 114, 2)}
# In a process of its own. VmHWM is its peak resident memory, in KiB.
_MEASURE = """
import re, sys, time, pipeline
pipeline.validate(sys.argv[1])
print(time.process_time(), re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _row(name: str, depths: tuple[int, ...], folder: Path) -> list[str]:
    model, path, config = SwinTransformer(depths=depths).eval(), folder / "model.onnx", folder / "model.yaml"
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        axes = {"image": {0: "batch"}}
        torch.onnx.export(
            model, (torch.zeros(1, 3, 224, 224),), path, input_names=["image"], dynamic_axes=axes, dynamo=False
        )
    config.write_text("onnx: model.onnx\nprecision: fp16\ndims: {batch: {min: 1, opt: 32, max: 128}}\n")
    seconds, peak = subprocess.check_output([sys.executable, "-c", _MEASURE, config], text=True).split()
    weights, nodes = sum(parameter.nbytes for parameter in model.parameters()), len(onnx.load(path).graph.node)
    memory = int(peak) * 1024
    return [
        name,
        f"{nodes:,}",
        f"{weights / 1e6:.0f}",
        f"{float(seconds):.1f}",
        f"{memory / 1e6:.0f}",
        f"{memory / weights:.2f}",
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [_row(name, depths, Path(folder)) for name, depths in DEPTHS.items()]
    columns = ["model", "nodes", "weights, MB", "CPU seconds", "peak, MB", "peak / weights"]
    print_table(Table("Importing a TorchScript export, with Python's start", columns, rows))


if __name__ == "__main__":
    typer.run(main)
