"""Copies an array through a table of indices for each axis, as padding and nearest resizing do."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from opsreg.core import buffers
from opsreg.core.dtypes import Array

from ..jit.code import Code, Value, Variable
from .launching import bits_of, job_for, runs, segments
from .strided_copy import dense

LONGEST_TABLE = 2**18
"""A plan keeps its tables, so they must stay small."""
SHORTEST_RUN = 8
_FILL = -(2**56)
"""An offset that stays negative whatever is added to it."""


def remapping(
    shape: Sequence[int], maps: Mapping[int, Array], item: int
) -> Callable[[Array, Array], Array] | None:
    """y[i, j, ...] = x[maps[0][i], maps[1][j], ...], or the fill value where an index is -1.

    An axis without a map stays as it is. y is walked as planes, rows and columns. Rows and columns
    have tables of offsets into x, apart from the longest run of columns that are adjacent there.
    None if those would be too long.
    """
    sizes = [len(maps[axis]) if axis in maps else size for axis, size in enumerate(shape)]
    first, last = min(maps), max(maps)
    maps_columns = math.prod(sizes[last + 1 :]) < 2 * SHORTEST_RUN
    split = last if maps_columns else last + 1
    height, width = math.prod(sizes[first:split]), math.prod(sizes[split:])
    if height > LONGEST_TABLE or (maps_columns and width > LONGEST_TABLE):
        return None
    rows = _offsets(shape, maps, range(first, split)) * item
    columns, start, length, source = rows[:0], 0, width, 0
    if maps_columns:
        offsets = _offsets(shape, maps, range(split, len(shape)))
        start, length = _longest_run(offsets)
        columns = np.delete(offsets, slice(start, start + length)) * item
        source = int(offsets[start]) * item if length else 0
    for table in (rows, columns):
        table[table < 0] = _FILL
    fills = any(bool((each < 0).any()) for each in maps.values())
    words = height, math.prod(shape[first:]) * item, width, start, length, source
    job = job_for(_emit, (item, fills), words, math.prod(sizes[:split]), math.prod(sizes))

    def remap(x: Array, fill: Array) -> Array:
        y = buffers.empty(tuple(sizes), x.dtype)
        job.run((y, dense(x), rows, columns, fill))
        return y

    return remap


def _offsets(shape: Sequence[int], maps: Mapping[int, Array], axes: range) -> Array:
    """For each place along these axes of y, its offset in x in elements, or -1."""
    offsets = np.zeros(1, np.int64)
    for axis in axes:
        index = maps[axis] if axis in maps else np.arange(shape[axis])
        sums = offsets[:, None] + index * math.prod(shape[axis + 1 :])
        offsets = np.where((offsets[:, None] < 0) | (index < 0), -1, sums).ravel()
    return offsets


def _longest_run(offsets: Array) -> tuple[int, int]:
    """Its start and its length, or zeros if it is too short to pay."""
    breaks = np.flatnonzero((np.diff(offsets) != 1) | (offsets[:-1] < 0)) + 1
    edges = np.concatenate([[0], breaks, [len(offsets)]])
    longest = int(np.diff(edges).argmax())
    start, length = int(edges[longest]), int(edges[longest + 1] - edges[longest])
    return (start, length) if length >= SHORTEST_RUN else (0, 0)


def _emit(code: Code, item: int, fills: bool) -> None:
    y, x, row_table, column_table, fill = code.pointers(5)
    rows, plane_bytes, width, run_start, run_length, run_source = code.words(6)
    kind = bits_of(item)

    def by_table(target: Value, source: Value, table: Value, count: Value) -> None:
        for index, lanes in runs(code, count, (4,)):
            for column in (index + lane for lane in range(lanes or 1)):
                offset = table.word(column)
                address = source.offset(offset)
                if fills:
                    address = (offset < 0).select(fill, address)
                target.offset(column * item).store(address.load(kind))

    for plane, first, end in segments(code, rows):
        previous = Variable(code.constant(-1))
        for row in code.range(first, end):
            offset, target = row_table.word(row), y.offset((plane * rows + row) * width * item)
            source, after = x.offset(plane * plane_bytes + offset), run_start + run_length
            with code.when(offset.equals(previous.value)):
                target.copy_from(target.offset(0 - width * item), width * item)
            with code.when(offset.differs(previous.value)):
                for is_fill in code.branches(offset < 0) if fills else [False]:
                    if is_fill:
                        for index, lanes in runs(code, width, (4,) if item <= 8 else ()):
                            target.offset(index * item).store(fill.load(kind).splat(lanes))
                        continue
                    by_table(target, source, column_table, run_start)
                    with code.when(run_length > 0):
                        run = source.offset(run_source)
                        target.offset(run_start * item).copy_from(run, run_length * item)
                    table = column_table.offset(run_start * 8)
                    by_table(target.offset(after * item), source, table, width - after)
            previous.value = offset
