"""Evaluates a formula twice over: exactly, and as the interval that honest rounding stays in.

It shares no code with the kernels that are generated from formulas.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import attrs
import numpy as np
import scipy.special

from opsreg.conformance.references.precision import Precision
from opsreg.core.dtypes import Array, DType
from opsreg.formula.expr import COMPARISONS, LOGIC, Expr, evaluate, walk

# How far a step may stray, in units of eps. The allowance on inputs is what lets another
# arrangement of the arithmetic pass wherever the function itself is ill-conditioned.
_INPUT_ERROR, _ARITHMETIC_ERROR, _FUNCTION_ERROR = 2, 1, 2
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "sqrt")
_STEPS = ("floor", "ceil", "trunc", "rint", "floor_divide")
_JUMPS = (*_STEPS[:4], "fmod", "cast")
_EXACT = ("input", "negative", "absolute", "where", "fmod", *_STEPS, *COMPARISONS, *LOGIC)


def _in_float64(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "sigmoid": scipy.special.expit,
    "erf": _in_float64(scipy.special.erf),
    "normal_cdf": _in_float64(scipy.special.ndtr),
    "widen": np.asarray,
    "cast_like": lambda x, like: x.astype(like.dtype),
    "broadcast": lambda *xs: np.broadcast_arrays(*xs)[0],
}
_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "sum": np.add.reduce,
    "prod": np.multiply.reduce,
    "max": partial(np.maximum.reduce, initial=-np.inf),
    "min": partial(np.minimum.reduce, initial=np.inf),
    **dict.fromkeys(("fmax", "some"), partial(np.fmax.reduce, initial=-np.inf)),
}


def _primitive(expr: Expr) -> Callable[..., Array]:
    if expr.kind == "cast":
        return partial(_cast, expr.value)
    if expr.kind in _REDUCTIONS:
        return partial(_REDUCTIONS[expr.kind], axis=expr.value, keepdims=True)
    if expr.kind == "count":
        return lambda x: np.prod([x.shape[axis] for axis in expr.value], dtype=x.dtype)
    if expr.kind.startswith("bitwise"):
        bits = getattr(np, expr.kind)
        return lambda a, b: bits(a.astype(np.int64), b.astype(np.int64)).astype(a.dtype)
    return _FUNCTIONS.get(expr.kind) or getattr(np, expr.kind)


def _cast(dtype: DType, x: Array) -> Array:
    """The number that x becomes in a dtype, held in the dtype of x."""
    if dtype.kind not in "iu":
        return x.astype(np.float64).astype(dtype).astype(np.float64).astype(x.dtype)
    own, via = np.iinfo(dtype), np.iinfo(dtype if dtype.itemsize >= 4 else np.int32)
    whole = np.clip(np.trunc(np.where(np.isnan(x), 0, x)), via.min, via.max)
    return whole if dtype.itemsize >= 4 else (whole - own.min) % 2**own.bits + own.min


@attrs.frozen
class Leaves:
    """The values of a formula's inputs, which broadcast together, and of its float attributes."""

    inputs: Sequence[Array]
    scalars: Sequence[float]

    def value(self, leaf: Expr) -> Array:
        if leaf.kind == "input":
            return self.inputs[leaf.value]
        number = self.scalars[leaf.value] if leaf.kind == "attribute" else leaf.value
        return self.inputs[0].dtype.type(number)


def exact_values(expressions: Sequence[Expr], leaves: Leaves) -> tuple[Array, ...]:
    def step(expr: Expr, args: list[Array]) -> Array:
        return _primitive(expr)(*args) if args else leaves.value(expr)

    return evaluate(expressions, step)


class Interval(NamedTuple):
    """For a condition, `low` is whether it surely holds and `high` whether it may.

    An end that is NaN means that rounding can lead to anything.
    """

    value: Array
    low: Array
    high: Array


@attrs.define
class IntervalEvaluator:
    leaves: Leaves
    precision: Precision
    either_side: bool
    """Whether both sides of a kink are right at the kink itself."""
    undecided: Any = False
    """Where some comparison could go either way."""

    def evaluate(self, expressions: Sequence[Expr]) -> tuple[Interval, ...]:
        return evaluate(expressions, self._step)

    def _step(self, expr: Expr, args: list[Interval]) -> Interval:
        if not args:
            value = self.leaves.value(expr)
            error = _INPUT_ERROR if expr.kind == "input" else _ARITHMETIC_ERROR
            return self._widened(Interval(value, value, value), error)
        value = _primitive(expr)(*(arg.value for arg in args))
        if expr.kind in COMPARISONS:
            return self._compared(expr, value, *args)
        if expr.kind == "where":
            return _selected(value, *args)
        if expr.kind in _JUMPS and all(map(self._is_exact, expr.args)):
            return Interval(value, value, value)  # nothing was rounded on the way to the jump
        hull = _hull(expr, value, args)
        error = _ARITHMETIC_ERROR if expr.kind in _ARITHMETIC else _FUNCTION_ERROR
        return hull if expr.kind in _EXACT else self._widened(hull, error)

    def _widened(self, interval: Interval, error: float) -> Interval:
        value, low, high = interval
        return Interval(value, -self._raised(-low, error), self._raised(high, error))

    def _raised(self, end: Array, error: float) -> Array:
        """An upper end after rounding, which may also underflow or overflow."""
        eps, tiny, largest = self.precision
        end = end * (1 + np.sign(end) * (error * eps))
        end = np.where(abs(end) < tiny, np.where(end > 0, end + tiny * eps, 0), end)
        return np.where(end > largest, np.inf, end)

    def _compared(self, expr: Expr, value: Array, a: Interval, b: Interval) -> Interval:
        if expr.args[0] is expr.args[1] or (self._is_exact(expr) and not self.either_side):
            return Interval(value, value, value)
        apart = (a.high < b.low) | (b.high < a.low) | np.isnan(a.value) | np.isnan(b.value)
        self.undecided = self.undecided | ~apart
        return Interval(value, value & apart, value | ~apart)

    def _is_exact(self, expr: Expr) -> bool:
        """Whether nothing is rounded on the way to this step."""

        def is_exact(step: Expr) -> bool:
            if step.kind not in ("constant", "attribute"):
                return step.kind in _EXACT
            number = self.leaves.value(step)
            return bool(np.isinf(number) or number % self.precision.ulp(number) == 0)

        return all(map(is_exact, walk([expr])))


def _hull(expr: Expr, value: Array, args: Sequence[Interval]) -> Interval:
    """Between turns and poles a primitive is monotonic, with extremes at its arguments' ends."""
    kind, function = expr.kind, _primitive(expr)
    corners = [function(*ends) for ends in itertools.product(*(arg[1:] for arg in args))]
    low, high = reduce(np.minimum, corners, value), reduce(np.maximum, corners, value)
    if kind in ("divide", "absolute"):
        last = args[-1]
        spans_zero = (last.low <= 0) & (last.high >= 0) & (last.low != last.high)
        low = np.where(spans_zero, np.nan if kind == "divide" else 0, low)
    if kind in ("sin", "cos"):
        crest = np.pi / 2 if kind == "sin" else 0
        high = np.where(_passes(args[0], crest, 2 * np.pi), 1, high)
        low = np.where(_passes(args[0], crest + np.pi, 2 * np.pi), -1, low)
    if kind == "tan":
        low = np.where(_passes(args[0], np.pi / 2, np.pi), np.nan, low)
    if kind in ("fmod", "remainder"):
        quotients = [a / b for a in args[0][1:] for b in args[1][1:]]
        wraps = np.floor(reduce(np.minimum, quotients)) != np.floor(reduce(np.maximum, quotients))
        low = np.where(wraps, -abs(args[1].value), low)
        high = np.where(wraps, abs(args[1].value), high)
    if kind == "power":  # a negative base has a power only while the exponent is exactly whole
        exact = [function(end, args[1].value) for end in args[0][1:]]
        low = np.where(args[0].value < 0, reduce(np.minimum, exact, value), low)
        high = np.where(args[0].value < 0, reduce(np.maximum, exact, value), high)
    return Interval(value, low, high)


def _passes(x: Interval, point: float, period: float) -> Array:
    """Whether an interval holds `point`, give or take whole periods."""
    return np.floor((x.low - point) / period) != np.floor((x.high - point) / period)


def _selected(value: Array, condition: Interval, a: Interval, b: Interval) -> Interval:
    def end(of_a: Array, of_b: Array, outer: np.ufunc) -> Array:
        return np.where(condition.low, of_a, np.where(condition.high, outer(of_a, of_b), of_b))

    return Interval(value, end(a.low, b.low, np.minimum), end(a.high, b.high, np.maximum))


def kinks(expressions: Sequence[Expr], arity: int, scalars: Sequence[float]) -> list[float]:
    """The values at which a comparison changes, when every input takes that value."""
    grid = np.concatenate([-np.geomspace(1e5, 1e-3, 200), [0], np.geomspace(1e-3, 1e5, 200)])
    leaves = Leaves([grid] * arity, scalars)
    found = {0.0}
    for comparison in (step for step in walk(expressions) if step.kind in COMPARISONS):
        a, b = exact_values(comparison.args, leaves)
        # A side that is a plain number gives the kink to the last bit.
        found.update(sign * float(side) for side in (a, b) if not side.ndim for sign in (1, -1))
        gap = np.broadcast_to(a - b, grid.shape)
        at = np.flatnonzero(gap[:-1] * gap[1:] < 0)
        roots = grid[at] - gap[at] * (grid[at + 1] - grid[at]) / (gap[at + 1] - gap[at])
        found.update(roots.round(9).tolist())
    return sorted(point for point in found if np.isfinite(point))
