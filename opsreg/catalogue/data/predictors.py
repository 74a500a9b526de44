"""What classical models predict with: forests whose leaves are vectors, and probabilities."""

from typing import Any

import numpy as np

from opsreg.catalogue.data import ml
from opsreg.catalogue.signatures import LIKE_X
from opsreg.declaring import Attribute, Family, Sample, TensorSpec

family = Family("predictors")


def trees_valid(x: TensorSpec, leaves: TensorSpec, **trees: Any) -> None:
    """The lists of nodes have one length, and every index in them points to what exists."""
    ml.require_tables(width=x.shape[1], count=leaves.shape[0], known=ml.COMPARISONS, **trees)


def _sample(x: Any = (9, 2), leaves: Any = (4, 3), **changes: Any) -> Sample:
    trees = {"roots": (0, 2, -2), "tests": ("<=", ">", "<"), "thresholds": (0.0, 0.5, -0.25)}
    return Sample(x, leaves, **{**ml.SAMPLE_NODES, **trees, **changes})


family.declare(
    "forest_scores",
    """The rows of `leaves` that a row of x reaches in a forest of decision trees, combined.

    A node tests one feature and goes on to a child: node i for i >= 0, otherwise leaf -1 - i.
    `tree_ensemble` is the form in which a leaf has one score. Without trees, all scores are 0.
    """,
    inputs=["x", "leaves"],
    attributes=[*ml.node_attributes(ml.COMPARISONS), ml.AGGREGATE],
    shapes={"x": "rows columns", "leaves": "count targets", "y": "rows targets"},
    dtype_of={"y": "x"},
    constraints=[trees_valid, ml.no_cycle],
    cpu_only=True,
    samples=[
        _sample(),
        _sample(aggregate="mean", nan_is_true=(0,), tests=(">=", "!=", "==")),
        _sample(aggregate="min"),
        _sample(aggregate="max"),
        _sample(leaves=(3, 3), violates="trees_valid"),
        _sample(if_true=(1, 0, -4), violates="no_cycle"),
    ],
)

_CHANCES = np.array([[0.5, 0.25, 0.875], [0.0625, 0.75, 0.625]])

family.declare(
    "probit",
    "The value below which a standard normal variable falls with probability x.",
    inputs=["x"],
    cpu_only=True,
    samples=[Sample(_CHANCES)],
    **LIKE_X,
)


family.declare(
    "couple_pairs",
    """Each class's probability, from the probability in each pair that the first beats the second.

    The pairs are in the order (0, 1), (0, 2) ... (1, 2) .... This is the second method of Wu, Lin
    and Weng. It stops where LIBSVM does, once the residual is under 0.005 / classes.
    """,
    inputs=["x"],
    attributes=[Attribute("classes", "int", range="[2, inf)")],
    shapes={"x": "rows classes*(classes-1)//2", "y": "rows classes"},
    cpu_only=True,
    samples=[Sample(_CHANCES, classes=3), Sample(_CHANCES[:, 1:2], classes=2)],
)
