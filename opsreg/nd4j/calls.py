"""Turns what libnd4j's callers pass into a call that `opsreg.execute` and `infer` accept."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import BOOL, FLOAT32, FLOATS, INT64, REALS, Array, DType
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, OpDef
from opsreg.core.registry import cached_with_op
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.arrays import view_of
from opsreg.dispatch.binding import arrange_inputs
from opsreg.nd4j.arguments import Argument, expect, plain

Rearrangement: TypeAlias = Callable[[list[Any], dict[str, Any]], None]
"""Changes a call's inputs and named attributes in place."""

REARRANGEMENTS: dict[OpDef, Rearrangement] = {}
"""For the few ops whose inputs change roles from call to call."""
LISTS = ("i_args", "t_args", "b_args", "d_args")
_POSITIONS = re.compile(r"indices|lengths|(^|_)ids|^others$")
"""The names of inputs that may count or address elements, for which a mask cannot stand."""


def adapted(
    op: OpDef, inputs: Sequence[Any], arguments: Mapping[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The inputs that `op` takes, in dtypes that it takes, and every argument by name."""
    keywords = {name: value for name, value in arguments.items() if name not in LISTS}
    arrays = list(inputs[: op.input_count[1]])
    try:
        lists = {name[0]: _items(name, arguments.get(name)) for name in LISTS}
        _name_arguments(op, lists, keywords)
        if op in REARRANGEMENTS:
            REARRANGEMENTS[op](arrays, keywords)
        if any(part.name in keywords for part in op.inputs) or _are_usual(op, arrays):
            return arrays, keywords
        arranged = arrange_inputs(op, arrays)
        slots = zip(op.input_slots(len(arranged)), arranged, strict=True)
        return [_accepted(op, part, given, arrays) for part, given in slots], keywords
    except Mismatch as mismatch:
        raise mismatch.within(op.name, "call") from None


def _items(name: str, given: Any) -> Sequence[Any]:
    items = given.tolist() if isinstance(given, np.ndarray) else () if given is None else given
    if not isinstance(items, list | tuple | range):
        raise Mismatch(name, "a list", type(given).__name__)
    return items


@cached_with_op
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


def _accepted(op: OpDef, part: Input, given: Any, beside: Sequence[Any]) -> Any:
    """Integers where floats are wanted become floats, and floats that are indices, integers."""
    wants_floats = "float32" in part.dtypes
    wants_indices = "int64" in part.dtypes and not wants_floats and not _works_on_integers(op)
    if wants_indices and isinstance(given, float | list | tuple):
        with contextlib.suppress(ValueError):  # ragged, which `execute` reports
            given = np.asarray(given)
    dtype = getattr(given, "dtype", None)
    if not isinstance(dtype, np.dtype) or dtype in part.dtypes:
        return given
    if dtype == BOOL and (part.host or _POSITIONS.search(part.name)):
        return given
    if wants_floats and dtype.kind in "biu":
        dtypes = (getattr(each, "dtype", None) for each in beside)
        floats = (each for each in dtypes if isinstance(each, np.dtype) and each in FLOATS)
        return _cast(given, next(floats, FLOAT32))
    if wants_indices and dtype in REALS:
        values = given.value if isinstance(given, TensorSpec) else given
        if isinstance(values, np.ndarray | np.generic):
            expect(bool(np.isfinite(values).all()), part.name, "whole numbers", "NaN or infinity")
        return _cast(given, INT64)
    return given


def _works_on_integers(op: OpDef) -> bool:
    """Whether its data is integer, as that of a bit op is, so that its integers are no indices."""
    return op.inputs[0].name in ("x", "xs") and "float32" not in op.inputs[0].dtypes


def _cast(given: Any, dtype: DType) -> Any:
    if not isinstance(given, TensorSpec):
        return given.astype(dtype)
    value = None if given.value is None else given.value.astype(dtype)
    return TensorSpec(given.shape, dtype, value=value)


def in_dtypes_of(outs: Sequence[Any], results: Sequence[Array]) -> list[Array]:
    """The results, with each integer one in the dtype of its `out` if that is an integer too."""
    copies = list(results)
    for position, (out, y) in enumerate(zip(outs, results, strict=False)):
        dtype: DType = getattr(view_of("out", out), "dtype", BOOL)
        if y.dtype.kind in "iu" and dtype.kind in "iu":
            limits = np.iinfo(dtype)
            for value in (int(y.min()), int(y.max())) if y.size else ():
                expect(limits.min <= value <= limits.max, "out", f"room for {value}", dtype)
            copies[position] = y.astype(dtype)
    return copies
