"""What an engine is compared with.

For an imported network that is the ONNX file itself, so a pattern that was wrongly recognised cannot pass.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from pipeline.checks.cpu import CpuModel, Session
from pipeline.checks.divergence import Runner
from pipeline.checks.metrics import Limits, compare
from pipeline.dtypes import widened
from pipeline.errors import InputError, PipelineError
from pipeline.graph.network import Network
from pipeline.graph.precision import float32_reference
from pipeline.report.progress import note

_WIDENED = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def reference_of(network: Network) -> tuple[Runner, str]:
    """What computes the network's outputs in float32, and what that is, in words."""
    if (origin := network.origin) is None:
        return CpuModel(float32_reference(network)), "the config's ops"
    try:
        return OriginalFile(origin.path, network), origin.path.name
    except PipelineError as error:
        note("verify", f"the reference is {origin.path.name} imported node for node, with nothing recognised. {error}")
    literal = origin.literal()
    model = CpuModel(float32_reference(literal.yielding({name: literal.outputs[name] for name in network.outputs})))
    return model, f"{origin.path.name}, imported node for node"


def wrong_import(
    network: Network, inputs: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], limits: Limits
) -> str | None:
    """Says so if the imported network misses the limits even in float32."""
    for name, found in CpuModel(float32_reference(network))(**inputs).items() if network.origin else ():
        if failure := compare(found, expected[name], limits).failure(limits):
            return (
                f"The imported network differs from the file in '{name}' even in float32: {failure}. "
                "If a pattern was wrongly recognised, `builder: {recognize: false}` leaves every node as it is"
            )
    return None


class OriginalFile:
    def __init__(self, path: Path, network: Network) -> None:
        self._path, self._inputs, self._outputs = path, list(network.inputs), list(network.outputs)
        model = onnx.load(path, format="protobuf", load_external_data=False)
        changed = [_widen(body) for body in (model.graph, *model.functions)]
        content = model.SerializeToString() if any(changed) else path
        del model
        self._session = Session(content, path.parent.resolve())

    def __call__(self, /, **inputs: np.ndarray) -> Mapping[str, np.ndarray]:
        feed = {name: np.asarray(inputs[name], widened(inputs[name].dtype.name), order="C") for name in self._inputs}
        try:
            return self._session.run(self._outputs, feed)
        except PipelineError as error:
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
            raise InputError(
                f"{self._path} fails on {shapes}; check `dims` and each input's `range`. {error}"
            ) from None


def _widen(body: onnx.GraphProto | onnx.FunctionProto) -> bool:
    """Makes every floating tensor float32. Returns whether one was not."""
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
