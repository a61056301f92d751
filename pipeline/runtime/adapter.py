"""The one `IPluginV3` through which every plugin enters standard TensorRT. It needs no headers.

Its only field is a `Description`. plugin_src/tensorrt/ is its twin in C++, and an engine made with one runs with both.
"""

import collections
import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.base.dims import read
from pipeline.base.dtypes import DTYPES
from pipeline.base.errors import MachineError, PipelineError
from pipeline.base.files import digest
from pipeline.bundle.bundle import ADAPTER_FILE
from pipeline.runtime.description import VERSION, VERSIONS, Description
from pipeline.runtime.editions import MAX_ERRORS, drain, log
from pipeline.runtime.plugins import Call, Plugin

NAME = "PipelinePlugin"
NAMESPACE = "trt_pipeline"
FIELD = "description"
IMPOSSIBLE_WORKSPACE = 1 << 48
"""A layer that cannot size its workspace has no status to return, so it asks for more than any GPU has."""

# Each execution context clones every layer.
_load = functools.lru_cache(maxsize=4096)(Description.load)
_failures: collections.deque[str] = collections.deque(maxlen=MAX_ERRORS)
_cpp_adapters: dict[Path, ctypes.CDLL] = {}


def register(trt: Any, bundle: Path | None = None) -> None:
    """Registers a creator of each plugin version with TensorRT. Load the kernel libraries with `load_library` first.

    A bundle's C++ adapter takes precedence over the Python one, so that what is verified is what will be deployed.
    """
    if bundle and (path := (bundle / ADAPTER_FILE).absolute()).exists():
        try:
            _cpp_adapters[path] = ctypes.CDLL(str(path))
        except OSError as error:
            raise MachineError(f"cannot load the C++ adapter: {error}. Rebuild the bundle here") from None
    registry = trt.get_plugin_registry()
    for version in VERSIONS:
        if registry.get_creator(NAME, version, NAMESPACE) is None:
            registry.register_creator(python_creator(trt, version), NAMESPACE)


def take_failures() -> list[str]:
    """Returns and clears the errors of both adapters' callbacks, which TensorRT does not pass on."""
    failures = drain(_failures)
    for library in list(_cpp_adapters.values()):
        if take := getattr(library, "trt_pipeline_take_failure", None):  # an adapter of version 1 only prints them
            take.restype = ctypes.c_char_p
            failures += [message.decode(errors="replace") for message in iter(take, None)]
    return list(dict.fromkeys(failures))


def _reported(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a callback to record its exceptions, which TensorRT's bindings turn into a status or drop altogether."""

    @functools.wraps(callback)
    def reporting(self: Any, *arguments: Any) -> Any:
        try:
            return callback(self, *arguments)
        except Exception as error:
            cause = str(error) if isinstance(error, PipelineError) else f"{callback.__name__} raised {error!r}"
            message = cause if self.subject in cause else f"{self.subject}: {cause}"
            _failures.append(message)
            log.error(message)
            raise

    return reporting


def _reporting(cls: type) -> type:
    """Applies `_reported` to each of the class's public methods, which are the ones that TensorRT calls."""
    for name, member in list(vars(cls).items()):
        if callable(member) and not name.startswith("_"):
            setattr(cls, name, _reported(member))
    return cls


@functools.cache
def _field(trt: Any, text: str) -> Any:
    """Returns the field for a description. The cache keeps it alive, as a collection holds only pointers into it."""
    return trt.PluginField(FIELD, np.frombuffer(text.encode(), np.int8), trt.PluginFieldType.CHAR)


def fields(trt: Any, text: str) -> Any:
    return trt.PluginFieldCollection([_field(trt, text)])


@functools.cache
def python_creator(trt: Any, version: str = VERSION) -> Any:
    """Returns the Python adapter's creator for one plugin version."""
    plugin_class = _plugin_class(trt)

    @_reporting
    class Creator(trt.IPluginCreatorV3One):
        subject = NAME

        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_namespace, self.plugin_version = NAME, NAMESPACE, version
            self.field_names = self._fields = fields(trt, "")

        def create_plugin(self, name: str, collection: Any, phase: Any) -> Any:
            try:
                return plugin_class(collection[0].data.tobytes().rstrip(b"\0").decode())
            except (ValueError, LookupError, StopIteration, RuntimeError):
                raise PipelineError(f"{name}: the layer's description is damaged, or from another release") from None

    return Creator()


@functools.cache
def _plugin_class(trt: Any) -> type:
    operations = {"+": "SUM", "*": "PROD", "//": "FLOOR_DIV", "min": "MIN", "max": "MAX"}
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    @_reporting
    class Adapter(*bases):  # type: ignore[misc]
        def __init__(self, text: str, tactic: int = 0) -> None:
            for base in bases:
                base.__init__(self)
            self.description = description = _load(text)
            self.text, self.tactic = text, tactic
            self.subject = f"op {description.plugin.name}"
            self.plugin_name, self.plugin_namespace, self.plugin_version = NAME, NAMESPACE, description.version
            self.num_outputs = len(description.plugin.outputs)
            identity = description.plugin.library, description.plugin.attrs, description.workspace_bytes
            self.timing_cache_id = digest(*identity)[:32]
            self._fields = fields(trt, text)
            self._static_shapes: list[Any] | None = None

        @functools.cached_property
        def _plugin(self) -> Plugin:
            return Plugin(self.description.plugin)

        def _call(self, shapes: Iterable[Iterable[int]], tactic: int) -> Call:
            return Call(self._plugin, read(self.description.dims, map(tuple, shapes)), tactic)

        def get_capability_interface(self, kind: Any) -> Any:
            return self

        def clone(self) -> Any:
            copy = Adapter(self.text, self.tactic)
            copy._static_shapes = self._static_shapes
            return copy

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def destroy(self) -> None:
            """Frees the kernel's state, and keeps this object from ever being collected.

            TensorRT is deleting the C++ half, which the bindings would delete again along with the Python half. Their
            destructor drops what may be the last reference, and one in a Python container would go at exit.
            """
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            self.__dict__.pop("_plugin", None)

        def get_fields_to_serialize(self) -> Any:
            return self._fields

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            return [getattr(trt.DataType, DTYPES[spec.dtype].tensorrt) for spec in self.description.plugin.outputs]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any) -> list[Any]:
            def lift(value: Any) -> Any:
                return builder.constant(value) if isinstance(value, int) else value

            def apply(operation: str, left: Any, right: Any) -> Any:
                kind = getattr(trt.DimensionOperation, operations[operation])
                return builder.operation(kind, lift(left), lift(right))

            shapes = self.description.output_shapes(([shape[i] for i in range(len(shape))] for shape in inputs), apply)
            return [trt.DimsExprs([lift(size) for size in shape]) for shape in shapes]

        def supports_format_combination(self, position: int, tensors: Sequence[Any], num_inputs: int) -> bool:
            offer = tensors[position].desc
            return self.description.accepts(position, offer.type.name, offer.format.name)

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            static = all(tuple(tensor.min) == tuple(tensor.max) for tensor in inputs)
            self._static_shapes = [tuple(tensor.max) for tensor in inputs] if static else None

        def get_valid_tactics(self) -> list[int]:
            """Lists the kernel's tactics, unless the build has settled them or the shapes are dynamic.

            TensorRT would keep one tactic for a whole profile.
            """
            if self._static_shapes is None or self.description.workspace_bytes is not None:
                return []
            return [tactic + 1 for tactic in self._call(self._static_shapes, 0).tactics()]  # TensorRT reserves 0

        def set_tactic(self, tactic: int) -> None:
            self.tactic = max(tactic - 1, 0)

        def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
            try:
                return self._workspace_size(inputs)
            except Exception:  # it has been reported, and the bindings would turn it into a size of 0
                return IMPOSSIBLE_WORKSPACE

        @_reported
        def _workspace_size(self, inputs: Sequence[Any]) -> int:
            """Returns the largest workspace that any tactic needs at min, opt and max, or the measured one if less.

            Every tactic counts, because between those shapes a kernel may choose one that it chooses at none of them.
            """
            corners = [[getattr(tensor, corner) for tensor in inputs] for corner in ("min", "opt", "max")]
            most = max(
                self._call(shapes, tactic).workspace_bytes()
                for shapes in corners
                for tactic in self._call(shapes, 0).tactics()
            )
            if (measured := self.description.workspace_bytes) is not None:
                most = min(most, measured)
            return most + self.description.workspace_alignment - 1 if most else 0

        def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            self._plugin  # noqa: B018 (made now, because enqueue may not allocate)

        def enqueue(
            self,
            described: Sequence[Any],
            _: Any,
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            description, shapes = self.description, [tuple(tensor.dims) for tensor in described]
            description.check(shapes)
            operands = inputs[:-1] if description.carrier else inputs
            workspace += -workspace % description.workspace_alignment
            tactic = description.tactics.get(tuple(read(description.dims, shapes).values()), self.tactic)
            self._call(shapes, tactic).launch([*operands, *outputs], workspace, stream)

    return Adapter
