"""Losses. The weighted ones take (predictions, weights, labels) and a reduction's number."""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import filled, flat, rounded_once, weighted
from opsreg.catalogue.nn.weighted_losses import reduced
from opsreg.catalogue.signatures import axis_names
from opsreg.core.dtypes import FLOATS
from opsreg.core.opdef import Rule, Sample
from opsreg.core.rules import normal_axis
from opsreg.nd4j.arguments import ONE_VALUE, expect, vector
from opsreg.nd4j.checks import in_range
from opsreg.nd4j.declaring import Function, form, vjp
from opsreg.nd4j.kinds import Float, Index, Real

_REDUCTIONS = ("none", "sum", "mean", "mean_nonzero")
_REDUCTIONS_DOC = (
    "The reductions are 0 none, 1 sum, 2 mean by weight, 3 mean over non-zero weights."
)
_SHARES = np.array([[0.25, 0.5, 0.875], [0.625, 0.125, 0.75]])
_SAMPLE = Sample(_SHARES, np.array([[0.5], [2.0]]), _SHARES[::-1], reduction=2)


def _weighted_shapes(sizes: list[str], loss: list[str]) -> dict[str, Any]:
    """For predictions of these sizes. Weights are one value, or have the rank of the loss."""
    spread = " ".join(size if size == "1" else f"#{size}" for size in loss)
    return {
        "predictions labels": " ".join(sizes),
        "weights": list(dict.fromkeys([spread, *ONE_VALUE])),
        "loss": " ".join(loss),
    }


def _sizes(predictions_rank: int) -> list[str]:
    expect(predictions_rank > 0, "predictions", "rank 1 or more", "rank 0")
    return axis_names(predictions_rank)


def _per_element(predictions_rank: int) -> dict[str, Any]:
    return _weighted_shapes(axis_names(predictions_rank), axis_names(predictions_rank))


def _per_item(predictions_rank: int) -> dict[str, Any]:
    sizes = _sizes(predictions_rank)
    return _weighted_shapes(sizes, [sizes[0], *["1"] * (predictions_rank - 1)])


def _per_vector(predictions_rank: int, axis: int) -> dict[str, Any]:
    sizes, axis = _sizes(predictions_rank), normal_axis(axis, predictions_rank)
    return _weighted_shapes(sizes, [*sizes[:axis], "1", *sizes[axis + 1 :]])


def _keeps_classes(predictions_rank: int, weights_rank: int) -> bool:
    return predictions_rank == 2 or weights_rank == predictions_rank > 2


def _per_distribution(predictions_rank: int, weights_rank: int) -> dict[str, Any]:
    sizes = _sizes(predictions_rank)
    kept = ["1"] * _keeps_classes(predictions_rank, weights_rank)
    shapes = _weighted_shapes(sizes, sizes[:-1] + kept)
    if predictions_rank == 2:
        shapes["weights"] = [*vector(sizes[0]), *ONE_VALUE]
    return shapes


def _declare(name: str, loss: Function, unreduced: Function = _per_element, **own: Any) -> None:
    """`loss` takes predictions, labels and weights, a reduction's name and its own attributes."""

    def patterns(labels_rank: int, reduction: int, **given: Any) -> dict[str, Any]:
        rank = given["predictions_rank"]  # first, or the weights between the two get the blame
        expected = f"rank {rank}, as in predictions"
        expect(labels_rank == rank, "labels", expected, f"rank {labels_rank}")
        return {**unreduced(**given), **({"loss": ""} if reduction else {})}

    options: Any = {
        "defaults": {"reduction": 0, **own},
        "ranges": {"delta": "[0, inf]", "epsilon": "[0, inf)"},
        "choices": {"reduction": range(len(_REDUCTIONS))},
    }
    doc = f"{(loss.__doc__ or '').splitlines()[0]} {_REDUCTIONS_DOC}"
    shapes = Rule(patterns, ("reduction", "labels_rank", *(Rule(unreduced).needs or ())))

    @form(_SAMPLE, name=name, doc=doc, outputs="loss", shapes=shapes, **options)
    def forward(predictions: Float, weights: Float, labels: Real, **given: Any) -> Any:
        labels = labels if labels.dtype in FLOATS else labels.astype(predictions.dtype)
        weights = ops.reshape(weights, ()) if weights.ndim > predictions.ndim else weights
        given["reduction"] = _REDUCTIONS[given["reduction"]]
        return loss(predictions, labels, weights, **given)

    @form(
        _SAMPLE,
        name=f"{name}_grad",
        doc=f"The gradient of `{name}`, which is summed if its reduction is 0.",
        outputs="dpredictions dweights dlabels",
        shapes=forward,
        dtype_of={"dlabels": FLOATS},
        **options,
    )
    def backward(predictions: Float, weights: Float, labels: Real, **given: Any) -> Any:
        given["reduction"] = given["reduction"] or 1
        return vjp(forward)(predictions, weights, labels, filled(predictions, (), 1), **given)


@rounded_once
def _softmax_loss(p: Any, labels: Any, weights: Any, *, reduction: str, smoothing: float) -> Any:
    """The cross-entropy of softmax along the last axis, smoothed over the size of axis 1."""
    if smoothing:
        labels = labels * (1 - smoothing) + smoothing / labels.shape[min(1, labels.ndim - 1)]
    losses = ops.soft_cross_entropy(p, labels, reduction="none")
    keeps_axis = _keeps_classes(p.ndim, weights.ndim)
    if p.ndim < 3:
        weights = flat(weights)[:, None] if keeps_axis else ops.reshape(weights, ())
    return reduced(losses if keeps_axis else losses[..., 0], weights, reduction)


@rounded_once
def _pairwise_loss(p: Any, labels: Any, weights: Any, *, reduction: str) -> Any:
    """4 (n Σd² - (Σd)²) / (n (n - 1)) for each item, where d is the error and n is size 1."""
    losses = 2 * ops.pairwise_mse_loss(p, labels, reduction="none")
    if p.ndim > 2:  # there n is not the count of the sums, so this is no variance
        n, axes, errors = p.shape[1], range(1, p.ndim), p - labels
        squares = ops.reduce_sqnorm(errors, axes=axes, keepdims=True)
        sums = ops.reduce_sum(errors, axes=axes, keepdims=True)
        losses = 4 * (n * squares - sums * sums) / (n * (n - 1))
    return reduced(losses, weights, reduction)


_declare("absolute_difference_loss", ops.l1_loss)
_declare("mean_sqerr_loss", ops.mse_loss)
_declare("huber_loss", ops.huber, delta=1.0)
_declare("hinge_loss", ops.hinge)
_declare("log_loss", ops.binary_cross_entropy, epsilon=1e-7)
_declare("log_poisson_loss", ops.poisson_nll_loss, full=False)
_declare("cosine_distance_loss", ops.cosine_loss, _per_vector, axis=-1)
_declare("sigm_cross_entropy_loss", ops.sigmoid_cross_entropy, smoothing=0.0)
_declare("softmax_cross_entropy_loss", _softmax_loss, _per_distribution, smoothing=0.0)
_declare("mean_pairwssqerr_loss", _pairwise_loss, _per_item)

_PAIR = Sample((2, 3), _SHARES)
_ALIKE = {"logits labels": "*shape"}


@form(_PAIR, outputs="loss", shapes=_ALIKE)
def softmax_cross_entropy_loss_with_logits(logits: Float, labels: Float, *, axis: int = -1) -> Any:
    """The cross-entropy of softmax along an axis, which is dropped."""
    return ops.squeeze(ops.soft_cross_entropy(logits, labels, axis=axis, reduction="none"), [axis])


@form(_PAIR, outputs="dlogits dlabels", shapes=_ALIKE)
def softmax_cross_entropy_loss_with_logits_grad(
    logits: Float, labels: Float, *, axis: int = -1
) -> Any:
    """The gradient of the sum of `softmax_cross_entropy_loss_with_logits`."""
    one = filled(logits, (), 1)
    return ops.soft_cross_entropy_bp(logits, labels, None, one, axis=axis, reduction="sum")


_CLASSES = Sample(np.array([2, 0]), (2, 3))
_SPARSE = {"labels": "*batch", "logits": "*batch classes"}


@form(_CLASSES, outputs="loss", shapes=_SPARSE | {"loss": "*batch"})
def sparse_softmax_cross_entropy_loss_with_logits(labels: Index, logits: Float) -> Any:
    """The cross-entropy of softmax along the last axis, against each label's class."""
    labels = in_range(labels, logits.shape[-1], "labels")
    return -ops.gather_elements(ops.log_softmax(logits), labels[..., None], axis=-1)[..., 0]


@form(_CLASSES, outputs="dlogits", shapes=_SPARSE)
def sparse_softmax_cross_entropy_loss_with_logits_grad(labels: Index, logits: Float) -> Any:
    """The gradient of the sum of `sparse_softmax_cross_entropy_loss_with_logits`."""
    labels, ones = in_range(labels, logits.shape[-1], "labels"), filled(logits, labels.shape, 1)
    return vjp(sparse_softmax_cross_entropy_loss_with_logits)(labels, logits, ones)


def _class_weight_shapes(targets_rank: int) -> dict[str, Any]:
    each = "*batch classes" if targets_rank else ""
    weights = [*vector("classes"), *ONE_VALUE] if targets_rank else ONE_VALUE
    return {"targets logits loss": each, "weights": weights}


@form(Sample(_SHARES, (2, 3), (3,)), outputs="loss", shapes=_class_weight_shapes)
@rounded_once
def weighted_cross_entropy_with_logits(targets: Float, logits: Float, weights: Float) -> Any:
    """The sigmoid cross-entropy, with the positive term weighted along the last axis."""
    weights = flat(weights) if targets.ndim else ops.reshape(weights, ())
    misses = weighted(ops.softplus(logits), 1 - targets)
    return misses + weighted(ops.softplus(-logits), weights * targets)


@form(Sample((2, 3)), outputs="loss", shapes={"x": "...", "loss": ""})
@rounded_once
def l2_loss(x: Float) -> Any:
    """Half the sum of squares."""
    return ops.reduce_sqnorm(x) / 2
