"""Bounds on an expression's value, which let an approximation skip cases that cannot arise."""

import math
from typing import NamedTuple

from opsreg.formula.expr import Expr, evaluate


class Bounds(NamedTuple):
    """The value is NaN or lies between these, give or take rounding."""

    low: float = -math.inf
    high: float = math.inf


def bounds_of(expr: Expr) -> Bounds:
    return evaluate([expr], _step)[0]


def _step(expr: Expr, args: list[Bounds]) -> Bounds:
    match expr.kind, args:
        case "constant", _:
            return Bounds(expr.value, expr.value)
        case "negative", [(low, high)]:
            return Bounds(-high, -low)
        case "absolute", [(low, high)]:
            return Bounds(0, max(-low, high))
        case "exp", [(_, high)] if high <= 0:
            return Bounds(0, 1)
        case "multiply", [a, b]:
            return _product(a, b, is_square=expr.args[0] is expr.args[1])
        case "where", [_, if_true, if_false]:
            return _selection(expr, if_true, if_false)
        case _:
            return Bounds()


def _product(a: Bounds, b: Bounds, is_square: bool) -> Bounds:
    corners = [m * n if m and n else 0 for m in a for n in b]
    return Bounds(0 if is_square else min(corners), max(corners))


def _selection(expr: Expr, a: Bounds, b: Bounds) -> Bounds:
    condition, if_true, if_false = expr.args
    if condition.kind == "less":
        smaller, larger = condition.args
        if smaller is if_true and larger is if_false:
            return Bounds(min(a.low, b.low), min(a.high, b.high))
        if smaller is if_false and larger is if_true:
            return Bounds(max(a.low, b.low), max(a.high, b.high))
    return Bounds(min(a.low, b.low), max(a.high, b.high))
