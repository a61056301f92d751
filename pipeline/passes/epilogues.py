"""Moves the element-wise ops after a GEMM or a convolution into its kernel, which applies them before it stores.

A stem also takes the cast before it.
"""

from collections.abc import Iterator
from dataclasses import replace

from pipeline.base.dtypes import DTYPES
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
        alike = all(
            graph.alike(tensor.spec, host.result.spec) and not tensor.known for tensor in (node.result, *others)
        )
        if node.impl != "plugin" or node.parts or not node.op.cheap(node) or len(others) > 1 or not alike:
            return
        chain, inner, residual = [*chain, node], [*inner, node.result], next(iter(others), None)
        if not any(graph.used_outside(chain, tensor) for tensor in inner[:-1]):
            yield chain, residual


def activation_after(graph: Fuser, host: Node) -> list[Node]:
    """Returns the most ops after `host` that an epilogue can compute from its result alone."""
    return next((chain for chain, residual in reversed([*_chains(graph, host, None)]) if not residual), [])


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
        code=generate_epilogue(parts, given, graph.domain, "Generated"),
    )
    node = replace(covering(host, *chain), kernel=kernel, parts=(*(host.parts or [host]), *parts))
    inputs = {**host.inputs, slot: residual} if residual else host.inputs
    graph.replace([host, *chain], [replace(node, inputs=inputs, outputs=chain[-1].outputs)])


def _take_cast(graph: Fuser, host: Node, kernel: Kernel) -> None:
    """Has a kernel that reads `x` in the type `In` do the conversion before it."""
    x = host.inputs[slot := str(kernel.operands["x"])]
    cast = graph.producer(x, "cast")
    if cast and cast.impl == "plugin" and cast.x.spec.floating and graph.only_user(x):
        kernel = replace(kernel, constants={**kernel.constants, "In": DTYPES[cast.x.spec.dtype].cpp})
        node = replace(
            covering(host, cast), inputs={**host.inputs, slot: cast.x}, kernel=kernel, parts=(cast, *host.parts)
        )
        graph.replace([cast, host], [node])


def fuse_casts(graph: Fuser) -> None:
    for host in graph.nodes:
        if host.kernel and "In" in host.kernel.constants and host.kernel.open_epilogue:
            _take_cast(graph, host, host.kernel)


def fuse_epilogues(graph: Fuser) -> None:
    for host in graph.nodes:
        if host.impl == "plugin" and host.op.gemm:
            kernel = graph.kernel_of(host)
            if kernel and kernel.open_epilogue:
                _fuse(graph, host, kernel)
