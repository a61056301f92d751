import json
import shutil
import subprocess
import sys

import onnx
import pytest

import pipeline
from pipeline.backends.selection import select
from pipeline.backends.tensorrt_builder import run_worker
from pipeline.backends.tensorrt_worker import Job
from pipeline.bundle.bundle import Bundle
from pipeline.bundle.manifest import BuiltOp
from pipeline.runtime import editions
from pipeline.runtime.gpu import Gpu
from pipeline.runtime.tensorrt import by_op
from tests.harness import ROOT, needs_rtx, noise, one_op
from tests.swin import small_swin


@pytest.fixture
def config(tmp_path):
    return one_op("gelu", [noise((2, 8))]).write(tmp_path, backend="cuda")


def test_the_bundle_holds_what_the_manifest_says(tmp_path):
    overrides = {"backend": "cuda", "overrides": [{"match": "head.fc", "precision": "fp32"}]}
    bundle = pipeline.build(small_swin(tmp_path)[0], overrides, tmp_path / "out", check=False)
    shutil.move(tmp_path / "out", tmp_path / "moved")
    moved = Bundle.open(tmp_path / "moved")
    moved.check()
    assert {str(p.relative_to(moved.path)) for p in moved.path.rglob("*") if p.is_file()} == moved.files
    assert str(tmp_path) not in (moved.path / "plan.json").read_text() + (moved.path / "manifest.json").read_text()
    assert (bundle.manifest.format_version, bundle.manifest.backend, bundle.manifest.verified) == (2, "cuda", "no")
    ops = {op.name: op for op in bundle.manifest.ops}
    assert ops["head.fc"] == BuiltOp("head.fc", "linear", "fp32", "plugin")
    assert ops["layers.0.blocks.1.attn.tokens"].op == "reverse_roll" and ops["norm"].precision == "fp16"
    onnx.checker.check_model(moved.path / "network.onnx")


@needs_rtx
@pytest.mark.parametrize(("precision", "dtype"), [("fp32", 1), ("fp16", 10), ("bf16", 16)])
def test_tensorrt_rtx_builds_swin_in_the_type_asked_for(tmp_path, precision, dtype):
    profiles = [{"batch": 1}, {"batch": {"min": 2, "opt": 4, "max": 8}}]
    overrides = {"backend": "tensorrt-rtx", "impl": "native", "precision": precision, "profiles": profiles}
    bundle = pipeline.build(
        small_swin(tmp_path)[0], overrides | {"builder.workspace_mib": 256}, tmp_path / "out", check=False
    )
    assert (bundle.path / "model.engine").stat().st_size > 100_000
    graph = onnx.shape_inference.infer_shapes(onnx.load(bundle.path / "network.onnx"), check_type=True).graph
    types = {info.name: info.type.tensor_type.elem_type for info in graph.value_info}
    assert {types[node.input[0]] for node in graph.node if node.op_type == "MatMul"} == {dtype}


def test_a_crash_in_the_builder_becomes_a_message():
    job = Job("tensorrt", ".", [], {}, None, 3, False, None)
    with pytest.raises(pipeline.PipelineError, match=r"crashed while building \(SIGABRT\).\nlast words"):
        run_worker([sys.executable, "-c", "import os; os.write(2, b'last words'); os.abort()"], job)


KILLED_BUILD = """
import os, subprocess, sys
builder = f"from {sys.argv[1]} import *; die_with({os.getpid()}); print(flush=True)"
builder += "; import time; time.sleep(20); sys.exit('still alive')"
subprocess.Popen([sys.executable, "-c", builder], stdout=subprocess.PIPE).stdout.readline()
os.kill(os.getpid(), 9)
"""


def test_the_builder_does_not_outlive_a_killed_build():
    done = subprocess.run([sys.executable, "-c", KILLED_BUILD, Job.__module__], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stderr) == (-9, b"")


def test_a_layers_time_goes_to_the_first_op_in_its_name():
    layers = {"a.0|Add_1 + b|Mul_2": 1, "{ForeignNode[/x/MatMul|Cast_3...b|Add_4]}": 2, "a.0|Relu_5": 4, "Reformat": 8}
    assert by_op(layers, ["a.0", "b", "/x/MatMul"]) == {"a.0": 5, "/x/MatMul": 2, "Reformat": 8}


def test_a_plain_folder_is_not_an_installed_tensorrt(tmp_path, monkeypatch):
    (tmp_path / "plain_folder/include").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(editions.MODULES, "tensorrt", "plain_folder")
    assert editions.installed_version("tensorrt") is None


HOPPER, ADA = Gpu(0, "H200", 90), Gpu(0, "RTX 4090", 89)


@pytest.mark.parametrize(
    ("installed", "gpu", "impl", "backend"),
    [
        (["tensorrt", "tensorrt-rtx"], HOPPER, "plugin", "tensorrt"),
        (["tensorrt", "tensorrt-rtx"], "no GPU", "auto", "tensorrt-rtx"),
        (["tensorrt-rtx"], ADA, "auto", "tensorrt-rtx"),
        (["tensorrt-rtx"], ADA, "plugin", "cuda"),
        (["tensorrt-rtx"], HOPPER, "auto", "cuda"),
        (["tensorrt-rtx"], HOPPER, "native", "tensorrt-rtx"),
        ([], HOPPER, "native", None),
    ],
)
def test_auto_takes_the_first_back_end_that_fits(tmp_path, monkeypatch, installed, gpu, impl, backend):
    monkeypatch.setattr(editions, "installed_version", lambda name: "11.0" if name in installed else None)
    network = pipeline.validate(one_op("gelu", [noise((4,))]).write(tmp_path, impl=impl)).network
    if backend is None:
        with pytest.raises(pipeline.MachineError, match="not installed"):
            select(network, "auto", gpu)
    else:
        selection = select(network, "auto", gpu)
        assert selection.backend.name == backend and ("tensorrt" in selection.passed_over) == (backend != "tensorrt")


def test_a_rerun_changes_nothing_and_a_change_rebuilds(config, tmp_path):
    def stamp(**overrides):
        return (pipeline.build(config, overrides, tmp_path / "out").path / "plan.json").stat().st_mtime_ns

    first = stamp()
    assert stamp() == first
    (tmp_path / "out/plan.json").write_text("damaged")
    assert stamp() != first and json.loads((tmp_path / "out/plan.json").read_text())["steps"]
    assert pipeline.build(config, {"precision": "fp16"}, tmp_path / "out").manifest.ops[0].precision == "fp16"


def test_an_unverified_bundle_keeps_the_verified_one_beside_it(config, tmp_path):
    good = pipeline.verify(config, out=tmp_path / "out").manifest
    assert pipeline.build(config, {"precision": "fp16"}, tmp_path / "out", check=False).manifest.verified == "no"
    kept = Bundle.open(tmp_path / f"out.verified-{good.verified}")
    kept.check()
    assert kept.manifest == good


def test_the_users_files_are_never_touched(config, tmp_path):
    (tmp_path / "out/plugins").mkdir(parents=True)
    mine = [tmp_path / "out/notes.txt", tmp_path / "out/plugins/mine.so"]
    for path in mine:
        path.write_text("mine")
    for precision in ("fp16", "fp32"):
        bundle = pipeline.build(config, {"precision": precision}, tmp_path / "out")
    bundle.check()
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert len(list((tmp_path / "out/plugins").glob("elementwise-*"))) == 1
    (tmp_path / "network.onnx").write_text("mine")
    with pytest.raises(pipeline.InputError, match="is in the way"):
        pipeline.build(config, out=tmp_path)
    assert (tmp_path / "network.onnx").read_text() == "mine"


def test_load_checks_the_bundle_first(config, tmp_path):
    bundle = pipeline.build(config, out=tmp_path / "out", check=False)
    (bundle.path / "plan.json").write_text("{}")
    with pytest.raises(pipeline.InputError, match="checksum"):
        pipeline.load(bundle)
    (bundle.path / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(pipeline.InputError, match="format version 99"):
        pipeline.load(bundle)
