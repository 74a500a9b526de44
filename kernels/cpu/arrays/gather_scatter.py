"""An indexed load, and its adjoint, which combines values into the places that indices pick.

Each element of a result meets its updates in their order, on one thread, so its bits never depend
on the number of threads. The kernels check each index before they use it.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from opsreg.core import buffers
from opsreg.core.dtypes import FLOAT64, FLOATS, INT64, Array, DType, as_dtypes

from ...common.layout import Loop, Strided, loops_over
from ...portable.axes import counted_from_start
from ..jit.code import F64, I64, Code, Value, Variable
from ..product.register_tile import unrolled
from ..threads.pool import Job, chunk_units
from .launching import job_for, load, loop_words, offsets_in, runs, segments, store
from .strided_copy import copied, copy_into, dense

INDEX_DTYPES = as_dtypes(["int32", "int64"])
WIDE_ROW = 8
"""Rows of this many elements are combined as vectors, after sorting their indices."""
MOST_SCRATCHES = 16

COMBINATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "none": lambda old, new: new,
    "add": operator.add,
    "mul": operator.mul,
    "max": lambda old, new: ((new > old) | new.differs(new)).select(new, old),
    "min": lambda old, new: ((new < old) | new.differs(new)).select(new, old),
}
_Folding = tuple[str, DType, DType, bool]
"""The reduction, the dtypes of the result and the updates, and whether totals start from 0."""


def _checked(index: Value, size: Value, failed: Value) -> Value:
    """The index counted from 0. One outside the axis sets `failed`, and ends the chunk."""
    code, position = index.code, Variable(index)
    with code.rarely(~position.value.is_below(size)):
        position.value += size
        with code.rarely(~position.value.is_below(size)):
            failed.store(code.constant(1))
            code.finish()
    return position.value


def _run_checked(job: Job, arrays: Sequence[Array], indices: Array, sizes: Sequence[int]) -> None:
    failed = buffers.empty((1,), INT64)
    failed[0] = 0
    job.run((failed, indices, *arrays))
    if recorder := buffers.recorder():
        recorder.expect(failed, False)
    elif failed[0]:
        for column, size in zip(indices.reshape(-1, len(sizes)).T, sizes, strict=True):
            counted_from_start(np, column, size)  # which names the first bad index
        raise RuntimeError("the indices changed during the call")


class Gather(NamedTuple):
    """Copies `width` adjacent elements of a dense x for each place in an arrangement of picks.

    A step along an axis of the arrangement moves by `index_steps` in the dense indices, and by
    `x_steps` in x. There the tuple of indices moves along `axes`, each a size and a step.
    """

    picks: tuple[int, ...]
    index_steps: tuple[int, ...]
    x_steps: tuple[int, ...]
    axes: tuple[tuple[int, int], ...]
    width: int

    def take(self, x: Array, indices: Array, shape: Sequence[int]) -> Array:
        y, job = buffers.empty(shape, x.dtype), _gather_job(self, x.itemsize, indices.dtype)
        _run_checked(job, (y, dense(x)), dense(indices), [size for size, _ in self.axes])
        return y


@lru_cache(maxsize=1024)
def _gather_job(gather: Gather, item: int, index_dtype: DType) -> Job:
    picks, index_steps, x_steps, axes, width = gather
    steps = index_steps, x_steps
    arrays = [Strided.dense(picks, 1), *(Strided(picks, each, 0) for each in steps)]
    inner, *outer = (Loop(loop.size, loop.strides[1:]) for loop in loops_over(picks, arrays, 0))
    row_bytes, count = width * item, math.prod(picks)
    fixed = row_bytes if row_bytes <= 32 else 0
    head = (item, row_bytes, inner.size, *inner.strides, *(word for axis in axes for word in axis))
    is_last = bool(axes) and axes[-1][1] == width
    variant = (index_dtype, len(axes), fixed, inner.strides == (len(axes), 0), is_last)
    return job_for(_emit_gather, variant, (*head, *loop_words(outer)), count, count * width)


def _emit_gather(
    code: Code, index_dtype: DType, depth: int, fixed_bytes: int, is_plain: bool, is_last: bool
) -> None:
    """With `is_plain`, neighbouring picks take neighbouring indices into one part of x.

    With `is_last`, the slices along the last of the axes are adjacent.
    """
    failed, indices, y, x = code.pointers(4)
    item, row_bytes, width, index_step, x_step, *axes = code.words(5 + 2 * depth)
    if is_plain:
        index_step, x_step = code.constant(depth), code.constant(0)
    count = code.constant(fixed_bytes) if fixed_bytes else row_bytes
    for row, first, end in segments(code, width):
        loops = code.arguments[1].offset((5 + 2 * depth) * 8)
        (index_start, x_start), (_, x_next) = (offsets_in(loops, row + i, 2) for i in (0, 1))
        source, target = x.offset(x_start * item), y.offset(row * width * count)
        for step, _ in unrolled(end - first):
            pick = first + step
            place = pick * x_step * item
            for axis in range(depth):
                index = load(indices, index_start + pick * index_step + axis, index_dtype)
                stride = count if is_last and axis == depth - 1 else axes[2 * axis + 1] * item
                place += _checked(index, axes[2 * axis], failed) * stride
            if fixed_bytes:  # hardware cannot foresee picks, but the next row is as good a guess
                x.offset(x_next * item + place).prefetch()
            target.offset(pick * count).copy_from(source.offset(place), count)


def scatter_reduce(
    start: Array | None, size: int, indices: Array, updates: Array, reduction: str, dtype: DType
) -> Array:
    """`start`, or zeros, of shape (outer, size, inner), with updates folded in along the middle.

    The updates have shape (outer, count, inner). The indices have that shape too, or are a vector.
    Floats are summed and multiplied in float64, and rounded once.
    """
    outer, count, inner = updates.shape
    shape, indices, updates = (outer, size, inner), dense(indices), dense(updates)
    is_by_rows = indices.ndim == 1 and inner >= WIDE_ROW and size * count < 2**60
    rounds = dtype in FLOATS and dtype != FLOAT64 and reduction in ("add", "mul")
    needs_scratch = rounds and count > 1
    is_like_y = start is None or start.dtype == dtype
    if needs_scratch and 8 * count >= size and is_like_y and not is_by_rows:
        y, form = np.empty(shape, dtype), "whole"
    else:
        y = np.zeros(shape, dtype) if start is None else copy_into(np.empty(shape, dtype), start)
        form = "touched" if needs_scratch else "direct"
    folding = (reduction, dtype, updates.dtype, start is None)
    if is_by_rows:
        shift = count.bit_length()
        keys = np.sort(counted_from_start(np, indices, size) << shift | np.arange(count))
        words = size, count, inner, shift
        job_for(_emit_rows, (folding,), words, outer * count, updates.size).run((keys, y, updates))
    else:
        first = dense(start) if start is not None and form == "whole" else y
        _by_elements(y, first, indices, updates, form, folding)
    return y


def overwrite_gradient(g: Array, indices: Array, count: int) -> tuple[Array, Array]:
    """Undo overwriting, the last update first: each takes what is at its place, and leaves 0."""
    dx, dupdates = copied(g), np.empty((len(g), count, g.shape[2]), g.dtype)
    _by_elements(dx, dx, dense(indices), dupdates, "undo", ("none", g.dtype, g.dtype, False))
    return dx, dupdates


def _emit_rows(code: Code, folding: _Folding) -> None:
    """A key is a row's index and then its update's number. The first key of a row does it all."""
    reduction, dtype, source, from_zero = folding
    keys, y, updates = code.pointers(3)
    size, count, inner, shift = code.words(4)

    def is_of(row: Value, key: Variable) -> Value:
        exists = key.value.is_below(count)
        has_row: Value = exists & (keys.word(exists.select(key.value, 0)) >> shift).equals(row)
        return has_row

    for plane, first, stop in segments(code, count):
        for start in code.range(first, stop):
            row, end = keys.word(start) >> shift, Variable(start + 1)
            with code.when(~is_of(row, Variable(start - 1))):
                for _ in code.repeat_while(partial(is_of, row, end)):
                    end.value += 1
                for column, lanes in runs(code, inner, (32, 8)):
                    place = (plane * size + row) * inner + column
                    total = Variable(_initial(y, place, dtype, lanes, from_zero))
                    for key in code.range(start, end.value):
                        number = plane * count + keys.word(key) - (row << shift)
                        update = load(updates, number * inner + column, source, lanes)
                        total.value = COMBINATIONS[reduction](total.value, update)
                    store(y, place, dtype, total.value)


def _initial(start: Value, place: Value, dtype: DType, lanes: int | None, is_zero: bool) -> Value:
    if is_zero:
        return start.code.constant(0, F64 if dtype in FLOATS else I64).splat(lanes)
    return load(start, place, dtype, lanes)


def _by_elements(
    y: Array, start: Array, indices: Array, updates: Array, form: str, folding: _Folding
) -> None:
    """A unit is a tile of adjacent columns, through all of one plane's rows."""
    (outer, size, inner), count = y.shape, updates.shape[1]
    tile = max(16, min(256, 2**16 // size))  # so that its totals stay in the second-level cache
    tile = inner if inner < 2 * tile else tile
    tiles, work = -(-inner // tile), 2 * updates.size + y.size * (form == "whole")
    chunk = chunk_units(outer * tiles, work, most=MOST_SCRATCHES)
    has_scratch = form in ("whole", "touched")
    scratch = np.empty((-(-outer * tiles // chunk) * has_scratch, size, tile))
    variant = form, (indices.dtype, indices.ndim == 1, inner == 1), folding
    parameters = (size, count, inner, tile, tiles, chunk)
    job = job_for(_emit_elements, variant, parameters, outer * tiles, work, MOST_SCRATCHES)
    _run_checked(job, (y, start, updates, scratch), indices, [size])


class _Tile(NamedTuple):
    """Walks one unit of `_emit_elements`."""

    code: Code
    unit: Value
    index_dtype: DType
    is_shared: bool
    """Whether all planes and columns have the same indices."""
    is_narrow: bool
    """Whether there is only one column."""

    def _geometry(self) -> tuple[Value, ...]:
        size, count, inner, tile, tiles = self.code.words(5)
        if self.is_narrow:
            inner = tile = tiles = self.code.constant(1)
        left = self.unit % tiles * tile
        return size, count, inner, tile, self.unit // tiles, left, (inner - left).at_most(tile)

    def updates(self, *, backwards: bool = False) -> Iterator[tuple[Value, Value, Value]]:
        """Each one's place among the updates, in y, and in the scratch."""
        code, (size, count, inner, tile, plane, left, width) = self.code, self._geometry()
        failed, indices = code.pointers(2)
        for step in code.range(0, count):
            number = count - 1 - step if backwards else step
            for column in [code.constant(0)] if self.is_narrow else code.range(0, width):
                place = (plane * count + number) * inner + left + column
                index = load(indices, number if self.is_shared else place, self.index_dtype)
                row = _checked(index, size, failed)
                yield place, (plane * size + row) * inner + left + column, row * tile + column

    def totals(self, form: str) -> Iterator[tuple[Value, Value, int | None]]:
        """The places in y that the scratch stands for, their places in it, and their lanes."""
        code, (size, _, inner, tile, plane, left, width) = self.code, self._geometry()
        if form == "touched":
            yield from ((target, slot, None) for _, target, slot in self.updates())
        elif form == "whole":
            for row in [code.constant(0)] if self.is_narrow else code.range(0, size):
                for column, lanes in runs(code, size if self.is_narrow else width):
                    yield (plane * size + row) * inner + left + column, row * tile + column, lanes


def _emit_elements(code: Code, form: str, layout: tuple[Any, ...], folding: _Folding) -> None:
    """The totals are in y, or in a float64 scratch for the whole tile or just its touched part."""
    reduction, dtype, source, from_zero = folding
    y, start, updates, scratches = code.pointers(6)[2:]
    size, _, _, width, _, chunk = code.words(6)
    scratch = scratches.offset(code.arguments[2] // chunk * size * width * 8)
    for unit in code.units():
        tile = _Tile(code, unit, *layout)
        for target, slot, lanes in tile.totals(form):
            store(scratch, slot, FLOAT64, _initial(start, target, dtype, lanes, from_zero))
        for place, target, slot in tile.updates(backwards=form == "undo"):
            in_y = form in ("direct", "undo")
            totals, index, held = (y, target, dtype) if in_y else (scratch, slot, FLOAT64)
            total = load(totals, index, held)
            if form == "undo":
                store(updates, place, source, total)
                total = _initial(y, target, dtype, None, True)
            else:
                total = COMBINATIONS[reduction](total, load(updates, place, source))
            store(totals, index, held, total)
        for target, slot, lanes in tile.totals(form):
            store(y, target, dtype, load(scratch, slot, FLOAT64, lanes))
