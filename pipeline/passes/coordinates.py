"""Keeps the arithmetic that leads up to an op's `float32_slots` out of 16 bits.

fp16 holds a pixel coordinate above 512 to half a pixel. `batched_nms` also adds the image's size times the class to
each box, which leaves nothing of a small one.
"""

from dataclasses import replace

from pipeline.ir import Network, Tensor
from pipeline.passes.precision import raisable


def keep_coordinates_wide(network: Network) -> Network:
    """Runs in float32 the ops that move or plainly compute those operands, back to the last layer before them."""
    reasons: dict[Tensor, str] = {}
    nodes = []
    for node in reversed(network.nodes):
        reasons |= {node.inputs[slot]: reason for slot, reason in node.op.float32_slots.items()}
        reason = next((reasons[result] for result in node.outputs if result in reasons), "")
        passed = [tensor for slot, tensor in node.inputs.items() if node.op.passes_on(slot) or node.op.gathers]
        if reason and passed:
            reasons |= {tensor: reason for tensor in passed if tensor.spec.floating}
            if node.precision != "fp32" and "precision" not in node.pinned and raisable(node):
                node = replace(node, precision="fp32", remark=reason)
        nodes.append(node)
    return replace(network, nodes=nodes[::-1])
