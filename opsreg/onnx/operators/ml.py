"""ArrayFeatureExtractor, Binarizer, LabelEncoder and TreeEnsemble, of the domain ai.onnx.ml."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch
from opsreg.onnx.converters import OnnxNode, converts, maps

_DOMAIN = "ai.onnx.ml"

maps("Binarizer", "binarize", domain=_DOMAIN, threshold="threshold")


@converts("ArrayFeatureExtractor", domain=_DOMAIN)
def array_feature_extractor(node: OnnxNode) -> Any:
    """A vector is taken for one row of features."""
    x, indices = node.inputs
    shape = [1, -1] if x.rank == 1 else [-1]
    return node.emit("gather", x, node.emit("reshape", indices, shape), axis=-1)


def _labels(node: OnnxNode, role: str) -> Array:
    """The one attribute that holds a LabelEncoder's keys or values."""
    dtypes = {"tensor": None, "strings": object, "int64s": np.int64, "floats": np.float32}
    given = [kind for kind in dtypes if node[f"{role}_{kind}"] is not None]
    if len(given) != 1:
        raise Mismatch(f"{role}_*", "exactly one attribute", len(given))
    return np.array(node[f"{role}_{given[0]}"], dtypes[given[0]])


def _default(node: OnnxNode, values: Array) -> Array:
    if node["default_tensor"] is not None:
        return node["default_tensor"]
    kind = {"O": "string", "f": "float"}.get(values.dtype.kind, "int64")
    return np.array(node[f"default_{kind}"]).astype(values.dtype)


@converts("LabelEncoder", domain=_DOMAIN)
def label_encoder(node: OnnxNode) -> Any:
    (x,) = node.inputs
    if node.opset >= 2:
        keys, values = _labels(node, "keys"), _labels(node, "values")
    else:  # between names and their positions, in the direction that the input's dtype gives
        names = np.array(node.get("classes_strings", ()), object)
        numbers = np.arange(len(names))
        keys, values = (names, numbers) if x.dtype.hasobject else (numbers, names)
    return node.emit("label_encode", x, keys, values, _default(node, values))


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


@converts("TreeEnsemble", domain=_DOMAIN)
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
