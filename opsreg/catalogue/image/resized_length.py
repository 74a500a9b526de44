"""How long an axis is after a resize. The shape rule and the kernels must agree on it."""

import math
from collections.abc import Sequence
from fractions import Fraction

from opsreg.core.dtypes import Array


def scaled_length(length: int, scale: Array) -> int:
    """floor(length * scale), with the product rounded to the dtype of the scale.

    So 10 * 0.7 is 7, although the float nearest to 0.7 is below it.
    """
    exact = length * Fraction(float(scale))
    above = math.ceil(exact)
    rounds_up = above < 2**24 and scale.dtype.itemsize > 2 and scale.dtype.type(exact) == above
    return above if rounds_up else math.floor(exact)


def common_scale(lengths: Sequence[int], sizes: Sequence[int], policy: str) -> Fraction:
    """The one scale for all axes that keeps the aspect ratio."""
    ratios = [Fraction(size, length) for size, length in zip(sizes, lengths, strict=True) if length]
    return (min if policy == "not_larger" else max)(ratios, default=Fraction(1))


def rounded_length(length: int, scale: Fraction) -> int:
    return math.floor(length * scale + Fraction(1, 2))
