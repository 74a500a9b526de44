"""What opsreg's own formulas may use to work along axes. Users reach these through definitions.

Axes are counted from the right, so that they mean the same after a broadcast.
"""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from opsreg.core.dtypes import FLOATS, DType
from opsreg.formula import maximum, minimum, where
from opsreg.formula.expr import Expr, Operand, apply

Axes = Sequence[int]

COMBINED: dict[str, Callable[[Expr, Expr], Expr]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
    **dict.fromkeys(("fmax", "some"), lambda total, term: where(total < term, term, total)),
}
"""How each reduction takes one more term in."""


def neutral(reduction: str, dtype: DType) -> float:
    """The result of reducing nothing."""
    if reduction in ("sum", "prod"):
        return int(reduction == "prod")
    if dtype in FLOATS:
        return math.inf if reduction == "min" else -math.inf
    return int(np.iinfo(dtype).max if reduction == "min" else np.iinfo(dtype).min)


def reduced(reduction: str, x: Operand, axes: Axes) -> Expr:
    """Sums and products gather in 64 bits. A few terms may first be added in their own dtype."""
    return apply(reduction, x, value=tuple(axes))


def total(x: Operand, axes: Axes) -> Expr:
    return reduced("sum", x, axes)


def count(x: Expr, axes: Axes) -> Expr:
    """How many terms a reduction of x has, in float64."""
    return apply("count", x, value=tuple(axes))


def mean(x: Expr, axes: Axes) -> Expr:
    return total(x, axes) / count(x, axes)


def widened(x: Operand) -> Expr:
    """x in 64 bits. A square is widened before it is taken, so that it cannot overflow."""
    return apply("widen", x)


def narrowed(x: Operand, like: Expr) -> Expr:
    """x in the dtype that `like` is computed in."""
    return apply("cast_like", x, like)


def broadcast(x: Operand, *likes: Expr) -> Expr:
    """x, repeated along the axes of the others, which are not computed for this."""
    return apply("broadcast", x, *likes)


def summed_like(x: Operand, like: Expr) -> Expr:
    """Undoes a broadcast: x summed along each axis that `like` lacks."""
    return apply("sum_like", x, like)
