"""Angles and powers as arithmetic that vectorises. See `approximations` for the primitives."""

import math

from opsreg.core.dtypes import FLOAT32, FLOAT64
from opsreg.formula import cast, clip, floor, rint, sqrt, where
from opsreg.formula.expr import Expr, apply

from .approximations import Approximations, fitted, fma, horner, signed_like
from .bounds import Bounds

# Pi in three parts, each as much of the rest as the dtype holds.
_PI_PARTS = {
    True: (3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15),
    False: (3.141592653589793, 1.2246467991473532e-16, -2.9947698097183397e-33),
}
_REDUCIBLE = {True: 2.0**16, False: 2.0**30}
"""Up to here those parts leave an angle's remainder all its digits."""


def _sine_remainder(square: float) -> float:
    return (math.sin(math.sqrt(square)) / math.sqrt(square) - 1) / square


def _wave(x: Expr, function: str, single: bool) -> Expr:
    """The sine or cosine: plus or minus the sine of what whole or half multiples of pi leave."""
    whole = rint(x * (1 / math.pi)) if function == "sin" else floor(x * (1 / math.pi)) + 1
    turns, r = whole if function == "sin" else whole - 0.5, x
    for part in _PI_PARTS[single]:
        r = fma(turns, -part, r)
    if single:
        series = fitted(_sine_remainder, 0, 1.6**2, 4, abs)
    else:
        series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 12)]
    sine = fma(r * (r * r), horner(r * r, series), r)
    near = where(floor(whole * 0.5) == whole * 0.5, sine, -sine)
    near = where(x == 0, x, near) if function == "sin" else near
    return apply("or_library", abs(x) > _REDUCIBLE[single], x, near, value=function)


def _angle(rise: Expr, run: Expr) -> Expr:
    """arctan(rise / run) in float64, for sides of 0 or more, to somewhat better than float32."""
    is_steep, is_flat = rise * (math.sqrt(2) - 1) > run, rise < run * (math.sqrt(2) - 1)
    numerator = where(is_steep, -run, where(is_flat, rise, rise - run))
    t = numerator / where(is_steep, rise, where(is_flat, run, rise + run))
    series = [(-1) ** k / (2 * k + 1) for k in range(1, 10)]
    start = where(is_steep, math.pi / 2, where(is_flat, 0, math.pi / 4))
    return fma(t * (t * t), horner(t * t, series), t) + start


def _power(x: Expr, y: Expr) -> Expr:
    """Of float32 numbers. The logarithm's error grows by up to 2**7 on its way to the result."""
    wide = Approximations(FLOAT64, wanted_digits=36)
    size = wide.exp(clip(y * wide.log_of_normal(abs(x)), -110, 90), Bounds(-110, 90))
    size = where((y == 0) | (abs(x) == 1) & ((x == 1) | (y == y)), 1, size)
    is_whole = floor(y) == y
    signed = where(is_whole & (floor(y * 0.5) != y * 0.5), signed_like(x, size), size)
    return where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)


def _in_float64(kind: str, x: Expr, *others: Expr) -> Expr:
    match kind:
        case "tan":
            return _wave(x, "sin", single=False) / _wave(x, "cos", single=False)
        case "arctan":
            return signed_like(x, _angle(abs(x), cast(1, FLOAT64)))
        case "arcsin":
            return signed_like(x, _angle(abs(x), sqrt((1 - x) * (1 + x))))
        case "arccos":
            return 2 * _angle(sqrt(1 - x), sqrt(1 + x))
    return _power(x, *others)


def approximated(expr: Expr, args: list[Expr]) -> Expr:
    """Those that take several steps use float64 for float32, and the maths library for float64."""
    single = expr.dtype == FLOAT32
    if expr.kind in ("sin", "cos"):
        return _wave(args[0], expr.kind, single)
    if not single:
        return expr.with_args(args)
    return cast(_in_float64(expr.kind, *(cast(arg, FLOAT64) for arg in args)), FLOAT32)
