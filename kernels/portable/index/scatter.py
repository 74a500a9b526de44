"""Scatters and their gradients."""

import math
from collections.abc import Callable
from typing import Any

from opsreg.core.dtypes import FLOAT64, FLOATS, INTEGERS, DType, as_dtype, compute_dtype
from opsreg.formula import cast, where
from opsreg.formula.dtypes import wide_dtype
from opsreg.formula.expr import Expr, Operand
from opsreg.formula.indexed import Program, Table, times, to_dtype
from opsreg.formula.reducing import COMBINED

from ..indexed import indexed
from .places import Element, Picks

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "max", "min": "min"}

Term = Callable[[Expr, Any], Operand]
"""A function of an element of x or an update, and of its place in x."""


def _total(picks: Picks, updates: Table, how: str, dtype: DType, term: Term) -> Element:
    """At each place in x, the reduction of the terms of its element and all its updates."""
    others = picks.totals(how, dtype, lambda pick, place: term(updates[pick], place))
    return lambda *place: COMBINED[how](
        to_dtype(term(picks.x[place], place), dtype), others(*place)
    )


def _count(picks: Picks, updates: Table, is_counted: Term = lambda value, place: 1) -> Element:
    return _total(picks, updates, "sum", picks.x.program.index_dtype, is_counted)


def _reduced(picks: Picks, updates: Table, reduction: str) -> Element:
    """Integers wrap around alike in any width."""
    how, dtype = _REDUCTIONS[reduction], updates.dtype
    if dtype in INTEGERS or dtype.kind == "b":
        dtype = dtype if dtype.itemsize >= 4 else as_dtype("int32")
    else:
        dtype = compute_dtype(dtype) if how in ("max", "min") else wide_dtype(dtype)
    return _total(picks, updates, how, dtype, lambda value, place: value)


def _mean(picks: Picks, updates: Table) -> Element:
    dtype, counts = wide_dtype(updates.dtype), _count(picks, updates)

    def total(term: Callable[[Expr, Expr], Expr]) -> Element:
        def of(value: Expr, place: Any) -> Expr:
            return term(cast(value, dtype), cast(counts(*place), dtype))

        return _total(picks, updates, "sum", dtype, of)

    # In 64 bits, the sum of a group may overflow where its mean does not.
    may_overflow, is_float = updates.dtype.itemsize == 8, dtype in FLOATS
    sums = total(Expr.__mod__ if may_overflow and not is_float else lambda value, count: value)
    shares = total(Expr.__truediv__ if is_float else Expr.__floordiv__) if may_overflow else None

    def mean(*place: Expr) -> Expr:
        count = cast(counts(*place), dtype)
        plain = sums(*place) / count if is_float else sums(*place) // count
        if shares is None:
            return plain
        if is_float:
            return where(abs(plain) < math.inf, plain, shares(*place))
        return plain + shares(*place)

    return mean


@indexed("scatter_elements", "scatter_nd_update")
def scatter(
    program: Program, x: Table, indices: Table, updates: Table, reduction: str, **rest: Any
) -> Table:
    picks = Picks.of(x, indices, rest)
    if reduction != "none":
        result = (
            _mean(picks, updates) if reduction == "mean" else _reduced(picks, updates, reduction)
        )
        return program.computed(x.shape, x.dtype, result)
    y, pick = program.copy(x), program.axes(*updates.shape)
    program.step(y.put(picks.in_x(pick), updates[pick]))
    return y


def _share_of_extreme(picks: Picks, updates: Table, g: Table, reduction: str) -> Term:
    extreme = _reduced(picks, updates, reduction)

    def is_extreme(value: Expr, place: Any) -> Expr:
        return (value == extreme(*place)) | (value != value)

    counts = _count(picks, updates, is_extreme)
    return lambda value, at: where(is_extreme(value, at), cast(g[at], FLOAT64) / counts(*at), 0)


def _share_of_product(picks: Picks, updates: Table, g: Table) -> Term:
    """The product of the others. Zeros are counted apart, since they cannot be divided out."""

    def nonzero(value: Expr, place: Any) -> Expr:
        return where(value == 0, 1, cast(value, FLOAT64))

    products = _total(picks, updates, "prod", FLOAT64, nonzero)
    zeros = _count(picks, updates, lambda value, place: value == 0)

    def share(value: Expr, place: Any) -> Expr:
        others = products(*place) / nonzero(value, place)
        return times(g[place], where(zeros(*place) > (value == 0), 0, others))

    return share


def _share(picks: Picks, updates: Table, g: Table, reduction: str) -> Term:
    if reduction == "add":
        return lambda value, place: g[place]
    if reduction == "mean":
        counts = _count(picks, updates)
        return lambda value, place: cast(g[place], FLOAT64) / counts(*place)
    if reduction == "mul":
        return _share_of_product(picks, updates, g)
    return _share_of_extreme(picks, updates, g, reduction)


@indexed("scatter_elements_bp", "scatter_nd_update_bp")
def scatter_bp(
    program: Program,
    x: Table,
    indices: Table,
    updates: Table,
    g: Table,
    reduction: str,
    **rest: Any,
) -> list[Table]:
    picks, dtype = Picks.of(x, indices, rest), rest["outputs"][0].dtype
    if reduction == "none":  # an update that another replaces has no gradient either
        return [
            program.computed(x.shape, dtype, lambda *at: g.get(at, when=picks.last(at) < 0)),
            picks.each(
                dtype, lambda pick, at: g.get(at, when=picks.last(at) == picks.number(pick))
            ),
        ]
    share = _share(picks, updates, g, reduction)
    return [
        program.computed(x.shape, dtype, lambda *place: share(x[place], place)),
        picks.each(dtype, lambda pick, place: share(updates[pick], place)),
    ]
