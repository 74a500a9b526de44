"""Shifts, and comparisons and selection for every dtype, which their formulas do not cover."""

from functools import partial
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOATS, Array, compute_dtype, promote

from ..conversion import converted, decoded
from ..support import portable, widened


def _compared(function: str, xp: Any, x: Array, y: Array) -> Array:
    if x.dtype in FLOATS and y.dtype in FLOATS:
        dtype = compute_dtype(x.dtype, y.dtype)
        x, y = x.astype(dtype, copy=False), y.astype(dtype, copy=False)
    return getattr(xp, function)(widened(x), widened(y))


for op, function in {
    "equals": "equal",
    "not_equals": "not_equal",
    "less": "less",
    "less_equal": "less_equal",
    "greater": "greater",
    "greater_equal": "greater_equal",
}.items():
    portable(op)(partial(_compared, function))


def _distance(xp: Any, x: Array, y: Array) -> tuple[Array, Array]:
    """A distance that hardware shifts by as it should, and where it is the one asked for."""
    width = 8 * x.itemsize
    is_inside = (y >= 0) & (y < width)
    return xp.where(is_inside, y, width - 1).astype(x.dtype), is_inside


@portable()
def shift_bits(xp: Any, x: Array, y: Array) -> Array:
    distance, is_inside = _distance(xp, x, y)
    return (x << distance) * is_inside


@portable()
def rshift_bits(xp: Any, x: Array, y: Array) -> Array:
    distance, is_inside = _distance(xp, x, y)
    return (x >> distance) * (is_inside | (x < 0))


@portable()
def isnan(xp: Any, x: Array) -> Array:
    return xp.isnan(widened(decoded(xp, x)))


@portable()
def isinf(xp: Any, x: Array, *, negative: bool, positive: bool) -> Array:
    x = widened(decoded(xp, x))
    return xp.isinf(x) & xp.where(x < 0, np.bool_(negative), np.bool_(positive))


@portable()
def select(xp: Any, condition: Array, x: Array, y: Array) -> Array:
    if x.dtype != y.dtype:
        dtype = promote(x.dtype, y.dtype)
        x, y = converted(xp, x, dtype), converted(xp, y, dtype)
    if x.dtype.hasobject or x.itemsize > 8:
        return xp.where(condition, x, y)
    # As bits, every dtype can be selected on either device.
    bits = f"u{x.itemsize}"
    return xp.where(condition, x.view(bits), y.view(bits)).view(x.dtype)
