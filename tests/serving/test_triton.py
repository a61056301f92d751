"""The exported repository. Its configs are parsed with Triton's own schema; test_server.py serves it."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace

import pytest

import pipeline
from pipeline.base.dims import Dim
from pipeline.base.dtypes import DTYPES
from pipeline.base.files import file_digest
from pipeline.base.specs import Spec
from pipeline.bundle.bundle import ADAPTER_FILE, Bundle
from pipeline.bundle.signature import Signature
from pipeline.compiler.adapter import find_headers
from pipeline.serving.triton import REQUIREMENTS, export_triton
from pipeline.serving.triton_config import model_config
from tests.harness import ROOT, cli, dynamic, needs_rtx, noise, one_op

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.runtime.engine.UnverifiedWarning")


def parse(text):
    schema = pytest.importorskip("tritonclient.grpc", reason="tritonclient is not installed").model_config_pb2
    from google.protobuf import text_format

    return text_format.Parse(text, schema.ModelConfig())


def config_of(exported):
    return parse((exported.model / "config.pbtxt").read_text())


def softmax(folder, axis=-1, precision="fp32", backend="cuda", **settings):
    extra = dynamic(n=(1, 2, 8), m=(1, 4, 9))
    model = one_op("softmax", [noise((2, 4, 8), precision)], {"axis": axis}, None, precision, extra=extra)
    model.shapes = {"x0": ["n", "m", 8]}
    return pipeline.build(model.write(folder, backend=backend, **settings), out=folder / "bundle", check=False)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return softmax(tmp_path_factory.mktemp("bundle"), profiles=[{"n": 1}, {"n": {"min": 2, "opt": 4, "max": 8}}])


def as_tensorrt(bundle, folder, adapter=True):
    """The files of a standard TensorRT bundle, which cannot be built here. The export only copies them."""
    shutil.copytree(bundle.path, folder)
    (folder / "plan.json").rename(folder / "model.engine")
    (folder / ADAPTER_FILE).write_text("adapter")
    if not adapter:
        (folder / ADAPTER_FILE).unlink()
    names = ["model.engine", *(f"plugins/{path.name}" for path in (folder / "plugins").iterdir())]
    files = {name: file_digest(folder / name) for name in names}
    manifest = replace(bundle.manifest, backend="tensorrt", tools={"tensorrt": "11.1.0.106"}, files=files)
    Bundle(folder, manifest).write_manifest()
    return folder


def test_a_cuda_bundle_goes_through_the_python_back_end(bundle, tmp_path):
    done = cli("export", "triton", bundle.path, tmp_path / "my models", "--instances", 2)
    assert done.returncode == 0 and "dynamic batching: up to 8" in done.stdout and "not been verified" in done.stderr
    assert f"sh '{tmp_path}/my models/serve.sh'" in done.stdout
    Bundle.open(tmp_path / "my models/model/1/bundle").check()
    config = parse((tmp_path / "my models/model/config.pbtxt").read_text())
    assert (config.name, config.backend, config.platform, config.max_batch_size) == ("model", "python", "", 8)
    assert [(tensor.name, list(tensor.dims)) for tensor in [*config.input, *config.output]] == [
        ("x0", [-1, 8]),
        ("y", [-1, 8]),
    ]
    (group,) = config.instance_group
    assert config.HasField("dynamic_batching") and (group.count, group.kind, group.profile) == (2, group.KIND_GPU, [])


def test_a_tensorrt_bundle_is_a_plan_with_its_plugins(bundle, tmp_path):
    source = as_tensorrt(bundle, tmp_path / "bundle")
    exported = export_triton(source, tmp_path / "models")
    assert (exported.model / "1/model.plan").read_bytes() == (source / "model.engine").read_bytes()
    assert {p.name for p in exported.model.glob("1/plugins/*")} == {p.name for p in source.glob("plugins/*")}
    assert "TensorRT 11.1.0.106" in exported.needs
    config = config_of(exported)
    assert (config.platform, config.instance_group[0].profile) == ("tensorrt_plan", ["0", "1"])
    again = export_triton(source, tmp_path / "models", python=True)
    assert config_of(again).backend == "python" and not (again.model / "1/model.plan").exists()
    assert "tensorrt-cu13==11.1.0.106" in (again.model / "requirements.txt").read_text()


def graphs_of(config):
    cuda = config.optimization.cuda
    assert not any(spec.input or spec.HasField("graph_lower_bound") for spec in cuda.graph_spec)
    return cuda.graphs, [spec.batch_size for spec in cuda.graph_spec]


def test_cuda_graphs_are_captured_on_request_for_exact_batch_sizes(bundle, tmp_path):
    source = as_tensorrt(bundle, tmp_path / "bundle")

    def exported(**options):
        return graphs_of(config_of(export_triton(source, tmp_path / "models", **options)))

    assert exported(cuda_graphs=True) == (True, list(range(1, 9)))
    assert exported() == exported(cuda_graphs=True, python=True) == (False, [])
    wide = replace(bundle.manifest, profiles=[{"n": {"min": 1, "opt": 32, "max": 100}}])
    assert graphs_of(parse(model_config("m", wide, False, 100, 1, True))) == (True, [*range(1, 17), 32, 100])
    assert graphs_of(parse(model_config("m", wide, False, 0, 1, True))) == (True, [])  # Triton then captures opt
    Bundle(source, replace(Bundle.open(source).manifest, synchronizing_op="y")).write_manifest()
    with pytest.raises(pipeline.InputError, match="waits on the host for op y"):
        exported(cuda_graphs=True)


def test_sizes_in_steps_are_served_by_the_back_end_that_checks_them(tmp_path):
    stepped = softmax(tmp_path, profiles=[{"m": {"min": 2, "opt": 4, "max": 8, "multiple_of": 2}}])
    source = as_tensorrt(stepped, tmp_path / "stepped")
    assert "python back end" in cli("export", "triton", source, tmp_path / "a").stdout
    assert "tensorrt back end" in cli("export", "triton", source, tmp_path / "b", "--no-python").stdout


def test_a_missing_adapter_is_compiled_or_explained(bundle, tmp_path, monkeypatch):
    source = as_tensorrt(bundle, tmp_path / "bundle", adapter=False)
    if not isinstance(find_headers("11"), str):
        assert b"getCreators" in (export_triton(source, tmp_path / "a").model / "1" / ADAPTER_FILE).read_bytes()
    monkeypatch.setenv("TENSORRT_ROOT", str(tmp_path))
    with pytest.raises(pipeline.MachineError, match="Install libnvinfer-headers-dev"):
        export_triton(source, tmp_path / "b")
    assert not (tmp_path / "b").exists()


@needs_rtx
def test_tritons_tensorrt_back_end_is_not_given_an_rtx_engine(tmp_path):
    exported = export_triton(softmax(tmp_path, backend="tensorrt-rtx"), tmp_path / "models")
    assert config_of(exported).backend == "python" and (exported.model / "1/bundle/model.engine").exists()


def test_a_model_that_mixes_samples_is_never_batched(tmp_path):
    exported = export_triton(softmax(tmp_path, axis=0), tmp_path / "models", assume_independent=True)
    config = config_of(exported)
    assert config.max_batch_size == 0 and not config.HasField("dynamic_batching")
    assert list(config.input[0].dims) == [-1, -1, 8] and "op y (softmax)" in exported.unbatched


def test_a_custom_op_is_batched_only_on_the_users_word(tmp_path):
    built = pipeline.build(ROOT / "configs/custom/pixel_norm.yaml", {"backend": "cuda"}, tmp_path / "out", check=False)
    assert "--assume-independent" in export_triton(built, tmp_path / "models").unbatched
    assert export_triton(built, tmp_path / "models", assume_independent=True).max_batch_size > 1


def test_every_type_name_and_rank_is_written_as_triton_reads_it():
    odd = 'é"\\\n}'
    inputs = {dtype: Spec(dtype, (Dim.named("n"), 3)) for dtype in DTYPES}
    manifest = Signature(inputs, {odd: Spec("int32", (Dim.named("n"),))}, [{}])
    config = parse(model_config("m", manifest, False, 4, 1))
    names = config.input[0].DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
    expected = ["FP32", "FP16", "BF16", "INT8", "INT32", "INT64", "UINT8", "BOOL"]
    assert [names[tensor.data_type].name for tensor in config.input] == [f"TYPE_{name}" for name in expected]
    (output,) = config.output
    assert (output.name, output.dims, output.HasField("reshape"), output.reshape.shape) == (odd, [1], True, [])
    scalar = Signature({"x": Spec("float32", ())}, {}, [{}])
    assert parse(model_config("m", scalar, True, 0, 1)).input[0].dims == [1]
    with pytest.raises(pipeline.InputError, match="takes no scalars"):
        model_config("m", scalar, False, 0, 1)


def test_the_script_serves_every_model_from_wherever_the_folder_is(bundle, tmp_path):
    def arguments(repository):
        (tmp_path / "tritonserver").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        (tmp_path / "tritonserver").chmod(0o755)
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        command = [repository / "serve.sh", "--http-port=1"]
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.splitlines()

    export_triton(bundle, tmp_path / "models")
    assert arguments(tmp_path / "models") == [f"--model-repository={tmp_path}/models", "--http-port=1"]
    for name in ("a", "b"):
        export_triton(as_tensorrt(bundle, tmp_path / name), tmp_path / "models", name)
    moved = (tmp_path / "models").rename(tmp_path / "mödels $(x) 'y'")
    plugins = f"--backend-config=tensorrt,plugins={moved}/a/1/{ADAPTER_FILE};{moved}/b/1/{ADAPTER_FILE}"
    assert arguments(moved) == [f"--model-repository={moved}", plugins, "--http-port=1"]


def test_an_export_replaces_only_what_the_last_one_wrote(bundle, tmp_path):
    model = export_triton(bundle, tmp_path).model
    (model / "labels.txt").write_text("mine")
    assert config_of(export_triton(bundle, tmp_path, instances=3)).instance_group[0].count == 3
    assert (model / "labels.txt").read_text() == "mine"
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["model"]
    (model / "config.pbtxt").write_text("tuned by hand")
    with pytest.raises(pipeline.InputError, match=r"config\.pbtxt has been changed"):
        export_triton(bundle, tmp_path)
    (model / "export.json").unlink()
    with pytest.raises(pipeline.InputError, match="was not written by an export"):
        export_triton(bundle, tmp_path)
    assert (model / "config.pbtxt").read_text() == "tuned by hand"


@pytest.mark.parametrize("options", [{"name": "../up"}, {"name": ""}, {"name": "a;b"}, {"instances": 0}], ids=str)
def test_bad_options_write_nothing(bundle, tmp_path, options):
    with pytest.raises(pipeline.InputError):
        export_triton(bundle, tmp_path / "models", **options)
    assert not list(tmp_path.iterdir())


IMPORTS = """
import importlib.metadata, json, runpy, sys, types
sys.modules["triton_python_backend_utils"] = types.ModuleType("triton")
before = set(sys.modules)
runpy.run_path(sys.argv[1])
import pipeline.runtime.engine
owners = importlib.metadata.packages_distributions()
roots = {name.partition(".")[0] for name in set(sys.modules) - before}
print(json.dumps([pipeline.runtime.engine.__file__, sorted(roots & owners.keys() - {"pipeline"})]))
"""


def test_the_python_model_carries_its_runtime_and_lists_the_rest(bundle, tmp_path):
    model = export_triton(bundle, tmp_path).model
    done = subprocess.run([sys.executable, "-c", IMPORTS, model / "1/model.py"], capture_output=True, text=True)
    assert json.loads(done.stdout) == [str(model / "1/pipeline/runtime/engine.py"), ["cuda", "numpy"]], done.stderr
    assert set(REQUIREMENTS) <= set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
