"""A step of a recurrent layer after its product, and the way back through it, as formulas."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from opsreg.catalogue.nn.recurrent_steps import Cell
from opsreg.core.dtypes import Array, DType, finfo
from opsreg.formula import Expr, cast, where
from opsreg.formula.derivative import derivative, times_upstream

from ..fused import fused

States: TypeAlias = tuple[Array, ...]
"""h, and then an LSTM's c."""
Exprs: TypeAlias = Sequence[Expr]


def _if_active(active: Expr | None, new: Exprs, old: Sequence[Expr | float]) -> list[Expr]:
    return [x if active is None else where(active, x, y) for x, y in zip(new, old, strict=True)]


def _pulled_back(ys: Exprs, upstream: Exprs, x: Expr) -> Expr:
    first, *rest = (times_upstream(derivative(y, x), g) for y, g in zip(ys, upstream, strict=True))
    return sum(rest, first)


def _halves(x: Expr, narrow: DType) -> list[Expr]:
    """Two 16-bit floats that add up to x, with twice the digits of one.

    The first falls short, so that both have the sign of x, and so do their products with infinity.
    """
    first = cast(x * (1 - float(finfo(narrow).eps)), narrow)
    return [first, where(abs(x) < math.inf, x - first, x)]


split = fused(_halves)


@fused
def advance(
    sums: Exprs,
    peepholes: Exprs,
    states: Exprs,
    active: Expr | None,
    *,
    cell: Cell,
    narrow: DType | None,
) -> list[Expr]:
    """The next states, y, and the next h again in halves if the products are narrow."""
    following = cell.step(sums, peepholes, states)
    kept = _if_active(active, following, states)
    return [
        *kept,
        *_if_active(active, following[:1], [0]),
        *([] if narrow is None else _halves(kept[0], narrow)),
    ]


@fused
def retreat(
    sums: Exprs, peepholes: Exprs, states: Exprs, active: Expr | None, *later: Expr, cell: Cell
) -> list[Expr]:
    """From the gradients of y and the next states, those of the sums, peepholes and states."""
    (g, *dstates), following = later, cell.step(sums, peepholes, states)
    upstream = _if_active(active, [dstates[0] + g, *dstates[1:]], [0] * len(states))
    d = [
        _pulled_back(following, upstream, x) for x in (*sums, *peepholes, *states) if x is not None
    ]
    return [*d[: -len(states)], *_if_active(active, d[-len(states) :], dstates)]


@fused
def reset(gate_sum: Expr, h: Expr, *, cell: Cell, narrow: DType | None) -> list[Expr]:
    x = cell.reset(gate_sum, h)
    return [x] if narrow is None else _halves(x, narrow)


@fused
def reset_back(gate_sum: Expr, h: Expr, g: Expr, dh: Expr, *, cell: Cell) -> list[Expr]:
    dsum, more = (_pulled_back([cell.reset(gate_sum, h)], [g], x) for x in (gate_sum, h))
    return [dsum, dh + more]
