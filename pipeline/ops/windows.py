"""The geometry that Swin's window ops share."""

from collections.abc import Iterable
from typing import Any

from pipeline.config.fields import Pair, Positive, SizeField
from pipeline.ir import Domain, Shape, Size, Spec, volume
from pipeline.ir.op import Emitter, Op, Value, ranked

WINDOWS, MERGING = [0, 1, 3, 2, 4, 5], [0, 1, 3, 4, 2, 5]
"""The permutations of `[B, rows, size, columns, size, C]` that cut a map into windows, and that merge its patches."""


class OnMap(Op):
    per_image = ("x",)

    input_resolution: Pair[SizeField]
    """The feature map's side, or `[H, W]`. May depend on dynamic dims."""

    @property
    def tokens(self) -> Size:
        return self.input_resolution[0] * self.input_resolution[1]

    def check_sides(self, domain: Domain, multiple: int, what: str) -> None:
        for side in self.input_resolution:
            domain.positive(side, f"input_resolution must be positive, but is {side}", "attrs", "input_resolution")
            message = f"{what} must divide input_resolution {list(self.input_resolution)}"
            domain.quotient(side, multiple, message, "attrs", "input_resolution")

    def check_map(self, x: Spec, domain: Domain) -> tuple[Size, Size]:
        """Returns the batch and channels of a feature map."""
        batch, tokens, channels = ranked(x, "[B, H * W, C]")
        message = f"the input {x} has {tokens} tokens, but input_resolution {list(self.input_resolution)} gives"
        domain.equal(tokens, self.tokens, f"{message} {self.tokens}", "attrs", "input_resolution")
        return batch, channels


class Windowed(OnMap):
    window_size: Positive
    """The side of a window. It divides H and W, unless `pad` is set."""
    shift_size: SizeField = 0
    """How far the map is rolled, up and to the left, before it is cut into windows."""
    pad: bool = False
    """Whether the map is padded with zeros, below and to the right, to whole windows before it is rolled."""

    @property
    def grid(self) -> tuple[Size, Size]:
        height, width = (side + (self.window_size - 1) * self.pad for side in self.input_resolution)
        return height // self.window_size, width // self.window_size

    @property
    def padded(self) -> tuple[Size, Size]:
        return (self.grid[0] * self.window_size, self.grid[1] * self.window_size) if self.pad else self.input_resolution

    @property
    def count(self) -> Size:
        return self.grid[0] * self.grid[1]

    @property
    def geometry(self) -> dict[str, Any]:
        height, width = self.input_resolution
        return {"height": height, "width": width, "window_size": self.window_size, "shift_size": self.shift_size}

    def keeps_axis(self, operand: Shape, axis: int, result: Shape, out: int) -> bool:
        return True  # each image's windows lie together

    def check_grid(self, domain: Domain) -> None:
        self.check_sides(domain, 1 if self.pad else self.window_size, f"window_size {self.window_size}")

    def check_windows(self, x: Spec, domain: Domain) -> tuple[Size, Size]:
        """Returns the batch and channels of a tensor of windows."""
        self.check_grid(domain)
        windows, tokens, channels = ranked(x, "[B * windows, window_size^2, C]")
        message = f"the input {x} has windows of {tokens} tokens, but window_size {self.window_size} gives"
        domain.equal(tokens, self.window_size**2, f"{message} {self.window_size**2}", "attrs", "window_size")
        message = f"the input {x} has {windows} windows, which is not a multiple of the {self.count} in an image"
        return domain.quotient(windows, self.count, message, "attrs", "input_resolution"), channels

    def by_window(self, g: Emitter, rows: Value, columns: Value) -> Value:
        """Returns rows[y] + columns[x] over the padded map, as [windows, window_size^2]."""
        size = self.window_size
        table = g.Add(g.reshape(rows, self.grid[0], 1, size, 1), g.reshape(columns, 1, self.grid[1], 1, size))
        return g.reshape(table, self.count, size * size)

    def partition(self, g: Emitter, x: Value, batch: Size, channels: Size) -> Value:
        if self.pad:
            extra = [padded - side for padded, side in zip(self.padded, self.input_resolution, strict=True)]
            x = g.Pad(g.reshape(x, batch, *self.input_resolution, channels), g.sizes([0, 0, 0, 0, 0, *extra, 0]))
            x = g.reshape(x, batch, volume(self.padded), channels)
        rows, columns = (g.Mod(g.Add(g.arange(side), g.size(self.shift_size)), g.size(side)) for side in self.padded)
        source = self.by_window(g, g.Mul(rows, g.size(self.padded[1])), columns)
        return g.reshape(g.Gather(x, source, axis=1), batch * self.count, self.window_size**2, channels)

    def merge(self, g: Emitter, x: Value, batch: Size, channels: Size) -> Value:
        size = self.window_size

        def offsets(axis: int, per_window: Size, per_step: int) -> Value:
            at = g.Mod(g.Sub(g.arange(self.input_resolution[axis]), g.size(self.shift_size)), g.size(self.padded[axis]))
            whole, rest = g.Div(at, g.size(size)), g.Mod(at, g.size(size))
            return g.Add(g.Mul(whole, g.size(per_window)), g.Mul(rest, g.size(per_step)))

        rows, columns = offsets(0, self.grid[1] * size * size, size), offsets(1, size * size, 1)
        source = g.reshape(g.Add(g.reshape(rows, self.input_resolution[0], 1), columns), self.tokens)
        return g.Gather(g.reshape(x, batch, volume(self.padded), channels), source, axis=1)


def same_windows(ops: Iterable[Op]) -> bool:
    """Tells whether all the window ops among `ops` cut the map alike."""
    grids = {(op.input_resolution, op.window_size, op.shift_size, op.pad) for op in ops if isinstance(op, Windowed)}
    return len(grids) == 1
