"""Opens an ONNX file. External data is checked here, and read only when it is needed."""

import os
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from pipeline.base.errors import InputError
from pipeline.base.files import refuse_pickle
from pipeline.frontends.onnx.embedded import load_lazily
from pipeline.ir.op import OPSET
from pipeline.ops.onnx.inference import dtype_name

OLDEST_OPSET = 7
MAX_NODES = 500_000
STANDARD = ("", "ai.onnx")


@dataclass(frozen=True)
class File:
    path: Path
    model: ir.Model
    """The model's functions are inlined, and every node has a unique name."""
    opset: int
    data_files: tuple[Path, ...]


def read_model(path: Path, custom: Collection[str] = ()) -> File:
    """Opens and checks an ONNX file, and inlines its functions, except for those whose names are in `custom`."""
    refuse_pickle(path, "Export the model with torch.onnx.export")
    try:
        proto, readers = load_lazily(path)
        model = ir.serde.deserialize_model(proto)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (DecodeError, ir.serde.SerdeError) as error:
        cause = "it is truncated, or is not an ONNX file" if isinstance(error, DecodeError) else error.__cause__
        raise InputError(f"cannot read {path}: {cause}") from None
    if not proto.graph.output or not proto.opset_import:
        raise InputError(
            f"cannot read {path}: it has no outputs or no opset, so it is truncated or is not an ONNX model"
        )
    texts = (text for node in proto.graph.node for text in (node.name, node.op_type, node.domain, *node.output))
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f"cannot read {path}: it is damaged, as a name in it is not UTF-8")
    if proto.graph.sparse_initializer:
        raise InputError(f"{path} has sparse weights; export it with dense ones")
    opset = next((entry.version for entry in proto.opset_import if entry.domain in STANDARD), OPSET)
    if not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        span = f"{OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}"
        raise InputError(f"{path} has opset {opset}; export or convert it to one from {span}")
    for stored in _tensors(model):
        code = stored.raw.data_type if isinstance(stored, ir.serde.TensorProtoTensor) else ir.DataType.FLOAT
        if code not in set(ir.DataType) - {ir.DataType.UNDEFINED, ir.DataType.STRING}:
            raise InputError(f"{path} has a constant that does not hold numbers")
    for name, read in readers.items():
        value = model.graph.initializers.get(name)
        if value is not None and (header := value.const_value) is not None:
            value.const_value = ir.LazyTensor(read, header.dtype, ir.Shape(header.shape.numpy()), name=name)
    files = {_data_file(tensor, path): None for tensor in _tensors(model) if isinstance(tensor, ir.ExternalTensor)}
    if _inlined_size(model, model.graph, {}, path) > MAX_NODES:
        raise InputError(f"{path} has more than {MAX_NODES:,} nodes")
    try:
        if model.functions:
            InlinePass(lambda function: function.name not in custom)(model)
        if not _in_order(model.graph):
            model.graph.sort()
    except (ValueError, ir.passes.PassError) as error:
        raise InputError(f"cannot read {path}: {error.__cause__ or error}") from None
    _name_nodes(model.graph)
    return File(path, model, opset, tuple(files))


def _in_order(graph: ir.Graph) -> bool:
    seen: set[ir.Node | None] = {None}
    for node in graph:
        if not all(value.producer() in seen for value in node.inputs if value is not None):
            return False
        seen.add(node)
    return True


def _inlined_size(model: ir.Model, body: ir.Graph | ir.Function, sizes: dict[Any, int | None], path: Path) -> int:
    """Counts the nodes that `body` has after inlining. `sizes` holds None for each function that is being counted."""
    total = 0
    for node in ir.traversal.RecursiveGraphIterator(body):
        if (key := node.op_identifier()) in model.functions and key not in sizes:
            if list(sizes.values()).count(None) < 100:
                sizes[key] = None
                sizes[key] = _inlined_size(model, model.functions[key], sizes, path)
            sizes.setdefault(key, None)
        if (size := sizes.get(key, 1)) is None:
            raise InputError(f"in {path}, the function {node.op_type} calls itself, or is nested more than 100 deep")
        total += size
    return total


def _tensors(model: ir.Model) -> Iterator[object]:
    bodies: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    for graph in [*model.graphs(), *(graph for function in model.functions.values() for graph in function.subgraphs())]:
        yield from (value.const_value for value in graph.initializers.values())
    for body in bodies:
        for node in ir.traversal.RecursiveGraphIterator(body):
            for attr in node.attributes.values():
                yield from attr.value or () if attr.type == ir.AttributeType.TENSORS else [attr.value]


def external_file(model: Path, location: str) -> Path | None:
    """Returns the real path of a model's external data, or None if the location leads outside the model's folder.

    In the Hugging Face cache, the model and its data are both links into one folder of blobs. So a link may also lead
    to a file that lies beside the model's real file.
    """
    folder = model.parent.resolve()
    if "\0" in location or Path(location).is_absolute():
        return None
    link = Path(os.path.normpath(folder / location))
    file = (folder / location).resolve()
    beside_blob = link.is_relative_to(folder) and file.parent == model.resolve().parent
    return file if file.is_relative_to(folder) or beside_blob else None


def _data_file(tensor: ir.ExternalTensor, model: Path) -> Path:
    location, offset = str(tensor.location), tensor.offset or 0
    if (file := external_file(model, location)) is None:
        raise InputError(
            f"{model} keeps the weight '{tensor.name}' in {location!r}, which leads outside the model's folder"
        )
    if not file.is_file():
        raise InputError(f"{model} keeps its weights in {model.parent / location}, which is missing")
    if offset < 0 or tensor.length not in (None, tensor.nbytes) or file.stat().st_size < offset + tensor.nbytes:
        raise InputError(
            f"{model.parent / location} is truncated, or is another model's: the weight '{tensor.name}' needs "
            f"{tensor.nbytes} bytes at {offset}, and the file has {file.stat().st_size}"
        )
    return file


def _name_nodes(graph: ir.Graph) -> None:
    taken: set[str] = set()
    for index, node in enumerate(ir.traversal.RecursiveGraphIterator(graph)):
        name = (node.name or f"{node.op_type}_{index}").replace("|", "_")  # the emitter's separator
        while name in taken:
            name += f"_{index}"
        taken.add(name)
        node.name = name


def array_of(tensor: ir.TensorProtocol, path: Path) -> np.ndarray:
    """Reads a tensor of the file at `path`, and converts floating values to float32."""
    try:
        if isinstance(tensor, ir.ExternalTensor):
            file, place = _data_file(tensor, path), (tensor.offset, tensor.length, tensor.dtype)
            real = ir.ExternalTensor(file.name, *place, shape=tensor.shape, name=tensor.name, base_dir=file.parent)
            array = np.array(real.numpy())  # a copy, so that the mapped pages do not pile up
            real.release()
        else:
            array = tensor.numpy()
        with warnings.catch_warnings(action="ignore"):
            return array.astype(dtype_name(tensor.dtype), copy=False)
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise InputError(f"cannot read the weight '{tensor.name}' of {path}: {error}") from None
