"""Losses of predictions against labels of the same shape, with optional weights."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import broadcastable
from opsreg.catalogue.composing import Tensor, as_dtype_of, at_least, rounded_once, weighted
from opsreg.catalogue.signatures import axis_names
from opsreg.core.dtypes import FLOAT64
from opsreg.core.opdef import OpDef
from opsreg.core.rules import normal_axis
from opsreg.declaring import Attribute, Family, Input, Sample

family = Family("weighted_losses")

_WEIGHTS = Input("weights", doc="They broadcast to the unreduced loss.", optional=True)
_REDUCTION = Attribute(
    "reduction",
    "str",
    "mean",
    "mean divides by the sum of the weights, and mean_nonzero by how many are not 0. "
    "A divisor of 0 gives 0.",
    choices=["none", "sum", "mean", "mean_nonzero"],
)
_SHARES = np.array([[0.25, 0.5, 0.875], [0.625, 0.125, 0.75]])
_SOME_WEIGHTS = np.array([[0.5], [2.0]])


def _patterns(inputs: str, losses: str, weights: Any, reduction: str) -> dict[str, Any]:
    loss = losses if reduction == "none" else ""
    return {"predictions": inputs, "labels": inputs, "weights": weights, "loss": loss}


def _of_each_element(reduction: str) -> dict[str, Any]:
    return _patterns("*shape", "*shape", "*#shape", reduction)


def _along_an_axis(predictions_rank: int, axis: int, reduction: str) -> dict[str, Any]:
    sizes, kept = axis_names(predictions_rank), axis_names(predictions_rank)
    kept[normal_axis(axis, predictions_rank)] = "1"
    return _patterns(" ".join(sizes), " ".join(kept), broadcastable(kept), reduction)


def _of_each_item(predictions_rank: int, reduction: str) -> dict[str, Any]:
    kept = ["batch", *"1" * (predictions_rank - 1)]
    return _patterns("batch *rest", " ".join(kept), broadcastable(kept), reduction)


def _with_wide_mean(loss: Callable[..., Any]) -> Callable[..., Any]:
    """A weighted mean is worked out in float64, since a weight's slope is a loss less the mean."""

    @functools.wraps(loss)
    def wide(predictions: Tensor, labels: Tensor, weights: Tensor, **attributes: Any) -> Tensor:
        if weights is None or attributes["reduction"] != "mean":
            return loss(predictions, labels, weights, **attributes)
        inputs = (as_dtype_of(x, FLOAT64) for x in (predictions, labels, weights))
        return loss(*inputs, **attributes)

    return wide


def _loss(
    shapes: Any = _of_each_element, *, pair: Any = ((2, 3), (2, 3)), ranges: Any = (), **sample: Any
) -> Callable[[Callable[..., Any]], OpDef]:
    define = family.define(
        inputs=[_WEIGHTS],
        outputs=["loss"],
        attributes=[_REDUCTION],
        ranges=dict(ranges),
        shapes=shapes,
        dtype_of={"loss": "predictions labels weights"},
        infer=None,
        samples=[Sample(*pair, reduction="none"), Sample(*pair, _SOME_WEIGHTS, **sample)],
    )
    return lambda function: define(rounded_once(_with_wide_mean(function)))


def reduced(losses: Tensor, weights: Tensor, reduction: str) -> Tensor:
    if weights is not None:
        losses = weighted(losses, weights)
    if reduction == "none":
        return losses
    total, count = ops.reduce_sum(losses), math.prod(losses.shape)
    if reduction == "sum":
        return total
    if weights is None:
        return total / at_least(count, 1)
    shares = weights if reduction == "mean" else (weights != 0).astype(weights.dtype)
    divisor = ops.reduce_sum(shares) * (count // at_least(math.prod(weights.shape), 1))
    return ops.select(divisor == 0, 0, total / ops.select(divisor == 0, 1, divisor))


@_loss()
def l1_loss(predictions: Tensor, labels: Tensor, weights: Tensor, *, reduction: str) -> Tensor:
    """|predictions - labels|."""
    return reduced(abs(predictions - labels), weights, reduction)


@_loss()
def mse_loss(predictions: Tensor, labels: Tensor, weights: Tensor, *, reduction: str) -> Tensor:
    """(predictions - labels)²."""
    return reduced((predictions - labels) ** 2, weights, reduction)


@_loss(ranges={"delta": "[0, inf]"})
def huber(
    predictions: Tensor, labels: Tensor, weights: Tensor, *, delta: float = 1.0, reduction: str
) -> Tensor:
    """Half the squared error up to an error of delta, and linear beyond."""
    error = predictions - labels
    beyond = weighted(abs(error) - delta / 2, delta)
    losses = ops.select(abs(error) <= delta, error * error / 2, beyond)
    return reduced(losses, weights, reduction)


@_loss()
def hinge(predictions: Tensor, labels: Tensor, weights: Tensor, *, reduction: str) -> Tensor:
    """max(0, 1 - (2 * labels - 1) * predictions), for labels of 0 and 1."""
    return reduced(ops.relu(1 - (2 * labels - 1) * predictions), weights, reduction)


@_loss(pair=(_SHARES, _SHARES[::-1]), ranges={"epsilon": "[0, inf)"})
def binary_cross_entropy(
    predictions: Tensor, labels: Tensor, weights: Tensor, *, epsilon: float = 1e-7, reduction: str
) -> Tensor:
    """The cross-entropy of probabilities. epsilon is added inside each logarithm."""
    hits, misses = ops.log(predictions + epsilon), ops.log(1 - predictions + epsilon)
    return reduced(weighted(-hits, labels) - weighted(misses, 1 - labels), weights, reduction)


@_loss(pair=((2, 3), _SHARES), smoothing=0.2)
def sigmoid_cross_entropy(
    predictions: Tensor, labels: Tensor, weights: Tensor, *, smoothing: float = 0.0, reduction: str
) -> Tensor:
    """The cross-entropy of sigmoid(predictions). Smoothing moves the labels towards a half."""
    labels = labels * (1 - smoothing) + smoothing / 2
    # On each side of 0, the form in which neither the loss nor its slopes cancel.
    is_positive = predictions > 0
    # Not softplus, which ONNX Runtime lacks in the float64 of a weighted mean.
    tail = ops.log1p(ops.exp(ops.select(is_positive, -predictions, predictions)))
    losses = tail + weighted(predictions, ops.select(is_positive, 1 - labels, -labels))
    return reduced(losses, weights, reduction)


@_loss(pair=((2, 3), _SHARES * 8), full=True)
def poisson_nll_loss(
    predictions: Tensor, labels: Tensor, weights: Tensor, *, full: bool = False, reduction: str
) -> Tensor:
    """exp(predictions) - labels * predictions. `full` adds Stirling's ln(labels!) above 0."""
    # At infinity the exponential outgrows the product.
    below_infinity = ops.select(predictions == math.inf, 0, predictions)
    losses = ops.exp(predictions) - weighted(below_infinity, labels)
    if full:
        counts = ops.select(labels > 0, labels, 1)
        stirling = counts * ops.log(counts) - counts + ops.log(2 * math.pi * counts) / 2
        losses = losses + ops.select(labels > 0, stirling, 0)
    return reduced(losses, weights, reduction)


@_loss(_along_an_axis)
def cosine_loss(
    predictions: Tensor, labels: Tensor, weights: Tensor, *, axis: int = -1, reduction: str
) -> Tensor:
    """1 - the dot product along an axis, which is kept. The vectors should have length 1."""
    products = ops.reduce_sum(predictions * labels, axes=axis, keepdims=True)
    return reduced(1 - products, weights, reduction)


@_loss(_along_an_axis, pair=((2, 3), _SHARES), smoothing=0.2)
def soft_cross_entropy(
    predictions: Tensor,
    labels: Tensor,
    weights: Tensor,
    *,
    axis: int = -1,
    smoothing: float = 0.0,
    reduction: str,
) -> Tensor:
    """The cross-entropy of softmax(predictions) against probabilities. The axis is kept."""
    if smoothing:
        labels = labels * (1 - smoothing) + smoothing / at_least(labels.size(axis), 1)
    logarithms = ops.log_softmax(predictions, axis=axis)
    losses = -ops.reduce_sum(weighted(logarithms, labels), axes=axis, keepdims=True)
    return reduced(losses, weights, reduction)


@_loss(_of_each_item)
def pairwise_mse_loss(
    predictions: Tensor, labels: Tensor, weights: Tensor, *, reduction: str
) -> Tensor:
    """For each item of a batch, the mean of (a - b)² over pairs of its errors. Axes are kept."""
    errors, axes = predictions - labels, tuple(range(1, predictions.ndim))
    if math.prod(errors.shape[1:]) < 2:
        losses = ops.reduce_sum(weighted(errors, 0), axes=axes, keepdims=True)
    else:
        losses = 2 * ops.variance(errors, axes=axes, keepdims=True, correction=1)
    return reduced(losses, weights, reduction)
