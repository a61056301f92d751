import json

import pytest

import pipeline
from pipeline.bundle.records import dump
from tests.harness import Model, dynamic, noise


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    ops = [{"name": name, "op": "gelu"} for name in ("stem", "layers.0.a", "layers.0.b")]
    model = Model(ops, {"x": noise((2, 64))}, {}, "fp16", {"x": ["batch", 64]}, dynamic(batch=(1, 2, 4)))
    return pipeline.build(model.write(folder, backend="cuda", builder={"fuse": False}), out=folder / "out")


@pytest.fixture
def timed(built):
    """Its report, with made-up times in place of whatever this machine measured."""
    sweep = [
        {"dims": {"batch": batch}, "batch": batch, "median_ms": ms, "p99_ms": ms, "throughput_per_s": 1000 * batch / ms}
        | {"device_memory_bytes": batch << 20}
        for batch, ms in ((1, 1.0), (2, 1.25), (4, 2.0))
    ]
    about = {"op": "gelu", "precision": "fp16", "covers": [], "memory_floor_ms": 0.1, "arithmetic_floor_ms": 0}
    ops = [
        {"name": "stem", "stage": "stem", "ms": 0.2, **about},
        {"name": "layers.0.a", "stage": "layers.0", "ms": 0.3, **about},
        {"name": "layers.0.b", "stage": "layers.0", "ms": 0.4, **about},
        {"name": "__myl_0", "ms": 0.1},
    ]
    shapes = [{"label": label, **point} for label, point in zip(("min", "opt", "max"), sweep, strict=True)]
    profile = {"backend": "cuda", "device": "Test GPU", "runs": 9, "ops_dims": {"batch": 2}}
    profile |= {"shapes": shapes, "sweep": sweep, "ops": ops}
    return json.loads(json.dumps(dump(built.report) | {"verified": "gpu", "profile": profile, "not_run": {}}))
