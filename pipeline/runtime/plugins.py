"""Calls plugin libraries through the C interface in plugin_src/common/abi.h."""

import ctypes
import struct
import warnings
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cuda import pathfinder

from pipeline.base.dims import concrete, evaluate
from pipeline.base.dtypes import DTYPES
from pipeline.base.errors import InputError, MachineError, PipelineError
from pipeline.base.specs import FORMATS, Spec
from pipeline.bundle.plan import PluginSpec

ABI_VERSION = 1
DEFAULT_TACTIC = "default"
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
        if hasattr(library, "plugin_tactic_name"):
            library.plugin_tactic_name.restype = ctypes.c_char_p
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

    def tactic_name(self, call: _RawCall) -> str:
        """Returns the name of the call's tactic. A library that exports no names has them named by their index."""
        export = getattr(self._library, "plugin_tactic_name", None)
        name = export(ctypes.byref(call)) if export else None
        return name.decode() if name else str(call.tactic)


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
        """Returns a value that is equal for two calls that do the same work."""
        return self.plugin.spec.library, self._attrs.hex(), [tensor.shape[: tensor.rank] for tensor in self._tensors]

    def workspace_bytes(self) -> int:
        self.plugin.invoke("workspace_size", self._raw, size := ctypes.c_size_t())
        return size.value

    def tactics(self) -> range:
        """Returns the valid tactics. Tactic 0 is the kernel's own choice."""
        self.plugin.invoke("tactics", self._raw, count := ctypes.c_int32())
        return range(count.value + 1)

    def tactic_names(self) -> list[str]:
        """Returns the name of each of `tactics`, under which plans and the cache store it."""
        probe, names = _RawCall.from_buffer_copy(self._raw), [DEFAULT_TACTIC]
        for tactic in self.tactics()[1:]:
            probe.tactic = tactic
            names.append(self.plugin.tactic_name(probe))
        return names

    def use_tactic(self, name: str) -> None:
        """Selects a tactic by name. A kernel may no longer offer it, as when cuBLASLt is another release."""
        if name in (names := self.tactic_names()):
            self._raw.tactic = names.index(name)
        else:
            message = f"op {self.plugin.spec.name} has no tactic {name} here, so it uses its default"
            warnings.warn(f"{message}. Rebuild the bundle to tune it again", stacklevel=2)

    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        """Enqueues the kernel. `pointers` has the addresses of the inputs that are present, then of the outputs."""
        for tensor, pointer in zip(self._tensors, pointers, strict=True):
            tensor.data = pointer
        self._raw.workspace, self._raw.stream = workspace, stream
        self.plugin.invoke("launch", self._raw)


def _tensor(spec: Spec | None, dims: Mapping[str, int]) -> _Tensor:
    if spec is None:
        return _Tensor(rank=-1)
    return _Tensor(None, _DTYPE_CODES[spec.dtype], _FORMAT_CODES[spec.format], spec.rank, concrete(spec.shape, dims))
