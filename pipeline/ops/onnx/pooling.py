"""The ONNX ops that combine the values in a window."""

import functools
from collections.abc import Callable, Iterator, Sequence

from pipeline.ir import Domain, Node, Shape, Size
from pipeline.ir.formulas import Index, Position, Rows, Tracer, flatten, value_type
from pipeline.ops.onnx.reductions import Term, reduced, total
from pipeline.ops.onnx.spatial import PerImage, Sliding


def _lp_norm(f: Tracer, node: Node, add_up: Callable[[Term], str]) -> str:
    p = f.number(float(node.attr("p", 2)))
    powers = add_up(lambda at: f"powf(fabsf({f.read(node.x, at)}), {p})")
    return f"powf({powers}, 1 / {p})"


class Pool(Sliding):
    kinds = "AveragePool LpPool MaxPool"
    optional_results = windowed = True

    def shapes(self, node: Node, domain: Domain, count: int) -> Sequence[Shape]:
        return [(*node.x.shape[:2], *self.sides(node, self.attrs["kernel_shape"], domain))] * count

    def mixed_axes(self, node: Node, slot: str) -> Sequence[int]:
        # MaxPool's positions count from the start of the batch.
        return range(0 if len(node.outputs) > 1 else 1, node.x.spec.rank)

    def _paddings(self, node: Node, domain: Domain) -> Iterator[tuple[Size, Size]]:
        """Yields the padding before and after each axis."""
        windows = self.windows(node, self.attrs["kernel_shape"])
        for (side, extent, stride, before, after), count in zip(windows, node.result.shape[2:], strict=True):
            if self.pads_to_same:
                both = domain.most((count - 1) * stride + extent - side, 0)
                yield self.padding_before(both), both - self.padding_before(both)
            else:
                yield before, after

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        x, sizes, pads = node.x, self.attrs["kernel_shape"], list(self._paddings(node, f.domain))
        strides, dilations = (self.attrs.get(key) or [1] * len(sizes) for key in ("strides", "dilations"))

        def tap(axis: int, step: Index) -> Index:
            return at[2 + axis] * strides[axis] + step * dilations[axis] - pads[axis][0]

        def over_window(reducer: str, term: Term, outer: Sequence[tuple[str, Index]] = ()) -> str:
            """Combines the terms at the taps that lie in the image. `outer` has the taps of the loops around."""
            if (axis := len(outer)) < len(sizes):
                side = x.shape[2 + axis]
                return f.loop(
                    reducer, sizes[axis], lambda i: over_window(reducer, term, [*outer, f.inside(tap(axis, i), side)])
                )
            value = f"{reducer}::Value({term([*at[:2], *(index for _, index in outer)])})"
            return f"{' && '.join(inside for inside, _ in outer)} ? {value} : {reducer}::identity()"

        def counted(axis: int) -> str:
            before, after = pads[axis] if self.attribute("count_include_pad") else (0, 0)
            length = before + x.shape[2 + axis] + after
            return f.loop("Sum<int>", sizes[axis], lambda i: f.inside(tap(axis, i) + before, length)[0])

        def indexed(at: Position) -> str:
            order = [0, 1, *range(2, len(at))[:: -1 if self.attribute("storage_order") else 1]]
            offset = flatten([at[axis] for axis in order], [x.shape[axis] for axis in order])
            return f"{best}::Value{{{f.read(x, at)}, {f.text(offset)}}}"

        best, value = f"Best<{value_type(x)}, true, false>", functools.partial(f.read, x)
        if node.result.spec.dtype == "int64":
            return f"{over_window(best, indexed)}.index"
        if self.op == "MaxPool":
            return over_window(f"Max<{value_type(x)}>", value)
        if self.op == "AveragePool":
            return f"{over_window('Sum<float>', value)} / ({' * '.join(map(counted, range(len(sizes))))})"
        return _lp_norm(f, node, functools.partial(over_window, "Sum<float>"))


class GlobalPool(PerImage):
    kinds = "GlobalAveragePool GlobalLpPool GlobalMaxPool"

    def rows(self, node: Node) -> Rows:
        return Rows(node.x.shape, range(2, node.x.spec.rank))

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        if self.op != "GlobalLpPool":
            return reduced(f, node, self.rows(node), at, "ReduceMax" if self.op == "GlobalMaxPool" else "ReduceMean")
        return _lp_norm(f, node, functools.partial(total, f, self.rows(node), at))


class LRN(PerImage):
    kinds = "LRN"
    windowed = True

    def formula(self, f: Tracer, node: Node, at: Position) -> str:
        size = self.attrs["size"]

        def square(step: Index) -> str:
            inside, channel = f.inside(at[1] + step - (size - 1) // 2, node.x.shape[1])
            return f"{inside} ? squared({f.read(node.x, [at[0], channel, *at[2:]])}) : 0"

        alpha, beta, bias = (f.number(self.attribute(name)) for name in ("alpha", "beta", "bias"))
        return f"{f.read(node.x, at)} / powf({bias} + {alpha} / {size} * {f.loop('Sum<float>', size, square)}, {beta})"
