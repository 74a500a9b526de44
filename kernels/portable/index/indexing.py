"""Gathers, whose gradients sum the picked elements back into place."""

from typing import Any

from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch

from ..positions import (
    Sizes,
    along,
    element_positions,
    output_shape,
    planned,
    positions,
    sum_into,
    tuple_rows,
    within,
)
from ..support import portable


def _take(x: Array, index: Array, axis: int) -> Array:
    # `take` is the quicker, but it first copies the whole of an array that is not contiguous.
    return x.take(index, axis=axis) if x.flags.c_contiguous else x[along(axis % x.ndim, index)]


@portable()
def gather(xp: Any, x: Array, indices: Array, *, axis: int) -> Array:
    size = x.shape[axis]
    return _take(x, within(indices, -size, size - 1, "indices"), axis)


@portable()
def gather_bp(xp: Any, x: Array, indices: Array, g: Array, *, axis: int) -> Array:
    axis %= x.ndim
    parts = g.reshape(*x.shape[:axis], indices.size, *x.shape[axis + 1 :])
    return sum_into(xp, x.shape[axis], positions(xp, indices, x.shape[axis]), parts, axis)


@portable()
def gather_elements(xp: Any, x: Array, indices: Array, *, axis: int) -> Array:
    return x.reshape(-1).take(element_positions(xp, x.shape, indices, axis)).reshape(indices.shape)


@portable()
def gather_elements_bp(xp: Any, x: Array, indices: Array, g: Array, *, axis: int) -> Array:
    flat = element_positions(xp, x.shape, indices, axis)
    return sum_into(xp, x.size, flat, g.reshape(-1)).reshape(x.shape)


@planned(shape=output_shape)
def gather_nd(xp: Any, x: Array, indices: Array, *, batch_dims: int, shape: Sizes) -> Array:
    matrix, rows = tuple_rows(xp, x.shape, indices, batch_dims)
    return _take(x.reshape(matrix), rows, 0).reshape(shape)


@portable()
def gather_nd_bp(xp: Any, x: Array, indices: Array, g: Array, *, batch_dims: int) -> Array:
    (height, width), rows = tuple_rows(xp, x.shape, indices, batch_dims)
    return sum_into(xp, height, rows, g.reshape(rows.size, width)).reshape(x.shape)


@portable()
def compress(xp: Any, x: Array, condition: Array, *, axis: int | None) -> Array:
    if axis is None:
        x, axis = x.reshape(-1), 0
    size = x.shape[axis]
    if condition.size > size and condition[size:].any():
        raise Mismatch("condition", f"nothing true after the first {size} places", "a true one")
    return _take(x, xp.flatnonzero(condition), axis)


@portable()
def nonzero(xp: Any, x: Array) -> Array:
    mask = xp.atleast_1d(x).astype(bool, copy=False)  # NumPy searches booleans much faster
    return xp.stack(xp.nonzero(mask))[: x.ndim]
