"""What an elementwise op may use, beside `+ - * / // % **`, comparisons, `& | ^ ~` and `abs`."""

from collections.abc import Callable
from typing import Any

from opsreg.core.dtypes import NUMBERS, as_dtype
from opsreg.core.errors import Mismatch
from opsreg.formula.expr import Expr, Operand, apply, as_number

__all__ = [
    "Expr",
    "acos",
    "asin",
    "atan",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "cast",
    "ceil",
    "clip",
    "cos",
    "erf",
    "exp",
    "expm1",
    "floor",
    "fmod",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "normal_cdf",
    "pow",
    "rint",
    "sigmoid",
    "sin",
    "sqrt",
    "tan",
    "tanh",
    "trunc",
    "where",
]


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


def _unary(name: str, kind: str = "", doc: str | None = None) -> Callable[[Operand], Expr]:
    """The function for a primitive, whose `kind` is given if NumPy has another name for it."""

    def function(x: Operand) -> Expr:
        return apply(kind or name, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


sqrt = _unary("sqrt")
exp = _unary("exp")
expm1 = _unary("expm1", doc="exp(x) - 1, accurate near 0.")
log = _unary("log")
log1p = _unary("log1p", doc="log(1 + x), accurate near 0.")
tanh = _unary("tanh")
sigmoid = _unary("sigmoid", doc="1 / (1 + exp(-x)), accurate in both tails.")
erf = _unary("erf")
normal_cdf = _unary("normal_cdf", doc="(1 + erf(x / sqrt(2))) / 2, accurate in the lower tail.")
sin = _unary("sin")
cos = _unary("cos")
tan = _unary("tan")
asin = _unary("asin", "arcsin")
acos = _unary("acos", "arccos")
atan = _unary("atan", "arctan")
floor = _unary("floor")
ceil = _unary("ceil")
trunc = _unary("trunc")
rint = _unary("rint", doc="The nearest whole number, or the even one at a tie.")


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
