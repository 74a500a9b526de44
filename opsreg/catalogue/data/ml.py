"""Classical machine learning: thresholds, label tables and decision trees."""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from opsreg.catalogue.checks import one_number
from opsreg.catalogue.signatures import LIKE_X, SORTABLE
from opsreg.core.attributes import once_per_table
from opsreg.core.dtypes import EVERY_DTYPE, REALS
from opsreg.core.spec import Dim
from opsreg.declaring import Attribute, Family, Input, Mismatch, Sample, TensorSpec

family = Family("ml")

family.declare(
    "binarize",
    "1 where x is above a threshold, and 0 elsewhere.",
    inputs=[Input("x", REALS)],
    attributes=[Attribute("threshold", "float", 0.0)],
    samples=[Sample((3, 4)), Sample(np.array([0.0, 1.0, 2.0]), threshold=1.0)],
    **LIKE_X,
)


_KEYS = np.array([4.0, 1.0, 2.0, 1.0])

family.declare(
    "label_encode",
    """The value of the key that each element equals, or the default.

    NaN equals NaN, and the last of equal keys counts.
    """,
    inputs=[
        Input("x", SORTABLE),
        Input("keys", SORTABLE),
        Input("values", EVERY_DTYPE),
        Input("default", EVERY_DTYPE),
    ],
    shapes={"x": "*shape", "keys": "n", "values": "n", "y": "*shape"},
    dtype_of={"keys": "x", "default": "values", "y": "values"},
    constraints=[one_number("default")],
    samples=[
        Sample(np.array([[1.0, 0.0], [4.0, 9.0]]), _KEYS, (4,), ()),
        Sample((2,), (0,), (0,), (1,)),
    ],
)

COMPARISONS = ("<=", "<", ">=", ">", "==", "!=")
_TESTS = (*COMPARISONS, "in")
_TRANSFORMS = ("none", "softmax", "logistic", "softmax_zero", "probit")
AGGREGATE = Attribute("aggregate", "str", "sum", choices=["mean", "sum", "min", "max"])
_PARALLEL = {
    "features": ("tests", "thresholds", "if_true", "if_false"),
    "leaf_weights": ("leaf_targets",),
    "members": ("member_nodes",),
}


def tables_valid(x: TensorSpec, **tables: Any) -> None:
    """Parallel lists have one length, and every index in them points to what exists."""
    require_tables(width=x.shape[1], count=len(tables["leaf_weights"]), known=_TESTS, **tables)


@once_per_table
def require_tables(width: Dim, count: Dim, known: Sequence[str], **given: Any) -> None:
    """For rows of this width and this count of leaves. A table that the op lacks is empty."""
    tables = defaultdict(tuple, given)
    for model, names in _PARALLEL.items():
        for name in names:
            if len(tables[name]) != len(tables[model]):
                expected = f"{len(tables[model])} values, like {model}"
                raise Mismatch(name, expected, len(tables[name]))
    if unknown := set(tables["tests"]).difference(known):
        raise Mismatch("tests", f"tests among {known}", repr(min(unknown)))
    nodes, leaves = len(tables["features"]), count if isinstance(count, int) else 2**62
    allowed = dict.fromkeys(("roots", "if_true", "if_false"), range(-leaves, nodes))
    allowed |= dict.fromkeys(("nan_is_true", "member_nodes"), range(nodes))
    allowed["leaf_targets"] = range(given.get("targets", 0))
    allowed["features"] = range(width if isinstance(width, int) else 2**62)
    for name, valid in allowed.items():
        for value in itertools.filterfalse(valid.__contains__, tables[name]):
            raise Mismatch(name, f"values from {valid.start} to {valid.stop - 1}", value)


@once_per_table
def no_cycle(if_true: tuple[int, ...], if_false: tuple[int, ...]) -> None:
    """No node leads back to itself."""
    if all(not 0 <= to <= at for side in (if_true, if_false) for at, to in enumerate(side)):
        return  # most exporters list a node before its children
    try:
        graphlib.TopologicalSorter(dict(enumerate(zip(if_true, if_false, strict=True)))).prepare()
    except graphlib.CycleError as error:
        actual = f"a cycle through node {error.args[1][0]}"
        raise Mismatch("if_true and if_false", "trees", actual) from None


def node_attributes(tests: Sequence[str]) -> list[Attribute]:
    return [
        Attribute("roots", "ints", doc="The first node of each tree."),
        Attribute("features", "ints", doc="The column that each node tests."),
        Attribute("tests", "strs", doc=f"Each node's test, among {', '.join(tests)}."),
        Attribute("thresholds", "floats"),
        Attribute("if_true", "ints"),
        Attribute("if_false", "ints"),
        Attribute("nan_is_true", "ints", (), "The nodes whose test NaN passes."),
    ]


SAMPLE_NODES = {"features": (0, 1, 1), "if_true": (1, -1, -4), "if_false": (-3, -2, -1)}


def _forest_sample(shape: tuple[int, ...] = (9, 2), **changes: Any) -> Sample:
    forest = {
        "roots": (0, 2),
        "tests": ("<=", ">", "in"),
        "thresholds": (0.0, 0.5, 0.0),
        "members": (0.0, 1.0),
        "member_nodes": (2, 2),
        "leaf_targets": (0, 1, 0, 1),
        "leaf_weights": (0.25, 0.5, 0.125, 0.375),
        "targets": 2,
    }
    return Sample(shape, **{**SAMPLE_NODES, **forest, **changes})


family.declare(
    "tree_ensemble",
    """The scores that a forest of decision trees gives each row of features.

    A node tests one feature and goes on to a child: node i for i >= 0, otherwise leaf -1 - i.
    Each leaf that is reached gives its weight to one target. A target that gets none scores 0.
    """,
    inputs=["x"],
    attributes=[
        *node_attributes(_TESTS),
        Attribute("members", "floats", (), "The values that the `in` tests look for."),
        Attribute("member_nodes", "ints", (), "The node that each member belongs to."),
        Attribute("leaf_targets", "ints"),
        Attribute("leaf_weights", "floats"),
        Attribute("targets", "int", 1, "The number of scores for a row.", range="[1, inf)"),
        AGGREGATE,
        Attribute("transform", "str", "none", choices=_TRANSFORMS),
    ],
    shapes={"x": "rows columns", "y": "rows targets"},
    constraints=[tables_valid, no_cycle],
    cpu_only=True,
    samples=[
        _forest_sample(),
        _forest_sample(aggregate="mean", transform="softmax", nan_is_true=(0,)),
        _forest_sample(aggregate="min", transform="logistic"),
        _forest_sample(aggregate="max", transform="softmax_zero"),
        _forest_sample(transform="probit"),
        _forest_sample((3, 1), violates="tables_valid"),
        _forest_sample(if_true=(1, 0, -4), violates="no_cycle"),
    ],
)
