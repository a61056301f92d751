"""The one `IPluginV3` through which every plugin enters standard TensorRT. It needs no headers.

Its only field is a `Description`. plugin_src/tensorrt/ is its twin in C++, and an engine made with one runs with both.
"""

import ctypes
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pipeline.dims import concrete, read
from pipeline.dtypes import DTYPES
from pipeline.errors import InputError, MachineError
from pipeline.files import digest
from pipeline.runtime.bundle import ADAPTER_FILE
from pipeline.runtime.description import Description
from pipeline.runtime.plugins import Call, Plugin

NAME = "PipelinePlugin"
NAMESPACE = "trt_pipeline"
VERSION = "1"
FIELD = "description"

# Each execution context clones every layer.
_load = functools.lru_cache(maxsize=4096)(Description.load)


def register(trt: ModuleType, bundle: Path | None = None) -> None:
    """Sees that TensorRT has a creator. The kernel libraries must be loaded with `load_library`.

    A bundle's C++ adapter comes first, so that what is verified is what will be deployed.
    """
    if bundle and (bundle / ADAPTER_FILE).exists():
        try:
            ctypes.CDLL(str((bundle / ADAPTER_FILE).absolute()))
        except OSError as error:
            raise MachineError(f"cannot load the C++ adapter: {error}. Rebuild the bundle here") from None
    registry = trt.get_plugin_registry()
    if registry.get_creator(NAME, VERSION, NAMESPACE) is None:
        registry.register_creator(python_creator(trt), NAMESPACE)


@functools.cache
def python_creator(trt: ModuleType) -> Any:
    return _creator_class(trt, _plugin_class(trt))()


@functools.cache
def _field(trt: Any, text: str) -> Any:
    """Cached to keep it alive: a collection holds only pointers to its fields' names and data."""
    return trt.PluginField(FIELD, np.frombuffer(text.encode(), np.int8), trt.PluginFieldType.CHAR)


def fields(trt: Any, text: str) -> Any:
    return trt.PluginFieldCollection([_field(trt, text)])


def _creator_class(trt: Any, plugin_class: type) -> type:
    class Creator(trt.IPluginCreatorV3One):
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_namespace, self.plugin_version = NAME, NAMESPACE, VERSION
            self.field_names = self._fields = fields(trt, "")

        def create_plugin(self, name: str, collection: Any, phase: Any) -> Any:
            return plugin_class(collection[0].data.tobytes().rstrip(b"\0").decode())

    return Creator


def _plugin_class(trt: Any) -> type:
    operations = {"+": "SUM", "*": "PROD", "//": "FLOOR_DIV", "min": "MIN", "max": "MAX"}
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Adapter(*bases):  # type: ignore[misc]
        def __init__(self, text: str, tactic: int = 0) -> None:
            for base in bases:
                base.__init__(self)
            self.description = description = _load(text)
            self.text, self.tactic = text, tactic
            self.plugin_name, self.plugin_namespace, self.plugin_version = NAME, NAMESPACE, VERSION
            self.num_outputs = len(description.plugin.outputs)
            self.timing_cache_id = digest(description.plugin.library, description.plugin.attrs)[:32]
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
            """The bindings never drop all their references, so the kernel's state is freed here."""
            self.__dict__.pop("_plugin", None)

        def get_fields_to_serialize(self) -> Any:
            return self._fields

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            return [getattr(trt.DataType, DTYPES[spec.dtype].tensorrt) for spec in self.description.plugin.outputs]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any) -> list[Any]:
            def lift(value: Any) -> Any:
                return builder.constant(value) if isinstance(value, int) else value

            def apply(operation: str, left: Any, right: Any) -> Any:
                return builder.operation(
                    getattr(trt.DimensionOperation, operations[operation]), lift(left), lift(right)
                )

            shapes = self.description.output_shapes(([shape[i] for i in range(len(shape))] for shape in inputs), apply)
            return [trt.DimsExprs([lift(size) for size in shape]) for shape in shapes]

        def supports_format_combination(self, position: int, tensors: Sequence[Any], num_inputs: int) -> bool:
            return self.description.accepts(
                position, tensors[position].desc.type.name, tensors[position].desc.format.name
            )

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            static = all(tuple(tensor.min) == tuple(tensor.max) for tensor in inputs)
            self._static_shapes = [tuple(tensor.max) for tensor in inputs] if static else None

        def get_valid_tactics(self) -> list[int]:
            """TensorRT would keep the winner for a whole profile, so with dynamic shapes the kernel chooses."""
            if self._static_shapes is None:
                return []
            return [tactic + 1 for tactic in self._call(self._static_shapes, 0).tactics()]  # TensorRT reserves 0

        def set_tactic(self, tactic: int) -> None:
            self.tactic = max(tactic - 1, 0)

        def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
            """Between the corners, a kernel may choose a tactic that it would not choose at any of them."""
            corners = [[getattr(tensor, corner) for tensor in inputs] for corner in ("min", "opt", "max")]
            return max(
                self._call(shapes, tactic).workspace_bytes()
                for shapes in corners
                for tactic in self._call(shapes, 0).tactics()
            )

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
            shapes, specs = [tuple(tensor.dims) for tensor in described], [*filter(None, self._plugin.spec.inputs)]
            dims = read(self.description.dims, shapes)
            if shapes[: len(specs)] != [concrete(spec.shape, dims) for spec in specs]:
                name = self.description.plugin.name
                raise InputError(f"op {name}: the shapes of its tensors are not ones that the engine was built for")
            self._call(shapes, self.tactic).launch([*inputs[: len(specs)], *outputs], workspace, stream)

    return Adapter
