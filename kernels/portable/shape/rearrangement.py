"""Pixel blocks, reversed sequences and triangles."""

from typing import Any

from opsreg.core.dtypes import Array
from opsreg.core.spec import TensorSpec
from opsreg.formula import where
from opsreg.formula.expr import Expr
from opsreg.formula.indexed import Program, Table

from ..indexed import indexed
from ..support import Sizes, output_shape, planned


def spread_blocks(x: Array, b: int, mode: str) -> Array:
    """A view of x whose elements are in the order that `depth_to_space` gives them."""
    n, channels, h, w = x.shape
    if mode == "DCR":
        return x.reshape(n, b, b, channels // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    return x.reshape(n, channels // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)


def stacked_blocks(x: Array, b: int, mode: str) -> Array:
    """The same for `space_to_depth`."""
    n, c, height, width = x.shape
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.reshape(n, c, height // b, b, width // b, b).transpose(order)


@planned(shape=output_shape)
def depth_to_space(xp: Any, x: Array, *, block_size: int, mode: str, shape: Sizes) -> Array:
    return spread_blocks(x, block_size, mode).reshape(shape)


@planned(shape=output_shape)
def space_to_depth(xp: Any, x: Array, *, block_size: int, mode: str, shape: Sizes) -> Array:
    return stacked_blocks(x, block_size, mode).reshape(shape)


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
