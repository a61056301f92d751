"""Generates the source that nvcc gets for a kernel. Ops that need the same source share one library."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.base.files import shipped
from pipeline.compiler.attrs import WORKSPACE, lay_out
from pipeline.ir.kernel import Kernel
from pipeline.ir.network import Network

PLUGIN_SRC = shipped("plugin_src")


@dataclass(frozen=True)
class Unit:
    label: str
    source: Path
    preamble: str
    """The constants and types that the source is compiled with."""
    libraries: tuple[str, ...]

    @property
    def needs(self) -> tuple[str, ...]:
        """The libraries that must be loaded before it. CUTLASS is only headers."""
        return tuple(name for name in self.libraries if name != "cutlass")


def _constant(name: str, value: bool | int | str) -> str:
    if isinstance(value, str):
        return f"using {name} = {value};"
    return f"constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {str(value).lower()};"


def unit_of(kernel: Kernel) -> Unit:
    lines = [_constant(name, value) for name, value in kernel.constants.items()]
    members = "".join(
        f" const Tensor& {name} = {side}[{index}];"
        for side, names in (("inputs", kernel.operands), ("outputs", kernel.results))
        for index, name in enumerate(names)
    )
    lines += [
        lay_out(kernel).declaration,
        f"struct Call : CallOf<Attrs> {{ using CallOf::CallOf;{members} }};",
        "#define PIPELINE_ALIASES " + ", ".join(f"{{{output}, {operand}}}" for output, operand in kernel.alias_indices),
    ]
    if kernel.workspace is not None:
        lines.append(f"size_t workspace_size(const Call& call) {{ return call.attrs.{WORKSPACE}; }}")
    preamble = "\n".join([*lines, kernel.code])
    if isinstance(kernel.source, Path):
        return Unit("custom", kernel.source, preamble, kernel.libraries)
    return Unit(kernel.source, PLUGIN_SRC / "ops" / kernel.source / "kernel.cu", preamble, kernel.libraries)


def units_of(network: Network) -> list[Unit]:
    """Returns the distinct units that a lowered network's kernels need, in order of first use."""
    return list(dict.fromkeys(unit_of(node.kernel) for node in network.nodes if node.kernel))
