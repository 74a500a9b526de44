"""Reversed sequences and triangles."""

from opsreg.core.spec import TensorSpec
from opsreg.formula import where
from opsreg.formula.expr import Expr
from opsreg.formula.indexed import Program, Table

from ..indexed import indexed


@indexed()
def reverse_sequence(
    program: Program, x: Table, lengths: Table, time_axis: int, batch_axis: int
) -> Table:
    def element(*place: Expr) -> Expr:
        length = program.within(lengths[place[batch_axis]], 0, x.shape[time_axis], "lengths")
        source, step = list(place), place[time_axis]
        source[time_axis] = where(step < length, length - 1 - step, step)
        return x[source]

    return program.computed(x.shape, x.dtype, element)


@indexed()
def trilu(program: Program, x: Table, k: TensorSpec | None, upper: bool) -> Table:
    offset = 0 if k is None else min(max(k.contents.item(), -x.shape[-2]), x.shape[-1])

    def element(*place: Expr) -> Expr:
        diagonal = place[-2] + program.number(offset)
        return x.get(place, when=place[-1] >= diagonal if upper else place[-1] <= diagonal)

    return program.computed(x.shape, x.dtype, element)
