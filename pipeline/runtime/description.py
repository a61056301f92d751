"""A plugin as a TensorRT layer, and the text that an engine stores for it. Both adapters read that text.

It is words with spaces between them, so that C++ needs no parser (see plugin_src/tensorrt/description.h):

    description = library attrs carrier list(size) list(offset size) list(tensor) list(tensor) name
    list(item)  = count item...
    tensor      = -1 | rank dtype format size...
    size        = integer | "dim" index | "axis" input index | ("+" | "*" | "//" | "min" | "max") size size

The lists are the dims, the attributes that depend on them, the inputs and the outputs. `attrs` is in hexadecimal,
`dtype` and `format` are numbered as in abi.h, and -1 stands for an input that was left out.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pipeline.dims import Algebra, Dim, Size, arithmetic, axis_name, evaluate, read
from pipeline.dtypes import DTYPES
from pipeline.runtime.plugins import PluginSpec
from pipeline.specs import FORMATS, Spec

CARRIER_DTYPE = "int32"
_AXES = range(8)


@dataclass(frozen=True)
class Description:
    """The layer's shape, type and format rules."""

    plugin: PluginSpec
    dims: dict[str, Size]
    """How each dynamic dim is read from the shapes of the layer's inputs."""
    carrier: bool
    """Whether the layer has one more input, whose shape holds the dims that the others do not reveal."""

    def dump(self) -> str:
        plugin = self.plugin
        axes = {axis_name(i, axis): f"axis {i} {axis}" for i in range(len(plugin.inputs) + 1) for axis in _AXES}
        dims = {name: f"dim {index}" for index, name in enumerate(self.dims)}

        def tensor(spec: Spec | None) -> str:
            if spec is None:
                return "-1"
            codes = list(DTYPES).index(spec.dtype), list(FORMATS).index(spec.format)
            return _words(spec.rank, *codes, *(_prefix(size, dims) for size in spec.shape))

        lists = [
            [_prefix(formula, axes) for formula in self.dims.values()],
            [_words(offset, _prefix(size, dims)) for offset, size in plugin.patches],
            [tensor(spec) for spec in plugin.inputs],
            [tensor(spec) for spec in plugin.outputs],
        ]
        counted = (_words(len(items), *items) for items in lists)
        return _words(plugin.library, plugin.attrs.hex(), int(self.carrier), *counted, plugin.name)

    @classmethod
    def load(cls, text: str) -> Self:
        """The dims lose their names, and the plugin all that only the `cuda` back end needs."""
        words = iter(text.split(" "))

        def number() -> int:
            return int(next(words))

        def several(item: Callable[[], Any]) -> list[Any]:
            return [item() for _ in range(number())]

        def size() -> Size:
            match next(words):
                case "dim":
                    return Dim.named(f"dim{number()}")
                case "axis":
                    return Dim.named(axis_name(number(), number()))
                case "+" | "*" | "//" | "min" | "max" as operation:
                    return arithmetic(operation, size(), size())
                case word:
                    return int(word)

        def tensor() -> Spec | None:
            if (rank := number()) < 0:
                return None
            dtype, format = list(DTYPES)[number()], list(FORMATS)[number()]
            return Spec(dtype, tuple(size() for _ in range(rank)), format)

        library, attrs, carrier = next(words), bytes.fromhex(next(words)), bool(number())
        dims = {f"dim{index}": formula for index, formula in enumerate(several(size))}
        patches, inputs, outputs = several(lambda: (number(), size())), several(tensor), several(tensor)
        return cls(PluginSpec(" ".join(words), library, (), attrs, patches, inputs, outputs, ()), dims, carrier)

    @functools.cached_property
    def tensors(self) -> Sequence[Spec]:
        """The layer's inputs, then its outputs."""
        carrier = [Spec(CARRIER_DTYPE, ())] if self.carrier else []
        return [*filter(None, self.plugin.inputs), *carrier, *self.plugin.outputs]

    def output_shapes(self, inputs: Iterable[Iterable[Any]], apply: Algebra = arithmetic) -> list[list[Any]]:
        dims = read(self.dims, inputs, apply)
        return [[evaluate(size, dims, apply) for size in spec.shape] for spec in self.plugin.outputs]

    def accepts(self, position: int, dtype: str, format: str) -> bool:
        """`dtype` and `format` are the names of TensorRT's enumerators."""
        spec = self.tensors[position]
        return (DTYPES[spec.dtype].tensorrt, spec.format) == (dtype, format)


def _words(*items: object) -> str:
    return " ".join(map(str, items))


def _prefix(size: Size, names: Mapping[str, str]) -> str:
    return str(evaluate(size, names, _words))
