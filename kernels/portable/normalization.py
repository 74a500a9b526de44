"""Normalisation, in float64."""

import math
from typing import Any

from opsreg.core.dtypes import Array

from .support import in_float64, portable, sum_to_shape


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    # `mean` warns of an empty axis, where there is nothing to get wrong.
    return x.sum(axis=axes, keepdims=True) / max(1, math.prod(x.shape[axis] for axis in axes))


def standardized(xp: Any, x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array]:
    """(x - mean) * scale, and that scale: 1 / sqrt(variance + epsilon), or 0 for 1 / 0."""
    centred = in_float64(x)
    for _ in range(2):  # the second pass removes the rounding error of the first mean
        centred = centred - _mean(centred, axes)
    spread = xp.sqrt(_mean(centred * centred, axes) + epsilon)
    scale = xp.where(spread == 0, 0, 1 / spread)
    return centred * scale, scale


def _aligned(array: Array, rank: int, channels_first: bool) -> Array:
    trailing = rank - 1 - array.ndim if channels_first else 0
    return in_float64(array).reshape(array.shape + (1,) * trailing)


@portable()
def layer_norm(
    xp: Any,
    x: Array,
    gain: Array,
    bias: Array | None,
    *,
    axes: tuple[int, ...],
    epsilon: float,
    channels_first: bool,
) -> Array:
    y = standardized(xp, x, axes, epsilon)[0] * _aligned(gain, x.ndim, channels_first)
    return y if bias is None else y + _aligned(bias, x.ndim, channels_first)


@portable()
def layer_norm_bp(
    xp: Any,
    x: Array,
    gain: Array,
    bias: Array | None,
    g: Array,
    *,
    axes: tuple[int, ...],
    epsilon: float,
    channels_first: bool,
) -> list[Array]:
    def gradient_of(parameter: Array, terms: Array) -> Array:
        shape = _aligned(parameter, x.ndim, channels_first).shape
        return sum_to_shape(terms, shape).reshape(parameter.shape)

    z, scale = standardized(xp, x, axes, epsilon)
    g = in_float64(g)
    dz = g * _aligned(gain, x.ndim, channels_first)
    dx = scale * (dz - _mean(dz, axes) - z * _mean(dz * z, axes))
    return [dx, gradient_of(gain, g * z), *([] if bias is None else [gradient_of(bias, g)])]
