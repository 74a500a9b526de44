"""`grid_sample` and its gradient, on images that are first given a row of channels for each pixel.

The taps of a vector of points are worked out together, in float64. Then each point in turn reads
the rows of its neighbours. Each image ends with a row of zeros, which stands for all outside it.
"""

import math
import operator
from collections.abc import Iterator
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from opsreg.catalogue.image.taps import CUBIC_COEFFICIENT as A
from opsreg.core.dtypes import FLOAT64, FLOATS, INT64, Array, DType, compute_dtype
from opsreg.core.function_kernel import function_kernel
from opsreg.core.kernel import CPU
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import TensorSpec, sizes_of

from ...common.indexed import run_indexed
from ...portable.image.sampling import deform_conv, deform_conv_bp
from ..arrays.launching import Function, job_for, load, runs, segments, store, times, tuned
from ..arrays.strided_copy import copy_into, dense
from ..indexed import compiled
from ..jit.code import F64, I64, Code, Value, Variable
from ..jit.compiler import host_is_supported
from ..jit.vectors import Block, Memory, stored_as

POINTS = 8
MOST_CORNERS = 16


class Options(NamedTuple):
    mode: str
    padding: str
    align_corners: bool
    rank: int
    image: DType
    grid: DType


class Tap(NamedTuple):
    position: Value
    weight: Value
    slope: Value
    """How the weight changes with the grid's coordinate."""


def _padded(position: Value, length: Value, options: Options) -> tuple[Value, Value]:
    """The position whose value the padding repeats here, and its derivative."""
    code = position.code
    slope = code.constant(1, position.element).splat(POINTS)
    if options.padding == "zeros":
        return position, slope
    if options.padding == "reflection":
        low, span = (0.0, length - 1) if options.align_corners else (-0.5, length)
        distance, period = code.math("fabs", position - low), (2 * span).at_least(1)
        phase = distance - code.math("floor", distance / period) * period
        is_back = (phase >= span).select(position >= low, position < low)
        position, slope = phase.at_most(period - phase) + low, is_back.select(-slope, slope)
    inside = (position > 0) & (position < length - 1)
    return position.at_least(0).at_most(length - 1), inside.select(slope, 0)


def _taps(coordinate: Value, size: Value, options: Options) -> list[Tap]:
    code = coordinate.code
    # In the grid's own precision, a point that was meant as a tie comes out as one.
    coordinate = coordinate if options.mode == "nearest" else coordinate.to(F64)
    length = size.cast("sitofp", coordinate.element)
    if options.padding == "reflection":
        coordinate -= code.math("trunc", coordinate / 4) * 4
    if options.align_corners:
        position, scale = (coordinate + 1) / 2 * (length - 1), (length - 1) / 2
    else:
        position, scale = ((coordinate + 1) * length - 1) / 2, length / 2
    if options.padding != "reflection":
        position = position.at_least(-3).at_most(length + 2)
    if options.mode != "cubic":
        position, slope = _padded(position, length, options)
    if options.mode == "nearest":
        zero = (position - position).to(F64)  # or NaN, which then becomes the result
        return [Tap(code.math("rint", position).to(F64), zero + 1, zero)]
    below = code.math("floor", position)
    t = position - below
    if options.mode == "linear":
        return [Tap(below, 1 - t, -slope * scale), Tap(below + 1, t, slope * scale)]
    return [
        Tap(_padded(below + step, length, options)[0], weight, slope * scale)
        for step, (weight, slope) in enumerate(_cubic(t), -1)
    ]


def _cubic(t: Value) -> list[tuple[Value, Value]]:
    """Keys' four weights for a point at t past a pixel, and their derivatives."""

    def near(d: Value, sign: int) -> tuple[Value, Value]:
        return (d - 1) * ((A + 2) * d * d - d - 1), sign * (3 * (A + 2) * d - 2 * (A + 3)) * d

    def far(d: Value, sign: int) -> tuple[Value, Value]:
        return A * (d - 1) * (d - 2) * (d - 2), sign * A * (d - 2) * (3 * d - 4)

    return [far(t + 1, 1), near(t, 1), near(1 - t, -1), far(2 - t, -1)]


class _Points:
    """Up to POINTS points of one image, with the row and the weight of each neighbour."""

    def __init__(
        self, code: Code, grid: Value, image: Value, start: Value, options: Options
    ) -> None:
        _, area, count, *lengths = code.words(3 + options.rank)
        self.block = Block.up_to(start, POINTS, count.at_most(start + POINTS))
        self.first, self.count = image * count + start, (count - start).at_most(POINTS)
        self._options, self._before = options, image * count
        axes = [
            _taps(self.block.load(self.coordinates(grid, axis)), length, options)
            for axis, length in enumerate(lengths)
        ]
        self.corners = list(product(*axes))
        self._rows = code.array(I64, POINTS * len(self.corners))
        self._weights = code.array(F64, POINTS * len(self.corners))
        sizes = [length.cast("sitofp", F64) for length in lengths]
        for number, corner in enumerate(self.corners):
            row, checks = code.constant(0, F64), []
            for tap, size in zip(corner, sizes, strict=True):
                row = row * size + tap.position
                checks.append((tap.position >= 0) & (tap.position < size))
            row = reduce(operator.and_, checks).select(row, area.cast("sitofp", F64))
            store(self._rows, number * POINTS, INT64, row.cast("fptosi", I64) + image * (area + 1))
            weight = reduce(operator.mul, (tap.weight for tap in corner))
            store(self._weights, number * POINTS, FLOAT64, weight)

    def coordinates(self, grid: Value, axis: int) -> Memory:
        """The image's coordinates along an axis, in an array like the grid."""
        rank, dtype = self._options.rank, self._options.grid
        start = grid.offset((self._before * rank + (rank - 1 - axis)) * dtype.itemsize)
        return Memory(start, dtype, grid.code.constant(rank * dtype.itemsize))

    def neighbours(self, point: Value) -> Iterator[tuple[Value, Value]]:
        for number in range(len(self.corners)):
            slot = point + number * POINTS
            yield self._rows.word(slot), self._weights.word(slot, F64)


def _emit(code: Code, options: Options) -> None:
    (y, x, grid), (channels, _, count) = code.pointers(3), code.words(3)
    precision = stored_as(compute_dtype(options.image))
    for image, first, end in segments(code, (count + POINTS - 1) // POINTS):
        for block in code.range(first, end):
            points = _Points(code, grid, image, block * POINTS, options)
            for point in code.range(0, points.count):
                neighbours = [
                    (row * channels, w.to(precision)) for row, w in points.neighbours(point)
                ]
                for channel, lanes in runs(code, channels):
                    terms = (
                        load(x, row + channel, options.image, lanes, precision) * weight
                        for row, weight in neighbours
                    )
                    place = (points.first + point) * channels + channel
                    store(y, place, options.image, reduce(operator.add, terms))


def _emit_gradient(code: Code, options: Options) -> None:
    """A unit is a whole image, so that one thread adds to each of its sums."""
    (sums, dgrid, x, grid, g), (channels, _, count) = code.pointers(5), code.words(3)
    pulls, has_slope = code.array(F64, POINTS * MOST_CORNERS), options.mode != "nearest"
    for image in code.units():
        for start in code.range(0, count, POINTS):
            points = _Points(code, grid, image, start, options)
            for point in code.range(0, points.count):
                upstream = g.offset((points.first + point) * channels * options.image.itemsize)
                for number, (row, weight) in enumerate(points.neighbours(point)):
                    pull = _add_to_pixel(sums, x, row * channels, upstream, weight, options.image)
                    store(pulls, point + number * POINTS, FLOAT64, pull)
            for axis in range(options.rank):
                total = code.constant(0, F64)
                for number, corner in enumerate(points.corners if has_slope else ()):
                    factors = (t.slope if i == axis else t.weight for i, t in enumerate(corner))
                    pull = points.block.inside(load(pulls, number * POINTS, FLOAT64, POINTS), 0)
                    total += times(pull, reduce(operator.mul, factors))
                points.block.store(points.coordinates(dgrid, axis), total)


def _add_to_pixel(
    sums: Value, x: Value, start: Value, g: Value, weight: Value, dtype: DType
) -> Value:
    """Add g times the weight to a pixel's sums, and give the sum of g times the pixel."""
    code = sums.code
    pulls = {lanes: Variable(code.constant(0, F64).splat(lanes)) for lanes in (8, None)}
    for channel, lanes in runs(code, code.words(1)[0], (8,)):
        upstream, place = load(g, channel, dtype, lanes), start + channel
        store(sums, place, FLOAT64, load(sums, place, FLOAT64, lanes) + times(upstream, weight))
        pulls[lanes].value += times(upstream, load(x, place, dtype, lanes))
    pull: Value = pulls[8].value.fold(operator.add, 1).lane(0) + pulls[None].value
    return pull


def _as_rows(x: Array) -> Array:
    """Shape (images, pixels + 1, channels)."""
    planes = x.reshape(*x.shape[:2], -1)
    rows = np.empty((len(x), planes.shape[2] + 1, x.shape[1]), x.dtype)
    copy_into(rows[:, :-1], planes.swapaxes(1, 2))
    rows[:, -1] = 0
    return rows


@tuned("grid_sample", "grid_sample_bp")
def _sample(op: str, x: TensorSpec, grid: TensorSpec, **rest: Any) -> Function | None:
    (images, channels, *lengths), points = sizes_of(x), sizes_of(grid)[1:-1]
    given = rest["mode"], rest["padding"], rest["align_corners"]
    options = Options(*given, len(lengths), x.dtype, grid.dtype)
    corners = {"nearest": 1, "linear": 2, "cubic": 4}[options.mode] ** len(lengths)
    if x.dtype not in FLOATS or corners > MOST_CORNERS or rest.get("g", x).dtype != x.dtype:
        return None
    count = math.prod(points)
    parameters = (channels, math.prod(lengths), count, *lengths)
    work = images * count * (channels + 8) * corners // 4

    def forward(x: Array, grid: Array) -> Array:
        y = np.empty((images, count, channels), x.dtype)
        job = job_for(_emit, (options,), parameters, images * -(-count // POINTS), work)
        job.run((y, _as_rows(x), dense(grid)))
        return dense(y.swapaxes(1, 2)).reshape(images, channels, *points)

    def backward(x: Array, grid: Array, g: Array) -> list[Array]:
        rows, dgrid = _as_rows(x), np.empty(grid.shape, grid.dtype)
        sums, g = np.zeros(rows.shape), dense(np.moveaxis(g, 1, -1))
        job = job_for(_emit_gradient, (options,), parameters, images, 4 * work)
        job.run((sums, dgrid, rows, dense(grid), g))
        rows[...] = sums
        return [dense(rows[:, :-1].swapaxes(1, 2)).reshape(x.shape), dgrid]

    return backward if op.endswith("_bp") else forward


for _function in (deform_conv, deform_conv_bp):
    _bound = partial(_function, np, run=partial(run_indexed, compiled, CPU))
    _kernel = function_kernel("cpu", _bound, usable=lambda call: host_is_supported(), rounds=True)
    builtin_kernel(_function.__name__, _kernel)
