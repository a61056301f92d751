"""Chooses and runs the float32 reference that an engine is compared with.

For an imported network that is the ONNX file itself, so a pattern that was wrongly recognised cannot pass.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from pipeline.accuracy.cpu import CpuModel, Session
from pipeline.accuracy.footprint import Runner
from pipeline.accuracy.limits import Limits
from pipeline.accuracy.metrics import compare
from pipeline.base.dtypes import widened
from pipeline.base.errors import InputError, PipelineError
from pipeline.base.logging import note
from pipeline.frontends.onnx.dynamic_quantization import REMARK, ROUNDING_OPS
from pipeline.frontends.onnx.reading import external_file
from pipeline.ir import Arrays, Network
from pipeline.passes.precision import float32_reference

_WIDENED = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def unrecognized(network: Network) -> Network:
    """Returns the network node for node as its config or file has it, so that a wrong pattern cannot hide in it."""
    return network.literal().yielding(network.outputs) if network.literal else network


def reference_of(network: Network) -> tuple[Runner, str]:
    """Returns a runner that computes the network's outputs in float32, and a label that names it in messages."""
    label = "the config's ops"
    if path := network.onnx:
        try:
            return OriginalFile(path, network), path.name
        except PipelineError as error:
            note("verify", f"the reference is {path.name} imported node for node, with nothing recognised. {error}")
        label = f"{path.name}, imported node for node"
    return _in_float32(unrecognized(network)), label


def _in_float32(network: Network) -> Runner:
    """Returns a runner that computes a network's outputs on the CPU, in their true shapes."""
    model, signature = CpuModel(float32_reference(network)), network.signature
    if not network.trimmed:
        return model

    def run(**inputs: np.ndarray) -> Arrays:
        return signature.trim(signature.match([inputs[name].shape for name in network.inputs])[0], model(**inputs))

    return run


def wrong_import(network: Network, inputs: Arrays, expected: Arrays, limits: Mapping[str, Limits]) -> str | None:
    """Returns a message if the recognised network misses the limits even in float32."""
    for name, found in _in_float32(network)(**inputs).items() if network.literal else ():
        if failure := compare(found, expected[name], limits[name]).failure:
            return (
                f"The imported network differs from the {'file' if network.onnx else 'config'} in '{name}' even in "
                f"float32: {failure}. "
                "If a pattern was wrongly recognised, `builder: {recognize: false}` leaves every node as it is"
            )
    return None


class OriginalFile:
    """Runs the user's ONNX file in ONNX Runtime, with every floating tensor made float32."""

    def __init__(self, path: Path, network: Network) -> None:
        self._path, self._inputs, self._outputs = path, list(network.inputs), list(network.signature.results)
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if any(node.op_type in ROUNDING_OPS for node in model.graph.node):
            raise PipelineError(REMARK)
        changed = [_widen(body) for body in (model.graph, *model.functions)]
        folder = path.resolve().parent if _unlink_data(model, path) else path.parent.resolve()
        content = model.SerializeToString() if any(changed) or folder != path.parent.resolve() else path
        del model
        self._session = Session(content, folder)
        self._normalizers = {}
        """Under `images.uint8`, what turns the pixels into the input that the file takes."""
        for node in [node for node in network.nodes if node.is_a("normalize_image")]:
            front = network.yielding({node.result.name: node.result.spec})
            self._normalizers[front.nodes[0].x.name] = CpuModel(float32_reference(front))

    def __call__(self, /, **inputs: np.ndarray) -> Arrays:
        feed = {name: np.asarray(inputs[name], widened(inputs[name].dtype.name), order="C") for name in self._inputs}
        for name, normalize in self._normalizers.items():
            (feed[name],) = normalize(**inputs).values()
        try:
            return self._session.run(self._outputs, feed)
        except PipelineError as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
            raise InputError(
                f"{self._path} fails on {shapes}; check `dims` and each input's `range`. {error}"
            ) from None


def _unlink_data(model: onnx.ModelProto, path: Path) -> bool:
    """Names the blobs in place of the links, if the model's data is in the Hugging Face cache. Tells whether it is."""
    stored = [*model.graph.initializer, *(attr.t for node in model.graph.node for attr in node.attribute)]
    entries = [entry for tensor in stored for entry in tensor.external_data if entry.key == "location"]
    blobs = [file for entry in entries if (file := external_file(path, entry.value))]
    if not (path.is_symlink() and blobs and all(file.parent == path.resolve().parent for file in blobs)):
        return False
    for entry, file in zip(entries, blobs, strict=True):
        entry.value = file.name
    return True


def _widen(body: onnx.GraphProto | onnx.FunctionProto) -> bool:
    """Makes every floating tensor float32. Returns whether that changed anything."""
    nodes, changed = [], False

    def cast(source: str, result: str) -> None:
        nodes.append(helper.make_node("Cast", [source], [result], to=TensorProto.FLOAT))

    if isinstance(body, onnx.GraphProto):
        stored = {tensor.name: tensor for tensor in body.initializer if tensor.data_type in _WIDENED}
        for info in [info for info in body.input if info.name in stored]:
            body.input.remove(info)
        for name, tensor in stored.items():
            tensor.name += "~"
            cast(tensor.name, name)
        for info in (*body.input, *body.output):
            if info.type.tensor_type.elem_type in _WIDENED:
                info.type.tensor_type.elem_type, changed = TensorProto.FLOAT, True
    for node in body.node:
        nodes.append(node)
        for attr in node.attribute:
            if attr.name in ("to", "dtype", "output_dtype") and attr.i in _WIDENED:
                attr.i, changed = TensorProto.FLOAT, True
            elif attr.t.data_type in _WIDENED:
                node.output[0] += "~"
                cast(node.output[0], node.output[0][:-1])
            elif attr.HasField("g"):
                changed |= _widen(attr.g)
    if changed := changed or len(nodes) > len(body.node):
        del body.node[:], body.value_info[:]
        body.node.extend(nodes)
    return changed
