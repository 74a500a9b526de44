"""A step of a recurrent layer after its product, and the way back through it, as formulas."""

from collections.abc import Sequence
from typing import TypeAlias

from opsreg.catalogue.nn.recurrent_steps import Cell
from opsreg.core.dtypes import Array, DType
from opsreg.formula import Expr, where
from opsreg.formula.derivative import derivative, times_upstream

from ..fused import fused
from ..linalg.products import split

States: TypeAlias = tuple[Array, ...]
"""h, and then an LSTM's c."""
Exprs: TypeAlias = Sequence[Expr]


def _if_active(active: Expr | None, new: Exprs, old: Sequence[Expr | float]) -> list[Expr]:
    return [x if active is None else where(active, x, y) for x, y in zip(new, old, strict=True)]


def _pulled_back(ys: Exprs, upstream: Exprs, x: Expr) -> Expr:
    first, *rest = (times_upstream(derivative(y, x), g) for y, g in zip(ys, upstream, strict=True))
    return sum(rest, first)


halve = fused(split)


@fused
def advance(
    sums: Exprs, peepholes: Exprs, states: Exprs, active: Expr | None, *, cell: Cell, factor: DType
) -> list[Expr]:
    """The next states, y, and the next h again in halves if the products are narrow."""
    following = cell.step(sums, peepholes, states)
    kept = _if_active(active, following, states)
    halves = split(kept[0], factor) if factor.itemsize == 2 else []
    return [*kept, *_if_active(active, following[:1], [0]), *halves]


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
def reset(gate_sum: Expr, h: Expr, *, cell: Cell, factor: DType) -> list[Expr]:
    return split(cell.reset(gate_sum, h), factor)


@fused
def reset_back(gate_sum: Expr, h: Expr, g: Expr, dh: Expr, *, cell: Cell) -> list[Expr]:
    dsum, more = (_pulled_back([cell.reset(gate_sum, h)], [g], x) for x in (gate_sum, h))
    return [dsum, dh + more]
