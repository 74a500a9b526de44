"""Normalisation of images. Each of the first three is a layer norm with parameters on axis 1."""

from math import prod
from typing import Any

from opsreg.core.dtypes import Array
from opsreg.core.windows import WindowAxis

from .moments import inverse_root, moments
from .normalization import aligned, layer_norm, layer_norm_bp
from .support import in_float64, portable
from .windows import slide


def _as_batch(x: Array, gain: Array) -> tuple[Array, tuple[int, ...]]:
    """x with an axis of channels, and the axes that a channel's statistics are taken over."""
    return x[:, None] if x.ndim == 1 else x, (0, *range(1 + gain.ndim, x.ndim))


@portable()
def batch_norm_training(
    xp: Any, x: Array, gain: Array, bias: Array, *, epsilon: float
) -> list[Array]:
    batch, axes = _as_batch(x, gain)
    y, mean, variance = moments(batch, axes)
    y *= inverse_root(xp, variance + epsilon) * aligned(gain, y.ndim, True)
    y += aligned(bias, y.ndim, True)
    return [y.reshape(x.shape), mean.reshape(gain.shape), variance.reshape(gain.shape)]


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


@portable()
def instance_norm(xp: Any, x: Array, *parameters: Array, epsilon: float) -> Array:
    axes = tuple(range(2, x.ndim))
    return layer_norm(xp, x, *parameters, axes=axes, epsilon=epsilon, channels_first=True)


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
    grouped = _in_groups(groups, x, gain, bias)
    y = layer_norm(xp, *grouped, axes=(2, 3), epsilon=epsilon, channels_first=False)
    return y.reshape(x.shape)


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
    x, channels = in_float64(x), x.shape[1]
    squares = slide(xp, x * x, 1, WindowAxis(channels, size, channels, before=(size - 1) // 2))
    squares *= alpha / size
    squares += bias
    if beta == 0.75:  # AlexNet's exponent, and two roots are much quicker than a power
        root = xp.sqrt(squares)
        return x / (root * xp.sqrt(root))
    return x / squares**beta
