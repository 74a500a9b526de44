"""Variances, quantiles, histograms, and clipping by a norm."""

import math

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import (
    Axes,
    Tensor,
    at_least,
    axes_in_range,
    chosen_axes,
    count_along,
    filled,
    flat,
    kept_shape,
    merged_last,
    rounded_once,
)
from opsreg.catalogue.signatures import LIKE_X
from opsreg.core.dtypes import FLOAT64, FLOATS, INT64, REALS
from opsreg.core.rules import reduced_shape
from opsreg.declaring import Attribute, Family, Mismatch, Output, Sample, TensorSpec

family = Family("statistics")

_CORRECTION = Attribute("correction", "int", 0, "The divisor is the count less this.")
_SAMPLES = [Sample((3, 5), axes=(1,)), Sample((2, 3, 4), axes=(0, 2), keepdims=True)]


def _deviations(x: Tensor, axes: Axes) -> Tensor:
    """The second pass removes the first mean's rounding error, which matters far from 0."""
    near = x - ops.reduce_mean(x, axes=axes, keepdims=True)
    return near - ops.reduce_mean(near, axes=axes, keepdims=True)


def _divisor(x: Tensor, axes: Axes, correction: int) -> float:
    return 1.0 * at_least(count_along(x, chosen_axes(x, axes)) - correction, 0)


@family.define(attributes=[_CORRECTION], constraints=[axes_in_range], samples=_SAMPLES)
@rounded_once
def variance(x: Tensor, *, axes: Axes = None, keepdims: bool = False, correction: int) -> Tensor:
    """The mean square of the distance from the mean."""
    squares = ops.reduce_sqnorm(_deviations(x, axes), axes=axes, keepdims=keepdims)
    return squares / _divisor(x, axes, correction)


@family.define(attributes=[_CORRECTION], constraints=[axes_in_range], samples=_SAMPLES)
@rounded_once
def standard_deviation(
    x: Tensor, *, axes: Axes = None, keepdims: bool = False, correction: int
) -> Tensor:
    """The square root of `variance`."""
    norm = ops.reduce_norm2(_deviations(x, axes), axes=axes, keepdims=keepdims)
    return norm / _divisor(x, axes, correction) ** 0.5


@family.define(outputs=["mean", "variance"], constraints=[axes_in_range], samples=_SAMPLES)
def mean_and_variance(x: Tensor, *, axes: Axes = None, keepdims: bool = False) -> Tensor:
    """The first two moments. The variance is the population's."""
    mean = ops.reduce_mean(x, axes=axes, keepdims=keepdims)
    return mean, ops.variance(x, axes=axes, keepdims=keepdims)


def _without_axes(x: TensorSpec, axes: Axes, keepdims: bool) -> TensorSpec:
    return TensorSpec(reduced_shape(x.shape, chosen_axes(x, axes), keepdims), x.dtype)


@family.define(
    dtypes=REALS,
    attributes=[
        Attribute(
            "method",
            "str",
            "linear",
            "Between two elements. At a half, nearest is the lower. Integers cannot be linear.",
            choices=["linear", "lower", "higher", "nearest"],
        )
    ],
    dtype_of={"y": "x"},
    ranges={"q": "[0, 1]"},
    constraints=[axes_in_range],
    infer=_without_axes,
    samples=[
        Sample((3, 5), q=0.3, axes=(1,), method="nearest"),
        Sample((2, 3, 4), q=0.4, axes=(0, 2), keepdims=True),
    ],
)
@rounded_once
def quantile(
    x: Tensor, *, q: float = 0.5, axes: Axes = None, keepdims: bool = False, method: str
) -> Tensor:
    """The value that a share q of the elements lie below. It is NaN if one of them is."""
    axes = chosen_axes(x, axes)
    lines, count = merged_last(x, axes), count_along(x, axes)
    if count == 0 or (method == "linear" and x.dtype not in FLOATS):
        raise Mismatch("x", "elements, and floats if they are interpolated", x.spec)
    place = round(q * (count - 1), 9)  # 0.7 * 10 is meant to be 7
    low, high = math.floor(place), math.ceil(place)
    place = {"lower": low, "higher": high, "nearest": math.ceil(place - 0.5)}.get(method, place)
    low, high = math.floor(place), math.ceil(place)
    order = ops.top_k(lines, high + 1, largest=False)[1]
    ends = ops.gather_elements(lines, order[..., low:], axis=-1)
    y = ends[..., 0]
    if low != high:
        y = y * (high - place) + ends[..., 1] * (place - low)
    if x.dtype in FLOATS:
        y = ops.select(ops.reduce_max(ops.isnan(lines), axes=-1), math.nan, y)
    return ops.reshape(y, kept_shape(x, axes)) if keepdims else y


@family.define(
    dtypes=REALS,
    outputs=[Output("counts", "int64")],
    shapes={"bounds": "2", "counts": "bins"},
    ranges={"bins": "[1, inf)"},
    samples=[
        Sample(np.array([0.5, 1.25, 4.0, 3.75]), bins=3),
        Sample(np.array([[-1, 2, 7]]), np.array([0, 5]), bins=4),
    ],
)
def count_in_bins(x: Tensor, bounds: Tensor = None, *, bins: int = 10) -> Tensor:
    """A histogram of equal bins between the bounds, or between the extremes of x.

    A bin holds its lower edge. Values outside the bounds count in the end bins. NaN is refused.
    """
    x = flat(x)
    if x.size(0) == 0:
        return filled(x, [bins], 0, INT64)
    ends = (ops.reduce_min(x), ops.reduce_max(x)) if bounds is None else (bounds[0], bounds[1])
    low, high = (end.astype(FLOAT64) for end in ends)
    width = high - low
    valid = (x == x) & (width >= 0) & (width < math.inf)
    x = ops.ensure(x, valid, expected="numbers, and finite bounds in rising order")
    x = x.astype(FLOAT64)  # after the check, so that it is fused and never stored
    places = ops.select(width > 0, (x - low) * bins / width, ops.select(x > low, bins, x * 0))
    ids = ops.clip(ops.floor(places), 0, bins - 1).astype("int32" if bins < 2**31 else INT64)
    return ops.segment_reduce(filled(ids, ids.shape, 1, INT64), ids, count=bins)


def _clipped_to_norm(x: Tensor, norm: Tensor, limit: float) -> Tensor:
    # The inner choice keeps 0 / 0 out of the gradient.
    is_within = norm <= limit
    return ops.select(is_within, x, x / ops.select(is_within, 1, norm) * limit)


@family.define(
    ranges={"limit": "[0, inf]"},
    constraints=[axes_in_range],
    samples=[Sample((3, 4), limit=1.5, axes=(1,))],
    **LIKE_X,
)
@rounded_once
def clip_by_norm(x: Tensor, *, limit: float = 1.0, axes: Axes = None) -> Tensor:
    """x, scaled down where its Euclidean norm over the axes is above the limit."""
    return _clipped_to_norm(x, ops.reduce_norm2(x, axes=axes, keepdims=True), limit)


@family.define(
    outputs=[Output("ys", doc="One for each input, and then the joint norm.", variadic=True)],
    ranges={"limit": "[0, inf]"},
    samples=[Sample((3, 4), limit=1.5)],
    gradient=False,
)
@rounded_once
def clip_by_global_norm(*xs: Tensor, limit: float = 1.0) -> Tensor:
    """The arrays, all scaled down alike if their joint Euclidean norm is above the limit."""
    norm = ops.reduce_norm2(ops.stack(*map(ops.reduce_norm2, xs)))
    return *(_clipped_to_norm(x, norm, limit) for x in xs), norm
