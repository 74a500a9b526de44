"""Constant arrays, ranges and one-hot codes."""

from typing import Any

from opsreg.core.dtypes import FLOATS, Array

from ..positions import Sizes, diagonal_columns, indices_along, output_shape, planned, zeros
from ..support import in_float64, portable


@portable()
def zeros_like(xp: Any, x: Array) -> Array:
    return zeros(xp, x.shape, x.dtype)


@portable()
def ones_like(xp: Any, x: Array) -> Array:
    return xp.ones(x.shape, x.dtype)


@planned(shape=output_shape)
def fill(xp: Any, _: Array, value: Array, *, shape: Sizes) -> Array:
    return xp.broadcast_to(value.reshape(()), shape).copy()


@planned("range", shape=output_shape)
def arange(xp: Any, start: Array, limit: Array, delta: Array, *, shape: Sizes) -> Array:
    is_float = any(each.dtype in FLOATS for each in (start, limit, delta))
    dtype = xp.float64 if is_float else xp.int64  # uint64 wraps here, and back when it is rounded
    return (
        start.astype(dtype).item() + xp.arange(shape[0], dtype=dtype) * delta.astype(dtype).item()
    )


@planned()
def eye_like(xp: Any, x: Array, *, k: int) -> Array:
    return xp.arange(x.shape[1]) == diagonal_columns(xp, x.shape, k)


@planned(shape=output_shape)
def one_hot(
    xp: Any, indices: Array, _: Array, values: Array, *, axis: int, from_end: bool, shape: Sizes
) -> Array:
    depth = shape[axis]
    # In float64 a huge index stays outside the axis, and NaN matches no place.
    places = xp.trunc(in_float64(indices))
    if from_end:
        places = xp.where(places < 0, places + depth, places)
    is_hot = xp.expand_dims(xp.asarray(places), axis) == indices_along(xp, depth, axis, len(shape))
    return xp.where(is_hot, values[1:], values[:1])
