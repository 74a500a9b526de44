"""The places in x that an array of indices picks, and totals of what is sent to each of them."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import attrs

from opsreg.core.dtypes import DType
from opsreg.formula.expr import Expr, Operand
from opsreg.formula.indexed import Sizes, Table, flat_index

Element = Callable[..., Expr]
"""A value for each place in an array, which it takes as one index for each axis."""


@attrs.frozen(slots=False)
class Picks:
    """The picks have the axes of x, but with a `grid` in place of those from `start` to `stop`."""

    x: Table
    start: int
    stop: int
    grid: Sizes
    target: Callable[..., Sequence[Expr]]
    """The place along those axes of x, for one in the grid."""

    @classmethod
    def of_slices(cls, x: Table, indices: Table, axis: int) -> "Picks":
        def target(*place: Expr) -> list[Expr]:
            return [x.program.index(indices[place], x.shape[axis])]

        axis %= x.rank
        return cls(x, axis, axis + 1, indices.shape, target)

    @classmethod
    def of_elements(cls, x: Table, indices: Table, axis: int) -> "Picks":
        def target(*place: Expr) -> list[Expr]:
            moved = list(place)
            moved[axis] = x.program.index(indices[place], x.shape[axis])
            return moved

        return cls(x, 0, x.rank, indices.shape, target)

    @classmethod
    def of_tuples(cls, x: Table, indices: Table, batch_dims: int = 0) -> "Picks":
        def target(*place: Expr) -> list[Expr]:
            sizes = enumerate(x.shape[batch_dims:stop])
            own = [x.program.index(indices[*place, at], size) for at, size in sizes]
            return [*place[:batch_dims], *own]

        stop = batch_dims + indices.shape[-1]
        return cls(x, 0, stop, indices.shape[:-1], target)

    @classmethod
    def of(cls, x: Table, indices: Table, attributes: dict[str, Any]) -> "Picks":
        """For an op of elements, which has an axis, or one of tuples."""
        if "axis" in attributes:
            return cls.of_elements(x, indices, attributes["axis"])
        return cls.of_tuples(x, indices, attributes.get("batch_dims", 0))

    @property
    def shape(self) -> Sizes:
        return (*self.x.shape[: self.start], *self.grid, *self.x.shape[self.stop :])

    def in_grid(self, pick: Sequence[Expr]) -> Sequence[Expr]:
        return pick[self.start : self.start + len(self.grid)]

    def in_x(self, pick: Sequence[Expr]) -> tuple[Expr, ...]:
        after = pick[self.start + len(self.grid) :]
        return (*pick[: self.start], *self.target(*self.in_grid(pick)), *after)

    def each(self, dtype: DType, value: Callable[[Any, Any], Operand]) -> Table:
        """A table of `value(pick, its place in x)`."""
        return self.x.program.computed(self.shape, dtype, lambda *at: value(at, self.in_x(at)))

    def number(self, pick: Sequence[Expr]) -> Expr:
        return flat_index(self.in_grid(pick), self.x.program.numbers(*self.grid))

    def last(self, place: Sequence[Expr]) -> Expr:
        """The number of the last pick of a place in x, or -1."""
        return self._last[place[self.start : self.stop]]

    @cached_property
    def _last(self) -> Table:
        program = self.x.program
        last = program.full(self.x.shape[self.start : self.stop], program.index_dtype, -1)
        place = program.axes(*self.grid)
        number = flat_index(place, program.numbers(*self.grid))
        program.step(last.put(self.target(*place), number, "max"))
        return last

    def totals(self, how: str, dtype: DType, term: Callable[[Any, Any], Operand]) -> Element:
        """At each place in x, the reduction of `term(pick, that place)` over its picks.

        Where the picks are few, totals are held only for them, each under its place's last.
        """
        program, shape, count = self.x.program, list(self.x.shape), math.prod(self.grid)
        is_sparse = 0 < 2 * math.prod(self.shape) < self.x.size

        def slot(place: Sequence[Expr]) -> Sequence[Expr]:
            if not is_sparse:
                return place
            return [*place[: self.start], self.last(place), *place[self.stop :]]

        if is_sparse:
            shape[self.start : self.stop] = [count]
        start = program.neutral(how, dtype)
        totals, pick = program.full(shape, dtype, start), program.axes(*self.shape)
        place = self.in_x(pick)
        # Empty tuples all pick one place, and the step must still be made for each.
        each = self.number(pick) >= 0 if self.start == self.stop else None
        program.step(totals.put(slot(place), term(pick, place), how, when=each))
        return lambda *place: totals.get(slot(place), start)
