"""exp, log, tanh and the rest, as branch-free arithmetic that vectorises.

The CPU and the GPU compile the same expressions, so they share their accuracy. Beside the
primitives of a formula, the results use:

    fma(a, b, c)      a * b + c, rounded once
    copysign(a, b)
    to_exponent(a)    the float whose exponent field is the lowest bits of a
    exponent(a)       the whole k for which a / 2**k is in [sqrt(1/2), sqrt(2))
    mantissa(a)       that a / 2**k
    erfc(a)           the maths library's, as are erf and some others in float64
    or_library(c, x, y)  y, or where the rare condition c holds the maths library's function of x
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from opsreg.core.dtypes import FLOAT32, DType
from opsreg.formula import clip, maximum, minimum, where
from opsreg.formula.expr import Expr, Operand, apply, as_number

from .bounds import Bounds

LN2 = math.log(2)
# ln 2 in two parts. The first is so short that its product with any exponent is exact.
LN2_HIGH, LN2_LOW = 0.693145751953125, 1.4286068203094173e-06


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    return apply("fma", a, b, c)


def signed_like(x: Expr, magnitude: Expr) -> Expr:
    """Also how -0 is kept, since a sum of zeros of both signs is +0."""
    return apply("copysign", magnitude, x)


def horner(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The polynomial with these coefficients, the constant first."""
    result = as_number(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = fma(result, x, coefficient)
    return result


@cache
def fitted(
    function: Callable[[float], float],
    low: float,
    high: float,
    degree: int,
    weight: Callable[[float], float],
) -> list[float]:
    """Coefficients that nearly minimise the largest weighted error, good enough for float32."""
    nodes = low + (high - low) * (np.polynomial.chebyshev.chebpts1(64) + 1) / 2
    values, weights = [function(x) for x in nodes], [weight(x) for x in nodes]
    fit = np.polynomial.Polynomial.fit(nodes, values, degree, w=weights)
    return [float(np.float32(coefficient)) for coefficient in fit.convert().coef]


def _exp_remainder(r: float) -> float:
    return (math.expm1(r) - r) / r**2


def _tanh_remainder(square: float) -> float:
    return (math.tanh(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _atanh_remainder(square: float) -> float:
    return (math.atanh(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _erf_remainder(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) - 1


_TAIL_SCALE, _TAIL_END = 3.5, 14.5


def _tail_at(q: float) -> float:
    return _TAIL_SCALE * q / (1 - q)


def _tail_remainder(q: float) -> float:
    a = _tail_at(q)
    return (math.erfc(a / math.sqrt(2)) * math.exp(a * a / 2) - 1) / 2 / q


def _tail_weight(q: float) -> float:
    """Relative error, counting for less where the function magnifies that of its argument."""
    return q / (0.5 + q * _tail_remainder(q)) / max(1, _tail_at(q) / 2)


class Approximations:
    """Each method takes an argument and the bounds that are known for it."""

    def __init__(self, dtype: DType, wanted_digits: int | None = None) -> None:
        info = np.finfo(dtype)
        self.single = dtype == FLOAT32
        self.digits = int(info.nmant)
        self.wanted_digits = wanted_digits or self.digits
        """In binary. Fewer than a float64 has make its series shorter."""
        self.bias = int(info.maxexp) - 1
        self.tiny = float(info.smallest_normal)
        self.overflow = (self.bias + 1.25) * LN2
        self.underflow = -(self.bias + self.digits + 1) * LN2

    def divide(self, a: Expr, b: Expr) -> Expr:
        """A quotient whose divisor is of moderate size, which a GPU has a quicker way to."""
        return a / b

    def _nearest(self, x: Expr, scale: float, offset: int = 0) -> tuple[Expr, Expr]:
        """n, the whole number nearest to x * scale, and 2**(n + offset)."""
        # A float this large has no fraction bits, so adding it rounds, and leaves n in its lowest.
        shifter = 1.5 * 2.0**self.digits + self.bias + offset
        shifted = fma(x, scale, shifter)
        return shifted - shifter, apply("to_exponent", shifted)

    def _reduced(self, x: Expr, offset: int = 0, exact: bool = False) -> tuple[Expr, Expr, Expr]:
        """n, r and 2**(n + offset), where x = n ln 2 + r and |r| <= ln 2 / 2."""
        n, power = self._nearest(x, 1 / LN2, offset)
        if self.single and not exact:
            # ln 2 is so nearly a float32 that this costs a twentieth of what rounding x does.
            return n, fma(n, -LN2, x), power
        return n, fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x)), power

    def _exp_series(self) -> list[float]:
        """The coefficients of (exp(r) - 1 - r) / r**2."""
        if self.single:
            return fitted(_exp_remainder, -LN2 / 2, LN2 / 2, 4, abs)
        return [1 / math.factorial(k) for k in range(2, self.wanted_digits // 4 + 1)]

    def exp(self, x: Expr, bounds: Bounds) -> Expr:
        if bounds.low < self.underflow:
            x = maximum(x, self.underflow)
        if bounds.high <= self.overflow - 48:
            # 2**n may be subnormal but 2**(n + 64) is not. The series takes the other factor.
            _, r, power = self._reduced(x, offset=64)
            return horner(r, [c * 2.0**-64 for c in (1, 1, *self._exp_series())]) * power
        n, r, _ = self._reduced(minimum(x, self.overflow), exact=True)
        half, first_power = self._nearest(n, 0.5)
        _, second_power = self._nearest(n - half, 1)
        return horner(r, [1, 1, *self._exp_series()]) * first_power * second_power

    def expm1(self, x: Expr, bounds: Bounds) -> Expr:
        x = maximum(x, -(self.digits + 3) * LN2)
        # Where 2**n could overflow though the result does not, work with half of everything.
        halved = bounds.high > 40
        _, r, power = self._reduced(
            minimum(x, self.overflow) if halved else x, -halved, exact=halved
        )
        small = fma(r * r, horner(r, self._exp_series()), r)
        result = 2 * fma(power, small, power - 0.5) if halved else fma(power, small, power - 1)
        return signed_like(x, result)

    def sigmoid(self, x: Expr, bounds: Bounds) -> Expr:
        # Both sides of the fraction are scaled down, so exp(-x) cannot overflow while the result
        # is still a subnormal number.
        x, unit = clip(x, self.underflow - 2, 40), 2.0**-64
        _, r, power = self._reduced(-x, offset=-64)
        return unit / fma(horner(r, [1, 1, *self._exp_series()]), power, unit)

    def tanh(self, x: Expr, bounds: Bounds) -> Expr:
        if not self.single:
            e = self.expm1(-2 * abs(x), Bounds(high=0))
            return signed_like(x, e / (e + 2))
        # x = a + r, where tanh(a) = (2**n - 1) / (2**n + 1). Then add the angles.
        x = clip(x, -10, 10)
        n, power = self._nearest(x, 2 / LN2)
        r = fma(n, -LN2 / 2, x)
        series = fitted(_tanh_remainder, 0, (LN2 / 4) ** 2, 1, abs)
        t = fma(r * (r * r), horner(r * r, series), r)
        numerator, denominator = fma(t, power + 1, power - 1), fma(t, power - 1, power + 1)
        return signed_like(x, self.divide(numerator, denominator))

    def _log1p_near_zero(self, f: Expr, largest: float) -> Expr:
        """log(1 + f) = 2 atanh(s), where s = f / (2 + f) and |s| <= `largest`."""
        s = self.divide(f, 2 + f)
        terms = math.ceil(self.wanted_digits * LN2 / -math.log(largest**2))
        series = [1 / (2 * k + 3) for k in range(terms)]
        if self.single:
            series = fitted(_atanh_remainder, 0, largest**2, terms // 2 - 1, abs)
        # 2 s is f - f s, whose first term is exact.
        return fma(s, fma(s * s, horner(s * s, [2 * c for c in series]), -f), f)

    def log_of_normal(self, x: Expr, exponent_offset: Operand = 0, correction: Operand = 0) -> Expr:
        k = apply("exponent", x) + exponent_offset
        rest = self._log1p_near_zero(apply("mantissa", x) - 1, 3 - math.sqrt(8))
        finite = fma(k, LN2_HIGH, rest + fma(k, LN2_LOW, correction))
        return where(x > 0, where(x < math.inf, finite, x), where(x == 0, -math.inf, math.nan))

    def log(self, x: Expr, bounds: Bounds) -> Expr:
        subnormal = x < self.tiny
        return self.log_of_normal(where(subnormal, x * 2.0**64, x), where(subnormal, -64, 0))

    def log1p(self, x: Expr, bounds: Bounds) -> Expr:
        if bounds.low >= 0 and bounds.high <= 1:
            return self._log1p_near_zero(x, 1 / 3)
        rounded = 1 + x
        return signed_like(x, self.log_of_normal(rounded, 0, (x - (rounded - 1)) / rounded))

    def _normal_tail(self, a: Expr) -> Expr:
        """The normal distribution's mass above a >= 0: exp(-a**2 / 2) times a slow factor."""
        a = minimum(a, _TAIL_END)
        q = self.divide(a, a + _TAIL_SCALE)
        series = fitted(_tail_remainder, 0, _TAIL_END / (_TAIL_END + _TAIL_SCALE), 7, _tail_weight)
        return self.exp(-0.5 * a * a, Bounds(self.underflow, 0)) * horner(q, [0.5, *series])

    def normal_cdf(self, x: Expr, bounds: Bounds) -> Expr:
        if not self.single:
            return 0.5 * apply("erfc", x * -math.sqrt(0.5))
        tail = self._normal_tail(abs(x))
        return where(x < 0, tail, 1 - tail)

    def erf(self, x: Expr, bounds: Bounds) -> Expr:
        if not self.single:
            return apply("erf", x)
        near = fma(x, horner(x * x, fitted(_erf_remainder, 0, 1, 6, math.exp)), x)
        far = fma(self._normal_tail(abs(x) * math.sqrt(2)), -2, 1)
        return where(abs(x) < 1, near, signed_like(x, far))
