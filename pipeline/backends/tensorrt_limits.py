"""What TensorRT's own layers cannot do, so that `validate` can say it before the parser does.

The source is the operator table of onnx-tensorrt 10.15. The tests check that TensorRT-RTX refuses these too.
"""

from collections.abc import Callable, Iterator

from pipeline.ir import Domain, Network, Node

MAX_TOP_K = 3840
_LEAVE_OUT = "compute it outside the model, or write it as a custom op of that name"
_AS_QDQ = "quantise the model in the QDQ format, or start from the floating model and set precision: int8"
_MISSING = {
    **dict.fromkeys(["ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"], _AS_QDQ),
    **dict.fromkeys(["BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"], "use arithmetic or booleans"),
    **dict.fromkeys(["CenterCropPad", "Col2Im", "DFT", "Det", "MaxRoiPool", "MaxUnpool"], _LEAVE_OUT),
    **dict.fromkeys(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"], "export the model without its loss"),
    "AffineGrid": "write the grid as a product of the matrix and constant coordinates",
}
"""The ops that TensorRT has no layer for, each with what to do about it."""
_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


def _pool(node: Node, domain: Domain) -> Iterator[str]:
    if set(node.attr("dilations", [1])) != {1}:
        yield f"TensorRT has no dilated {node.op.op}; pool over strided slices of the input"
    if len(node.outputs) > 1:
        yield "TensorRT's MaxPool does not return indices; export the model without return_indices"


def _resize(node: Node, domain: Domain) -> Iterator[str]:
    if node.attr("antialias"):
        yield "TensorRT's Resize has no antialiasing; resize outside the model, or export it with antialias=False"
    if node.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        yield "TensorRT's Resize has no keep_aspect_ratio_policy; give Resize the final sizes"
    if (mode := node.attr("coordinate_transformation_mode", "half_pixel")) not in _COORDINATES:
        yield f"TensorRT's Resize has no mode {mode}; use one of {', '.join(_COORDINATES)}"


def _scatter(node: Node, domain: Domain) -> Iterator[str]:
    if (reduction := node.attr("reduction", "none")) != "none":
        yield f"TensorRT's {node.op.op} has no reduction '{reduction}'; {_LEAVE_OUT}"


def _top_k(node: Node, domain: Domain) -> Iterator[str]:
    selects = node.op.selects(node)
    if selects and (most := domain.values(node.result.shape[selects.axis]).max()) > MAX_TOP_K:
        yield f"TensorRT's TopK takes at most {MAX_TOP_K} values, but K reaches {most}; lower K, or narrow the dims"


def _roi_align(node: Node, domain: Domain) -> Iterator[str]:
    yield f"TensorRT has RoiAlign only as a plugin; {_LEAVE_OUT}"


Check = Callable[[Node, Domain], Iterator[str]]
LIMITS: dict[str, Check] = {
    "AveragePool": _pool,
    "LpPool": _pool,
    "MaxPool": _pool,
    "Resize": _resize,
    "ScatterND": _scatter,
    "TopK": _top_k,
}
RTX_LIMITS: dict[str, Check] = LIMITS | {"RoiAlign": _roi_align, "ScatterElements": _scatter}
"""Standard TensorRT runs the additional ones with plugins of NVIDIA's, which TensorRT-RTX does not have."""


def exceeded_limit(network: Network, node: Node, limits: dict[str, Check]) -> str | None:
    """Returns the reason why a node cannot be a native layer, with advice, or None if it can."""
    kind = "" if node.op.custom else node.op.op
    if kind in _MISSING:
        return f"TensorRT has no {kind}; {_MISSING[kind]}"
    return next(limits[kind](node, network.domain), None) if kind in limits else None
