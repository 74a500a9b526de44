"""Object detection. The regions decide how much work there is, so the host reads them."""

import math
from functools import reduce
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array, compute_dtype
from opsreg.core.errors import Mismatch

from ..support import in_float64, portable, widened
from ..transfers import checked_on_host, on_host
from .interpolation import Pixels, Tap, linear_taps

MOST_SAMPLES = 2**24
BLOCK = 2**20
"""About how many numbers are sampled at once."""
CANDIDATES = 128
"""How many boxes are compared with each other at once."""


def _scaled_corners(rois: Array, spatial_scale: float) -> Array:
    """Shape (regions, 2, 2): the first and last corner, each as y, x."""
    corners = widened(rois).reshape(-1, 2, 2)[..., ::-1] * spatial_scale
    if not np.isfinite(corners).all():
        raise Mismatch("rois", "finite coordinates", corners[~np.isfinite(corners)][0])
    return corners


def _sample_taps(xp: Any, start: Array, extent: Array, count: int, length: int) -> list[Tap]:
    """Taps, of shape (regions, count), for samples spread evenly along one side of regions."""
    position = start[:, None] + in_float64(extent)[:, None] * ((np.arange(count) + 0.5) / count)
    near = (position >= -1) & (position <= length)
    return linear_taps(xp, xp.asarray(np.where(near, position.clip(0, length - 1), -2.0)))


def _pool_samples(
    pixels: Pixels,
    image: Array,
    start: Array,
    extent: Array,
    bins: tuple[int, ...],
    samples: tuple[int, ...],
    mode: str,
) -> Array:
    """Shape (regions, *bins, channels), for regions with the same number of samples in a bin."""
    xp = pixels.xp
    down, across = (
        _sample_taps(xp, start[:, axis], extent[:, axis], bins[axis] * samples[axis], length)
        for axis, length in enumerate(pixels.lengths)
    )
    taps = [
        [Tap(tap.position[:, :, None], tap.weight[:, :, None]) for tap in down],
        [Tap(tap.position[:, None], tap.weight[:, None]) for tap in across],
    ]
    image = xp.asarray(image)[:, None, None]
    shape = (len(start), bins[0], samples[0], bins[1], samples[1], pixels.rows.shape[1])
    if mode == "max":
        return reduce(xp.maximum, pixels.weighted(image, taps)).reshape(shape).max(axis=(2, 4))
    values = pixels.interpolated(image, taps).reshape(shape)
    return (in_float64(values) if math.prod(samples) > 64 else values).mean(axis=(2, 4))


@portable()
def roi_align(
    xp: Any,
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    output_size: tuple[int, ...],
    spatial_scale: float,
    mode: str,
    sampling_ratio: int,
    aligned: bool,
) -> Array:
    images = checked_on_host(xp, "batch_indices", batch_indices, len(x) - 1)
    corners = _scaled_corners(on_host(xp, rois), spatial_scale) - (0.5 if aligned else 0)
    start, extent = corners[:, 0], corners[:, 1] - corners[:, 0]
    if not aligned:
        extent = np.maximum(extent, 1)
    counts = np.ceil(extent / np.array(output_size, extent.dtype)).clip(0, None)
    if sampling_ratio:
        counts[:] = sampling_ratio
    most = in_float64(counts).prod(axis=1).max(initial=0) * math.prod(output_size)
    if not most <= MOST_SAMPLES:
        raise Mismatch("rois", f"at most {MOST_SAMPLES} samples in a region", f"{most:.0f}")
    pixels = Pixels(xp, x, compute_dtype(x.dtype))
    y = xp.zeros((len(rois), x.shape[1], *output_size), pixels.rows.dtype)
    for count in np.unique(counts[counts.all(axis=1)], axis=0):
        alike = np.flatnonzero((counts == count).all(axis=1))
        samples = tuple(map(int, count))
        step = 1 + BLOCK // max(1, math.prod((*samples, *y.shape[1:])))
        for block in np.split(alike, range(step, len(alike), step)):
            regions = images[block], start[block], extent[block]
            pooled = _pool_samples(pixels, *regions, output_size, samples, mode)
            y[xp.asarray(block)] = xp.moveaxis(pooled, -1, 1)
    return y


def _bin_maxima(xp: Any, x: Array, axis: int, first: int, last: int, bins: int) -> Array:
    """The maximum in each bin along an axis, or 0 for a bin that lies outside."""
    extent, length = max(last - first + 1, 1), x.shape[axis]
    # Python's integers keep the edges exact: a rounded quotient could let a neighbour in.
    edges = [(i * extent // bins, -(-(i + 1) * extent // bins)) for i in range(bins)]
    low, high = np.array([[min(max(first + e, 0), length) for e in pair] for pair in edges]).T
    members = np.minimum(low + np.arange(max(1, (high - low).max()))[:, None], high - 1).clip(0)
    maxima = x.take(xp.asarray(members), axis=axis).max(axis=axis)
    filled = (high > low).reshape(bins, *[1] * (x.ndim - axis - 1))
    return maxima if filled.all() else xp.where(xp.asarray(filled), maxima, 0)


@portable()
def max_roi_pool(
    xp: Any, x: Array, rois: Array, *, output_size: tuple[int, ...], spatial_scale: float
) -> Array:
    rois = widened(on_host(xp, rois))
    images = checked_on_host(np, "rois", np.nan_to_num(np.trunc(rois[:, 0]), nan=-1), len(x) - 1)
    corners = in_float64(_scaled_corners(rois[:, 1:], spatial_scale))
    corners = np.trunc(corners + np.copysign(0.5, corners))
    x = widened(x)
    y = xp.zeros((len(rois), x.shape[1], *output_size), x.dtype)
    for region in range(len(rois) if x.size else 0):
        top, left, bottom, right = map(int, corners[region].flat)
        rows = _bin_maxima(xp, x[int(images[region])], 1, top, bottom, output_size[0])
        y[region] = _bin_maxima(xp, rows, 2, left, right, output_size[1])
    return y


def _clashes(a: Array, b: Array, iou_threshold: float) -> Array:
    """Whether each box of a overlaps each of b too much. Rows are y1, x1, y2, x2 and the area."""
    a, b = a[:, :, None], b[:, None]
    height, width = np.maximum(np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]), 0)
    shared = height * width
    return shared / (a[4] + b[4] - shared) > iou_threshold


def _survivors(edges: Array, ranked: Array, limit: int, iou_threshold: float) -> list[int]:
    """Greedy selection, a few candidates at a time, so that those never reached cost nothing."""
    chosen: list[int] = []
    for start in range(0, len(ranked), CANDIDATES):
        if len(chosen) >= limit:
            break
        block = ranked[start : start + CANDIDATES]
        beaten = _clashes(edges.take(chosen, axis=1), edges.take(block, axis=1), iou_threshold)
        block = block[~beaten.any(axis=0)]
        own, dropped = edges.take(block, axis=1), np.zeros(len(block), bool)
        for index, clashes in enumerate(_clashes(own, own, iou_threshold)):
            if not dropped[index]:
                chosen.append(block[index])
                dropped |= clashes
    return chosen[:limit]


@portable()
def non_max_suppression(
    xp: Any,
    boxes: Array,
    scores: Array,
    max_per_class: Array | None,
    iou_threshold: Array | None,
    score_threshold: Array | None,
    *,
    centered: bool,
) -> Array:
    boxes, scores = widened(on_host(xp, boxes)).swapaxes(1, 2), widened(on_host(xp, scores))
    a, b = boxes[:, :2], boxes[:, 2:]
    if centered:
        a, b = a - b / 2, a + b / 2
    area = abs(b - a).prod(axis=1, keepdims=True)
    edges = np.concatenate([np.minimum(a, b), np.maximum(a, b), area], axis=1)
    limit = scores.shape[2] if max_per_class is None else max_per_class.item()
    overlap = 0.0 if iou_threshold is None else iou_threshold.item()
    eligible = scores >= (-np.inf if score_threshold is None else score_threshold.item())
    rows = []
    for image, label in np.argwhere(eligible.any(axis=2)):
        candidates = np.flatnonzero(eligible[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        rows += [(image, label, box) for box in _survivors(edges[image], ranked, limit, overlap)]
    return np.array(rows, np.int64).reshape(-1, 3)
