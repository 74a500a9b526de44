"""The linear models and support vector machines of ai.onnx.ml."""

import itertools
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT32, FLOAT64, Array
from opsreg.core.errors import Mismatch
from opsreg.onnx.converters import OnnxNode, Value, converts
from opsreg.onnx.operators.ml import DOMAIN, as_rows, one_of, option, real
from opsreg.onnx.operators.nn import in_dtype

_TRANSFORMS = {
    "NONE": "",
    "SOFTMAX": "softmax",
    "SOFTMAX_ZERO": "softmax",
    "LOGISTIC": "sigmoid",
    "PROBIT": "probit",
}


def transformed(node: OnnxNode, scores: Value) -> Any:
    transform = option(node, "post_transform", _TRANSFORMS)
    if transform == "SOFTMAX_ZERO":  # zeros take no part, and stay
        shares = node.emit("softmax", node.emit("select", scores == 0, -np.inf, scores))
        return node.emit("select", scores == 0, scores, shares)
    return scores if transform == "NONE" else node.emit(_TRANSFORMS[transform], scores)


def classified(node: OnnxNode, labels: Array, votes: Value, scores: Value) -> Any:
    """A classifier's outputs: the first label with the most votes, and the scores."""
    if votes.shape[1] != len(labels):
        raise Mismatch("classlabels_*", f"{votes.shape[1]} labels", len(labels))
    winners = node.emit("argmax", votes, axis=1)
    return node.emit("gather", labels, winners), in_dtype(node, scores, FLOAT32)


def _matrix(node: OnnxNode, name: str, rows: int) -> Array:
    values = np.array(node.get(name, ()), FLOAT64)
    if rows < 1 or not values.size or values.size % rows:
        raise Mismatch(name, f"{rows} rows of one length", f"{values.size} values")
    return values.reshape(rows, -1)


def _linear(node: OnnxNode, rows: int, intercepts: str) -> Any:
    x = real(node, as_rows(node, *node.inputs))
    y = x @ _matrix(node, "coefficients", rows).T.astype(x.dtype, order="C")
    if len(offsets := node[intercepts] or [0]) not in (1, rows):
        raise Mismatch(intercepts, f"{rows} values", len(offsets))
    return y + np.array(offsets, x.dtype)


def _for_both_classes(node: OnnxNode, margin: Value) -> Any:
    return node.emit("concat", -margin, margin, axis=1)


@converts("LinearRegressor", domain=DOMAIN)
def linear_regressor(node: OnnxNode) -> Any:
    return in_dtype(node, transformed(node, _linear(node, node["targets"], "intercepts")), FLOAT32)


@converts("LinearClassifier", domain=DOMAIN)
def linear_classifier(node: OnnxNode) -> Any:
    """multi_class only records how the model was trained."""
    labels = one_of(node, "classlabels_ints", "classlabels_strings")
    rows = len(node["intercepts"] or ()) or len(node["coefficients"]) // node.inputs[0].size(-1)
    y = _linear(node, rows, "intercepts")
    y = _for_both_classes(node, y) if rows == 1 and len(labels) == 2 else y
    return classified(node, labels, y, transformed(node, y))


def _kernel(node: OnnxNode, vectors: int) -> Any:
    """Of each row and each support vector. In float64, since decisions are sums that cancel."""
    kind = option(node, "kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"))
    if len(parameters := node["kernel_params"] or (0.0, 0.0, 0.0)) != 3:
        raise Mismatch("kernel_params", "gamma, coef0 and degree", parameters)
    gamma, offset, degree = parameters
    x = in_dtype(node, as_rows(node, *node.inputs), FLOAT64)
    supports = _matrix(node, "support_vectors", vectors)
    if kind == "RBF":  # centred, so that expanding the squared distance cancels little
        x, supports = x - supports.mean(0), supports - supports.mean(0)
    products = x @ supports.T.copy()
    if kind == "RBF":
        squares = node.emit("reduce_sqnorm", x, axes=(1,), keepdims=True)
        return node.emit("exp", (2 * products - squares - (supports**2).sum(1)) * gamma)
    if kind == "POLY":
        return (products * gamma + offset) ** degree
    return products if kind == "LINEAR" else node.emit("tanh", products * gamma + offset)


def _values(node: OnnxNode, name: str, count: int) -> Array:
    values = np.array(node.get(name, ()), FLOAT64)
    if len(values) != count:
        raise Mismatch(name, f"{count} values", len(values))
    return values


@converts("SVMRegressor", domain=DOMAIN)
def svm_regressor(node: OnnxNode) -> Any:
    if vectors := node["n_supports"]:
        y = _kernel(node, vectors) @ _values(node, "coefficients", vectors)[:, None]
        y = y + _values(node, "rho", 1)
    else:
        y = _linear(node, 1, "rho")
    if node["one_class"]:
        y = node.emit("select", y > 0, np.float32(1), np.float32(-1))
    return in_dtype(node, transformed(node, y), FLOAT32)


def _decisions(node: OnnxNode, counts: Any, pairs: list[tuple[int, int]]) -> Any:
    """For each pair of classes, positive where the first wins. The layout is LIBSVM's."""
    kernel, ends = _kernel(node, sum(counts)), np.cumsum(counts)
    given = _values(node, "coefficients", (len(counts) - 1) * ends[-1]).reshape(-1, ends[-1])
    spans = [slice(end - count, end) for end, count in zip(ends, counts, strict=True)]
    weights = np.zeros((ends[-1], len(pairs)))
    for column, (first, second) in enumerate(pairs):
        weights[spans[first], column] = given[second - 1, spans[first]]
        weights[spans[second], column] = given[first, spans[second]]
    return kernel @ weights + _values(node, "rho", len(pairs))


@converts("SVMClassifier", domain=DOMAIN)
def svm_classifier(node: OnnxNode) -> Any:
    labels = one_of(node, "classlabels_ints", "classlabels_strings")
    counts = node.get("vectors_per_class", ())
    if not any(counts):
        y = _linear(node, len(labels), "rho")
        return classified(node, labels, y, transformed(node, y))
    if len(counts) != len(labels) or len(counts) < 2 or min(counts) < 0:
        raise Mismatch("vectors_per_class", "a count for each of two classes or more", counts)
    pairs = list(itertools.combinations(range(len(labels)), 2))
    y = _decisions(node, counts, pairs)
    first, second = np.eye(len(labels))[np.transpose(pairs)]
    votes = (y > 0).astype(FLOAT64) @ (first - second) + second.sum(0)
    if node["prob_a"]:
        slope, offset = (_values(node, name, len(pairs)) for name in ("prob_a", "prob_b"))
        chances = node.emit("clip", node.emit("sigmoid", -(y * slope + offset)), 1e-7, 1 - 1e-7)
        y = node.emit("couple_pairs", chances, classes=len(labels))
    elif len(pairs) == 1:
        y = _for_both_classes(node, y)
    return classified(node, labels, votes, transformed(node, y))
