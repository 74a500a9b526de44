"""References for gathers and scatters, by NumPy's own indexing."""

import numpy as np

from opsreg.conformance.references.table import (
    Refused,
    Unspecified,
    moving,
    reference,
    require_within,
)
from opsreg.core.dtypes import Array


def _checked(indices: Array, length: int) -> Array:
    require_within(indices, -length, length - 1, IndexError)
    return indices.astype(np.int64)


@moving()
def gather(x: Array, indices: Array, *, axis: int) -> Array:
    before = [slice(None)] * (axis % x.ndim)
    return x[(*before, _checked(indices, x.shape[axis]), ...)]


@moving()
def gather_elements(x: Array, indices: Array, *, axis: int) -> Array:
    coordinates = list(np.indices(indices.shape, sparse=True))
    coordinates[axis] = _checked(indices, x.shape[axis])
    return x[tuple(coordinates)]


@moving()
def gather_nd(x: Array, indices: Array, *, batch_dims: int) -> Array:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    named = map(_checked, np.moveaxis(indices, -1, 0), x.shape[batch_dims:])
    # A new first axis gives the result its shape even where the tuples are empty.
    return x[None][(np.zeros(indices.shape[:-1], int), *batch, *named, ...)]


@moving()
def compress(x: Array, condition: Array, *, axis: int | None) -> Array:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis)
    places = np.arange(condition.size)[condition]
    require_within(places, 0, x.shape[axis] - 1, Refused)
    return gather(x, places, axis=axis)


@reference(exact=True)
def nonzero(x: Array) -> Array:
    is_set = np.asarray(x != ("" if x.dtype.hasobject else 0)).ravel()
    return np.indices(x.shape).reshape(x.ndim, x.size)[:, is_set]


def _scattered(x: Array, places: Array, updates: Array, reduction: str) -> Array:
    """`places` has the flat position of each update."""
    y, places, updates = x.flatten(), np.ravel(places), updates.ravel()
    counts = np.bincount(places, minlength=y.size)
    if reduction == "none":
        if counts.max(initial=0) > 1:
            raise Unspecified("an element has several updates")
        y[places] = updates
    elif reduction == "mean" and y.dtype.kind != "f":
        totals = y.astype(object)
        np.add.at(totals, places, updates.astype(object))
        y = (totals // (counts + 1).astype(object)).astype(y.dtype)
    else:
        others = {"mul": np.multiply, "max": np.maximum, "min": np.minimum}
        others.get(reduction, np.add).at(y, places, updates)
        y = y / (counts + 1) if reduction == "mean" else y
    return y.reshape(x.shape)


def _positions(x: Array) -> Array:
    return np.arange(x.size).reshape(x.shape)


@reference()
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int, reduction: str
) -> Array:
    return _scattered(x, gather_elements(_positions(x), indices, axis=axis), updates, reduction)


@reference()
def scatter_nd_update(x: Array, indices: Array, updates: Array, *, reduction: str) -> Array:
    return _scattered(x, gather_nd(_positions(x), indices, batch_dims=0), updates, reduction)
