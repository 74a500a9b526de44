"""Cutting, joining and padding."""

from collections.abc import Sequence
from typing import Any

from opsreg.catalogue.host_inputs import Subscript, cuts_of, pad_widths, slice_subscript
from opsreg.core.dtypes import FLOAT64, Array, compute_dtype
from opsreg.core.spec import TensorSpec
from opsreg.formula import clip
from opsreg.formula.expr import Expr
from opsreg.formula.indexed import Program, Table

from ..indexed import indexed
from ..support import planned, portable, viewing

Widths = Sequence[tuple[int, int]]


@portable()
def concat(xp: Any, *xs: Array, axis: int) -> Array:
    return xp.concatenate(xs, axis=axis)


@planned(cuts=cuts_of)
def split(xp: Any, x: Array, _: Array | None, *, cuts: Sequence[Subscript]) -> list[Array]:
    return [x[cut] for cut in cuts]


@viewing(by=slice_subscript)
def strided_slice(xp: Any, x: Array, subscript: Subscript) -> Array:
    return x[subscript]


def _source(program: Program, at: Expr, size: int, width: tuple[int, int], mode: str) -> Expr:
    """The element of an axis that a place in its padded form shows. Cropping comes first."""
    if not any(width):
        return at
    before, kept = width[0], size + min(width[0], 0) + min(width[1], 0)
    if mode == "constant" or max(width) <= 0:
        return at - program.number(before)
    at -= program.number(max(before, 0))
    last = program.number(kept - 1)
    if mode == "edge" or kept == 1:
        at = clip(at, 0, last)
    elif mode == "wrap":
        at %= program.number(kept)
    else:
        at = last - abs(at % program.number(2 * kept - 2) - last)
    return at + program.number(max(-before, 0))


def _sources(x: Table, place: Sequence[Expr], widths: Widths, mode: str) -> list[Expr]:
    return [_source(x.program, *each, mode) for each in zip(place, x.shape, widths, strict=True)]


@indexed()
def pad(program: Program, x: Table, value: Table | None, mode: str, **given: Any) -> Table:
    widths = pad_widths(TensorSpec(x.shape, x.dtype), given["pads"], given["axes"])
    border = 0 if value is None else value[[0] * value.rank]
    return program.computed(
        given["outputs"][0].shape, x.dtype, lambda *at: x.get(_sources(x, at, widths, mode), border)
    )


def _folded(program: Program, x: Table, g: Table, widths: Widths, mode: str) -> Table:
    """g with each element of the border added to the one that it repeats."""
    are_few = mode != "edge" and g.size <= 2 * x.size and min(map(min, widths), default=0) >= 0
    sums = program.full(x.shape, compute_dtype(x.dtype, g.dtype) if are_few else FLOAT64)
    place = program.axes(*g.shape)
    program.step(sums.put(_sources(x, place, widths, mode), g[place], "sum"))
    return sums


@indexed()
def pad_bp(
    program: Program, x: Table, value: Table | None, g: Table, mode: str, **given: Any
) -> list[Table]:
    widths = pad_widths(TensorSpec(x.shape, x.dtype), given["pads"], given["axes"])
    outputs = given["outputs"]
    if mode == "constant":
        shifts = [(-before, -after) for before, after in widths]
        dx = program.computed(
            x.shape, outputs[0].dtype, lambda *at: g[_sources(g, at, shifts, mode)]
        )
    else:
        dx = program.converted(_folded(program, x, g, widths, mode), outputs[0].dtype)
    if value is None:
        return [dx]
    total, place = program.full((), FLOAT64), program.axes(*g.shape)
    if mode == "constant":
        is_border = ~x.has(_sources(x, place, widths, mode))
        program.step(total.put((), g[place], "sum", when=is_border))
    return [dx, program.converted(total, outputs[1].dtype).reshaped(*value.shape)]
