"""The names that MMDeploy and MMCV give to what standard ONNX ops do."""

from collections.abc import Sequence
from typing import Any

from pipeline.frontends.onnx.expanding import Expander, Expansion
from pipeline.ir import Tensor, literal, supported
from pipeline.ir.op import ranked

# In the order of PyTorch's codes.
_INTERPOLATIONS = dict(enumerate(("linear", "nearest", "cubic")))
_PADDINGS = dict(enumerate(("zeros", "border", "reflection")))


def _grid_sampler(
    g: Expansion, x: Tensor, grid: Tensor, *, interpolation_mode: int = 0, padding_mode: int = 0, align_corners: int = 0
) -> Tensor:
    mode, padding = _INTERPOLATIONS.get(interpolation_mode), _PADDINGS.get(padding_mode)
    supported(mode and padding, "interpolation_mode and padding_mode must be 0, 1 or 2")
    return g.GridSample(x, grid, mode=mode, padding_mode=padding, align_corners=align_corners)


def _bicubic(g: Expansion, x: Tensor, *, scale_factor: Sequence[float] = (), align_corners: int = 0) -> Tensor:
    coordinates = "align_corners" if align_corners else "half_pixel"
    scales = literal([1, 1, *scale_factor], "float32")
    return g.Resize(x, None, scales, mode="cubic", coordinate_transformation_mode=coordinates)


def _instance_norm(g: Expansion, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return g.InstanceNormalization(x, scale, bias, epsilon=epsilon)


def _layer_norm(
    g: Expansion, x: Tensor, scale: Tensor, bias: Tensor, *, affine: int = 1, epsilon: float = 1e-5
) -> Tensor:
    supported(affine, "a LayerNorm that is not affine cannot be imported")
    return g.LayerNormalization(x, scale, bias, axis=-scale.spec.rank, epsilon=epsilon)


def _gelu(g: Expansion, x: Tensor) -> Tensor:
    return g.Gelu(x)


def _gather_topk(g: Expansion, x: Tensor, indices: Tensor) -> Tensor:
    """Picks rows `[B, K]` of each sample."""
    batch, count = ranked(indices.spec, "[B, K]", "the indices")
    return g.GatherND(x, g.reshape(g.CastLike(indices, literal(0)), batch, count, 1), batch_dims=1)


def _mark(g: Expansion, x: Tensor, **labels: Any) -> Tensor:
    """Drops a node that only marks where MMDeploy may cut the model."""
    return x


RENAMED: dict[str, Expander] = {
    "GatherTopk": _gather_topk,
    "Gelu": _gelu,
    "LayerNorm": _layer_norm,
    "Mark": _mark,
    "TRTBicubicInterpolate": _bicubic,
    "TRTInstanceNormalization": _instance_norm,
    "grid_sampler": _grid_sampler,
}
