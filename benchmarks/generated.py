"""Generated kernels in fp16, each beside eager PyTorch as a CUDA graph. Each case is imported from its ONNX export."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch.nn import functional

import pipeline
from benchmarks.measure import Result, checked, kernels_timer, medians, relative_error, repeated_timer
from benchmarks.models import Function, export
from pipeline.stages.build import start_engine

Shape = tuple[int, ...]
LIMITS = {"fp16": 2e-3, "int8": 0.04, "fp8": 0.08}


@dataclass(frozen=True)
class Case:
    label: str
    function: Callable[..., torch.Tensor]
    shapes: Sequence[Shape]
    group: str = "generated"
    precision: str = "fp16"
    """The peer is fp16 in every case."""

    def __str__(self) -> str:
        suffix = "" if self.precision == "fp16" else f":{self.precision}"
        return f"{self.group}/{self.label},{'x'.join(map(str, self.shapes[0]))}{suffix}"


def _cases(label: str, function: Callable[..., torch.Tensor], *inputs: Shape | list[Shape]) -> list[Case]:
    """Returns a case for each shape, or for each list of shapes if the function takes several tensors."""
    return [Case(label, function, shapes if isinstance(shapes, list) else [shapes]) for shapes in inputs]


def _rows_of(table: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
    return functional.embedding((picks.abs() * 4096).long(), table)


_MAP, _ODD_MAP, _TOKENS = (32, 256, 56, 56), (33, 251, 49, 51), (32, 1024, 768)
_ROWS = [_TOKENS, (1, 1, 1 << 24), (1 << 10, 1 << 10, 13)]
CASES = [
    *_cases("add-relu", lambda x, y: (x + y).relu(), [_MAP, _MAP], [_ODD_MAP, _ODD_MAP]),
    *_cases("gelu", functional.gelu, _TOKENS),
    *_cases("silu", functional.silu, _MAP),
    *_cases("gate", lambda x, y: x * y.sigmoid(), [_MAP, (32, 256, 1, 1)], [(256, 1152, 7, 7), (256, 1152, 1, 1)]),
    *_cases("where", lambda x, y: torch.where(y > 0, x, -1.0), [(32, 12, 256, 256), (32, 1, 1, 256)]),
    *_cases("pad", lambda x: functional.pad(x, (1, 2, 1, 2)), _MAP),
    *_cases("slice", lambda x: x[:, :, 256:512].contiguous(), _TOKENS),
    *_cases("pixel-shuffle", lambda x: functional.pixel_shuffle(x, 2), _MAP),
    *_cases("embedding", _rows_of, [(30_522, 768), (64, 512)]),
    *_cases("max-pool", lambda x: functional.max_pool2d(x, 3, 2, 1), (32, 64, 112, 112)),
    *_cases("average-pool", lambda x: functional.avg_pool2d(x, 2), _MAP),
    *_cases("nearest", lambda x: functional.interpolate(x, scale_factor=2.0), (8, 256, 80, 80)),
    *_cases("bilinear", lambda x: functional.interpolate(x, (200, 336), mode="bilinear"), (2, 256, 100, 168)),
    *_cases(
        "grid-sample",
        lambda x, grid: functional.grid_sample(x, grid / 2, align_corners=False),
        [(16, 32, 64, 64), (16, 4096, 4, 2)],
    ),
    *_cases("mean", lambda x: x.mean(-1), *_ROWS),
    *_cases("mean-of-columns", lambda x: x.mean(1), _TOKENS, (128, 49, 768)),
    *_cases("global-pool", lambda x: x.mean((2, 3)), _MAP, (256, 2048, 7, 7)),
    *_cases("argmax", lambda x: x.argmax(1), (8, 150, 128, 128), (512, 50_257)),
    *_cases("log-softmax", lambda x: x.log_softmax(-1), *_ROWS),
    *_cases("rms-norm", lambda x: x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-6), _TOKENS),
    *_cases("group-norm", lambda x: functional.group_norm(x, 32), _MAP, (1, 256, 200, 336)),
]


def run(cases: Sequence[Case], scratch: Path) -> Iterator[Result]:
    for case in cases:
        torch.manual_seed(0)
        inputs = {f"x{i}": torch.randn(shape, dtype=torch.half, device="cuda") for i, shape in enumerate(case.shapes)}
        expected = case.function(*(x.double() for x in inputs.values()))
        case.function(*inputs.values())  # so that it makes its weights before it is traced
        path = export(Function(case.function), inputs, ["y"], {}, scratch / "generated.onnx")
        config: dict[str, Any] = {"onnx": path.name, "backend": "cuda", "precision": case.precision}
        if case.precision != "fp16":
            np.savez(scratch / "samples.npz", **dict[str, Any]({name: x.cpu().numpy() for name, x in inputs.items()}))
            config["calibration"] = {"data": "samples.npz"}
        (scratch / "generated.yaml").write_text(yaml.safe_dump(config))
        compiled = pipeline.compile(scratch / "generated.yaml")
        engine = start_engine(compiled)
        error = checked(relative_error(engine(**inputs)["y"], expected), LIMITS[case.precision], str(case))
        peer = repeated_timer(functools.partial(case.function, *inputs.values()))
        times = medians({"ours": kernels_timer(engine, inputs), "peer": peer})
        moved = sum(x.nbytes for x in inputs.values()) + compiled.network.outputs["y"].nbytes({})
        notes = {
            "kernels": "+".join(node.kind for node in compiled.network.nodes),
            "GB/s": round(moved / times["ours"] / 1e6),
        }
        yield Result(str(case), times["ours"], "PyTorch", times["peer"], error, notes)
