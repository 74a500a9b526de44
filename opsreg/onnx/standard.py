"""A standard ONNX operator as a node of a graph, checked against its schema when it is made."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from opsreg.core.errors import OpError
from opsreg.core.spec import TensorSpec
from opsreg.graph.draft import Draft, Value
from opsreg.graph.ir import ABSENT, Construct, Spec
from opsreg.onnx.package import onnx
from opsreg.onnx.schemas import Schema, newest_opset, schema_for
from opsreg.onnx.tensors import spec_of_type, type_of_spec

OTHER_OPSETS = {"ai.onnx.ml": 5}
"""The standard domains beside ONNX's main one, and the version of each that is written."""

_SHAPE_ELEMENTS = 64
"""A constant up to this size may be a shape or axes, which onnx's inference reads."""


class NoFormError(OpError):
    """A call cannot be written in this way with the standard operators of this opset."""


@attrs.frozen(eq=False)
class Standard(Construct):
    proto: onnx.NodeProto
    """The operator and its attributes. An output without a name is left out."""
    specs: Sequence[Spec]

    @property
    def name(self) -> str:
        return self.proto.op_type

    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        return self.specs


def standard_schema(domain: str, op_type: str, opset: int) -> Schema:
    schema = schema_for(domain, op_type, OTHER_OPSETS.get(domain, opset))
    if schema is None or schema.source.deprecated or (domain and domain not in OTHER_OPSETS):
        raise NoFormError(f"opset {opset} has no standard {op_type}")
    return schema


def newest_schema(domain: str, op_type: str, opset: int) -> Schema:
    """The last version of an operator that this opset has."""
    schema = standard_schema(domain, op_type, opset)
    return schema_for(domain, op_type, newest_opset(domain) or 0) or schema


def attribute_protos(schema: Schema, values: Mapping[str, Any]) -> list[onnx.AttributeProto]:
    """None and () are left out. So is a later opset's attribute, if it has its default there."""
    newest = newest_schema(schema.domain, schema.name, schema.since_version)
    protos = []
    for name, value in values.items():
        if value is None or (isinstance(value, tuple | list) and not value):
            continue
        if isinstance(value, np.dtype):
            value = onnx.helper.np_dtype_to_tensor_dtype(value)
        if name in schema.attribute_types:
            protos.append(_attribute(name, value, schema.attribute_types[name]))
        elif newest.default_values.get(name) != value:
            raise NoFormError(f"{schema.name} has no attribute {name} in this opset")
    return protos


def is_rounded(floats: Any) -> bool:
    """Whether an attribute, which is float32, would lose something of a number or a list."""
    with np.errstate(over="ignore"):
        return bool(np.any(np.float32(floats) != np.float64(floats)))


def _attribute(name: str, value: Any, kind: Any) -> onnx.AttributeProto:
    if kind == onnx.AttributeProto.TENSOR:
        value = onnx.numpy_helper.from_array(np.asarray(value))
    elif kind == onnx.AttributeProto.FLOAT:
        value = float(value)
    elif kind == onnx.AttributeProto.INT:
        if value != int(value):
            raise NoFormError(f"the attribute {name} must be a whole number")
        value = int(value)
    return onnx.helper.make_attribute(name, value, attr_type=kind)


def add_standard(
    draft: Draft, schema: Schema, template: onnx.NodeProto, inputs: Sequence[Value | None]
) -> tuple[Value, ...]:
    """Add a node like `template` on these inputs, and give its named outputs."""
    template.input[:] = [ABSENT if x is None else f"x{i}" for i, x in enumerate(inputs)]
    template.output[:] = [name and f"y{i}" for i, name in enumerate(template.output)]
    present = {name: x for name, x in zip(template.input, inputs, strict=True) if x is not None}
    types = _output_types(draft, schema, template, present)
    named = (types.get(name, onnx.TypeProto()) for name in template.output if name)
    specs = [_without_names(spec_of_type(each)) for each in named]
    return draft.construct(Standard(template, specs), inputs, len(specs))


def _output_types(
    draft: Draft, schema: Schema, node: onnx.NodeProto, inputs: Mapping[str, Value]
) -> Mapping[str, onnx.TypeProto]:
    source = schema.source
    if not source.min_input <= len(node.input) <= source.max_input:
        raise NoFormError(f"{node.op_type} does not take {len(node.input)} inputs in this opset")
    if not all(_has_dtype(x.spec) for x in inputs.values()):
        return {}
    types = {name: type_of_spec(_without_names(x.spec)) for name, x in inputs.items()}
    contents = {
        name: onnx.numpy_helper.from_array(array)
        for name, x in inputs.items()
        if (array := draft.constants.get(x.name)) is not None and array.size <= _SHAPE_ELEMENTS
    }
    opsets = [onnx.helper.make_opsetid(source.domain, source.since_version)]
    try:
        return onnx.shape_inference.infer_node_outputs(source, node, types, contents, None, opsets)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise NoFormError(f"{node.op_type}: {' '.join(str(error).split())}") from None


def _has_dtype(spec: Spec) -> bool:
    return hasattr(spec, "dtype") or (spec is not None and _has_dtype(getattr(spec, "element")))  # noqa: B009


def _without_names(spec: Spec) -> Spec:
    """onnx would take two dimensions of one name for equal, which no loaded model promises."""
    if not isinstance(spec, TensorSpec):
        return spec
    return TensorSpec([dim if isinstance(dim, int) else None for dim in spec.shape], spec.dtype)
