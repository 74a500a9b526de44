"""Products with packed weights, which are unpacked a few columns at a time, or not at all."""

import math
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array, DType, compute_dtype
from opsreg.formula import Expr, cast
from opsreg.formula.reducing import total

from ..fused import fused
from ..linalg.products import factor_dtype, part_count, product, split
from ..pieces import fitting, pieces
from ..support import portable

FEW_ROWS = 8
"""Up to here, a GPU reads the codes once for each row sooner than it unpacks them."""
MOST_UNPACKED = 2**24
"""About what a GPU's cache holds."""


def _weights(
    codes: Expr, scales: Expr, zero: Expr | None, *, bits: int, dtype: DType
) -> list[Expr]:
    """One for each place in a byte."""
    places = [codes // 2**shift % 2**bits for shift in range(0, 8, bits)] if bits < 8 else [codes]
    middle = 2 ** (bits - 1) if zero is None else cast(zero, dtype)
    return [(cast(code, dtype) - middle) * cast(scales, dtype) for code in places]


@fused
def _unpack(*packed: Expr, factor: DType, **options: Any) -> list[Expr]:
    return [part for weight in _weights(*packed, **options) for part in split(weight, factor)]


@fused
def _dot_products(xs: list[Expr], *packed: Expr, **options: Any) -> list[Expr]:
    first, *others = (x * w for x, w in zip(xs, _weights(*packed, **options), strict=True))
    return [total(sum(others, first), (-2, -1))]


@portable()
def matmul_low_bit(
    xp: Any, x: Array, codes: Array, scales: Array, zero_points: Array | None, *, bits: int
) -> Array:
    (*batch, length), each = x.shape, 8 // bits
    rows, depth = x.reshape(math.prod(batch), length), math.prod(codes.shape[1:]) * each
    packed = codes, scales[..., None], None if zero_points is None else zero_points[..., None]
    options = {"bits": bits, "dtype": compute_dtype(x.dtype)}
    if xp is not np and len(rows) <= FEW_ROWS and length == depth:
        y = xp.empty((len(rows), len(codes), 1, 1), x.dtype)
        places = rows.reshape(len(rows), 1, *codes.shape[1:], each)
        _dot_products([places[..., at] for at in range(each)], *packed, out=[y], **options)
        return y.reshape(*batch, len(codes))
    factor = factor_dtype(xp, x.dtype) if scales.dtype == x.dtype else compute_dtype(x.dtype)
    parts, y = part_count(factor), xp.empty((len(rows), len(codes)), factor)
    rows = rows.astype(factor, copy=False)
    if parts > 1:  # the halves of a weight lie side by side, and meet the same element of x
        rows = xp.broadcast_to(rows[..., None], (*rows.shape, parts)).reshape(
            len(rows), parts * length
        )
    together = min(fitting(xp, depth), MOST_UNPACKED // max(1, parts * depth))
    for columns in pieces(len(codes), together):
        some = [None if part is None else part[columns] for part in packed]
        weights = xp.empty((*codes[columns].shape, each * parts), factor)
        _unpack(*some, out=list(xp.moveaxis(weights, -1, 0)), factor=factor, **options)
        product(xp, rows, weights.reshape(len(weights), -1)[:, : parts * length].T, y[:, columns])
        del weights
    return y.reshape(*batch, len(codes))
