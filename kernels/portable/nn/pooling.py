"""Pooling. A gradient is a sum over the windows that cover an element, and so needs no atomics."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from opsreg.catalogue.nn.windows import Sliding
from opsreg.core.dtypes import FLOAT64, INT64, DType, compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.formula import cast, clip, maximum, minimum, pow, sqrt, where
from opsreg.formula.expr import Expr
from opsreg.formula.indexed import Program, Table, flat_index, place_of

from ..indexed import indexed
from .windows import LONG_SUM, Axes, covering, reduced_over, taps_in


def _axes(x: Table, attributes: dict[str, Any]) -> Axes:
    return dict(enumerate(Sliding.of(attributes).over(x.shape[2:], attributes["kernel_shape"]), 2))


def _is_long(axes: Axes) -> bool:
    return math.prod(axis.kernel for axis in axes.values()) > LONG_SUM


def _sum_dtype(x: Table, axes: Axes) -> DType:
    return FLOAT64 if _is_long(axes) else compute_dtype(x.dtype)


def _pooled(
    x: Table, axes: Axes, dtypes: Sequence[DType], pool: Any, length: str = "count"
) -> Table:
    """`pool(x, axes, *place)` everywhere. A large window is taken an axis at a time.

    `dtypes` are those on the way and at the end, and `length` names each new size.
    """
    # The axes that shrink go first, so that no array on the way is larger than both ends.
    order = sorted(axes, key=lambda at: getattr(axes[at], length) / max(1, x.shape[at]))
    groups = [{at: axes[at]} for at in order] if _is_long(axes) else [axes]
    for group in groups:
        shape = [getattr(group[at], length) if at in group else n for at, n in enumerate(x.shape)]
        x = x.program.computed(shape, dtypes[group is groups[-1]], partial(pool, x, group))
    return x


def _maximum(x: Table, axes: Axes, *place: Expr) -> Expr:
    lowest = x.program.neutral("max", x.dtype)
    return reduced_over(x.program, taps_in, axes, place, "max", lambda at: x.get(at, lowest))


def _first_maximum(x: Table, axes: Axes, *place: Expr) -> Expr:
    """Its flat index in its plane, or the size of that for a window that holds only padding."""
    largest, none = _maximum(x, axes, *place), x.program.number(math.prod(x.shape[2:]))

    def candidate(at: Sequence[Expr]) -> Expr:
        wins = x.has(at) & ((x[at] == largest) | (x[at] != x[at]))
        return where(wins, flat_index(at[2:], x.sizes[2:]), none)

    return minimum(reduced_over(x.program, taps_in, axes, place, "min", candidate), none)


@indexed()
def max_pool(x: Table, **attributes: Any) -> Table:
    return _pooled(x, _axes(x, attributes), [x.dtype] * 2, _maximum)


@indexed()
def max_pool_bp(program: Program, x: Table, g: Table, **attributes: Any) -> Table:
    axes = _axes(x, attributes)
    firsts = program.computed(g.shape, program.index_dtype, partial(_first_maximum, x, axes))

    def gradient(*place: Expr) -> Expr:
        def share(window: Sequence[Expr]) -> Expr:
            wins = firsts[window] == flat_index(place[2:], x.sizes[2:])
            return cast(where(wins, g[window], 0), _sum_dtype(g, axes))

        return reduced_over(program, covering, axes, place, "sum", share)

    return program.computed(x.shape, attributes["outputs"][0].dtype, gradient)


@indexed()
def max_pool_indices(program: Program, x: Table, column_major: bool, **attributes: Any) -> Table:
    sizes, area = x.sizes[2:], program.number(math.prod(x.shape[2:]))

    def index(*place: Expr) -> Expr:
        first = _first_maximum(x, _axes(x, attributes), *place)
        own = flat_index(place_of(first, sizes)[::-1], sizes[::-1]) if column_major else first
        return where(first < area, flat_index(place[:2], x.sizes[:2]) * area + own, -1)

    return program.computed(sizes_of(attributes["outputs"][0]), INT64, index)


def _divisor(program: Program, axes: Axes, place: Sequence[Expr], count_include_pad: bool) -> Expr:
    """How many taps of a window count towards its mean."""
    counts = []
    for at, axis in axes.items():
        end = axis.before + axis.size
        low, high = (0, end + axis.after) if count_include_pad else (axis.before, end)
        count, dilation, *edges = program.numbers(axis.kernel, axis.dilation, low, high)
        if low or axis.reach > high:
            start = program.scaled(place[at], axis.stride)
            first, stop = (clip(-((start - edge) // dilation), 0, count) for edge in edges)
            count = stop - first
        counts.append(count)
    return reduce(operator.mul, counts)


@indexed()
def average_pool(program: Program, x: Table, count_include_pad: bool, **attributes: Any) -> Table:
    axes = _axes(x, attributes)
    dtype = _sum_dtype(x, axes)

    def mean(x: Table, axes: Axes, *place: Expr) -> Expr:
        total = reduced_over(program, taps_in, axes, place, "sum", lambda at: cast(x[at], dtype))
        return total / _divisor(program, axes, place, count_include_pad)

    return _pooled(x, axes, [dtype, x.dtype], mean)


@indexed()
def average_pool_bp(
    program: Program, x: Table, g: Table, count_include_pad: bool, **attributes: Any
) -> Table:
    axes = _axes(x, attributes)
    dtype = _sum_dtype(g, axes)

    def gradient(g: Table, axes: Axes, *place: Expr) -> Expr:
        def share(window: Sequence[Expr]) -> Expr:
            count = _divisor(program, axes, window, count_include_pad)
            return cast(g[window], dtype) / maximum(count, 1)

        return reduced_over(program, covering, axes, place, "sum", share)

    return _pooled(g, axes, [dtype, x.dtype], gradient, "size")


def _power(program: Program, x: Expr, p: float) -> Expr:
    if p == 0.5:
        return sqrt(x)
    return x ** int(p) if p in (0, 1, 2) else pow(x, program.number(float(p)))


def _norm(p: float, x: Table, axes: Axes, *place: Expr) -> Expr:
    """In units of each window's largest element, no power overflows or vanishes."""
    over = partial(reduced_over, x.program, taps_in, axes, place)
    largest = cast(over("max", lambda at: abs(x[at])), FLOAT64)
    unit = where((largest > 0) & (largest < math.inf), largest, 1)
    total = over("sum", lambda at: _power(x.program, abs(x[at]) / unit, p))
    return unit * _power(x.program, total, 1 / p)


@indexed()
def lp_pool(x: Table, p: float, **attributes: Any) -> Table:
    return _pooled(x, _axes(x, attributes), [FLOAT64, x.dtype], partial(_norm, p))


@indexed()
def lp_pool_bp(program: Program, x: Table, g: Table, p: float, **attributes: Any) -> Table:
    axes = _axes(x, attributes)
    norms = _pooled(x, axes, [FLOAT64] * 2, partial(_norm, p))

    def gradient(*place: Expr) -> Expr:
        def share(window: Sequence[Expr]) -> Expr:
            slope = _power(program, abs(x[place]) / norms[window], p - 1)
            return where(g[window] == 0, 0, slope * cast(g[window], FLOAT64))

        total = reduced_over(program, covering, axes, place, "sum", share)
        return where(x[place] == 0, 0, where(x[place] < 0, -total, total))

    return program.computed(x.shape, x.dtype, gradient)


@indexed()
def max_unpool(program: Program, x: Table, indices: Table, outputs: Sequence[TensorSpec]) -> Table:
    """Each place in the flattened image first gets the number of the last index of it, or -1."""
    shape = sizes_of(outputs[0])
    size, elements = math.prod(shape), x.reshaped(x.size)
    (number,), last = program.axes(indices.size), program.full([size], program.index_dtype, -1)
    index = indices.reshaped(indices.size)[number]
    error = partial(Mismatch, "indices", f"indices from 0 to {size - 1}, for shape {shape}")
    is_inside = program.check((index >= 0) & (index < last.sizes[0]), index, error)
    program.step(last.put([index], number, "max", when=is_inside))
    return program.computed(last.shape, x.dtype, lambda at: elements[last[at]]).reshaped(*shape)
