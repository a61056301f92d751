"""Writes ONNX files for the importer's tests, and checks an import against ONNX Runtime on the file."""

from collections import Counter

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.base.dims import concrete
from pipeline.passes.precision import float32_reference
from tests.harness import error_of, noise, write_config

BATCH = {"batch": {"min": 1, "opt": 2, "max": 5}}


def from_text(folder, text, weights=None, opset=18, **saving):
    """`text` is a graph in ONNX's own syntax. A shape among `weights` stands for seeded values."""
    domains = ", ".join(
        f'"{name}": {version}'
        for name, version in {"": opset, "acme": 1, "mmcv": 1, "mmdeploy": 1, "com.microsoft": 1}.items()
    )
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{domains}]>\n{text}")
    for seed, (name, value) in enumerate((weights or {}).items()):
        array = noise(value, seed=seed) if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, folder / "model.onnx", **saving)
    return folder / "model.onnx"


def from_torch(folder, module, inputs, exporter="torchscript", opset=17, outputs=("y",), axes=None):
    from benchmarks.models import export

    axes = dict.fromkeys(inputs, {0: "batch"} if axes is None else axes)
    return export(module, inputs, outputs, axes, folder / "model.onnx", exporter, opset)


def config_for(path, **keys):
    axes = [
        axis for i in onnx.load(path, load_external_data=False).graph.input for axis in i.type.tensor_type.shape.dim
    ]
    dims = BATCH if any(axis.dim_param == "batch" for axis in axes) else {}
    return write_config(path.parent, {"onnx": path.name, "dims": dims} | keys)


def imported(path, tolerance=1e-5, **keys):
    """The network, once it has given the file's results at its min, opt and max shapes."""
    validated = pipeline.validate(config_for(path, **keys))
    network, options = validated.network, onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    ours, theirs = CpuModel(float32_reference(network)), onnxruntime.InferenceSession(path, options)
    for case in network.domain.cases():
        inputs = validated.samples().draw(case.dims)
        found = ours(**inputs)
        for name, expected in zip(network.outputs, theirs.run([*network.outputs], inputs), strict=True):
            assert expected.shape == concrete(network.outputs[name].shape, case.dims)
            assert found[name].dtype == expected.dtype and error_of(found[name], expected) <= tolerance, name
    return network


def kinds(network):
    return Counter(node.op.op for node in network.nodes)


def misses(network):
    return "; ".join(f"{miss.pattern}: {miss.reason}" for miss in network.near_matches)
