"""Moves the element-wise ops after a GEMM or a convolution into its kernel, which applies them before it stores."""

from collections.abc import Iterator
from dataclasses import replace

from pipeline.ir import Kernel, Node, Tensor
from pipeline.ir.formulas.source import generate_epilogue
from pipeline.passes.fusing import Fuser, covering, with_exact_numbers

MAX_OPS = 10
"""This is enough for the tanh form of GELU, spelled out, and a residual."""


def _chains(graph: Fuser, host: Node, residual: Tensor | None) -> Iterator[tuple[list[Node], Tensor | None]]:
    """Yields ever longer lists of the ops after `host` that an epilogue can compute, each with its one residual."""
    chain, inner = list[Node](), [host.result]
    while len(chain) < MAX_OPS:
        users = [user for tensor in inner for user in graph.users(tensor) if user not in chain]
        if not (node := min(users, key=graph.place, default=None)):
            return
        others = {tensor for tensor in node.inputs.values() if tensor not in inner and tensor.number is None}
        others |= {residual} if residual else set()
        alike = all(tensor.spec == host.result.spec and not tensor.known for tensor in (node.result, *others))
        if node.impl != "plugin" or node.parts or not node.op.cheap(node) or len(others) > 1 or not alike:
            return
        chain, inner, residual = [*chain, node], [*inner, node.result], next(iter(others), None)
        if not any(graph.used_outside(chain, tensor) for tensor in inner[:-1]):
            yield chain, residual


def _fuse(graph: Fuser, host: Node, kernel: Kernel) -> None:
    slot = str(kernel.operands["residual"] or "residual")
    if not (chains := list(_chains(graph, host, host.inputs.get(slot)))):
        return
    chain, residual = chains[-1]
    parts = list(map(with_exact_numbers, chain))
    given = {host.result: "value + residual" if slot in host.inputs else "value"}
    given |= {residual: "residual"} if residual else {}
    kernel = replace(
        kernel,
        constants={**kernel.constants, "Epilogue": "struct Generated", "kResidual": bool(residual)},
        operands={**kernel.operands, "residual": slot},
        code=generate_epilogue(parts, given, graph.domain),
    )
    node = replace(covering(host, *chain), kernel=kernel, parts=(*(host.parts or [host]), *parts))
    inputs = {**host.inputs, slot: residual} if residual else host.inputs
    graph.replace([host, *chain], [replace(node, inputs=inputs, outputs=chain[-1].outputs)])


def fuse_epilogues(graph: Fuser) -> None:
    for host in graph.nodes:
        if host.impl == "plugin" and host.op.gemm:
            kernel = host.kernel or host.op.kernel(graph.context(host))
            if kernel and kernel.open_epilogue:
                _fuse(graph, host, kernel)
