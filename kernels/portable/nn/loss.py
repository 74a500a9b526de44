"""Losses for classification, in float64."""

from typing import Any

import attrs

from opsreg.core.dtypes import FLOAT64, INT64, Array
from opsreg.core.errors import Mismatch

from ..support import in_float64, portable
from .softmax import log_softmax


@attrs.frozen
class _Targets:
    """Each array is shaped like x, with size 1 in place of the classes."""

    kept: Array
    """Whether the label is not the ignored one."""
    classes: Array
    """The label, or 0 where it is ignored."""
    weights: Array
    """The label's weight, or 0 where it is ignored."""


def _targets(
    xp: Any, x: Array, labels: Array, weights: Array | None, ignore_index: int | None
) -> _Targets:
    labels, count = labels.astype(INT64)[:, None], x.shape[1]
    kept = xp.ones(labels.shape, bool) if ignore_index is None else labels != ignore_index
    classes = xp.where(kept, labels, 0)
    outside = (classes < 0) | (classes >= count)
    if outside.any():
        raise Mismatch("labels", f"classes from 0 to {count - 1}", int(labels[outside][0]))
    each = xp.ones((), FLOAT64) if weights is None else in_float64(weights)[classes]
    return _Targets(kept, classes, xp.where(kept, each, 0))


def _surprises(xp: Any, log_probabilities: Array, targets: _Targets) -> Array:
    """Each label's loss before it is weighted."""
    picked = xp.take_along_axis(log_probabilities, targets.classes, 1)
    return xp.where(targets.kept, -in_float64(picked), 0)


@portable()
def nll_loss(
    xp: Any,
    x: Array,
    labels: Array,
    weights: Array | None,
    *,
    reduction: str,
    ignore_index: int | None,
) -> Array:
    targets = _targets(xp, x, labels, weights, ignore_index)
    losses = _surprises(xp, x, targets) * targets.weights
    if reduction == "none":
        return losses[:, 0]
    return losses.sum() if reduction == "sum" else losses.sum() / targets.weights.sum()


@portable()
def nll_loss_bp(
    xp: Any,
    x: Array,
    labels: Array,
    weights: Array | None,
    g: Array,
    *,
    reduction: str,
    ignore_index: int | None,
) -> list[Array]:
    targets = _targets(xp, x, labels, weights, ignore_index)
    numbers = xp.arange(x.shape[1]).reshape(x.shape[1], *[1] * (x.ndim - 2))
    chosen = (numbers == targets.classes) & targets.kept
    g = in_float64(g)[:, None] if reduction == "none" else in_float64(g)
    if reduction == "mean":
        g = g / targets.weights.sum()
    dx = xp.where(chosen, -g * targets.weights, 0)
    if weights is None:
        return [dx]
    slopes = _surprises(xp, x, targets)
    if reduction == "mean":  # a weight is in the divisor too
        slopes = slopes - (slopes * targets.weights).sum() / targets.weights.sum()
    return [dx, xp.where(chosen, g * slopes, 0).sum(axis=(0, *range(2, x.ndim)))]


@portable()
def softmax_cross_entropy(xp: Any, x: Array, *others: Array, **attributes: Any) -> Array:
    return nll_loss(xp, log_softmax(xp, x, axis=1), *others, **attributes)


@portable()
def softmax_cross_entropy_bp(xp: Any, x: Array, *others: Array, **attributes: Any) -> list[Array]:
    logs = log_softmax(xp, x, axis=1)
    dlogs, *dweights = nll_loss_bp(xp, logs, *others, **attributes)
    total = dlogs.sum(axis=1, keepdims=True)
    # expm1 keeps the digits of probability - 1 for a confident, correct prediction.
    slopes = xp.where(dlogs == 0, xp.exp(logs), xp.expm1(logs))
    return [xp.where(total == 0, 0, -total * slopes), *dweights]
