"""The functions of one array that are not formulas."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opsreg.core.dtypes import Array

from ..support import in_float64, portable, widened

_SLOPES: dict[str, Callable[[Any, Array], Array]] = {
    "sin": lambda xp, x: xp.cos(x),
    "cos": lambda xp, x: -xp.sin(x),
    "tan": lambda xp, x: 1 / xp.cos(x) ** 2,
    "asin": lambda xp, x: 1 / xp.sqrt((1 - x) * (1 + x)),
    "acos": lambda xp, x: -1 / xp.sqrt((1 - x) * (1 + x)),
    "atan": lambda xp, x: (1 / xp.hypot(x, 1.0)) ** 2,
}
_STEPS = ("floor", "ceil", "rint")


def _forward(function: str, xp: Any, x: Array) -> Array:
    return getattr(xp, function)(widened(x))


def _backward(op: str, xp: Any, x: Array, g: Array) -> Array:
    return _SLOPES[op](xp, in_float64(x)) * in_float64(g)


for op in (*_SLOPES, *_STEPS):
    portable(op)(partial(_forward, f"arc{op[1:]}" if op.startswith("a") else op))

for op in _SLOPES:
    portable(f"{op}_bp")(partial(_backward, op))


@portable(*(f"{op}_bp" for op in _STEPS))
def flat(xp: Any, x: Array, g: Array) -> Array:
    return xp.zeros_like(x)
