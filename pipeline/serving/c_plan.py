"""Writes a `cuda` bundle's plan for the C interface, which plugin_src/c/plan.h reads.

Every size becomes a formula over the variables: the length of each axis of each input, and then the counts. The file is
words with a space after each, and a text states its length, so it can hold any bytes:

    file    = MAGIC checksum target list(architecture) checksum list(offset) list(text checksum)
              list(port) list(port) num_counts ranges list(profile) list(buffer) list(step) list(tuned)
    port    = name shape_text spec list(size)
    profile = list(name size min max multiple_of) axes axes axes
    buffer  = spec list(buffer_index)
    step    = name library attrs list(offset size) num_inputs list(spec) list(slot) list(buffer_index)
    tuned   = gpu axes axes list(text)
    spec    = 0 | 1 dtype format list(size)
    size    = 0 integer | 1 variable | operation size size
    axes    = list(integer)
    list(item) = count item...
    text    = length bytes

The checksums are CRC-32s: of the rest of the file, of the weights, and of each plugin. The structs in plan.h say what
the other fields mean.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.base.dims import Dim, Size, axis_name, concrete, evaluate, solve
from pipeline.base.dtypes import DTYPES
from pipeline.base.specs import FORMATS, Spec
from pipeline.base.targets import Target
from pipeline.bundle.bundle import PLUGINS_FOLDER, WEIGHTS_FILE
from pipeline.bundle.manifest import Manifest
from pipeline.bundle.plan import Plan, Step
from pipeline.bundle.signature import Signature
from pipeline.runtime.description import Limit
from pipeline.runtime.launcher import share_buffers
from pipeline.runtime.memory import Lifetime, place
from pipeline.runtime.plugins import DEFAULT_TACTIC

MAGIC = b"trt-pipeline-plan-2"
# As `Size::Kind` in plugin_src/tensorrt/description.h numbers them.
_NUMBER, _VARIABLE = 0, 1
_OPERATIONS = {"+": 3, "*": 4, "//": 5, "min": 6, "max": 7}

_Record = tuple[Any, ...]


def _encode(item: Any) -> bytes:
    """Returns an int as a word, a str or bytes as a text, a list as a list, and a tuple as its fields in order."""
    if isinstance(item, int):
        return b"%d " % item
    if isinstance(item, str):
        return _encode(item.encode())
    if isinstance(item, bytes):
        return b"%d %b " % (len(item), item)
    return b"".join(map(_encode, [len(item), *item] if isinstance(item, list) else item))


def _formula(value: int | _Record) -> _Record:
    return (_NUMBER, value) if isinstance(value, int) else value


def _apply(operation: str, left: int | _Record, right: int | _Record) -> _Record:
    return _OPERATIONS[operation], _formula(left), _formula(right)


class _Formulas:
    """Rewrites sizes over a signature's dims and counts as formulas over the plan's variables."""

    def __init__(self, signature: Signature, counts: Sequence[str]) -> None:
        self.signature = signature
        self.shapes = [spec.shape for spec in signature.inputs.values()]
        axes = [axis_name(index, axis) for index, shape in enumerate(self.shapes) for axis in range(len(shape))]
        lengths = {name: (_VARIABLE, index) for index, name in enumerate(axes)}
        self.values = {name: evaluate(formula, lengths, _apply) for name, formula in solve(self.shapes).items()}
        self.values |= {name: (_VARIABLE, index) for index, name in enumerate(counts, len(axes))}

    def size(self, size: Size) -> _Record:
        return _formula(evaluate(size, self.values, _apply))

    def spec(self, spec: Spec | None) -> _Record:
        if spec is None:
            return (0,)
        return 1, list(DTYPES).index(spec.dtype), list(FORMATS).index(spec.format), list(map(self.size, spec.shape))

    def axes(self, dims: Mapping[str, int]) -> list[int]:
        return [length for shape in self.shapes for length in concrete(shape, dims)]

    def port(self, name: str, spec: Spec) -> _Record:
        trimmed = (self.signature.trimmed or {}).get(name, ())
        true_shape = [
            _apply("min", _apply("max", self.size(length), 0), self.size(bound))
            for length, bound in zip(trimmed, spec.shape, strict=False)
        ]
        return name, str(spec), self.spec(spec), true_shape


def _corner(profile: Mapping[str, Mapping[str, int]], which: str) -> dict[str, int]:
    return {name: span[which] for name, span in profile.items()}


def _stacked(buffers: Mapping[str, tuple[Spec, int, int]], signature: Signature) -> list[Lifetime]:
    """Returns the buffers from the lowest address to the highest, as `place` puts them at the largest shapes.

    At any shapes, C puts each buffer just above the earlier ones in this list that are alive along with it.
    """
    placements = []
    for profile in signature.profiles:
        dims = _corner(profile, "max")
        lives = [Lifetime(name, spec.nbytes(dims), first, last) for name, (spec, first, last) in buffers.items()]
        placements.append((lives, *place(lives)))
    lives, offsets, _ = max(placements, key=lambda placement: placement[2])
    return sorted(lives, key=lambda life: offsets[life.key])


def _alive(lives: Sequence[Lifetime], first: int, last: int) -> list[int]:
    return [index for index, life in enumerate(lives) if life.first <= last and first <= life.last]


def encode_plan(manifest: Manifest, plan: Plan, checksums: Mapping[str, int]) -> bytes:
    """Returns the content of the plan file. `checksums` has the CRC-32 of the weights and of each plugin, by path."""
    counts = [name for name in manifest.outputs if name in manifest.counts]
    outputs = [*manifest.results, *counts]
    formulas, target = _Formulas(manifest, counts), Target(manifest.architectures)
    buffers, homes = share_buffers(plan.steps, manifest.outputs)
    lives = _stacked(buffers, manifest)
    stacked = [str(life.key) for life in lives]
    names = [*manifest.inputs, *outputs, *(weight.name for weight in plan.weights), *stacked]
    slots = {name: slot for slot, name in enumerate(names)}
    limits = [
        [Limit(name, Dim.named(name), span["min"], span["max"], span["multiple_of"]) for name, span in profile.items()]
        for profile in manifest.profiles
    ]

    def launch(index: int, step: Step) -> _Record:
        plugin = step.plugin
        return (
            plugin.name,
            plugin.library,
            plugin.attrs,
            [(offset, formulas.size(size)) for offset, size in plugin.patches],
            len(plugin.inputs),
            [formulas.spec(spec) for spec in [*plugin.inputs, *plugin.outputs]],
            [slots[homes.get(name, name)] for name in step.tensors],
            _alive(lives, index, index),
        )

    body = _encode(
        (
            str(target),
            [number for number in range(max(target.architectures) + 10) if target.runs_on(number)],
            checksums[WEIGHTS_FILE],
            [weight.offset for weight in plan.weights],
            [(name, checksums[f"{PLUGINS_FOLDER}/{name}"]) for name in manifest.plugins],
            [formulas.port(name, spec) for name, spec in manifest.inputs.items()],
            [formulas.port(name, manifest.outputs[name]) for name in outputs],
            len(counts),
            "; or ".join(", ".join(map(str, spans)) for spans in limits),
            [
                (
                    [(name, formulas.size(size), *bounds) for name, size, *bounds in spans],
                    *(formulas.axes(_corner(profile, which)) for which in ("min", "opt", "max")),
                )
                for spans, profile in zip(limits, manifest.profiles, strict=True)
            ],
            [
                (formulas.spec(buffers[name][0]), _alive(lives[:index], *buffers[name][1:]))
                for index, name in enumerate(stacked)
            ],
            [launch(index, step) for index, step in enumerate(plan.steps)],
            [
                (
                    entry.gpu,
                    formulas.axes(entry.dims),
                    formulas.axes(entry.up_to or entry.dims),
                    [entry.tactics.get(step.plugin.name, DEFAULT_TACTIC) for step in plan.steps],
                )
                for entry in plan.tuned
            ],
        )
    )
    return b"%b %d %b" % (MAGIC, zlib.crc32(body), body)
