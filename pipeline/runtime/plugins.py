"""Calls plugin libraries through the C interface in plugin_src/common/abi.h."""

import ctypes
import struct
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cuda import pathfinder

from pipeline.dims import Size, concrete, evaluate
from pipeline.dtypes import DTYPES
from pipeline.errors import InputError, MachineError, PipelineError
from pipeline.expressions import dump_size, load_size
from pipeline.specs import FORMATS, Spec

ABI_VERSION = 1
_DTYPE_CODES = {name: code for code, name in enumerate(DTYPES)}
_FORMAT_CODES = {name: code for code, name in enumerate(FORMATS)}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("format", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * 8),
    )


class _RawCall(ctypes.Structure):
    _fields_ = (
        ("state", ctypes.c_void_p),
        ("attrs", ctypes.c_char_p),
        ("inputs", ctypes.POINTER(_Tensor)),
        ("outputs", ctypes.POINTER(_Tensor)),
        ("num_inputs", ctypes.c_int32),
        ("num_outputs", ctypes.c_int32),
        ("workspace", ctypes.c_void_p),
        ("stream", ctypes.c_void_p),
        ("tactic", ctypes.c_int32),
    )


@dataclass(frozen=True)
class PluginSpec:
    """All that a launch needs besides pointers and the dims' values. Plans and TensorRT engines store it."""

    name: str
    library: str
    needs: Sequence[str]
    """NVIDIA libraries that it links to."""
    attrs: bytes
    patches: Sequence[tuple[int, Size]]
    inputs: Sequence[Spec | None]
    outputs: Sequence[Spec]
    aliases: Sequence[tuple[int, int]]
    """Pairs of an output and the input whose memory it may take."""

    def dump(self) -> dict[str, Any]:
        return vars(self) | {
            "needs": list(self.needs),
            "attrs": self.attrs.hex(),
            "patches": [[offset, dump_size(size)] for offset, size in self.patches],
            "inputs": [spec and spec.dump() for spec in self.inputs],
            "outputs": [spec.dump() for spec in self.outputs],
        }

    @classmethod
    def load(cls, stored: Mapping[str, Any]) -> Self:
        parsed = {
            "needs": tuple(stored["needs"]),
            "aliases": [tuple(pair) for pair in stored["aliases"]],
            "attrs": bytes.fromhex(stored["attrs"]),
            "patches": [(offset, load_size(size)) for offset, size in stored["patches"]],
            "inputs": [spec and Spec.load(spec) for spec in stored["inputs"]],
            "outputs": [Spec.load(spec) for spec in stored["outputs"]],
        }
        return cls(**{**stored, **parsed})


# By file name, which holds a digest of the content. Libraries stay loaded.
_libraries: dict[str, ctypes.CDLL] = {}


def load_library(path: Path, needs: Sequence[str]) -> ctypes.CDLL:
    if path.name not in _libraries:
        try:
            for name in needs:
                pathfinder.load_nvidia_dynamic_lib(name)
            library = ctypes.CDLL(str(path.absolute()))
        except (OSError, RuntimeError) as error:
            raise MachineError(f"cannot load the plugin {path.name}: {error}") from None
        if library.plugin_abi_version() != ABI_VERSION:
            raise InputError(f"the plugin {path} was built by another release. Rebuild the bundle")
        for function in ("create", "workspace_size", "tactics", "launch"):
            getattr(library, f"plugin_{function}").restype = ctypes.c_char_p
        _libraries[path.name] = library
    return _libraries[path.name]


class Plugin:
    """One op's instance of a library that `load_library` has loaded."""

    def __init__(self, spec: PluginSpec) -> None:
        self.spec = spec
        if spec.library not in _libraries:
            raise PipelineError(f"op {spec.name} needs {spec.library}. Load the engine's bundle with pipeline.load")
        self._library = _libraries[spec.library]
        self.state = ctypes.c_void_p()
        self.invoke("create", self.state)
        weakref.finalize(self, self._library.plugin_destroy, self.state).atexit = False

    def invoke(self, function: str, *arguments: Any) -> None:
        if message := getattr(self._library, f"plugin_{function}")(*map(ctypes.byref, arguments)):
            raise PipelineError(f"the plugin of op {self.spec.name} failed: {message.decode(errors='replace')}")


class Call:
    """A plugin at one set of shapes."""

    def __init__(self, plugin: Plugin, dims: Mapping[str, int], tactic: int = 0) -> None:
        self.plugin, spec = plugin, plugin.spec
        attrs = bytearray(spec.attrs)
        for offset, size in spec.patches:
            struct.pack_into("<q", attrs, offset, evaluate(size, dims))
        inputs, outputs = (
            (_Tensor * len(side))(*(_tensor(s, dims) for s in side)) for side in (spec.inputs, spec.outputs)
        )
        self._tensors = [tensor for tensor in [*inputs, *outputs] if tensor.rank >= 0]
        self._attrs = bytes(attrs)
        self._raw = _RawCall(plugin.state, self._attrs, inputs, outputs, len(inputs), len(outputs))
        self._raw.tactic = tactic

    def identity(self) -> tuple[str, str, list[list[int]]]:
        """Equal for two calls that do the same work."""
        return self.plugin.spec.library, self._attrs.hex(), [tensor.shape[: tensor.rank] for tensor in self._tensors]

    def workspace_bytes(self) -> int:
        self.plugin.invoke("workspace_size", self._raw, size := ctypes.c_size_t())
        return size.value

    def tactics(self) -> range:
        """0, the kernel's own choice, and the alternatives."""
        self.plugin.invoke("tactics", self._raw, count := ctypes.c_int32())
        return range(count.value + 1)

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        """`pointers` are those of the inputs that are present, then of the outputs."""
        for tensor, pointer in zip(self._tensors, pointers, strict=True):
            tensor.data = pointer
        self._raw.workspace, self._raw.stream = workspace, stream
        self.plugin.invoke("launch", self._raw)


def _tensor(spec: Spec | None, dims: Mapping[str, int]) -> _Tensor:
    if spec is None:
        return _Tensor(rank=-1)
    return _Tensor(None, _DTYPE_CODES[spec.dtype], _FORMAT_CODES[spec.format], spec.rank, concrete(spec.shape, dims))
