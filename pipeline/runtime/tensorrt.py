"""Both editions of TensorRT at run time."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.dims import concrete
from pipeline.errors import MachineError, PipelineError
from pipeline.runtime import adapter, editions
from pipeline.runtime.bundle import ENGINE_FILE, Bundle
from pipeline.runtime.gpu import Gpu, Stream
from pipeline.runtime.signature import Signature

SCRATCH_ALIGNMENT = 512
"""`setDeviceMemory` only logs an error for less, and the engine's buffers are aligned to 256."""


class TensorRT:
    def __init__(self, bundle: Bundle, gpu: Gpu, stream: Stream) -> None:
        backend, manifest = bundle.manifest["backend"], bundle.manifest
        self.trt = trt = editions.load(backend)
        self.rtx = backend == "tensorrt-rtx"
        if manifest["plugins"]:
            adapter.register(trt, bundle.path)
        self.logger = editions.start(trt)
        self.runtime = trt.Runtime(self.logger)
        self.engine = self.runtime.deserialize_cuda_engine((bundle.path / ENGINE_FILE).read_bytes())
        if self.engine is None:
            versions = f"it was built by {manifest['tools'][backend]}, and this is {trt.__version__}"
            raise MachineError(f"{backend} cannot load the engine ({versions}). Rebuild it here.\n{self.complaints()}")
        self.signature = Signature.load(manifest)
        self.ops = [op["name"] for op in manifest["ops"]]
        self.weight_bytes = (bundle.path / ENGINE_FILE).stat().st_size

    def complaints(self) -> str:
        return "\n".join(self.logger.errors)

    def expect(self, success: Any, action: str) -> Any:
        if not success:
            raise PipelineError(f"TensorRT could not {action}.\n{self.complaints()}")
        return success

    def program(self, dims: Mapping[str, int], profile: int, stream: Stream) -> "Context":
        return Context(self, dims, profile, stream)


class Context:
    """A captured graph depends on its context's state, so each set of shapes has its own. They share scratch memory."""

    def __init__(self, owner: TensorRT, dims: Mapping[str, int], profile: int, stream: Stream) -> None:
        self.context: Any = None  # attributes are freed in this order, and it must go before its config
        self.owner, trt = owner, owner.trt
        self.config = owner.engine.create_runtime_config()
        self.config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if owner.rtx:  # or else the graph would keep the slow kernels that stand in while the real ones compile
            self.config.dynamic_shapes_kernel_specialization_strategy = (
                trt.DynamicShapesKernelSpecializationStrategy.EAGER
            )
        self.context = owner.expect(owner.engine.create_execution_context(self.config), "create a context")
        owner.expect(self.context.set_optimization_profile_async(profile, stream.address), "select a profile")
        for name, spec in owner.signature.inputs.items():
            owner.expect(self.context.set_input_shape(name, concrete(spec.shape, dims)), f"set the shape of {name}")
        for name, spec in owner.signature.outputs.items():
            shape = concrete(spec.shape, dims)
            owner.expect(tuple(self.context.get_tensor_shape(name)) == shape, f"give {name} the shape {list(shape)}")
        self.scratch_bytes = self.context.update_device_memory_size_for_shapes() + SCRATCH_ALIGNMENT
        self._bound: object = None

    def enqueue(self, pointers: Mapping[str, int], scratch: int, stream: Stream) -> None:
        if self._bound != (pointers, scratch):
            self._bound = (dict(pointers), scratch)
            gap = -scratch % SCRATCH_ALIGNMENT
            self.context.set_device_memory(scratch + gap, self.scratch_bytes - gap)
            for name, pointer in pointers.items():
                self.owner.expect(self.context.set_tensor_address(name, pointer), f"bind {name}")
        self.owner.expect(self.context.execute_async_v3(stream.address), "run the engine")

    def time_ops(self, pointers: Mapping[str, int], scratch: int, stream: Stream, runs: int) -> dict[str, float]:
        trt: Any = self.owner.trt
        layers: dict[str, float] = defaultdict(float)

        class Profiler(trt.IProfiler):
            def report_layer_time(self, layer: str, milliseconds: float) -> None:
                layers[layer] += milliseconds / runs

        self.context.profiler = self.profiler = Profiler()
        for _ in range(runs):
            self.enqueue(pointers, scratch, stream)
            stream.synchronize()
        return by_op(layers, self.owner.ops)


def by_op(layers: Mapping[str, float], ops: Iterable[str]) -> dict[str, float]:
    """Gives each layer's time to the first op in its name. A layer that TensorRT named itself keeps that name."""
    known = set(ops)
    times: dict[str, float] = defaultdict(float)
    for layer, milliseconds in layers.items():
        times[next((name for name in re.findall(r"([\w.:/-]+)\|", layer) if name in known), layer)] += milliseconds
    return dict(times)
