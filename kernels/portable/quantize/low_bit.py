"""Products with packed weights, which are unpacked a few columns at a time."""

import math
from typing import Any

from opsreg.core.dtypes import Array, DType

from ..pieces import fitting, pieces
from ..support import portable, widened


def _unpacked(xp: Any, packed: Array, bits: int, dtype: DType) -> Array:
    codes = xp.empty((*packed.shape, 8 // bits), dtype)
    for place in range(8 // bits):
        codes[..., place] = (packed >> (place * bits)) & (2**bits - 1)
    return codes.reshape(*packed.shape[:2], packed.shape[2] * 8 // bits)


@portable()
def matmul_low_bit(
    xp: Any, x: Array, codes: Array, scales: Array, zero_points: Array | None, *, bits: int
) -> Array:
    *batch, length = x.shape
    rows = widened(x).reshape(math.prod(batch), length)
    y = xp.empty((len(rows), len(codes)), rows.dtype)
    for columns in pieces(len(codes), fitting(xp, math.prod(codes.shape[1:]) * 8 // bits)):
        weights = _unpacked(xp, codes[columns], bits, rows.dtype)
        if zero_points is None:
            weights -= 2 ** (bits - 1)
        else:
            weights -= zero_points[columns, :, None].astype(rows.dtype)
        weights *= scales[columns, :, None].astype(rows.dtype)
        y[:, columns] = rows @ weights.reshape(len(weights), -1)[:, :length].T
    return y.reshape(*batch, len(codes))
