"""Reading images at positions that are themselves data. Positions are worked out in float64."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opsreg.catalogue.image.taps import Taps, grid_taps, linear_taps, near_image
from opsreg.catalogue.nn.windows import Sliding, Windows
from opsreg.core.dtypes import FLOAT64, FLOATS, INTEGERS, Array, DType, compute_dtype
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.formula import cast, where
from opsreg.formula.expr import Expr, as_number
from opsreg.formula.indexed import Place, Program, Table, place_of, times

from ..indexed import indexed, run_formula
from ..linalg.products import product
from ..pieces import boxes
from ..support import portable
from .interpolation import (
    FORMULAS,
    Corner,
    corners,
    interpolated,
    interpolation_dtype,
    saturating,
    slope_along,
    spread,
)


def _grid_point(
    x: Table, grid: Table, point: Sequence[Expr], options: dict[str, Any]
) -> tuple[list[Expr], list[Taps]]:
    """Its coordinate and its taps along each spatial axis of x."""
    # In the grid's own precision, a point that was meant as a tie comes out as one.
    dtype = compute_dtype(grid.dtype) if options["mode"] == "nearest" else FLOAT64
    coordinates = [cast(grid[*point, at], dtype) for at in reversed(range(x.rank - 2))]
    lengths = (cast(length, dtype) for length in x.sizes[2:])
    named = {name: options[name] for name in ("mode", "padding", "align_corners")}
    return coordinates, list(map(partial(grid_taps, FORMULAS, **named), coordinates, lengths))


@indexed()
def grid_sample(program: Program, x: Table, grid: Table, **options: Any) -> Table:
    y = program.empty(x.shape[:2] + grid.shape[1:-1], x.dtype)
    (image, *point), channel = program.axes(*grid.shape[:-1]), program.tap(x.shape[1])
    _, taps = _grid_point(x, grid, [image, *point], options)
    if options["mode"] == "nearest":
        ((place, _),), size = corners(taps), as_number(sum(abs(each[0][0]) for each in taps))
        outside = where(size != size, math.nan, 0) if x.dtype in FLOATS else 0
        value = x.get([image, channel, *place], outside)
    else:
        value = interpolated(x, [image, channel], taps, interpolation_dtype(x.dtype))
        if x.dtype in INTEGERS:
            # Weights that sum to just under 1 must not take a whole unit off a flat region.
            value = saturating(value * (1 + 2.0**-48), x.dtype)
    program.step(y.put([image, channel, *point], value))
    return y


def _weight_gradients(
    x: Table, neighbours: Sequence[Corner], channels: int, plane: Any, upstream: Any
) -> list[Expr]:
    """That of each neighbour's weight, which is shared by `plane(channel)` for some channels."""

    def term(place: Place, channel: Expr) -> Expr:
        own = plane(channel)
        return times(upstream(own), x[*own, *place])

    return [x.program.reduce("sum", [channels], partial(term, place)) for place, _ in neighbours]


@indexed()
def grid_sample_bp(
    program: Program, x: Table, grid: Table, g: Table, **options: Any
) -> list[Table]:
    sums, dgrid = program.full(x.shape, FLOAT64), program.empty(grid.shape, grid.dtype)
    (image, *point), channel = program.axes(*grid.shape[:-1]), program.tap(x.shape[1])
    coordinates, taps = _grid_point(x, grid, [image, *point], options)
    neighbours = list(corners(taps))

    def upstream(plane: Place) -> Expr:
        return cast(g[*plane, *point], FLOAT64)

    dweights = _weight_gradients(x, neighbours, x.shape[1], lambda own: [image, own], upstream)
    program.step(
        *(spread(sums, [image, channel], each, upstream([image, channel])) for each in neighbours),
        *(
            dgrid.put([image, *point, at], slope_along(coordinate, dweights, neighbours))
            for at, coordinate in enumerate(reversed(coordinates))
        ),
    )
    return [program.converted(sums, options["outputs"][0].dtype), dgrid]


@indexed()
def affine_grid(
    program: Program, theta: Table, align_corners: bool, outputs: Sequence[TensorSpec]
) -> Table:
    grid = program.empty(sizes_of(outputs[0]), theta.dtype)
    (image, *pixel), stores = program.axes(*grid.shape[:-1]), []
    for row in range(len(pixel)):
        total = cast(theta[image, row, len(pixel)], FLOAT64)
        for column, (at, length) in enumerate(zip(pixel[::-1], grid.shape[-2:0:-1], strict=True)):
            span = program.number(float(max(length - align_corners, 1)))
            total += theta[image, row, column] * (
                (2 * cast(at, FLOAT64) + 1 - align_corners) / span - 1
            )
        stores.append(grid.put([image, *pixel, row], total))
    program.step(*stores)
    return grid


class _MovedTap:
    """One tap of a deformable convolution at one point, and a channel that shares its offsets.

    Offsets are (batch, sets, taps, axes, points), and masks the same without the axes.
    """

    def __init__(self, x: Table, offsets: Table, first: Expr, windows: Windows) -> None:
        program, (batch, sets, size, _, points) = x.program, offsets.shape
        self.place = image, group, tap, point = program.axes(batch, sets, size, points)
        self._group, self.width = group, x.shape[1] // sets
        self._x, self.moves, self.taps = x, list[Expr](), list[Taps]()
        taps = place_of(tap, program.numbers(*(w.kernel for w in windows)))
        index = point + cast(first, program.index_dtype)
        numbers = place_of(index, program.numbers(*(w.count for w in windows)))
        for axis, w in enumerate(windows):
            stride, dilation, before = program.numbers(w.stride, w.dilation, w.before)
            self.moves.append(cast(offsets[image, group, tap, axis, point], FLOAT64))
            position = self.moves[-1] + (taps[axis] * dilation + numbers[axis] * stride - before)
            self.taps.append(
                linear_taps(FORMULAS, near_image(FORMULAS, position, x.sizes[2 + axis]))
            )

    def plane(self, channel: Expr | None = None) -> list[Expr]:
        """The image and a channel of the group: by default, each in turn."""
        program = self._x.program
        channel = program.tap(self.width) if channel is None else channel
        return [self.place[0], self._group * program.number(self.width) + channel]


def _columns(
    program: Program,
    x: Table,
    offsets: Table,
    mask: Table | None,
    first: Expr,
    windows: Windows,
    dtype: DType,
) -> Table:
    """Shape (batch, channels, taps, points), for the points from `first` on."""
    at = _MovedTap(x, offsets, first, windows)
    columns, plane = program.empty((*x.shape[:2], *offsets.shape[2::2]), dtype), at.plane()
    value = interpolated(x, plane, at.taps, dtype)
    value = value if mask is None else value * cast(mask[at.place], dtype)
    program.step(columns.put([*plane, *at.place[2:]], value))
    return columns


def _columns_bp(
    program: Program,
    x: Table,
    offsets: Table,
    mask: Table | None,
    first: Expr,
    g: Table,
    sums: Table,
    windows: Windows,
) -> list[Table]:
    """The gradients of the offsets and of any mask. That of x is added to `sums`."""
    at = _MovedTap(x, offsets, first, windows)
    neighbours, plane, (*leading, tap, point) = list(corners(at.taps)), at.plane(), at.place

    def before_mask(plane: Place) -> Expr:
        own = cast(g[*plane, tap, point], FLOAT64)
        return own if mask is None else times(own, mask[at.place])

    def for_mask(channel: Expr) -> Expr:
        own = at.plane(channel)
        return times(g[*own, tap, point], interpolated(x, own, at.taps, FLOAT64))

    dweights = _weight_gradients(x, neighbours, at.width, at.plane, before_mask)
    doffsets = program.empty(offsets.shape, offsets.dtype)
    dmask = [] if mask is None else [program.empty(mask.shape, mask.dtype)]
    program.step(
        *(spread(sums, plane, each, before_mask(plane)) for each in neighbours),
        *(
            doffsets.put([*leading, tap, axis, point], slope_along(move, dweights, neighbours))
            for axis, move in enumerate(at.moves)
        ),
        *(each.put(at.place, program.reduce("sum", [at.width], for_mask)) for each in dmask),
    )
    return [doffsets, *dmask]


class _DeformConv:
    """A deformable convolution, as products with a few of its columns at a time."""

    def __init__(self, inputs: Sequence[Array], attributes: dict[str, Any]) -> None:
        self.x, weights, offsets, bias, mask = inputs
        self.dtype = compute_dtype(
            *(each.dtype for each in (self.x, weights, bias) if each is not None)
        )
        given = {name: value for name, value in attributes.items() if value is not None}
        self.windows = Sliding.of(given).over(self.x.shape[2:], weights.shape[2:])
        size, self.points = math.prod(weights.shape[2:]), math.prod(offsets.shape[2:])
        leading = len(offsets), attributes["offset_groups"], size
        self.offsets = offsets.reshape(*leading, offsets.ndim - 2, self.points)
        self.mask = None if mask is None else mask.reshape(*leading, self.points)
        shape = attributes["groups"], len(weights) // attributes["groups"], weights.shape[1] * size
        self.filters = weights.astype(self.dtype, copy=False).reshape(shape)
        scratch = 2 * self.dtype.itemsize * (size * self.x.shape[1] + len(weights))
        self.blocks = boxes((len(offsets), self.points), scratch)

    def operands(self, batch: slice, points: slice) -> tuple[Any, ...]:
        mask = None if self.mask is None else self.mask[batch, ..., points]
        return self.x[batch], self.offsets[batch, ..., points], mask, np.int64(points.start)

    def columns(self, run: Callable[..., Any], batch: slice, points: slice) -> Array:
        """Shape (batch, groups, depth, points)."""
        operands = self.operands(batch, points)
        (columns,) = run(_columns, *operands, windows=self.windows, dtype=self.dtype)
        return columns.reshape(len(columns), *self.filters.shape[::2], columns.shape[-1])


@portable()
def deform_conv(xp: Any, *inputs: Array, run: Any = run_formula, **attributes: Any) -> Array:
    conv, (x, weights, offsets, bias, _) = _DeformConv(inputs, attributes), inputs
    y = xp.empty((len(x), len(weights), conv.points), conv.dtype)
    for batch, points in conv.blocks:
        part = y[batch, :, points]
        part[...] = product(xp, conv.filters, conv.columns(run, batch, points)).reshape(part.shape)
    if bias is not None:
        y += bias.astype(conv.dtype, copy=False)[:, None]
    return y.reshape(len(x), len(weights), *offsets.shape[2:])


@portable()
def deform_conv_bp(
    xp: Any, *inputs: Array, run: Any = run_formula, **attributes: Any
) -> list[Array]:
    conv, (x, _, offsets, bias, mask, g) = _DeformConv(inputs[:-1], attributes), inputs
    g, size = g.reshape(len(x), *conv.filters.shape[:2], conv.points), conv.offsets.shape[2]
    dx, dweights = xp.zeros(x.shape), xp.zeros(conv.filters.shape)
    doffsets = xp.empty(conv.offsets.shape, offsets.dtype)
    dmask = None if mask is None else xp.empty(doffsets[:, :, :, 0].shape, mask.dtype)
    for batch, points in conv.blocks:
        upstream = g[batch, :, :, points].astype(conv.dtype)
        for one, columns in zip(upstream, conv.columns(run, batch, points), strict=True):
            dweights += product(xp, one, columns.swapaxes(1, 2))
        dcolumns = product(xp, conv.filters.swapaxes(1, 2), upstream)
        dcolumns = dcolumns.reshape(len(upstream), x.shape[1], size, upstream.shape[-1])
        operands = *conv.operands(batch, points), dcolumns, dx[batch]
        doffsets[batch, ..., points], *part = run(_columns_bp, *operands, windows=conv.windows)
        if dmask is not None:
            dmask[batch, ..., points] = part[0]
    dbias = None if bias is None else g.sum(axis=(0, 3), dtype=FLOAT64)
    pairs = zip(inputs, (dx, dweights, doffsets, dbias, dmask), strict=False)
    return [each.reshape(given.shape) for given, each in pairs if each is not None]
