"""Evenly spaced values, and bands of ones."""

from typing import Any

from opsreg.core.dtypes import Array, DType

from ..support import portable


@portable()
def band_mask(
    xp: Any, shape: Array, *, lowest: int | None, highest: int | None, dtype: DType
) -> Array:
    *batch, rows, columns = shape.tolist()
    row, column = xp.arange(rows)[:, None], xp.arange(columns)
    first = -rows if lowest is None else min(max(lowest, -rows), columns)
    last = columns if highest is None else min(max(highest, -rows), columns)
    y = xp.empty((*batch, rows, columns), dtype)
    y[...] = (column >= row + first) & (column <= row + last)
    return y


@portable()
def linspace(xp: Any, *, start: float, stop: float, count: int, dtype: DType) -> Array:
    return xp.linspace(start, stop, count)
