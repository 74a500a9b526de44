"""What the ONNX specification says about an operator, and checks of a node against it."""

import json
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from opsreg.core.dtypes import DType
from opsreg.core.errors import Mismatch, OpError, suggestion
from opsreg.core.spec import TensorSpec
from opsreg.graph.draft import Value
from opsreg.graph.ir import Unknown, UnrankedSpec
from opsreg.onnx.package import is_imported, onnx
from opsreg.onnx.tensors import TensorReader, spec_of_type, type_of_spec

REVIEWED_OPSETS = {
    "": 29,
    "ai.onnx.ml": 5,
    "ai.onnx.preview": 1,
    "ai.onnx.preview.training": 1,
    "ai.onnx.training": 1,
}
"""The last opsets whose changes the converters were checked against.

A later opset loads, but an operator that changed in it is refused.
"""

TABLE = Path(__file__).with_name("schemas.txt")
"""The schemas of the reviewed opsets, which `scripts.onnx_table` copies out of onnx."""

_SHORT_FIELDS = {
    "FLOAT": "f",
    "INT": "i",
    "STRING": "s",
    "TENSOR": "t",
    "GRAPH": "g",
    "TYPE_PROTO": "tp",
}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in imports}


def newest_opset(domain: str) -> int | None:
    versions = onnx.defs.C.schema_version_map().get(domain)
    return versions[1] if versions else None


def usable_opset(domain: str) -> int:
    """The newest that both onnx and the converters know."""
    return min(newest_opset(domain) or 1, REVIEWED_OPSETS.get(domain, 1))


def has_schemas(domain: str) -> bool:
    """A program that has imported onnx may have given it more domains."""
    return domain in REVIEWED_OPSETS or (is_imported() and newest_opset(domain) is not None)


def attribute_value(proto: onnx.AttributeProto, tensors: TensorReader) -> Any:
    """An attribute as a Python value, with tuples for lists. A graph stays a GraphProto."""

    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return tensors.dense(value)
        if isinstance(value, onnx.SparseTensorProto):
            return tensors.sparse(value)
        if isinstance(value, onnx.TypeProto):
            return spec_of_type(value)
        return value.decode() if isinstance(value, bytes) else value

    kind = onnx.AttributeProto.AttributeType.Name(proto.type)
    try:
        if kind == "UNDEFINED" or proto.ref_attr_name:
            return onnx.helper.get_attribute_value(proto)  # None, or an error
        if not kind.endswith("S"):
            return plain(getattr(proto, _SHORT_FIELDS.get(kind, kind.lower())))
        values = getattr(proto, kind.lower())
        if kind in ("INTS", "FLOATS"):
            return tuple(values)
        return tuple(map(bytes.decode if kind == "STRINGS" else plain, values))
    except ValueError as error:
        raise OpError(f"attribute {proto.name!r}: {error}") from None


class Formal(NamedTuple):
    """One of an operator's inputs."""

    name: str
    type_str: str
    option: str
    """Single, Optional or Variadic."""
    is_homogeneous: bool


@attrs.frozen
class Schema:
    """The parts of onnx's schema that each node needs."""

    domain: str
    name: str
    since_version: int
    has_body: bool
    input_counts: Sequence[int]
    """The fewest and the most."""
    output_counts: Sequence[int]
    inputs: Sequence[Formal]
    attribute_types: dict[str, int]
    required: Sequence[str]
    default_values: dict[str, Any]

    @property
    def is_reviewed(self) -> bool:
        return self.since_version <= REVIEWED_OPSETS.get(self.domain, 0)

    @property
    def source(self) -> Any:
        """onnx's OpSchema, whose type stubs are incomplete."""
        if self.since_version > (newest_opset(self.domain) or 0):
            raise OpError(f"onnx lacks version {self.since_version} of {self.name}: upgrade onnx")
        return onnx.defs.get_schema(self.name, self.since_version, self.domain)

    def types_of(self, formal: Formal) -> set[str]:
        allowed = {c.type_param_str: c.allowed_type_strs for c in self.source.type_constraints}
        return set(allowed.get(formal.type_str, [formal.type_str]))

    def check_attributes(self, node: onnx.NodeProto) -> None:
        for attribute in node.attribute:
            expected = self.attribute_types.get(attribute.name)
            if expected is None:
                hint = suggestion(attribute.name, self.attribute_types)
                raise OpError(f"{node.op_type}: unknown attribute {attribute.name!r}.{hint}")
            if attribute.type != expected:
                kinds = map(onnx.AttributeProto.AttributeType.Name, (expected, attribute.type))
                raise Mismatch(attribute.name, *kinds).within(node.op_type, "attribute")
        for name in self.required:
            if all(attribute.name != name for attribute in node.attribute):
                raise OpError(f"{node.op_type}: the attribute {name!r} is required")

    def arranged(self, node: onnx.NodeProto, inputs: Sequence[Value | None]) -> list[Value | None]:
        """The inputs, checked, with None for each optional one that is left off the end."""
        for what, count, (fewest, most) in (
            ("inputs", len(inputs), self.input_counts),
            ("outputs", len(node.output), self.output_counts),
        ):
            if not fewest <= count <= most:
                expected = f"at least {fewest}" if count < fewest else f"at most {most}"
                raise Mismatch(what, expected, count).within(node.op_type, f"{what[:-1]}_count")
        named = sum(formal.option != "Variadic" for formal in self.inputs)
        padded = [*inputs, *[None] * (named - len(inputs))]
        first_of_type: dict[str, tuple[str, DType]] = {}
        for position, value in enumerate(padded):
            formal = self.inputs[min(position, len(self.inputs) - 1)]
            if value is None:
                if formal.option == "Single" or (position >= named and formal.is_homogeneous):
                    raise Mismatch(formal.name, "a value", "none").within(node.op_type, "input")
            elif formal.is_homogeneous and isinstance(
                spec := value.spec, TensorSpec | UnrankedSpec
            ):
                first, dtype = first_of_type.setdefault(formal.type_str, (value.name, spec.dtype))
                if dtype != spec.dtype:
                    expected = f"dtype {dtype}, like {first!r}"
                    raise Mismatch(value.name, expected, spec.dtype).within(node.op_type, "dtype")
        return padded

    def body(
        self, node: onnx.NodeProto, inputs: Sequence[Value | None], opset: int
    ) -> onnx.FunctionProto:
        source, function = self.source, onnx.FunctionProto()
        if not source.has_context_dependent_function:
            version = _nearest(source.function_opset_versions, opset)
            function.ParseFromString(source.get_function_with_opset_version(version))
            return function
        present = [value for value in inputs if value is not None]
        for value in present:
            if value.spec is None or isinstance(value.spec, UnrankedSpec):
                raise Unknown(value.name, "rank")
        types = [
            type_of_spec(value.spec if value else None).SerializeToString() for value in inputs
        ]
        version = _nearest(source.context_dependent_function_opset_versions, opset)
        try:
            body = source.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise OpError(f"{node.op_type}: {error}") from None
        function.ParseFromString(body)
        if not function.node:
            shapes = [value.sizes for value in present]  # it may yet succeed with actual sizes
            raise OpError(f"{node.op_type} is not defined for these attributes and shapes {shapes}")
        return function


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def default_attributes(source: Any) -> dict[str, onnx.AttributeProto]:
    return {name: a.default_value for name, a in source.attributes.items() if a.default_value.type}


def schema_of(source: Any) -> Schema:
    declared, defaults = source.attributes, default_attributes(source)
    return Schema(
        source.domain,
        source.name,
        source.since_version,
        source.has_function or source.has_context_dependent_function,
        (source.min_input, source.max_input),
        (source.min_output, source.max_output),
        [Formal(x.name, x.type_str, x.option.name, x.is_homogeneous) for x in source.inputs],
        {name: int(each.type.value) for name, each in declared.items()},
        [name for name, each in declared.items() if each.required],
        {name: attribute_value(proto, TensorReader()) for name, proto in defaults.items()},
    )


def schema_for(domain: str, op_type: str, opset: int) -> Schema | None:
    """None if the opset has no such operator, or is newer than opsreg and the installed onnx."""
    if opset <= REVIEWED_OPSETS.get(domain, 0):
        for schema in _listed(domain, op_type):
            if schema.since_version <= opset:
                return schema
        if not is_imported():
            return None
    is_known = has_schemas(domain) and 0 < opset <= (newest_opset(domain) or 0)
    if is_known and onnx.defs.has(op_type, opset, domain):
        return _unlisted(domain, op_type, opset)
    return None


@lru_cache(maxsize=4096)
def _unlisted(domain: str, op_type: str, opset: int) -> Schema:
    return schema_of(onnx.defs.get_schema(op_type, opset, domain))


@lru_cache(maxsize=4096)
def _listed(domain: str, op_type: str) -> list[Schema]:
    """An operator's versions, the newest first."""
    versions, schemas = json.loads(_table().get(f"{domain}:{op_type}", "[]")), []
    for *first, inputs, types, required, defaults in versions:
        defaults = {name: tuple(x) if isinstance(x, list) else x for name, x in defaults.items()}
        fields: Any = *first, [Formal(*each) for each in inputs], types, required, defaults
        schemas.append(Schema(domain, op_type, *fields))
    return schemas


@cache
def _table() -> dict[str, str]:
    return dict(line.split(" ", 1) for line in TABLE.read_text("utf-8").splitlines())
