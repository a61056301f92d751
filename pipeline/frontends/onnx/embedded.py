"""Parses an ONNX file without the large weights that are embedded in it, which stay on disk until they are needed.

Protobuf parses only whole messages, and would hold the weights twice. So they are cut out of the bytes first.
"""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

LARGE = 4096
"""A weight of at least this many bytes stays on disk."""
_PATH = (
    onnx.ModelProto.GRAPH_FIELD_NUMBER,
    onnx.GraphProto.INITIALIZER_FIELD_NUMBER,
    onnx.TensorProto.RAW_DATA_FIELD_NUMBER,
)
_VARINT, _SIZED, _FIXED = 0, 2, {1: 8, 5: 4}


class _Bytes:
    """Reads slices of a file. A memory map would count the pages around each slice as resident."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    def __getitem__(self, span: slice) -> bytes:
        self.file.seek(span.start)
        return self.file.read(span.stop - span.start)


def _varint(data: _Bytes, at: int, end: int) -> tuple[int, int]:
    """Returns the value of the varint at `at`, and the offset where it ends."""
    value = 0
    for count, byte in enumerate(data[at : min(at + 10, end)]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise DecodeError


def _fields(data: _Bytes, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yields each field's tag, with the offsets of its start, its content and its end."""
    while (start := at) < end:
        tag, content = _varint(data, at, end)
        if tag & 7 == _SIZED:
            size, content = _varint(data, content, end)
            at = content + size
        else:
            at = _varint(data, content, end)[1] if tag & 7 == _VARINT else content + _FIXED.get(tag & 7, end)
        if at > end:
            raise DecodeError
        yield tag, start, content, at


def _parse(data: _Bytes, span: tuple[int, int], message: Any, number: int) -> list[tuple[int, int]]:
    """Fills `message`, but for the field `number`. Returns the spans of that field's contents."""
    kept, spans = bytearray(), []
    for tag, start, content, end in _fields(data, *span):
        if tag == number << 3 | _SIZED:
            spans.append((content, end))
        else:
            kept += data[start:end]
    message.MergeFromString(bytes(kept))
    return spans


def _read(path: Path, header: onnx.TensorProto, start: int, end: int) -> ir.TensorProtocol:
    with path.open("rb") as file:
        whole = onnx.TensorProto(dims=header.dims, data_type=header.data_type, raw_data=_Bytes(file)[start:end])
    return ir.serde.deserialize_tensor(whole)


def load_lazily(path: Path) -> tuple[onnx.ModelProto, dict[str, Callable[[], ir.TensorProtocol]]]:
    """Returns the model and, by name, a function that reads each weight that was left out. Raises DecodeError."""
    model = onnx.ModelProto()
    readers: dict[str, Callable[[], ir.TensorProtocol]] = {}
    with path.open("rb") as file:
        data = _Bytes(file)
        for graph in _parse(data, (0, path.stat().st_size), model, _PATH[0]):
            for span in _parse(data, graph, model.graph, _PATH[1]):
                tensor = model.graph.initializer.add()
                for start, end in _parse(data, span, tensor, _PATH[2])[-1:]:
                    if end - start < LARGE:
                        tensor.raw_data = data[start:end]
                    else:
                        readers[tensor.name] = functools.partial(_read, path, tensor, start, end)
    return model, readers
