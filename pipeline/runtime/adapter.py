"""The one `IPluginV3` through which every plugin enters standard TensorRT. It needs no headers.

Its only field, `description`, is a `Description` as JSON. The library must have been loaded with `load_library`.
"""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import numpy as np

from pipeline.dims import Algebra, Size, arithmetic, evaluate, read
from pipeline.dtypes import DTYPES
from pipeline.expressions import dump_size, load_size
from pipeline.files import digest
from pipeline.runtime.plugins import Call, Plugin, PluginSpec
from pipeline.specs import Spec

NAME = "PipelinePlugin"
NAMESPACE = "trt_pipeline"
VERSION = "1"
FIELD = "description"
CARRIER_DTYPE = "int32"


@dataclass(frozen=True)
class Description:
    """A plugin as a TensorRT layer: its shape, type and format rules."""

    plugin: PluginSpec
    dims: dict[str, Size]
    """How each dynamic dim is read from the shapes of the layer's inputs."""
    carrier: bool
    """Whether the layer has one more input, whose shape holds the dims that the others do not reveal."""

    def dump(self) -> str:
        dims = {name: dump_size(formula) for name, formula in self.dims.items()}
        return json.dumps({"plugin": self.plugin.dump(), "dims": dims, "carrier": self.carrier})

    @classmethod
    def load(cls, text: bytes | str) -> Self:
        stored = json.loads(text)
        dims = {name: load_size(formula) for name, formula in stored["dims"].items()}
        return cls(PluginSpec.load(stored["plugin"]), dims, stored["carrier"])

    @functools.cached_property
    def tensors(self) -> list[Spec]:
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


@functools.cache
def register(trt: ModuleType) -> Any:
    """Registers the creator with this edition of TensorRT, and keeps it alive."""
    creator = _creator_class(trt, _plugin_class(trt))()
    trt.get_plugin_registry().register_creator(creator, NAMESPACE)
    return creator


def fields(trt: Any, text: str) -> Any:
    return trt.PluginFieldCollection(
        [trt.PluginField(FIELD, np.frombuffer(text.encode(), np.int8), trt.PluginFieldType.CHAR)]
    )


def _creator_class(trt: Any, plugin_class: type) -> type:
    class Creator(trt.IPluginCreatorV3One):
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_namespace, self.plugin_version = NAME, NAMESPACE, VERSION
            self.field_names = self._fields = fields(trt, "")

        def create_plugin(self, name: str, collection: Any, phase: Any) -> Any:
            return plugin_class(Description.load(collection[0].data.tobytes().rstrip(b"\0")))

    return Creator


def _plugin_class(trt: Any) -> type:
    operations = {"+": "SUM", "*": "PROD", "//": "FLOOR_DIV", "min": "MIN", "max": "MAX"}
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Adapter(*bases):  # type: ignore[misc]
        def __init__(self, description: Description, tactic: int = 0) -> None:
            for base in bases:
                base.__init__(self)
            self.description, self.tactic = description, tactic
            self.plugin_name, self.plugin_namespace, self.plugin_version = NAME, NAMESPACE, VERSION
            self.num_outputs = len(description.plugin.outputs)
            self.timing_cache_id = digest(description.plugin.library, description.plugin.attrs)[:32]
            self._fields = fields(trt, description.dump())
            self._static_shapes: list[Any] | None = None

        @functools.cached_property
        def _plugin(self) -> Plugin:
            return Plugin(self.description.plugin)

        def _call(self, shapes: Iterable[Iterable[int]], tactic: int) -> Call:
            return Call(self._plugin, read(self.description.dims, map(tuple, shapes)), tactic)

        def get_capability_interface(self, kind: Any) -> Any:
            return self

        def clone(self) -> Any:
            copy = Adapter(self.description, self.tactic)
            copy._static_shapes = self._static_shapes
            return copy

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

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
            corners = [[getattr(tensor, corner) for tensor in inputs] for corner in ("min", "opt", "max")]
            tactics = [0, *(tactic - 1 for tactic in self.get_valid_tactics())]
            return max(self._call(shapes, tactic).workspace_bytes() for shapes in corners for tactic in tactics)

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
            operands = inputs[:-1] if self.description.carrier else inputs
            self._call([tensor.dims for tensor in described], self.tactic).launch(
                [*operands, *outputs], workspace, stream
            )

    return Adapter
