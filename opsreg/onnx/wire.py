"""Parses a model's file without its large weights, which are then read straight into arrays.

Protocol Buffers would hold the file, a message and the arrays: three copies of every weight.
"""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from opsreg.onnx.package import onnx

OWN_FILE = "\0"
"""The location of external data that lies in the model's own file. No path can hold this."""
LARGE_BYTES = 2**16

_GRAPH, _INITIALIZER = onnx.ModelProto.GRAPH_FIELD_NUMBER, onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


class _Field(NamedTuple):
    number: int | None
    """None unless it holds bytes or a message."""
    start: int
    contents: int
    end: int


def slim_model(path: Path) -> onnx.ModelProto:
    """The model, whose large initializers refer to `OWN_FILE`. It raises DecodeError."""
    model = onnx.ModelProto()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for field in _fields(data, 0, len(data)):
            if field.number == _GRAPH:
                _merge_graph(model.graph, data, field)
            else:
                model.MergeFromString(data[field.start : field.end])
    return model


def _merge_graph(graph: onnx.GraphProto, data: mmap.mmap, whole: _Field) -> None:
    done = whole.contents
    for field in _fields(data, whole.contents, whole.end):
        if field.number == _INITIALIZER and field.end - field.start > LARGE_BYTES:
            graph.MergeFromString(data[done : field.start])
            _merge_tensor(graph.initializer.add(), data, field)
            done = field.end
    graph.MergeFromString(data[done : whole.end])


def _merge_tensor(tensor: onnx.TensorProto, data: mmap.mmap, whole: _Field) -> None:
    raw = [each for each in _fields(data, whole.contents, whole.end) if each.number == _RAW_DATA]
    if len(raw) != 1 or raw[0].contents == raw[0].end:
        tensor.MergeFromString(data[whole.contents : whole.end])
        return
    _, start, offset, end = raw[0]
    tensor.MergeFromString(data[whole.contents : start] + data[end : whole.end])
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        refer(tensor, OWN_FILE, offset, end - offset)


def refer(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    """Say that a tensor's bytes are external data."""
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def _fields(data: mmap.mmap, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        tag, contents = _varint(data, start, end)
        kind = tag & 7
        if kind in _FIXED_BYTES:
            stop = contents + _FIXED_BYTES[kind]
        else:
            size, contents = _varint(data, contents, end)
            stop = contents + size * (kind == _SIZED)
        if stop > end or kind not in (_VARINT, _SIZED, *_FIXED_BYTES):
            raise DecodeError
        yield _Field(tag >> 3 if kind == _SIZED else None, start, contents, stop)
        start = stop


def _varint(data: mmap.mmap, start: int, end: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for place in range(start, min(end, start + 10)):
        number |= (data[place] & 127) << 7 * (place - start)
        if data[place] < 128:
            return number, place + 1
    raise DecodeError
