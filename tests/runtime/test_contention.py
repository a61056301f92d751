"""The tuner on a GPU that another process is using. These tests need the GPU to be idle otherwise."""

import logging
import subprocess
import sys

import pytest

import pipeline
from pipeline.backends import tuning
from pipeline.stages.build import start_engine
from tests.harness import noise, one_op

pytestmark = pytest.mark.gpu
LOAD = """
import torch
x = torch.randn(4096, 4096, device="cuda")
(x @ x).sum().item()
print(flush=True)
while True:
    x @ x
"""


def test_nothing_is_cached_until_the_gpu_is_idle(tmp_path, monkeypatch, caplog):
    model = one_op("linear", [noise((300, 64), "fp16")], weights={"weight": noise((96, 64))}, precision="fp16")
    engine = start_engine(pipeline.compile(model.write(tmp_path, backend="cuda", builder={"tune": False})))
    (cache := tmp_path / "tactics").mkdir()
    monkeypatch.setattr(tuning, "cache_dir", lambda _: cache)
    caplog.set_level(logging.INFO, "pipeline")
    with subprocess.Popen([sys.executable, "-c", LOAD], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            assert tuning.tune(engine, model.inputs) == {}
        finally:
            other.kill()
    assert "other work is using the GPU" in caplog.text and not any(cache.iterdir())
    tuning.tune(engine, model.inputs)
    assert any(cache.iterdir())
