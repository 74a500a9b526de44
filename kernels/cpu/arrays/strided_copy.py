"""One strided copy, for elements of any size, on all threads."""

from functools import lru_cache

import numpy as np

from opsreg.core import buffers
from opsreg.core.dtypes import Array

from ...common.layout import Loop, Strided, loops_over
from ..jit.code import Code, Value
from ..jit.compiler import host_is_supported, register_bytes
from ..jit.vectors import read_ahead, transposed_square
from ..threads.pool import Job
from .launching import FEWEST_ELEMENTS, bits_of, job_for, loop_words, offsets_in, runs

TILE_BYTES = 16384
"""A tile's source and target stay in the first-level cache together."""
SPACINGS = (-1, 0, 1, 2, 3, 4)
"""The steps through a source, in elements, at which it is read in vectors."""
SHORT_ROW = 8
"""A loop over fewer elements than this is better made the outer one."""


def copy_into(target: Array, source: Array) -> Array:
    """`target[...] = source`, for arrays that do not overlap. It gives the target."""
    is_plain = source.dtype == target.dtype and not source.dtype.hasobject
    if target.size < FEWEST_ELEMENTS or not (is_plain and host_is_supported()):
        target[...] = source
    else:
        copy_job(target, source).run((target, source))
    return target


def copy_job(target: Array, source: Array) -> Job:
    return _job(target.shape, target.strides, source.shape, source.strides, source.itemsize)


def copied(x: Array) -> Array:
    """A C-ordered copy."""
    return copy_into(buffers.empty(x.shape, x.dtype), x)


def dense(x: Array) -> Array:
    return x if x.flags.c_contiguous else copied(x)


@lru_cache(maxsize=1024)
def _job(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    source_shape: tuple[int, ...],
    source_strides: tuple[int, ...],
    item: int,
) -> Job:
    """The copy goes a tile at a time. A tile spans two loops: its columns and its rows."""
    arrays = Strided(shape, strides, item), Strided(source_shape, source_strides, item)
    columns, *outer = loops_over(shape, arrays, leader=0)
    # The rows are where the source is dense, if the columns are not.
    is_turned = columns.strides[1] not in (item, 0)
    across = [loop for loop in outer if is_turned and loop.strides[1] == item]
    rows = (across or outer or [Loop(1, (0, 0))])[0]
    outer = [loop for loop in outer if loop is not rows]
    fitting = [n for n in (16, 8, 4) if n <= min(columns.size, rows.size)]
    spacing: int | None = None
    lanes = next((n for n in fitting if n * item <= register_bytes()), 0)
    if across and columns.strides[0] == item and lanes and item <= 8:
        form, width = "transposed", min(columns.size, 64)
    else:
        if columns.size < min(SHORT_ROW, rows.size):
            columns, rows = rows, columns
        to, at = columns.strides
        is_plain = to == item and at % item == 0 and (at == item or item <= 8)
        spacing = at // item if is_plain and at // item in SPACINGS else None
        form = {1: "dense", 0: "repeated", None: "strided"}.get(spacing, "spaced")
        most = TILE_BYTES // item // min(rows.size, 16) if form == "strided" else 2**16 // item
        lanes, width = 0, min(columns.size, most)
    height = min(rows.size, max(TILE_BYTES // (width * item), 16 * (form != "dense"), 1))
    tiles = [-(-loop.size // step) for loop, step in ((columns, width), (rows, height))]
    parameters = (width, height, *tiles, *loop_words([columns, rows])[1:], *loop_words(outer))
    size = int(np.prod(shape))
    count = size // (columns.size * rows.size) * tiles[0] * tiles[1]
    return job_for(_emit, (form, item, lanes, spacing), parameters, count, size * item // 4)


def _emit(code: Code, form: str, item: int, lanes: int, spacing: int) -> None:
    width, height, tiles_across, tiles_down, columns, *rest = code.words(10)
    across, rows, down = rest[:2], rest[2], rest[3:]
    for unit in code.units():
        band = unit // tiles_across
        left, top = unit % tiles_across * width, band % tiles_down * height
        right, bottom = (left + width).at_most(columns), (top + height).at_most(rows)
        outer = offsets_in(code.arguments[1].offset(10 * 8), band // tiles_down, 2)
        target, source = map(Value.offset, code.pointers(2), outer)
        for row in code.range(top, bottom, lanes or 1):
            if form != "transposed":
                to, at = (row * down[i] + left * across[i] for i in range(2))
                run = target.offset(to), source.offset(at), right - left
                if form == "spaced":
                    _emit_spaced(item, spacing, *run)
                else:
                    _emit_row(form, item, *run, across)
                continue
            # A square at the edge moves back to fit, and so copies some elements again.
            y = row.at_most(rows - lanes)
            for column in code.range(left, right, lanes):
                x = column.at_most(columns - lanes)
                corner = source.offset(y * item + x * across[1])
                square = [
                    corner.offset(across[1] * i).load(bits_of(item, lanes)) for i in range(lanes)
                ]
                for i, line in enumerate(transposed_square(square)):
                    target.offset((y + i) * down[0] + x * item).store(line)


def _emit_spaced(item: int, spacing: int, target: Value, source: Value, count: Value) -> None:
    """Reads all that lies between the elements too. So no vector may take the last one."""
    gap = abs(spacing)
    for index, lanes in runs(count.code, count - int(gap > 1), (16, 4)):
        first = index + (lanes or 1) - 1 if spacing < 0 else index
        loaded = source.offset(first * (spacing * item)).load(bits_of(item, lanes and lanes * gap))
        picked = loaded.pick(range(lanes * gap)[::spacing]) if lanes else loaded
        target.offset(index * item).store(picked)
    last = source.offset((count - 1) * (spacing * item)).load(bits_of(item))
    target.offset((count - 1) * item).store(last)


def _emit_row(
    form: str, item: int, target: Value, source: Value, count: Value, strides: list[Value]
) -> None:
    code, kind = count.code, bits_of(item)
    if form == "dense":
        read_ahead(source, count * item)
        target.copy_from(source, count * item)
    elif form == "repeated":
        element = source.load(kind)
        for index, lanes in runs(code, count, (64 // item, 16 // item)):
            target.offset(index * item).store(element.splat(lanes))
    else:
        for index, lanes in runs(code, count, (4,)):
            for each in (index + lane for lane in range(lanes or 1)):
                target.offset(each * strides[0]).store(source.offset(each * strides[1]).load(kind))
