"""Scatters, and the gradients of those that overwrite or add."""

from typing import Any

from opsreg.core.dtypes import FLOATS, REALS, Array
from opsreg.core.spec import TensorSpec

from .copying import copied
from .indexing import Picks, element_picks, tuple_picks
from .moving import Function, raw, tuned
from .picking import COMBINATIONS, INDEX_DTYPES, combined, taken_back


def _picks(x: TensorSpec, indices: TensorSpec, arguments: dict[str, Any]) -> Picks | None:
    is_by_element = "axis" in arguments
    picks = (
        element_picks(x, indices, arguments["axis"]) if is_by_element else tuple_picks(x, indices)
    )
    return (
        picks if picks.planes and indices.dtype in INDEX_DTYPES and x.dtype.itemsize <= 8 else None
    )


@tuned("scatter_elements", "scatter_nd_update")
def _scatter(x: TensorSpec, indices: TensorSpec, reduction: str, **rest: Any) -> Function | None:
    picks, overwrites = _picks(x, indices, rest), reduction == "none"
    # Integers are compared as int64.
    is_comparable = x.dtype in REALS and x.dtype != "uint64"
    if picks is None or reduction not in COMBINATIONS or not (overwrites or is_comparable):
        return None

    def run(x: Array, indices: Array, updates: Array) -> Array:
        start, updates = (picks.of_planes(raw(a) if overwrites else a) for a in (x, updates))
        y = combined(start, start.shape[1], picks.along(indices), updates, reduction, start.dtype)
        return y.reshape(x.shape).view(x.dtype)

    return run


@tuned("scatter_elements_bp", "scatter_nd_update_bp")
def _gradient(x: TensorSpec, indices: TensorSpec, reduction: str, **rest: Any) -> Function | None:
    picks = _picks(x, indices, rest)
    if picks is None or reduction not in ("none", "add") or x.dtype not in FLOATS:
        return None

    def run(x: Array, indices: Array, updates: Array, g: Array) -> list[Array]:
        if reduction == "add":
            return [copied(g), picks.load(g, indices, updates.shape)]
        count = picks.of_planes(updates).shape[1]
        dx, dupdates = taken_back(picks.of_planes(raw(g)), picks.along(indices), count)
        return [dx.reshape(x.shape).view(g.dtype), dupdates.reshape(updates.shape).view(g.dtype)]

    return run
