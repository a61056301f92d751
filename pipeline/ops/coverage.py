"""Lists the ONNX ops that have kernels, from the ops' declarations."""

from pipeline.ir.op import Op
from pipeline.ops import built_in_ops
from pipeline.ops.onnx import families


def onnx_ops_with_kernels() -> list[str]:
    """Returns the ops that have a formula or a kernel, or that one node of is enough to become a built-in op."""
    found = {
        kind
        for kind, op in families().items()
        if op.formula is not Op.formula or op.kernel is not Op.kernel or op.expands
    }
    for op in built_in_ops().values():
        patterns = [pattern for rule in (*op.rules, *op.late_rules) for pattern in rule.patterns]
        found.update(op.onnx, *(pattern.entries[0][1] for pattern in patterns if len(pattern.entries) == 1))
    return sorted(kind for kind in found if kind[0].isupper())
