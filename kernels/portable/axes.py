"""Indexing an array along one axis, and checking the indices."""

import math
from collections.abc import Sequence
from typing import Any

from opsreg.core.dtypes import INT64, Array
from opsreg.core.errors import Mismatch


def around(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """The number of elements before an axis, along it, and after it."""
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies `index` to one axis, counted from 0."""
    return (*[slice(None)] * axis, index)


def taken(x: Array, index: Array, axis: int) -> Array:
    # `take` is the quicker, but it first copies the whole of an array that is not contiguous.
    return x.take(index, axis=axis) if x.flags.c_contiguous else x[along(axis % x.ndim, index)]


def checked_indices(indices: Array, size: int) -> Array:
    """In int64, once they are known to be in an axis, from either end. CuPy checks no index."""
    signed = indices.astype(INT64, copy=False)
    if indices.size == 1 and -size <= indices.item() < size:  # as in shape arithmetic
        return signed
    # An unsigned value that turned negative was too large.
    outside = (signed < (0 if indices.dtype.kind == "u" else -size)) | (signed >= size)
    if outside.any():
        expected = f"values from {-size} to {size - 1}" if size else "none, as the axis is empty"
        raise Mismatch("indices", expected, int(indices.reshape(-1)[int(outside.argmax())]))
    return signed


def counted_from_start(xp: Any, indices: Array, size: int) -> Array:
    indices = checked_indices(indices, size)
    return xp.where(indices < 0, indices + size, indices)
