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

from opsreg.catalogue.image.taps import grid_taps
from opsreg.core.dtypes import FLOAT64, FLOATS, INT64, Array, DType, compute_dtype
from opsreg.core.function_kernel import function_kernel
from opsreg.core.kernel import CPU
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.formula.derivative import derivative
from opsreg.formula.expr import input_at

from ...common.indexed import run_indexed
from ...portable.image.interpolation import FORMULAS
from ...portable.image.sampling import deform_conv, deform_conv_bp
from ..arrays.launching import Function, job_for, load, runs, segments, store, times, tuned
from ..arrays.strided_copy import copy_into, dense
from ..indexed import compiled
from ..jit.arithmetic import computed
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


def _taps(coordinate: Value, size: Value, options: Options) -> list[Tap]:
    # In the grid's own precision, a point that was meant as a tie comes out as one.
    coordinate = coordinate if options.mode == "nearest" else coordinate.to(F64)
    inputs, point = [coordinate, size.cast("sitofp", coordinate.element)], input_at(0)
    mode, padding, align_corners, *_ = options
    taps = grid_taps(FORMULAS, point, input_at(1), mode, padding, align_corners)
    formulas = [x for place, weight in taps for x in (place, weight, derivative(weight, point))]
    values = [value.to(F64) for value in computed(formulas, inputs)]
    return list(map(Tap, values[0::3], values[1::3], values[2::3]))


class _Points:
    """Up to POINTS points of one image, with the weight and the row offset of each neighbour."""

    def __init__(
        self, code: Code, grid: Value, image: Value, start: Value, options: Options
    ) -> None:
        channels, area, count, *lengths = code.words(3 + options.rank)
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
        first_row = (image * (area + 1)).cast("sitofp", F64)
        for number, corner in enumerate(self.corners):
            row, checks = code.constant(0, F64), []
            for tap, size in zip(corner, sizes, strict=True):
                row = row * size + tap.position
                checks.append((tap.position >= 0) & (tap.position < size))
            row = reduce(operator.and_, checks).select(row, area.cast("sitofp", F64))
            row_start = (row + first_row) * channels.cast("sitofp", F64)
            store(self._rows, number * POINTS, INT64, row_start.cast("fptosi", I64))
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
                neighbours = [(row, w.to(precision)) for row, w in points.neighbours(point)]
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
                    pull = _add_to_pixel(sums, x, row, upstream, weight, options.image)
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
