"""Reductions, scans, statistics and order."""

import math
from functools import partial
from typing import Annotated, Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import (
    as_dtype_of,
    count_along,
    filled,
    flat,
    kept_shape,
    merged_last,
    positions,
    rounded_once,
    unmerged,
)
from opsreg.core.dtypes import FLOAT64, INT64, REALS
from opsreg.core.opdef import Sample
from opsreg.core.rules import exceeds, reduced_shape, shapes_differ
from opsreg.core.spec import TensorSpec
from opsreg.nd4j.arguments import INT32, LIST, ONE_VALUE, axes_within, expect, ints, vector, whole
from opsreg.nd4j.checks import (
    ALIKE,
    Spec,
    as_floats,
    both_or_neither,
    in_range,
    largest_magnitude,
    listed,
    not_negative,
    spread,
)
from opsreg.nd4j.declaring import Function, form, vjp
from opsreg.nd4j.kinds import (
    Count,
    Data,
    Float,
    Index,
    IntegerType,
    Ints,
    Listed,
    Number,
    Positive,
    Real,
    RealType,
    Scalar,
)

_LISTS: Any = {"b": "keepdims", "t": "keepdims"}
_SAMPLE = Sample((2, 3, 4), axes=(0, 2))


def g_is_reduced(x: TensorSpec, g: TensorSpec, axes: Ints, axes_input: Spec) -> None:
    """g has the shape of x without the axes, or with 1 for each."""
    chosen = axes_within(x.rank, listed("axes", axes_input, axes))
    left, kept = (reduced_shape(x.shape, chosen, keepdims) for keepdims in (False, True))
    shapes = [left, kept, *([(1, *left), (*left, 1)] if len(left) == 1 else [])]
    shapes += [] if left else [(1,), (1, 1)]
    fits = not all(shapes_differ(g.shape, shape) for shape in shapes)
    expect(fits, "g", f"shape {left} or {kept}", f"shape {g.shape}")


def has_candidates(x: TensorSpec, axes: Ints, **given: Any) -> None:
    """The axes are axes of x, and there is an element to choose along them."""
    chosen = axes_within(x.rank, listed("axes", given.get("axes_input"), axes))
    is_empty = any(x.shape[axis] == 0 for axis in chosen)
    expect(not is_empty, "x", f"an element to choose along axes {chosen}", f"shape {x.shape}")


def _is_first_maximum(x: Any, axes: Ints) -> Any:
    lines = merged_last(x, axes)
    first = ops.argmax(lines, axis=-1, keepdims=True)
    return unmerged(positions(x, lines.shape[-1]) == first, x, axes)


def _to_first_maximum(x: Any, g: Any, axes: Ints) -> Any:
    return ops.select(_is_first_maximum(x, axes), g, 0)


_FIRST_EXTREME_TAKES_G: dict[str, Function] = {
    "reduce_max": _to_first_maximum,
    "reduce_min": lambda x, g, axes: _to_first_maximum(-x, g, axes),
    "reduce_norm_max": lambda x, g, axes: _to_first_maximum(abs(x), g, axes) * ops.sign(x),
}


def _declare(name: str, doc: str, reduce: Function, gives: str = "x float", **options: Any) -> None:
    options, doc = options or _LISTS, f"{doc} No axes means all."

    @form(_SAMPLE, name=name, doc=doc, own_bp=True, gives=gives, **options)
    def forward(x: Real, axes: Ints = (), *, keepdims: bool = False, **own: bool) -> Any:
        x = x if gives == "x" else as_floats(x)
        return reduce(x, axes=axes_within(x.ndim, axes), keepdims=keepdims, **own)

    @form(
        Sample((2, 3, 4), (3,), axes=(0, 2)),
        name=f"{name}_bp",
        doc=f"The gradient of `{name}`. g may have the reduced axes or not.",
        shapes={"x": "*shape"},
        constraints=[g_is_reduced, *[has_candidates] * (name in _FIRST_EXTREME_TAKES_G)],
        **options,
    )
    def backward(
        x: Float, g: Float, axes: Ints = (), *, keepdims: bool = False, **own: bool
    ) -> Any:
        axes = axes_within(x.ndim, axes)
        g = as_dtype_of(ops.reshape(g, kept_shape(x, axes)), x.dtype)
        if name in _FIRST_EXTREME_TAKES_G:
            return _FIRST_EXTREME_TAKES_G[name](x, g, axes)
        return vjp(forward)(x, None, g, axes=axes, keepdims=True, **own)


_declare("reduce_sum", "The sum.", ops.reduce_sum, "x")
_declare("reduce_prod", "The product.", ops.reduce_prod, "x")
_declare("reduce_max", "The largest element.", ops.reduce_max, "x")
_declare("reduce_min", "The smallest element.", ops.reduce_min, "x")
_declare("reduce_mean", "The mean.", ops.reduce_mean)
_declare("reduce_norm1", "The sum of magnitudes.", ops.reduce_norm1)
_declare("reduce_norm2", "The Euclidean norm.", ops.reduce_norm2)
_declare("reduce_sqnorm", "The sum of squares.", ops.reduce_sqnorm)
_declare("reduce_norm_max", "The largest magnitude.", largest_magnitude)
_SPREAD: Any = {"b": "keepdims unbiased", "t": "keepdims unbiased", "defaults": {"unbiased": False}}
_declare("reduce_variance", "The variance.", partial(spread, ops.variance), **_SPREAD)
_deviation = partial(spread, ops.standard_deviation)
_declare("reduce_stdev", "The standard deviation.", _deviation, **_SPREAD)


@form(_SAMPLE, t="keepdims")
def reduce_logsumexp(x: Float, axes: Ints = (), *, keepdims: bool = False) -> Any:
    """The logarithm of the sum of exponentials. No axes means all."""
    return ops.reduce_logsumexp(x, axes=axes_within(x.ndim, axes), keepdims=keepdims)


@form(
    Sample((2, 3), (2, 3), (2,), axes=(1,)),
    outputs="dx dy",
    shapes=ALIKE,
    dtype_of={"dx": "g y", "dy": "g x"},
    constraints=[g_is_reduced],
    **_LISTS,
)
def reduce_dot_bp(x: Float, y: Float, g: Float, axes: Ints = (), *, keepdims: bool = False) -> Any:
    """The gradient of the sum of x * y over some axes."""
    g = ops.reshape(g, kept_shape(x, axes_within(x.ndim, axes)))
    return g * y, g * x


@form(_SAMPLE, t="kind")
def norm(x: Float, axes: Ints = (), *, kind: Annotated[int, range(5)] = 0) -> Any:
    """The Euclidean norm (kinds 0, 1 and 3), the sum of magnitudes (2) or the largest (4)."""
    reduce: Any = {2: ops.reduce_norm1, 4: largest_magnitude}.get(kind, ops.reduce_norm2)
    return reduce(x, axes=axes_within(x.ndim, axes))


def _declare_search(name: str, what: str, search: Function) -> None:
    @form(
        _SAMPLE,
        name=name,
        doc=f"Where the {what} is first. For several axes, the flat index within them.",
        b="keepdims",
        outputs="indices",
        constraints=[has_candidates],
    )
    def where(
        x: Real, axes: Ints = (), *, keepdims: bool = False, dtype: IntegerType = INT64
    ) -> Any:
        chosen = axes_within(x.ndim, axes)
        found = as_dtype_of(search(merged_last(x, chosen), axis=-1), dtype)
        return ops.reshape(found, kept_shape(x, chosen)) if keepdims and axes else found


_declare_search("argmax", "largest element", ops.argmax)
_declare_search("argmin", "smallest element", ops.argmin)
_declare_search("argamax", "largest magnitude", lambda x, axis: ops.argmax(abs(x), axis=axis))
_declare_search("argamin", "smallest magnitude", lambda x, axis: ops.argmin(abs(x), axis=axis))


@form(_SAMPLE, synonyms="IsMax", outputs="y!", constraints=[has_candidates], shapes=ALIKE)
def ismax(x: Real, *, axes: Ints = ()) -> Any:
    """1 at the first maximum over the axes, and 0 elsewhere."""
    return _is_first_maximum(x, axes_within(x.ndim, axes)).astype(x.dtype)


def _declare_scan(name: str, what: str) -> None:
    lists: Any = {"i": "exclusive reverse axes", "defaults": {"exclusive reverse": False}}
    doc = f"The running {what}. Several axes are one flattened run, and no axes means all."

    @form(_SAMPLE, name=name, doc=doc, own_bp=True, shapes=ALIKE, **lists)
    def forward(x: Real, axes: Ints = (), **flags: bool) -> Any:
        axes = axes_within(x.ndim, axes)
        if len(axes) == 1:
            return getattr(ops, name)(x, axis=axes[0], **flags)
        return unmerged(getattr(ops, name)(merged_last(x, axes), axis=-1, **flags), x, axes)

    @form(
        Sample((2, 3), None, (2, 3)),
        name=f"{name}_bp",
        doc=f"The gradient of `{name}`. With an axes input there is a second output, of ones.",
        outputs="dx daxes?",
        shapes={"x g": "*shape"},
        dtype_of={"daxes": "axes_input"},
        **lists,
    )
    def backward(
        x: Float, maybe_axes_input: Listed, g: Float, *, axes: Ints = (), **flags: bool
    ) -> Any:
        dx = vjp(forward)(x, maybe_axes_input, g, axes=axes, **flags)
        return dx, None if maybe_axes_input is None else np.ones_like(maybe_axes_input)


_declare_scan("cumsum", "sum")
_declare_scan("cumprod", "product")


@form(_SAMPLE, outputs="mean variance", **_LISTS)
def moments(x: Float, axes: Ints = (), *, keepdims: bool = False) -> Any:
    """The mean and the population's variance. No axes means all."""
    return ops.mean_and_variance(x, axes=axes_within(x.ndim, axes), keepdims=keepdims)


@form(
    Sample(np.array(4.0), (3,), (3,)),
    outputs="mean variance",
    shapes={"sums squares mean variance": "*shape", "count": ["*#shape", *ONE_VALUE]},
)
@rounded_once
def normalize_moments(count: Float, sums: Float, squares: Float, *, shift: float = 0) -> Any:
    """The mean and variance, from the sums of x - shift and of its square."""
    count = flat(count)[0] if flat(count).shape == (1,) else count
    mean = sums / count
    return mean + shift, squares / count - mean * mean


@form(
    Sample((2, 3), np.array([0])),
    outputs="count! sums squares shift?!",
    shapes={"x sums squares": "...", "count shift": ""},
)
def sufficient_statistics(x: Float, axes_input: Listed, *, shift: float | None = None) -> Any:
    """The count, the sum and the sum of squares, and the shift as it came."""
    axes = axes_within(x.ndim, ints(axes_input, name="axes_input"))
    count = filled(x, (), count_along(x, axes))
    sums, squares = ops.reduce_sum(x, axes=axes), ops.reduce_sqnorm(x, axes=axes)
    return count, sums, squares, None if shift is None else np.array(shift, x.dtype)


@form(
    Sample((2, 5), axes=(1,), q=30),
    Sample((2, 0), q=30, violates="has_candidates"),
    t="q rule keepdims",
    choices={"rule": range(3)},
    ranges={"q": "[0, 100]"},
    shapes={"x y": "..."},
    constraints=[has_candidates],
)
def percentile(x: Real, *, axes: Ints = (), q: float, rule: int = 2, keepdims: bool = False) -> Any:
    """The element at q from 0 to 100: the lower (rule 0), the higher (1) or the nearest (2)."""
    axes, method = axes_within(x.ndim, axes), ("lower", "higher", "nearest")[rule]
    return ops.quantile(x, q=q / 100, axes=axes, keepdims=keepdims, method=method)


@form(Sample((2, 3)), outputs="share!", shapes={"x": "...", "share": ""}, gives="float64")
def zero_fraction(x: Number) -> Any:
    """The share of the elements that are 0, in float64."""
    return ops.reduce_mean((x.astype(FLOAT64) == 0).astype(FLOAT64))


_QUESTION: Any = {"shapes": {"x": "...", "y": ""}, "gives": "bool"}


@form(Sample((2, 3)), **_QUESTION)
def is_non_decreasing(x: Real) -> Any:
    """Whether no element of the flattened x is below the one before it."""
    return ops.reduce_min(flat(x)[:-1] <= flat(x)[1:])


@form(Sample((2, 3)), **_QUESTION)
def is_strictly_increasing(x: Real) -> Any:
    """Whether each element of the flattened x is above the one before it."""
    return ops.reduce_min(flat(x)[:-1] < flat(x)[1:])


@form(Sample((2, 3)), **_QUESTION)
def is_numeric_tensor(x: Data) -> Any:
    """Whether x holds floats or integers."""
    return np.array(x.dtype in REALS)


@form(
    b="sorted",
    outputs="values indices",
    shapes={"x": "*batch n", "values indices": "*batch _k"},
    dtype_of={"indices": "int64"},
)
def top_k(x: Real, k: Count = 1, *, sorted: bool = True) -> Any:
    """The k largest along the last axis. Unsorted, they keep their order in x."""
    indices = ops.top_k(x, k)[1]
    indices = indices if sorted else ops.top_k(indices, k, largest=False)[0]
    return ops.gather_elements(x, indices, axis=-1), indices


def n_is_a_place(x: TensorSpec, n: TensorSpec) -> None:
    """n is a position on the last axis of x."""
    place, size = whole("n", n.contents), x.shape[-1]
    expect(place >= 0 and not exceeds(place + 1, size), "n", f"a position within {size}", place)


@form(
    Sample((2, 5), np.array(1)), shapes={"x": "*batch _", "y": "*batch"}, constraints=[n_is_a_place]
)
def nth_element(x: Real, n: Scalar, *, descending: bool = False) -> Any:
    """Element n of the sorted last axis."""
    place = whole("n", n)
    index = ops.top_k(x, place + 1, largest=descending)[1][..., place:]
    return ops.gather_elements(x, index, axis=-1)[..., 0]


@form(
    Sample((2, 5), np.array([1, 4]), k=2),
    shapes={"scores": "rows classes", "targets": vector("rows"), "y": "rows"},
    gives="bool",
)
def in_top_k(scores: Real, targets: Index, *, k: Positive) -> Any:
    """Whether each row's target is among the indices of its k largest scores."""
    targets = ops.reshape(targets, (scores.shape[0], 1)).astype(INT64)
    return ops.reduce_max(ops.top_k(scores, k)[1] == targets, axes=1)


_REPEATS = Sample(np.array([3, 1, 3, 2]))


def _picking(outputs: str, **shapes: Any) -> Any:
    """The options of a form that gives a vector of values, and then vectors of integers."""
    patterns, dtypes = {**shapes, outputs: "_"}, {outputs: "int64", "values": "x"}
    return {"outputs": outputs, "shapes": patterns, "dtype_of": dtypes, "gradient": False}


@form(_REPEATS, **_picking("values indices counts", x="..."))
def unique_with_counts(x: Real) -> Any:
    """The distinct values in order of appearance, each element's place among them, and counts."""
    values, _, inverse, counts = ops.unique_all(flat(x), sorted=False)
    return values, inverse, counts


@form(_REPEATS, **_picking("values indices", x="..."))
def unique(x: Real) -> Any:
    """The distinct values in order of appearance, and each element's place among them."""
    return unique_with_counts(x)[:2]


@form(Sample(np.array([3, 1, 2]), np.array([1])), **_picking("values indices", x="_", y=LIST))
def listdiff(x: Real, y: Real) -> Any:
    """The elements of x that are not in y, and their indices."""
    y = flat(y)
    dtype = np.result_type(x.dtype, y.dtype) if x.dtype != y.dtype else x.dtype
    both = ops.concat(as_dtype_of(y, dtype), as_dtype_of(x, dtype))
    _, first, inverse, _ = ops.unique_all(both)
    is_new = ops.gather(first, inverse[y.shape[0] :]) >= y.shape[0]
    return ops.compress(x, is_new), ops.compress(positions(x, x.shape[0]), is_new)


def _lengths_after_weights(inputs: list[Any], named: dict[str, Any]) -> None:
    if len(inputs) == 3:
        inputs.insert(1, None)


@form(
    Sample(np.array([1, 3, 1]), (3,), shortest=5),
    Sample(np.array([1]), (1,), np.array(2), None, violates="both_or_neither"),
    i="shortest longest dtype",
    rearrange=_lengths_after_weights,
    shapes={"x": "*shape", "weights": ["*shape", "0"], "y": "_"},
    gives=REALS,
    constraints=[both_or_neither("shortest_input", "longest_input")],
)
def bincount(
    x: Index,
    weights: Real = None,
    shortest: int = 0,
    longest: Count | None = None,
    *,
    dtype: RealType = INT32,
) -> Any:
    """How often each value occurs, or the sums of their weights.

    `nd4j.execute` also takes the inputs as (x, shortest, longest).
    """
    weights = flat(weights) if weights is not None and weights.shape == x.shape else None
    values = not_negative(flat(x), "x")
    counts = ops.count_values(values, weights, shortest=max(shortest, 0), longest=longest)
    return as_dtype_of(counts, dtype) if weights is None else counts


_BINS: Any = {"outputs": "counts", "gives": "int64"}


@form(Sample(np.array([1.0, 2.5, 4.0]), bins=2), shapes={"x": "...", "counts": "bins"}, **_BINS)
def histogram(x: Real, *, bins: Positive) -> Any:
    """Counts in equal bins from the smallest element to the largest."""
    return ops.count_in_bins(x, bins=bins)


def two_bounds(bounds: TensorSpec) -> None:
    """bounds has two elements."""
    expect(bounds.size in (2, None), "bounds", "two values", f"shape {bounds.shape}")


@form(
    Sample(np.array([1.0, 2.5, 9.0]), np.array([0.0, 4.0]), bins=3),
    shapes={"x": "...", "counts": "_bins"},
    constraints=[two_bounds],
    **_BINS,
)
def histogram_fixed_width(x: Real, bounds: Real, bins: Positive = 100) -> Any:
    """Counts in equal bins between two bounds. Values outside go to the end bins."""
    ends = flat(bounds)
    are_valid = (ends[0] <= ends[1]) & (abs(ends) < math.inf)
    ends = ops.ensure(ends, are_valid, argument="bounds", expected="finite bounds in rising order")
    return ops.count_in_bins(x, ends, bins=bins)


@form(
    Sample(np.array([1, 2, 1]), np.array([0, 2, 0])),
    outputs="counts!",
    shapes={"labels predictions weights": vector("n"), "counts": "classes classes"},
)
def confusion_matrix(
    labels: Index,
    predictions: Index,
    weights: Real = None,
    *,
    classes: Count | None = None,
    dtype: RealType = INT64,
) -> Any:
    """The count or weight of each pair, with a row for each label."""
    columns = (
        not_negative(x.astype(INT64), name) if classes is None else in_range(x, classes, name)
        for name, x in (("labels", flat(labels)), ("predictions", flat(predictions)))
    )
    pairs = ops.stack(*columns, axis=1)
    values = filled(pairs, [pairs.shape[0]], 1, dtype) if weights is None else flat(weights)
    size = ops.reduce_max(pairs) + 1
    blank = filled(values, ops.stack(size, size) if classes is None else [classes] * 2, 0)
    return as_dtype_of(ops.scatter_nd_update(blank, pairs, values, reduction="add"), dtype)


def _declare_clip(name: str, doc: str, by_count: bool) -> None:
    @form(Sample((2, 3), axes=(1,), limit=0.5), name=name, doc=doc, shapes=ALIKE)
    def clip(x: Float, *, axes: Ints = (), limit: Annotated[float, "[0, inf]"]) -> Any:
        axes = axes_within(x.ndim, axes)
        count = count_along(x, axes) if by_count else 1
        return ops.clip_by_norm(x, limit=limit * count, axes=axes)


_declare_clip("clipbynorm", "x, scaled down to a Euclidean norm.", by_count=False)
_declare_clip("clipbyavgnorm", "`clipbynorm` on the norm divided by its count.", by_count=True)
