"""Reads an op's inputs and attributes from its function's signature, and checks their names."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from opsreg.core.attributes import REQUIRED, Attribute
from opsreg.core.dtypes import FLOATS, DTypes, as_dtypes
from opsreg.core.errors import OpError, suggestion
from opsreg.core.opdef import Input, OpDef

RESERVED_NAMES = ("out", "kernel", "registry", "i_args", "t_args", "b_args", "xp", "violates")
"""What `execute`, a kernel or a `Sample` would mistake for a parameter of its own."""

Parameter = inspect.Parameter
Reader: TypeAlias = Callable[[Parameter, DTypes, Sequence[Attribute]], Input | Attribute]
"""Gives what a parameter is when nothing spells it out. It also gets the earlier attributes."""


def read_parameters(
    function: Callable[..., Any], options: Mapping[str, Any], implied: Reader
) -> tuple[tuple[Input, ...], list[Attribute]]:
    """The inputs and attributes: those in the options as they are, the rest from the signature."""
    parameters = dict(inspect.signature(function).parameters)
    dtypes = as_dtypes(options.get("dtypes", FLOATS))
    spelt_out = (*options.get("inputs", ()), *options.get("attributes", ()))
    given = {part.name: part for part in spelt_out if not isinstance(part, str)}
    starred = [name for name, each in parameters.items() if each.kind is each.VAR_KEYWORD]
    if starred and (others := [name for name in given if name not in parameters]):
        del parameters[starred[0]]  # `**settings` stands for the other attributes that are given
        parameters |= {name: Parameter(name, Parameter.KEYWORD_ONLY) for name in others}
    for name in given.keys() - parameters.keys():
        raise OpError(f"{name!r} is not a parameter of its function.{suggestion(name, parameters)}")
    inputs: list[Input] = []
    attributes: list[Attribute] = []
    for name, parameter in parameters.items():
        part = given.get(name) or implied(parameter, dtypes, attributes)
        if isinstance(part, Input):
            plain = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
            kinds = (Parameter.VAR_POSITIONAL,) if part.variadic else plain
            if attributes or parameter.kind not in kinds:
                form = "a starred" if part.variadic else "a plain positional"
                raise OpError(f"the input {name!r} must be {form} parameter, before any attribute")
            inputs.append(part)
        elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            attributes.append(part)
        else:
            raise OpError(f"the attribute {name!r} must be a parameter that can be given by name")
    return tuple(inputs), attributes


def _default(parameter: Parameter) -> Any:
    return REQUIRED if parameter.default is parameter.empty else parameter.default


def _annotation(parameter: Parameter) -> str:
    annotation = parameter.annotation
    return annotation.__name__ if isinstance(annotation, type) else str(annotation)


def _float_attribute(parameter: Parameter, earlier: Sequence[Attribute]) -> Attribute:
    position = sum(each.kind == "float" for each in earlier)
    return Attribute(parameter.name, "float", _default(parameter), position=f"t{position}")


def of_formula(
    parameter: Parameter, dtypes: DTypes, earlier: Sequence[Attribute]
) -> Input | Attribute:
    default = _default(parameter)
    if default is REQUIRED and parameter.kind is not parameter.KEYWORD_ONLY:
        return Input(parameter.name, dtypes)
    if _annotation(parameter) in ("int", "bool", "str"):
        return Attribute(parameter.name, _annotation(parameter), default)
    if isinstance(default, bool | str):
        return Attribute(parameter.name, type(default).__name__, default)
    return _float_attribute(parameter, earlier)


def of_definition(
    parameter: Parameter, dtypes: DTypes, earlier: Sequence[Attribute]
) -> Input | Attribute:
    default = _default(parameter)
    if parameter.kind is parameter.VAR_POSITIONAL:
        return Input(parameter.name, dtypes, variadic=True)
    is_array = default is REQUIRED or (default is None and not earlier and not kind_of(parameter))
    if is_array and parameter.kind is not parameter.KEYWORD_ONLY:
        return Input(parameter.name, dtypes, optional=default is None)
    if (kind := kind_of(parameter)) in (None, "float"):
        return _float_attribute(parameter, earlier)
    return Attribute(parameter.name, str(kind), default)


def kind_of(parameter: Parameter) -> str | None:
    """The kind of a definition's attribute, if its name, annotation or default tells."""
    default = _default(parameter)
    if parameter.name == "axis" and isinstance(default, tuple | list):
        return "axes"
    if parameter.name in ("axis", "axes", "dtype"):
        return parameter.name
    words = re.findall(r"\w+", _annotation(parameter))
    if parameter.annotation is parameter.empty:
        items = (default or [0]) if isinstance(default, tuple | list) else ()
        words = [type(value).__name__.rstrip("0123456789") for value in (default, *items)]
    scalar = next((kind for kind in ("float", "str", "int", "bool") if kind in words), None)
    if {"tuple", "list", "Sequence"} & {*words}:
        return f"{scalar or 'int'}s"
    return scalar


def require_sound(op: OpDef) -> None:
    arguments = op.argument_names
    for name in (*op.names, *arguments):
        if not isinstance(name, str) or not name:
            raise OpError(f"expected a name, got {name!r}")
        if (count := arguments.count(name)) > 1 or (count and name in RESERVED_NAMES):
            fault = "repeated" if count > 1 else "reserved"
            raise OpError(f"the argument name {name!r} is {fault}")
    if not op.outputs:
        raise OpError("an op needs an output")
    if sum(part.variadic for part in op.inputs) > 1:
        raise OpError("only one input can be variadic")
    for name in _mentioned_arguments(op):
        if name not in arguments:
            raise OpError(f"{name!r} is not an input or attribute.{suggestion(name, arguments)}")
    kinds = {each.name: each.kind for each in op.attributes}
    if op.along not in (None, ()) and kinds.get(str(op.along)) not in ("axis", "axes"):
        raise OpError(f"along must name an attribute of kind axis or axes, got {op.along!r}")


def _mentioned_arguments(op: OpDef) -> Iterable[str]:
    for rule in (op.infer, op.align, *(each.check for each in op.constraints)):
        yield from (rule and rule.needs) or ()
    for output in op.outputs:
        yield from output.overwrites
    if op.reads_out is not None:
        yield op.reads_out
