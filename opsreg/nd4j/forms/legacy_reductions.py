"""ND4J's legacy reductions: of one array, of a pair, and to a position."""

import math
from functools import partial
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import count_along, kept_shape, merged_last, positions, rounded_once
from opsreg.core.dtypes import FLOAT32, FLOATS, INT64, promote
from opsreg.core.opdef import Sample
from opsreg.nd4j.arguments import axes_within, spanning, spanning_patterns
from opsreg.nd4j.checks import largest_magnitude, spread
from opsreg.nd4j.conditions import CONDITION, EPSILON, TESTS_DOC, passes
from opsreg.nd4j.declaring import Function, form
from opsreg.nd4j.kinds import Float, Ints, Number, Real

_X = np.linspace(0.03, 0.97, 24).reshape(2, 3, 4)


def _reduction(
    name: str, doc: str, reduce: Function, takes: Any = Float, gives: str = "x", **options: Any
) -> None:
    """`takes` is the annotation of x, and `gives` the result's dtype or whose it is."""
    sample = Sample(_X, axes=(0, 2), **options.pop("sample", {}))
    options = {"doc": f"{doc} No axes means all.", "i": "axes", "b": "keepdims", **options}

    @form(sample, name=name, takes=takes, gives=gives, **options)
    def reduction(x: Any, axes: Ints = (), *, keepdims: bool = False, **others: Any) -> Any:
        axes = axes_within(x.ndim, axes)
        y = (rounded_once(reduce) if gives == "x" else reduce)(x, axes, **others)
        return ops.reshape(y, kept_shape(x, axes)) if keepdims else y


def _sum(x: Any, axes: Ints) -> Any:
    return ops.reduce_sum(x, axes=axes)


def _count(conditions: Any, axes: Ints) -> Any:
    return _sum(conditions.astype(INT64), axes)


def _is_zero(x: Any) -> Any:
    return ~x.astype(bool)


def _entropy(x: Any, axes: Ints) -> Any:
    return -_sum(x * ops.log(ops.select(x == 0, 1, x)), axes)


_reduction("amax", "The largest magnitude.", largest_magnitude, Real)
_reduction("reduce_normmax", "The largest magnitude, as a float.", largest_magnitude)
_reduction("amin", "The least magnitude.", lambda x, a: ops.reduce_min(abs(x), axes=a), Real)
_reduction("asum", "The sum of magnitudes.", lambda x, a: _sum(abs(x), a), Real)
_reduction("amean", "The mean magnitude.", lambda x, a: ops.reduce_mean(abs(x), axes=a))
_reduction("entropy", "-sum(x * log(x)), to which a 0 adds nothing.", _entropy)
_reduction("logentropy", "The logarithm of `entropy`.", lambda x, a: ops.log(_entropy(x, a)))
_reduction("shannonentropy", "`entropy` in bits.", lambda x, a: _entropy(x, a) / math.log(2))
for _name, _doc, _function, _gives in [
    ("all", "Whether no element is 0.", lambda x, a: _count(_is_zero(x), a) == 0, "bool"),
    ("any", "Whether any element is not 0.", lambda x, a: _count(~_is_zero(x), a) > 0, "bool"),
    ("countZero", "How many elements are 0.", lambda x, a: _count(_is_zero(x), a), "int64"),
    ("countNonZero", "How many are not 0.", lambda x, a: _count(~_is_zero(x), a), "int64"),
]:
    _reduction(_name, _doc, _function, Number, _gives)
_reduction("hasinf", "Whether any is ±∞.", lambda x, a: _count(ops.isinf(x), a) > 0, Float, "bool")
_reduction("hasnan", "Whether any is NaN.", lambda x, a: _count(ops.isnan(x), a) > 0, Float, "bool")


_SPREAD: Any = {"b": "keepdims unbiased", "defaults": {"unbiased": True}}
_DOC = "The {}. If unbiased, it divides by n - 1."
_reduction("var", _DOC.format("variance"), partial(spread, ops.variance), **_SPREAD)
_deviation = partial(spread, ops.standard_deviation)
_reduction("std", _DOC.format("standard deviation"), _deviation, **_SPREAD)


def _search(name: str, what: str, find: Function) -> None:
    def search(x: Any, axes: Ints, **condition: Any) -> Any:
        return find(passes(x, **condition), axes)

    doc, sample = f"{what} a test against a value.\n\n{TESTS_DOC}", {"test": 3, "value": 0.5}
    _reduction(name, doc, search, Number, "int64", sample=sample, **CONDITION)


def _first(conditions: Any, axes: Ints) -> Any:
    lines, count = merged_last(conditions, axes), count_along(conditions, axes)
    first = ops.reduce_min(ops.select(lines, positions(lines, count), count), axes=-1)
    return ops.select(first < count, first, -1)


def _last(conditions: Any, axes: Ints) -> Any:
    lines, count = merged_last(conditions, axes), count_along(conditions, axes)
    return ops.maximum(ops.reduce_max(ops.select(lines, positions(lines, count), -1), axes=-1), -1)


_search("match_condition", "How many elements pass", _count)
_search("first_index", "The first flat index within the axes, or -1, that passes", _first)
_search("last_index", "The last flat index within the axes, or -1, that passes", _last)


def _pair_patterns(axes: Ints, x_rank: int) -> dict[str, Any]:
    patterns = spanning_patterns(axes, x_rank)
    return {"x": patterns["x"], "y": list(dict.fromkeys([patterns["x"], *patterns["y"]]))}


def _distance(name: str, doc: str, reduce: Function, takes: Any = Float, **options: Any) -> None:
    sample = Sample(_X, _X[::-1, ::-1] + 0.01, axes=(0, 2))
    options |= {"doc": f"{doc} y is like x, or spans the axes. No axes means all.", "b": "keepdims"}

    @form(sample, name=name, takes=takes, gives="x y float", shapes=_pair_patterns, **options)
    def distance(x: Any, y: Any, *, axes: Ints = (), keepdims: bool = False, **others: Any) -> Any:
        y = y if y.shape == x.shape else spanning(y, x, axes)
        axes = axes_within(x.ndim, axes)
        z = rounded_once(reduce)(x, y, axes, **others)
        return ops.reshape(z, kept_shape(x, axes)) if keepdims else z


def _cosine(x: Any, y: Any, axes: Ints) -> Any:
    x, y = (each / ops.reduce_norm2(each, axes=axes, keepdims=True) for each in (x, y))
    return _sum(x * y, axes)


def _jaccard(x: Any, y: Any, axes: Ints) -> Any:
    return _sum(abs(x - y), axes) / _sum(ops.maximum(x, y), axes)


def _ones_where(conditions: Any, x: Any, y: Any) -> Any:
    dtype = promote(x.dtype, y.dtype)
    return conditions.astype(dtype if dtype in FLOATS else FLOAT32)


def _hamming(x: Any, y: Any, axes: Ints) -> Any:
    return ops.reduce_mean(_ones_where(x != y, x, y), axes=axes)


def _differing(x: Any, y: Any, axes: Ints, epsilon: float) -> Any:
    gap, size = abs(x - y), ops.maximum(ops.maximum(abs(x), abs(y)), 1)
    is_near = (x == y) | ((gap <= size * abs(epsilon)) & (gap < math.inf))
    return _sum(_ones_where(~is_near, x, y), axes)


_distance("cosinesimilarity", "The cosine of the angle between x and y.", _cosine)
_distance("cosinedistance", "1 - `cosinesimilarity`.", lambda x, y, a: 1 - _cosine(x, y, a))
_distance("euclidean", "The norm of x - y.", lambda x, y, a: ops.reduce_norm2(x - y, axes=a))
_distance("manhattan", "sum(|x - y|).", lambda x, y, a: _sum(abs(x - y), a))
_distance("jaccarddistance", "1 - sum(minimum(x, y)) / sum(maximum(x, y)).", _jaccard)
_distance("hammingdistance", "The share of places where x ≠ y.", _hamming, Real, gradient=False)
_DOC = "How many pairs differ by more than epsilon, both absolutely and relative to the larger."
_distance("equals_with_eps", _DOC, _differing, defaults={"epsilon": EPSILON}, gradient=False)
