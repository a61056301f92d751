"""The `tensorrt-rtx` back end, which builds one portable engine of native layers, and needs no GPU to do so."""

from pipeline.backends.backend import LocalGpu
from pipeline.backends.tensorrt import Edition
from pipeline.backends.tensorrt_limits import RTX_LIMITS
from pipeline.base.targets import Target
from pipeline.passes.lowering import Capabilities
from pipeline.runtime.editions import RTX_ARCHITECTURES


class TensorRTRTX(Edition):
    name = "tensorrt-rtx"
    capabilities = Capabilities(("native",), "but TensorRT-RTX takes no plugins; use impl: native or another back end")
    requires = ("TensorRT-RTX",)
    times_kernels = False
    limits = RTX_LIMITS

    def cannot_run(self, gpu: LocalGpu) -> str | None:
        if isinstance(gpu, str) or gpu.architecture in RTX_ARCHITECTURES:
            return super().cannot_run(gpu)
        return f"TensorRT-RTX does not run on the {gpu.name}"

    def architectures(self, target: Target, gpu: LocalGpu) -> tuple[int, ...]:
        return RTX_ARCHITECTURES
