"""A plugin as a TensorRT layer, and the text that an engine stores for it. Both adapters read that text.

It is words with spaces between them, so that C++ needs no parser (see plugin_src/tensorrt/description.h):

    description = "2" library attrs carrier list(size) list(offset size) list(tensor) list(tensor) list(profile)
                  workspace list(tuned) name
    list(item)  = count item...
    tensor      = -1 | rank dtype format size...
    profile     = list(dim_name size min max multiple_of)
    tuned       = tactic value...
    size        = integer | "dim" index | "axis" input index | ("+" | "*" | "//" | "min" | "max") size size

The lists are the dims, the attributes that depend on them, the inputs and the outputs. `attrs` is in hexadecimal,
`dtype` and `format` are numbered as in abi.h, and -1 stands for an input that was left out, or for a `workspace` that
was not measured. A tuned tactic is followed by the value of each dim.

The first word is the layer's plugin version, by which TensorRT finds a creator that can read the text. Stored engines
also hold version 1, which lacks that word and all between the outputs and the name, and whose workspace has no room to
be aligned.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pipeline.base.dims import Algebra, Dim, Size, arithmetic, axis_name, concrete, evaluate, read
from pipeline.base.dtypes import DTYPES
from pipeline.base.errors import InputError
from pipeline.base.specs import FORMATS, Spec
from pipeline.bundle.plan import PluginSpec

CARRIER_DTYPE = "int32"
FIRST_VERSION, VERSION = VERSIONS = "1", "2"
WORKSPACE_ALIGNMENT = 256
"""cuBLASLt needs this alignment, and TensorRT's plans give a plugin only 128."""
_AXES = range(8)


class Limit(NamedTuple):
    """The values that one profile allows a dim."""

    name: str
    size: Size
    min: int
    max: int
    multiple_of: int

    def allows(self, dims: Mapping[str, int]) -> bool:
        value = evaluate(self.size, dims)
        return self.min <= value <= self.max and value % self.multiple_of == 0

    def __str__(self) -> str:
        return f"{self.name} from {self.min} to {self.max} in steps of {self.multiple_of}"


@dataclass(frozen=True)
class Description:
    """The shape, dtype and format rules of one plugin layer."""

    plugin: PluginSpec
    dims: dict[str, Size]
    """How each dynamic dim is read from the shapes of the layer's inputs."""
    carrier: bool
    """Whether the layer has one more input, whose shape holds the dims that the others do not reveal."""
    profiles: Sequence[Sequence[Limit]] = ()
    """A launch must fit one of these, if there are any. TensorRT checks min and max, but not `multiple_of`."""
    version: str = VERSION
    workspace_bytes: int | None = None
    """The most that any launch needs, if the build has measured it. TensorRT is then offered no tactics to time."""
    tactics: Mapping[tuple[int, ...], int] = field(default_factory=dict)
    """The tuned tactics, by the values of `dims`. At any other shape, the kernel chooses for itself."""

    def dump(self) -> str:
        plugin = self.plugin
        axes = {axis_name(i, axis): f"axis {i} {axis}" for i in range(len(plugin.inputs) + 1) for axis in _AXES}
        dims = {name: f"dim {index}" for index, name in enumerate(self.dims)}

        def tensor(spec: Spec | None) -> str:
            if spec is None:
                return "-1"
            codes = list(DTYPES).index(spec.dtype), list(FORMATS).index(spec.format)
            return _words(spec.rank, *codes, *(_prefix(size, dims) for size in spec.shape))

        def profile(limits: Sequence[Limit]) -> str:
            return _counted([_words(name, _prefix(size, dims), *bounds) for name, size, *bounds in limits])

        lists = [
            [_prefix(formula, axes) for formula in self.dims.values()],
            [_words(offset, _prefix(size, dims)) for offset, size in plugin.patches],
            [tensor(spec) for spec in plugin.inputs],
            [tensor(spec) for spec in plugin.outputs],
        ]
        words = [plugin.library, plugin.attrs.hex(), int(self.carrier), *map(_counted, lists)]
        if self.version == FIRST_VERSION:
            return _words(*words, plugin.name)
        profiles = _counted([profile(limits) for limits in self.profiles])
        workspace = -1 if self.workspace_bytes is None else self.workspace_bytes
        tactics = _counted([_words(tactic, *values) for values, tactic in self.tactics.items()])
        return _words(self.version, *words, profiles, workspace, tactics, plugin.name)

    @classmethod
    def load(cls, text: str) -> Self:
        """Parses the text of `dump`. Dims are renamed by index, and the plugin's `needs` and `aliases` are empty."""
        version = VERSION if text.startswith(f"{VERSION} ") else FIRST_VERSION
        words = iter(text.removeprefix(f"{VERSION} ").split(" "))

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

        def profile() -> list[Limit]:
            return several(lambda: Limit(next(words), size(), number(), number(), number()))

        def tuned() -> tuple[tuple[int, ...], int]:
            tactic = number()
            return tuple([number() for _ in dims]), tactic

        library, attrs, carrier = next(words), bytes.fromhex(next(words)), bool(number())
        dims = {f"dim{index}": formula for index, formula in enumerate(several(size))}
        patches, inputs, outputs = several(lambda: (number(), size())), several(tensor), several(tensor)
        profiles, workspace, tactics = [], -1, []
        if version != FIRST_VERSION:
            profiles, workspace, tactics = several(profile), number(), several(tuned)
        plugin = PluginSpec(" ".join(words), library, (), attrs, patches, inputs, outputs, ())
        return cls(plugin, dims, carrier, profiles, version, None if workspace < 0 else workspace, dict(tactics))

    @property
    def workspace_alignment(self) -> int:
        """The layer asks for enough extra workspace to round its address up to a multiple of this."""
        return 1 if self.version == FIRST_VERSION else WORKSPACE_ALIGNMENT

    @functools.cached_property
    def tensors(self) -> Sequence[Spec]:
        """Returns the layer's inputs, then its outputs."""
        carrier = [Spec(CARRIER_DTYPE, ())] if self.carrier else []
        return [*filter(None, self.plugin.inputs), *carrier, *self.plugin.outputs]

    def output_shapes(self, inputs: Iterable[Iterable[Any]], apply: Algebra = arithmetic) -> list[list[Any]]:
        dims = read(self.dims, inputs, apply)
        return [[evaluate(size, dims, apply) for size in spec.shape] for spec in self.plugin.outputs]

    def check(self, shapes: Sequence[tuple[int, ...]]) -> None:
        """Refuses input shapes that break a dim's `multiple_of`, or that do not fit each other."""
        dims, specs = read(self.dims, shapes), [*filter(None, self.plugin.inputs)]
        if self.profiles and not any(all(limit.allows(dims) for limit in limits) for limits in self.profiles):
            values = ", ".join(f"{limit.name} = {evaluate(limit.size, dims)}" for limit in self.profiles[0])
            ranges = "; or ".join(", ".join(map(str, limits)) for limits in self.profiles)
            raise InputError(f"the inputs have {values}, but the engine was built for {ranges}")
        if list(shapes[: len(specs)]) != [concrete(spec.shape, dims) for spec in specs]:
            raise InputError("the shapes of its tensors are not ones that the engine was built for")

    def accepts(self, position: int, dtype: str, format: str) -> bool:
        """Tells whether the tensor at `position` has this dtype and format, given as TensorRT's enumerator names."""
        spec = self.tensors[position]
        return (DTYPES[spec.dtype].tensorrt, spec.format) == (dtype, format)


def _words(*items: object) -> str:
    return " ".join(map(str, items))


def _counted(items: Sequence[str]) -> str:
    return _words(len(items), *items)


def _prefix(size: Size, names: Mapping[str, str]) -> str:
    return str(evaluate(size, names, _words))
