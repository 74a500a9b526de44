"""Reads an elementwise op's inputs and attributes from its function's signature."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from opsreg.core.attributes import REQUIRED, Attribute
from opsreg.core.dtypes import DTypes
from opsreg.core.errors import OpError, suggestion
from opsreg.core.opdef import Input


def read_parameters(
    function: Callable[..., Any], spelt_out: Sequence[Input | Attribute], dtypes: DTypes
) -> tuple[tuple[Input, ...], list[Attribute]]:
    """The inputs and attributes: those in `spelt_out` as they are, the rest from the signature."""
    parameters = inspect.signature(function).parameters
    given = {part.name: part for part in spelt_out}
    for name in given.keys() - parameters.keys():
        raise OpError(f"{name!r} is not a parameter of its formula.{suggestion(name, parameters)}")
    inputs: list[Input] = []
    attributes: list[Attribute] = []
    for name, parameter in parameters.items():
        part = given.get(name) or _implied(parameter, dtypes, attributes)
        if isinstance(part, Input):
            _check_input(part, parameter, follows_attribute=bool(attributes))
            inputs.append(part)
        elif parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            attributes.append(part)
        else:
            raise OpError(f"the attribute {name!r} must be a parameter that can be given by name")
    if not inputs:
        raise OpError("a formula takes one or more inputs")
    return tuple(inputs), attributes


def _implied(
    parameter: inspect.Parameter, dtypes: DTypes, earlier: Sequence[Attribute]
) -> Input | Attribute:
    default = REQUIRED if parameter.default is parameter.empty else parameter.default
    if default is REQUIRED and parameter.kind is not parameter.KEYWORD_ONLY:
        return Input(parameter.name, dtypes)
    annotated = getattr(parameter.annotation, "__name__", parameter.annotation)
    if annotated in ("int", "bool", "str"):
        return Attribute(parameter.name, annotated, default)
    if isinstance(default, bool | str):
        return Attribute(parameter.name, type(default).__name__, default)
    position = sum(each.kind == "float" for each in earlier)
    return Attribute(parameter.name, "float", default, position=f"t{position}")


def _check_input(part: Input, parameter: inspect.Parameter, follows_attribute: bool) -> None:
    by_position = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    if follows_attribute or not by_position:
        raise OpError(
            f"the input {part.name!r} must be a plain positional parameter, before any attribute"
        )
    if part.optional or part.variadic or part.host:
        raise OpError(f"the input {part.name!r} of a formula cannot be optional, variadic or host")
