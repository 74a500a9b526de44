"""The ops that read between pixels, in other ops, from which their gradient rules are derived.

These hold every sample at once, so first derivatives have kernels that take a few at a time.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from opsreg import ops
from opsreg.catalogue.composing import Tensor, along, as_dtype_of, move_axis, positions, widened
from opsreg.catalogue.image.taps import Taps, grid_taps, linear_taps, region_taps
from opsreg.core.dtypes import FLOAT64, INT64


def _neighbours(x: Tensor, image: Tensor, taps: Sequence[Taps]) -> Iterator[Tensor]:
    """Each weighted neighbour of the points, with the channels last. Outside x, it is 0."""
    count, channels, *lengths = x.shape
    pixels = move_axis(as_dtype_of(x, FLOAT64), 1, -1)
    rows = ops.pad(ops.reshape(pixels, [count * math.prod(lengths), channels]), [0, 0, 1, 0])
    for corner in product(*taps):
        row, weight = image, math.prod(share for _, share in corner)
        for (position, _), length in zip(corner, lengths, strict=True):
            is_inside = (position >= 0) & (position < length) & (row >= 0)
            row = ops.select(is_inside, row * length + position.astype(INT64), -1)
        yield ops.gather(rows, row) * ops.expand_dims(weight, [-1])


def grid_sample(x: Tensor, grid: Tensor, **attributes: Any) -> Tensor:
    taps = [
        grid_taps(ops, as_dtype_of(grid[..., -1 - axis], FLOAT64), length, **attributes)
        for axis, length in enumerate(x.shape[2:])
    ]
    image = along(positions(x, x.shape[0]), 0, grid.ndim - 1)
    return move_axis(sum(_neighbours(x, image, taps)), -1, 1)


def deform_conv(
    x: Tensor, weights: Tensor, offsets: Tensor, bias: Tensor, mask: Tensor, **attributes: Any
) -> Tensor:
    (batch, channels, *lengths), (filters, _, *kernel) = x.shape, weights.shape
    sets, groups, output = attributes["offset_groups"], attributes["groups"], offsets.shape[2:]
    spatial, size = len(lengths), math.prod(kernel)
    moves = ops.reshape(as_dtype_of(offsets, FLOAT64), [batch * sets, size, spatial, *output])
    taps = []
    for axis in range(spatial):
        stride, dilation, pad = (
            attributes[name][axis] if attributes[name] else default
            for name, default in (("strides", 1), ("dilations", 1), ("pads", 0))
        )
        tap = positions(x, size) // math.prod(kernel[axis + 1 :]) % kernel[axis] * dilation
        start = along(positions(x, output[axis]) * stride - pad, 2 + axis, x.ndim)
        taps.append(linear_taps(ops, moves[:, :, axis] + (along(tap, 1, x.ndim) + start)))
    images = ops.reshape(x, [batch * sets, channels // sets, *lengths])
    patches: Tensor = sum(_neighbours(images, along(positions(x, batch * sets), 0, x.ndim), taps))
    if mask is not None:
        patches = patches * ops.reshape(mask, [batch * sets, size, *output, 1])
    depth = channels // groups * size
    columns = ops.reshape(move_axis(patches, -1, 1), [batch, groups, depth, math.prod(output)])
    y = ops.reshape(weights, [groups, filters // groups, depth]) @ columns
    y = ops.reshape(y, [batch, filters, *output])
    return y if bias is None else y + along(bias, 1, x.ndim)


def _region_taps(
    corners: Tensor, length: int, axis: int, attributes: dict[str, Any]
) -> tuple[Taps, Tensor]:
    """In the shape (regions, *bins, *samples), with each sample's share in its bin's mean.

    Every region has as many samples as the largest, and those that it lacks have no share.
    """
    bins, ratio = attributes["output_size"][axis], attributes["sampling_ratio"]
    start = along(corners[:, 1 - axis], 0, 5)
    extent = along(corners[:, 3 - axis], 0, 5) - start
    extent = extent if attributes["aligned"] else ops.select(extent >= 1, extent, 1)
    count = ops.ones_like(extent) * ratio if ratio else ops.ceil(extent / bins)
    most = ratio or ops.reduce_max(ops.maximum(count, 1)).astype(INT64)
    sample = ops.expand_dims(positions(corners, most), [0, 1, 2, 4 - axis])
    part = (sample.astype(FLOAT64) + 0.5) / ops.maximum(count, 1)
    position = start + extent * (along(positions(corners, bins), 1 + axis, 5) + part) / bins
    taps = region_taps(ops, ops.select(sample < count, position, -2), length)
    return taps, ops.select(sample < count, 1 / ops.maximum(count, 1).astype(FLOAT64), 0)


def roi_align(x: Tensor, rois: Tensor, batch_indices: Tensor, **attributes: Any) -> Tensor:
    corners = widened(rois)[0] * attributes["spatial_scale"] - 0.5 * attributes["aligned"]
    taps, shares = zip(
        *(_region_taps(corners, x.shape[2 + axis], axis, attributes) for axis in (0, 1)),
        strict=True,
    )
    terms = _neighbours(x, along(batch_indices.astype(INT64), 0, 5), taps)
    share = (shares[0] * shares[1])[..., None]
    if attributes["mode"] == "avg":
        return move_axis(ops.reduce_sum(sum(terms) * share, axes=(3, 4)), -1, 1)
    stacked = ops.concat(*(ops.select(share > 0, term, -math.inf) for term in terms), axis=3)
    lines = ops.reshape(stacked, [*stacked.shape[:3], math.prod(stacked.shape[3:5]), x.shape[1]])
    first = ops.argmax(lines, axis=3, keepdims=True)
    return move_axis(ops.gather_elements(lines, first, axis=3)[:, :, :, 0], -1, 1)
