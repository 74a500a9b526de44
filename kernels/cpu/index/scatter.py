"""Scatters, and the gradients of those that overwrite."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT64, FLOATS, REALS, Array, DType
from opsreg.core.spec import TensorSpec

from ..arrays.gather_scatter import INDEX_DTYPES, overwrite_gradient, scatter_reduce
from ..arrays.launching import Function, as_integers, tuned
from .indexing import Picks, picks_of

_COUNT = np.dtype(np.int32)


def _picks(x: TensorSpec, indices: TensorSpec, arguments: dict[str, Any]) -> Picks | None:
    picks = picks_of(arguments["op"], x, indices, arguments)
    fits = indices.dtype in INDEX_DTYPES and (indices.size or 0) < np.iinfo(_COUNT).max
    return picks if picks.planes and fits and x.dtype.itemsize <= 8 else None


def _scattered(
    picks: Picks, x: Array, index: Array, updates: Array, reduction: str, dtype: DType
) -> Array:
    """x with the updates folded in, in the shape of x. `index` is what `picks.along` gives."""
    start, updates = picks.of_planes(x), picks.of_planes(updates)
    return scatter_reduce(start, start.shape[1], index, updates, reduction, dtype).reshape(x.shape)


@tuned("scatter_elements", "scatter_nd_update")
def _scatter(x: TensorSpec, indices: TensorSpec, reduction: str, **rest: Any) -> Function | None:
    picks = _picks(x, indices, rest)
    if picks is None:
        return None

    def overwrite(x: Array, indices: Array, updates: Array) -> Array:
        bits, new = as_integers(x), as_integers(updates)
        return _scattered(picks, bits, picks.along(indices), new, "none", bits.dtype).view(x.dtype)

    def combine(x: Array, indices: Array, updates: Array) -> Array:
        return _scattered(picks, x, picks.along(indices), updates, reduction, x.dtype)

    def average(x: Array, indices: Array, updates: Array) -> Array:
        index, ones = picks.along(indices), np.ones(updates.shape, np.int8)
        counts = _scattered(picks, np.ones(x.shape, np.int8), index, ones, "add", _COUNT)
        sums = _scattered(picks, x, index, updates, "add", FLOAT64)
        return np.divide(sums, counts, out=np.empty(x.shape, x.dtype), casting="unsafe")

    if reduction == "mean":  # a sum of float64 may overflow where its mean does not
        return average if x.dtype in FLOATS and x.dtype != FLOAT64 else None
    # Integers are compared as int64.
    is_comparable = x.dtype in REALS and x.dtype != "uint64"
    return overwrite if reduction == "none" else combine if is_comparable else None


@tuned("scatter_elements_bp", "scatter_nd_update_bp")
def _gradient(x: TensorSpec, indices: TensorSpec, reduction: str, **rest: Any) -> Function | None:
    picks = _picks(x, indices, rest)
    if picks is None or reduction != "none" or x.dtype not in FLOATS:
        return None

    def run(x: Array, indices: Array, updates: Array, g: Array) -> list[Array]:
        bits, count = picks.of_planes(as_integers(g)), picks.of_planes(updates).shape[1]
        dx, dupdates = overwrite_gradient(bits, picks.along(indices), count)
        return [dx.reshape(x.shape).view(g.dtype), dupdates.reshape(updates.shape).view(g.dtype)]

    return run
