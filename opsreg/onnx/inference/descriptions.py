"""A model's inputs, outputs and metadata, as onnxruntime describes them."""

from typing import Any

import attrs

from opsreg.core.spec import Dim, TensorSpec
from opsreg.graph.ir import OptionalSpec, Spec
from opsreg.onnx.package import onnx
from opsreg.onnx.tensors import dtype_of, type_of_spec

_NO_VERSION = 2**63 - 1


@attrs.frozen
class NodeArg:
    name: str
    type: str
    """Such as "tensor(float)"."""
    shape: list[Dim]
    """Empty for a scalar, and where the rank is not known."""


def node_arg(value: onnx.ValueInfoProto, known: Spec) -> NodeArg:
    """What the model declares, with what is `known` where it leaves something open."""
    declared = value.type if value.type.WhichOneof("value") else type_of_spec(known)
    inner = declared.optional_type.elem_type if declared.HasField("optional_type") else declared
    shape: list[Dim] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in inner.tensor_type.shape.dim
    ]
    known = known.element if isinstance(known, OptionalSpec) else known
    if isinstance(known, TensorSpec) and (not shape or len(shape) == known.rank):
        shape = list(map(_surer, shape or [None] * known.rank, known.shape))
    return NodeArg(value.name, type_name(declared), shape)


def _surer(stated: Dim, found: Dim) -> Dim:
    if isinstance(found, int):
        return found
    return found and str(found) if stated is None else stated


def type_name(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_name(proto.optional_type.elem_type)})"
        case "map_type":
            key, value = proto.map_type.key_type, proto.map_type.value_type
            return f"map({_element_name(key)},{type_name(value)})"
    return f"tensor({_element_name(proto.tensor_type.elem_type)})"


def _element_name(number: int) -> str:
    return str(onnx.TensorProto.DataType.Name(number)).lower()


class TypeHelper:
    """Converts a name such as "tensor(float)"."""

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return int(onnx.TensorProto.DataType.Value(ort_type.removeprefix("tensor(")[:-1].upper()))

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return dtype_of(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch  # optional

        return getattr(torch, dtype_of(TypeHelper.ort_type_to_onnx_type(ort_type)).name)


class ModelMetadata:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.producer_name = model.producer_name
        self.graph_name = model.graph.name
        self.graph_description = model.graph.doc_string
        self.domain = model.domain
        self.description = model.doc_string
        self.version = model.model_version if model.HasField("model_version") else _NO_VERSION
        self.custom_metadata_map = {each.key: each.value for each in model.metadata_props}
