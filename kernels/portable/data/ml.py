"""Thresholds, label tables and decision trees."""

from typing import Any

import numpy as np

from opsreg.core.attributes import once_per_table
from opsreg.core.dtypes import Array
from opsreg.core.weights import prepared

from ..pieces import fitting, pieces
from ..support import in_float64, planned, portable, strings_in, widened


@portable()
def binarize(xp: Any, x: Array, *, threshold: float) -> Array:
    return widened(x) > threshold


def _key_order(keys: Array, xp: Any) -> Array:
    return xp.argsort(widened(keys), kind="stable")


@portable()
def label_encode(xp: Any, x: Array, keys: Array, values: Array, default: Array) -> Array:
    if not keys.size:
        return xp.broadcast_to(default.reshape(()), x.shape)
    if x.dtype.hasobject:
        strings_in(x, "x")
        strings_in(keys, "keys")
    if (order := prepared(keys, _key_order, xp)) is None:
        order = _key_order(keys, xp)
    labels, keys = widened(x).reshape(-1), widened(keys)
    nearest = order[xp.searchsorted(keys, labels, side="right", sorter=order) - 1]
    key = keys[nearest]
    found = (key == labels) | ((key != key) & (labels != labels))
    return xp.where(found, values[nearest], default.reshape(1)).reshape(x.shape)


_PASSES = {
    # Whether a value below, at and above the threshold passes.
    "<=": (True, True, False),
    "<": (True, False, False),
    ">=": (False, True, True),
    ">": (False, False, True),
    "==": (False, True, False),
    "!=": (True, False, True),
    "in": (False, True, False),  # a member counts as at the threshold, and any other as below
}


NODE = np.dtype([("threshold", "f8"), ("feature", "i8"), ("children", "i4", 4)])
"""The children are for a value below, at and above the threshold, and for NaN."""
_TABLES = (
    *("features", "roots", "thresholds", "if_false", "if_true", "tests", "nan_is_true"),
    *("member_nodes", "members", "leaf_targets", "leaf_weights"),
)


class Forest:
    """The attributes of `tree_ensemble` as arrays, walked by all rows and trees at once."""

    def __init__(self, **tables: Any) -> None:
        tests, count = tables["tests"], len(tables["tests"])
        passes = np.zeros((count, 4), bool)
        passes[:, :3] = np.reshape([_PASSES[test] for test in tests], (count, 3))
        passes[list(tables["nan_is_true"]), 3] = True
        self.nodes = np.zeros(count + 1, NODE)  # a row at its leaf still reads the first
        nodes = self.nodes[:count]
        nodes["feature"], nodes["threshold"] = tables["features"], tables["thresholds"]
        nodes["threshold"][[test == "in" for test in tests]] = np.nan
        nodes["children"] = np.where(passes.T, tables["if_true"], tables["if_false"]).T
        self.roots = np.array(tables["roots"], np.int64)
        # A complex number holds a pair of node and value, for `isin` to find.
        pairs = zip(tables["member_nodes"], tables["members"], strict=True)
        self.members = np.array([complex(*pair) for pair in pairs if tests[pair[0]] == "in"])
        self.leaf_targets = np.array(tables["leaf_targets"], np.int64)
        self.leaf_weights = np.array(tables["leaf_weights"], np.float64)

    def leaves(self, x: Array) -> Array:
        """The leaf that each row reaches in each tree."""
        places = np.tile(self.roots, len(x))
        walking = np.flatnonzero(places >= 0)
        while walking.size:
            nodes = places[walking]
            values = x[walking // len(self.roots), self.nodes["feature"][nodes]]
            places[walking] = children = self._children(nodes, values)
            walking = walking[children >= 0]
        return ~places.reshape(len(x), len(self.roots))

    def _children(self, nodes: Array, values: Array) -> Array:
        thresholds = self.nodes["threshold"][nodes]
        ways = np.add(values >= thresholds, values > thresholds, dtype=int)
        if self.members.size:
            pairs = nodes.astype(complex)
            pairs.imag = values
            ways += np.isin(pairs, self.members)
        return self.nodes["children"][nodes, np.where(np.isnan(values), 3, ways)]


_built = once_per_table(Forest)


def forest_of(**arguments: Any) -> Forest:
    """From the attributes of `tree_ensemble`, or those of `forest_scores`, which has fewer."""
    return _built(**{name: arguments.get(name, ()) for name in _TABLES})


def _scores(forest: Forest, leaves: Array, targets: int, aggregate: str) -> Array:
    rows, trees = leaves.shape
    places = (np.arange(rows)[:, None] * targets + forest.leaf_targets[leaves]).reshape(-1)
    weights = forest.leaf_weights[leaves].reshape(-1)
    scores = np.zeros(rows * targets)
    if aggregate in ("min", "max"):
        scores[places] = weights
        (np.minimum if aggregate == "min" else np.maximum).at(scores, places, weights)
    else:
        np.add.at(scores, places, weights)
    return scores.reshape(rows, targets) / (max(trees, 1) if aggregate == "mean" else 1)


def _transformed(scores: Array, transform: str) -> Array:
    from scipy import special  # slow to import, and only this needs it

    if transform == "softmax_zero":  # zeros take no part, and stay
        shares = special.softmax(np.where(scores == 0, -np.inf, scores), axis=1)
        return np.where(scores == 0, 0, shares)
    if transform == "softmax":
        return special.softmax(scores, axis=1)
    return special.expit(scores) if transform == "logistic" else special.ndtri(scores)


@planned(forest=forest_of)
def tree_ensemble(
    xp: Any, x: Array, *, forest: Forest, targets: int, aggregate: str, transform: str
) -> Array:
    y = np.empty((len(x), targets), x.dtype)
    for rows in pieces(len(x), fitting(xp, len(forest.roots) + x.shape[1] + targets)):
        scores = _scores(forest, forest.leaves(in_float64(x[rows])), targets, aggregate)
        y[rows] = scores if transform == "none" else _transformed(scores, transform)
    return y
