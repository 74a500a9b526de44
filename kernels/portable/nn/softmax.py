"""Softmax and its logarithm, in float64."""

from typing import Any

from opsreg.core.dtypes import Array

from ..support import in_float64, portable


def _shifted(x: Array, axis: int) -> Array:
    """x less its maximum, so that exp cannot overflow."""
    x = in_float64(x)
    return x - x.max(axis=axis, keepdims=True) if x.size else x


@portable()
def softmax(xp: Any, x: Array, *, axis: int) -> Array:
    e = xp.exp(_shifted(x, axis))
    return e / e.sum(axis=axis, keepdims=True)


@portable()
def softmax_bp(xp: Any, x: Array, g: Array, *, axis: int) -> Array:
    s, g = softmax(xp, x, axis=axis), in_float64(g)
    return s * (g - (s * g).sum(axis=axis, keepdims=True))


@portable()
def log_softmax(xp: Any, x: Array, *, axis: int) -> Array:
    shifted = _shifted(x, axis)
    # The largest term is exactly 1. Leaving it out of the sum keeps a tiny remainder's digits.
    is_largest = shifted == 0
    others = xp.where(is_largest, 0, xp.exp(shifted)).sum(axis=axis, keepdims=True)
    return shifted - xp.log1p(others + (is_largest.sum(axis=axis, keepdims=True) - 1))


@portable()
def log_softmax_bp(xp: Any, x: Array, g: Array, *, axis: int) -> Array:
    g = in_float64(g)
    return g - softmax(xp, x, axis=axis) * g.sum(axis=axis, keepdims=True)
