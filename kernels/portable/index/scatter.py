"""Scatters. Each finds the rows that it updates in a matrix view of x."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT64, Array

from ..positions import element_positions, spread, tuple_rows, wide
from ..support import portable

_UFUNCS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _combined(xp: Any, ufunc: Any, x: Array, targets: Array, updates: Array) -> Array:
    """A copy of a vector, with each update folded into its target."""
    y = x.copy()
    if xp is np or (ufunc is xp.add and x.dtype.kind != "c"):
        ufunc.at(y, targets, updates)
    elif targets.size:
        # CuPy's other `at` methods are missing, or lose NaN and digits.
        targets, updates = _one_update_each(xp, ufunc, targets, updates)
        y[targets] = ufunc(y[targets], updates)
    return y


def _one_update_each(xp: Any, ufunc: Any, targets: Array, updates: Array) -> tuple[Array, Array]:
    """The distinct targets and their combined updates, by a scan that doubles its reach."""
    order = xp.argsort(targets)
    targets, updates = targets[order], updates[order]
    reach = 1
    while (same := targets[reach:] == targets[:-reach]).any():
        updates[reach:] = xp.where(same, ufunc(updates[reach:], updates[:-reach]), updates[reach:])
        reach *= 2
    is_last = xp.ones(targets.size, bool)
    is_last[:-1] = targets[1:] != targets[:-1]
    return targets[is_last], updates[is_last]


def _means(xp: Any, x: Array, targets: Array, updates: Array) -> Array:
    def total(own: Array, others: Array) -> Array:
        return _combined(xp, xp.add, own, targets, others)

    counts = total(xp.ones_like(x), xp.ones_like(updates))
    shares = counts[targets]
    # The sum of a group may overflow where its mean does not.
    if x.dtype != FLOAT64:
        remainders = total(x % counts, updates % shares)
        return total(x // counts, updates // shares) + remainders // counts
    sums = total(x, updates)
    return xp.where(xp.isfinite(sums), sums / counts, total(x / counts, updates / shares))


def _scattered(xp: Any, matrix: Array, rows: Array, updates: Array, reduction: str) -> Array:
    width = matrix.shape[1]
    if reduction == "none":
        y = matrix.copy()
        y[rows] = updates.reshape(rows.size, width)
        return y
    x, updates = (a.astype(wide(matrix.dtype), copy=False).reshape(-1) for a in (matrix, updates))
    targets = spread(xp, rows, width)
    if reduction == "mean":
        return _means(xp, x, targets, updates)
    return _combined(xp, getattr(xp, _UFUNCS[reduction]), x, targets, updates)


@portable()
def scatter_elements(
    xp: Any, x: Array, indices: Array, updates: Array, *, axis: int, reduction: str
) -> Array:
    rows = element_positions(xp, x.shape, indices, axis)
    return _scattered(xp, x.reshape(x.size, 1), rows, updates, reduction).reshape(x.shape)


@portable()
def scatter_nd_update(
    xp: Any, x: Array, indices: Array, updates: Array, *, reduction: str
) -> Array:
    matrix, rows = tuple_rows(xp, x.shape, indices)
    return _scattered(xp, x.reshape(matrix), rows, updates, reduction).reshape(x.shape)
