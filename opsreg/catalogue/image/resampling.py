"""Resizing with a choice of filters, and resizing of boxes cut from images."""

import functools
from collections.abc import Callable

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import expect_shape, not_below
from opsreg.catalogue.composing import Tensor, rounded_once
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import INT64, INTEGERS, Array
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Sample
from opsreg.core.rules import normal_axes, rank_is
from opsreg.core.spec import TensorSpec
from opsreg.declaring.family import Family

family = Family("resampling")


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
    """For each row of places and weights, that sum of x along an axis. Edges are clamped."""
    # A tap of weight 0 reads an element that counts anyway, so that a NaN beside it stays out.
    heaviest = np.take_along_axis(places, abs(weights).argmax(axis=1)[:, None], axis=1)
    indices = np.where(weights == 0, heaviest, places).clip(0, x.shape[axis] - 1).astype(INT64)
    factors = weights.astype(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
    step = max(x.shape[axis] // len(places), 1)  # so many taps take no more memory than x

    def term(start: int) -> Tensor:
        taps = np.s_[:, start : start + step]
        return ops.reduce_sum(
            ops.gather(x, indices[taps], axis=axis) * factors[taps], axes=axis + 1
        )

    return functools.reduce(ops.add, map(term, range(0, places.shape[1], step)))


def a_size_for_each_axis(x: TensorSpec, sizes: tuple[int, ...], axes: tuple[int, ...]) -> None:
    """axes are distinct axes of x that are not empty, with a size of 1 or more for each."""
    old = [x.shape[axis] for axis in normal_axes(axes, x.rank)]
    if len(sizes) != len(old) or min(sizes, default=1) < 1 or 0 in old:
        raise Mismatch("sizes", f"1 or more for each of {old}, which are not 0 either", sizes)


@family.define(
    attributes=[
        Attribute("axes", "axes", (-2, -1)),
        Attribute("filter", "str", "triangle", "area is the mean.", choices=[*_FILTERS, "area"]),
        Attribute("antialias", "bool", True, "Widens the filter where an axis shrinks."),
    ],
    constraints=[a_size_for_each_axis],
    samples=[
        Sample((2, 7, 3), sizes=(3, 5), filter="lanczos3"),
        Sample((5, 2), sizes=(2,), axes=(0,), filter="area"),
        Sample((5, 2), sizes=(2,), violates="a_size_for_each_axis"),
    ],
)
@rounded_once
def resample(
    x: Tensor, *, sizes: tuple[int, ...], axes: tuple[int, ...], filter: str, antialias: bool
) -> Tensor:
    """x resized, with pixels as unit squares. Taps outside are dropped, and the rest rescaled."""
    pairs = zip(normal_axes(axes, x.ndim), sizes, strict=True)
    # Shrinking first leaves less to do for the other axes.
    for axis, new in sorted(pairs, key=lambda pair: pair[1] / x.shape[pair[0]]):
        old = x.shape[axis]
        is_area = filter == "area"
        taps = area_taps(new, old / new) if is_area else _filter_taps(old, new, filter, antialias)
        x = weighted_along(x, axis, *taps)
    return x


def boxes_fit(boxes: TensorSpec, images: TensorSpec) -> None:
    """There are four corners and one image for each box."""
    expect_shape("boxes", boxes, (None, 4), "boxes, 4")
    expect_shape("images", images, boxes.shape[:1], "boxes")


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
    constraints=[rank_is("x", 4), boxes_fit, not_below("height", 1), not_below("width", 1)],
    samples=[
        Sample((2, 4, 6, 3), _BOXES, _IMAGES, height=2, width=3, outside=2),
        Sample((2, 4, 6), _BOXES, _IMAGES, height=1, width=1, violates="x_rank"),
        Sample((2, 4, 6, 1), (2, 3), _IMAGES, height=1, width=1, violates="boxes_fit"),
        Sample((2, 4, 6, 1), _BOXES, _IMAGES, height=0, width=1, violates="height_valid"),
        Sample((2, 4, 6, 1), _BOXES, _IMAGES, height=1, width=0, violates="width_valid"),
    ],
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
    terms = (
        pixels[(first + row) * columns + column] * (row_weight * column_weight)[..., None]
        for row, row_weight in _neighbours(ys, rows, nearest)
        for column, column_weight in _neighbours(xs, columns, nearest)
    )
    is_inside = _is_within(ys, rows) & _is_within(xs, columns)
    return ops.select(is_inside[..., None], functools.reduce(ops.add, terms), outside)


def _is_within(places: Tensor, size: int) -> Tensor:
    """A box that lies on the edge must not fall outside by a rounding error."""
    slack = (size - 1) * 2 * float(np.finfo(places.dtype).eps)
    return (places >= -slack) & (places <= size - 1 + slack)
