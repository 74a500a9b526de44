"""The functions that a formula may use, beside Python's operators and `abs`."""

from typing import Any

from opsreg.core.dtypes import NUMBERS, as_dtype
from opsreg.core.errors import Mismatch
from opsreg.formula.expr import Expr, Operand, apply, as_number


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Select by a condition. The derivative is that of the selected side, at a kink too."""
    return apply("where", condition, if_true, if_false)


def maximum(a: Operand, b: Operand) -> Expr:
    """The larger operand, or NaN if either is. At a tie the derivative is `a`'s."""
    a, b = as_number(a), as_number(b)
    return where(_or_nan(a < b, b), b, a)


def minimum(a: Operand, b: Operand) -> Expr:
    """The smaller operand, or NaN if either is. At a tie the derivative is `a`'s."""
    a, b = as_number(a), as_number(b)
    return where(_or_nan(b < a, b), b, a)


def _or_nan(condition: Expr, operand: Expr) -> Expr:
    # An attribute is never NaN, and the plain comparison compiles to one instruction.
    is_data = "input" in operand.kinds or "load" in operand.kinds
    return condition | (operand != operand) if is_data else condition


def clip(x: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def sqrt(x: Operand) -> Expr:
    return apply("sqrt", x)


def exp(x: Operand) -> Expr:
    return apply("exp", x)


def expm1(x: Operand) -> Expr:
    """exp(x) - 1, accurate near 0."""
    return apply("expm1", x)


def log(x: Operand) -> Expr:
    return apply("log", x)


def log1p(x: Operand) -> Expr:
    """log(1 + x), accurate near 0."""
    return apply("log1p", x)


def tanh(x: Operand) -> Expr:
    return apply("tanh", x)


def sigmoid(x: Operand) -> Expr:
    """1 / (1 + exp(-x)), accurate in both tails."""
    return apply("sigmoid", x)


def erf(x: Operand) -> Expr:
    return apply("erf", x)


def normal_cdf(x: Operand) -> Expr:
    """(1 + erf(x / sqrt(2))) / 2, accurate in the lower tail."""
    return apply("normal_cdf", x)


def sin(x: Operand) -> Expr:
    return apply("sin", x)


def cos(x: Operand) -> Expr:
    return apply("cos", x)


def tan(x: Operand) -> Expr:
    return apply("tan", x)


def asin(x: Operand) -> Expr:
    return apply("arcsin", x)


def acos(x: Operand) -> Expr:
    return apply("arccos", x)


def atan(x: Operand) -> Expr:
    return apply("arctan", x)


def floor(x: Operand) -> Expr:
    return apply("floor", x)


def ceil(x: Operand) -> Expr:
    return apply("ceil", x)


def trunc(x: Operand) -> Expr:
    return apply("trunc", x)


def rint(x: Operand) -> Expr:
    """The nearest whole number, or the even one at a tie."""
    return apply("rint", x)


def pow(x: Operand, y: Operand) -> Expr:
    """x to any power, as in C. `x ** n` multiplies instead where n is a whole constant."""
    return apply("power", x, y)


def fmod(x: Operand, y: Operand) -> Expr:
    """The remainder with the sign of x. That of `x % y` has the sign of y."""
    return apply("fmod", x, y)


def bitwise_and(x: Operand, y: Operand) -> Expr:
    return apply("bitwise_and", x, y)


def bitwise_or(x: Operand, y: Operand) -> Expr:
    return apply("bitwise_or", x, y)


def bitwise_xor(x: Operand, y: Operand) -> Expr:
    return apply("bitwise_xor", x, y)


def cast(x: Operand, dtype: Any) -> Expr:
    """x in a float or integer dtype or as a bool, converted as by the op `cast`."""
    if (dtype := as_dtype(dtype)) not in NUMBERS:
        raise Mismatch("dtype", f"one of {NUMBERS}", dtype)
    return apply("cast", x, value=dtype)
