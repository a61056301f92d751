from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from pipeline.config.domain import Domain, require
from pipeline.config.fields import Natural, Positive
from pipeline.dims import Size, volume
from pipeline.ops.base import (
    Arrays,
    Kernel,
    Packed,
    Results,
    Site,
    Specs,
    Values,
    expect_weight,
)
from pipeline.ops.windows import Windowed
from pipeline.specs import Spec

if TYPE_CHECKING:
    from onnx_ir import Value

    from pipeline.ops.emitter import Emitter


MASKED = -100.0


class WindowAttention(Windowed):
    """Swin's multi-head attention inside each window, with its relative position bias and shift mask.

    The input holds q, k and v side by side, as `[B * windows, window_size^2, 3 * C]`; the result has C channels.
    The table is `[(2 * window_size - 1)^2, heads]`. Scores of tokens that only the shift brought together get -100.
    """

    op = "window_attention"
    weights = ("relative_position_bias_table",)
    optional = weights
    beats_native = True

    window_size: Annotated[Positive, Field(le=32)]
    """The side of a window. It divides H and W, unless `pad` is set."""
    shift_size: Natural = 0
    """The shift that the windows were cut with; less than `window_size`."""
    heads: Positive
    """The number of heads. It divides C."""
    scale: Annotated[float, Field(gt=0)] | None = None
    """Multiplies q . k. Defaults to 1 / sqrt(C / heads)."""
    layout: Literal["windows", "map"] = "windows"
    """With `map`, input and result are feature maps `[B, H * W, ...]`, and the op shifts and cuts them itself."""

    def infer(self, t: Specs, fit: Domain) -> list[Spec]:
        x = t["x"]
        self.check_grid(fit)
        _, channels = self.check_map(x, fit) if self.layout == "map" else self.check_windows(x, fit)
        require(isinstance(channels, int), f"the channels of the input {x} must be fixed", "inputs")
        message = f"the input {x} has {channels} channels, which is not a multiple of 3 * {self.heads} heads"
        fit.quotient(channels, 3 * self.heads, message, "attrs", "heads")
        message = f"shift_size {self.shift_size} must be less than window_size {self.window_size}"
        require(self.shift_size < self.window_size, message, "attrs", "shift_size")
        expect_weight(t, fit, self.weights[0], (2 * self.window_size - 1) ** 2, self.heads)
        return [x.shaped(*x.shape[:2], channels // 3)]

    def head_dim(self, site: Site) -> int:
        channels = site.results[0].shape[-1]
        assert isinstance(channels, int)
        return channels // self.heads

    def score_scale(self, site: Site) -> float:
        return self.scale or self.head_dim(site) ** -0.5

    def _table_rows(self) -> np.ndarray:
        """The table's row for each query and key."""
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

    def define(self, g: Emitter, v: Values) -> Results:
        first, _, channels = g.site.results[0].shape
        on_map, tokens = self.layout == "map", self.window_size**2
        batch = first if on_map else first // self.count
        windows = batch * self.count
        x = self.partition(g, v["x"], batch, 3 * channels) if on_map else v["x"]
        x = g.Transpose(g.reshape(x, windows, tokens, 3, self.heads, self.head_dim(g.site)), perm=[2, 0, 3, 1, 4])
        queries, keys, values = (g.Gather(x, g.constant(part), axis=0) for part in range(3))
        scores = g.MatMul(g.Mul(queries, g.scalar(self.score_scale(g.site))), g.Transpose(keys, perm=[0, 1, 3, 2]))
        if table := v.get(self.weights[0]):
            scores = g.Add(scores, g.Transpose(g.Gather(table, g.constant(self._table_rows())), perm=[2, 0, 1]))
        if self.shift_size:
            scores = g.Add(g.reshape(scores, batch, self.count, self.heads, tokens, tokens), self._mask(g))
            scores = g.reshape(scores, windows, self.heads, tokens, tokens)
        mixed = g.Transpose(g.MatMul(g.Softmax(scores, axis=-1), values), perm=[0, 2, 1, 3])
        mixed = g.reshape(mixed, windows, tokens, channels)
        return [self.merge(g, mixed, batch, channels) if on_map else mixed]

    def packed_bias(self, site: Site, prefix: str = "") -> Packed:
        """The layout that WarpAttention::load_bias reads. `prefix` starts its slot's name in a fused op."""

        def make(arrays: Arrays) -> np.ndarray:
            tokens = self.window_size**2
            bias = np.zeros((self.heads, tokens + -tokens % 16, tokens + -tokens % 8), np.float32)
            bias[:, :, tokens:] = -np.inf
            if (table := arrays.get(prefix + self.weights[0])) is not None:
                bias[:, :tokens, :tokens] = table[self._table_rows()].transpose(2, 0, 1) / self.score_scale(site)
            # head; tile, lower rows, lane's row; tile, lane's column, pair
            return bias.reshape(self.heads, -1, 2, 8, bias.shape[2] // 8, 4, 2).transpose(0, 1, 4, 3, 5, 2, 6).ravel()

        return Packed("float32", make)

    def kernel(self, site: Site) -> Kernel:
        return Kernel(
            "window_attention",
            {
                "T": site.cpp,
                "kWindow": self.window_size,
                "kHeadDim": self.head_dim(site),
                "kMapOrder": self.layout == "map",
            },
            self.geometry | {"heads": self.heads, "scale": self.score_scale(site)},
            ["x", self.packed_bias(site)],
        )

    def flops(self, site: Site) -> Size:
        return 4 * volume(site.results[0].shape) * self.window_size**2
