"""Losses for classification, from integer labels."""

import numpy as np

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import promote
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Sample
from opsreg.core.rules import rank_at_least, shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.declaring.family import Family

family = Family("loss")


def labels_match(x: TensorSpec, labels: TensorSpec) -> None:
    """labels has the shape of x without axis 1, which holds the classes."""
    expected = x.shape[:1] + x.shape[2:]
    if shapes_differ(labels.shape, expected):
        reason = f"for x of shape {x.shape}"
        raise Mismatch("labels", f"shape {expected}, {reason}", f"shape {labels.shape}")


def weights_match(x: TensorSpec, weights: TensorSpec | None) -> None:
    """weights has a value for each class."""
    if weights is not None and shapes_differ(weights.shape, x.shape[1:2]):
        expected = f"shape {x.shape[1:2]}, for x of shape {x.shape}"
        raise Mismatch("weights", expected, f"shape {weights.shape}")


def _loss(
    x: TensorSpec, labels: TensorSpec, weights: TensorSpec | None, reduction: str
) -> TensorSpec:
    dtype = promote(*(spec.dtype for spec in (x, weights) if spec))
    return TensorSpec(labels.shape if reduction == "none" else (), dtype)


_LABELS = np.array([2, 0, 1, 2])
_WEIGHTS = np.array([0.5, 2.0, 1.25])

for name, doc in {
    "nll_loss": "Minus the element of x at each label, where x holds log-probabilities.",
    "softmax_cross_entropy": "Minus the log of the softmax of x at each label.",
}.items():
    family.declare(
        name,
        f"{doc}\n\nx is (batch, classes, ...). The mean divides by the labels' total weight.",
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
        constraints=[rank_at_least("x", 2), labels_match, weights_match],
        infer=_loss,
        gradient=True,
        samples=[
            Sample((4, 3), _LABELS, None),
            Sample((4, 3), _LABELS, _WEIGHTS, ignore_index=1),
            Sample((2, 3, 2), np.array([[0, -9], [2, 1]]), None, reduction="sum", ignore_index=-9),
            Sample((2, 3, 2), _LABELS.reshape(2, 2), _WEIGHTS, reduction="none"),
            Sample((4,), _LABELS, None, violates="x_rank"),
            Sample((3, 4), _LABELS, None, violates="labels_match"),
            Sample((4, 5), _LABELS, _WEIGHTS, violates="weights_match"),
        ],
    )
