"""Runs a bundle's engine with either edition of TensorRT."""

import functools
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.base.dims import concrete
from pipeline.base.errors import MachineError, PipelineError
from pipeline.bundle.bundle import ENGINE_FILE, Bundle
from pipeline.bundle.manifest import Manifest
from pipeline.runtime import adapter, editions
from pipeline.runtime.executor import mismatch
from pipeline.runtime.gpu import Gpu, Stream

SCRATCH_ALIGNMENT = 512
"""`setDeviceMemory` needs this alignment, and only logs an error without it. The engine's buffers have only 256."""
WARMUP_RUNS = 3


class TensorRT:
    title, advice = "TensorRT", "Rebuild it on this kind of GPU"

    def __init__(self, bundle: Bundle, gpu: Gpu, stream: Stream) -> None:
        self.manifest = manifest = bundle.manifest
        backend = manifest.backend
        self.trt = trt = editions.load(backend)
        if manifest.plugins:
            adapter.register(trt, bundle.path)
        self.logger = editions.start(trt)
        self.runtime = trt.Runtime(self.logger)
        self.engine = self.runtime.deserialize_cuda_engine((bundle.path / ENGINE_FILE).read_bytes())
        if self.engine is None:
            versions = f"it was built by {manifest.tools[backend]}, and this is {trt.__version__}"
            raise MachineError(f"{backend} cannot load the engine ({versions}). Rebuild it here.\n{self.complaints()}")
        self.weight_bytes = (bundle.path / ENGINE_FILE).stat().st_size

    @classmethod
    def check_machine(cls, manifest: Manifest, gpu: Gpu) -> None:
        """Raises MachineError unless the GPU fits, and the installed release is the one that built the engine.

        Versions are compared loosely, as some sources omit the build number or add `.post1`.
        """
        if gpu.architecture not in manifest.architectures:
            raise MachineError(f"the bundle's {cls.title} engine is {mismatch(manifest, gpu)}. {cls.advice}")
        backend = manifest.backend
        built, found = manifest.tools.get(backend, "unknown"), editions.installed_version(backend)
        if not found or any(a != b for a, b in zip(found.split(".")[:4], built.split("."), strict=False)):
            here = f"this machine has {found}" if found else "it is not installed"
            raise MachineError(
                f"the bundle's engine needs {backend} {built}, and {here}. "
                f"Rebuild the bundle here, or run: {editions.INSTALL[backend]}=={built}"
            )

    def runtime_config(self) -> Any:
        config = self.engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(self.trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        return config

    def complaints(self) -> str:
        """Returns and clears the errors logged so far, so that a later failure does not repeat them."""
        return "\n".join([*adapter.take_failures(), *editions.drain(self.logger.errors)])

    def expect(self, success: Any, action: str) -> Any:
        if not success:
            raise PipelineError(f"TensorRT could not {action}.\n{self.complaints()}")
        return success

    def program(self, dims: Mapping[str, int], profile: int, stream: Stream) -> "Context":
        return Context(self, dims, profile, stream)


class TensorRTRTX(TensorRT):
    title, advice = "TensorRT-RTX", "Rebuild it with backend: tensorrt or cuda"

    def runtime_config(self) -> Any:
        """Asks for eager kernel compilation. Otherwise a CUDA graph would capture the slow fallback kernels."""
        config, strategies = super().runtime_config(), self.trt.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        return config


class Context:
    """An execution context for one set of shapes.

    A captured graph depends on its context's state, so each set of shapes has its own. All share the scratch memory.
    """

    def __init__(self, owner: TensorRT, dims: Mapping[str, int], profile: int, stream: Stream) -> None:
        self.context: Any = None  # attributes are freed in this order, and it must go before its config
        self.owner, self.config = owner, owner.runtime_config()
        self.context = owner.expect(owner.engine.create_execution_context(self.config), "create a context")
        owner.expect(self.context.set_optimization_profile_async(profile, stream.address), "select a profile")
        for name, spec in owner.manifest.inputs.items():
            owner.expect(self.context.set_input_shape(name, concrete(spec.shape, dims)), f"set the shape of {name}")
        for name, spec in owner.manifest.outputs.items():
            shape = concrete(spec.shape, dims)
            owner.expect(tuple(self.context.get_tensor_shape(name)) == shape, f"give {name} the shape {list(shape)}")
        self.scratch_bytes = self.context.update_device_memory_size_for_shapes() + SCRATCH_ALIGNMENT
        owner.expect(self.scratch_bytes < adapter.IMPOSSIBLE_WORKSPACE, "size the plugins' workspace")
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
        """Returns each op's median time from TensorRT's profiler, which times a replayed graph as trtexec does.

        Outside a graph, the GPU would wait for the host between layers, and the times would be the adapter's.
        """
        trt: Any = self.owner.trt
        layers: dict[str, float] = defaultdict(float)

        class Profiler(trt.IProfiler):
            def report_layer_time(self, layer: str, milliseconds: float) -> None:
                layers[layer] += milliseconds

        self.context.profiler = self.profiler = Profiler()
        self.context.enqueue_emits_profile = False
        launch = functools.partial(self.enqueue, pointers, scratch, stream)
        launch()  # the first run finishes setting up, which a capture does not allow
        if not self.owner.manifest.synchronizing_op:
            launch = functools.partial(stream.launch, stream.capture(launch))
        ops, samples = [op.name for op in self.owner.manifest.ops], defaultdict(list)
        for _ in range(WARMUP_RUNS):
            launch()
        for _ in range(runs):
            launch()
            stream.synchronize()
            layers.clear()
            self.owner.expect(self.context.report_to_profiler(), "time the layers")
            for op, milliseconds in by_op(layers, ops).items():
                samples[op].append(milliseconds)
        return {op: statistics.median(times) for op, times in samples.items()}


def by_op(layers: Mapping[str, float], ops: Iterable[str]) -> dict[str, float]:
    """Gives each layer's time to the first op in its name. A layer that TensorRT named itself keeps that name."""
    known = set(ops)
    times: dict[str, float] = defaultdict(float)
    for layer, milliseconds in layers.items():
        times[next((name for name in re.findall(r"([\w.:/-]+)\|", layer) if name in known), layer)] += milliseconds
    return dict(times)
