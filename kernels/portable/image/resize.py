"""Resizing, one axis at a time. Indices and weights depend on shapes alone, so NumPy makes them."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from opsreg.catalogue.image.resized_length import common_scale, rounded_length, scaled_length
from opsreg.core.dtypes import FLOAT64, INTEGERS, Array, DType

from ..support import portable
from .interpolation import cubic_filter, interpolation_dtype, saturated

LONG_FILTER = 64
"""A filter with more taps than this is summed in double precision."""


class Stretch(NamedTuple):
    """What becomes of one axis."""

    axis: int
    length: int
    resized: int
    scale: Fraction
    start: float
    end: float


def _intended(scale: Array) -> Fraction:
    """The simple fraction that a scale stands for, such as 1/3, so that ties are exact."""
    simple = Fraction(float(scale)).limit_denominator(1000)
    return simple if scale.dtype.type(float(simple)) == scale else Fraction(float(scale))


def _stretches(
    x: Array, sizes: Array, scales: Array, roi: Array, axes: list[int], aspect_ratio: str
) -> list[Stretch]:
    lengths = [x.shape[axis] for axis in axes]
    if sizes is None or not sizes.size:
        factors = list(map(_intended, scales))
        resized = list(map(scaled_length, lengths, scales))
    elif aspect_ratio == "stretch":
        resized = sizes.tolist()
        factors = [Fraction(m, n or 1) for m, n in zip(resized, lengths, strict=True)]
    else:
        factors = [common_scale(lengths, sizes.tolist(), aspect_ratio)] * len(axes)
        resized = list(map(rounded_length, lengths, factors))
    whole = roi is None or not roi.size
    bounds = [[0.0] * len(axes), [1.0] * len(axes)] if whole else roi.reshape(2, -1).tolist()
    return list(map(Stretch, axes, lengths, resized, factors, *bounds))


def _positions(stretch: Stretch, coordinates: str) -> Array:
    """Where each output lies on the input's axis. Each formula divides once, to keep ties exact."""
    _, n, m, scale, start, end = stretch
    i = np.arange(m, dtype=FLOAT64)
    over, under = float(scale.denominator), float(scale.numerator)
    match coordinates:
        case "asymmetric":
            return i * over / under
        case "tf_half_pixel_for_nn":
            return (i + 0.5) * over / under
        case "align_corners":
            return i * (n - 1) / max(m - 1, 1)
        case "half_pixel_symmetric":
            return (i + 0.5 - m / 2) * over / under + (n - 1) / 2
        case "pytorch_half_pixel" if m == 1:
            return i
        case "tf_crop_and_resize" if m == 1:
            return i + (start + end) / 2 * (n - 1)
        case "tf_crop_and_resize":
            return (start * (m - 1 - i) + end * i) * (n - 1) / (m - 1)
    return (i + 0.5) * over / under - 0.5


def _nearest(positions: Array, stretch: Stretch, mode: str) -> Array:
    if mode == "round_prefer_floor":
        index = np.ceil(positions - 0.5)
    elif mode == "round_prefer_ceil":
        index = np.floor(positions + 0.5)
    elif mode == "ceil" or (mode == "legacy" and stretch.scale < 1):
        index = np.ceil(positions)
    else:
        index = np.floor(positions)
    return index.clip(0, stretch.length - 1).astype(np.int64)


def _filter(
    positions: Array, stretch: Stretch, cubic: float | None, antialias: bool, exclude_outside: bool
) -> tuple[Array, Array]:
    """Indices and weights, both of shape (taps, outputs)."""
    squeeze = min(float(stretch.scale), 1.0) if antialias else 1.0
    reach = math.ceil((1 if cubic is None else 2) / squeeze)
    index = np.floor(positions) + np.arange(1 - reach, 1 + reach)[:, None]
    distance = abs(index - positions) * squeeze
    weight = np.maximum(1 - distance, 0) if cubic is None else cubic_filter(np, distance, cubic)
    inside = index.clip(0, stretch.length - 1)
    if exclude_outside:
        weight[index != inside] = 0
    total = weight.sum(axis=0)
    return inside.astype(np.int64), weight / np.where(total == 0, 1, total)


def _along(axis: int, *index: Array) -> tuple[Any, ...]:
    return (slice(None),) * axis + index


def _filtered(xp: Any, x: Array, axis: int, index: Array, weight: Array) -> Array:
    dtype = interpolation_dtype(x.dtype)
    if len(index) > LONG_FILTER:
        dtype = np.promote_types(dtype, FLOAT64)
    terms = x.take(xp.asarray(index), axis=axis).astype(dtype, copy=False)
    if not weight.all():  # an infinity or NaN must not reach outputs that give it no weight
        terms[_along(axis, *map(xp.asarray, np.nonzero(weight == 0)))] = 0
    terms *= xp.asarray(weight.astype(dtype).reshape(weight.shape + (1,) * (x.ndim - axis - 1)))
    return terms.sum(axis=axis)


def _cost_order(stretch: Stretch) -> tuple[bool, int]:
    """Shrink first, and gather along the last axis, which is slow, while the array is small."""
    grows = stretch.resized > stretch.length
    return grows, -stretch.axis if grows else stretch.axis


def _fill_value(value: float, dtype: DType) -> Any:
    if dtype in INTEGERS:
        return saturated(np, np.rint(np.array(value)), dtype)[()]
    return "" if dtype.hasobject else value


@portable()
def resize(
    xp: Any,
    x: Array,
    sizes: Array | None,
    scales: Array | None,
    roi: Array | None,
    *,
    axes: tuple[int, ...] | None,
    mode: str,
    coordinates: str,
    nearest_mode: str,
    aspect_ratio: str,
    antialias: bool,
    exclude_outside: bool,
    cubic_coefficient: float,
    extrapolation_value: float,
) -> Array:
    crops = coordinates == "tf_crop_and_resize"
    chosen = [axis % x.ndim for axis in (range(x.ndim) if axes is None else axes)]
    stretches = _stretches(x, sizes, scales, roi if crops else None, chosen, aspect_ratio)
    new = {stretch.axis: stretch.resized for stretch in stretches}
    shape = tuple(new.get(axis, length) for axis, length in enumerate(x.shape))
    if 0 in shape:
        return xp.empty(shape, x.dtype)
    y, outside = x, []
    for stretch in sorted(stretches, key=_cost_order):
        if stretch.scale == 1 and (stretch.start, stretch.end) == (0, 1):
            continue
        positions = _positions(stretch, coordinates)
        if crops:
            beyond = np.flatnonzero((positions < 0) | (positions > stretch.length - 1))
            outside.append(_along(stretch.axis, xp.asarray(beyond)))
        if mode == "nearest":
            y = y.take(xp.asarray(_nearest(positions, stretch, nearest_mode)), axis=stretch.axis)
        else:
            cubic = cubic_coefficient if mode == "cubic" else None
            taps = _filter(positions, stretch, cubic, antialias, exclude_outside)
            y = _filtered(xp, y, stretch.axis, *taps)
    if x.dtype in INTEGERS and y.dtype != x.dtype:
        y = saturated(xp, xp.rint(y), x.dtype)
    for region in outside:
        y[region] = _fill_value(extrapolation_value, x.dtype)
    return y
