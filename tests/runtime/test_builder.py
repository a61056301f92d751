"""Networks with plugins, through a real parser and builder: TensorRT-RTX's, which need no GPU.

The product offers no plugins on TensorRT-RTX. Here it stands in for standard TensorRT, under the product's own build
code. The engines are never run.
"""

import importlib.util
import json
import logging
import re
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import onnx
import pytest
from onnx import TensorProto, helper

import pipeline
from pipeline.backends import tensorrt_builder, tensorrt_tuning
from pipeline.backends.network_file import describe_layer
from pipeline.backends.selection import BACKENDS
from pipeline.backends.tensorrt_worker import Job
from pipeline.base.specs import Spec
from pipeline.bundle.bundle import ENGINE_FILE, NETWORK_FILE, PLUGINS_FOLDER, WEIGHTS_FILE
from pipeline.bundle.plan import Tuned
from pipeline.compiler.adapter import compile_adapter, find_headers
from pipeline.compiler.units import units_of
from pipeline.runtime import adapter
from pipeline.runtime.description import FIRST_VERSION, VERSION, Description
from pipeline.stages.build import build_bundle
from pipeline.stages.compile import Compiled, _compile, lowered_for, target_for
from tests.frontends.models import config_for, from_text
from tests.harness import ROOT, dynamic, needs_rtx, noise, one_op
from tests.ops.test_reverse_roll import dynamic_map
from tests.runtime.probing import PROBE, compile_probe, failing
from tests.swin import small_swin

pytestmark = needs_rtx
HEADERS = find_headers()
WORKER = f"from {Job.__module__} import main; main()"

# The C++ adapter registers itself only with standard TensorRT's libraries, so TensorRT-RTX is asked to load it.
CPP_WORKER = f"""
import pathlib, sys, tensorrt_rtx as trt
from pipeline.runtime import adapter
from {Job.__module__} import main
registry = trt.get_plugin_registry()
assert registry.load_library(sys.argv[1])
adapter.register(trt, pathlib.Path(sys.argv[1]).parents[1])
assert registry.get_creator(adapter.NAME, "{VERSION}", adapter.NAMESPACE).api_language == trt.APILanguage.CPP
main()
"""


@pytest.fixture(autouse=True)
def parser_finds_the_library(tmp_path_factory, monkeypatch):
    """To look for a plugin, the parser opens a name that the wheel does not ship."""
    folder, wheel = tmp_path_factory.mktemp("link"), Path(importlib.util.find_spec("tensorrt_rtx_libs").origin).parent
    (folder / "libtensorrt_rtx.so").symlink_to(wheel / "libtensorrt_rtx.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")


@pytest.fixture(params=["python", "c++"])
def cpp_adapter(request, monkeypatch):
    """The library, or None for the Python adapter."""
    if request.param == "python":
        return None
    if isinstance(HEADERS, str):
        pytest.skip(HEADERS)
    run_worker = tensorrt_builder.run_worker

    def loading_it(command, job):
        run_worker([sys.executable, "-c", CPP_WORKER, Path(job.folder) / adapter.ADAPTER_FILE], job)

    monkeypatch.setattr(tensorrt_builder, "run_worker", loading_it)
    return compile_adapter(HEADERS)


def build(config, folder, cpp_adapter, **overrides):
    """Lowers the config for standard TensorRT, and gives the descriptions of the layers that the engine then holds."""
    return build_compiled(_compile(pipeline.validate(config, overrides), BACKENDS["tensorrt"]), folder, cpp_adapter)


def build_compiled(compiled, folder, cpp_adapter):
    (out := folder / "bundle").mkdir()
    build_bundle(replace(compiled, backend=BACKENDS["tensorrt-rtx"], adapter=cpp_adapter), out)
    nodes = onnx.load(out / NETWORK_FILE, load_external_data=False).graph.node
    texts = [attr.s for node in nodes for attr in node.attribute if attr.name == adapter.FIELD]
    engine, layers = (out / ENGINE_FILE).read_bytes(), []
    for text in texts:
        name = Description.load(text.decode()).plugin.name.encode()
        untuned = text.removesuffix(b" -1 0 " + name)  # network.onnx holds nothing that depends on the GPU
        stored = re.search(re.escape(untuned) + rb"( -?\d+)+ " + re.escape(name), engine)
        layers.append(Description.load(stored[0].decode()))
    assert layers and {path.name for path in out.glob("*.*")} == {NETWORK_FILE, WEIGHTS_FILE, ENGINE_FILE}
    return layers


@pytest.mark.parametrize("dims", [{}, {"dims.batch": 4, "dims.classes": 100}], ids=["dynamic", "static"])
def test_a_custom_op_with_a_workspace_and_two_outputs(tmp_path, cpp_adapter, dims):
    layers = build(ROOT / "configs/custom/top_class.yaml", tmp_path, cpp_adapter, **dims)
    assert [(len(layer.plugin.outputs), len(layer.dims)) for layer in layers] == [(2, 0 if dims else 2)] * 2


def test_a_carrier_and_profiles_with_different_multiples(tmp_path, cpp_adapter):
    profiles = [{}, {"h": {"min": 64, "opt": 64, "max": 128, "multiple_of": 32}}]
    (layer,) = build(
        dynamic_map("fp16", 2, 8, 8)[0].write(tmp_path, impl="plugin", profiles=profiles), tmp_path, cpp_adapter
    )
    assert layer.carrier
    assert [[limit.multiple_of for limit in limits] for limits in layer.profiles] == [[4, 4], [32, 4]]


def test_a_small_swin(tmp_path, cpp_adapter):
    """Its linear layers are native, as a kernel that needs cuBLASLt cannot size its workspace without a GPU."""
    overrides = {"impl": "auto", "builder.fuse": False}
    layers = build(small_swin(tmp_path, depths=(2,), heads=(1,))[0], tmp_path, cpp_adapter, **overrides)
    assert any(layer.plugin.library.startswith("window_attention") for layer in layers)


def test_generated_kernels_with_a_workspace_and_with_no_operands(tmp_path, cpp_adapter):
    """The positions depend only on a dim, which their layer reads from its carrier."""
    text = """g (float[batch, 8] x) => (int64[] positions, float[] y) {
        shape = Shape(x)  n = Gather(shape, zero)  positions = Range(zero, n, one)
        top = ReduceMax(x, last)  y = Sub(x, top) }"""
    path = from_text(tmp_path, text, {"zero": 0, "one": 1, "last": [-1]})
    counting, reducing = build(config_for(path, impl="plugin"), tmp_path, cpp_adapter)
    assert counting.carrier and not counting.plugin.inputs and reducing.plugin.library.startswith("reduction")


def build_nodes(folder, nodes, dtype=TensorProto.FLOAT, plugins=(), worker=WORKER):
    """Builds a network from x to y. It also has an input that nothing uses, which TensorRT warns of."""
    x, unused, y = (helper.make_tensor_value_info(name, dtype, (4, 4)) for name in ("x", "unused", "y"))
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(adapter.NAMESPACE, 1)]
    model = helper.make_model(helper.make_graph(nodes, "test", [x, unused], [y]), opset_imports=opsets, ir_version=10)
    onnx.save(model, folder / NETWORK_FILE)
    job = Job("tensorrt-rtx", str(folder), [], dict.fromkeys(plugins, ()), None, 3, False, None)
    tensorrt_builder.run_worker([sys.executable, "-c", worker], job)


SQUARE = replace(PROBE, patches=[], inputs=[Spec("float32", (4, 4))], outputs=[Spec("float32", (4, 4))])


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return compile_probe(tmp_path_factory.mktemp("probe"))


def probed(config, probe, **overrides):
    """Lowers a config for standard TensorRT, with the probe in place of each kernel, as the GEMMs need a GPU."""
    validated = pipeline.validate(config, {"builder.architectures": "sm_90", **overrides})
    network, target = lowered_for(validated, BACKENDS["tensorrt"]), target_for(validated.config.settings)
    return Compiled(validated, BACKENDS["tensorrt"], network, target, dict.fromkeys(units_of(network), probe), "no GPU")


def test_the_engine_holds_fused_blocks_with_their_tactics(tmp_path, probe, cpp_adapter, monkeypatch):
    """The test chooses the tactics, as only a GPU can time them."""

    def time_tactics(bundle, plan, domain):
        return [Tuned("GPU", {"batch": 3}, {step.plugin.name: "2" for step in plan.steps[1::2]})]

    monkeypatch.setattr(tensorrt_tuning, "time_tactics", time_tactics)
    compiled = probed(small_swin(tmp_path, embed=96, depths=(2,), heads=(3,))[0], probe, impl="auto")
    kinds = {node.name: node.kind for node in compiled.network.nodes}
    layers = build_compiled(compiled, tmp_path, cpp_adapter)
    found = [(kinds[layer.plugin.name], layer.tactics) for layer in layers]
    assert found == [("attention_block", {}), ("mlp", {(3,): 2})] * 2


LOGGING_MEMORY = """
import tensorrt_rtx as trt
from pipeline.runtime import editions
logger = trt.Logger(trt.Logger.INFO)
editions.start = lambda _: logger
"""


def test_the_builder_plans_memory_only_for_tactics_that_can_run(tmp_path, probe, cpp_adapter, monkeypatch):
    """At 5000 rows the probe's first tactic needs 500,000 bytes. Its own choice never needs more than 1900."""

    def run_worker(command, job):
        script = LOGGING_MEMORY + (CPP_WORKER if cpp_adapter else WORKER)
        command = [sys.executable, "-c", script, Path(job.folder) / adapter.ADAPTER_FILE]
        done = subprocess.run(command, input=json.dumps(asdict(job)), cwd=ROOT, capture_output=True, text=True)
        planned.append(int(re.search(r"Total Activation Memory: (\d+)", done.stdout + done.stderr)[1]))

    planned = []
    monkeypatch.setattr(tensorrt_builder, "run_worker", run_worker)
    model = one_op("gelu", [noise((2, 1))], shapes={"x0": ["n", 1]}, extra=dynamic(n=(1, 2, 5000)))
    for tactic in ("1", "2"):
        choices = [Tuned("GPU", {"n": 5000}, {"y": tactic})]
        monkeypatch.setattr(tensorrt_tuning, "time_tactics", lambda *_, choices=choices: choices)
        (folder := tmp_path / tactic).mkdir()
        build_compiled(probed(model.write(folder, impl="plugin"), probe), folder, cpp_adapter)
    assert planned[0] > 500_000 and 1900 < planned[1] < 50_000


@pytest.fixture
def build_probe(tmp_path, probe, cpp_adapter):
    (tmp_path / PLUGINS_FOLDER).mkdir()
    shutil.copy(probe, tmp_path / PLUGINS_FOLDER)
    if cpp_adapter:
        shutil.copy(cpp_adapter, tmp_path / adapter.ADAPTER_FILE)

    def run(text, version=VERSION):
        attrs = {"plugin_namespace": adapter.NAMESPACE, "plugin_version": version, adapter.FIELD: text}
        node = helper.make_node(adapter.NAME, ["x"], ["y"], "y|0", domain=adapter.NAMESPACE, **attrs)
        build_nodes(tmp_path, [node], plugins=[probe.name])

    return run


@pytest.mark.parametrize("cpp_adapter", ["python"], indirect=True)  # `loadLibrary` hands over only the current one
def test_a_network_of_the_first_version_still_builds(build_probe, tmp_path):
    text = replace(describe_layer(SQUARE)[0], version=FIRST_VERSION).dump()
    build_probe(text, FIRST_VERSION)
    assert text.encode() in (tmp_path / ENGINE_FILE).read_bytes()


@pytest.mark.parametrize(("failure", "cause"), [("workspace", "size its workspace"), ("tactics", "list its tactics")])
def test_a_failing_callback_fails_the_build(build_probe, tmp_path, failure, cause):
    with pytest.raises(pipeline.PipelineError, match=f"op blocks.0.probe.*the probe cannot {cause}") as caught:
        build_probe(describe_layer(failing(SQUARE, failure))[0].dump())
    assert str(caught.value).count("the probe cannot") == 1
    assert not (tmp_path / ENGINE_FILE).exists()


def test_a_damaged_description_fails_the_build(build_probe):
    with pytest.raises(pipeline.PipelineError, match="description is damaged"):
        build_probe(describe_layer(SQUARE)[0].dump()[:70])


def test_warnings_survive_a_crash(build_probe):
    with pytest.raises(pipeline.PipelineError, match=r"(?s)crashed while building \(SIGABRT\).*Unused Input: unused"):
        build_probe(describe_layer(failing(SQUARE, "crash"))[0].dump())


def test_errors_survive_a_crash(tmp_path):
    """The worker aborts before it can word the parser's refusal, so only what TensorRT logged is left."""
    crashing = f"import os, {Job.__module__} as worker; worker._refusal = lambda error: os.abort(); worker.main()"
    nodes = [
        helper.make_node("Cast", ["x"], ["half"], to=TensorProto.FLOAT16),
        helper.make_node("MatMul", ["x", "half"], ["y"]),
    ]
    with pytest.raises(
        pipeline.PipelineError, match=r"(?s)crashed while building \(SIGABRT\).*must have same input types"
    ):
        build_nodes(tmp_path, nodes, worker=crashing)


def test_warnings_become_notes(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "pipeline"):
        build_nodes(tmp_path, [helper.make_node("Neg", ["x"], ["y"], "y|0")], TensorProto.INT64)
    assert any(message.endswith("TensorRT warns: Unused Input: unused") for message in caplog.messages)
    assert all("unused" in message and "Int64" not in message for message in caplog.messages)


@pytest.mark.parametrize(
    ("op", "dtype", "refusal"),
    [
        ("Det", TensorProto.FLOAT, "op y: TensorRT does not support the ONNX op Det$"),
        ("Unheard", TensorProto.FLOAT, "op y: TensorRT does not support the ONNX op Unheard$"),
        ("Sqrt", TensorProto.INT32, "op y: TensorRT refuses its Sqrt node: This version .*INT32"),
        ("Neg", TensorProto.INT16, r"(?s)input x: Failed to convert.*INT16"),
    ],
)
def test_a_refusal_gives_its_cause(tmp_path, op, dtype, refusal):
    with pytest.raises(pipeline.InputError, match=refusal) as caught:
        build_nodes(tmp_path, [helper.make_node(op, ["x"], ["y"], "y|0")], dtype)
    assert "cudaError" not in str(caught.value) and "Begin node" not in str(caught.value)
