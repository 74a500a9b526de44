"""Gathers, and picks by a condition."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT64, INT64, Array
from opsreg.core.errors import Mismatch
from opsreg.core.limits import require_size
from opsreg.formula.indexed import Program, Table

from ..axes import checked_indices, taken
from ..indexed import indexed
from ..pieces import SCRATCH_BYTES, boxes
from ..support import Sizes, output_shape, planned, portable
from .places import Picks


def _picks(op: str, x: Table, indices: Table, attributes: dict[str, Any]) -> Picks:
    if op.removesuffix("_bp") == "gather":
        return Picks.of_slices(x, indices, attributes["axis"])
    return Picks.of(x, indices, attributes)


@indexed("gather", "gather_elements", "gather_nd")
def _gather(op: str, x: Table, indices: Table, **attributes: Any) -> Table:
    return _picks(op, x, indices, attributes).each(x.dtype, lambda pick, place: x[place])


@indexed("gather_bp", "gather_elements_bp", "gather_nd_bp")
def _gather_bp(op: str, program: Program, x: Table, indices: Table, g: Table, **rest: Any) -> Table:
    sums = _picks(op, x, indices, rest).totals("sum", FLOAT64, lambda pick, place: g[pick])
    # Adding 0 turns the -0 of an empty sum into 0.
    return program.computed(x.shape, rest["outputs"][0].dtype, lambda *place: sums(*place) + 0)


@planned(shape=output_shape)
def gather(xp: Any, x: Array, indices: Array, *, axis: int, shape: Sizes) -> Array:
    """Models make many tiny gathers, for which NumPy's own is much quicker to start."""
    size = x.shape[axis]
    if indices.size * 16 <= SCRATCH_BYTES:
        return taken(x, checked_indices(indices, size), axis)
    y = xp.empty(shape, x.dtype)
    for box in boxes(indices.shape, 16):
        y[*[slice(None)] * (axis % x.ndim), *box] = taken(
            x, checked_indices(indices[box], size), axis
        )
    return y


def _checked_condition(condition: Array, size: int) -> Array:
    if condition.size > size and condition[size:].any():
        raise Mismatch("condition", f"nothing true after the first {size} places", "a true one")
    return condition[:size]


@portable()
def compress(xp: Any, x: Array, condition: Array, *, axis: int | None) -> Array:
    if axis is None:
        x, axis = x.reshape(-1), 0
    condition = _checked_condition(condition, x.shape[axis])
    require_size((*x.shape[:axis], int(xp.count_nonzero(condition)), *x.shape[axis:][1:]), x.dtype)
    parts = [
        taken(x, xp.flatnonzero(condition[span]) + span.start, axis)
        for (span,) in boxes(condition.shape, 16)
    ]
    return parts[0] if len(parts) == 1 else xp.concatenate(parts, axis=axis)


@portable()
def nonzero(xp: Any, x: Array) -> Array:
    mask = xp.atleast_1d(x).astype(bool, copy=False)  # NumPy searches booleans much faster
    require_size((x.ndim, int(xp.count_nonzero(mask))), INT64)
    if xp is np and mask.size:  # its search along several axes is slow
        return np.stack(np.unravel_index(np.flatnonzero(mask), mask.shape))[: x.ndim]
    return xp.stack(xp.nonzero(mask))[: x.ndim]
