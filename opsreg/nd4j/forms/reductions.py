"""Reductions, scans, statistics and order."""

import math
from collections.abc import Callable
from typing import Any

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
from opsreg.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, REALS, DType
from opsreg.core.opdef import OpDef, Sample
from opsreg.nd4j.arguments import expect, ints, reduced_axes, whole
from opsreg.nd4j.declaring import Data, Float, Host, Index, Ints, Number, Real, form, vjp

_LISTS: Any = {"i": "*axes", "b": "keepdims", "t": "keepdims"}
_SAMPLE = Sample((2, 3, 4), axes=(0, 2))
_BP_SAMPLE = Sample((2, 3, 4), (3,), axes=(0, 2))


def _as_floats(x: Any) -> Any:
    return x if x.dtype in FLOATS else x.astype(FLOAT32)


def _kept(x: Any, g: Any, axes: Ints) -> Any:
    """An upstream gradient with the reduced axes kept, whether or not it came with them."""
    shape = kept_shape(x, axes)
    return ops.broadcast_to(flat(g)[0], shape) if flat(g).shape == (1,) else ops.reshape(g, shape)


def _is_first_maximum(x: Any, axes: Ints) -> Any:
    lines = merged_last(x, axes)
    first = ops.argmax(lines, axis=-1, keepdims=True)
    return unmerged(positions(x, lines.shape[-1]) == first, x, axes)


def _to_first_maximum(x: Any, g: Any, axes: Ints) -> Any:
    return ops.select(_is_first_maximum(x, axes), g, 0)


_FIRST_EXTREME_TAKES_G: dict[str, Callable[..., Any]] = {
    "reduce_max": _to_first_maximum,
    "reduce_min": lambda x, g, axes: _to_first_maximum(-x, g, axes),
    "reduce_norm_max": lambda x, g, axes: _to_first_maximum(abs(x), g, axes) * ops.sign(x),
}


def _declare_bp(forward: OpDef, **lists: Any) -> None:
    doc = f"The gradient of `{forward.name}`. g may have the reduced axes or not."

    @form(_BP_SAMPLE, name=f"{forward.name}_bp", doc=doc, outputs="dx", **lists)
    def backward(
        x: Float,
        g: Float,
        axes_input: Host = None,
        *,
        axes: Ints = (),
        keepdims: bool = False,
        **options: Any,
    ) -> Any:
        axes = reduced_axes(x, axes_input, axes)
        g = as_dtype_of(_kept(x, g, axes), x.dtype)
        if forward.name in _FIRST_EXTREME_TAKES_G:
            return _FIRST_EXTREME_TAKES_G[forward.name](x, g, axes)
        return vjp(forward)(x, None, g, axes=axes, keepdims=True, **options)


def _declare(name: str, doc: str, reduce: Callable[..., Any], **lists: Any) -> None:
    @form(_SAMPLE, name=name, doc=f"{doc} No axes means all.", own_bp=True, **lists)
    def forward(
        x: Real, axes_input: Host = None, *, axes: Ints = (), keepdims: bool = False, **options: Any
    ) -> Any:
        return reduce(x, axes=reduced_axes(x, axes_input, axes), keepdims=keepdims, **options)

    _declare_bp(forward, **lists)


def _on_floats(reduce: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, **options: reduce(_as_floats(x), **options)


def _spread(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def of(x: Any, *, axes: Ints, keepdims: bool, unbiased: bool) -> Any:
        correction = int(unbiased and count_along(x, axes) > 1)
        return reduce(_as_floats(x), axes=axes, keepdims=keepdims, correction=correction)

    return of


def _largest_magnitude(x: Any, **options: Any) -> Any:
    return ops.maximum(ops.reduce_max(abs(x), **options), 0)


_declare("reduce_sum", "The sum.", ops.reduce_sum, **_LISTS)
_declare("reduce_prod", "The product.", ops.reduce_prod, **_LISTS)
_declare("reduce_max", "The largest element.", ops.reduce_max, **_LISTS)
_declare("reduce_min", "The smallest element.", ops.reduce_min, **_LISTS)
_declare("reduce_mean", "The mean.", _on_floats(ops.reduce_mean), **_LISTS)
_declare("reduce_norm1", "The sum of magnitudes.", _on_floats(ops.reduce_norm1), **_LISTS)
_declare("reduce_norm2", "The Euclidean norm.", _on_floats(ops.reduce_norm2), **_LISTS)
_declare("reduce_sqnorm", "The sum of squares.", _on_floats(ops.reduce_sqnorm), **_LISTS)
_declare("reduce_norm_max", "The largest magnitude.", _on_floats(_largest_magnitude), **_LISTS)
_SPREAD: Any = {"i": "*axes", "defaults": {"unbiased": False}}
_SPREAD["b"] = _SPREAD["t"] = "keepdims unbiased"
_declare("reduce_variance", "The variance.", _spread(ops.variance), **_SPREAD)
_declare("reduce_stdev", "The standard deviation.", _spread(ops.standard_deviation), **_SPREAD)


@form(_SAMPLE, i="*axes", t="keepdims")
def reduce_logsumexp(
    x: Float, axes_input: Host = None, *, axes: Ints = (), keepdims: bool = False
) -> Any:
    """The logarithm of the sum of exponentials. No axes means all."""
    return ops.reduce_logsumexp(x, axes=reduced_axes(x, axes_input, axes), keepdims=keepdims)


@form(Sample((2, 3), (2, 3), (2,), axes=(1,)), outputs="dx dy", **_LISTS)
def reduce_dot_bp(
    x: Float,
    y: Float,
    g: Float,
    axes_input: Host = None,
    *,
    axes: Ints = (),
    keepdims: bool = False,
) -> Any:
    """The gradient of the sum of x * y over some axes."""
    expect(x.shape == y.shape, "y", f"shape {x.shape}, like x", f"shape {y.shape}")
    g = _kept(x, g, reduced_axes(x, axes_input, axes))
    return g * y, g * x


@form(_SAMPLE, i="*axes", t="kind", choices={"kind": range(5)})
def norm(x: Float, axes_input: Host = None, *, axes: Ints = (), kind: int = 0) -> Any:
    """The Euclidean norm (kinds 0, 1 and 3), the sum of magnitudes (2) or the largest (4)."""
    reduce: Any = {2: ops.reduce_norm1, 4: _largest_magnitude}.get(kind, ops.reduce_norm2)
    return reduce(x, axes=reduced_axes(x, axes_input, axes))


def _declare_search(name: str, what: str, search: Callable[..., Any]) -> None:
    doc = f"Where the {what} is first. For several axes, the flat index within them."

    @form(_SAMPLE, name=name, doc=doc, i="*axes", b="keepdims", d="dtype", outputs="indices!")
    def where(
        x: Real,
        axes_input: Host = None,
        *,
        axes: Ints = (),
        keepdims: bool = False,
        dtype: DType = INT64,
    ) -> Any:
        chosen = reduced_axes(x, axes_input, axes)
        found = as_dtype_of(search(merged_last(x, chosen), axis=-1), dtype)
        keeps = keepdims and ints(axes_input, axes)
        return ops.reshape(found, kept_shape(x, chosen)) if keeps else found


_declare_search("argmax", "largest element", ops.argmax)
_declare_search("argmin", "smallest element", ops.argmin)
_declare_search("argamax", "largest magnitude", lambda x, axis: ops.argmax(abs(x), axis=axis))
_declare_search("argamin", "smallest magnitude", lambda x, axis: ops.argmin(abs(x), axis=axis))


@form(_SAMPLE, synonyms="IsMax", i="*axes", outputs="y!")
def ismax(x: Real, *, axes: Ints = ()) -> Any:
    """1 at the first maximum over the axes, and 0 elsewhere."""
    return _is_first_maximum(x, reduced_axes(x, None, axes)).astype(x.dtype)


def _declare_scan(name: str, what: str) -> None:
    lists: Any = {
        "i": "exclusive reverse *axes",
        "defaults": {"exclusive": False, "reverse": False},
    }
    doc = f"The running {what}. Several axes are one flattened run, and no axes means all."

    @form(_SAMPLE, name=name, doc=doc, own_bp=True, **lists)
    def forward(x: Real, axes_input: Host = None, *, axes: Ints = (), **flags: bool) -> Any:
        axes = reduced_axes(x, axes_input, axes)
        if len(axes) == 1:
            return getattr(ops, name)(x, axis=axes[0], **flags)
        return unmerged(getattr(ops, name)(merged_last(x, axes), axis=-1, **flags), x, axes)

    doc = f"The gradient of `{name}`. With an axes input there is a second output, of ones."

    @form(Sample((2, 3), None, (2, 3)), name=f"{name}_bp", doc=doc, outputs="dx daxes?", **lists)
    def backward(
        x: Float, maybe_axes_input: Host, g: Float, *, axes: Ints = (), **flags: bool
    ) -> Any:
        dx = vjp(forward)(x, maybe_axes_input, g, axes=axes, **flags)
        return dx, None if maybe_axes_input is None else np.ones_like(maybe_axes_input)


_declare_scan("cumsum", "sum")
_declare_scan("cumprod", "product")


@form(_SAMPLE, outputs="mean variance", **_LISTS)
def moments(x: Float, axes_input: Host = None, *, axes: Ints = (), keepdims: bool = False) -> Any:
    """The mean and the population's variance. No axes means all."""
    return ops.mean_and_variance(x, axes=reduced_axes(x, axes_input, axes), keepdims=keepdims)


@form(Sample(np.array(4.0), (3,), (3,)), t="shift", outputs="mean variance")
@rounded_once
def normalize_moments(count: Float, sums: Float, squares: Float, *, shift: float = 0) -> Any:
    """The mean and variance, from the sums of x - shift and of its square."""
    count = flat(count)[0] if flat(count).shape == (1,) else count
    mean = sums / count
    return mean + shift, squares / count - mean * mean


@form(Sample((2, 3), np.array([0])), t="shift", outputs="count! sums squares shift?!")
def sufficient_statistics(x: Float, axes_input: Host, *, shift: float | None = None) -> Any:
    """The count, the sum and the sum of squares, and the shift as it came."""
    axes = reduced_axes(x, axes_input, ())
    return (
        np.array(count_along(x, axes), x.dtype),
        ops.reduce_sum(x, axes=axes),
        ops.reduce_sqnorm(x, axes=axes),
        None if shift is None else np.array(shift, x.dtype),
    )


@form(Sample((2, 5), axes=(1,), q=30), i="*axes", t="q rule keepdims", choices={"rule": range(3)})
def percentile(x: Real, *, axes: Ints = (), q: float, rule: int = 2, keepdims: bool = False) -> Any:
    """The element at q from 0 to 100: the lower (rule 0), the higher (1) or the nearest (2)."""
    axes, method = reduced_axes(x, None, axes), ("lower", "higher", "nearest")[rule]
    return ops.quantile(x, q=q / 100, axes=axes, keepdims=keepdims, method=method)


@form(Sample((2, 3)), outputs="share!")
def zero_fraction(x: Number) -> Any:
    """The share of the elements that are 0, in float64."""
    return ops.reduce_mean((x.astype(FLOAT64) == 0).astype(FLOAT64))


def _all(conditions: Any) -> Any:
    return ops.reduce_sum((~conditions).astype(INT64)) == 0


@form(Sample((2, 3)), outputs="y!")
def is_non_decreasing(x: Real) -> Any:
    """Whether no element of the flattened x is below the one before it."""
    return _all(flat(x)[:-1] <= flat(x)[1:])


@form(Sample((2, 3)), outputs="y!")
def is_strictly_increasing(x: Real) -> Any:
    """Whether each element of the flattened x is above the one before it."""
    return _all(flat(x)[:-1] < flat(x)[1:])


@form(Sample((2, 3)), outputs="y!")
def is_numeric_tensor(x: Data) -> Any:
    """Whether x holds floats or integers."""
    return np.array(x.dtype in REALS)


@form(Sample((2, 5), k=3, sorted=False), i="k", b="sorted", outputs="values indices!")
def top_k(x: Real, k_input: Host = None, *, k: int = 1, sorted: bool = True) -> Any:
    """The k largest along the last axis. Unsorted, they keep their order in x."""
    k = whole("k", k_input, k)
    indices = ops.top_k(x, k)[1]
    indices = indices if sorted else ops.top_k(indices, k, largest=False)[0]
    return ops.gather_elements(x, indices, axis=-1), indices


@form(Sample((2, 5), np.array(1)), i="descending")
def nth_element(x: Real, n: Host, *, descending: bool = False) -> Any:
    """Element n of the sorted last axis."""
    place = whole("n", n)
    expect(place >= 0, "n", "0 or more", place)
    index = ops.top_k(x, place + 1, largest=descending)[1][..., place:]
    return ops.gather_elements(x, index, axis=-1)[..., 0]


@form(Sample((2, 5), np.array([1, 4]), k=2), i="k", outputs="y!", ranks={"scores": 2})
def in_top_k(scores: Real, targets: Index, *, k: int) -> Any:
    """Whether each row's target is among the indices of its k largest scores."""
    targets = ops.reshape(targets, (len(scores), 1)).astype(INT64)
    return ops.reduce_max(ops.top_k(scores, k)[1] == targets, axes=1)


_REPEATS = Sample(np.array([3, 1, 3, 2]))


@form(_REPEATS, outputs="values! indices! counts!")
def unique_with_counts(x: Real) -> Any:
    """The distinct values in order of appearance, each element's place among them, and counts."""
    values, _, inverse, counts = ops.unique_all(flat(x), sorted=False)
    return values, inverse, counts


@form(_REPEATS, outputs="values! indices!")
def unique(x: Real) -> Any:
    """The distinct values in order of appearance, and each element's place among them."""
    return unique_with_counts(x)[:2]


@form(Sample(np.array([3, 1, 2]), np.array([1])), outputs="values! indices!", ranks={"x": 1})
def listdiff(x: Real, y: Real) -> Any:
    """The elements of x that are not in y, and their indices."""
    y = flat(y)
    dtype = np.result_type(x.dtype, y.dtype) if x.dtype != y.dtype else x.dtype
    both = ops.concat(as_dtype_of(y, dtype), as_dtype_of(x, dtype))
    _, first, inverse, _ = ops.unique_all(both)
    is_new = ops.gather(first, inverse[len(y) :]) >= len(y)
    return ops.compress(x, is_new), ops.compress(positions(x, len(x)), is_new)


def _lengths_after_weights(inputs: list[Any], named: dict[str, Any]) -> None:
    if len(inputs) == 3:
        inputs.insert(1, None)


@form(
    Sample(np.array([1, 3, 1]), (3,), shortest=5),
    i="shortest longest dtype",
    rearrange=_lengths_after_weights,
)
def bincount(
    x: Index,
    weights: Real = None,
    shortest_input: Host = None,
    longest_input: Host = None,
    *,
    shortest: int = 0,
    longest: int | None = None,
    dtype: DType = np.dtype(np.int32),  # noqa: B008
) -> Any:
    """How often each value occurs, or the sums of their weights.

    `nd4j.execute` also takes the inputs as (x, shortest, longest).
    """
    expect((shortest_input is None) == (longest_input is None), "inputs", "both lengths", "one")
    has_weights = weights is not None and 0 not in weights.shape
    counts = ops.count_values(
        flat(x),
        flat(weights) if has_weights else None,
        shortest=max(whole("shortest", shortest_input, shortest), 0),
        longest=longest if longest_input is None else whole("longest", longest_input),
    )
    return counts if has_weights else as_dtype_of(counts, dtype)


@form(Sample(np.array([1.0, 2.5, 4.0]), bins=2), i="bins", outputs="counts!")
def histogram(x: Real, *, bins: int) -> Any:
    """Counts in equal bins from the smallest element to the largest."""
    return ops.count_in_bins(x, bins=bins)


@form(Sample(np.array([1.0, 2.5, 9.0]), np.array([0.0, 4.0]), bins=3), i="bins", outputs="counts!")
def histogram_fixed_width(
    x: Real, bounds: Real, bins_input: Host = None, *, bins: int = 100
) -> Any:
    """Counts in equal bins between two bounds. Values outside go to the end bins."""
    return ops.count_in_bins(x, flat(bounds), bins=whole("bins", bins_input, bins))


@form(Sample(np.array([1, 2, 1]), np.array([0, 2, 0])), i="classes", d="dtype", outputs="counts!")
def confusion_matrix(
    labels: Index,
    predictions: Index,
    weights: Real = None,
    *,
    classes: int | None = None,
    dtype: DType = INT64,
) -> Any:
    """The count or weight of each pair, with a row for each label."""
    pairs = ops.stack(flat(labels).astype(INT64), flat(predictions).astype(INT64), axis=1)
    pairs = ops.ensure(pairs, pairs >= 0, argument="labels", expected="classes of 0 or more")
    values = filled(pairs, [len(pairs)], 1, dtype) if weights is None else flat(weights)
    size = ops.reduce_max(pairs) + 1
    blank = filled(values, ops.stack(size, size) if classes is None else [classes] * 2, 0)
    return as_dtype_of(ops.scatter_nd_update(blank, pairs, values, reduction="add"), dtype)


def _declare_clip(name: str, doc: str, by_count: bool) -> None:
    @form(Sample((2, 3), axes=(1,), limit=0.5), name=name, doc=doc, i="*axes", t="limit")
    def clip(x: Float, *, axes: Ints = (), limit: float) -> Any:
        axes = reduced_axes(x, None, axes)
        count = math.prod(x.shape[axis] for axis in axes) if by_count else 1
        return ops.clip_by_norm(x, limit=limit * count, axes=axes)


_declare_clip("clipbynorm", "x, scaled down to a Euclidean norm.", by_count=False)
_declare_clip("clipbyavgnorm", "`clipbynorm` on the norm divided by its count.", by_count=True)
