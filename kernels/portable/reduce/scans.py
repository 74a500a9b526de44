"""Running sums and products, accumulated in 64 bits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opsreg.catalogue.host_inputs import scanned_axis
from opsreg.core.dtypes import Array

from ..positions import along, planned, wide
from ..support import in_float64, portable

_BUT_LAST, _BUT_FIRST = slice(-1), slice(1, None)


def _scan(
    xp: Any,
    accumulate: Callable[..., Array],
    identity: int,
    x: Array,
    axis: int,
    exclusive: bool,
    reverse: bool,
) -> Array:
    if not x.size:
        return x
    x = xp.flip(x, axis) if reverse else x
    terms = xp.empty(x.shape, wide(x.dtype))
    if exclusive:  # shifting first, since taking the element out afterwards would lose digits
        terms[along(axis, 0)] = identity
        terms[along(axis, _BUT_FIRST)] = x[along(axis, _BUT_LAST)]
    else:
        terms[...] = x
    y = accumulate(terms, axis=axis)
    return xp.flip(y, axis) if reverse else y


@planned(axis=scanned_axis)
def cumsum(
    xp: Any, x: Array, _: Array | None, *, axis: int, exclusive: bool, reverse: bool
) -> Array:
    return _scan(xp, xp.cumsum, 0, x, axis, exclusive, reverse)


@planned(axis=scanned_axis)
def cumsum_bp(
    xp: Any, x: Array, _: Array | None, g: Array, *, axis: int, exclusive: bool, reverse: bool
) -> Array:
    return _scan(xp, xp.cumsum, 0, g, axis, exclusive, not reverse)


@planned(axis=scanned_axis)
def cumprod(
    xp: Any, x: Array, _: Array | None, *, axis: int, exclusive: bool, reverse: bool
) -> Array:
    return _scan(xp, xp.cumprod, 1, x, axis, exclusive, reverse)


@portable()
def logcumsumexp(xp: Any, x: Array, *, axis: int) -> Array:
    if xp is np:
        return np.logaddexp.accumulate(in_float64(x), axis=axis)
    # CuPy accumulates only sums and products. Each pass here doubles the length of the prefixes.
    y = x.astype(xp.float64)
    lines = y.swapaxes(axis, 0)
    reach = 1
    while reach < len(lines):
        lines[reach:] = xp.logaddexp(lines[reach:], lines[:-reach])
        reach *= 2
    return y
