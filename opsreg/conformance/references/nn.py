"""References for softmaxes, norms, losses and optimizers."""

import math

import numpy as np

from opsreg.conformance.references.table import reference, require_within
from opsreg.conformance.references.windows import per_channel
from opsreg.core.dtypes import Array

Axes = tuple[int, ...]


@reference()
def log_softmax(x: Array, *, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@reference()
def softmax(x: Array, *, axis: int) -> Array:
    terms = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return terms / terms.sum(axis, keepdims=True)


@reference()
def softmax_bp(x: Array, g: Array, *, axis: int) -> Array:
    y = softmax(x, axis=axis)
    return y * (g - (g * y).sum(axis, keepdims=True))


@reference()
def log_softmax_bp(x: Array, g: Array, *, axis: int) -> Array:
    return g - softmax(x, axis=axis) * g.sum(axis, keepdims=True)


def _mean(x: Array, axes: Axes) -> Array:
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _moments(x: Array, axes: Axes) -> tuple[Array, Array]:
    mean = _mean(x, axes)
    return mean, _mean((x - mean) ** 2, axes)


def _over(x: Array, divisor: Array) -> Array:
    """x / divisor, or 0 where both are 0."""
    return x / np.where(divisor == 0, 1, divisor)


def _standardized(x: Array, axes: Axes, epsilon: float) -> Array:
    mean, variance = _moments(x, axes)
    return _over(x - mean, np.sqrt(variance + epsilon))


@reference()
def layer_norm(
    x: Array, gain: Array, bias: Array, *, axes: Axes, epsilon: float, channels_first: bool
) -> Array:
    bias = np.zeros(()) if bias is None else bias
    if channels_first:
        gain, bias = per_channel(gain, x), per_channel(bias, x)
    return _standardized(x, axes, epsilon) * gain + bias


@reference()
def layer_norm_statistics(x: Array, *, axes: Axes, epsilon: float) -> tuple[Array, Array]:
    mean, variance = _moments(x, axes)
    return mean, 1 / np.sqrt(variance + epsilon)


@reference()
def rms_norm(x: Array, gain: Array, *, axes: Axes, epsilon: float) -> Array:
    return _over(x, np.sqrt(_mean(x * x, axes) + epsilon)) * gain


@reference()
def mean_variance_norm(x: Array, *, axes: Axes, epsilon: float) -> Array:
    mean, variance = _moments(x, axes)
    return _over(x - mean, np.sqrt(variance) + epsilon)


@reference()
def lp_normalize(x: Array, *, axis: int, p: float) -> Array:
    return _over(x, (abs(x) ** p).sum(axis, keepdims=True) ** (1 / x.dtype.type(p)))


@reference()
def batch_norm_training(x: Array, gain: Array, bias: Array, *, epsilon: float) -> list[Array]:
    axes = (0, *range(1 + gain.ndim, x.ndim))
    y = _standardized(x, axes, epsilon) * per_channel(gain, x) + per_channel(bias, x)
    return [y, *(moment.reshape(gain.shape) for moment in _moments(x, axes))]


@reference()
def instance_norm(x: Array, gain: Array, bias: Array, *, epsilon: float) -> Array:
    y = _standardized(x, tuple(range(2, x.ndim)), epsilon)
    return y * per_channel(gain, x) + per_channel(bias, x)


@reference()
def group_norm(x: Array, gain: Array, bias: Array, *, groups: int, epsilon: float) -> Array:
    grouped = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    gain, bias = (each.repeat(x.shape[1] // max(len(each), 1)) for each in (gain, bias))
    y = _standardized(grouped, (2,), epsilon).reshape(x.shape)
    return y * per_channel(gain, x) + per_channel(bias, x)


@reference()
def local_response_norm(x: Array, *, size: int, alpha: float, beta: float, bias: float) -> Array:
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    total = sum(squares[:, first : first + x.shape[1]] for first in range(size))
    return x / (bias + alpha / size * total) ** beta


@reference()
def nll_loss(
    x: Array, labels: Array, weights: Array, *, reduction: str, ignore_index: int | None
) -> Array:
    counts = labels.astype(np.int64) != ignore_index
    classes = labels[counts]
    require_within(classes, 0, x.shape[1] - 1, IndexError)
    each = np.ones(len(classes), x.dtype) if weights is None else weights[classes]
    losses = np.zeros(labels.shape, x.dtype)
    samples, *places = np.nonzero(counts)
    losses[counts] = -x[(samples, classes, *places)] * each
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / each.sum()}[reduction]


@reference()
def softmax_cross_entropy(
    x: Array, labels: Array, weights: Array, *, reduction: str, ignore_index: int | None
) -> Array:
    logs = log_softmax(x, axis=1)
    return nll_loss(logs, labels, weights, reduction=reduction, ignore_index=ignore_index)


@reference()
def adagrad(
    rate: Array,
    step: Array,
    x: Array,
    g: Array,
    h: Array,
    *,
    decay_factor: float,
    epsilon: float,
    norm_coefficient: float,
) -> tuple[Array, Array]:
    g = g + norm_coefficient * x
    h = h + g * g
    decayed = rate.item() / np.float64(1 + step.item() * decay_factor)
    return x - decayed * g / (np.sqrt(h) + epsilon), h


@reference()
def adam(
    rate: Array,
    step: Array,
    x: Array,
    g: Array,
    v: Array,
    h: Array,
    *,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> tuple[Array, Array, Array]:
    g = g + norm_coefficient * x
    v, h = alpha * v + (1 - alpha) * g, beta * h + (1 - beta) * g * g
    count = x.dtype.type(step.item())
    correction = np.sqrt(1 - beta**count) / (1 - alpha**count) if count > 0 else 1
    x = x - rate.item() * correction * v / (np.sqrt(h) + epsilon)
    return (1 - norm_coefficient_post) * x, v, h


@reference()
def momentum(
    rate: Array,
    step: Array,
    x: Array,
    g: Array,
    v: Array,
    *,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[Array, Array]:
    g = g + norm_coefficient * x
    v = alpha * v + (beta if step.item() > 0 else 1) * g
    return x - rate.item() * (g + alpha * v if mode == "nesterov" else v), v
