import math

import numpy as np

from pipeline.base.dtypes import DTYPES, FLOATS, numpy_dtype
from pipeline.ir import Match, Node, Pattern, Rewriter, expect, rule
from pipeline.ir.formulas import Position, Tracer
from pipeline.ir.op import Reading
from pipeline.ops.pointwise import Pointwise
from pipeline.ops.recognition import substitute

_ENDINGS = (
    {"gated": "Mul x gate", "y": "Mul gated half"},
    {"halved": "Mul gate half", "y": "Mul x halved"},
    {"y": "Mul halved gate", "halved": "Mul x half"},
)


@rule(
    *(Pattern(erf="Erf scaled", scaled="Div|Mul x root", gate="Add erf one", **ending) for ending in _ENDINGS),
    name="gelu",
    telltale=1,
)
def _in_pieces(graph: Rewriter, match: Match) -> None:
    """Recognises `x * (1 + erf(x / sqrt(2))) / 2`, as opsets before 20 spell it."""
    root, one, half = (match.tensors[name].number for name in ("root", "one", "half"))
    wanted = math.sqrt(2) if match["scaled"].is_a("Div") else math.sqrt(0.5)
    rounded = [float(np.asarray(wanted, numpy_dtype(dtype))) for dtype in FLOATS]  # as the file's type holds it
    near = root and any(math.isclose(root, value, rel_tol=1e-6) for value in rounded)
    expect(near and (one, half) == (1, 0.5), f"its constants are not {wanted:.7g}, 1 and 0.5")
    expect(match["y"].result.spec == match.tensors["x"].spec, "its constants add axes")
    substitute(graph, list(match), Gelu(), {"x": match.tensors["x"]}, match["y"].result, onnx_type="Gelu")


class Gelu(Pointwise):
    """GELU, in its erf form."""

    op = "gelu"
    onnx = ("Gelu",)
    rules = (_in_pieces,)

    @classmethod
    def from_onnx(cls, node: Node) -> Reading:
        return super().from_onnx(node) if node.attr("approximate", "none") == "none" else None

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        return f"gelu<{DTYPES[node.result.spec.dtype].cpp}>({f.read(node.x, at)})"
