"""Top k and distinct values. Both sort integer keys, in which NaN and -0.0 are no special case."""

import math
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOATS, INT64, Array
from opsreg.core.limits import require_size

from ..pieces import SCRATCH_BYTES, boxes
from ..support import Sizes, output_shape, planned, portable, strings_in

_SCRATCH = 48
"""The temporary bytes that selecting takes for each element."""


def _keys(xp: Any, x: Array) -> Array:
    """Integers in the order of the floats x. Other dtypes are their own keys."""
    if x.dtype.hasobject:
        strings_in(x, "x")
    if x.dtype not in FLOATS:
        return x
    signed = np.dtype(f"i{x.itemsize}")
    bits, infinity = x.view(signed), int(np.array(np.inf, x.dtype).view(signed))
    keys = bits & np.iinfo(signed).max
    keys *= xp.where((bits < 0) & (keys <= infinity), np.int8(-1), np.int8(1))
    return xp.minimum(keys, infinity + 1, out=keys)  # all NaNs are one value, and the largest


def _stable_order(xp: Any, keys: Array) -> Array:
    """Of each row. NumPy sorts values far faster than places, so those ride in the low bits."""
    bits, may_pack = keys.shape[1].bit_length(), xp is np and keys.dtype.kind in "iu"
    if not may_pack or keys.size < 512 or (int(keys.max()) - int(low := keys.min())) >> (63 - bits):
        return xp.argsort(keys, axis=1, kind="stable")
    packed = np.subtract(keys, low, dtype=INT64, casting="unsafe")
    packed <<= bits
    packed |= np.arange(keys.shape[1])
    packed.sort(axis=1)
    return np.bitwise_and(packed, 2**bits - 1, out=packed)


def _smallest_unsorted(keys: Array, k: int) -> Array:
    """The columns of each row's k smallest keys, from left to right, in linear time."""
    threshold = np.partition(keys, k - 1, axis=1)[:, k - 1 : k]
    chosen = keys <= threshold
    if np.count_nonzero(chosen) > k * len(keys):
        tied = keys == threshold
        room = k - (keys < threshold).sum(axis=1, keepdims=True)
        chosen &= ~tied | (tied.cumsum(axis=1) <= room)
    return np.flatnonzero(chosen).reshape(-1, k) % keys.shape[1]


def _smallest(xp: Any, keys: Array, k: int) -> Array:
    if xp is not np or keys.size < 512 or 2 * k > keys.shape[1]:
        return _stable_order(xp, keys)[:, :k]
    columns = _smallest_unsorted(keys, k)
    order = _stable_order(np, np.take_along_axis(keys, columns, 1))
    return np.take_along_axis(columns, order, 1)


def _top_columns(xp: Any, lines: Array, k: int, largest: bool) -> Array:
    """Where each row's top k lie. A long row is read in pieces, keeping the best so far."""
    step = max(SCRATCH_BYTES // _SCRATCH, k)

    def keys_of(values: Array) -> Array:
        return ~_keys(xp, values) if largest else _keys(xp, values)

    best = _smallest(xp, keys_of(lines[:, :step]), k)
    for start in range(step, lines.shape[1], step):
        values = [xp.take_along_axis(lines, best, 1), lines[:, start : start + step]]
        chosen = _smallest(xp, keys_of(xp.concatenate(values, axis=1)), k)
        earlier = xp.take_along_axis(best, xp.minimum(chosen, k - 1), 1)
        best = xp.where(chosen < k, earlier, chosen + (start - k))
    return best


@planned(shape=output_shape)
def top_k(
    xp: Any, x: Array, _: Array, *, axis: int, largest: bool, shape: Sizes
) -> tuple[Array, Array]:
    indices = xp.empty(shape, xp.int64)
    if not indices.size:
        return xp.empty(shape, x.dtype), indices
    lines, columns = x.swapaxes(axis, -1), indices.swapaxes(axis, -1)
    for box in boxes(lines.shape[:-1], _SCRATCH * x.shape[axis]):
        rows = lines[box].reshape(-1, x.shape[axis])
        columns[box] = _top_columns(xp, rows, shape[axis], largest).reshape(columns[box].shape)
    return xp.take_along_axis(x, indices, axis), indices


def _row_order(xp: Any, rows: Array) -> Array:
    """A stable dictionary order."""
    if not rows.size:
        return xp.arange(len(rows))
    if rows.shape[1] == 1:
        return _stable_order(xp, rows.T)[0]
    return xp.lexsort(xp.ascontiguousarray(rows.T[::-1]))


@portable()
def unique_all(xp: Any, x: Array, *, axis: int | None, sorted: bool) -> tuple[Array, ...]:
    if axis is None:
        x, axis = x.reshape(-1), 0
    slices = xp.moveaxis(x, axis, 0)
    count = len(slices)
    require_size((count,), INT64)
    rows = _keys(xp, slices.reshape(count, math.prod(slices.shape[1:])))
    order = _row_order(xp, rows)
    rows = rows[order]
    # The extra edge closes the last run of equal rows.
    is_edge = xp.ones(count + 1, bool)
    is_edge[1:-1] = (rows[1:] != rows[:-1]).any(axis=1)
    edges = xp.flatnonzero(is_edge)
    firsts, counts = order[edges[:-1]], edges[1:] - edges[:-1]
    inverse = xp.empty(count, xp.int64)
    inverse[order] = is_edge[:-1].cumsum()
    inverse -= 1
    del order, rows
    if not sorted:
        by_occurrence = xp.argsort(firsts)
        firsts, counts = firsts[by_occurrence], counts[by_occurrence]
        inverse = xp.argsort(by_occurrence)[inverse]
    require_size((len(firsts), *slices.shape[1:]), x.dtype)
    return x.take(firsts, axis=axis), firsts, inverse, counts
