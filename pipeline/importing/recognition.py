"""The rules that find built-in ops among the steps, in the order that they are applied."""

from collections.abc import Callable

from pipeline.config.domain import Misfit
from pipeline.graph.network import NearMiss
from pipeline.importing import layers, windows
from pipeline.importing.attention import window_attention
from pipeline.importing.steps import Graph, Step, Unlike

# What a rule looks for, and the kinds of step that it starts from. It replaces steps, returns, or raises Unlike.
RULES: tuple[tuple[str, Callable[[Graph, Step], None], tuple[str, ...]], ...] = (
    ("reshape", layers.gather_in_order, ("Gather",)),
    ("linear", layers.linear, ("MatMul", "Gemm")),
    ("layer_norm", layers.layer_norm, ("LayerNormalization",)),
    ("patch_embed", layers.patch_embed, ("Conv",)),
    ("windows", windows.windows, ("Transpose",)),
    ("patch_merging", windows.merging_by_slices, ("Concat",)),
    ("window_attention", window_attention, ("Softmax",)),
    ("mean", layers.mean, ("ReduceMean", "GlobalAveragePool")),
)


def recognize(graph: Graph) -> None:
    for pattern, rule, kinds in RULES:
        for step in graph.each(*kinds):
            try:
                rule(graph, step)
            except (Unlike, Misfit, ValueError) as unlike:  # the last is from a size whose formula grows too long
                graph.near_misses.append(NearMiss(pattern, step.name, str(unlike)))
