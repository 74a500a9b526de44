"""Losses for classification, from integer labels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of, summed_like, weighted
from opsreg.catalogue.reduce.formulas import shifted_exp, softmax
from opsreg.core.dtypes import INT64, as_dtype, compute_dtype, promote
from opsreg.declaring import Attribute, Family, Input, Output, Sample
from opsreg.formula import expm1, log1p, where
from opsreg.formula.expr import Expr
from opsreg.formula.reducing import Axes, narrowed, total

family = Family("loss")

_LABELS = np.array([2, 0, 1, 2])
_WEIGHTS = np.array([0.5, 2.0, 1.25])

_INT32 = as_dtype("int32")
_CLASSES = [Input("numbers", _INT32), Input("classes", _INT32)]
"""Each class's number, along the axis of classes, and the one that each label chooses."""

_checked = family.declare(
    "_checked_classes",
    "The class of each label, or -1 for the ignored one. Any other label is an error.",
    inputs=[Input("labels", "int64")],
    outputs=[Output("checked", _INT32)],
    attributes=[Attribute("count", "int"), Attribute("ignore_index", "int", None)],
    shapes={"labels": "*shape", "checked": "*shape"},
)


@family.reducing(
    inputs=_CLASSES,
    gradient=lambda x, numbers, classes, g, axes: where(numbers == classes, g, 0),
    gradient_rule=lambda x, numbers, classes, g, axes: summed_like(
        ops.select(numbers == classes, g, 0), x
    ),
    has_own_kernel=True,
)
def _at_class(x: Expr, numbers: Expr, classes: Expr, *, axes: Axes) -> Expr:
    """The element of x at each class, or 0 at the class -1."""
    return total(where(numbers == classes, x, 0), axes)


def _cross_entropy_gradient(x: Expr, numbers: Expr, classes: Expr, g: Expr, *, axes: Axes) -> Expr:
    """The other classes' share keeps the digits of probability - 1 for a confident prediction."""
    is_chosen, (_, e) = numbers == classes, shifted_exp(x, axes)
    scale = g / total(e, axes)
    for_chosen = narrowed(-scale * total(where(is_chosen, 0, e), axes), g)
    return where(g == 0, 0, where(is_chosen, for_chosen, e * narrowed(scale, g)))


def _cross_entropy_rule(x: Any, numbers: Any, classes: Any, g: Any, *, axes: Axes) -> Any:
    return (softmax(x, axes=axes) - (numbers == classes).astype(x.dtype)) * g


@family.reducing(
    inputs=_CLASSES, gradient=_cross_entropy_gradient, gradient_rule=_cross_entropy_rule
)
def _cross_entropy(x: Expr, numbers: Expr, classes: Expr, *, axes: Axes) -> Expr:
    """Minus the log of the softmax at each class. It keeps its digits where it is nearly 0."""
    is_chosen, (shifted, e) = numbers == classes, shifted_exp(x, axes)
    chosen = narrowed(total(where(is_chosen, shifted, 0), axes), x)
    return log1p(narrowed(total(where(is_chosen, 0, e), axes), x) + expm1(chosen)) - chosen


def _loss_of(name: str, doc: str, of_each: Callable[..., Any]) -> None:
    @family.define(
        name=name,
        doc=f"{doc}\n\nx is (batch, classes, ...). The mean divides by the labels' total weight.",
        inputs=[
            "x",
            Input("labels", ["uint8", "int32", "int64"], "Classes, counted from 0."),
            Input("weights", doc="The weight of each class; 1 unless given.", optional=True),
        ],
        outputs=["loss"],
        attributes=[
            Attribute("reduction", "str", "mean", choices=("none", "sum", "mean")),
            Attribute("ignore_index", "int", None, "A label that has no loss and no weight."),
        ],
        shapes=lambda reduction: {
            "x": "batch classes *rest",
            "labels": "batch *rest",
            "weights": "classes",
            "loss": "batch *rest" if reduction == "none" else "",
        },
        dtype_of={"loss": "x weights"},
        infer=None,
        samples=[
            Sample((4, 3), _LABELS, None),
            Sample((4, 3), _LABELS, _WEIGHTS, ignore_index=1),
            Sample((2, 3, 2), np.array([[0, -9], [2, 1]]), None, reduction="sum", ignore_index=-9),
            Sample((2, 3, 2), _LABELS.reshape(2, 2), _WEIGHTS, reduction="none"),
        ],
    )
    def loss(x: Any, labels: Any, weights: Any, *, reduction: str, ignore_index: int | None) -> Any:
        dtype = promote(*(each.dtype for each in (x, weights) if each is not None))
        count, axes, wide = x.size(1), (1 - x.rank,), compute_dtype(dtype)
        numbers = np.arange(count, dtype=_INT32).reshape(count, *[1] * (x.rank - 2))
        ignored = None if ignore_index is None or ignore_index >= 2**63 else ignore_index
        labels = as_dtype_of(ops.expand_dims(labels, 1), INT64)
        classes = _checked(labels, count=count, ignore_index=ignored)
        if of_each is _cross_entropy:  # a 16-bit loss could overflow before it is weighted
            x = x.astype(wide)
        losses = ops.select(classes >= 0, of_each(x, numbers, classes, axes=axes).astype(wide), 0)
        if weights is None:
            shares = (classes >= 0).astype(wide)
        else:
            shares = _at_class(ops.reshape(weights, numbers.shape), numbers, classes, axes=axes)
            losses = weighted(losses, shares := shares.astype(wide))
        if reduction == "none":
            return ops.squeeze(losses.astype(dtype), 1)
        summed = ops.reduce_sum(losses)
        return (summed if reduction == "sum" else summed / ops.reduce_sum(shares)).astype(dtype)


_loss_of(
    "nll_loss",
    "Minus the element of x at each label, where x holds log-probabilities.",
    lambda *inputs, axes: -_at_class(*inputs, axes=axes),
)
_loss_of(
    "softmax_cross_entropy", "Minus the log of the softmax of x at each label.", _cross_entropy
)
