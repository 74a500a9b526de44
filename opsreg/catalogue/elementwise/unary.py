"""Mathematical functions of one array. Outside its domain a function gives NaN."""

import math

import numpy as np

from opsreg import formula as f
from opsreg.core.dtypes import REALS
from opsreg.declaring import Family, Sample
from opsreg.formula import where
from opsreg.formula.derivative import differentiated_as
from opsreg.formula.expr import Expr

family = Family("unary")

_ANY = [Sample((2, 5)), Sample(())]
_POSITIVE = [Sample(np.array([[0.125, 0.75, 1.0], [1.5, 7.0, 300.0]]))]
_WITHIN_ONE = [Sample(np.array([[-0.875, -0.25, 0.0], [0.0625, 0.5, 0.75]]))]

_EXP_ALONE = 80
"""Above this, exp(-x) and 1 are lost beside even exp(x / 2). Below it, exp(x) fits float32."""
_SQUARE_ALONE = 1e17
"""Above this, 1 is lost beside x. Below it, the square of x fits float32."""


def _with_sign_of(x: Expr, of_magnitude: Expr) -> Expr:
    return where(x < 0, -of_magnitude, where(x > 0, of_magnitude, x))


@family.elementwise(name="abs", dtypes=REALS)
def absolute(x: Expr) -> Expr:
    """|x|. The slope at 0 is 0."""
    return abs(x)


@family.elementwise(dtypes=REALS)
def neg(x: Expr) -> Expr:
    """-x."""
    return -x


@family.elementwise(dtypes=REALS, derivative=lambda x: 0)
def sign(x: Expr) -> Expr:
    """1 above 0, -1 below it, and otherwise x itself: 0 or NaN."""
    return where(x < 0, -1, where(x > 0, 1, x))


@family.elementwise(samples=_POSITIVE)
def reciprocal(x: Expr) -> Expr:
    """1 / x."""
    return 1 / x


@family.elementwise(derivative=f.exp)
def expm1(x: Expr) -> Expr:
    """exp(x) - 1, accurate near 0. A zero keeps its sign."""
    return where(x == 0, x, f.expm1(x))


@family.elementwise(derivative=lambda x: 1 / (1 + x), samples=_WITHIN_ONE)
def log1p(x: Expr) -> Expr:
    """log(1 + x), accurate near 0. A zero keeps its sign."""
    return where(x == 0, x, f.log1p(x))


def _sinh(x: Expr) -> Expr:
    is_far = abs(x) > _EXP_ALONE
    e = f.expm1(where(is_far, abs(x) / 2, abs(x)))
    return _with_sign_of(x, where(is_far, e / 2 * e, (e + e / (e + 1)) / 2))


def _cosh(x: Expr) -> Expr:
    is_far = abs(x) > _EXP_ALONE
    e = f.exp(where(is_far, abs(x) / 2, abs(x)))
    return where(is_far, e / 2 * e, (e + 1 / e) / 2)


@family.elementwise(derivative=lambda x: differentiated_as(_cosh(x), (f.exp(x) + f.exp(-x)) / 2))
def sinh(x: Expr) -> Expr:
    """The hyperbolic sine."""
    return _sinh(x)


@family.elementwise(derivative=lambda x: differentiated_as(_sinh(x), (f.exp(x) - f.exp(-x)) / 2))
def cosh(x: Expr) -> Expr:
    """The hyperbolic cosine."""
    return _cosh(x)


def _log1p_or_log_of_twice(near: Expr, x: Expr) -> Expr:
    """log(1 + near), where `near` tends to 2 x and would overflow."""
    is_far = x > _SQUARE_ALONE
    return f.log1p(where(is_far, x, near)) + where(is_far, math.log(2), 0)


@family.elementwise(
    derivative=lambda x: 1 / where(abs(x) > _SQUARE_ALONE, abs(x), f.sqrt(1 + x * x))
)
def asinh(x: Expr) -> Expr:
    """The inverse hyperbolic sine."""
    a = abs(x)
    return _with_sign_of(x, _log1p_or_log_of_twice(a + a * a / (1 + f.sqrt(1 + a * a)), a))


@family.elementwise(
    derivative=lambda x: 1 / f.sqrt(x - 1) / f.sqrt(x + 1),
    samples=[Sample(np.array([1.25, 2.0, 7.5, 300.0]))],
)
def acosh(x: Expr) -> Expr:
    """The inverse hyperbolic cosine, for x of 1 or more."""
    return _log1p_or_log_of_twice(x - 1 + f.sqrt(x - 1) * f.sqrt(x + 1), x)


@family.elementwise(derivative=lambda x: 1 / (1 - x) / (1 + x), samples=_WITHIN_ONE)
def atanh(x: Expr) -> Expr:
    """The inverse hyperbolic tangent, for x from -1 to 1."""
    a = abs(x)
    return _with_sign_of(x, f.log1p(2 * (a / (1 - a))) / 2)


for function, (doc, samples) in {
    f.sqrt: ("The square root.", _POSITIVE),
    f.exp: ("e to the power x.", _ANY),
    f.log: ("The natural logarithm.", _POSITIVE),
    f.erf: ("The error function.", _ANY),
    f.sin: ("The sine of an angle in radians.", _ANY),
    f.cos: ("The cosine of an angle in radians.", _ANY),
    f.tan: ("The tangent of an angle in radians.", _WITHIN_ONE),
    f.asin: ("The inverse sine, from -pi/2 to pi/2, for x from -1 to 1.", _WITHIN_ONE),
    f.acos: ("The inverse cosine, from 0 to pi, for x from -1 to 1.", _WITHIN_ONE),
    f.atan: ("The inverse tangent, from -pi/2 to pi/2.", _ANY),
    f.floor: ("The largest whole number that is not above x. Its slope is 0.", _ANY),
    f.ceil: ("The smallest whole number that is not below x. Its slope is 0.", _ANY),
    f.rint: ("The nearest whole number, or the even one at a tie. Its slope is 0.", _ANY),
}.items():
    family.elementwise(function, doc=doc, samples=samples)
