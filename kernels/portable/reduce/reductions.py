"""The positions of extremes, and the slopes of a product."""

import math
from functools import partial
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOATS, Array

from ..pieces import fitting, pieces
from ..support import Sizes, output_shape, planned, portable, widened


@portable()
def _product_of_others(xp: Any, x: Array, *, axes: Sizes) -> Array:
    """What comes before each element times what comes after. A quotient would fail at zeros."""
    if not x.size:
        return xp.ones(x.shape)
    last = tuple(range(-len(axes), 0))
    moved = xp.moveaxis(x, axes, last)
    rows = moved.reshape(-1, math.prod(x.shape[axis] for axis in axes))
    others = xp.ones(rows.shape)
    for some in pieces(len(rows), fitting(xp, rows.shape[1])):
        _times_running_product(xp, others[some, 1:], rows[some, :-1])
        _times_running_product(xp, others[some, :-1][:, ::-1], rows[some, :0:-1])
    return xp.moveaxis(others.reshape(moved.shape), last, axes)


def _times_running_product(xp: Any, y: Array, rows: Array) -> None:
    """y *= rows.cumprod(axis=1), in float64, and a piece at a time if the rows are long."""
    before = 1.0
    for some in pieces(rows.shape[1], fitting(xp, len(rows))):
        factors = rows[:, some].astype(np.float64)
        factors[:, 0] *= before
        products = factors.cumprod(axis=1)
        y[:, some] *= products
        before = products[:, -1]


def _search(name: str, xp: Any, x: Array, *, axis: int | None, last: bool, shape: Sizes) -> Array:
    if axis is None:
        x, axis = x.reshape(-1), 0
    x = widened(xp.flip(x, axis) if last else x)
    found = getattr(x, name)(axis=axis)
    if xp is not np and x.dtype in FLOATS:  # CuPy finds a NaN, but not always the first
        is_nan = xp.isnan(x)
        found = xp.where(is_nan.any(axis), is_nan.argmax(axis), found)
    return (x.shape[axis] - 1 - found if last else found).reshape(shape)


for _op in ("argmax", "argmin"):
    planned(_op, shape=output_shape)(partial(_search, _op))
