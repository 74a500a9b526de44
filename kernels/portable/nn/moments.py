"""Means, variances and norms, in float64. Each keeps the reduced axes, with size 1."""

from math import prod
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT32, FLOAT64, Array

from ..support import in_float64, widened


def mean(x: Array, axes: tuple[int, ...]) -> Array:
    # The `mean` method warns of an empty axis.
    total = widened(x).sum(axis=axes, keepdims=True, dtype=FLOAT64)
    return total / prod(x.shape[axis] for axis in axes)


def mean_square(x: Array, axes: tuple[int, ...]) -> Array:
    if not (isinstance(x, np.ndarray) and x.dtype == FLOAT32):
        wide = in_float64(x)
        return mean(wide * wide, axes)
    # NumPy's einsum widens a buffer at a time, which saves two arrays of float64.
    every, reduced = list(range(x.ndim)), [axis % x.ndim for axis in axes]
    total = np.einsum(x, every, x, every, sorted({*every} - {*reduced}), dtype=FLOAT64)
    return np.expand_dims(total, reduced) / prod(x.shape[axis] for axis in axes)


def moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """A new array of x less its mean, then that mean and the population's variance."""
    centred = x.astype(FLOAT64)
    centre = mean(centred, axes)
    centred -= centre
    if x.dtype == FLOAT64:  # a second pass removes the rounding error of the first mean
        centred -= mean(centred, axes)
    return centred, centre, mean_square(centred, axes)


def inverse_root(xp: Any, square: Array) -> Array:
    """1 / sqrt(square), or 0 for 1 / 0."""
    return xp.where(square == 0, 0, 1 / xp.sqrt(square))


def standardized(xp: Any, x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array]:
    """A new array of (x - mean) * scale, and that scale: 1 / sqrt(variance + epsilon)."""
    centred, _, variance = moments(x, axes)
    scale = inverse_root(xp, variance + epsilon)
    centred *= scale
    return centred, scale


def p_norm(xp: Any, x: Array, axes: tuple[int, ...], p: float) -> Array:
    sizes = xp.abs(in_float64(x))
    # In units of the largest element, no power overflows or vanishes.
    largest = sizes.max(axis=axes, keepdims=True) if x.size else xp.ones(())
    unit = xp.where(xp.isfinite(largest) & (largest > 0), largest, 1)
    return unit * ((sizes / unit) ** p).sum(axis=axes, keepdims=True) ** (1 / p)
