"""Lays an image out so that each tap of all its windows is one dense run of memory.

That needs a copy of the image for each tap along a row, but down the columns taps share a copy,
one row apart. So a 3x3 kernel takes three copies where a full unfolding would take nine.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opsreg.catalogue.nn.windows import WindowAxis, Windows
from opsreg.core.dtypes import FLOAT32, Array

from .blocks import Block, Memory, lane_numbers, narrow_lanes
from .code import F32, F64, I32, POINTER, Code, Value
from .jit import kernel_address
from .pool import Job, chunk_units
from .tiles import ITEM

LANES = narrow_lanes(FLOAT32)
_ONE_ROW = WindowAxis(size=1, kernel=1, count=1)


class _Copies(NamedTuple):
    """Along one axis: copy i holds `length` positions, a stride apart, from `starts[i]` on."""

    starts: list[int]
    length: int
    taps: list[tuple[int, int]]
    """For each tap, its copy and how far into that it starts."""

    @classmethod
    def along(cls, axis: WindowAxis, shared: bool) -> "_Copies":
        distances = [tap * axis.dilation for tap in range(axis.kernel)]
        # Taps further apart than a copy is long share nothing, and would only store the gaps.
        shared = shared and axis.dilation <= axis.count * axis.stride
        split = [divmod(d, axis.stride) if shared else (0, d) for d in distances]
        phases = {phase: copy for copy, phase in enumerate(sorted({phase for _, phase in split}))}
        return cls(
            [phase - axis.before for phase in phases],
            axis.count + split[-1][0],
            [(phases[phase], skipped) for skipped, phase in split],
        )

    def is_whole(self, axis: WindowAxis) -> bool:
        return self.starts == [0] and self.length == axis.size and axis.stride == 1


class _Geometry(NamedTuple):
    """The kernel's first parameters. The fill and each copy's first row and column follow."""

    height: Any
    width: Any
    row_step: Any
    column_step: Any
    rows: Any
    columns: Any
    copies: Any
    plane: Any


def can_unfold(windows: Windows) -> bool:
    """One or two axes, with positions that fit in 32 bits."""
    return len(windows) <= 2 and all(max(axis.size, axis.reach) < 2**30 for axis in windows)


class Unfolding:
    def __init__(self, planes: int, windows: Windows, fill: float) -> None:
        down, along = (_ONE_ROW, *windows)[-2:]
        rows = _Copies.along(down, shared=True)
        columns = _Copies.along(along, shared=down.count == 1)
        corners = [(row, column) for row in rows.starts for column in columns.starts]
        area = rows.length * columns.length
        self.tap_offsets = np.array(
            [
                ((i * len(columns.starts) + j) * area + row * columns.length + column) * ITEM
                for i, row in rows.taps
                for j, column in columns.taps
            ],
            np.int64,
        )
        """In bytes from the start of a plane, in the kernel's C order."""
        self._job = None
        plane = area
        if not (rows.is_whole(down) and columns.is_whole(along)):
            plane = len(corners) * area + LANES  # whole vectors are stored past a row's end
            steps = down.stride, along.stride
            geometry = _Geometry(
                down.size, along.size, *steps, rows.length, columns.length, len(corners), plane
            )
            words = [*geometry, float(fill), *(start for corner in corners for start in corner)]
            address = kernel_address(_emit, min(along.stride, 3))
            self._job = Job(
                address, planes, chunk_units(planes, planes * plane), words, planes * plane
            )
        self._shape = planes, plane
        self.plane_bytes = plane * ITEM

    def __call__(self, x: Array) -> Array:
        x = np.ascontiguousarray(x)
        if self._job is None:
            return x
        unfolded = np.empty(self._shape, FLOAT32)
        self._job.run((x, unfolded))
        return unfolded


def _emit(code: Code, step: int) -> None:
    """`step` is the stride along a row: 1, 2, or 3 for any other."""
    arrays, parameters, start, stop = code.arguments
    g = _Geometry(*(parameters.word(i) for i in range(len(_Geometry._fields))))
    fill = parameters.word(len(g), F64).to(F32)
    corners = parameters.offset((len(g) + 1) * 8)
    for plane in code.range(start, stop):
        image = arrays.word(0, POINTER).offset(plane * g.height * g.width * ITEM)
        for copy in code.range(0, g.copies):
            first = plane * g.plane + copy * g.rows * g.columns
            for row in code.range(0, g.rows):
                y = corners.word(2 * copy) + row * g.row_step
                width = ((y >= 0) & (y < g.height)).select(g.width, 0)
                source = image.offset(y * g.width * ITEM)
                target = arrays.word(1, POINTER).offset((first + row * g.columns) * ITEM)
                for column in code.range(0, g.columns, LANES):
                    x = corners.word(2 * copy + 1) + column * g.column_step
                    values = _read(source, x, width, fill, step, g.column_step)
                    target.offset(column * ITEM).store(values)


def _read(row: Value, x: Value, width: Value, fill: Value, step: int, stride: Value) -> Value:
    """A vector of a row's elements from x on, with `fill` for those outside the row."""
    code, lanes = x.code, LANES * (2 if step == 2 else 1)
    # For a stride of 2, reading every element and dropping half is quicker than gathering.
    gap = stride if step > 2 else code.constant(1)
    places = lane_numbers(code, lanes, I32) * gap.cast("trunc", I32) + x.cast("trunc", I32)
    block = Block(
        code, code.constant(0), lanes, (places >= 0) & (places < width.cast("trunc", I32))
    )
    values = block.load(Memory(row.offset(x * ITEM), FLOAT32, gap * ITEM if step > 2 else None))
    values = block.inside(values, fill)
    return values.pick(range(0, lanes, 2)) if step == 2 else values


def places(windows: Sequence[WindowAxis]) -> int:
    return math.prod(axis.count for axis in windows)
