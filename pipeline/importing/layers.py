"""The rules for linear layers, LayerNorm's bias, patch embedding, means, and gathers that move nothing."""

import numpy as np

from pipeline.dims import Shape, volume
from pipeline.importing.arithmetic import small_points, value_of
from pipeline.importing.shapes import listed
from pipeline.importing.steps import Depends, Graph, Step, Tensor, derived
from pipeline.importing.strides import Strides, back, followed, makers, onward
from pipeline.ops.layer_norm import LayerNorm
from pipeline.ops.linear import Linear
from pipeline.ops.mean import Mean
from pipeline.ops.patch_embed import PatchEmbed


def _vector(tensor: Tensor, like: Tensor, scale: float = 1) -> Tensor | None:
    """A constant that is added along the last axis of `like`, as a vector."""
    length = like.shape[-1]
    if not (tensor.constant and tensor.spec.rank <= like.spec.rank and tensor.shape[-1:] == (length,)):
        return None
    if volume(tensor.shape) != length:
        return None
    return (
        tensor if (tensor.spec.rank, scale) == (1, 1) else derived((length,), lambda: value_of(tensor).ravel() * scale)
    )


def _with_bias(step: Step) -> tuple[list[Step], Tensor | None]:
    """The step and, if there is one, the Add of a bias after it."""
    add = step.result.read_by("Add")
    bias = add and _vector(add.other(step.result), step.result)
    return ([step, add], bias) if add and bias else ([step], None)


def linear(graph: Graph, step: Step) -> None:
    x, matrix, attrs = step.x, step.inputs[1], step.attrs
    if x.constant or not (matrix.constant and matrix.spec.floating and matrix.spec.rank == 2) or attrs.get("transA"):
        return
    weight, alpha = matrix, attrs.get("alpha", 1)
    if alpha != 1 or not attrs.get("transB"):
        order = 1 if attrs.get("transB") else -1

        def load() -> np.ndarray:
            rows = np.ascontiguousarray(value_of(matrix).transpose((0, 1)[::order]))
            return rows if alpha == 1 else rows * np.float32(alpha)

        weight = derived(matrix.shape[::order], load)
    old, bias = _with_bias(step)
    if added := step.operand(2):
        old, bias = [step], _vector(added, step.result, attrs.get("beta", 1))
        if not bias:
            return
    graph.replace(old, Linear(), {"x": x, "weight": weight, "bias": bias}, old[-1].result)


def layer_norm(graph: Graph, step: Step) -> None:
    x, weight, given = step.x, step.inputs[1], step.operand(2)
    last = step.attrs.get("axis", -1) in (-1, x.spec.rank - 1)
    if last and len(step.outputs) == 1 and all(t.constant and t.shape == x.shape[-1:] for t in step.inputs[1:]):
        old, bias = ([step], given) if given else _with_bias(step)
        op = LayerNorm(epsilon=step.attrs.get("epsilon", 1e-5))
        graph.replace(old, op, {"x": x, "weight": weight, "bias": bias}, old[-1].result)


def patch_embed(graph: Graph, step: Step) -> None:
    """A convolution whose windows tile the image, and whose result is then read with its channels last."""
    weight, attrs, fit = step.inputs[1], step.attrs, graph.domain
    if weight.spec.rank != 4 or not all(tensor.constant for tensor in step.inputs[1:]) or attrs.get("group", 1) != 1:
        return
    patch = weight.shape[2]
    tiles = [weight.shape[3], *attrs.get("strides", [1, 1])] == [patch] * 3 and patch != 1
    plain = not any(attrs.get("pads", ())) and {*attrs.get("dilations", [1])} == {1}
    if not (tiles and plain and all(fit.same(side % patch, 0) for side in step.x.shape[2:])):
        return
    path, tokens = onward(step.result, "Reshape", "Transpose"), Strides.of(step.result.shape).transposed(0, 2, 3, 1)
    for end in range(1, len(path) + 1):
        if path[end - 1].made_by("Transpose") and followed(step.result, path[:end], fit).reads_like(tokens, fit):
            operands = {"x": step.x, "weight": weight, "bias": step.operand(2)}
            graph.replace([step, *makers(path[:end])], PatchEmbed(), operands, path[end - 1])
            return


def mean(graph: Graph, step: Step) -> None:
    """Over neighbouring axes. A transpose that only brings them to the end, as before a pooling, is dropped."""
    x, fit = step.x, graph.domain
    rank = x.spec.rank
    if not x.spec.floating or not rank or step.attrs.get("noop_with_empty_axes"):
        return
    chosen = range(2, rank) if step.kind == "GlobalAveragePool" else listed(step, 1) or range(rank)
    axes = sorted(axis % rank for axis in chosen)
    if not axes or axes != list(range(axes[0], axes[-1] + 1)):
        return
    before, length, after = (
        volume(x.shape[a:b]) for a, b in ((0, axes[0]), (axes[0], axes[-1] + 1), (axes[-1] + 1, rank))
    )
    source, path = back(x, "Reshape", "Transpose")
    if after == 1 and axes[0] and [t for t in path if t.made_by("Transpose")] and all(t.user for t in path):
        view: Shape = (volume(x.shape[: axes[0] - 1]), length, x.shape[axes[0] - 1])
        if followed(source, path, fit).reads_like(Strides.of(view).transposed(0, 2, 1), fit):
            graph.replace([step, *makers(path)], Mean(axis=(1,)), {"x": source}, step.result, view=view)
            return
    op, view = (Mean(axis=tuple(axes)), x.shape) if after == 1 else (Mean(axis=(1,)), (before, length, after))
    graph.replace([step], op, {"x": x}, step.result, view=view)


def gather_in_order(graph: Graph, step: Step) -> None:
    """PyTorch's `as_strided` after an adaptive pooling: a Gather of every element of a vector, in order."""
    x, indices, fit = step.x, step.inputs[1], graph.domain
    if x.spec.rank != 1 or indices.depends == Depends.DATA or not fit.same(x.shape[0], volume(indices.shape)):
        return
    points = [*small_points(fit, set(fit.profiles[0])), *(case.dims for case in fit.cases(["opt"]))]
    if all(np.array_equal(found := value_of(indices, dims).ravel(), np.arange(found.size)) for dims in points):
        step.kind, step.operands, step.attrs = "Reshape", [x], {}
