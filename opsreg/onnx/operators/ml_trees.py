"""The tree ensembles of ai.onnx.ml."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.core.dtypes import FLOAT64, Array, DType, compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.limits import require_size
from opsreg.graph.runtime.context import MAX_TENSOR_BYTES
from opsreg.onnx.converters import OnnxNode, converts
from opsreg.onnx.forms import OpNode, exports, require
from opsreg.onnx.operators.ml import DOMAIN, as_rows, listed, only_list, real
from opsreg.onnx.operators.ml_models import classified, transformed

_TESTS = ("<=", "<", ">=", ">", "==", "!=", "in")
_COMBINATIONS = ("mean", "sum", "min", "max")
_TRANSFORMS = ("none", "softmax", "logistic", "softmax_zero", "probit")
"""Each in the order of TreeEnsemble's codes."""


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
    tests = [_chosen("nodes_modes", code, _TESTS) for code in node["nodes_modes"].ravel().tolist()]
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
        aggregate=_chosen("aggregate_function", node["aggregate_function"], _COMBINATIONS),
        transform=_chosen("post_transform", node["post_transform"], _TRANSFORMS),
        **_members(node, tests),
    )


@exports("tree_ensemble", operator="TreeEnsemble")
def export_tree_ensemble(node: OpNode) -> Any:
    (x,), transform = node.inputs, node["transform"]
    x = node.cast(x, compute_dtype(x.dtype))
    # A tree that is a lone leaf needs a node, both of whose branches are that leaf.
    lone, count = [root for root in node["roots"] if root < 0], len(node["tests"])
    added = iter(range(count, count + len(lone)))
    branches: dict[str, Any] = {}
    for side in ("true", "false"):
        children = [*node[f"if_{side}"], *lone]
        branches[f"nodes_{side}nodeids"] = [max(child, ~child) for child in children]
        branches[f"nodes_{side}leafs"] = [int(child < 0) for child in children]
    nan_is_true = np.isin(np.arange(count + len(lone)), node["nan_is_true"])
    scores = node.onnx(
        "TreeEnsemble",
        x,
        domain=DOMAIN,
        tree_roots=[root if root >= 0 else next(added) for root in node["roots"]],
        nodes_featureids=[*node["features"], *[0] * len(lone)],
        nodes_modes=np.array([*map(_TESTS.index, node["tests"]), *[0] * len(lone)], np.uint8),
        nodes_splits=_held_in(x.dtype, [*node["thresholds"], *[0] * len(lone)]),
        nodes_missing_value_tracks_true=nan_is_true.astype(int).tolist(),
        membership_values=_held_in(x.dtype, sets) if (sets := _member_sets(node)) else None,
        leaf_targetids=node["leaf_targets"],
        leaf_weights=np.array(node["leaf_weights"], x.dtype),
        n_targets=node["targets"],
        aggregate_function=_COMBINATIONS.index(node["aggregate"]),
        post_transform={"softmax_zero": 3, "probit": 4}.get(transform, 0),
        **branches,
    )
    # ONNX Runtime swaps the codes of these two.
    after = {"softmax": "Softmax", "logistic": "Sigmoid"}.get(transform)
    return node.onnx(after, scores) if after else scores


def _held_in(dtype: DType, numbers: list[float]) -> Array:
    array = np.array(numbers, dtype)
    require(np.array_equal(array, numbers, equal_nan=True), f"{dtype} would round a threshold")
    return array


def _member_sets(node: OpNode) -> list[float]:
    """A run that ends in NaN for each node that tests membership."""
    sets: dict[int, list[float]] = {i: [] for i, test in enumerate(node["tests"]) if test == "in"}
    for member, owner in zip(node["members"], node["member_nodes"], strict=True):
        sets.get(owner, []).append(member)
    return [value for members in sets.values() for value in (*members, np.nan)]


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


class _Trees:
    """Numbers the nodes as `forest_scores` does: branches from 0 up, and leaves from -1 down."""

    def __init__(self, node: OnnxNode) -> None:
        self._node, modes = node, node.get("nodes_modes", ())
        for mode in set(modes) - _MODES.keys():
            raise Mismatch("nodes_modes", f"modes among {', '.join(_MODES)}", repr(mode))
        self._tests = np.array([_MODES[mode] for mode in modes], str)
        self._branches = branches = self._tests != ""
        self.leaf_count = len(modes) - int(branches.sum())
        self._trees, ids = (listed(node, f"nodes_{x}ids", len(modes)) for x in ("tree", "node"))
        numbers = np.where(branches, np.cumsum(branches) - 1, -np.cumsum(~branches)).tolist()
        names = zip(self._trees.tolist(), ids.tolist(), strict=True)
        self._numbers = dict(zip(names, numbers, strict=True))
        if len(self._numbers) != len(modes):
            raise Mismatch("nodes_nodeids", "ids that differ within a tree", "one twice")

    def numbers(self, attribute: str, trees: Array, ids: Array) -> list[int]:
        try:
            return [self._numbers[name] for name in zip(trees.tolist(), ids.tolist(), strict=True)]
        except KeyError as error:
            raise Mismatch(attribute, "nodes that exist", f"(tree, node) {error}") from None

    def _of_branches(self, name: str) -> Array:
        return listed(self._node, name, len(self._branches))[self._branches]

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
    x, trees = real(as_rows(*node.inputs)), _Trees(node)
    owners = (listed(node, f"{role}_{name}", len(targets)) for name in ("treeids", "nodeids"))
    leaves = ~np.array(trees.numbers(f"{role}_nodeids", *owners), np.int64)
    weights = listed(node, f"{role}_weights", len(targets))
    if width < 1 or ((targets < 0) | (targets >= width)).any():
        raise Mismatch(f"{role}_ids", f"values from 0 to {width - 1}", "others")
    require_size((trees.leaf_count, width), FLOAT64, MAX_TENSOR_BYTES)
    name, combine, nothing = _AGGREGATES[aggregate]
    table, used = np.full((trees.leaf_count, width), nothing), leaves >= 0
    combine.at(table, (leaves[used], targets[used].astype(np.int64)), weights[used])
    y = ops.forest_scores(x, table.astype(x.dtype), aggregate=name, **trees.attributes())
    return ops.select(y == nothing, 0.0, y) if nothing else y


def _with_base(y: Any, base: Array) -> Any:
    if len(base) not in (0, 1, y.shape[1]):
        raise Mismatch("base_values", f"{y.shape[1]} values", len(base))
    return y + base.astype(y.dtype) if base.any() else y


@converts("TreeEnsembleRegressor", domain=DOMAIN)
def tree_regressor(node: OnnxNode) -> Any:
    targets, aggregate = listed(node, "target_ids"), node.one_of("aggregate_function", _AGGREGATES)
    y = _scores(node, "target", targets, node.get("n_targets", 1), aggregate)
    return transformed(node, _with_base(y, listed(node, "base_values")))


@converts("TreeEnsembleClassifier", domain=DOMAIN)
def tree_classifier(node: OnnxNode) -> Any:
    labels = only_list(node, "classlabels_int64s", "classlabels_strings")
    targets, base = listed(node, "class_ids"), listed(node, "base_values")
    if len(labels) != 2 or len(np.unique(targets)) != 1:
        y = _with_base(_scores(node, "class", targets, len(labels), "SUM"), base)
        return classified(node, labels, y, y)
    # The one score is the second class's: a probability, or else a margin.
    y = _with_base(_scores(node, "class", 0 * targets, 1, "SUM"), base[-1:])
    is_probability = node["post_transform"] in ("NONE", "PROBIT")
    is_probability &= bool((listed(node, "class_weights") >= 0).all())
    y = ops.concat(1 - y if is_probability else -y, y, axis=1)
    return classified(node, labels, y, y)


@exports("forest_scores", operator="TreeEnsemble")
def export_forest_scores(node: OpNode) -> Any:
    """A leaf of TreeEnsemble has one target, so the trees are written once for each."""
    x, leaves = node.inputs
    columns = leaves.contents.T.tolist()
    require(bool(columns), "TreeEnsemble needs a target")
    shared = {**node.attributes, "leaf_targets": [0] * leaves.size(0)}
    scores = [node.draft.op("tree_ensemble", x, leaf_weights=each, **shared) for each in columns]
    return node.onnx("Concat", *scores, axis=1)
