"""The linear models and support vector machines of ai.onnx.ml."""

import itertools
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of
from opsreg.core.dtypes import FLOAT32, FLOAT64, Array
from opsreg.core.errors import Mismatch
from opsreg.onnx.converters import OnnxNode, Value, converts
from opsreg.onnx.operators.ml import DOMAIN, as_rows, listed, only_list, real

_TRANSFORMS = {"SOFTMAX": "softmax", "LOGISTIC": "sigmoid", "PROBIT": "probit"}


def transformed(node: OnnxNode, scores: Value) -> Any:
    """The scores as the operator gives them."""
    transform = node.one_of("post_transform", ("NONE", "SOFTMAX_ZERO", *_TRANSFORMS))
    if transform == "SOFTMAX_ZERO":  # zeros take no part, and stay
        shares = ops.softmax(ops.select(scores == 0, -np.inf, scores))
        scores = ops.select(scores == 0, scores, shares)
    elif transform != "NONE":
        scores = node.emit(_TRANSFORMS[transform], scores)
    return as_dtype_of(scores, FLOAT32)


def classified(node: OnnxNode, labels: Array, votes: Value, scores: Value) -> Any:
    """A classifier's outputs: the first label with the most votes, and the scores."""
    if votes.shape[1] != len(labels):
        raise Mismatch("classlabels_*", f"{votes.shape[1]} labels", len(labels))
    return ops.gather(labels, ops.argmax(votes, axis=1)), transformed(node, scores)


def _matrix(node: OnnxNode, name: str, rows: int) -> Array:
    values = np.array(node.get(name, ()), FLOAT64)
    if rows < 1 or not values.size or values.size % rows:
        raise Mismatch(name, f"{rows} rows of one length", f"{values.size} values")
    return values.reshape(rows, -1)


def _linear(node: OnnxNode, rows: int, intercepts: str) -> Any:
    x = real(as_rows(*node.inputs))
    y = x @ _matrix(node, "coefficients", rows).T.astype(x.dtype, order="C")
    if len(offsets := node[intercepts] or [0]) not in (1, rows):
        raise Mismatch(intercepts, f"{rows} values", len(offsets))
    return y + np.array(offsets, x.dtype)


def _for_both_classes(margin: Value) -> Any:
    return ops.concat(-margin, margin, axis=1)


@converts("LinearRegressor", domain=DOMAIN)
def linear_regressor(node: OnnxNode) -> Any:
    return transformed(node, _linear(node, node["targets"], "intercepts"))


@converts("LinearClassifier", domain=DOMAIN)
def linear_classifier(node: OnnxNode) -> Any:
    """multi_class only records how the model was trained."""
    labels = only_list(node, "classlabels_ints", "classlabels_strings")
    rows = len(node["intercepts"] or ()) or len(node["coefficients"]) // node.inputs[0].size(-1)
    y = _linear(node, rows, "intercepts")
    y = _for_both_classes(y) if rows == 1 and len(labels) == 2 else y
    return classified(node, labels, y, y)


def _kernel(node: OnnxNode, vectors: int) -> Any:
    """Of each row and each support vector. In float64, since decisions are sums that cancel."""
    kind = node.one_of("kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"))
    if len(parameters := node["kernel_params"] or (0.0, 0.0, 0.0)) != 3:
        raise Mismatch("kernel_params", "gamma, coef0 and degree", parameters)
    gamma, offset, degree = parameters
    x = as_dtype_of(as_rows(*node.inputs), FLOAT64)
    supports = _matrix(node, "support_vectors", vectors)
    if kind == "RBF":  # centred, so that expanding the squared distance cancels little
        x, supports = x - supports.mean(0), supports - supports.mean(0)
    products = x @ supports.T.copy()
    if kind == "RBF":
        squares = ops.reduce_sqnorm(x, axes=(1,), keepdims=True)
        return ops.exp((2 * products - squares - (supports**2).sum(1)) * gamma)
    if kind == "POLY":
        return (products * gamma + offset) ** degree
    return products if kind == "LINEAR" else ops.tanh(products * gamma + offset)


@converts("SVMRegressor", domain=DOMAIN)
def svm_regressor(node: OnnxNode) -> Any:
    if vectors := node["n_supports"]:
        y = _kernel(node, vectors) @ listed(node, "coefficients", vectors)[:, None]
        y = y + listed(node, "rho", 1)
    else:
        y = _linear(node, 1, "rho")
    if node["one_class"]:
        y = ops.select(y > 0, np.float32(1), np.float32(-1))
    return transformed(node, y)


def _decisions(node: OnnxNode, counts: Any, pairs: list[tuple[int, int]]) -> Any:
    """For each pair of classes, positive where the first wins. The layout is LIBSVM's."""
    kernel, ends = _kernel(node, sum(counts)), np.cumsum(counts)
    given = listed(node, "coefficients", (len(counts) - 1) * ends[-1]).reshape(-1, ends[-1])
    spans = [slice(end - count, end) for end, count in zip(ends, counts, strict=True)]
    weights = np.zeros((ends[-1], len(pairs)))
    for column, (first, second) in enumerate(pairs):
        weights[spans[first], column] = given[second - 1, spans[first]]
        weights[spans[second], column] = given[first, spans[second]]
    return kernel @ weights + listed(node, "rho", len(pairs))


@converts("SVMClassifier", domain=DOMAIN)
def svm_classifier(node: OnnxNode) -> Any:
    labels = only_list(node, "classlabels_ints", "classlabels_strings")
    counts = node.get("vectors_per_class", ())
    if not any(counts):
        y = _linear(node, len(labels), "rho")
        return classified(node, labels, y, y)
    if len(counts) != len(labels) or len(counts) < 2 or min(counts) < 0:
        raise Mismatch("vectors_per_class", "a count for each of two classes or more", counts)
    pairs = list(itertools.combinations(range(len(labels)), 2))
    y = _decisions(node, counts, pairs)
    first, second = np.eye(len(labels))[np.transpose(pairs)]
    votes = (y > 0).astype(FLOAT64) @ (first - second) + second.sum(0)
    if node["prob_a"]:
        slope, offset = (listed(node, name, len(pairs)) for name in ("prob_a", "prob_b"))
        chances = node.emit("clip", ops.sigmoid(-(y * slope + offset)), 1e-7, 1 - 1e-7)
        y = ops.couple_pairs(chances, classes=len(labels))
    elif len(pairs) == 1:
        y = _for_both_classes(y)
    return classified(node, labels, votes, y)
