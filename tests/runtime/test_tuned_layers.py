"""The tactics and the workspace size that a build stores in a layer, and what both adapters do with them."""

import ctypes
import functools
import itertools
import statistics

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.backends.network_file import describe_layer
from pipeline.backends.tensorrt_tuning import (
    MAX_SHAPES,
    DefaultWorkspaces,
    outside_operands,
    tuned_network,
    with_tuning,
)
from pipeline.base.dims import concrete
from pipeline.bundle.plan import Plan, Step, Tuned, Weight
from pipeline.compiler.adapter import compile_adapter, find_headers
from pipeline.compiler.toolchain import find_toolchain, run_nvcc
from pipeline.config.schema import Range
from pipeline.ir import Domain
from pipeline.runtime import adapter
from pipeline.runtime.description import Description
from pipeline.runtime.engine import Engine
from pipeline.runtime.gpu import DeviceBuffer
from pipeline.runtime.plugins import Call, Plugin
from tests.harness import error_of, noise
from tests.runtime.probing import HERE, PROBE, RANGE, input_shapes, tuned
from tests.runtime.test_adapter import create, described, enqueue_probe, probe, ranged, trt  # noqa: F401 (fixtures)
from tests.swin import small_swin

pytestmark = pytest.mark.usefixtures("probe")
LAYER = describe_layer(PROBE)[0]


def domain(*spans):
    return Domain([{"n": Range(min=low, opt=low, max=high), "m": Range(min=1, opt=2, max=8)} for low, high in spans])


def choice(name, n, m=2):
    return Tuned("GPU", {"n": n, "m": m, "unseen": 7}, {PROBE.name: name, "another": "2"})


def test_the_workspace_is_measured_between_the_corners():
    """Left to choose, the probe needs 400 bytes for each n below 5, and none from there on."""
    assert DefaultWorkspaces(domain((1, 9))).largest(LAYER) == 1600
    assert DefaultWorkspaces(domain((1, 2), (5, 9))).largest(LAYER) == 800
    assert DefaultWorkspaces(domain((1, MAX_SHAPES))).largest(LAYER) is None


@settings(max_examples=30)
@given(names=st.dictionaries(st.integers(1, 9), st.sampled_from(["1", "2"])))
def test_every_launch_fits_in_the_workspace_and_one_fills_it(names):
    choices = [choice(name, n) for n, name in names.items()]
    stored = Description.load(with_tuning(LAYER, choices, DefaultWorkspaces(domain((1, 9))).largest(LAYER)).dump())
    assert stored.tactics == {(2, n): int(name) for n, name in names.items()}
    calls = [
        Call(Plugin(PROBE), {"n": n, "m": m}, stored.tactics.get((m, n), 0))
        for n, m in itertools.product(range(1, 10), range(1, 9))
    ]
    assert stored.workspace_bytes == max(call.workspace_bytes() for call in calls)


def test_a_tactic_runs_only_at_the_dims_that_it_was_tuned_for(trt, capfd):  # noqa: F811
    for n, m, tactic in [(6, 2, 1), (9, 8, 2), (6, 3, 0), (2, 6, 0)]:
        assert enqueue_probe(trt, tuned(LAYER).dump(), {"n": n, "m": m}) == 2400 + 255
        assert f" tactic {tactic} " in capfd.readouterr().out


def test_tensorrt_does_not_tune_it_again_or_reuse_an_earlier_choice(trt):  # noqa: F811
    plain, settled = (create(trt, adapter.fields(trt, layer.dump())) for layer in (LAYER, tuned(LAYER)))
    static = [ranged(trt, *[shape] * 3) for shape in input_shapes(PROBE, RANGE[0])]
    for layer in (plain, settled):
        layer.configure_plugin(static, [])
    assert (plain.get_valid_tactics(), settled.get_valid_tactics()) == ([1, 2, 3], [])
    assert plain.timing_cache_id != settled.timing_cache_id
    assert settled.get_workspace_size(static, []) == 400 + 255  # a small profile does not pay for a large one


def test_the_tuner_supplies_what_native_layers_would():
    steps = [Step(PROBE, ["x", "weight", "a", "b"]), Step(PROBE, ["b", "native", "c", "d"])]
    first, _, second = PROBE.inputs
    assert outside_operands(Plan(steps, [Weight("weight", second, 0)])) == {"x": first, "native": second}


def python_layer(trt, text, _):  # noqa: F811
    layer = create(trt, adapter.fields(trt, text), "RUNTIME")

    def enqueue(inputs, shapes, pointers, workspace, stream):
        tensors = [described(trt, shape) for shape in shapes]
        layer.enqueue(tensors[:inputs], tensors[inputs:], pointers[:inputs], pointers[inputs:], workspace, stream)

    return enqueue


@functools.cache
def cpp_libraries(folder):
    if isinstance(headers := find_headers("11"), str):
        pytest.skip(headers)
    arguments = ["tests/driver.cpp", "-std=c++17", "-shared", "-cudart=none", "-Xcompiler=-fPIC", "-Iheaders", "-w"]
    links = {"tests": HERE, "headers": headers.folder}
    driver = ctypes.CDLL(str(run_nvcc(find_toolchain(), HERE / "driver.cpp", links, arguments, folder)[0]))
    driver.make_layer.restype = ctypes.c_void_p
    return driver, ctypes.CDLL(str(compile_adapter(headers)))


def cpp_layer(_, text, folder):
    driver, library = cpp_libraries(folder)
    assert (layer := ctypes.c_void_p(driver.make_layer(library.getCreators, text.encode())))

    def enqueue(inputs, shapes, pointers, workspace, stream):
        sizes = np.array([number for shape in shapes for number in (len(shape), *shape)], np.int64)
        operands, rest = (ctypes.c_void_p * len(pointers))(*pointers), map(ctypes.c_void_p, (workspace, stream))
        assert driver.enqueue_layer(layer, inputs, len(shapes) - inputs, sizes.ctypes, operands, *rest) == 0

    return enqueue


@pytest.mark.gpu
@pytest.mark.parametrize("make_layer", [python_layer, cpp_layer])
def test_the_adapters_are_as_fast_as_the_cuda_back_end(trt, tmp_path, monkeypatch, make_layer):  # noqa: F811
    """The layers are tuned first, with an empty cache of tactics. The cuda engine then finds the same ones there."""
    (tactics := tmp_path / "tactics").mkdir()
    (driver := tmp_path / "driver").mkdir()
    monkeypatch.setattr("pipeline.backends.tuning.cache_dir", lambda _: tactics)
    monkeypatch.setattr("pipeline.backends.tuning.is_busy", lambda _: False)
    config, forward = small_swin(tmp_path, size=224, embed=96, depths=(2, 2), heads=(3, 6))
    untuned = pipeline.build(config, {"backend": "cuda", "builder.tune": False}, tmp_path / "untuned", check=False)
    network, plan = pipeline.compile(config, {"backend": "cuda"}).network, untuned.plan
    with tuned_network(untuned, network, plan, tune=True) as file:
        nodes = onnx.load(file, load_external_data=False).graph.node
    texts = [attr.s.decode() for node in nodes for attr in node.attribute if attr.name == adapter.FIELD]
    layers = [(Description.load(text), make_layer(trt, text, driver)) for text in texts]
    assert any(layer.workspace_bytes is not None for layer, _ in layers) and any(tactics.iterdir())
    engine = Engine(pipeline.build(config, {"backend": "cuda"}, tmp_path / "cuda", check=False))

    for case in network.domain.cases():
        image = noise((case.dims["batch"], 3, 224, 224))
        with engine.prepared({"image": image}) as (program, pointers, scratch, stream):
            where = program.addresses(pointers, scratch)
            sizes = [layer.workspace_bytes or 0 for layer, _ in layers] + [c.workspace_bytes() for c in program.calls]
            workspace = DeviceBuffer(engine.gpu, max(sizes) + 256)
            launches = []
            for step, (layer, enqueue) in zip(plan.steps, layers, strict=True):
                inputs = input_shapes(step.plugin, case.dims)
                shapes = inputs + [concrete(spec.shape, case.dims) for spec in step.plugin.outputs]
                addresses = [where[name] for name in step.tensors]
                addresses[-len(step.plugin.outputs) : -len(step.plugin.outputs)] = [0] * layer.carrier
                arguments = len(inputs), shapes, addresses, workspace.pointer, stream.address
                launches.append(functools.partial(enqueue, *arguments))

            def through_adapters(launches=launches):
                for launch in launches:
                    launch()

            through_adapters()
            ours = stream.capture(through_adapters)
            rival = stream.capture(functools.partial(program.enqueue, pointers, scratch, stream))
            graphs = itertools.cycle([rival, ours])
            times = stream.time(lambda graphs=graphs, stream=stream: stream.launch(next(graphs)), 20, 200)
            assert statistics.median(np.divide(times[1::2], times[::2])) < 1.03

            logits = np.full((len(image), 24), np.nan, np.float32)
            stream.copy(pointers["logits"], logits.ctypes.data, logits.nbytes)
            stream.launch(ours)
            stream.copy(logits.ctypes.data, pointers["logits"], logits.nbytes)
        assert error_of(logits, forward(image)) < 1e-2
