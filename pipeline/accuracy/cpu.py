"""Runs a network on the CPU with ONNX Runtime: as the float32 reference, or as a simulation of lower precision."""

import itertools
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from pipeline.accuracy.python_reference import PythonReference
from pipeline.base.dims import read, solve
from pipeline.base.dtypes import widened
from pipeline.base.errors import PipelineError
from pipeline.ir.export import Exporter
from pipeline.ir.network import Network

_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class CpuModel:
    """Runs a network on the CPU. Floating inputs and outputs are float32, whatever the network declares.

    The results of a custom op that has no reference must be given with the inputs.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self._formulas = solve([spec.shape for spec in network.inputs.values()])
        self._steps: list[_Simulation | PythonReference] = []
        last_use = {name: index for index, node in enumerate(network.nodes) for name in node.input_names}
        end = 0
        for in_onnx, group in itertools.groupby(network.nodes, lambda node: node.op.has_native):
            nodes = list(group)
            end += len(nodes)
            if not in_onnx:
                self._steps += [PythonReference(node) for node in nodes if node.op.has_reference]
                continue
            made = {name: network.tensors[name] for node in nodes for name in node.result_names}
            used = [name for node in nodes for name in node.input_names if name not in made]
            inputs = {**network.inputs, **{name: network.tensors[name] for name in used}}
            outputs = {
                name: spec for name, spec in made.items() if name in network.outputs or last_use.get(name, 0) >= end
            }
            self._steps.append(_Simulation(replace(network, inputs=inputs, outputs=outputs, nodes=nodes)))

    def __call__(self, /, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        tensors = {name: np.asarray(array, widened(array.dtype.name), order="C") for name, array in inputs.items()}
        dims = read(self._formulas, [tensors[name].shape for name in self.network.inputs])
        for step in self._steps:
            tensors |= step(tensors, dims)
        return {name: tensors[name] for name in self.network.outputs}


class Session:
    """An ONNX model in ONNX Runtime. Its external data is in `folder`."""

    def __init__(self, model: Path | bytes, folder: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Later levels fuse nodes, and so drop the rounding between them or quantise in ways of their own.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.enable_cpu_mem_arena = False  # it would keep each session's peak for as long as the session lives
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if isinstance(model, bytes):
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        try:
            # That optimizer moves a Transpose through a Pad without regard to the Pad's `axes`.
            self._session = onnxruntime.InferenceSession(
                model, options, providers=["CPUExecutionProvider"], disabled_optimizers=["TransposeOptimizer"]
            )
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise PipelineError(f"ONNX Runtime cannot load the network: {error}") from None

    def run(self, outputs: list[str], feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            return dict(zip(outputs, self._session.run(outputs, feed), strict=True))
        except Exception as error:
            raise PipelineError(f"ONNX Runtime cannot run the network: {error}") from None


class _Simulation:
    """Runs consecutive ops that have ONNX definitions as one model, rounding as the GPU would."""

    def __init__(self, network: Network) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="trt-pipeline-")
        path = Path(self._folder.name) / "network.onnx"
        exporter = Exporter(network, path.parent)
        exporter.write(path, exporter.simulated)
        onnx.save(round_like_the_gpu(onnx.load(path, load_external_data=False)), path)
        self._session = Session(path, path.parent)
        self._inputs, self._outputs = list(network.inputs), list(network.outputs)

    def __call__(self, tensors: Mapping[str, np.ndarray], dims: Mapping[str, int]) -> dict[str, np.ndarray]:
        return self._session.run(self._outputs, {name: tensors[name] for name in self._inputs})


def round_like_the_gpu(model: onnx.ModelProto) -> onnx.ModelProto:
    """Holds every 16-bit tensor in float32, rounded to its own type as each node writes it.

    ONNX Runtime's CPU provider would skip that rounding in float16, and lacks most ops in bfloat16.
    """
    graph = onnx.shape_inference.infer_shapes(model, check_type=True).graph
    types = {info.name: info.type.tensor_type.elem_type for info in [*graph.value_info, *graph.output]}
    nodes = []
    for tensor in model.graph.initializer:
        if tensor.data_type in _NARROW:
            nodes.append(helper.make_node("Cast", [f"{tensor.name}~"], [tensor.name], to=TensorProto.FLOAT))
            tensor.name += "~"
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if types.get(name) in _NARROW:
                node.output[index] = f"{name}~"
                nodes.append(helper.make_node("Cast", [f"{name}~"], [f"{name}~~"], to=types[name]))
                nodes.append(helper.make_node("Cast", [f"{name}~~"], [name], to=TensorProto.FLOAT))
    for info in [*model.graph.input, *model.graph.output]:
        if info.type.tensor_type.elem_type in _NARROW:
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(nodes)
    return model
