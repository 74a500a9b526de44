"""Resizing with a choice of filters, and resizing of boxes cut from images."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import Tensor, as_dtype_of, rounded_once
from opsreg.catalogue.image.resize import resized_patterns
from opsreg.core.dtypes import INT64, INTEGERS, Array, DType, compute_dtype
from opsreg.core.rules import normal_axes
from opsreg.declaring import Attribute, Family, Input, Mismatch, Sample, TensorSpec

family = Family("resampling")

_GATHERED_ELEMENTS = 2**22
"""So many taps may be gathered at once, however small the operands are."""


def cubic(t: Array, b: float, c: float) -> Array:
    """Mitchell and Netravali's filters, at distances up to 2. With b = 0 they are Keys' for -c."""
    near = ((12 - 9 * b - 6 * c) * t + 12 * b + 6 * c - 18) * t * t + 6 - 2 * b
    far = (((-b - 6 * c) * t + 6 * b + 30 * c) * t - 12 * b - 48 * c) * t + 8 * b + 24 * c
    return np.where(t < 1, near, far) / 6


_FILTERS: dict[str, tuple[float, Callable[[Array], Array]]] = {
    "triangle": (1, lambda t: 1 - t),
    "keys": (2, lambda t: cubic(t, 0, 0.5)),
    "mitchell": (2, lambda t: cubic(t, 1 / 3, 1 / 3)),
    "gaussian": (1.5, lambda t: np.exp(-2 * t * t)),
    "lanczos3": (3, lambda t: np.sinc(t) * np.sinc(t / 3)),
    "lanczos5": (5, lambda t: np.sinc(t) * np.sinc(t / 5)),
}
"""The radius of each, and its weight at a distance within that."""


def _filter_taps(old: int, new: int, name: str, antialias: bool) -> tuple[Array, Array]:
    radius, weight = _FILTERS[name]
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    stretch = max(old / new, 1) if antialias else 1
    places = np.ceil(centres - radius * stretch) + np.arange(int(2 * radius * stretch) + 1)
    distances = abs(places - centres) / stretch
    counts = (distances < radius) & (places >= 0) & (places < old)
    weights = np.where(counts, weight(distances), 0)
    return places, weights / weights.sum(axis=1, keepdims=True)


def area_taps(new: int, scale: float) -> tuple[Array, Array]:
    """For the mean from o * scale to (o + 1) * scale."""
    starts = np.arange(new)[:, None] * scale
    places = np.floor(starts) + np.arange(int(np.ceil(scale)) + 1)
    overlaps = np.minimum(places + 1, starts + scale) - np.maximum(places, starts)
    return places, np.where(overlaps > 1e-9 * scale, overlaps, 0) / scale


def weighted_along(x: Tensor, axis: int, places: Array, weights: Array) -> Tensor:
    """For each row of places and weights, that sum of x along an axis, in 32 bits or more."""
    return _weighted_rows(x, axis, *_nonzero_taps(places, weights, x.shape[axis]), slice(None))


def _weighted_in_bands(x: Tensor, axis: int, places: Array, weights: Array, dtype: DType) -> Tensor:
    """The same, rounded to a dtype. Its derived gradient would be slow."""
    indices, weights = _nonzero_taps(places, weights, x.shape[axis])
    # Fused sums hold all their gathered taps at once, so a large call takes some rows at a time.
    across = max(math.prod(x.shape) // x.shape[axis], 1)
    room = max(_GATHERED_ELEMENTS // across, x.shape[axis] // 2, len(indices) // 2)
    count = max(room // indices.shape[1], 1)
    parts = [
        as_dtype_of(_weighted_rows(x, axis, indices, weights, rows), dtype)
        for rows in (slice(start, start + count) for start in range(0, len(indices), count))
    ]
    return parts[0] if len(parts) == 1 else ops.concat(*parts, axis=axis)


def _nonzero_taps(places: Array, weights: Array, size: int) -> tuple[Array, Array]:
    """Indices, clamped at the edges, and weights, without the columns that only zeros need."""
    indices = places.clip(0, size - 1).astype(INT64)
    width = max(np.count_nonzero(weights, axis=1).max(), 1)
    order = np.argsort(weights == 0, axis=1, kind="stable")[:, :width]
    indices, weights = (np.take_along_axis(each, order, axis=1) for each in (indices, weights))
    # A tap of weight 0 reads an element that counts anyway, so that a NaN beside it stays out.
    heaviest = np.take_along_axis(indices, abs(weights).argmax(axis=1)[:, None], axis=1)
    return np.where(weights == 0, heaviest, indices), weights


def _weighted_rows(x: Tensor, axis: int, indices: Array, weights: Array, rows: slice) -> Tensor:
    trailing = (1,) * (x.ndim - axis - 1)
    step = max(x.shape[axis] // len(indices), 1)

    def term(start: int) -> Tensor:
        taps = np.s_[rows, start : start + step]
        factors = weights[taps].astype(compute_dtype(x.dtype))
        products = ops.gather(x, indices[taps], axis=axis) * factors.reshape(
            factors.shape + trailing
        )
        return ops.reduce_sum(products, axes=axis + 1)

    return functools.reduce(ops.add, map(term, range(0, indices.shape[1], step)))


def _transposed(places: Array, weights: Array, old: int) -> tuple[Array, Array]:
    """For each old element, the rows that read it and their weights, padded with 0."""
    rows, taps = np.nonzero(weights)
    sources = places[rows, taps].clip(0, old - 1).astype(INT64)
    order = np.argsort(sources, kind="stable")
    rows, taps, sources = rows[order], taps[order], sources[order]
    columns = np.arange(len(sources)) - np.searchsorted(sources, sources)
    readers, shares = np.zeros((2, old, columns.max(initial=0) + 1))
    readers[sources, columns], shares[sources, columns] = rows, weights[rows, taps]
    return readers, shares


def _steps(
    x: Tensor, sizes: tuple[int, ...], axes: tuple[int, ...], filter: str, antialias: bool
) -> list[tuple[int, tuple[Array, Array]]]:
    """Each axis with its taps. Shrinking first leaves less to do for the other axes."""

    def taps(old: int, new: int) -> tuple[Array, Array]:
        is_area = filter == "area"
        return area_taps(new, old / new) if is_area else _filter_taps(old, new, filter, antialias)

    pairs = zip(normal_axes(axes, x.ndim), sizes, strict=True)
    in_order = sorted(pairs, key=lambda pair: pair[1] / x.shape[pair[0]])
    return [(axis, taps(x.shape[axis], new)) for axis, new in in_order]


def _resample_gradient(x: Tensor, g: Tensor, **attributes: Any) -> Tensor:
    """The transposed taps. The derived gradient would fill an array like x for each tap."""
    wide, steps = compute_dtype(x.dtype, g.dtype), _steps(x, **attributes)
    g = g if compute_dtype(g.dtype) == wide else g.astype(wide)
    for axis, taps in reversed(steps):
        readers, shares = _transposed(*taps, x.shape[axis])
        g = _weighted_in_bands(g, axis, readers, shares, x.dtype if axis == steps[0][0] else wide)
        if not (is_read := shares.any(axis=1)).all():  # these get 0, whatever g holds
            g = ops.select(is_read.reshape(-1, *[1] * (x.ndim - axis - 1)), g, 0)
    return g


def a_size_for_each_axis(x: TensorSpec, sizes: tuple[int, ...], axes: tuple[int, ...]) -> None:
    """axes are distinct axes of x that are not empty, with a size for each."""
    old = [x.shape[axis] for axis in normal_axes(axes, x.rank)]
    if len(sizes) != len(old) or 0 in old:
        raise Mismatch("sizes", f"one for each of the lengths {old}, none of which is 0", sizes)


@family.define(
    attributes=[
        Attribute("axes", "axes", (-2, -1)),
        Attribute("filter", "str", "triangle", "area is the mean.", choices=[*_FILTERS, "area"]),
        Attribute("antialias", "bool", True, "Widens the filter where an axis shrinks."),
    ],
    ranges={"sizes": "[1, inf)"},
    shapes=resized_patterns,
    dtype_of={"y": "x"},
    constraints=[a_size_for_each_axis],
    samples=[
        Sample((2, 7, 3), sizes=(3, 5), filter="lanczos3"),
        Sample((5, 2), sizes=(2,), axes=(0,), filter="area"),
        Sample((5, 2), sizes=(2,), violates="a_size_for_each_axis"),
    ],
    gradient=_resample_gradient,
)
def resample(
    x: Tensor, *, sizes: tuple[int, ...], axes: tuple[int, ...], filter: str, antialias: bool
) -> Tensor:
    """x resized, with pixels as unit squares. Taps outside are dropped, and the rest rescaled."""
    dtype, steps = x.dtype, _steps(x, sizes, axes, filter, antialias)
    for axis, taps in steps:
        is_last = axis == steps[-1][0]
        x = _weighted_in_bands(x, axis, *taps, dtype if is_last else compute_dtype(dtype))
    return x


def _sampled_places(start: Tensor, end: Tensor, count: int, size: int) -> Tensor:
    """In pixels, a row for each box. They run from corner to corner, or else take the centre."""
    shares = np.linspace(0, 1, count) if count > 1 else np.array([0.5])
    near, far = (each.astype(start.dtype) for each in (1 - shares, shares))
    return (start[:, None] * near + end[:, None] * far) * (size - 1)


def _neighbours(places: Tensor, size: int, nearest: bool) -> list[tuple[Tensor, Tensor]]:
    """The pixels that a place is read from, each with its weight."""
    places = ops.select(ops.isnan(places), 0, ops.clip(places, 0, size - 1))
    if nearest:
        return [(ops.floor(places + 0.5).astype(INT64), ops.ones_like(places))]
    below = ops.floor(places)
    above = ops.minimum(below + 1, size - 1)
    return [(below.astype(INT64), 1 - (places - below)), (above.astype(INT64), places - below)]


_BOXES = np.array([[0.125, 0.0625, 0.875, 0.6875], [0.9375, 0.3125, 0.1875, 1.375]])
_IMAGES = np.array([1, 0])


@family.define(
    inputs=[
        Input("boxes", doc="y1, x1, y2 and x2, where 0 and 1 are the centres of the edge pixels."),
        Input("images", INTEGERS, "Which image each box is in."),
    ],
    attributes=[Attribute("outside", "float", 0.0, "For samples outside the image.")],
    ranges={"height": "[1, inf)", "width": "[1, inf)"},
    shapes={
        "x": "batch rows columns channels",
        "boxes": "boxes 4",
        "images": "boxes",
        "y": "boxes height width channels",
    },
    dtype_of={"y": "x boxes"},
    samples=[Sample((2, 4, 6, 3), _BOXES, _IMAGES, height=2, width=3, outside=2)],
)
@rounded_once
def resize_crops(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    height: int,
    width: int,
    nearest: bool = False,
    outside: float,
) -> Tensor:
    """Boxes of NHWC images, each sampled bilinearly or by the nearest pixel to one size."""
    count, rows, columns, channels = x.shape
    if rows * columns == 0:
        raise Mismatch("x", "images that have pixels", f"shape {x.shape}")
    images = images.astype(INT64)
    expected = f"images from 0 to {count - 1}"
    images = ops.ensure(
        images, (images >= 0) & (images < count), argument="images", expected=expected
    )
    ys = _sampled_places(boxes[:, 0], boxes[:, 2], height, rows)[:, :, None]
    xs = _sampled_places(boxes[:, 1], boxes[:, 3], width, columns)[:, None, :]
    pixels, first = ops.reshape(x, (count * rows * columns, channels)), images[:, None, None] * rows
    corners = [
        ((first + row) * columns + column, (row_weight * column_weight)[..., None])
        for row, row_weight in _neighbours(ys, rows, nearest)
        for column, column_weight in _neighbours(xs, columns, nearest)
    ]
    terms = map(ops.multiply, _rows_at(pixels, [at for at, _ in corners]), (w for _, w in corners))
    is_inside = _is_within(ys, rows) & _is_within(xs, columns)
    return ops.select(is_inside[..., None], functools.reduce(ops.add, terms), outside)


def _rows_at(x: Tensor, indices: Sequence[Tensor]) -> Sequence[Tensor]:
    """One gather for them all, since the gradient of each gather is as large as x."""
    if len(indices) == 1:
        return [x[indices[0]]]
    return tuple(ops.split(x[ops.concat(*indices, axis=0)], parts=len(indices), axis=0))


def _is_within(places: Tensor, size: int) -> Tensor:
    """A box that lies on the edge must not fall outside by a rounding error."""
    slack = (size - 1) * 2 * float(np.finfo(places.dtype).eps)
    return (places >= -slack) & (places <= size - 1 + slack)
