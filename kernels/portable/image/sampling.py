"""Reading images at positions that are themselves data. Positions are worked out in float64."""

import math
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT64, FLOATS, INTEGERS, Array, compute_dtype

from ..support import in_float64, portable, widened
from .interpolation import Pixels, Tap, cubic_filter, interpolation_dtype, linear_taps, saturated

CUBIC_COEFFICIENT = -0.75


def _near_image(xp: Any, position: Array, length: int) -> Array:
    """Far-off and infinite positions, moved to where every tap is still outside the image."""
    return xp.minimum(xp.maximum(position, -3.0), length + 2.0)


def _in_pixels(coordinate: Array, length: int, align_corners: bool) -> Array:
    if align_corners:
        return (coordinate + 1) / 2 * (length - 1)
    return ((coordinate + 1) * length - 1) / 2


def _padded(xp: Any, position: Array, length: int, padding: str, align_corners: bool) -> Array:
    """The position in the image whose value the padding repeats at `position`."""
    if padding == "zeros":
        return position
    low, span = (0.0, length - 1) if align_corners else (-0.5, length)
    if padding == "reflection" and span > 0:
        phase = xp.fmod(abs(position - low), 2.0 * span)
        position = xp.minimum(phase, 2.0 * span - phase) + low
    return xp.minimum(xp.maximum(position, 0.0), length - 1.0)


def _grid_taps(
    xp: Any, coordinate: Array, length: int, mode: str, padding: str, align_corners: bool
) -> list[Tap]:
    position = _in_pixels(in_float64(coordinate), length, align_corners)
    if padding != "reflection":
        position = _near_image(xp, position, length)
    if mode == "linear":
        return linear_taps(xp, _padded(xp, position, length, padding, align_corners))
    neighbours = [xp.floor(position) + step for step in (-1, 0, 1, 2)]
    return [
        Tap(
            _padded(xp, neighbour, length, padding, align_corners),
            cubic_filter(xp, abs(position - neighbour), CUBIC_COEFFICIENT),
        )
        for neighbour in neighbours
    ]


@portable()
def grid_sample(
    xp: Any, x: Array, grid: Array, *, mode: str, padding: str, align_corners: bool
) -> Array:
    image = xp.arange(len(x)).reshape(-1, *[1] * (x.ndim - 2))
    axes = list(zip(xp.moveaxis(grid, -1, 0)[::-1], x.shape[2:], strict=True))
    if mode == "nearest":
        # In the grid's own precision, a point that was meant as a tie comes out as one.
        positions = [
            _padded(xp, _in_pixels(widened(each), n, align_corners), n, padding, align_corners)
            for each, n in axes
        ]
        y = Pixels(xp, x, x.dtype).at(image, list(map(xp.rint, positions)))
        if x.dtype in FLOATS:
            y = xp.where(xp.isnan(sum(map(abs, positions)))[..., None], np.nan, widened(y))
    else:
        taps = [_grid_taps(xp, each, n, mode, padding, align_corners) for each, n in axes]
        y = Pixels(xp, x, interpolation_dtype(x.dtype)).interpolated(image, taps)
        if x.dtype in INTEGERS:
            # Weights that sum to just under 1 must not take a whole unit off a flat region.
            y = saturated(xp, xp.trunc(y * (1 + 2.0**-48)), x.dtype)
    return xp.ascontiguousarray(xp.moveaxis(y, -1, 1))


@portable()
def affine_grid(xp: Any, theta: Array, size: Array, *, align_corners: bool) -> Array:
    lengths = size.tolist()[2:]
    spatial = len(lengths)
    theta = in_float64(theta).reshape(len(theta), *[1] * spatial, spatial, spatial + 1)
    grid = theta[..., -1]
    for column, length in enumerate(reversed(lengths)):
        doubled = 2 * xp.arange(length, dtype=FLOAT64)
        centres = doubled / max(length - 1, 1) if align_corners else (doubled + 1) / length
        grid = grid + theta[..., column] * (centres - 1).reshape(length, *[1] * (column + 1))
    return grid


def _undeformed(
    axis: int, kernel: tuple[int, ...], output: tuple[int, ...], stride: int, dilation: int
) -> Array:
    """Where the taps fall along an axis, in the shape (kernel size, output size)."""
    taps = np.indices(kernel)[axis].reshape(-1, 1)
    return (taps * dilation + np.indices(output)[axis].ravel() * stride).astype(FLOAT64)


@portable()
def deform_conv(
    xp: Any,
    x: Array,
    weights: Array,
    offsets: Array,
    bias: Array | None,
    mask: Array | None,
    *,
    strides: tuple[int, ...] | None,
    dilations: tuple[int, ...] | None,
    pads: tuple[int, ...] | None,
    groups: int,
    offset_groups: int,
) -> Array:
    batch, channels, *lengths = x.shape
    filters, kernel, output = len(weights), weights.shape[2:], offsets.shape[2:]
    images, size, points = batch * offset_groups, math.prod(kernel), math.prod(output)
    offsets = in_float64(offsets).reshape(images, size, len(lengths), points)
    taps = []
    for axis, length in enumerate(lengths):
        steps = (each[axis] if each else 1 for each in (strides, dilations))
        regular = _undeformed(axis, kernel, output, *steps) - (pads[axis] if pads else 0)
        position = offsets[:, :, axis] + xp.asarray(regular)
        taps.append(linear_taps(xp, _near_image(xp, position, length)))
    dtype = compute_dtype(*(each.dtype for each in (x, weights, bias) if each is not None))
    pixels = Pixels(xp, x.reshape(images, channels // offset_groups, *lengths), dtype)
    patches = pixels.interpolated(xp.arange(images)[:, None, None], taps)
    if mask is not None:
        patches *= mask.astype(dtype, copy=False).reshape(images, size, points, 1)
    depth = channels // groups * size
    columns = xp.moveaxis(patches, -1, 1).reshape(batch, groups, depth, points)
    rows = weights.astype(dtype, copy=False).reshape(groups, filters // groups, depth)
    y = xp.matmul(rows, columns).reshape(batch, filters, points)
    if bias is not None:
        y += bias.astype(dtype, copy=False)[:, None]
    return y.reshape(batch, filters, *output)
