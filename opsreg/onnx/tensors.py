"""ONNX's tensors and types as arrays and specs, and back."""

import math
import os
from pathlib import Path

import attrs
import numpy as np

from opsreg.core.dtypes import Array, DType, bit_width
from opsreg.core.errors import OpError
from opsreg.core.limits import require_size
from opsreg.core.spec import Dim, TensorSpec
from opsreg.graph.ir import MapSpec, OptionalSpec, SequenceSpec, Spec, UnrankedSpec
from opsreg.graph.runtime.context import MAX_TENSOR_BYTES
from opsreg.onnx.package import onnx
from opsreg.onnx.wire import OWN_FILE

_COMMON_TYPES: dict[int, tuple[DType, str]] = {
    onnx.TensorProto.FLOAT: (np.dtype(np.float32), "float_data"),
    onnx.TensorProto.DOUBLE: (np.dtype(np.float64), "double_data"),
    onnx.TensorProto.FLOAT16: (np.dtype(np.float16), "int32_data"),
    onnx.TensorProto.BOOL: (np.dtype(np.bool_), "int32_data"),
    onnx.TensorProto.INT8: (np.dtype(np.int8), "int32_data"),
    onnx.TensorProto.UINT8: (np.dtype(np.uint8), "int32_data"),
    onnx.TensorProto.INT32: (np.dtype(np.int32), "int32_data"),
    onnx.TensorProto.INT64: (np.dtype(np.int64), "int64_data"),
    onnx.TensorProto.STRING: (np.dtype(object), "string_data"),
}
"""What is read without importing onnx: the dtype, and the field that lists a tensor's elements."""


def dtype_of(element_type: int) -> DType:
    """The dtype for one of `TensorProto`'s numbers."""
    if element_type in _COMMON_TYPES:
        return _COMMON_TYPES[element_type][0]
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise OpError(f"unknown element type {element_type}") from None


def spec_of_type(proto: onnx.TypeProto) -> Spec:
    kind = proto.WhichOneof("value")
    if kind == "sequence_type":
        return SequenceSpec(spec_of_type(proto.sequence_type.elem_type))
    if kind == "optional_type":
        return OptionalSpec(spec_of_type(proto.optional_type.elem_type))
    if kind == "map_type" and (element := proto.map_type.value_type.tensor_type.elem_type):
        return MapSpec(dtype_of(proto.map_type.key_type), dtype_of(element))
    if kind not in (None, "tensor_type"):
        raise OpError(f"values of {kind} are not supported")
    tensor = proto.tensor_type
    if not tensor.elem_type:
        return None
    if not tensor.HasField("shape"):
        return UnrankedSpec(dtype_of(tensor.elem_type))
    return TensorSpec(tuple(map(_dim, tensor.shape.dim)), dtype_of(tensor.elem_type))


def _dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    """Exporters also spell an unknown size as -1 or "?"."""
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    is_name = isinstance(dim.dim_param, str) and dim.dim_param not in ("", "?", "-1", "None")
    return dim.dim_param if is_name else None


def type_of_spec(spec: Spec) -> onnx.TypeProto:
    if spec is None:
        return onnx.TypeProto()
    if isinstance(spec, SequenceSpec):
        return onnx.helper.make_sequence_type_proto(type_of_spec(spec.element))
    if isinstance(spec, OptionalSpec):
        return onnx.helper.make_optional_type_proto(type_of_spec(spec.element))
    if isinstance(spec, MapSpec):
        key = onnx.helper.np_dtype_to_tensor_dtype(spec.key)
        return onnx.helper.make_map_type_proto(key, type_of_spec(TensorSpec((), spec.value)))
    shape = spec.shape if isinstance(spec, TensorSpec) else None
    element = onnx.helper.np_dtype_to_tensor_dtype(spec.dtype)
    return onnx.helper.make_tensor_type_proto(element, shape)


def _array_of(tensor: onnx.TensorProto) -> Array:
    if tensor.data_type not in _COMMON_TYPES or tensor.HasField("segment"):
        return onnx.numpy_helper.to_array(tensor)
    dtype, field = _COMMON_TYPES[tensor.data_type]
    if dtype.hasobject:
        elements = np.array([each.decode() for each in tensor.string_data], dtype)
    elif tensor.HasField("raw_data"):
        elements = np.frombuffer(tensor.raw_data, dtype.newbyteorder("<")).astype(dtype, copy=False)
    elif field == "int32_data":  # which lists the bits of each
        elements = np.array(tensor.int32_data, np.int32).astype(f"i{dtype.itemsize}").view(dtype)
    else:
        elements = np.array(getattr(tensor, field), dtype)
    return elements.reshape(tensor.dims)


@attrs.frozen
class TensorReader:
    path: Path | None = None
    """The model's file, beside which external data is. A model from no file can have none."""
    max_tensor_bytes: int = MAX_TENSOR_BYTES

    def dense(self, tensor: onnx.TensorProto) -> Array:
        try:
            if min(tensor.dims, default=0) < 0:
                raise OpError(f"negative size in shape {tuple(tensor.dims)}")
            require_size(tensor.dims, dtype_of(tensor.data_type), self.max_tensor_bytes)
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(tensor)
            return _array_of(tensor)
        except (ValueError, TypeError, OSError, RuntimeError) as error:
            raise OpError(f"tensor {tensor.name!r}: {error}") from None

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        try:
            require_size(tensor.dims, values.dtype, self.max_tensor_bytes)
            array = np.full(tuple(tensor.dims), "" if values.dtype.hasobject else 0, values.dtype)
            coordinates = indices.T if indices.ndim == 2 else np.unravel_index(indices, array.shape)
            places = np.ravel_multi_index(tuple(coordinates), array.shape)
            array.flat[places] = values.reshape(len(indices))
        except (ValueError, TypeError) as error:
            raise OpError(f"sparse tensor {tensor.values.name!r}: {error}") from None
        return array

    def _external(self, tensor: onnx.TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location: str = entries.get("location", "")
        path, dtype, shape = self._located(location), dtype_of(tensor.data_type), tuple(tensor.dims)
        if dtype.hasobject:
            raise OpError("strings cannot be external data")
        needed = (math.prod(shape) * bit_width(dtype) + 7) // 8
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0)) or needed
        if offset < 0 or not 0 <= length <= path.stat().st_size - offset:
            raise OpError(f"external data {location!r} has no {length} bytes at offset {offset}")
        if length != needed:
            raise OpError(f"its shape {shape} takes {needed} bytes, but its length is {length}")
        raw = np.fromfile(path, np.uint8, length, offset=offset)
        if bit_width(dtype) >= 8:
            return raw.view(dtype).reshape(shape)
        packed = onnx.TensorProto(dims=shape, data_type=tensor.data_type, raw_data=raw.tobytes())
        return onnx.numpy_helper.to_array(packed)

    def _located(self, location: str) -> Path:
        """A link may also lead to where the model's own does, as in the Hugging Face cache."""
        if self.path is None:
            raise OpError(f"its data is in {location!r}: load the model from its path")
        if location == OWN_FILE:
            return self.path
        named = Path(os.path.normpath(location))
        path = (self.path.parent / named).resolve()
        folders = self.path.parent.resolve(), self.path.resolve().parent
        if named.anchor or named.parts[:1] == ("..",) or not any(map(path.is_relative_to, folders)):
            raise OpError(f"external data {location!r} is outside the model's folder")
        if not path.is_file():
            raise OpError(f"external data {location!r} is missing")
        return path
