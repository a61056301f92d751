"""The core ops, each beside its fastest peer or a device-to-device copy of the same bytes."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import save_file
from torchvision.ops import deform_conv2d

import pipeline
from benchmarks.measure import (
    Result,
    Timer,
    checked,
    kernels_timer,
    medians,
    profiler_timer,
    relative_error,
    repeated_timer,
    stream_timer,
)
from pipeline.stages.build import start_engine


@dataclass(frozen=True)
class Setup:
    op: str
    attrs: dict[str, Any]
    inputs: Sequence[torch.Tensor]
    expected: Sequence[torch.Tensor]
    limit: float
    peers: Mapping[str, Timer]
    weights: dict[str, torch.Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    name: str
    setup: Callable[[], Setup]

    def __str__(self) -> str:
        return self.name


def random_values(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    if dtype == torch.int8:
        return torch.randint(-127, 128, shape, dtype=dtype, device="cuda")
    return torch.randn(shape, dtype=dtype, device="cuda")


def _copy(x: torch.Tensor) -> dict[str, Timer]:
    """A large copy is slower inside a CUDA graph, and a small one faster. The better time counts."""
    copy = functools.partial(torch.empty_like(x).copy_, x)
    timers = repeated_timer(copy), stream_timer(copy)
    return {"device-to-device copy": lambda: min((timer() for timer in timers), key=statistics.median)}


def deformable_conv(
    batch: int, channels: int, height: int, width: int, outputs: int = 0, stride: int = 1, sets: int = 1
) -> Setup:
    sides = ((height - 1) // stride + 1, (width - 1) // stride + 1)
    x, offset, mask = (
        random_values(batch, channels, height, width),
        random_values(batch, 18 * sets, *sides),
        random_values(batch, 9 * sets, *sides).sigmoid(),
    )
    weight = random_values(outputs or channels, channels, 3, 3) / 32
    peer = functools.partial(deform_conv2d, stride=stride, padding=1)
    expected = peer(x.double(), offset.double(), weight.double(), mask=mask.double())
    timers = {"torchvision's kernels": profiler_timer(lambda: peer(x, offset, weight, mask=mask))}
    attrs = {"paddings": 1, "strides": stride, "deformable_groups": sets}
    return Setup("deformable_conv", attrs, [x, offset, mask], [expected], 2e-3, timers, {"y.filter": weight})


def matmul_int8(m: int, n: int, k: int) -> Setup:
    x, y, scale = random_values(m, k, dtype=torch.int8), random_values(n, k, dtype=torch.int8), 150 * k**0.5
    halves = random_values(m, k), random_values(n, k).T
    timers = {
        "cuBLAS fp16": repeated_timer(lambda: torch.matmul(*halves)),
        "torch._int_mm": repeated_timer(lambda: torch._int_mm(x, y.T)),
    }
    attrs = {"transpose_y": True, "scale_x": 1, "scale_y": 1, "scale_out": scale}
    return Setup("matmul", attrs, [x, y], [(x.double() @ y.double().T / scale).round().clamp(-128, 127)], 1e-3, timers)


def matmul(
    batch: tuple[int, ...], m: int, n: int, k: int, transposes: str, dtype: torch.dtype = torch.float16
) -> Setup:
    flags = [letter == "t" for letter in transposes]
    x, y = (
        random_values(*batch, *(shape[::-1] if flag else shape), dtype=dtype)
        for shape, flag in zip([(m, k), (k, n)], flags, strict=True)
    )
    left, right = x.mT if flags[0] else x, y.mT if flags[1] else y
    attrs = {"transpose_x": flags[0], "transpose_y": flags[1], "alpha": 0.5}
    expected = 0.5 * left.double() @ right.double()
    return Setup("matmul", attrs, [x, y], [expected], 1e-2, {"cuBLAS": repeated_timer(lambda: left @ right)})


def split(shape: tuple[int, ...], axis: int, sections: list[int], dtype: torch.dtype = torch.float16) -> Setup:
    x = random_values(*shape, dtype=dtype)
    return Setup("split", {"axis": axis, "sections": sections}, [x], x.split(sections, axis), 0, _copy(x))


def reverse_roll(batch: int, side: int, channels: int, window: int, dtype: torch.dtype = torch.float16) -> Setup:
    across = side // window
    x = random_values(batch * across**2, window**2, channels, dtype=dtype)
    image = x.view(batch, across, across, window, window, channels).transpose(2, 3).reshape(batch, side, side, channels)
    attrs = {"window_size": window, "input_resolution": side, "shift_size": 3}
    return Setup("reverse_roll", attrs, [x], [image.roll((3, 3), (1, 2)).flatten(1, 2)], 0, _copy(x))


def patch_merging(batch: int, side: int, channels: int) -> Setup:
    x = random_values(batch, side * side, channels)

    def peer() -> torch.Tensor:
        patches = x.view(batch, side // 2, 2, side // 2, 2, channels).permute(0, 1, 3, 4, 2, 5)
        return patches.reshape(batch, -1, 4 * channels)

    return Setup("patch_merging", {"input_resolution": side}, [x], [peer()], 0, {"PyTorch": repeated_timer(peer)})


def case_of(label: str, setup: Callable[..., Setup], *arguments: Any, **options: Any) -> Case:
    return Case(f"{setup.__name__}/{label}", functools.partial(setup, *arguments, **options))


_MAPS = [(8, 128, 100, 100), (8, 256, 50, 50), (8, 512, 25, 25), (16, 64, 128, 128), (1, 256, 50, 50)]
_OTHER_MAPS = [(2, 256, 100, 168), (3, 96, 61, 77), (1, 512, 16, 16), (32, 32, 64, 64)]
CASES = [
    *(
        case_of(f"{m}x{n}x{k}", matmul_int8, m, n, k)
        for m, n, k in [(4096, 4096, 4096), (8192, 8192, 2048), (3000, 2304, 768)]
    ),
    *(
        case_of(f"4096,{transposes}", matmul, (), 4096, 4096, 4096, transposes)
        for transposes in ("nn", "nt", "tn", "tt")
    ),
    case_of("96x512x512x64,nt", matmul, (8, 12), 512, 512, 64, "nt"),
    case_of("1001x777x1234,tn", matmul, (), 1001, 777, 1234, "tn"),
    case_of("3000x2304x768,nn,bf16", matmul, (), 3000, 2304, 768, "nn", torch.bfloat16),
    case_of("2048,nt,fp32", matmul, (), 2048, 2048, 2048, "nt", torch.float32),
    case_of("last-axis,thirds", split, (128, 3136, 288), -1, [96, 96, 96]),
    case_of("first-axis,uneven", split, (1001, 100_003), 0, [1, 333, 667]),
    case_of("middle-axis,uneven", split, (512, 27, 99, 99), 1, [18, 9]),
    case_of("last-axis,odd", split, (300_000, 341), -1, [101, 37, 203]),
    case_of("last-axis,narrow", split, (1_000_000, 85), -1, [4, 1, 80]),
    case_of("last-axis,odd,int8", split, (600_000, 341), -1, [101, 37, 203], torch.int8),
    case_of("last-axis,odd,fp32", split, (150_000, 341), -1, [101, 37, 203], torch.float32),
    case_of("128x56x56x96", reverse_roll, 128, 56, 96, 7),
    case_of("32x56x56x96", reverse_roll, 32, 56, 96, 7),
    case_of("64x48x48x256,fp32", reverse_roll, 64, 48, 256, 12, torch.float32),
    case_of("200x56x56x97", reverse_roll, 200, 56, 97, 7),
    case_of("32x64x64x96", patch_merging, 32, 64, 96),
    case_of("9x122x122x45", patch_merging, 9, 122, 45),
    # Last, as the profiler that times their peer may leave its hooks in every later CUDA call.
    *(case_of("x".join(map(str, shape)), deformable_conv, *shape) for shape in _MAPS + _OTHER_MAPS),
    case_of("4x256x76x76,stride2,groups4", deformable_conv, 4, 256, 76, 76, outputs=128, stride=2, sets=4),
]
_PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int8: "int8"}


def write_config(setup: Setup, folder: Path) -> Path:
    precision, outputs = _PRECISIONS[setup.inputs[0].dtype], [f"y{index}" for index in range(len(setup.expected))]
    save_file(setup.weights, folder / "op.safetensors")
    config = {
        "backend": "cuda",
        "precision": precision,
        "weights": "op.safetensors",
        "inputs": {
            f"x{index}": {"dtype": str(x.dtype).removeprefix("torch."), "shape": list(x.shape)}
            for index, x in enumerate(setup.inputs)
        },
        "ops": [{"name": "y", "op": setup.op, "attrs": setup.attrs, "outputs": list(outputs)}],
        "outputs": outputs,
    }
    (folder / "op.yaml").write_text(yaml.safe_dump(config))
    return folder / "op.yaml"


def run(cases: Sequence[Case], scratch: Path) -> Iterator[Result]:
    for case in cases:
        torch.manual_seed(0)
        setup = case.setup()
        engine = start_engine(pipeline.compile(write_config(setup, scratch)), trims=True)
        inputs = {f"x{index}": x for index, x in enumerate(setup.inputs)}
        error = max(
            checked(relative_error(*pair), setup.limit, case.name)
            for pair in zip(engine(**inputs).values(), setup.expected, strict=True)
        )
        times = medians({"ours": kernels_timer(engine, inputs), **setup.peers})
        yield from (Result(case.name, times["ours"], peer, times[peer], error) for peer in setup.peers)
