from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from pipeline.config.fields import Natural, Positive
from pipeline.ir import Arrays, Domain, Kernel, Match, Packed, Pattern, Rewriter, Size, Spec, require, rule, volume
from pipeline.ir.op import Emitter, OpContext, Results, Specs, Value, Values, expect_weight
from pipeline.ops.cosine import unit_length
from pipeline.ops.windows import Windowed

MASKED = -100.0
MAX_COSINE_SCALE = 10_000
"""The kernels give q this length, in 16 bits."""


@rule(Pattern(softmax="Softmax"), name="window_attention")
def _spelled_out(graph: Rewriter, match: Match) -> None:
    from pipeline.ops.window_attention_onnx import recognize  # it needs this module's class

    recognize(graph, match["softmax"])


class WindowAttention(Windowed):
    """Swin's multi-head attention inside each window, with its relative position bias and shift mask.

    The input holds q, k and v side by side, as `[B * windows, window_size^2, 3 * C]`; the result has C channels.
    The table is `[(2 * window_size - 1)^2, heads]`. Scores of tokens that only the shift brought together get -100.
    """

    op = "window_attention"
    weights = ("relative_position_bias_table",)
    optional = weights
    beats_native = True
    late_rules = (_spelled_out,)
    added_attrs = ("cosine",)

    window_size: Annotated[Positive, Field(le=32)]
    """The side of a window. It divides H and W, unless `pad` is set."""
    shift_size: Natural = 0
    """The shift that the windows were cut with; less than `window_size`."""
    heads: Positive
    """The number of heads. It divides C."""
    scale: Annotated[float, Field(gt=0)] | tuple[Annotated[float, Field(gt=0, le=MAX_COSINE_SCALE)], ...] | None = None
    """Multiplies q . k. Defaults to 1 / sqrt(C / heads). With `cosine`, it can be one number for each head."""
    cosine: bool = False
    """Whether each head of q and k is first divided by its L2 norm, as in SwinV2."""
    layout: Literal["windows", "map"] = "windows"
    """With `map`, input and result are feature maps `[B, H * W, ...]`, and the op shifts and cuts them itself."""

    def infer(self, specs: Specs, domain: Domain) -> list[Spec]:
        x = specs["x"]
        self.check_grid(domain)
        _, channels = self.check_map(x, domain) if self.layout == "map" else self.check_windows(x, domain)
        require(isinstance(channels, int), f"the channels of the input {x} must be fixed", "inputs")
        message = f"the input {x} has {channels} channels, which is not a multiple of 3 * {self.heads} heads"
        domain.quotient(channels, 3 * self.heads, message, "attrs", "heads")
        message = f"shift_size {self.shift_size} must be less than window_size {self.window_size}"
        require(self.shift_size < self.window_size, message, "attrs", "shift_size")
        if isinstance(self.scale, tuple):
            message = f"a list of scales needs `cosine: true`, and an entry for each of the {self.heads} heads"
            require(self.cosine and len(self.scale) == self.heads, message, "attrs", "scale")
        elif self.cosine:
            require((self.scale or 1) <= MAX_COSINE_SCALE, f"the limit is {MAX_COSINE_SCALE}", "attrs", "scale")
        expect_weight(specs, domain, self.weights[0], (2 * self.window_size - 1) ** 2, self.heads)
        return [x.shaped(*x.shape[:2], channels // 3)]

    def head_dim(self, context: OpContext) -> int:
        channels = context.results[0].shape[-1]
        assert isinstance(channels, int)
        return channels // self.heads

    def _scales(self, context: OpContext) -> np.ndarray:
        return np.full(self.heads, self.scale or self.head_dim(context) ** -0.5)

    def score_scale(self, context: OpContext) -> float:
        """Returns the kernels' factor for the scores. In cosine attention they scale each head of q instead."""
        return 1.0 if self.cosine else float(self._scales(context)[0])

    def table_rows(self) -> np.ndarray:
        """Returns the table's row for each query and key."""
        size = self.window_size
        y, x = np.divmod(np.arange(size * size), size)
        return (y[:, None] - y + size - 1) * (2 * size - 1) + x[:, None] - x + size - 1

    def _mask(self, g: Emitter) -> Value:
        rows, columns = (
            g.cast(g.Less(g.arange(side), g.size(side - self.shift_size)), "int64") for side in self.padded
        )
        regions, tokens = self.by_window(g, g.Add(rows, rows), columns), self.window_size**2
        together = g.Equal(g.reshape(regions, self.count, 1, tokens, 1), g.reshape(regions, self.count, 1, 1, tokens))
        return g.Where(together, g.scalar(0), g.scalar(MASKED))

    def define(self, g: Emitter, operands: Values) -> Results:
        first, _, channels = g.context.results[0].shape
        on_map, tokens = self.layout == "map", self.window_size**2
        batch = first if on_map else first // self.count
        windows = batch * self.count
        x = self.partition(g, operands["x"], batch, 3 * channels) if on_map else operands["x"]
        x = g.Transpose(g.reshape(x, windows, tokens, 3, self.heads, self.head_dim(g.context)), perm=[2, 0, 3, 1, 4])
        queries, keys, values = (g.Gather(x, g.constant(part), axis=0) for part in range(3))
        scale = g.scalar(self.score_scale(g.context))
        if self.cosine:
            queries, keys = unit_length(g, queries), unit_length(g, keys)
            scale = g.constant(self._scales(g.context)[:, None, None], g.context.dtype)
        scores = g.MatMul(g.Mul(queries, scale), g.Transpose(keys, perm=[0, 1, 3, 2]))
        if table := operands.get(self.weights[0]):
            scores = g.Add(scores, g.Transpose(g.Gather(table, g.constant(self.table_rows())), perm=[2, 0, 1]))
        if self.shift_size:
            scores = g.Add(g.reshape(scores, batch, self.count, self.heads, tokens, tokens), self._mask(g))
            scores = g.reshape(scores, windows, self.heads, tokens, tokens)
        mixed = g.Transpose(g.MatMul(g.Softmax(scores, axis=-1), values), perm=[0, 2, 1, 3])
        mixed = g.reshape(mixed, windows, tokens, channels)
        return [self.merge(g, mixed, batch, channels) if on_map else mixed]

    def packed_bias(self, context: OpContext, prefix: str = "") -> Packed:
        """Packs the bias as WarpAttention::load_bias reads it. `prefix` starts its slot's name in a fused op."""

        def make(arrays: Arrays) -> np.ndarray:
            tokens = self.window_size**2
            bias = np.zeros((self.heads, tokens + -tokens % 16, tokens + -tokens % 8), np.float32)
            bias[:, :, tokens:] = -np.inf
            if (table := arrays.get(prefix + self.weights[0])) is not None:
                bias[:, :tokens, :tokens] = table[self.table_rows()].transpose(2, 0, 1) / self.score_scale(context)
            # head; tile, lower rows, lane's row; tile, lane's column, pair
            packed = bias.reshape(self.heads, -1, 2, 8, bias.shape[2] // 8, 4, 2).transpose(0, 1, 4, 3, 5, 2, 6).ravel()
            return np.append(packed, np.float32(self._scales(context))) if self.cosine else packed

        return Packed("float32", make)

    def kernel(self, context: OpContext) -> Kernel:
        constants = {
            "T": context.cpp,
            "kWindow": self.window_size,
            "kHeadDim": self.head_dim(context),
            "kMapOrder": self.layout == "map",
            "kCosine": self.cosine,
        }
        attrs = self.geometry | {"heads": self.heads, "scale": self.score_scale(context)}
        return Kernel("window_attention", constants, attrs, {"qkv": "x", "position_bias": self.packed_bias(context)})

    def flops(self, context: OpContext) -> Size:
        return 4 * volume(context.results[0].shape) * self.window_size**2
