"""The least time that an op could take: its bytes over the memory's peak, or its arithmetic over the cores'."""

from collections.abc import Mapping

from cuda.bindings import driver as cu

from pipeline.dims import evaluate
from pipeline.graph.network import WEIGHT, Network, Node
from pipeline.runtime.gpu import Gpu, ok

# Operations in one clock of one multiprocessor: dense 16-bit on tensor cores, and float32 on the ordinary ones.
_PER_CLOCK = {75: (1024, 128), 80: (2048, 128), 90: (4096, 256), 100: (8192, 256)}
_OTHERS = (1024, 256)


class Floors:
    """From the GPU's nominal peaks, so no kernel reaches them; one whose data is already in L2 can pass the first."""

    def __init__(self, gpu: Gpu) -> None:
        def attribute(name: str) -> int:
            return ok(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), gpu.index))

        self.bytes_per_ms = 2 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        clocks_per_ms = attribute("CLOCK_RATE") * attribute("MULTIPROCESSOR_COUNT")
        half, single = (rate * clocks_per_ms for rate in _PER_CLOCK.get(gpu.architecture, _OTHERS))
        self.flops_per_ms = {"fp32": single, "fp16": half, "bf16": half, "int8": 2 * half, "fp8": 2 * half}

    def of(self, network: Network, node: Node, dims: Mapping[str, int]) -> dict[str, float]:
        """Each operand is read once and each result written once. Only matrix products count as arithmetic."""
        parts = node.parts or [node]
        nbytes = sum(network.tensors[name].nbytes(dims) for name in {*node.inputs.values(), *node.outputs})
        for part in parts:
            site = network.site(part)
            matrices = [
                name for name in part.inputs.values() if name.startswith(WEIGHT) and network.tensors[name].rank > 1
            ]
            nbytes -= sum(
                network.tensors[name].nbytes(dims) // 2
                for name in matrices
                if site.quantized and network.tensors[name].floating
            )
        flops = [(evaluate(part.op.flops(network.site(part)), dims), part.precision) for part in parts]
        return {
            "bytes": nbytes,
            "flops": sum(count for count, _ in flops),
            "memory_floor_ms": nbytes / self.bytes_per_ms,
            "arithmetic_floor_ms": sum(count / self.flops_per_ms[precision] for count, precision in flops),
        }
