"""Normalisation of images. Batch, instance and group norms are layer norms over other axes."""

from math import prod
from typing import Any

from opsreg.catalogue.nn.windows import WindowAxis
from opsreg.core.dtypes import FLOAT64, Array

from ..linalg.linalg import in_one_dtype
from ..support import portable, widened
from .moments import inverse_root, mean, mean_square, moments
from .normalization import aligned, layer_norm, layer_norm_bp
from .windows import slide


def _as_batch(x: Array, gain: Array) -> tuple[Array, tuple[int, ...]]:
    """x with an axis of channels, and the axes that a channel's statistics are taken over."""
    return x[:, None] if x.ndim == 1 else x, (0, *range(1 + gain.ndim, x.ndim))


@portable()
def batch_norm_training(
    xp: Any, x: Array, gain: Array, bias: Array, *, epsilon: float
) -> list[Array]:
    batch, axes = _as_batch(x, gain)
    y, centre, variance = moments(batch, axes)
    y *= inverse_root(xp, variance + epsilon) * aligned(gain, y.ndim, True)
    y += aligned(bias, y.ndim, True)
    return [y.reshape(x.shape), centre.reshape(gain.shape), variance.reshape(gain.shape)]


@portable()
def batch_norm_training_bp(
    xp: Any, x: Array, gain: Array, bias: Array, g: Array, *, epsilon: float
) -> list[Array]:
    batch, axes = _as_batch(x, gain)
    dx, *dparameters = layer_norm_bp(
        xp,
        batch,
        gain,
        bias,
        g.reshape(batch.shape),
        axes=axes,
        epsilon=epsilon,
        channels_first=True,
    )
    return [dx.reshape(x.shape), *dparameters]


def _normalized(
    xp: Any, x: Array, gain: Array, bias: Array, axes: tuple[int, ...], epsilon: float
) -> Array:
    """`layer_norm` for parameters that are small beside x, without a copy in float64."""
    x, gain, bias = in_one_dtype(x, gain, bias)
    if x.dtype == FLOAT64:
        return layer_norm(xp, x, gain, bias, axes=axes, epsilon=epsilon, channels_first=False)
    centre = mean(x, axes)
    rounded = centre.astype(x.dtype)
    y, offset = x - rounded, centre - rounded
    variance = xp.maximum(mean_square(y, axes) - offset * offset, 0)
    scale = inverse_root(xp, variance + epsilon) * gain
    y *= scale.astype(y.dtype)
    y += (bias - offset * scale).astype(y.dtype)
    return y


@portable()
def instance_norm(xp: Any, x: Array, *parameters: Array, epsilon: float) -> Array:
    gain, bias = (each.reshape(each.shape + (1,) * (x.ndim - 2)) for each in parameters)
    return _normalized(xp, x, gain, bias, tuple(range(2, x.ndim)), epsilon)


@portable()
def instance_norm_bp(xp: Any, x: Array, *others: Array, epsilon: float) -> list[Array]:
    axes = tuple(range(2, x.ndim))
    return layer_norm_bp(xp, x, *others, axes=axes, epsilon=epsilon, channels_first=True)


def _in_groups(groups: int, x: Array, gain: Array, bias: Array) -> list[Array]:
    """x as (batch, groups, channels of a group, places), and parameters that broadcast to it."""
    shape = (len(x), groups, x.shape[1] // groups, prod(x.shape[2:]))
    parameters = [each.reshape(groups, len(each) // groups, 1) for each in (gain, bias)]
    return [x.reshape(shape), *parameters]


@portable()
def group_norm(
    xp: Any, x: Array, gain: Array, bias: Array, *, groups: int, epsilon: float
) -> Array:
    grouped, gain, bias = _in_groups(groups, x, gain, bias)
    return _normalized(xp, grouped, gain, bias, (2, 3), epsilon).reshape(x.shape)


@portable()
def group_norm_bp(
    xp: Any, x: Array, gain: Array, bias: Array, g: Array, *, groups: int, epsilon: float
) -> list[Array]:
    grouped = _in_groups(groups, x, gain, bias)
    grouped.append(g.reshape(grouped[0].shape))
    dx, dgain, dbias = layer_norm_bp(
        xp, *grouped, axes=(2, 3), epsilon=epsilon, channels_first=False
    )
    return [dx.reshape(x.shape), dgain.ravel(), dbias.ravel()]


@portable()
def local_response_norm(
    xp: Any, x: Array, *, size: int, alpha: float, beta: float, bias: float
) -> Array:
    x, channels = widened(x), x.shape[1]
    squares = slide(xp, x * x, 1, WindowAxis(channels, size, channels, before=(size - 1) // 2))
    squares *= alpha / size
    squares += bias
    if beta == 0.75:  # AlexNet's exponent, and two roots are much quicker than a power
        root = xp.sqrt(squares)
        return x / (root * xp.sqrt(root))
    return x / squares**beta
