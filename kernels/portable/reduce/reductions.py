"""Reductions. Each is written to keep its axes, and `_reduction` takes them away."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opsreg.catalogue.host_inputs import reduced_axes
from opsreg.core.dtypes import FLOAT64, FLOATS, Array

from ..positions import Sizes, indices_along, output_shape, planned, wide
from ..support import in_float64, portable, widened

Reduction = Callable[[Any, Array, Sizes], Array]


def _reduction(name: str, reduce: Reduction, slope: Reduction | None) -> None:
    """Register an op and its gradient. `slope` is each element's, or None for 1."""

    @planned(f"reduce_{name}", axes=reduced_axes, shape=output_shape)
    def forward(xp: Any, x: Array, _: Array | None, *, axes: Sizes, shape: Sizes) -> Array:
        return reduce(xp, *_with_an_axis(x, axes)).reshape(shape)

    @planned(f"reduce_{name}_bp", axes=reduced_axes)
    def backward(xp: Any, x: Array, _: Array | None, g: Array, *, axes: Sizes) -> Array:
        elements, axes = _with_an_axis(x, axes)
        dx = g.reshape(_kept(elements, axes))
        if slope is not None and x.size:
            dx = in_float64(dx) * slope(xp, elements, axes)
        return xp.broadcast_to(dx, elements.shape).reshape(x.shape)


def _with_an_axis(x: Array, axes: Sizes) -> tuple[Array, Sizes]:
    """Reducing over no axis is reducing over a new one. So no result is ever a NumPy scalar."""
    return (widened(x), axes) if axes else (widened(x)[None], (0,))


def _kept(x: Array, axes: Sizes) -> Sizes:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _count(x: Array, axes: Sizes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _sum(xp: Any, x: Array, axes: Sizes) -> Array:
    return x.sum(axis=axes, dtype=wide(x.dtype), keepdims=True)


def _mean(xp: Any, x: Array, axes: Sizes) -> Array:
    count = _count(x, axes)
    if x.dtype in FLOATS:
        return _sum(xp, x, axes) / count
    # Quotients and remainders are summed apart, since the whole sum may not fit 64 bits.
    x, count = x.astype(wide(x.dtype), copy=False), max(count, 1)
    remainder = _sum(xp, x % count, axes)
    floor = _sum(xp, x // count, axes) + remainder // count
    return floor + ((floor < 0) & (remainder % count != 0))


def _prod(xp: Any, x: Array, axes: Sizes) -> Array:
    return x.prod(axis=axes, dtype=wide(x.dtype), keepdims=True)


def _product_of_others(xp: Any, x: Array, axes: Sizes) -> Array:
    """What comes before each element times what comes after. A quotient would fail at zeros."""
    last = tuple(range(-len(axes), 0))
    moved = xp.moveaxis(in_float64(x), axes, last)
    rows = moved.reshape(-1, _count(x, axes))
    others = xp.ones(rows.shape)
    if rows.shape[1] > 1:
        others[:, 1:] = rows[:, :-1].cumprod(axis=1)
        others[:, :-1] *= rows[:, :0:-1].cumprod(axis=1)[:, ::-1]
    return xp.moveaxis(others.reshape(moved.shape), last, axes)


def _limits(x: Array) -> tuple[float, float]:
    if x.dtype in FLOATS:
        return -math.inf, math.inf
    return (False, True) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


def _max(xp: Any, x: Array, axes: Sizes) -> Array:
    if not x.size:
        return xp.full(_kept(x, axes), _limits(x)[0], x.dtype)
    return x.max(axis=axes, keepdims=True)


def _min(xp: Any, x: Array, axes: Sizes) -> Array:
    if not x.size:
        return xp.full(_kept(x, axes), _limits(x)[1], x.dtype)
    return x.min(axis=axes, keepdims=True)


def _share_of_ties(extreme: Reduction, xp: Any, x: Array, axes: Sizes) -> Array:
    is_extreme = (x == extreme(xp, x, axes)) | (x != x)
    return is_extreme / _sum(xp, is_extreme, axes)


def _norm1(xp: Any, x: Array, axes: Sizes) -> Array:
    return _sum(xp, abs(x), axes)


def _sqnorm(xp: Any, x: Array, axes: Sizes) -> Array:
    return _sum(xp, xp.square(x, dtype=wide(x.dtype)), axes)


def _norm2(xp: Any, x: Array, axes: Sizes) -> Array:
    if x.dtype != FLOAT64:
        return xp.sqrt(_sum(xp, xp.square(x, dtype=FLOAT64), axes))
    # No wider type holds these squares, so scale by a power of two, which is exact.
    exponent = xp.frexp(_finite(xp, _max(xp, abs(x), axes)))[1]
    return xp.ldexp(xp.sqrt(_sqnorm(xp, xp.ldexp(x, -exponent), axes)), exponent)


def _direction(xp: Any, x: Array, axes: Sizes) -> Array:
    norm = _norm2(xp, x, axes)
    return x / xp.where(norm == 0, 1, norm)


def _finite(xp: Any, x: Array) -> Array:
    return xp.where(xp.isfinite(x), x, 0)


def _logsumexp(xp: Any, x: Array, axes: Sizes) -> Array:
    x = in_float64(x)
    top = _max(xp, x, axes)
    # The largest term is exactly 1. Leaving it out of the sum keeps a tiny remainder's digits.
    is_top = x == top
    others = _sum(xp, xp.where(is_top, 0, xp.exp(x - top)), axes)
    return top + xp.log1p(others + (_sum(xp, is_top, axes) - 1))


def _softmax(xp: Any, x: Array, axes: Sizes) -> Array:
    terms = xp.exp(in_float64(x) - _max(xp, x, axes))
    return terms / _sum(xp, terms, axes)


def _float_sum(xp: Any, x: Array, axes: Sizes) -> Array:
    return x.sum(axis=axes, dtype=FLOAT64, keepdims=True)


_reduction("sum", _sum, None)
_reduction("mean", _mean, lambda xp, x, axes: 1 / _count(x, axes))
_reduction("prod", _prod, _product_of_others)
_reduction("max", _max, partial(_share_of_ties, _max))
_reduction("min", _min, partial(_share_of_ties, _min))
_reduction("norm1", _norm1, lambda xp, x, axes: xp.sign(x))
_reduction("norm2", _norm2, _direction)
_reduction("sqnorm", _sqnorm, lambda xp, x, axes: 2 * in_float64(x))
_reduction("logsumexp", _logsumexp, _softmax)
_reduction(
    "logsum",
    lambda xp, x, axes: xp.log(_float_sum(xp, x, axes)),
    lambda xp, x, axes: 1 / _float_sum(xp, x, axes),
)


def _position_of(name: str) -> None:
    @planned(name, shape=output_shape)
    def search(xp: Any, x: Array, *, axis: int | None, last: bool, shape: Sizes) -> Array:
        if axis is None:
            x, axis = x.reshape(-1), 0
        found = getattr(widened(xp.flip(x, axis) if last else x), name)(axis=axis)
        return (x.shape[axis] - 1 - found if last else found).reshape(shape)


_position_of("argmax")
_position_of("argmin")


@portable()
def hardmax(xp: Any, x: Array, *, axis: int) -> Array:
    if not x.size:
        return x
    return widened(x).argmax(axis=axis, keepdims=True) == indices_along(
        xp, x.shape[axis], axis, x.ndim
    )
