"""The parts of a convolution that are not matrix products, as indexed formulas.

An image is (batch, channels, *spatial), and weights are (filters, channels / group, *kernel).
Neighbouring threads take neighbours in a row of the image.
"""

import math
from collections.abc import Callable, Sequence

from opsreg.catalogue.nn.windows import WindowAxis, Windows
from opsreg.core.dtypes import FLOATS, DType, compute_dtype
from opsreg.formula import Expr, cast, where
from opsreg.formula.indexed import Program, Table, place_of

from ..portable.nn.windows import covering, reduced_over
from .indexed import FULL_GRID

WARP = 32


def _under(
    program: Program, windows: Windows, at: Sequence[Expr], taps: Sequence[Expr]
) -> list[Expr]:
    """The place in the image that some taps of a window read."""
    steps = [program.numbers(axis.stride, axis.dilation, axis.before) for axis in windows]
    return [
        i * s + tap * d - before for i, tap, (s, d, before) in zip(at, taps, steps, strict=True)
    ]


def _single(zero_point: Table | None, at: Expr | int = 0) -> Expr | int:
    if zero_point is None:
        return 0
    return zero_point.reshaped(zero_point.size)[at if zero_point.size > 1 else 0]


def _biased(total: Expr, bias: Table | None, channel: Expr) -> Expr:
    return total if bias is None else total + bias[channel]


def im2col(
    program: Program, x: Table, fill: Table | None, *, windows: Windows, batch_at: int
) -> Table:
    """(channels, *kernel, *counts), with the batch as the axis `batch_at`."""
    shape = [x.shape[1], *(axis.kernel for axis in windows), *(axis.count for axis in windows)]
    n, channel, *rest = program.axes(x.shape[0], *shape)
    place, rank = [channel, *rest], len(windows)
    tap = x.get([n, channel, *_under(program, windows, rest[rank:], rest[:rank])], _single(fill))
    shape.insert(batch_at, x.shape[0])
    place.insert(batch_at, n)
    columns = program.empty(shape, x.dtype)
    program.step(columns.put(place, tap))
    return columns


def correlate(
    program: Program,
    x: Table,
    weights: Table,
    *extras: Table | None,
    windows: Windows,
    dtype: DType,
) -> Table:
    """A thread sums each result. `extras` are the bias, and the zero points of x and weights."""
    (bias, x_zero, zero), (filters, depth, *kernel) = extras, weights.shape
    each = program.number(filters * depth // x.shape[1])

    def element(n: Expr, f: Expr, *at: Expr) -> Expr:
        def term(c: Expr, *taps: Expr) -> Expr:
            place = [n, f // each * weights.sizes[1] + c, *_under(program, windows, at, taps)]
            value, weight = x.get(place, _single(x_zero)), weights[f, c, *taps]
            if dtype in FLOATS:
                return value * weight
            return (cast(value, dtype) - _single(x_zero)) * (cast(weight, dtype) - _single(zero, f))

        return _biased(program.reduce("sum", [depth, *kernel], term), bias, f)

    return program.computed((x.shape[0], filters, *(w.count for w in windows)), dtype, element)


def _sum_on(
    program: Program, windows: Windows, place: Sequence[Expr], term: Callable[..., Expr]
) -> Expr:
    """The sum of `term(taps, windows)` for a place in the image. Some windows are out of range."""

    def tap(axis: WindowAxis, element: Expr, window: Expr) -> Expr:
        offset = element + program.number(axis.before) - program.scaled(window, axis.stride)
        return offset if axis.dilation == 1 else offset // program.number(axis.dilation)

    def one(at: Sequence[Expr]) -> Expr:
        return term(list(map(tap, windows, place, at)), at)

    return reduced_over(program, covering, dict(enumerate(windows)), place, "sum", one)


def col2im(
    program: Program, terms: Table, bias: Table | None, *, windows: Windows, dtype: DType
) -> Table:
    """The adjoint of `im2col`. Each element collects its own terms, so no atomics are needed."""

    def element(n: Expr, c: Expr, *place: Expr) -> Expr:
        total = _sum_on(program, windows, place, lambda taps, at: terms[n, c, *taps, *at])
        return _biased(total, bias, c)

    return program.computed((*terms.shape[:2], *(w.size for w in windows)), dtype, element)


def spread(
    program: Program, y: Table, weights: Table, bias: Table | None, *, windows: Windows, group: int
) -> Table:
    """The adjoint of `correlate`."""
    each, depth = weights.shape[0] // group, weights.sizes[1]

    def element(n: Expr, c: Expr, *place: Expr) -> Expr:
        def from_filter(own: Expr) -> Expr:
            f = c // depth * program.number(each) + own

            def term(taps: Sequence[Expr], at: Sequence[Expr]) -> Expr:
                # A result that does not exist must not multiply an infinite weight.
                return where(y.has([n, f, *at]), y[n, f, *at] * weights[f, c % depth, *taps], 0)

            return _sum_on(program, windows, place, term)

        return _biased(program.reduce("sum", [each], from_filter), bias, c)

    shape = (y.shape[0], group * weights.shape[1], *(w.size for w in windows))
    return program.computed(shape, y.dtype, element)


def weight_shares(program: Program, x: Table, y: Table, *, windows: Windows, group: int) -> Table:
    """The weights' gradient, with a last axis of partial sums: enough of them to fill a GPU."""
    shape = (y.shape[1], x.shape[1] // group, *(axis.kernel for axis in windows))
    terms = y.size // y.shape[1]
    shares = min(terms, WARP * max(1, FULL_GRID // (WARP * math.prod(shape))))
    each, depth, spacing = program.numbers(y.shape[1] // group, shape[1], shares)

    def element(f: Expr, c: Expr, *rest: Expr) -> Expr:
        def term(turn: Expr) -> Expr:
            n, *at = place_of(turn * spacing + rest[-1], [y.sizes[0], *y.sizes[2:]])
            place = _under(program, windows, at, rest[:-1])
            return x[n, f // each * depth + c, *place] * y[n, f, *at]

        return program.reduce("sum", [-(-terms // shares)], term)

    return program.computed((*shape, shares), compute_dtype(x.dtype), element)
