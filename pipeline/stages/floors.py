"""Computes an op's roofline floors: its bytes over the peak bandwidth, and its FLOPs over the peak rate."""

from collections.abc import Mapping
from typing import Any

from cuda.bindings import driver as cu

from pipeline.ir import Network, Node, evaluate
from pipeline.runtime.gpu import Gpu, ok

# Operations in one clock of one multiprocessor: dense 16-bit on tensor cores, and float32 on the ordinary ones.
_PER_CLOCK = {75: (1024, 128), 80: (2048, 128), 90: (4096, 256), 100: (8192, 256)}
_OTHERS = (1024, 256)


class Floors:
    """The floors come from the GPU's nominal peaks. Only a kernel whose data is already in L2 can beat one."""

    def __init__(self, gpu: Gpu) -> None:
        def attribute(name: str) -> int:
            return ok(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), gpu.index))

        self.bytes_per_ms = 2 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        clocks_per_ms = attribute("CLOCK_RATE") * attribute("MULTIPROCESSOR_COUNT")
        half, single = (rate * clocks_per_ms for rate in _PER_CLOCK.get(gpu.architecture, _OTHERS))
        self.flops_per_ms = {"fp32": single, "fp16": half, "bf16": half, "int8": 2 * half, "fp8": 2 * half}

    def of(self, network: Network, node: Node, dims: Mapping[str, int]) -> dict[str, Any]:
        """Returns the roofline fields of an `OpTime`. Each tensor counts once, and only GEMMs count as arithmetic."""
        parts = node.parts or [node]
        nbytes = sum(tensor.spec.nbytes(dims) for tensor in set(node.tensors))
        for part in [part for part in parts if network.context(part).quantized]:
            matrices = [t.spec for t in part.inputs.values() if t.constant and t.spec.rank > 1 and t.spec.floating]
            nbytes -= sum(spec.nbytes(dims) // 2 for spec in matrices)
        flops = [(evaluate(part.op.flops(network.context(part)), dims), part.precision) for part in parts]
        return {
            "bytes": nbytes,
            "flops": sum(count for count, _ in flops),
            "memory_floor_ms": nbytes / self.bytes_per_ms,
            "arithmetic_floor_ms": sum(count / self.flops_per_ms[precision] for count, precision in flops),
        }
