"""The tree ensembles of ai.onnx.ml."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT32, FLOAT64, Array
from opsreg.core.errors import Mismatch
from opsreg.core.limits import require_size
from opsreg.graph.runtime.context import MAX_TENSOR_BYTES
from opsreg.onnx.converters import OnnxNode, converts
from opsreg.onnx.forms import OpNode, exports, require
from opsreg.onnx.operators.ml import DOMAIN, as_rows, one_of, option, real
from opsreg.onnx.operators.ml_models import classified, transformed
from opsreg.onnx.operators.nn import in_dtype


def _chosen(name: str, code: int, choices: Sequence[str]) -> str:
    if code not in range(len(choices)):
        raise Mismatch(name, f"a code from 0 to {len(choices) - 1}", code)
    return choices[code]


def _children(node: OnnxNode, branch: str) -> list[int]:
    ids, is_leaf = node[f"nodes_{branch}nodeids"], node[f"nodes_{branch}leafs"]
    if len(ids) != len(is_leaf) or min(ids, default=0) < 0:
        raise Mismatch(f"nodes_{branch}nodeids", f"{len(is_leaf)} indices of 0 or more", len(ids))
    return [~child if leaf else child for child, leaf in zip(ids, is_leaf, strict=True)]


def _members(node: OnnxNode, tests: Sequence[str]) -> dict[str, list[Any]]:
    """`membership_values` has a run that ends in NaN for each node that tests membership."""
    owners = (index for index, test in enumerate(tests) if test == "in")
    owner = next(owners, None)
    members, member_nodes = [], []
    for value in np.ravel(node.get("membership_values", ())).tolist():
        if math.isnan(value):
            owner = next(owners, None)
        elif owner is None:
            raise Mismatch("membership_values", f"{tests.count('in')} sets", "more")
        else:
            members.append(value)
            member_nodes.append(owner)
    return {"members": members, "member_nodes": member_nodes}


@converts("TreeEnsemble", domain=DOMAIN)
def tree_ensemble(node: OnnxNode) -> Any:
    symbols = ("<=", "<", ">=", ">", "==", "!=", "in")
    tests = [_chosen("nodes_modes", code, symbols) for code in node["nodes_modes"].ravel().tolist()]
    aggregates = ("mean", "sum", "min", "max")
    transforms = ("none", "softmax", "logistic", "softmax_zero", "probit")
    splits = node["nodes_splits"].ravel().tolist()
    unused = {index for index, test in enumerate(tests) if test == "in"}  # they may be NaN
    return node.emit(
        "tree_ensemble",
        *node.inputs,
        roots=node["tree_roots"],
        features=node["nodes_featureids"],
        tests=tests,
        thresholds=[0.0 if index in unused else split for index, split in enumerate(splits)],
        if_true=_children(node, "true"),
        if_false=_children(node, "false"),
        nan_is_true=np.flatnonzero(node.get("nodes_missing_value_tracks_true", ())),
        leaf_targets=node["leaf_targetids"],
        leaf_weights=node["leaf_weights"],
        targets=node.get("n_targets", max(node["leaf_targetids"], default=0) + 1),
        aggregate=_chosen("aggregate_function", node["aggregate_function"], aggregates),
        transform=_chosen("post_transform", node["post_transform"], transforms),
        **_members(node, tests),
    )


# The older operators, which exporters still write. They name a node by its tree and an id.

_MODES = {
    "BRANCH_LEQ": "<=",
    "BRANCH_LT": "<",
    "BRANCH_GTE": ">=",
    "BRANCH_GT": ">",
    "BRANCH_EQ": "==",
    "BRANCH_NEQ": "!=",
    "LEAF": "",
}


def _list(node: OnnxNode, name: str, count: int | None = None) -> Array:
    """An attribute that may also come as a tensor, to hold doubles."""
    values = np.ravel(node.get(f"{name}_as_tensor", node.get(name, ())))
    if count is not None and len(values) != count:
        raise Mismatch(name, f"{count} values", len(values))
    return values


class _Trees:
    """Numbers the nodes as `forest_scores` does: branches from 0 up, and leaves from -1 down."""

    def __init__(self, node: OnnxNode) -> None:
        self._node, modes = node, node.get("nodes_modes", ())
        for mode in set(modes) - _MODES.keys():
            raise Mismatch("nodes_modes", f"modes among {', '.join(_MODES)}", repr(mode))
        self._tests = np.array([_MODES[mode] for mode in modes], str)
        self._branches = branches = self._tests != ""
        self.leaf_count = len(modes) - int(branches.sum())
        self._trees, ids = (_list(node, f"nodes_{x}ids", len(modes)) for x in ("tree", "node"))
        numbers = np.where(branches, np.cumsum(branches) - 1, -np.cumsum(~branches)).tolist()
        self._numbers = dict(zip(self._names(self._trees, ids), numbers, strict=True))
        if len(self._numbers) != len(modes):
            raise Mismatch("nodes_nodeids", "ids that differ within a tree", "one twice")

    @staticmethod
    def _names(trees: Array, ids: Array) -> Any:
        return zip(trees.tolist(), ids.tolist(), strict=True)

    def numbers(self, attribute: str, trees: Array, ids: Array) -> list[int]:
        try:
            return [self._numbers[name] for name in self._names(trees, ids)]
        except KeyError as error:
            raise Mismatch(attribute, "nodes that exist", f"(tree, node) {error}") from None

    def _of_branches(self, name: str) -> Array:
        return _list(self._node, name, len(self._branches))[self._branches]

    def attributes(self) -> dict[str, Any]:
        if_true, if_false = (
            self.numbers(name, self._trees[self._branches], self._of_branches(name))
            for name in ("nodes_truenodeids", "nodes_falsenodeids")
        )
        children, tests = {*if_true, *if_false}, self._tests[self._branches]
        roots: dict[int, int] = {}
        for (tree, _), number in self._numbers.items():
            if number not in children:
                roots.setdefault(tree, number)
        nan_is_true = tests == "!="
        if self._node["nodes_missing_value_tracks_true"]:
            nan_is_true |= self._of_branches("nodes_missing_value_tracks_true") != 0
        return {
            "roots": list(roots.values()),
            "features": self._of_branches("nodes_featureids").tolist(),
            "tests": tests.tolist(),
            "thresholds": self._of_branches("nodes_values").tolist(),
            "if_true": if_true,
            "if_false": if_false,
            "nan_is_true": np.flatnonzero(nan_is_true).tolist(),
        }


_AGGREGATES = {
    # The op's name for it, how two weights combine, and what stands for no weight.
    "SUM": ("sum", np.add, 0.0),
    "AVERAGE": ("mean", np.add, 0.0),
    "MIN": ("min", np.minimum, np.inf),
    "MAX": ("max", np.maximum, -np.inf),
}


def _scores(node: OnnxNode, role: str, targets: Array, width: int, aggregate: str) -> Any:
    """Without base values. `role` starts the names of the attributes that hold the weights."""
    x, trees = real(node, as_rows(node, *node.inputs)), _Trees(node)
    owners = (_list(node, f"{role}_{name}", len(targets)) for name in ("treeids", "nodeids"))
    leaves = ~np.array(trees.numbers(f"{role}_nodeids", *owners), np.int64)
    weights = _list(node, f"{role}_weights", len(targets))
    if width < 1 or ((targets < 0) | (targets >= width)).any():
        raise Mismatch(f"{role}_ids", f"values from 0 to {width - 1}", "others")
    require_size((trees.leaf_count, width), FLOAT64, MAX_TENSOR_BYTES)
    name, combine, nothing = _AGGREGATES[aggregate]
    table, used = np.full((trees.leaf_count, width), nothing), leaves >= 0
    combine.at(table, (leaves[used], targets[used].astype(np.int64)), weights[used])
    y = node.emit("forest_scores", x, table.astype(x.dtype), aggregate=name, **trees.attributes())
    return node.emit("select", y == nothing, 0.0, y) if nothing else y


def _with_base(y: Any, base: Array) -> Any:
    if len(base) not in (0, 1, y.shape[1]):
        raise Mismatch("base_values", f"{y.shape[1]} values", len(base))
    return y + base.astype(y.dtype) if base.any() else y


@converts("TreeEnsembleRegressor", domain=DOMAIN)
def tree_regressor(node: OnnxNode) -> Any:
    targets, aggregate = _list(node, "target_ids"), option(node, "aggregate_function", _AGGREGATES)
    y = _scores(node, "target", targets, node.get("n_targets", 1), aggregate)
    return in_dtype(node, transformed(node, _with_base(y, _list(node, "base_values"))), FLOAT32)


@converts("TreeEnsembleClassifier", domain=DOMAIN)
def tree_classifier(node: OnnxNode) -> Any:
    labels = one_of(node, "classlabels_int64s", "classlabels_strings")
    targets, base = _list(node, "class_ids"), _list(node, "base_values")
    if len(labels) != 2 or len(np.unique(targets)) != 1:
        y = _with_base(_scores(node, "class", targets, len(labels), "SUM"), base)
        return classified(node, labels, y, transformed(node, y))
    # The one score is the second class's: a probability, or else a margin.
    y = _with_base(_scores(node, "class", 0 * targets, 1, "SUM"), base[-1:])
    is_probability = node["post_transform"] in ("NONE", "PROBIT")
    is_probability &= bool((_list(node, "class_weights") >= 0).all())
    y = node.emit("concat", 1 - y if is_probability else -y, y, axis=1)
    return classified(node, labels, y, transformed(node, y))


@exports("forest_scores", "TreeEnsemble")
def export_forest_scores(node: OpNode) -> Any:
    """A leaf of TreeEnsemble has one target, so the trees are written once for each."""
    x, leaves = node.inputs
    columns = leaves.contents.T.tolist()
    require(bool(columns), "TreeEnsemble needs a target")
    shared = {**node.attributes, "leaf_targets": [0] * leaves.size(0)}
    scores = [node.draft.op("tree_ensemble", x, leaf_weights=each, **shared) for each in columns]
    return node.onnx("Concat", *scores, axis=1)
