"""Derivatives of expressions.

They are taken forwards. Going backwards would multiply the side of a `where` that was not
selected by 0, which gives NaN wherever that side overflows.
"""

import math
from collections.abc import Callable
from functools import reduce

from opsreg.core.dtypes import FLOATS
from opsreg.formula import cos, exp, floor, log, pow, rint, sigmoid, sin, sqrt, where
from opsreg.formula.expr import ROUNDINGS, Expr, apply, constant, evaluate

_ZERO, _ONE = constant(0), constant(1)
_SQUARE_ALONE = 1e17
"""Above this, 1 is lost beside x. Below it, the square of x fits float32."""


def differentiated_as(value: Expr, plain: Expr) -> Expr:
    """`value`, with the derivatives of an equal expression that lacks its kinks and branches."""
    return apply("with_slopes", value, plain, 1)


def _logistic_slope(x: Expr, e: Expr) -> Expr:
    """That of sigmoid(x), from e = exp(-abs(x))."""
    return differentiated_as(e / (1 + e * (2 + e)), sigmoid(x) * sigmoid(-x))


def _power_below(a: Expr, b: Expr, y: Expr) -> Expr:
    """a**(b - 1), from y = a**b. Rounding b - 1 costs digits, so it serves only where y cannot."""
    size = pow(abs(a), b - 1)
    # Rounding can also make b - 1 odd or even, so the sign comes from b. 1 / a shows that of -0.
    is_negative = (b - 2 * floor(b * 0.5) == 0) & (a + 1 / a < 0)
    is_lost = (abs(y) < 1e-30) | (abs(y) == math.inf)
    value = where(is_lost, where(is_negative, -size, size), y / a)
    return differentiated_as(value, pow(a, b - 1))


# The slope of y = f(x), in a form that does not cancel in the tails.
_SLOPES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "negative": lambda x, y: constant(-1),
    "absolute": lambda x, y: where(x < 0, -1, where(x > 0, 1, 0)),
    "sqrt": lambda x, y: 0.5 / y,
    "exp": lambda x, y: y,
    "expm1": lambda x, y: exp(x),
    "log": lambda x, y: 1 / x,
    "log1p": lambda x, y: 1 / (1 + x),
    "tanh": lambda x, y: 4 * _logistic_slope(2 * x, exp(-2 * abs(x))),
    "sigmoid": lambda x, y: _logistic_slope(x, exp(-abs(x))),
    "erf": lambda x, y: 2 / math.sqrt(math.pi) * exp(-(x * x)),
    "normal_cdf": lambda x, y: exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi)),
    "sin": lambda x, y: cos(x),
    "cos": lambda x, y: -sin(x),
    "tan": lambda x, y: 1 + y * y,
    "arcsin": lambda x, y: 1 / sqrt((1 - x) * (1 + x)),
    "arccos": lambda x, y: -1 / sqrt((1 - x) * (1 + x)),
    "arctan": lambda x, y: where(abs(x) > _SQUARE_ALONE, 1 / x / x, 1 / (1 + x * x)),
}
# The slopes of y = f(a, b) in a and in b.
_PAIRS: dict[str, Callable[[Expr, Expr, Expr], tuple[Expr, Expr]]] = {
    "multiply": lambda a, b, y: (b, a),
    # a**0 and 0**b are flat, though the formulas give 0 times infinity there.
    "power": lambda a, b, y: (
        where(b == 0, 0, b * _power_below(a, b, y)),
        where((a == 0) & (b >= 0), 0, y * log(a)),
    ),
    # Rounding a / b itself could land on the wrong side of a whole number.
    "fmod": lambda a, b, y: (_ONE, -rint((a - y) / b)),
    "remainder": lambda a, b, y: (_ONE, -rint((a - y) / b)),
}
_FLAT = (*ROUNDINGS, "floor_divide", "bitwise_and", "bitwise_or", "bitwise_xor")


def derivative(expr: Expr, variable: Expr) -> Expr:
    def step(y: Expr, slopes: list[Expr]) -> Expr:
        if y is variable:
            return _ONE
        if y.is_condition or y.kind in _FLAT or all(slope is _ZERO for slope in slopes):
            return _ZERO
        return _chain(y, slopes)

    return evaluate([expr], step)[0]


def _chain(y: Expr, slopes: list[Expr]) -> Expr:
    match y.kind, y.args, slopes:
        case "where", (condition, _, _), (_, if_true, if_false):
            return if_true if if_true is if_false else where(condition, if_true, if_false)
        case "add", _, (da, db):
            return _plus(da, db)
        case "subtract", _, (da, db):
            return _plus(da, scaled(db, constant(-1)))
        case kind, (a, b), (da, db) if kind in _PAIRS:
            return _plus(*map(scaled, (da, db), _PAIRS[kind](a, b, y)))
        case "cast", _, (da,):
            return da if y.value in FLOATS else _ZERO
        case "with_slopes", (_, *rest), (_, *inner):
            return reduce(_plus, map(scaled, inner[::2], rest[1::2]))
        case "times_upstream", (slope, g), (dslope, dg):
            return _plus(times_upstream(dslope, g), scaled(dg, slope))
        case "divide", (_, b), (da, db):
            return _plus(da, scaled(db, -y)) / b
        case "sqrt", _, (da,) if da.kind != "constant":
            # sqrt(x * x) has a kink at 0, where 0 times an infinite slope would be NaN.
            return where((da == 0) & (y == 0), 0, scaled(da, 0.5 / y))
        case _:
            return scaled(slopes[0], _SLOPES[y.kind](y.args[0], y))


def _plus(a: Expr, b: Expr) -> Expr:
    return b if a is _ZERO else a if b is _ZERO else a + b


def scaled(slope: Expr, factor: Expr) -> Expr:
    """`slope * factor`, where a flat piece stays exactly 0 even if the factor is infinite."""
    if slope.is_constant(0):
        return _ZERO
    if slope is _ONE or factor is _ONE:
        return factor if slope is _ONE else slope
    if slope.kind == "where" and _has_flat_piece(slope):
        condition, if_true, if_false = slope.args
        return where(condition, scaled(if_true, factor), scaled(if_false, factor))
    return slope * factor


def times_upstream(slope: Expr, g: Expr) -> Expr:
    """`slope * g`, where a g of exactly 0 gives 0 even if the slope is infinite or NaN.

    It is a step of its own until `without_marks`, since a `where` would be flat in g at 0.
    """
    return _ZERO if slope.is_constant(0) else apply("times_upstream", slope, g)


def without_marks(expr: Expr) -> Expr | None:
    """The plain arithmetic for a step that only `derivative` needs."""
    if expr.kind != "times_upstream":
        return expr.args[0] if expr.kind == "with_slopes" else None
    slope, g = expr.args
    product = scaled(slope, g)
    return product if _is_finite(slope) else where(g == 0, 0, product)


def _is_finite(slope: Expr) -> bool:
    if slope.kind != "where":
        return slope.kind == "constant" and math.isfinite(slope.value)
    return all(map(_is_finite, slope.args[1:]))


def _has_flat_piece(slope: Expr) -> bool:
    if slope.kind != "where":
        return slope.is_constant(0)
    return any(map(_has_flat_piece, slope.args[1:]))
