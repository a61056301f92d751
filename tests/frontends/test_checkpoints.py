"""Checkpoints load as training scripts save them, and no code in them runs."""

import argparse
import json
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import pipeline
from tests.harness import Model, noise

STATE = {"fc.weight": torch.tensor([[1.0, 2.0], [3.0, 4.0]]), "fc.bias": torch.tensor([10.0, 20.0])}
OTHER = {key: -value for key, value in STATE.items()}


def result(folder, file, name="fc"):
    path = Model([{"name": name, "op": "linear"}], {"x": noise((1, 2))}).write(folder, weights=file)
    return pipeline.reference(path, {"x": np.ones((1, 2))})[name].tolist()


def prefixed(prefix, state=STATE):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "content",
    [
        STATE,
        {key: torch.nn.Parameter(value.bfloat16().t().contiguous().t()) for key, value in STATE.items()},
        {"state_dict": prefixed("module."), "state_dict_ema": OTHER, "args": argparse.Namespace(rate=0.1)},
        {"model": prefixed("_orig_mod.module."), "optimizer": {"state": {0: OTHER}}, "best": np.float64(0.8)},
        {"net": prefixed("model."), "loss": torch.tensor(0.5)},
        {"model": {"state_dict": {key.replace(".", "._orig_mod."): value for key, value in STATE.items()}}},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_nested_and_prefixed(tmp_path, content, zipped):
    torch.save(content, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    assert result(tmp_path, "w.pth") == [[13, 27]]


def test_microsofts_training_checkpoint_opens_without_yacs(tmp_path, monkeypatch):
    node = type("CfgNode", (dict,), {"__module__": "yacs.config"})
    config = node(MODEL=node(NAME="swin"))
    vars(config).update({"__immutable__": True, "__deprecated_keys__": set()})
    with monkeypatch.context() as patch:
        for name in ("yacs", "yacs.config"):
            patch.setitem(sys.modules, name, types.SimpleNamespace(CfgNode=node))
        torch.save({"model": STATE, "config": config}, tmp_path / "w.pth")
    assert result(tmp_path, "w.pth") == [[13, 27]]


def test_a_config_can_still_use_the_files_own_names(tmp_path):
    save_file(prefixed("module."), tmp_path / "w.safetensors")
    assert result(tmp_path, "w.safetensors", "module.fc") == [[13, 27]]
    both = {f"layers.{n}.downsample.reduction.weight": STATE["fc.weight"] + n for n in range(2)}
    save_file(both, tmp_path / "microsoft.safetensors")
    ops = [{"name": key.removesuffix(".weight"), "op": "linear"} for key in both]
    path = Model(ops, {"x": noise((1, 2))}).write(tmp_path, weights="microsoft.safetensors")
    assert pipeline.reference(path, {"x": np.ones((1, 2))})[ops[1]["name"]].tolist() == [[27, 47]]


@pytest.mark.parametrize(("name", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)])
def test_shards(tmp_path, name, save):
    shards = {key: f"{key}-{name}" for key in STATE}
    for key, shard in shards.items():
        save({key: STATE[key]}, tmp_path / shard)
    (index := tmp_path / f"{name}.index.json").write_text(json.dumps({"weight_map": shards}))
    assert result(tmp_path, ".") == [[13, 27]]
    before = pipeline.validate(tmp_path / "model.yaml").network.digest()
    save({"fc.bias": OTHER["fc.bias"]}, tmp_path / shards["fc.bias"])
    assert pipeline.validate(tmp_path / "model.yaml").network.digest() != before
    for shard, message in (("../other.safetensors", "beside its index"), ("lost.safetensors", "cannot read .*lost")):
        index.write_text(json.dumps({"weight_map": shards | {"fc.bias": shard}}))
        with pytest.raises(pipeline.ConfigError, match=message):
            result(tmp_path, ".")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_what_is_not_plainly_one_models_weights_is_refused(tmp_path):
    for content, message in [
        ({"model": STATE, "hook": Touches(tmp_path / "ran")}, "could run code"),
        (torch.nn.Linear(2, 2), r"holds torch\.nn\.modules\.linear\.Linear.*state_dict\(\)"),
        ({"teacher": STATE, "student": OTHER}, "under each of teacher, student"),
        (prefixed("model.") | prefixed("module.", OTHER), "has no weight 'fc.weight'"),
        ([1, 2], "holds no state_dict"),
    ]:
        torch.save(content, tmp_path / "w.pt")
        with pytest.raises(pipeline.ConfigError, match=message):
            result(tmp_path, "w.pt")
    assert not (tmp_path / "ran").exists()


def test_without_pytorch_a_pickle_stays_closed(tmp_path, monkeypatch):
    torch.save(STATE, tmp_path / "w.pt")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(pipeline.MachineError, match="only PyTorch may open"):
        result(tmp_path, "w.pt")
