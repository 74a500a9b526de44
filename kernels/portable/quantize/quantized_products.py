"""Products of 8-bit codes. A CPU uses the float BLAS, which is exact while no sum passes 2**24."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opsreg.catalogue.nn.windows import Sliding
from opsreg.core.dtypes import FLOAT32, Array

from ..linalg.products import product, product_shape
from ..nn.convolution import filters_of, is_direct, matrices, on_gpu, pieces_for, unfolded
from ..nn.windows import counts_of
from ..support import portable

_INT32 = np.dtype(np.int32)
_EXACT = 2**24
"""float32 holds every integer up to this."""
_TILE = {"numpy": 2**21, "cupy": 2**28}
"""How many elements a product may have in its factors and its result."""


def _centred(codes: Array, zero_point: Array | None) -> Array:
    values = codes.astype(FLOAT32)
    if zero_point is not None and zero_point.any():
        values -= zero_point
    return values


def _largest_magnitude(codes: Array, zero_point: Array | None) -> int:
    """How far from its zero point a code can be."""
    limits = np.iinfo(codes.dtype)
    if zero_point is None:
        return int(max(-limits.min, limits.max))
    return int(max(int(zero_point.max()) - limits.min, limits.max - int(zero_point.min())))


def _sums(xp: Any, x: Array, x_zero: Array | None, y: Array, y_zero: Array | None) -> Array:
    """The product of two stacks of matrices, in exact pieces."""
    if not (x.size and y.size):
        return xp.zeros(product_shape(x, y), _INT32)
    if xp is not np:
        from ...cuda.integer_product import integer_product

        return integer_product(x, x_zero, y, y_zero)
    a, b = _centred(x, x_zero), _centred(y, y_zero)
    step = _EXACT // (_largest_magnitude(x, x_zero) * _largest_magnitude(y, y_zero))
    sums = product(xp, a[..., :step], b[..., :step, :]).astype(np.int32)
    for start in range(step, a.shape[-1], step):
        piece = slice(start, start + step)
        sums += product(xp, a[..., piece], b[..., piece, :]).astype(np.int32)
    return sums


def _part(array: Array | None, axis: int, span: slice) -> Array:
    """A span of an axis counted from the end, unless the array is absent or broadcasts along it."""
    if array is None or array.ndim < -axis or array.shape[axis] == 1:
        return array
    return array[(..., span, *[slice(None)] * (-axis - 1))]


def _in_tiles(xp: Any, rows: Sequence[Array], columns: Sequence[Array], out: Array = None) -> Array:
    """`rows` are x and its zero point, and `columns` are y and its own."""
    shape = product_shape(rows[0], columns[0])
    size = math.prod(shape)
    if rows[0].size + columns[0].size + size <= _TILE[xp.__name__] or size < 2:
        sums = _sums(xp, *rows, *columns)
        if out is not None:
            out[...] = sums
        return sums
    out = xp.empty(shape, _INT32) if out is None else out
    axis = shape.index(max(shape)) - len(shape)
    for half in (slice(shape[axis] // 2), slice(shape[axis] // 2, None)):
        own_rows = rows if axis == -1 else [_part(each, axis, half) for each in rows]
        own_columns = columns if axis == -2 else [_part(each, axis, half) for each in columns]
        _in_tiles(xp, own_rows, own_columns, _part(out, axis, half))
    return out


@portable()
def matmul_integer(
    xp: Any, x: Array, y: Array, x_zero: Array | None, y_zero: Array | None
) -> Array:
    if x_zero is not None and x_zero.ndim == 1:
        x_zero = x_zero[:, None]
    a, b = x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y
    lost = tuple(axis for axis, each in ((-2, x), (-1, y)) if each.ndim == 1)
    return _in_tiles(xp, (a, x_zero), (b, y_zero)).squeeze(lost)


@portable()
def conv_integer(xp: Any, *inputs: Array, group: int, **sliding: Any) -> Array:
    x, weights, x_zero, zero = inputs
    windows = Sliding(**sliding).over(x.shape[2:], weights.shape[2:])
    if is_direct(xp, x, weights.shape, group):
        return on_gpu("correlate", x, weights, None, x_zero, zero, windows=windows, dtype=_INT32)
    if zero is not None:
        zero = zero.reshape(()) if zero.size == 1 else zero.reshape(group, len(weights) // group, 1)
    z = xp.empty((len(x), len(weights), *counts_of(windows)), _INT32)
    for piece in pieces_for(xp, x, z, windows, itemsize=2):  # taps are copied once more
        taps = matrices(unfolded(xp, x[piece.image], piece.windows, x_zero), group, len(windows))
        sums = _sums(xp, filters_of(weights, group), zero, taps, x_zero)
        if sums.size == z.size:
            return sums.reshape(z.shape)
        z[piece.results] = sums.reshape(z[piece.results].shape)
    return z
