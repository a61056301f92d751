"""Folds a LayerNorm into the GEMMs on both sides of it, so that it needs no launch and its result is never written.

The kernel before the norm also writes the moments of its rows, as plugin_src/norm/moments.cuh describes. A linear layer
after it multiplies the norm's input by weights that hold the norm's gain and have a mean of 0, and then scales each
row. A linear layer that adds the norm's result as its residual, as in BERT, normalises that in its epilogue.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pipeline.base.specs import Spec
from pipeline.ir import Arrays, Domain, Kernel, Node, Operand, Packed, Tensor, concrete
from pipeline.ir.op import Emitter, Op, Results, Specs, Values
from pipeline.ops.layer_norm import LayerNorm
from pipeline.passes.fusing import Fuser, covering

SLOT_COLUMNS = 32
"""This is kSlotColumns in plugin_src/norm/moments.cuh."""
WIDTHS = range(4 * SLOT_COLUMNS, 1025, 4 * SLOT_COLUMNS)
"""Four lanes share a row's slots evenly, and hold them in registers."""


class Moments(Op):
    """The rows' moments, as a pair of float32 in each int64. Only kernels read them, so they simulate as zeros."""

    op = "moments"
    internal = True

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        return [Spec("int64", (*specs["x"].shape[:-1], specs["x"].shape[-1] // SLOT_COLUMNS))]

    def define(self, g: Emitter, operands: Values) -> Results:
        return [g.ConstantOfShape(g.sizes(g.context.results[0].shape), value=np.zeros(1, np.int64))]


def _is_tma_linear(node: Node, norm: Node) -> bool:
    if not (node.is_a("linear") and node.impl == "plugin" and not node.parts and node.precision == norm.precision):
        return False
    return all(size % 8 == 0 for size in concrete(node.inputs["weight"].shape, {}))


def _can_write_moments(node: Node, norm: Node) -> bool:
    if node.kernel:
        return node.kind == "attention_block" and node.precision == norm.precision
    return _is_tma_linear(node, norm)


def _can_fold_into(layer: Node, norm: Node) -> bool:
    """A layer can take the norm's result as one of its two operands. With a residual, it must be that one."""
    slots = [slot for slot, tensor in layer.inputs.items() if tensor is norm.result]
    return _is_tma_linear(layer, norm) and slots == ["residual" if "residual" in layer.inputs else "x"]


def _foldable(graph: Fuser, norm: Node) -> bool:
    plain = norm.is_a("layer_norm") and norm.impl == "plugin" and not norm.parts and norm.precision in ("fp16", "bf16")
    if not plain or norm.x.shape[-1] not in WIDTHS or norm.result.name in graph.network.outputs:
        return False
    source = graph.producer(norm.x)
    readers_can = all(_can_fold_into(layer, norm) for layer in graph.users(norm.result))
    return bool(source and _can_write_moments(source, norm) and readers_can)


def _folded_weights(into_input: bool, dtype: str) -> Mapping[str, Operand]:
    """Returns the operands that change when a norm, with the slots `norm.*`, is folded into a layer."""

    def centred(arrays: Arrays) -> np.ndarray:
        scaled = arrays["weight"] * arrays["norm.weight"]
        return scaled - scaled.mean(axis=1, keepdims=True)

    def bias(arrays: Arrays) -> np.ndarray:
        shift = arrays.get("norm.bias", np.zeros_like(arrays["norm.weight"]))
        return arrays.get("bias", 0) + (arrays["weight"] @ shift if into_input else shift)

    own: dict[str, Operand] = {"weight": Packed(dtype, centred)} if into_input else {"gain": "norm.weight"}
    return {**own, "bias": Packed(dtype, bias), "moments": "moments"}


def _reading_moments(graph: Fuser, layer: Node, kernel: Kernel, norm: Node, moments: Tensor) -> Node:
    assert isinstance(norm.op, LayerNorm)
    into_input = layer.x is norm.result
    flag = "kFoldsInput" if into_input else "kFoldsResidual"
    kernel = replace(
        kernel,
        constants={**kernel.constants, flag: True, "kFoldedChannels": norm.x.shape[-1]},
        attrs={**kernel.attrs, "epsilon": norm.op.epsilon},
        operands={**kernel.operands, **_folded_weights(into_input, graph.context(layer).dtype)},
        open_epilogue=into_input,
    )
    inputs = {slot: norm.x if tensor is norm.result else tensor for slot, tensor in layer.inputs.items()}
    inputs |= {f"norm.{slot}": tensor for slot, tensor in norm.inputs.items() if slot != "x"} | {"moments": moments}
    node = covering(layer, norm) if layer is min(graph.users(norm.result), key=graph.place) else layer
    return replace(node, inputs=inputs, kernel=kernel, parts=(norm, layer))


def _writing_moments(node: Node, kernel: Kernel, moments: Tensor) -> Node:
    kernel = replace(
        kernel, constants={**kernel.constants, "kMoments": True}, results=("out", "out_moments"), open_epilogue=False
    )
    part = Node(moments.name, Moments(), {"x": node.result}, (moments,), node.at)
    return replace(node, kernel=kernel, outputs=(node.result, moments), parts=(*(node.parts or [node]), part))


def fold_norms(graph: Fuser) -> None:
    """Folds only for Hopper's GEMM kernel. Around cuBLASLt, the moments would be a launch more."""
    norms = [node for node in graph.nodes if graph.target.only_wgmma and _foldable(graph, node)]
    moments = {
        norm.x: Tensor(graph.fresh(f"{norm.x.name}@moments"), Moments().infer(norm.specs, graph.domain)[0])
        for norm in norms
    }
    readers = {layer: norm for norm in norms for layer in graph.users(norm.result)}
    changed = {}
    for old in dict.fromkeys([*readers, *graph.producers(moments)]):
        node, kernel = old, graph.kernel_of(old)
        assert kernel
        if old in readers:
            node = _reading_moments(graph, old, kernel, readers[old], moments[readers[old].x])
        if old.result in moments:
            node = _writing_moments(node, node.kernel or kernel, moments[old.result])
        changed[old] = node
    for old, new in changed.items():
        graph.replace([old], [new])
    for norm in norms:
        graph.replace([norm], [])
