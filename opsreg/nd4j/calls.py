"""Turns what libnd4j's callers pass into a call that `opsreg.execute` accepts."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOAT32, FLOATS, INT64
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, OpDef
from opsreg.dispatch.binding import arrange_inputs
from opsreg.nd4j.arguments import Argument, plain

Rearrangement: TypeAlias = Callable[[list[Any], dict[str, Any]], None]
"""Changes a call's inputs and named attributes in place."""

REARRANGEMENTS: dict[OpDef, Rearrangement] = {}
"""For the few ops whose inputs change roles from call to call."""
_LISTS = ("i_args", "t_args", "b_args", "d_args")


def adapted(
    op: OpDef, inputs: Sequence[Any], arguments: Mapping[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The inputs that `op` takes, in dtypes that it takes, and every argument by name."""
    keywords = {name: value for name, value in arguments.items() if name not in _LISTS}
    arrays = list(inputs[: op.input_count[1]])
    try:
        lists = {name[0]: _items(name, arguments.get(name)) for name in _LISTS}
        _name_arguments(op, lists, keywords)
        if op in REARRANGEMENTS:
            REARRANGEMENTS[op](arrays, keywords)
        if any(part.name in keywords for part in op.inputs) or _are_usual(op, arrays):
            return arrays, keywords
        arranged = arrange_inputs(op, arrays)
        slots = op.input_slots(len(arranged))
        return [_accepted(*each, arrays) for each in zip(slots, arranged, strict=True)], keywords
    except Mismatch as mismatch:
        raise mismatch.within(op.name, "call") from None


def _items(name: str, given: Any) -> Sequence[Any]:
    items = given.tolist() if isinstance(given, np.ndarray) else () if given is None else given
    if not isinstance(items, list | tuple | range):
        raise Mismatch(name, "a list", type(given).__name__)
    return items


@lru_cache(maxsize=1024)
def _places(op: OpDef) -> list[tuple[Attribute, list[tuple[str, int, bool]]]]:
    """For each attribute: the lists that it may lie in, where, and whether it takes the rest."""

    def of(each: Attribute) -> Sequence[str]:
        return each.places if isinstance(each, Argument) else (each.position or "").split()

    return [
        (each, [(place[0], int(place[1:].rstrip(":")), place[-1] == ":") for place in of(each)])
        for each in op.attributes
    ]


def _name_arguments(op: OpDef, lists: Mapping[str, Sequence[Any]], named: dict[str, Any]) -> None:
    for attribute, places in _places(op):
        for letter, start, takes_rest in places:
            items = lists[letter]
            if start < len(items):
                if attribute.name in named:
                    actual = f"one by name and one in {letter}_args"
                    raise Mismatch(attribute.name, "one value", actual)
                value = list(items[start:]) if takes_rest else items[start]
                named[attribute.name] = plain(attribute, value)
                break


def _are_usual(op: OpDef, arrays: Sequence[Any]) -> bool:
    """Whether every input could stand in every slot, which saves arranging them."""
    return all(
        type(x) is np.ndarray and all(x.dtype in part.dtypes for part in op.inputs) for x in arrays
    )


def _accepted(part: Input, given: Any, beside: Sequence[Any]) -> Any:
    """Integers where floats are wanted become floats, and floats where integers are, integers."""
    wants_floats, wants_integers = "float32" in part.dtypes, "int64" in part.dtypes
    if wants_integers and not wants_floats and isinstance(given, float | list | tuple):
        given = _as_numbers(given)
    dtype = getattr(given, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype in part.dtypes:
        return given
    if wants_floats and dtype.kind in "biu":
        dtypes = (getattr(each, "dtype", None) for each in beside)
        floats = (each for each in dtypes if isinstance(each, np.dtype) and each in FLOATS)
        return given.astype(next(floats, FLOAT32))
    if wants_integers and (dtype in FLOATS or dtype.kind in "biu"):
        if dtype in FLOATS and isinstance(given, np.ndarray) and not (abs(given) < np.inf).all():
            raise Mismatch(part.name, "whole numbers", "NaN or infinity")
        return given.astype(INT64)
    return given


def _as_numbers(given: Any) -> Any:
    try:
        return np.asarray(given)
    except ValueError:  # ragged, which `execute` reports
        return given
