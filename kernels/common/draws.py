"""Random numbers as indexed formulas, which every backend runs alike.

A draw is a hash of a key and the element's position, so it has no state and needs no order.
It is made for simulation, not for secrets.
"""

import math
from collections.abc import Sequence

from opsreg.core.dtypes import BOOL, FLOAT64, INT64, DType, compute_dtype
from opsreg.formula import bitwise_xor, cast, cos, log, sqrt, where
from opsreg.formula.expr import Expr
from opsreg.formula.indexed import Program, Table

_GOLDEN = 0x9E3779B9
"""2**32 over the golden ratio, whose multiples lie far apart."""


def _mixed(x: Expr) -> Expr:
    """MurmurHash3's finalizer. Each bit of x flips each bit of the result half of the time."""
    x = bitwise_xor(x, x // 2**16) * 0x85EBCA6B
    x = bitwise_xor(x, x // 2**13) * 0xC2B2AE35
    return bitwise_xor(x, x // 2**16)


def _word(key: Expr, position: Expr, number: int = 0) -> Expr:
    """One of a position's words of 32 bits. The key's halves go in before each of two mixes."""
    first, second = cast(key, "uint32"), cast(key // 2**32, "uint32")
    if position.dtype == INT64:
        second += _mixed(cast(position // 2**32, "uint32"))
    inner = _mixed(bitwise_xor(cast(position, "uint32"), first))
    return _mixed(inner + (second + number * _GOLDEN % 2**32))


def _fraction(key: Expr, position: Expr) -> Expr:
    """A float64 from 0 to below 1, of 27 bits of one word and 26 of the next."""
    high, low = (cast(_word(key, position, i) // 2 ** (5 + i), "int32") for i in (0, 1))
    return cast(high, FLOAT64) * 2.0**-27 + cast(low, FLOAT64) * 2.0**-53


def uniform(
    program: Program, key: Expr, low: Expr, high: Expr, *, size: int, dtype: DType
) -> Table:
    def element(position: Expr) -> Expr:
        u = _fraction(key, position)
        y = cast(low * (1 - u) + high * u, dtype)
        # A number that was rounded up to high goes round to low, which keeps the spread even.
        return where(cast(y, FLOAT64) < high, y, cast(low, dtype))

    return program.computed([size], dtype, element)


def normal(
    program: Program, key: Expr, mean: Expr, scale: Expr, *, size: int, dtype: DType
) -> Table:
    """By the Box-Muller transform."""
    wide = compute_dtype(dtype)

    def element(position: Expr) -> Expr:
        radius = sqrt(-2 * log(cast(1 - _fraction(key, position), wide)))
        angle = cast(cast(_word(key, position, 2), "int32"), wide) * (math.pi / 2**31)
        return cast(mean, wide) + cast(scale, wide) * (radius * cos(angle))

    return program.computed([size], dtype, element)


def bernoulli(program: Program, key: Expr, p: Table, *, dtype: DType) -> Table:
    return program.computed(p.shape, dtype, lambda i: cast(_fraction(key, i) < p[i], BOOL))


def masked(program: Program, x: Table, mask: Table, divisor: Expr, *, dtype: DType) -> Table:
    return program.computed(x.shape, dtype, lambda i: x[i] * mask[i] / divisor)


def dropped(
    program: Program, x: Table, key: Expr, threshold: Expr, divisor: Expr
) -> Sequence[Table]:
    """The result and the mask. An element is kept unless its word is below the threshold."""
    y, mask, place = (
        program.empty(x.shape, x.dtype),
        program.empty(x.shape, BOOL),
        program.axes(x.size),
    )
    is_kept = cast(_word(key, place[0]) >= threshold, BOOL)
    program.step(y.put(place, x[place] * is_kept / divisor), mask.put(place, is_kept))
    return y, mask


def classes(program: Program, totals: Table, shares: Table, *, dtype: DType) -> Table:
    """A binary search for how many of a row's running totals each share of the last has passed."""
    last = program.number(totals.shape[1] - 1)

    def element(row: Expr, sample: Expr) -> Expr:
        target, passed = shares[row, sample] * totals[row, last], 0 * last
        for bit in reversed(range((totals.shape[1] - 1).bit_length())):
            trial = passed + 2**bit
            passed = where((trial <= last) & (totals[row, trial - 1] <= target), trial, passed)
        return passed

    return program.computed(shares.shape, dtype, element)
