"""The C++ adapter, compiled against TensorRT's headers and loaded into its lean runtime by a program with no Python."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cuda import pathfinder
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.backends.network_file import describe_layer
from pipeline.base.dims import arithmetic, concrete, evaluate
from pipeline.base.dtypes import DTYPES, numpy_dtype
from pipeline.base.specs import FORMATS, Spec
from pipeline.bundle.bundle import ADAPTER_FILE
from pipeline.compiler.adapter import compile_adapter, find_headers
from pipeline.compiler.toolchain import find_toolchain, run_nvcc
from pipeline.runtime import adapter
from pipeline.runtime.description import FIRST_VERSION, VERSION
from pipeline.runtime.gpu import find_gpu
from pipeline.runtime.plugins import load_library
from tests.harness import ROOT, double, error_of, noise, one_op
from tests.ops.test_reverse_roll import dynamic_map
from tests.runtime.probing import (
    FIRST_VERSION_TEXT,
    HERE,
    PROBE,
    PROFILES,
    RANGE,
    REFUSAL,
    M,
    N,
    compile_probe,
    failing,
    input_shapes,
    tuned,
)
from tests.runtime.test_adapter import create, described, ranged
from tests.swin import small_swin

HEADERS = find_headers("11")
LEAN = importlib.util.find_spec("tensorrt_lean_libs")
pytestmark = [
    pytest.mark.skipif(isinstance(HEADERS, str), reason=str(HEADERS)),
    pytest.mark.skipif(not LEAN, reason="TensorRT's lean runtime is not installed"),
]

FIRST_RELEASE = "6f2a35646c89bed15356cd161bbf9a644051a073"


def lean_library():
    return Path(LEAN.origin).parent / "libnvinfer_lean.so.11"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    links, folder = {"tests": HERE, "headers": HEADERS.folder}, tmp_path_factory.mktemp("host")
    arguments = ["tests/host.cpp", "-std=c++17", "-Iheaders", "-w", "-ldl"]
    program, _ = run_nvcc(find_toolchain(), HERE / "host.cpp", links, arguments, folder)

    def run(*steps, ok=True, cwd=None, **environment):
        command = [program, "tensorrt", lean_library(), *steps]
        done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment)
        assert done.returncode == (0 if ok else 1), done.stderr
        assert not (ok and "trt-pipeline" in done.stderr), done.stderr
        return done.stdout.splitlines() if ok else done.stderr

    return run


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    """A folder with the adapter and the probe."""
    folder = tmp_path_factory.mktemp("mödel a") / "plugins"
    folder.mkdir()
    shutil.copy(compile_adapter(HEADERS), folder.parent / ADAPTER_FILE)
    compile_probe(folder)
    return folder


def adapter_in(folder):
    return folder.parent / ADAPTER_FILE


def write_layer(parent, plugin, dims, corners=None, arrays=(), shapes=None, profiles=()):
    folder = Path(tempfile.mkdtemp(dir=parent))
    (folder / "description").write_text(describe_layer(plugin, profiles)[0].dump())
    (folder / "version").write_text(VERSION)
    columns = [
        *(input_shapes(plugin, corner) for corner in corners or [dims] * 3),
        shapes or input_shapes(plugin, dims),
    ]
    words = [number for row in zip(*columns, strict=True) for shape in row for number in (len(shape), *shape)]
    (folder / "shapes").write_text(" ".join(map(str, [len(columns[0]), *words])))
    for index, array in enumerate(arrays):
        (folder / f"in{index}").write_bytes(array.tobytes())
    return folder


def launches(lines):
    return [line for line in lines if line.startswith("launch")]


def test_a_layer_from_creation_to_launch(host, plugins, tmp_path):
    lines = host("dlopen", adapter_in(plugins), "layer", write_layer(tmp_path, PROBE, {"n": 4, "m": 7}, RANGE))
    assert lines == [
        f"plugin {adapter.NAMESPACE} {adapter.NAME} {VERSION}",
        "tensor 1 0 16 3",  # HALF, LINEAR
        "tensor 2 5 5 2 2",  # INT8, CHW32
        "tensor 3 0 7",  # the carrier
        "tensor 0 0 4 7",
        "tensor 7 0",  # BF16
        "workspace 3855",  # tactic 1 needs 3600 at the largest corner, and aligning it up to 255 more
        "launch state 7 tactic 0 workspace 768 stream 99 attrs 5 28 -1 | at 1 dtype 1 format 0 shape 16 3 | at 0"
        " | at 2 dtype 3 format 3 shape 5 2 2 | at 4 dtype 0 format 0 shape 4 7 | at 5 dtype 2 format 0 shape",
    ]


def test_tactics_are_offered_for_static_shapes(host, plugins, tmp_path):
    lines = host("dlopen", adapter_in(plugins), "layer", write_layer(tmp_path, PROBE, {"n": 4, "m": 7}))
    assert [line.split()[4] for line in launches(lines)] == ["0", "0", "1", "2"]


def test_a_tuned_layer_runs_its_stored_tactics_in_its_stored_workspace(host, plugins, tmp_path):
    load_library(plugins / PROBE.library, ())

    def run(dims, corners):
        layer = write_layer(tmp_path, PROBE, dims, corners)
        (layer / "description").write_text(tuned(describe_layer(PROBE)[0]).dump())
        *_, workspace, launch = lines = host("dlopen", adapter_in(plugins), "layer", layer)
        assert launches(lines) == [launch]  # TensorRT is offered no tactics
        return int(workspace.split()[1]) - 255, int(launch.split()[4])

    points = [(6, 2), (9, 8), (6, 3), (2, 6)]
    assert [run({"n": n, "m": m}, RANGE) for n, m in points] == [(2400, 1), (2400, 2), (2400, 0), (2400, 0)]
    assert run(RANGE[0], None) == (400, 0)


def test_types_are_numbered_as_in_tensorrt(host, plugins, tmp_path):
    trt = pytest.importorskip("tensorrt_lean_bindings")
    outputs = [Spec(dtype, (1,)) for dtype in DTYPES] + [Spec("float16", (1,), layout) for layout in FORMATS]
    layer = write_layer(tmp_path, replace(PROBE, outputs=outputs), RANGE[0])
    found = [line.split()[1:3] for line in host("dlopen", adapter_in(plugins), "layer", layer) if "tensor" in line][3:]
    assert [trt.DataType(int(code)).name for code, _ in found[:8]] == [traits.tensorrt for traits in DTYPES.values()]
    header = (HEADERS.folder / "NvInferRuntimePlugin.h").read_text() + (HEADERS.folder / "NvInferRuntime.h").read_text()
    assert all(f"k{name} = {code}," in header for name, (_, code) in zip(FORMATS, found[8:], strict=True))


def combined(parts):
    operation, left, right = parts
    return arithmetic(operation, left, right * right + 1 if operation == "//" else right)


SIZES = st.recursive(
    st.sampled_from([N, M]) | st.integers(-9, 9),
    lambda inner: st.tuples(st.sampled_from(["+", "*", "//", "min", "max"]), inner, inner).map(combined),
    max_leaves=6,
)


@settings(max_examples=40)
@given(sizes=st.tuples(SIZES, SIZES, SIZES), n=st.integers(1, 9), m=st.integers(1, 8))
def test_both_adapters_make_the_same_launch(host, plugins, sizes, n, m):
    trt = pytest.importorskip("tensorrt_lean_bindings")
    output = Spec("float32", (arithmetic("max", sizes[2], 1),))
    plugin, dims = replace(PROBE, patches=[(8, sizes[0]), (16, sizes[1])], outputs=[output]), {"n": n, "m": m}
    lines = host("dlopen", adapter_in(plugins), "layer", write_layer(plugins.parent, plugin, dims, RANGE))
    (line,) = launches(lines)
    assert f"attrs 5 {evaluate(sizes[0], dims)} {evaluate(sizes[1], dims)} |" in line
    assert f"tensor 0 0 {concrete(output.shape, dims)[0]}" in lines

    load_library(plugins / "probe.so", ())
    layer = create(trt, adapter.fields(trt, describe_layer(plugin)[0].dump()))
    corners = [ranged(trt, *row) for row in zip(*(input_shapes(plugin, corner) for corner in RANGE), strict=True)]
    assert f"workspace {layer.get_workspace_size(corners, [])}" in lines
    inputs = [described(trt, shape) for shape in input_shapes(plugin, dims)]
    with tempfile.TemporaryFile("w+") as printed:
        stdout = os.dup(1)
        os.dup2(printed.fileno(), 1)
        try:
            layer.enqueue(inputs, [], range(1, len(inputs) + 1), [len(inputs) + 1], 640, 99)
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        printed.seek(0)
        assert printed.read() == line + "\n"


@pytest.mark.parametrize(
    "steps",
    [
        "load_library",
        "dlopen load_library",
        "dlopen dlclose",
        "load_library deregister_library load_library",
        "dlopen chdir",
    ],
)
def test_each_way_to_load_it(host, plugins, tmp_path, steps):
    words = [word for step in steps.split() for word in (step, "/" if step == "chdir" else ADAPTER_FILE)]
    assert launches(host(*words, "layer", write_layer(tmp_path, PROBE, RANGE[0]), cwd=plugins.parent))


def test_it_registers_when_it_is_preloaded(host, plugins, tmp_path):
    folder = shutil.copytree(plugins, tmp_path / "plugins")  # LD_PRELOAD takes no spaces
    environment = {"LD_PRELOAD": str(adapter_in(folder)), "LD_LIBRARY_PATH": str(lean_library().parent)}
    assert launches(host("layer", write_layer(tmp_path, PROBE, RANGE[0]), **environment))


def test_without_tensorrt_it_loads_and_says_so(plugins):
    script = "import ctypes, sys; assert ctypes.CDLL(sys.argv[1]).getCreators(ctypes.byref(ctypes.c_int()))"
    done = subprocess.run([sys.executable, "-c", script, adapter_in(plugins)], capture_output=True, text=True)
    assert done.returncode == 0
    assert "libnvinfer.so.11" in done.stderr or shutil.which("trtexec")


@pytest.mark.parametrize("how", ["dlopen", "load_library"])
def test_two_models_in_one_process_each_find_their_kernels(host, plugins, tmp_path, how):
    other = shutil.copytree(plugins, tmp_path / "b/plugins")
    (other / "probe.so").rename(other / "other.so")
    layers = [write_layer(tmp_path, replace(PROBE, library=name), RANGE[0], RANGE) for name in ("other.so", "probe.so")]
    assert "cannot find other.so" in host(how, adapter_in(plugins), "layer", layers[0], ok=False)
    lines = host(how, adapter_in(plugins), "dlopen", adapter_in(other), "layer", layers[0], "layer", layers[1])
    assert len(launches(lines)) == 2


SIDE_BY_SIDE = """
import sys, pathlib, tensorrt_lean_bindings as trt
from pipeline.runtime import adapter
from pipeline.runtime.description import VERSION
from pipeline.runtime.plugins import load_library
text, probe, *bundles = sys.argv[1:]
load_library(pathlib.Path(probe), ())
for bundle in bundles:
    adapter.register(trt, pathlib.Path(bundle))
    creator = trt.get_plugin_registry().get_creator(adapter.NAME, VERSION, adapter.NAMESPACE)
    layer = trt.IPluginCreatorV3One.create_plugin(creator, "x", adapter.fields(trt, text), trt.TensorRTPhase.RUNTIME)
    print("python" if hasattr(layer, "description") else layer and "c++")
"""


def test_it_takes_over_from_the_python_adapter_and_finds_what_python_loaded(plugins, tmp_path):
    elsewhere = shutil.copy(plugins / "probe.so", tmp_path / "elsewhere.so")
    text = describe_layer(replace(PROBE, library="elsewhere.so"))[0].dump()
    command = [sys.executable, "-c", SIDE_BY_SIDE, text, elsewhere, tmp_path, plugins.parent, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["python", "c++", "c++"]), done.stderr


def test_failures_name_the_op(host, plugins, tmp_path):
    def fails(layer):
        return host("dlopen", adapter_in(plugins), "layer", layer, ok=False)

    assert "op blocks.0.probe: the probe was told to fail" in fails(
        write_layer(tmp_path, failing(PROBE, "launch"), RANGE[0])
    )
    odd = write_layer(tmp_path, PROBE, RANGE[0], RANGE, shapes=[(17, 3), (5, 2, 2), (7,)])
    assert "op blocks.0.probe: the shapes of its tensors are not" in fails(odd)


@pytest.mark.parametrize(("n", "m", "fits"), [(8, 4, True), (3, 5, True), (5, 2, False), (6, 2, False), (4, 7, False)])
def test_a_shape_must_keep_the_multiples_of_one_profile(host, plugins, tmp_path, n, m, fits):
    layer = write_layer(tmp_path, PROBE, {"n": n, "m": m}, RANGE, profiles=PROFILES)
    output = host("dlopen", adapter_in(plugins), "layer", layer, ok=fits)
    assert launches(output) if fits else REFUSAL.format(n=n, m=m) in output


def first_version_layer(parent, library=PROBE.library):
    layer = write_layer(parent, PROBE, {"n": 4, "m": 7}, RANGE)
    (layer / "description").write_text(FIRST_VERSION_TEXT.replace(PROBE.library, library))
    (layer / "version").write_text(FIRST_VERSION)
    return layer


@pytest.mark.parametrize("how", ["dlopen", "load_library"])
def test_a_layer_of_the_first_version_runs_in_the_workspace_that_it_had(host, plugins, tmp_path, how):
    lines = host(how, adapter_in(plugins), "layer", first_version_layer(tmp_path))
    assert lines[0].endswith(f" {FIRST_VERSION}") and "workspace 3600" in lines
    assert "workspace 640 stream 99 attrs 5 28 -1 |" in lines[-1]


@pytest.fixture(scope="module")
def old_plugins(tmp_path_factory, plugins):
    """The plugins of a bundle from the first release, whose adapter is compiled from the repository's history."""
    folder = tmp_path_factory.mktemp("old")
    archive = subprocess.run(["git", "archive", FIRST_RELEASE, "plugin_src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout does not have the first release's commit")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.compiler.adapter.PLUGIN_SRC", folder / "plugin_src")
        patch.setattr("pipeline.compiler.adapter.SOURCE", folder / "plugin_src/tensorrt/adapter.cpp")
        patch.setenv("TRT_PIPELINE_CACHE", str(folder / "cache"))
        library = compile_adapter(HEADERS)
    (folder / "plugins").mkdir()
    shutil.copy(library, folder / ADAPTER_FILE)
    shutil.copy(plugins / PROBE.library, folder / "plugins/old.so")
    return folder / "plugins"


@pytest.mark.parametrize("how", ["dlopen dlopen", "load_library dlopen", "dlopen load_library"])
@pytest.mark.parametrize("old_first", [True, False])
def test_an_old_adapter_and_a_new_one_share_a_process(host, plugins, old_plugins, tmp_path, how, old_first):
    folders = [old_plugins, plugins] if old_first else [plugins, old_plugins]
    loads = [word for step, folder in zip(how.split(), folders, strict=True) for word in (step, adapter_in(folder))]
    new, odd = (write_layer(tmp_path, PROBE, {"n": n, "m": 2}, RANGE, profiles=PROFILES) for n in (4, 5))
    lines = host(*loads, "layer", first_version_layer(tmp_path, "old.so"), "layer", new)
    assert [line.split()[6] for line in launches(lines)] == ["640", "768"]
    assert REFUSAL.format(n=5, m=2) in host(*loads, "layer", odd, ok=False)


def test_an_old_adapter_leaves_new_layers_to_the_python_adapter(plugins, old_plugins):
    text, bundles = describe_layer(PROBE)[0].dump(), [old_plugins.parent, plugins.parent]
    command = [sys.executable, "-c", SIDE_BY_SIDE + "adapter.take_failures()", text, plugins / PROBE.library, *bundles]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["python", "c++"]), done.stderr


DELETING = """
import ctypes, gc, sys, tensorrt_lean_bindings as trt
from pipeline.runtime import adapter
from pipeline.runtime.description import VERSION
deleter, tensorrt, text = sys.argv[1:]
adapter.register(trt)
kind = adapter._plugin_class(trt)
destroy, destroyed = kind.destroy, []
kind.destroy = lambda self: destroyed.append(destroy(self))
for _ in range(100):
    ctypes.CDLL(deleter).make_and_delete(ctypes.CDLL(tensorrt).getPluginRegistry, VERSION.encode(), text.encode())
    gc.collect(0)
print(len(destroyed))
"""


def test_tensorrt_can_delete_python_layers_that_it_has_not_queried(tmp_path):
    arguments = ["tests/deleter.cpp", "-std=c++17", "-shared", "-cudart=none", "-Xcompiler=-fPIC", "-Iheaders", "-w"]
    links = {"tests": HERE, "headers": HEADERS.folder}
    deleter, _ = run_nvcc(find_toolchain(), HERE / "deleter.cpp", links, arguments, tmp_path)
    command = [sys.executable, "-c", DELETING, deleter, lean_library(), describe_layer(PROBE)[0].dump()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "400\n", "")


def test_a_damaged_description_is_refused(host, plugins, tmp_path):
    layer = write_layer(tmp_path, PROBE, RANGE[0], profiles=PROFILES)
    load_library(plugins / PROBE.library, ())
    words = tuned(describe_layer(PROBE, PROFILES)[0]).dump().split()
    texts = [" ".join(words[:end]) for end in range(len(words))]
    texts += ["2 ../" + " ".join(words[1:]), " ".join([*words[:4], "1", *["+"] * 100_000]), json.dumps({"plugin": {}})]
    texts += [
        " ".join(words).replace(old, new) for old, new in [("dim 1", "dim 2"), (" 16 ", " 17 "), ("4 8 4", "4 8 0")]
    ]
    for text in texts:
        (layer / "description").write_text(text)
        assert "description is damaged" in host("dlopen", adapter_in(plugins), "layer", layer, ok=False), text


def moved_bundle(config, folder, **overrides):
    """Returns its plugins, its layers with the names of their tensors, and its weights' offsets."""
    built = pipeline.build(
        config, {"backend": "cuda", "builder.tune": False, **overrides}, folder / "built", check=False
    )
    assert ADAPTER_FILE in built.manifest.files
    plan, moved = built.plan, built.path.rename(folder / "moved")
    offsets = {weight.name: weight.offset for weight in plan.weights}
    return moved / "plugins", [(step.plugin, step.tensors) for step in plan.steps], offsets


def with_cublas():
    folder = Path(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path).parent
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))}


def linear_layer(folder):
    x, weight = noise((70, 64), "fp16"), noise((48, 64), "fp16")
    plugins, ((plugin, _),), _ = moved_bundle(
        one_op("linear", [x], {}, {"weight": weight}, "fp16").write(folder), folder
    )
    return plugins, write_layer(folder, plugin, {}, arrays=[x, weight]), double(x) @ double(weight).T


def test_a_moved_bundles_kernel_needs_cublas_on_the_loaders_path(host, tmp_path):
    plugins, layer, _ = linear_layer(tmp_path)
    if "libcublasLt.so.13 => not found" not in subprocess.getoutput(f"ldd {plugins}/linear-*.so"):
        pytest.skip("cuBLASLt is on this machine's loader path")
    message = host("dlopen", adapter_in(plugins), "layer", layer, ok=False)
    assert "libcublasLt.so.13" in message and "LD_LIBRARY_PATH" in message
    # It gets as far as the launch, which cannot succeed on the made-up pointers of a run without `gpu_layer`.
    if isinstance(find_gpu(), str):
        assert "op y:" in host("dlopen", adapter_in(plugins), "layer", layer, ok=False, **with_cublas())


@pytest.mark.gpu
@pytest.mark.parametrize("how", [["dlopen"], ["runtime", "", "load_library"]], ids=["static", "dynamic"])
def test_enqueue_with_every_tactic(host, tmp_path, how):
    plugins, layer, expected = linear_layer(tmp_path)
    host(*how, adapter_in(plugins), "gpu_layer", layer, **with_cublas())
    results = [np.fromfile(path, "float16").reshape(70, 48) for path in layer.glob("out0-*")]
    assert len(results) >= 3 and all(error_of(result, expected) < 1e-3 for result in results)


@pytest.mark.gpu
def test_a_runtimes_own_registry_finds_both_versions(host, plugins, tmp_path):
    layers = ["layer", first_version_layer(tmp_path), "layer", write_layer(tmp_path, PROBE, RANGE[0], RANGE)]
    assert len(launches(host("runtime", "", "load_library", adapter_in(plugins), *layers))) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(1, 4, 4), (33, 8, 20)])
def test_enqueue_with_dims_from_the_carrier(host, tmp_path, size):
    model, expected = dynamic_map("fp16", *size)
    plugins, ((plugin, _),), _ = moved_bundle(model.write(tmp_path), tmp_path)
    dims = dict(zip(model.extra["dims"], size, strict=True))
    layer = write_layer(tmp_path, plugin, dims, arrays=[model.inputs["x0"]])
    host("dlopen", adapter_in(plugins), "gpu_layer", layer)
    np.testing.assert_array_equal(np.fromfile(layer / "out0-0", "float16").reshape(expected.shape), expected)


@pytest.mark.gpu
def test_swin_layer_by_layer_between_the_corners(host, tmp_path):
    """At batch 2 its fused MLP takes more workspace than at batch 1, 3 or 9."""
    config, forward = small_swin(tmp_path, embed=96, depths=(2,), heads=(3,))
    plugins, steps, offsets = moved_bundle(config, tmp_path)
    dims, corners = {"batch": 2}, [{"batch": batch} for batch in (1, 3, 9)]
    weights, tensors = np.fromfile(plugins.parent / "weights.bin", np.uint8), {"image": noise((2, 3, 56, 56))}
    for plugin, names in steps:
        arrays = [
            weights[offsets[name] :][: spec.nbytes(dims)] if name in offsets else tensors[name]
            for name, spec in zip(names, filter(None, plugin.inputs), strict=False)
        ]
        layer = write_layer(tmp_path, plugin, dims, corners, arrays)
        host("dlopen", adapter_in(plugins), "gpu_layer", layer, **with_cublas())
        tensors[names[-1]] = np.fromfile(layer / "out0-0", numpy_dtype(plugin.outputs[0].dtype))
    assert error_of(tensors["logits"].reshape(2, -1), forward(tensors["image"])) < 1e-2
