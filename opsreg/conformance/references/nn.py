"""References for softmaxes and the losses of class labels."""

import numpy as np

from opsreg.conformance.references.table import reference, require_within
from opsreg.core.dtypes import Array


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
