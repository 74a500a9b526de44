"""Multiplies by a sparse matrix along an axis, as resizing and the gradient of padding do."""

import platform
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from opsreg.core import buffers
from opsreg.core.dtypes import FLOAT32, FLOAT64, Array, DType, compute_dtype

from ...portable.axes import around
from ...portable.image.resize import LONG_FILTER
from ..jit.code import F32, I32, Code, Value, Variable
from ..jit.vectors import Memory, stored_as, whole_or_masked
from ..threads.pool import Job
from .launching import as_vector, bits_of, from_bits, job_for, load, runs, segments, store
from .strided_copy import dense

LANES = 8
ROWS = 4
"""Along the last axis, this many rows share each load from the tables."""
WINDOWS = (8, 16) if platform.machine() == "x86_64" else ()
"""If a vector's taps all lie within one of these lengths, it is loaded whole and shuffled."""


class SparseMatrix(NamedTuple):
    """Each entry adds a weight times an input to an output, along one axis."""

    axis: int
    length: int
    """The number of outputs."""
    outputs: Array
    inputs: Array
    weights: Array


def filters(
    shape: Sequence[int], matrices: Sequence[SparseMatrix], source: DType, target: DType
) -> Callable[[Array], Array]:
    """Applies the matrices in turn to a float array."""
    between = FLOAT64 if FLOAT64 in (source, target) else FLOAT32
    dtypes = [source, *[between] * (len(matrices) - 1), target]
    passes = []
    for matrix, (given, made) in zip(matrices, pairwise(dtypes), strict=True):
        job, tables = _filter_job(shape, matrix, given, made)
        shape = (*shape[: matrix.axis], matrix.length, *shape[matrix.axis + 1 :])
        passes.append((job, tables, shape, made))

    def apply(x: Array) -> Array:
        for job, tables, sizes, dtype in passes:
            y = buffers.empty(sizes, dtype)
            job.run((y, dense(x), *tables))
            x = y
        return x

    return apply


def _filter_job(
    shape: Sequence[int], matrix: SparseMatrix, source: DType, target: DType
) -> tuple[Job, tuple[Array, ...]]:
    """With its tables. Outputs go in groups: a vector along the last axis, or else one alone.

    Each group has as many taps as its busiest output. A tap has an index and a weight for each
    lane, where a weight of 0 stands for no entry, and the indices count from the tap's base.
    """
    outer, size, inner = around(shape, matrix.axis)
    lanes = LANES if inner == 1 else 1
    ranks, (groups, lane) = _rank_among_equals(matrix.outputs), np.divmod(matrix.outputs, lanes)
    counts = np.zeros(-(-matrix.length // lanes), np.int64)
    np.maximum.at(counts, groups, ranks + 1)
    starts = np.concatenate([[0], counts.cumsum()])
    is_wide = FLOAT64 in (source, target) or counts.max() > LONG_FILTER
    compute, taps = FLOAT64 if is_wide else FLOAT32, starts[groups] + ranks
    bases = np.full(starts[-1], size)
    np.minimum.at(bases, taps, matrix.inputs)
    reach = (matrix.inputs - bases[taps]).max(initial=0)
    windows = WINDOWS if inner == 1 and source != FLOAT64 else ()
    window = next((n for n in windows if reach < n <= size), 0)
    bases = np.minimum(bases, size - window)
    index, weight = (np.zeros((starts[-1], lanes), each) for each in (np.int32, compute))
    index[taps, lane], weight[taps, lane] = matrix.inputs - bases[taps], matrix.weights
    words, work = (outer, size, matrix.length, inner), outer * len(ranks) * inner
    if inner == 1:
        variant = (source, target, compute, window)
        job = job_for(_emit_columns, variant, words, -(-outer // ROWS), work)
    else:
        job = job_for(_emit_rows, (source, target, compute), words, outer * matrix.length, work)
    return job, (starts, bases, index, weight)


def _emit_rows(code: Code, source: DType, target: DType, compute: DType) -> None:
    y, x, starts, bases, _, weights = code.pointers(6)
    _, size, length, inner = code.words(4)
    precision = stored_as(compute)
    for plane, first, end in segments(code, length):
        for row in code.range(first, end):
            taps = starts.word(row), starts.word(row + 1)
            for column, lanes in runs(code, inner, (32, 8, 2)):
                total = Variable(code.constant(0, precision).splat(lanes))
                for tap in code.range(*taps):
                    place = (plane * size + bases.word(tap)) * inner + column
                    weight = load(weights, tap, compute, None, precision)
                    value = load(x, place, source, lanes, precision)
                    total.value = code.math("fma", value, weight, total.value)
                store(y, (plane * length + row) * inner + column, target, total.value)


def _emit_columns(code: Code, source: DType, target: DType, compute: DType, window: int) -> None:
    y, x, starts, bases, indices, weights = code.pointers(6)
    outer, size, length = code.words(3)
    precision = stored_as(compute)
    for unit in code.units():
        rows = [(unit * ROWS + i).at_most(outer - 1) for i in range(ROWS)]
        for column in code.range(0, length, LANES):
            totals = [Variable(code.constant(0, precision).splat(LANES)) for _ in rows]
            for tap in code.range(starts.word(column // LANES), starts.word(column // LANES + 1)):
                index = indices.offset(tap * (4 * LANES)).load(ir.VectorType(I32, LANES))
                weight = load(weights, tap * LANES, compute, LANES, precision)
                for row, total in zip(rows, totals, strict=True):
                    base = x.offset((row * size + bases.word(tap)) * source.itemsize)
                    value = _gathered(base, index, source, window).to(precision)
                    added = code.math("fma", value, weight, total.value)
                    total.value = weight.differs(0).select(added, total.value)
            for block in whole_or_masked(column, LANES, length):
                for row, total in zip(rows, totals, strict=True):
                    block.store(Memory(y, target).moved(row * length), total.value)


def _gathered(base: Value, index: Value, dtype: DType, window: int) -> Value:
    """The elements at a vector of indices."""
    if window:
        halves = [load(base, start, dtype, LANES, F32) for start in range(0, window, LANES)]
        low, *high = (base.code.call("llvm.x86.avx2.permps", h.ir.type, h, index) for h in halves)
        return (index < LANES).select(low, high[0]) if high else low
    lanes = [index.lane(i) for i in range(LANES)]
    places = [base.offset(i.cast("zext", bits_of(8)) * dtype.itemsize) for i in lanes]
    bits = as_vector([place.load(bits_of(dtype.itemsize)) for place in places])
    return from_bits(bits, dtype, stored_as(compute_dtype(dtype)))


def _rank_among_equals(values: Array) -> Array:
    """For each value, how many equal ones come before it."""
    order = np.argsort(values, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(values[order], values[order])
    return ranks
