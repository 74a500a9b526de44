"""Layer normalisation, in float64."""

from typing import Any

from opsreg.core.dtypes import Array

from ..support import in_float64, portable, sum_to_shape
from .moments import mean, standardized


def aligned(array: Array, rank: int, channels_first: bool) -> Array:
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
    y, _ = standardized(xp, x, axes, epsilon)
    y *= aligned(gain, x.ndim, channels_first)
    if bias is not None:
        y += aligned(bias, x.ndim, channels_first)
    return y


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
        shape = aligned(parameter, x.ndim, channels_first).shape
        return sum_to_shape(terms, shape).reshape(parameter.shape)

    z, scale = standardized(xp, x, axes, epsilon)
    g = in_float64(g)
    dz = g * aligned(gain, x.ndim, channels_first)
    dx = scale * (dz - mean(dz, axes) - z * mean(dz * z, axes))
    return [dx, gradient_of(gain, g * z), *([] if bias is None else [gradient_of(bias, g)])]
