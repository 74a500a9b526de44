"""Ops that group slices by an id: segment reductions, scatters, partitions and counts."""

import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import (
    Tensor,
    as_dtype_of,
    filled,
    flat,
    is_open,
    positions,
    rounded_once,
)
from opsreg.catalogue.signatures import axis_names
from opsreg.core.dtypes import EVERY_DTYPE, FLOAT64, FLOATS, INT64, INTEGERS, REALS, DType
from opsreg.declaring import Attribute, Family, Input, Output, Sample, TensorSpec
from opsreg.formula.dtypes import wide_dtype
from opsreg.formula.reducing import neutral

family = Family("segments")

_IDS = Input("ids", INTEGERS, "One for each position on the leading axes of x.")
_SOME_IDS = np.array([2, 0, 2, 3])
_COMBINED_BY = {"sum": "add", "mean": "add", "sqrt_n": "add", "prod": "mul"}
_COMBINED_BY |= {"max": "max", "min": "min"}


def _ids_lead_x(x_rank: int, ids_rank: int, y: str, count: str) -> dict[str, str]:
    axes = axis_names(x_rank)
    rows = " ".join([count, *axes[ids_rank:]])
    return {"x": " ".join(axes), "ids": " ".join(axes[:ids_rank]), y: rows}


def _are_known_below(limit: int, *sizes: int | None) -> bool:
    return all(n is not None and not is_open(n) and n < limit for n in sizes)


def _as_rows(x: Tensor, ids: Tensor, count: int | None, name: str = "ids") -> tuple[Tensor, Tensor]:
    """x with one leading axis, and the ids as a vector that is known to be in range."""
    rows = ops.reshape(x, (math.prod(ids.shape), *x.shape[ids.ndim :]))
    # int32 ids are not copied where they can number every row and every segment.
    may_stay = ids.dtype == "int32" and _are_known_below(2**31, count, rows.size(0))
    ids = flat(ids) if may_stay else as_dtype_of(flat(ids), INT64)
    valid = ids >= 0 if count is None else (ids >= 0) & (ids < count)
    expected = "ids of 0 or more" if count is None else f"ids from 0 to {count - 1}"
    return rows, ops.ensure(ids, valid, argument=name, expected=expected)


def _segment_count(ids: Tensor) -> Tensor:
    return ops.reduce_max(ops.concat(ids + 1, np.zeros(1, INT64)), keepdims=True)


def _filled_rows(like: Tensor, count: Any, value: Any, dtype: DType | None = None) -> Tensor:
    """`count` rows like those of `like`. The count is a number, or a computed vector of one."""
    rest = like.shape[1:]
    if isinstance(count, int):
        return filled(like, (count, *rest), value, dtype)
    return filled(like, ops.concat(count, rest) if rest else count, value, dtype)


def _combined(rows: Tensor, ids: Tensor, count: Any, start: Any, reduction: str) -> Tensor:
    blank = _filled_rows(rows, count, start)
    return ops.scatter_nd_update(blank, ids[:, None], rows, reduction=reduction)


def _wide(x: Tensor) -> Tensor:
    """In the 64 bits of its kind, where a sum or a product on the way has room."""
    return as_dtype_of(x, wide_dtype(x.dtype))


def _integer_means(rows: Tensor, ids: Tensor, count: Any, sizes: Tensor) -> Tensor:
    """Quotients and remainders are summed apart, since the whole sum may not fit 64 bits."""
    rows = _wide(rows)
    sizes = as_dtype_of(sizes, rows.dtype)
    own_sizes = ops.gather(sizes, ids)
    remainders = _combined(rows % own_sizes, ids, count, 0, "add")
    floors = _combined(rows // own_sizes, ids, count, 0, "add") + remainders // sizes
    return ops.select((floors < 0) & (remainders % sizes != 0), floors + 1, floors)


@family.define(
    dtypes=REALS,
    inputs=[_IDS],
    attributes=[
        Attribute("reduction", "str", "sum", "sqrt_n is the sum over √n.", choices=_COMBINED_BY),
        Attribute("count", "int", None, "How many segments. None is the largest id plus 1."),
        Attribute(
            "empty", "float", None, "For an empty segment. None is the reduction's identity."
        ),
    ],
    shapes=lambda x_rank, ids_rank: _ids_lead_x(x_rank, ids_rank, "y", "count"),
    dtype_of={"y": "x"},
    ranges={"count": "[0, inf)"},
    infer=None,
    samples=[
        Sample((4, 3), _SOME_IDS),
        *(Sample((4, 2), _SOME_IDS, reduction=r, count=5, empty=0) for r in list(_COMBINED_BY)[1:]),
    ],
)
@rounded_once
def segment_reduce(
    x: Tensor, ids: Tensor, *, reduction: str, count: int | None, empty: float | None
) -> Tensor:
    """Row k combines the slices of x whose id is k. The ids need not be sorted.

    The mean of integers is rounded towards 0.
    """
    rows, ids = _as_rows(x, ids, count)
    length = _segment_count(ids) if count is None else count
    ones = filled(ids, (ids.size(0), *[1] * (rows.ndim - 1)), 1)
    sizes = _combined(ones, ids, length, 0, "add")
    if reduction == "mean" and x.dtype not in FLOATS:
        y = _integer_means(rows, ids, length, ops.maximum(sizes, 1))
    elif reduction in ("mean", "sqrt_n"):
        divisors = ops.maximum(sizes, 1).astype(FLOAT64)
        y = _combined(as_dtype_of(rows, FLOAT64), ids, length, 0, "add")
        y = y / (divisors if reduction == "mean" else ops.sqrt(divisors))
    else:
        y = _combined(rows, ids, length, neutral(reduction, x.dtype), _COMBINED_BY[reduction])
    y = as_dtype_of(y, x.dtype)
    return y if empty is None else ops.select(sizes > 0, y, np.array(empty).astype(x.dtype))


def _scattered_rows(blank: Tensor, rows: Tensor, ids: Tensor, count: Any) -> Tensor:
    """`blank` with rows written at their ids. The last one wins, on every device."""
    if is_open(ids.size(0)):  # there may be no row to gather
        rows = ops.concat(rows, _filled_rows(rows, 1, 0))
    elif ids.size(0) == 0:
        return blank
    last = _combined(positions(ids, ids.size(0)), ids, count, -1, "max")
    was_written = ops.expand_dims(last >= 0, list(range(1, rows.ndim)))
    return ops.select(was_written, ops.gather(rows, last), blank)


def _divided(x: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    """Each row of x over the product of its divisors, which need not fit the dtype."""
    divisors = _combined(_wide(rows), ids, x.size(0), 1, "mul")
    if x.dtype in FLOATS:
        return as_dtype_of(x / divisors, x.dtype)
    rough = _combined(rows.astype(FLOAT64), ids, x.size(0), 1, "mul")
    has_wrapped = abs(rough - divisors.astype(FLOAT64)) > 2.0**62
    quotients = ops.divide(_wide(x), ops.select(has_wrapped, 1, divisors))
    return as_dtype_of(ops.select(has_wrapped, 0, quotients), x.dtype)


def _a_row_for_each_id(ids_rank: int) -> dict[str, str]:
    ids = " ".join(axis_names(ids_rank, "i"))
    return {"x": "rows *row", "ids": ids, "updates": f"{ids} *row", "y": "rows *row"}


@family.define(
    dtypes=REALS,
    inputs=[Input("ids", INTEGERS, "Rows of x, in any shape.")],
    attributes=[
        Attribute(
            "reduction",
            "str",
            "none",
            "With none, the last update of a row wins.",
            choices=["none", "add", "sub", "mul", "div", "max", "min"],
        )
    ],
    shapes=_a_row_for_each_id,
    dtype_of={"updates": "x", "y": "x"},
    samples=[Sample((5, 2), _SOME_IDS, (4, 2), reduction=r) for r in ("none", "sub", "max")],
)
@rounded_once
def scatter_rows(x: Tensor, ids: Tensor, updates: Tensor, *, reduction: str) -> Tensor:
    """A copy of x, with each row of updates combined into the row that its id names."""
    rows, ids = _as_rows(updates, ids, x.size(0))
    if reduction == "none":
        return _scattered_rows(x, rows, ids, x.size(0))
    if reduction == "sub":
        return x - _combined(rows, ids, x.size(0), 0, "add")
    if reduction == "div":
        return _divided(x, rows, ids)
    return ops.scatter_nd_update(x, ids[:, None], rows, reduction=reduction)


@family.define(
    dtypes=EVERY_DTYPE,
    inputs=[_IDS],
    outputs=[Output("ys", EVERY_DTYPE, variadic=True)],
    shapes=lambda x_rank, ids_rank: _ids_lead_x(x_rank, ids_rank, "ys", "_"),
    dtype_of={"ys": "x"},
    ranges={"parts": "[1, inf)"},
    infer=lambda x, ids, parts: [TensorSpec((None, *x.shape[ids.rank :]), x.dtype)] * parts,
    samples=[Sample((4, 2), _SOME_IDS, parts=4)],
)
def partition(x: Tensor, ids: Tensor, *, parts: int) -> Tensor:
    """For each k below `parts`, the slices of x whose id is k, in their order."""
    rows, ids = _as_rows(x, ids, parts)
    places = positions(ids, ids.size(0))
    return tuple(ops.gather(rows, ops.compress(places, ids == k)) for k in range(parts))


@family.define(
    dtypes=REALS,
    inputs=[_IDS],
    shapes=lambda x_rank, ids_rank: _ids_lead_x(x_rank, ids_rank, "y", "_"),
    dtype_of={"y": "x"},
    infer=None,
    samples=[Sample((4, 2), _SOME_IDS)],
)
def stitch(x: Tensor, ids: Tensor) -> Tensor:
    """Row k is the last slice of x whose id is k, or 0 if there is none."""
    rows, ids = _as_rows(x, ids, None)
    count = _segment_count(ids)
    return _scattered_rows(_filled_rows(rows, count, 0), rows, ids, count)


@family.define(
    dtypes=REALS,
    inputs=[Input("x", INTEGERS)],
    shapes={"x": "*shape", "weights": "*shape", "y": "_"},
    ranges={"shortest": "[0, inf)", "longest": "[0, inf)"},
    samples=[Sample(_SOME_IDS, (4,), shortest=6), Sample(_SOME_IDS, (4,), longest=3)],
)
@rounded_once
def count_values(
    x: Tensor, weights: Tensor = None, *, shortest: int = 0, longest: int | None = None
) -> Tensor:
    """How often 0, 1, 2 and so on occur in x, in int64, or else the sums of their weights.

    The length is the largest value plus 1, held between `shortest` and `longest`.
    """
    weights = filled(x, x.shape, 1, INT64) if weights is None else weights
    weights, ids = _as_rows(weights, x, None, "x")
    length = ops.maximum(_segment_count(ids), shortest)
    length = length if longest is None else ops.minimum(length, longest)
    # Values past the end are counted in one more bin, which is dropped.
    return _combined(weights, ops.minimum(ids, length), length + 1, 0, "add")[:-1]
