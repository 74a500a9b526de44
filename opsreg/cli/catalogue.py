"""Declarations as JSON, and the JSON Schema that it follows."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opsreg.cli.sources import KINDS_OF_SOURCE, source_of
from opsreg.cli.wording import onnx_names
from opsreg.core.attributes import KINDS, Attribute
from opsreg.core.errors import OpError, suggestion
from opsreg.core.opdef import Input, OpDef, Output
from opsreg.declaring.examples import shown_patterns

SCHEMA_VERSION = 1


def in_family(ops: Sequence[OpDef], family: str | None) -> list[OpDef]:
    """The ops of one family, or all of them for None."""
    families = sorted({op.family for op in ops})
    if family is not None and family not in families:
        known = f"the families are {', '.join(families)}.{suggestion(family, families)}"
        raise OpError(f"unknown family {family!r}; {known}")
    return [op for op in ops if family in (None, op.family)]


def to_json(value: Any, indent: int | None = 2) -> str:
    return json.dumps(_plain(value), indent=indent, allow_nan=False)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they are strings that `float` and `Number` read."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value.name if isinstance(value, np.dtype) else value


def document(ops: Iterable[OpDef]) -> dict[str, Any]:
    return {"schema_version": SCHEMA_VERSION, "ops": [entry(op) for op in ops]}


def entry(op: OpDef) -> dict[str, Any]:
    source = source_of(op)
    return {
        "name": op.name,
        "family": op.family,
        "synonyms": op.synonyms,
        "doc": op.doc,
        "inputs": [{**_array(op, part), "host": part.host} for part in op.inputs],
        "outputs": [{**_array(op, part), "overwrites": part.overwrites} for part in op.outputs],
        "attributes": [_attribute(each) for each in op.attributes],
        "shapes": [
            {"when": when, "patterns": {name: [x.text for x in of[name]] for name in of}}
            for when, of in shown_patterns(op)
        ],
        "constraints": [{"name": each.name, "doc": each.doc} for each in op.constraints],
        "gradient": op.gradient,
        "gradient_of": op.gradient_of,
        "devices": ["cpu"] if op.cpu_only else ["cpu", "cuda"],
        "random": op.random,
        "onnx": onnx_names(op),
        **{
            kind: source.text if source and source.kind == kind else None
            for kind in KINDS_OF_SOURCE
        },
    }


def _array(op: OpDef, part: Input | Output) -> dict[str, Any]:
    return {
        "name": part.name,
        "doc": part.doc,
        "dtypes": part.dtypes.names,
        "dtype_of": op.dtype_of.get(part.name, ()),
        "optional": part.optional,
        "variadic": part.variadic,
    }


def _attribute(attribute: Attribute) -> dict[str, Any]:
    return {
        "name": attribute.name,
        "doc": attribute.doc,
        "kind": attribute.kind,
        "required": attribute.required,
        "default": None if attribute.required else attribute.default,
        "choices": attribute.choices,
        "range": attribute.range and attribute.range._asdict(),
        "position": attribute.position,
    }


def _field(kind: str | list[str], description: str, **more: Any) -> dict[str, Any]:
    return {"description": description, "type": kind, **more}


def _strings(description: str) -> dict[str, Any]:
    return _field("array", description, items={"type": "string"}, uniqueItems=True)


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _named_objects(description: str, **properties: Any) -> dict[str, Any]:
    named = {"name": {"type": "string", "minLength": 1}, "doc": {"type": "string"}}
    return _field("array", description, items=_object(**named, **properties))


_ARRAY_FIELDS = {
    "dtypes": _strings("The allowed dtypes, by their NumPy or ml_dtypes names."),
    "dtype_of": _strings(
        "For an input, the input whose dtype it has. For an output, a dtype attribute that decides "
        "unless it is null, and the inputs and dtypes that are promoted otherwise; with the word "
        "float, a result that is no float is float32. The word floats stands for the inputs that "
        "are floats. Empty if it is not declared."
    ),
    "optional": _field("boolean", "It may be absent."),
    "variadic": _field("boolean", "It stands for one or more arrays; none or more if optional."),
}

_END = _field(["number", "string"], 'An end. Infinity is the string "Infinity".')
_INCLUDED = _field("boolean", "The end itself is allowed.")

JSON_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "title": "opsreg op declarations",
    "description": "Fields may be added within a version. Any other change makes a new one.",
    **_object(
        schema_version={"const": SCHEMA_VERSION},
        ops=_named_objects(
            "The ops.",
            family=_field("string", "The group that the op is declared in."),
            synonyms=_strings("Other names for the op."),
            inputs=_named_objects(
                "The arrays that it takes, in order.",
                **_ARRAY_FIELDS,
                host=_field("boolean", "It stays on the CPU, and its contents may decide shapes."),
            ),
            outputs=_named_objects(
                "The arrays that it returns, in order.",
                **_ARRAY_FIELDS,
                overwrites=_strings("The inputs that it can be written over without a copy."),
            ),
            attributes=_named_objects(
                "The arguments that are not arrays.",
                kind={"enum": list(KINDS)},
                required=_field("boolean", "It has no default."),
                default={"description": 'Null if required. Infinity is the string "Infinity".'},
                choices=_field("array", "The allowed values. Empty allows any of its kind."),
                range={
                    **_object(low=_END, high=_END, has_low=_INCLUDED, has_high=_INCLUDED),
                    **_field(["object", "null"], "The interval that it, or each entry, lies in."),
                },
                position=_field(
                    ["string", "null"],
                    "Its place in libnd4j's lists: t0 is t_args[0], and i1: is i_args[1:].",
                    pattern=r"^[itb]\d+:?$",
                ),
            ),
            shapes=_field(
                "array",
                "The shapes of inputs and outputs, in jaxtyping's notation. Where they depend on "
                "attributes or ranks, there are entries for the flags, choices and usual values.",
                items=_object(
                    when=_field("object", "The attributes, and INPUT_rank, that it holds for."),
                    patterns=_field(
                        "object",
                        "By input or output.",
                        additionalProperties=_strings("The patterns of which it fits one."),
                    ),
                ),
            ),
            constraints=_named_objects("The checks on a call. An error names the one that failed."),
            gradient=_field(["string", "null"], "The op that computes this one's gradient."),
            gradient_of=_field(["string", "null"], "The op whose gradient this one computes."),
            devices=_field("array", "Where it runs.", items={"enum": ["cpu", "cuda"]}),
            random=_field("boolean", "Two identical calls may give different results."),
            onnx=_strings("The ONNX operators that correspond to it. Their arguments may differ."),
            formula=_field(["string", "null"], "The Python of an elementwise op's formula."),
            definition=_field(["string", "null"], "The Python that defines it by other ops."),
        ),
    ),
}
