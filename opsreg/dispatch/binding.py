"""Matches what a caller gave to what an op declares."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from opsreg.core.attributes import Attribute
from opsreg.core.errors import Mismatch, OpError, suggestion
from opsreg.core.opdef import Input, OpDef

_LISTS = ("i_args", "t_args", "b_args")
_IS_VARIADIC = attrgetter("variadic")


def bind(
    op: OpDef, inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arranged inputs, and every attribute in canonical form."""
    if keywords.keys() <= _declared(op).by_name.keys():
        return arrange_inputs(op, inputs), bind_attributes(op, keywords)
    named = {part.name: keywords[part.name] for part in op.inputs if part.name in keywords}
    attributes = {k: x for k, x in keywords.items() if k not in named}
    return arrange_inputs(op, inputs, named), bind_attributes(op, attributes)


def arrange_inputs(
    op: OpDef, inputs: Sequence[Any], named: Mapping[str, Any] | None = None
) -> tuple[Any, ...]:
    """The inputs in declared order, with None for each absent optional one.

    Optional inputs are filled from the left, as far as the number given allows.
    """
    is_complete = len(inputs) == len(op.inputs) and NoneType not in map(type, inputs)
    if is_complete and not named and not any(map(_IS_VARIADIC, op.inputs)):
        return tuple(inputs)
    named = named or {}
    by_position = [part for part in op.inputs if part.name not in named]
    spare = len(inputs) - sum(not part.optional for part in by_position)
    remaining = list(inputs)
    arranged: list[Any] = []
    for part in op.inputs if spare >= 0 else ():
        if part.name in named:
            arranged += _listed(op, part, named[part.name]) if part.variadic else [named[part.name]]
            continue
        extra = spare if part.variadic else min(spare, int(part.optional))
        count = extra + (not part.optional)
        spare -= extra
        arranged.extend(remaining[:count] or [None] * (not part.variadic))
        del remaining[:count]
    if spare:
        fewest, most = op.input_count
        others = "" if fewest == most else f" to {most}" if most else " or more"
        expected = f"{fewest}{others} ({', '.join(part.name for part in op.inputs)})"
        raise Mismatch("inputs", expected, len(inputs) + len(named)).within(op.name, "input_count")
    for part, value in zip(op.input_slots(len(arranged)), arranged, strict=True):
        if value is None and (part.variadic or not part.optional):
            raise Mismatch(part.name, "an array", None).within(op.name, "input_count")
    return tuple(arranged)


def _listed(op: OpDef, part: Input, given: Any) -> Sequence[Any]:
    """A variadic input that was given by name."""
    if isinstance(given, list | tuple) and (given or part.optional):
        return given
    actual = "an empty one" if isinstance(given, list | tuple) else type(given).__name__
    raise Mismatch(part.name, "a list of arrays", actual).within(op.name, "input_count")


def bind_attributes(op: OpDef, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every attribute in declared order, from names, libnd4j's lists and defaults."""
    by_name, defaults, required = _declared(op)
    try:
        if not given.keys() <= by_name.keys():
            given = _by_name(op, given)
        for name in required:
            if name not in given:
                raise Mismatch(name, "a value, since it has no default", "none")
        bound = defaults.copy()
        for name, value in given.items():
            bound[name] = by_name[name].convert(value)
        return bound
    except Mismatch as mismatch:
        raise mismatch.within(op.name, "attribute") from None


class _Declared(NamedTuple):
    by_name: dict[str, Attribute]
    defaults: dict[str, Any]
    required: list[str]


def _declared(op: OpDef) -> _Declared:
    if (found := op.memo.get(_declared)) is None:
        by_name = {each.name: each for each in op.attributes}
        defaults = {name: each.default for name, each in by_name.items()}
        required = [name for name, each in by_name.items() if each.required]
        found = op.memo[_declared] = _Declared(by_name, defaults, required)
    return found


def _by_name(op: OpDef, given: Mapping[str, Any]) -> dict[str, Any]:
    values = {name: value for name, value in given.items() if name not in _LISTS}
    declared = _declared(op).by_name
    for name in values.keys() - declared:
        hint = suggestion(name, [*op.argument_names, *_LISTS])
        message = f"{op.name}: unknown attribute {name!r}; it has {', '.join(declared) or 'none'}."
        raise OpError(message + hint, op=op.name, argument=name, constraint="attribute_name")
    for list_name in _LISTS:
        if given.get(list_name) is not None:
            _read_list(op, list_name, given[list_name], values)
    return values


def _read_list(op: OpDef, list_name: str, given: Any, values: dict[str, Any]) -> None:
    items = given.tolist() if isinstance(given, np.ndarray) else given
    if not isinstance(items, list | tuple | range):
        raise Mismatch(list_name, "a list", type(given).__name__)
    used = 0
    for each in op.attributes:
        if each.position is None or each.position[0] != list_name[0]:
            continue
        start, takes_rest = int(each.position[1:].rstrip(":")), each.position.endswith(":")
        if start >= len(items):
            continue
        if each.name in values:
            raise Mismatch(each.name, "one value", f"one by name and one in {list_name}")
        value = items[start:] if takes_rest else items[start]
        is_flag = each.kind == "bool" and isinstance(value, int | np.integer) and value in (0, 1)
        values[each.name] = bool(value) if is_flag else value
        used = max(used, len(items) if takes_rest else start + 1)
    if used < len(items):
        raise Mismatch(list_name, f"at most {used} values", len(items))
