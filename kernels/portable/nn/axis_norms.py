"""Normalisation along chosen axes, with the moments in float64."""

from typing import Any

from opsreg.core.dtypes import Array

from ..linalg.linalg import in_one_dtype
from ..support import in_float64, portable, sum_to_shape, widened
from .moments import inverse_root, mean, mean_square, moments, p_norm


@portable()
def rms_norm(xp: Any, x: Array, gain: Array, *, axes: tuple[int, ...], epsilon: float) -> Array:
    x, gain = in_one_dtype(x, gain)
    y = x * inverse_root(xp, mean_square(x, axes) + epsilon).astype(x.dtype)
    y *= gain
    return y


@portable()
def rms_norm_bp(
    xp: Any, x: Array, gain: Array, g: Array, *, axes: tuple[int, ...], epsilon: float
) -> tuple[Array, Array]:
    x, g = in_float64(x), in_float64(g)
    scale = inverse_root(xp, mean_square(x, axes) + epsilon)
    z, dz = x * scale, g * in_float64(gain)
    return scale * (dz - z * mean(dz * z, axes)), sum_to_shape(g * z, gain.shape)


@portable()
def layer_norm_statistics(
    xp: Any, x: Array, *, axes: tuple[int, ...], epsilon: float
) -> tuple[Array, Array]:
    _, centre, variance = moments(x, axes)
    return centre, 1 / xp.sqrt(variance + epsilon)


@portable()
def mean_variance_norm(xp: Any, x: Array, *, axes: tuple[int, ...], epsilon: float) -> Array:
    centred, _, variance = moments(x, axes)
    return centred / (xp.sqrt(variance) + epsilon)


@portable()
def lp_normalize(xp: Any, x: Array, *, axis: int, p: float) -> Array:
    norm = p_norm(xp, x, (axis,), p)
    return widened(x) / xp.where(norm == 0, 1, norm)
