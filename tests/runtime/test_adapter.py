"""The adapter, driven through the real lean bindings of TensorRT 11, which have the plugin classes but no builder."""

import gc
from dataclasses import replace

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.backends.network_file import Layers, describe_layer
from pipeline.base.specs import Spec
from pipeline.runtime import adapter, editions
from pipeline.runtime.description import FIRST_VERSION, VERSION, VERSIONS, Description
from pipeline.runtime.gpu import Stream, get_gpu
from pipeline.runtime.plugins import load_library
from tests.harness import Guarded, Model, double, dynamic, error_of, noise, one_op
from tests.ops.test_reverse_roll import dynamic_map
from tests.runtime import probing
from tests.runtime.probing import FIRST_VERSION_TEXT, PROBE, RANGE, N, input_shapes
from tests.swin import small_swin


@pytest.fixture(scope="module")
def trt():
    return pytest.importorskip("tensorrt_lean_bindings", reason="TensorRT's lean runtime is not installed")


def first_layer(model, folder):
    """The description on the plugin's node in network.onnx, which is what TensorRT's parser hands the creator."""
    bundle = pipeline.build(model.write(folder, backend="cuda"), out=folder / "bundle", check=False)
    node = next(n for n in onnx.load(bundle.path / "network.onnx").graph.node if n.op_type == adapter.NAME)
    attrs = {attr.name: attr.s.decode() for attr in node.attribute}
    assert (attrs["plugin_namespace"], attrs["plugin_version"]) == (adapter.NAMESPACE, VERSION)
    return bundle, node, attrs[adapter.FIELD]


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    model, _ = dynamic_map("fp16", 2, 8, 8)
    return first_layer(model, tmp_path_factory.mktemp("layer"))


def create(trt, fields, phase="BUILD"):
    """Through TensorRT's C++ interface."""
    creator = adapter.python_creator(trt)
    assert [field.name for field in creator.field_names] == [adapter.FIELD]
    return trt.IPluginCreatorV3One.create_plugin(creator, "layer", fields, getattr(trt.TensorRTPhase, phase))


def described(trt, shape):
    tensor = trt.PluginTensorDesc()
    tensor.dims = trt.Dims(list(shape))
    return tensor


def ranged(trt, *corners):
    tensor = trt.DynamicPluginTensorDesc()
    tensor.min, tensor.opt, tensor.max = (trt.Dims(list(shape)) for shape in corners)
    return tensor


def test_shape_rule_reads_hidden_dims_from_the_carrier(layer):
    description = Description.load(layer[2])
    assert description.carrier and len(layer[1].input) == 2
    assert description.output_shapes([(30, 16, 6), (3, 8, 20)]) == [[3, 160, 6]]


def test_shape_rule_needs_no_carrier_for_a_dynamic_batch(tmp_path):
    attrs = {"window_size": 2, "input_resolution": 4}
    model = one_op(
        "reverse_roll", [noise((8, 4, 3))], attrs, shapes={"x0": ["4 * n", 4, 3]}, extra=dynamic(n=(1, 2, 9))
    )
    description = Description.load(first_layer(model, tmp_path)[2])
    assert not description.carrier
    assert description.output_shapes([(28, 4, 3)]) == [[7, 16, 3]]


def test_format_rule_takes_only_what_was_built(layer):
    description = Description.load(layer[2])
    offers = [(dtype, layout) for dtype in ("FLOAT", "HALF", "INT32") for layout in ("LINEAR", "HWC8")]
    taken = [[offer for offer in offers if description.accepts(position, *offer)] for position in range(3)]
    assert taken == [[("HALF", "LINEAR")], [("INT32", "LINEAR")], [("HALF", "LINEAR")]]


def test_it_registers_once(trt):
    for _ in range(2):
        adapter.register(trt)
    creators = [creator for creator in trt.get_plugin_registry().all_creators if creator.name == adapter.NAME]
    assert sorted(creator.plugin_version for creator in creators) == list(VERSIONS)


def test_enqueue_refuses_inputs_that_do_not_fit_each_other(trt, layer):
    for name, needs in layer[0].manifest.plugins.items():
        load_library(layer[0].path / "plugins" / name, needs)
    inputs = [described(trt, shape) for shape in [(31, 16, 6), (3, 8, 20)]]
    with pytest.raises(pipeline.InputError, match="not ones that the engine was built for"):
        create(trt, adapter.fields(trt, layer[2])).enqueue(inputs, [], [0, 0], [0], 0, 0)


def test_create_serialise_recreate_and_clone(trt, layer):
    plugin = create(trt, adapter.fields(trt, layer[2]))
    core = trt.IPluginV3.get_capability_interface(plugin, trt.PluginCapabilityType.CORE)
    assert (core.plugin_name, core.plugin_namespace, core.plugin_version) == (adapter.NAME, adapter.NAMESPACE, VERSION)
    assert plugin.num_outputs == 1
    assert plugin.get_output_data_types([trt.DataType.HALF, trt.DataType.INT32]) == [trt.DataType.HALF]
    plugin.set_tactic(3)
    stored = plugin.get_fields_to_serialize()
    gc.collect()
    litter = [bytes([255]) * size for size in range(2000) for _ in range(3)]  # takes over any memory that was freed
    assert litter and (stored[0].name, stored[0].data.tobytes().decode()) == (adapter.FIELD, layer[2])
    again = create(trt, stored, "RUNTIME")
    for copy in (again, plugin.clone(), plugin.attach_to_context(None)):
        assert copy is not plugin and copy.description == plugin.description
    assert plugin.clone().tactic == 2


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    load_library(probing.compile_probe(tmp_path_factory.mktemp("probe")), ())


def enqueue_probe(trt, text, dims, workspace=640):
    """Gives the workspace that the layer asks for. The probe prints its launch."""
    layer = create(trt, adapter.fields(trt, text))
    corners = [ranged(trt, *row) for row in zip(*(input_shapes(PROBE, corner) for corner in RANGE), strict=True)]
    layer.enqueue([described(trt, shape) for shape in input_shapes(PROBE, dims)], [], [1, 2, 3], [4, 5], workspace, 99)
    return layer.get_workspace_size(corners, [])


@pytest.mark.parametrize(("given", "aligned"), [(512, 512), (513, 768), (640, 768)])
def test_the_workspace_is_aligned_within_what_was_asked_for(trt, probe, capfd, given, aligned):
    asked = enqueue_probe(trt, describe_layer(PROBE)[0].dump(), RANGE[2], given)
    assert f"workspace {aligned} " in capfd.readouterr().out
    assert aligned + 3600 <= given + asked


def test_a_layer_of_the_first_version_runs_in_the_workspace_that_it_had(trt, probe, capfd):
    assert enqueue_probe(trt, FIRST_VERSION_TEXT, {"n": 4, "m": 7}) == 3600
    assert "workspace 640 stream 99 attrs 5 28 -1 |" in capfd.readouterr().out
    assert create(trt, adapter.fields(trt, FIRST_VERSION_TEXT)).plugin_version == FIRST_VERSION
    assert replace(describe_layer(PROBE)[0], version=FIRST_VERSION).dump() == FIRST_VERSION_TEXT


def test_a_shape_must_keep_the_multiples_of_one_profile(trt, probe, capfd):
    text = describe_layer(PROBE, probing.PROFILES)[0].dump()
    for n, m in [(4, 1), (8, 4), (3, 5), (6, 8)]:
        enqueue_probe(trt, text, {"n": n, "m": m})
        assert "launch" in capfd.readouterr().out
    for n, m in [(5, 2), (6, 2), (4, 7)]:
        adapter.take_failures()
        with pytest.raises(pipeline.InputError):
            enqueue_probe(trt, text, {"n": n, "m": m})
        assert adapter.take_failures() == [probing.REFUSAL.format(n=n, m=m)]
        assert not capfd.readouterr().out


def layers_of(folder, **dims):
    """Describes two layers that see only n, in a network whose other input has the other dims."""
    inputs = {"x": noise((1,)), "other": noise((1,) * (len(dims) - 1))}
    shapes = {"x": ["n"], "other": [name for name in dims if name != "n"]}
    ops = [{"name": "y", "op": "gelu", "inputs": ["x"]}]
    layers = Layers(pipeline.validate(Model(ops, inputs, shapes=shapes, extra=dynamic(**dims)).write(folder)).network)
    plugin = replace(PROBE, patches=[], inputs=[Spec("float32", (N,))], outputs=[Spec("float32", (N,))])
    return [layers.describe(plugin) for _ in range(2)]


def test_the_first_layer_checks_the_dims_that_no_plugin_uses(tmp_path):
    (first, carried), (second, _) = layers_of(tmp_path, n=(2, 2, 8, 2), m=(4, 4, 16, 4), k=(1, 2, 3))
    assert carried == ["m"] and not second.carrier
    first.check([(2,), (8,)])
    with pytest.raises(pipeline.InputError, match="m = 6"):
        Description.load(first.dump()).check([(2,), (6,)])
    with pytest.raises(pipeline.InputError, match="n = 3"):
        second.check([(3,)])


@pytest.mark.parametrize("m", [(1, 4, 16), (4, 4, 1 << 26, 4)], ids=["no multiple", "huge"])
def test_a_carrier_is_not_added_where_it_is_needless_or_huge(tmp_path, m):
    assert not any(layer.carrier or layer.profiles for layer, _ in layers_of(tmp_path, n=(1, 2, 8), m=m))


def test_a_callback_that_fails_is_reported(trt, probe):
    layer = create(trt, adapter.fields(trt, describe_layer(probing.failing(PROBE, "workspace"))[0].dump()))
    corners = [ranged(trt, shape, shape, shape) for shape in input_shapes(PROBE, RANGE[0])]
    adapter.take_failures()
    assert layer.get_workspace_size(corners, []) == adapter.IMPOSSIBLE_WORKSPACE
    with pytest.raises(IndexError):
        layer.supports_format_combination(0, [], 3)
    assert adapter.take_failures() == [
        "the plugin of op blocks.0.probe failed: the probe cannot size its workspace",
        "op blocks.0.probe: supports_format_combination raised IndexError('list index out of range')",
    ]


def launch(trt, bundle, text, inputs, carrier, output, tactic=0):
    with get_gpu() as gpu:
        for name, needs in bundle.manifest.plugins.items():
            load_library(bundle.path / "plugins" / name, needs)
        stream = Stream(gpu)
        builder = create(trt, adapter.fields(trt, text))
        arrays = [*inputs, *([np.zeros(carrier, np.int32)] if carrier else [])]
        corners = [ranged(trt, *[array.shape] * 3) for array in arrays]
        builder.configure_plugin(corners, [])
        workspace = Guarded(stream, builder.get_workspace_size(corners, []), offset=128)  # as TensorRT aligns it
        plugin = create(trt, builder.get_fields_to_serialize(), "RUNTIME").attach_to_context(None)
        plugin.set_tactic(tactic)
        tensors, result = [Guarded(stream, a.nbytes).write(a) for a in arrays], Guarded(stream, output.nbytes)
        descriptions = [described(trt, array.shape) for array in arrays], [described(trt, output.shape)]
        plugin.on_shape_change(*descriptions)
        plugin.enqueue(*descriptions, [t.pointer for t in tensors], [result.pointer], workspace.pointer, stream.address)
        return result.read().view(output.dtype).reshape(output.shape), builder.get_valid_tactics()


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(1, 4, 4), (33, 8, 20)])
def test_enqueue_with_dynamic_shapes(trt, layer, size):
    model, expected = dynamic_map("fp16", *size)
    found, _ = launch(trt, layer[0], layer[2], [model.inputs["x0"]], size, expected)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.gpu
def test_enqueue_with_every_tactic(trt, tmp_path):
    x, weight = noise((70, 64), "fp16"), noise((48, 64), "fp16")
    bundle, _, text = first_layer(one_op("linear", [x], {}, {"weight": weight}, "fp16"), tmp_path)
    output = np.empty((70, 48), "float16")
    _, tactics = launch(trt, bundle, text, [x, weight], None, output)
    assert len(tactics) >= 2 and 0 not in tactics
    for tactic in tactics:
        assert (
            error_of(launch(trt, bundle, text, [x, weight], None, output, tactic)[0], double(x) @ double(weight).T)
            < 1e-3
        )


@pytest.mark.gpu
@pytest.mark.skipif(not editions.installed_version("tensorrt"), reason="standard TensorRT is not installed")
@pytest.mark.parametrize("impl", ["plugin", "native", "auto"])
def test_a_standard_tensorrt_engine_runs(tmp_path, impl):
    path, forward = small_swin(tmp_path)
    bundle = pipeline.build(path, {"backend": "tensorrt", "impl": impl}, tmp_path / "bundle")
    assert bundle.manifest.verified == "gpu" and bundle.report.profile.ops
    engine = pipeline.load(bundle)
    for batch in (1, 9, 4):
        image = noise((batch, 3, 56, 56))
        assert error_of(engine(image=image)["logits"], forward(image)) < 1e-2
