"""Gives each step of an expression its dtype.

A constant has none of its own, and takes that of the operand beside it. Afterwards all the numbers
that a step takes have one dtype, so no backend needs rules of promotion.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opsreg.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    UNSIGNED,
    Array,
    DType,
    as_dtype,
    compute_dtype,
    promote,
)
from opsreg.core.errors import OpError
from opsreg.formula import fmod, rint, where
from opsreg.formula.expr import (
    CASTS,
    FOR_FLOATS,
    INDEXED,
    REDUCTIONS,
    ROUNDINGS,
    Expr,
    apply,
    condition_count,
    constant,
    evaluate,
    node,
    walk,
)

_BYTE = as_dtype("uint8")
_SMALLEST_NORMAL = 2.0**-126
_RANGE_TEST = "range_test"
"""The `value` of a "where" that picks a float32 if that is in range, and else a float64."""


@lru_cache(maxsize=4096)
def typed(roots: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """The expressions with dtypes, from those of their inputs. Typed steps stay as they are."""
    return evaluate(roots, _step)


def number_in(value: float, dtype: DType) -> Array:
    """A constant as a 0-d array. A float may overflow, and an integer wraps around."""
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return np.array(value).astype(dtype)
    return np.array(int(value) % 2**64, np.uint64).astype(dtype)


def is_typed(roots: Sequence[Expr]) -> bool:
    return all(step.dtype is not None for step in walk(roots))


def _step(expr: Expr, args: list[Expr]) -> Expr:
    match expr.kind, args:
        case _, []:
            return expr
        case "result", [x]:
            return _result(x)
        case "cast", [x] if expr.value == FLOAT32 and _has_more_range(x):
            return node("cast", (x.args[0] if _is_narrowed(x) else x,), FLOAT32, FLOAT32)
        case "cast" | "convert", [x]:
            return in_dtype(x, expr.value, expr.kind)
        case "cast_like", [x, like]:
            return in_dtype(x, like.dtype)
        case "widen", [x]:
            return _widened(x)
        case "not_equal", [x, zero] if zero.is_constant(0):
            return in_dtype(x, BOOL)
        case kind, [x] if kind in REDUCTIONS:
            return _reduction(expr, x)
        case kind, _ if kind in INDEXED:
            return _indexed(expr, args)
    return _operation(expr, args)


def _indexed(expr: Expr, args: list[Expr]) -> Expr:
    if expr.kind != "fold" or expr.value == "each":
        return expr.with_args(args)
    term = in_dtype(args[1], compute_dtype(args[1].dtype))
    return node("fold", (args[0], term), expr.value, term.dtype)


def _operation(expr: Expr, args: Sequence[Expr]) -> Expr:
    split = condition_count(expr.kind)
    conditions, numbers = args[:split], args[split:]
    dtype = _common_dtype(expr, numbers)
    if dtype is None:
        return node(expr.kind, tuple(args), expr.value)
    if _may_stay_wide(args) and dtype == FLOAT32:
        if expr.kind == "log":  # near 1 it needs all the digits of a sum
            numbers = list(map(_unmarked, numbers))
        wide = _operation(expr, [*conditions, *(in_dtype(x, FLOAT64, "convert") for x in numbers)])
        return wide if expr.is_condition else in_dtype(wide, dtype, "convert")
    numbers = [in_dtype(x, dtype, "convert") for x in numbers]
    if dtype not in FLOATS and expr.kind in ROUNDINGS:
        return numbers[0]
    if dtype in FLOATS and expr.kind in _FLOAT_DIVISIONS:
        return typed((_FLOAT_DIVISIONS[expr.kind](*numbers),))[0]
    if dtype in FLOATS and expr.kind.startswith("bitwise"):
        raise OpError(f"{expr.kind} takes integers, got {dtype}")
    result = BOOL if expr.is_condition else dtype
    return node(expr.kind, (*conditions, *numbers), expr.value, result)


def _common_dtype(expr: Expr, numbers: Sequence[Expr]) -> Any:
    """None if it is left to the step that uses the result."""
    known = [x.dtype for x in numbers if x.dtype is not None]
    if not known:
        return FLOAT64 if expr.is_condition else None
    dtype = compute_dtype(*known)
    if dtype not in FLOATS and (expr.kind in FOR_FLOATS or any(map(_has_fraction, numbers))):
        return FLOAT64
    return _BYTE if dtype == BOOL else dtype


def _has_fraction(x: Expr) -> bool:
    if x.dtype is not None:
        return False
    if x.kind == "constant":
        return bool(x.value % 1)
    return x.kind in FOR_FLOATS or any(map(_has_fraction, x.args))


def _may_stay_wide(args: Sequence[Expr]) -> bool:
    """Work on a sum is cheap until it is broadcast. Till then it stays in float64, and in range."""
    extent = frozenset[int]().union(*(x.extent for x in args))
    return any(_is_narrowed(_unmarked(x)) and x.reduces and x.extent == extent for x in args)


def _is_narrowed(x: Expr) -> bool:
    return x.kind == "convert" and x.dtype == FLOAT32 and x.args[0].dtype == FLOAT64


def _is_square(x: Expr) -> bool:
    return x.kind == "multiply" and x.args[0] is x.args[1] and x.dtype == FLOAT32


def _unmarked(x: Expr) -> Expr:
    return x.args[0] if x.kind == "result" else x


def _has_more_range(x: Expr) -> bool:
    """Whether a step that reads this float32 in float64 may see it beyond float32's range."""
    return x.kind == "result" or _is_narrowed(x) or _is_square(x)


def ways_to_read(x: Expr) -> set[Expr]:
    """The steps through which a marked float32 is seen: rounded, with more range, or whole."""
    if x.kind != "result":
        return {x}
    whole = {node("log", x.args[0].args, None, FLOAT64)} if _is_narrowed(x.args[0]) else set()
    return {x, _widened(x), *whole}


def _result(x: Expr) -> Expr:
    """The mark stays only on sums and squares, whose range is worth keeping."""
    if _is_narrowed(x) and not x.reduces:
        return node("cast", x.args, FLOAT32, FLOAT32)
    return node("result", (x,), None, FLOAT32) if _is_narrowed(x) or _is_square(x) else x


def in_dtype(x: Expr, dtype: DType, kind: str = "cast") -> Expr:
    """A typed expression in another dtype."""
    if x.dtype is not None and x.dtype == dtype:
        return x
    if dtype == BOOL:
        return _as_bool(x)
    if x.dtype is None:
        own = compute_dtype(dtype) if dtype in FLOATS or not _has_fraction(x) else FLOAT64
        return in_dtype(_settled(x, own), dtype, kind)
    if dtype == FLOAT64 and _is_narrowed(x):
        return x.args[0]
    if dtype == FLOAT64 and x.kind == "result" and _is_narrowed(x.args[0]):
        return _widened(x)
    return node(kind, (x,), dtype, dtype)


def _as_bool(x: Expr) -> Expr:
    if x.kind == "where" and x.args[1].is_constant(1) and x.args[2].is_constant(0):
        return x.args[0]
    if x.kind in CASTS and x.args[0].dtype == BOOL:
        return x.args[0]
    return _operation(node("not_equal"), [x, constant(0)])


def _settled(x: Expr, dtype: DType) -> Expr:
    """An expression of constants, or of choices between them, in the dtype that its user wants."""
    if x.kind == "constant":
        return constant(x.value, dtype)
    split = condition_count(x.kind)
    return _operation(x, [*x.args[:split], *(_settled(arg, dtype) for arg in x.args[split:])])


def wide_dtype(dtype: Any) -> DType:
    """The dtype that sums and products of this one are accumulated in."""
    if dtype is None or dtype in FLOATS:
        return FLOAT64
    if dtype.kind == "c":
        return as_dtype("complex128")
    return as_dtype("uint64") if dtype in UNSIGNED else INT64


def _widened(x: Expr) -> Expr:
    """A typed expression in 64 bits. A square is widened before it is taken."""
    if x.kind == "result":
        return _with_float32_digits(x.args[0])
    if _is_square(x):
        return _operation(x, [_widened(x.args[0])] * 2)
    return in_dtype(x, wide_dtype(x.dtype), "convert")


def _with_float32_digits(x: Expr) -> Expr:
    """x in float64, but rounded wherever float32 holds it, so that equal values still cancel."""
    rounded = x if _is_square(x) else node("cast", x.args, FLOAT32, FLOAT32)
    as_double = node("convert", (rounded,), FLOAT64, FLOAT64)
    size = x if _is_square(x) else _operation(node("absolute"), [rounded])
    not_tiny = _operation(node("less_equal"), [constant(_SMALLEST_NORMAL), size])
    is_finite = _operation(node("less"), [size, constant(math.inf)])
    is_normal = _operation(node("logical_and"), [not_tiny, is_finite])
    return node("where", (is_normal, as_double, _widened(x)), _RANGE_TEST, FLOAT64)


def without_range_test(expr: Expr) -> Expr | None:
    """`_with_float32_digits` without its test. It is the same unless a step over- or underflows."""
    is_test = expr.kind == "where" and expr.value == _RANGE_TEST
    return expr.args[1] if is_test and "input" in expr.kinds else None


def _reduction(expr: Expr, term: Expr) -> Expr:
    term = in_dtype(term, _common_dtype(expr, [term]) or FLOAT32, "convert")
    dtype = wide_dtype(term.dtype) if expr.kind in ("sum", "prod") else term.dtype
    if expr.kind != "sum" or term.dtype != FLOAT32 or not expr.value:
        term = in_dtype(term, dtype, "convert")
    return node(expr.kind, (term,), expr.value, dtype) if expr.value else term


def _remainder(x: Expr, y: Expr) -> Expr:
    rest = fmod(x, y)
    return apply("copysign", where((rest != 0) & ((rest < 0) ^ (y < 0)), rest + y, rest), y)


def _floor_divide(x: Expr, y: Expr) -> Expr:
    """Rounding x / y itself could land on the wrong side of a whole number."""
    rest = fmod(x, y)
    whole = rint((x - rest) / y) - ((rest != 0) & ((rest < 0) ^ (y < 0)))
    return where(y == 0, x / y, whole)


_FLOAT_DIVISIONS = {"remainder": _remainder, "floor_divide": _floor_divide}


def result_dtypes(roots: Sequence[Expr], promoted: DType) -> list[DType]:
    """The dtypes of a traced formula's outputs: that of its inputs, unless a cast gives another."""

    def step(expr: Expr, dtypes: list[Any]) -> Any:
        if expr.kind in ("cast", "input"):
            return promoted if expr.kind == "input" else expr.value
        known = [dtype for dtype in dtypes if dtype is not None]
        if expr.is_condition or not known:
            return None
        dtype = promote(*known)
        is_fraction = expr.kind in FOR_FLOATS or any(
            x.kind == "constant" and _has_fraction(x) for x in expr.args
        )
        return FLOAT64 if is_fraction and dtype not in FLOATS and "cast" in expr.kinds else dtype

    return [promoted if dtype is None else dtype for dtype in evaluate(roots, step)]
