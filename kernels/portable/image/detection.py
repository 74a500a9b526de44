"""Object detection: pooling over regions, and the suppression of boxes, which the host does."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from opsreg.catalogue.image.taps import region_taps
from opsreg.core.dtypes import FLOAT64, INT64, Array, compute_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.limits import require_size
from opsreg.formula import cast, ceil, clip, maximum, minimum, trunc, where
from opsreg.formula.expr import Expr
from opsreg.formula.indexed import Program, Table, flat_index, times

from ..indexed import indexed
from ..support import on_host, portable, widened
from .interpolation import FORMULAS, Corner, corners, slope_along, spread, weighted

MOST_SAMPLES = 2**24
CANDIDATES = 128
"""How many boxes are compared with each other at once."""
_FARTHEST = 2**40
"""A corner beyond this is as good as infinitely far, and the edges of bins still fit in int64."""


def _scaled_corner(rois: Table, region: Expr, column: int, spatial_scale: float) -> Expr:
    """One that is not finite fails its check, and counts as 0."""
    scale = cast(rois.program.number(float(spatial_scale)), compute_dtype(rois.dtype))
    corner = rois[region, column] * scale

    def error(sign: int) -> Mismatch:
        return Mismatch("rois", "finite coordinates", sign * math.inf)  # NaN is reported as 0

    return where(rois.program.check(abs(corner) < math.inf, corner, error), corner, 0)


def _bin_of_channel(x: Table, rois: Table, bins: Sequence[int]) -> tuple[Expr, ...]:
    """A position in the result. A CPU's lanes are channels, which share all but their loads."""
    if x.program.is_on_gpu:
        return x.program.axes(rois.shape[0], x.shape[1], *bins)
    region, row, column, channel = x.program.axes(rois.shape[0], *bins, x.shape[1])
    return region, channel, row, column


class _Cell:
    """One bin of a region, and where `roi_align` takes its samples."""

    def __init__(self, x: Table, rois: Table, batch_indices: Table, given: dict[str, Any]) -> None:
        program, bins = x.program, given["output_size"]
        self.x, self.place = x, _bin_of_channel(x, rois, bins)
        region, channel, *_ = self.place
        self.plane = [
            program.within(batch_indices[region], 0, x.shape[0] - 1, "batch_indices"),
            channel,
        ]
        self.box = [_scaled_corner(rois, region, at, given["spatial_scale"]) for at in range(4)]
        left, top, right, bottom = (each - 0.5 * given["aligned"] for each in self.box)
        self._starts, self._extents = [top, left], [bottom - top, right - left]
        if not given["aligned"]:
            self._extents = [where(extent >= 1, extent, 1) for extent in self._extents]
        self._bins, ratio = program.numbers(*bins), program.number(float(given["sampling_ratio"]))
        counts = [
            ratio if given["sampling_ratio"] else cast(maximum(ceil(extent / count), 0), FLOAT64)
            for extent, count in zip(self._extents, self._bins, strict=True)
        ]
        self.size = counts[0] * counts[1]
        most = self.size * self._bins[0] * self._bins[1]
        error = partial(Mismatch, "rois", f"at most {MOST_SAMPLES} samples in a region")
        has_samples = program.check(most <= MOST_SAMPLES, most, error) & (self.size > 0)
        self.counts = [cast(where(has_samples, count, 0), program.index_dtype) for count in counts]

    def corners(self, *sample: Expr) -> list[Corner]:
        taps = []
        for axis, (count, bins) in enumerate(zip(self.counts, self._bins, strict=True)):
            index = cast(self.place[2 + axis] * count + sample[axis], FLOAT64)
            position = self._starts[axis] + self._extents[axis] * ((index + 0.5) / (bins * count))
            taps.append(region_taps(FORMULAS, position, self.x.sizes[2 + axis]))
        return list(corners(taps))

    def terms(self, *sample: Expr) -> list[Expr]:
        dtype = compute_dtype(self.x.dtype)
        return [weighted(self.x, self.plane, corner, dtype) for corner in self.corners(*sample)]

    def over(self, how: str, term: Callable[..., Expr]) -> Expr:
        return self.x.program.reduce(how, self.counts, term)

    def largest(self) -> Expr:
        return self.over("max", lambda *sample: reduce(maximum, self.terms(*sample)))


@indexed()
def roi_align(program: Program, x: Table, rois: Table, batch_indices: Table, **given: Any) -> Table:
    y = program.empty((rois.shape[0], x.shape[1], *given["output_size"]), x.dtype)
    cell = _Cell(x, rois, batch_indices, given)
    if given["mode"] == "max":
        value = cell.largest()
    else:
        total = cell.over("sum", lambda *at: cast(reduce(operator.add, cell.terms(*at)), FLOAT64))
        value = total / cell.size
    program.step(y.put(cell.place, where(cell.size > 0, value, 0)))
    return y


def _share_of_maximum(cell: _Cell, g: Expr) -> Callable[..., Expr]:
    """The first corner of the first sample that gives a bin its maximum has all of g."""
    largest = cell.largest()

    def rank(corner: int, *sample: Expr) -> Expr:
        return (corner * cell.counts[0] + sample[0]) * cell.counts[1] + sample[1]

    def first_in(*sample: Expr) -> Expr:
        ranks = (
            where((term == largest) | (term != term), rank(corner, *sample), 4 * MOST_SAMPLES)
            for corner, term in enumerate(cell.terms(*sample))
        )
        return reduce(minimum, ranks)

    first = cell.over("min", first_in)
    return lambda corner, *sample: where(rank(corner, *sample) == first, g, 0)


@indexed()
def roi_align_bp(
    program: Program, x: Table, rois: Table, batch_indices: Table, g: Table, **given: Any
) -> list[Table]:
    dx, drois = program.full(x.shape, FLOAT64), program.full(rois.shape, FLOAT64)
    cell = _Cell(x, rois, batch_indices, given)
    scale = program.number(float(given["spatial_scale"]))
    upstream = cast(g[cell.place], FLOAT64)
    share: Callable[..., Expr] = (
        _share_of_maximum(cell, upstream)
        if given["mode"] == "max"
        else lambda *_: upstream / cell.size
    )

    def slope(variable: Expr, *sample: Expr) -> Expr:
        neighbours = cell.corners(*sample)
        pixels = (x[*cell.plane, *place] for place, _ in neighbours)
        dweights = [times(share(corner, *sample), pixel) for corner, pixel in enumerate(pixels)]
        return slope_along(variable, dweights, neighbours)

    sample = list(map(program.tap, cell.counts))
    slopes = [cell.over("sum", partial(slope, variable)) * scale for variable in cell.box]
    program.step(
        *(
            spread(dx, cell.plane, c, share(at, *sample))
            for at, c in enumerate(cell.corners(*sample))
        ),
        *(drois.put([cell.place[0], at], each, "sum") for at, each in enumerate(slopes)),
    )
    return [program.converted(dx, x.dtype), program.converted(drois, rois.dtype)]


def _bin_edges(first: Expr, last: Expr, at: Expr, bins: Expr, length: Expr) -> list[Expr]:
    """Where a bin starts and stops along an axis. A rounded quotient could let a neighbour in."""
    first, last = (
        cast(clip(trunc(each + where(each < 0, -0.5, 0.5)), -_FARTHEST, _FARTHEST), INT64)
        for each in (cast(first, FLOAT64), cast(last, FLOAT64))
    )
    extent = maximum(last - first + 1, 1)
    return [
        clip(first + edge, 0, length)
        for edge in (at * extent // bins, -(-(at + 1) * extent // bins))
    ]


@indexed("max_roi_pool", "_max_roi_places")
def _max_of_bins(program: Program, x: Table, rois: Table, **given: Any) -> Table:
    (output,), bins = given["outputs"], given["output_size"]
    place = region, channel, *_ = _bin_of_channel(x, rois, bins)
    image = cast(rois[region, 0], INT64) - (rois[region, 0] != rois[region, 0])
    image = program.within(image, 0, x.shape[0] - 1, "rois")
    left, top, right, bottom = (
        _scaled_corner(rois, region, at, given["spatial_scale"]) for at in range(1, 5)
    )
    edges = list(
        map(
            _bin_edges, (top, left), (bottom, right), place[2:], program.numbers(*bins), x.sizes[2:]
        )
    )
    starts = [cast(start, program.index_dtype) for start, _ in edges]
    counts, none = [stop - start for start, stop in edges], program.number(x.size)

    def pixel(*taps: Expr) -> list[Expr]:
        return [image, channel, *map(operator.add, starts, taps)]

    def candidate(*taps: Expr) -> Expr:
        value = x[pixel(*taps)]
        return where((value == largest) | (value != value), flat_index(pixel(*taps), x.sizes), none)

    largest = program.reduce("max", counts, lambda *taps: x[pixel(*taps)])
    if output.dtype == INT64:
        value = minimum(program.reduce("min", counts, candidate), none)
    else:
        value = where((counts[0] > 0) & (counts[1] > 0), largest, 0)
    y = program.empty(output.shape, output.dtype)
    program.step(y.put(place, value))
    return y


def _overlaps(a: Array, b: Array, iou_threshold: float) -> Array:
    """Whether each box of a overlaps each of b too much. Rows are y1, x1, y2, x2 and the area."""
    a, b = a[:, :, None], b[:, None]
    height, width = np.maximum(np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2]), 0)
    shared = height * width
    return shared / (a[4] + b[4] - shared) > iou_threshold


def _greedy_suppression(edges: Array, ranked: Array, limit: int, iou_threshold: float) -> list[int]:
    """Greedy selection, a few candidates at a time, so that those never reached cost nothing."""
    chosen: list[int] = []
    for start in range(0, len(ranked), CANDIDATES):
        if len(chosen) >= limit:
            break
        block = ranked[start : start + CANDIDATES]
        beaten = _overlaps(edges.take(chosen, axis=1), edges.take(block, axis=1), iou_threshold)
        block = block[~beaten.any(axis=0)]
        own, dropped = edges.take(block, axis=1), np.zeros(len(block), bool)
        for index, clashes in enumerate(_overlaps(own, own, iou_threshold)):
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
        rows += [
            (image, label, box) for box in _greedy_suppression(edges[image], ranked, limit, overlap)
        ]
        require_size((len(rows), 3), INT64)
    return np.array(rows, np.int64).reshape(-1, 3)
