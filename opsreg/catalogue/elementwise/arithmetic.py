"""Arithmetic on arrays that broadcast together. Integers stay exact, and wrap on overflow."""

import math
from typing import Any

import numpy as np

from opsreg import formula as f
from opsreg.core.dtypes import FLOATS, REALS
from opsreg.core.kernel import Call
from opsreg.core.rules import broadcast_shapes
from opsreg.declaring import Attribute, Family, Output, Sample, TensorSpec
from opsreg.formula.derivative import differentiated_as
from opsreg.formula.expr import Expr

family = Family("arithmetic")

PAIRS = [Sample((2, 3), (2, 3)), Sample((4, 1, 3), (2, 1)), Sample((), (5,))]
"""Samples for any op of two inputs that broadcast."""
_DIVISIONS = [
    Sample((2, 3), np.array([[3.0, 1.5, 7.0], [2.0, 5.0, 1.0]])),
    Sample((4, 1, 3), np.array([[2.5], [3.0]])),
    Sample((), np.array([2.0, 3.0, 11.0])),
]


def _gives_floats(call: Call) -> bool:
    """Integers have kernels of their own, which check their divisors."""
    return call.outputs[0].dtype in FLOATS


@family.elementwise(dtypes=REALS, samples=PAIRS)
def add(x: Expr, y: Expr) -> Expr:
    """x + y."""
    return x + y


@family.elementwise(dtypes=REALS, samples=PAIRS, synonyms=["sub"])
def subtract(x: Expr, y: Expr) -> Expr:
    """x - y."""
    return x - y


@family.elementwise(dtypes=REALS, samples=PAIRS, synonyms=["mul"])
def multiply(x: Expr, y: Expr) -> Expr:
    """x * y."""
    return x * y


@family.elementwise(dtypes=REALS, samples=_DIVISIONS, synonyms=["div"], covers=_gives_floats)
def divide(x: Expr, y: Expr) -> Expr:
    """x / y. A quotient of integers is rounded towards 0, and their divisor must not be 0."""
    return x / y


@family.define(name="_true_divide", dtypes=REALS, outputs=["z"])
def true_divide(x: Any, y: Any) -> Any:
    """The operator `/` on values whose dtypes are known only when the graph runs."""
    return x / y


@family.elementwise(dtypes=REALS, samples=PAIRS)
def maximum(x: Expr, y: Expr) -> Expr:
    """The larger of x and y, or NaN if either is. At a tie the gradient goes to x."""
    return f.maximum(x, y)


@family.elementwise(dtypes=REALS, samples=PAIRS)
def minimum(x: Expr, y: Expr) -> Expr:
    """The smaller of x and y, or NaN if either is. At a tie the gradient goes to x."""
    return f.minimum(x, y)


@family.elementwise(
    dtypes=REALS,
    samples=[Sample((3, 7), np.array(0.25), np.array(1.5)), Sample((2, 3, 4), (3, 1), (4,))],
)
def clip(x: Expr, low: Expr, high: Expr) -> Expr:
    """min(max(x, low), high), so `high` wins where the bounds cross. The slope at a bound is 1."""
    return f.clip(x, low, high)


_PAIR_IN_Z: Any = {"dtypes": REALS, "outputs": [Output("z", REALS)]}


@family.elementwise(samples=_DIVISIONS, covers=_gives_floats, **_PAIR_IN_Z)
def floormod(x: Expr, y: Expr) -> Expr:
    """x - floor(x / y) * y, exactly: it has the sign of y, as with Python's %.

    An integer divisor of 0 is an error.
    """
    return x % y


@family.elementwise(samples=_DIVISIONS, covers=_gives_floats, **_PAIR_IN_Z)
def fmod(x: Expr, y: Expr) -> Expr:
    """x - trunc(x / y) * y, exactly: it has the sign of x, as in C.

    An integer divisor of 0 is an error.
    """
    return f.fmod(x, y)


@family.elementwise(
    name="pow",
    dtype_of={"z": "x"},
    infer=lambda x, y: TensorSpec(broadcast_shapes(x.shape, y.shape), x.dtype),
    covers=lambda call: all(spec.dtype in FLOATS for spec in call.inputs),
    samples=[
        Sample(np.array([[1.5, 2.0, 3.25], [1.0, 4.0, 2.5]]), (2, 3)),
        Sample(np.array([[1.25], [3.0]]), (4, 1, 3)),
        Sample((2, 3), np.array([0, 2, 3])),
    ],
    **_PAIR_IN_Z,
)
def power(x: Expr, y: Expr) -> Expr:
    """x to the power y, in the dtype of x.

    An integer result is rounded towards 0, so 2 to the power -1 is 0. With two integers, 0 to a
    negative power is an error.
    """
    return f.pow(x, y)


LARGEST_NUMERATOR = 8
"""Each multiplication rounds, so higher powers are left to `pow`."""


def as_small_fraction(exponent: float) -> dict[str, int] | None:
    """The attributes with which `rational_pow` gives this power, if it can."""
    for denominator in (1, 2):
        numerator = exponent * denominator
        if numerator.is_integer() and abs(numerator) <= LARGEST_NUMERATOR:
            return {"numerator": int(numerator), "denominator": denominator}
    return None


def _rational_power(x: Expr, numerator: int, denominator: int) -> Expr:
    if numerator % denominator == 0:
        numerator //= denominator
    else:
        # Unlike a square root, a power of -0 is 0 and one of minus infinity is infinity.
        x = f.where(x == -math.inf, math.inf, abs(f.sqrt(x)))
    return x**numerator if numerator >= 0 else (1 / x) ** -numerator


def _rational_power_slope(x: Expr, numerator: int, denominator: int) -> Expr | float:
    if numerator == 0:
        return 0
    power = _rational_power(x, numerator - denominator, denominator)
    if numerator % denominator:  # a root's slope is infinite at 0, where its power's need not be
        power = differentiated_as(power, f.pow(x, numerator / denominator - 1))
    return numerator / denominator * power


@family.elementwise(
    attributes=[
        Attribute("numerator", "int", 2, range=f"[{-LARGEST_NUMERATOR}, {LARGEST_NUMERATOR}]"),
        Attribute("denominator", "int", 1, choices=[1, 2]),
    ],
    derivative=_rational_power_slope,
    is_continuous=True,
    samples=[
        Sample((2, 5)),
        Sample((7,), numerator=3),
        Sample((3,), numerator=0),
        Sample(np.array([-2.5, 0.75, 3.0]), numerator=-2),
        Sample(np.array([0.25, 2.0, 9.5]), numerator=1, denominator=2),
        Sample(np.array([0.25, 2.0, 9.5]), numerator=-3, denominator=2),
    ],
)
def rational_pow(x: Expr, *, numerator: int, denominator: int) -> Expr:
    """x to a small whole or half power, by multiplication: quicker than `pow`, and it fuses."""
    return _rational_power(x, numerator, denominator)
