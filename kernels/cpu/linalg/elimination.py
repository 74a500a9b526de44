"""Gaussian elimination of many small matrices in float64, with one in each lane of a vector."""

import math
from typing import NamedTuple

import numpy as np

from opsreg.core.dtypes import FLOAT64, Array, DType
from opsreg.core.spec import TensorSpec, sizes_of

from ..arrays.launching import job_for
from ..arrays.strided_copy import dense
from ..conv.direct_loops import larger
from ..jit.code import F64, Code, Number, Value, Variable, vector_of
from ..jit.vectors import Block, Memory, narrow_lanes
from ..product.matrix import Matrix

MOST_ENTRIES = 48 * 97
"""Of a matrix and its right-hand sides. With more, LAPACK's blocks make up for its calls."""


class Eliminated(NamedTuple):
    pivots: Array
    """A column for each matrix, whose product is the determinant."""
    solutions: Array
    growth: Array
    """For each matrix, the size of one more solution, which is large if it is near to singular."""


def suits(a: TensorSpec, columns: int = 0) -> bool:
    *batch, _, side = sizes_of(a)
    return math.prod(batch) >= narrow_lanes(FLOAT64) and side * (side + columns + 1) <= MOST_ENTRIES


def eliminated(a: Array, b: Array | None = None) -> Eliminated:
    """Solves a x = b, where b has a's dtype, and a's batch or none."""
    side, lanes = a.shape[-1], narrow_lanes(FLOAT64)
    b = np.empty((side, 0), a.dtype) if b is None else dense(b)
    count, columns = a.size // side**2, b.shape[-1]
    solutions = np.empty((*a.shape[:-1], columns), a.dtype)
    found = Eliminated(np.empty((side, count)), solutions, np.empty(count))
    words, work = (count, side, columns, int(b.ndim > 2)), a.size * (side + 3 * columns) // 2
    job = job_for(_emit, (a.dtype, lanes), words, -(-count // lanes), work)
    job.run((dense(a), b, np.sin(np.arange(1.0, side + 1) ** 2), *found))
    return found


def _emit(code: Code, dtype: DType, lanes: int) -> None:
    """Each row holds those of a and b, and then an uneven share of its largest entry in a."""
    a, b, shares, pivots, solutions, growth = code.pointers(6)
    count, side, columns, b_step = code.words(4)
    width = side + columns + 1
    rows = Matrix(code.array(F64, MOST_ENTRIES * lanes), width * lanes * 8, lanes * 8)

    def entries(array: Value, row: Value, column: Value, across: Value, step: Value) -> Memory:
        start = array.offset((row * across + column) * dtype.itemsize)
        return Memory(start, dtype, step * side * across * dtype.itemsize)

    for unit in code.units():
        block, one = Block.up_to(unit * lanes, lanes, count), code.constant(1)
        for i in code.range(0, side):
            for j in code.range(0, side):
                rows.at(i, j).store(block.load(entries(a, i, j, side, one)).to(F64))
            for j in code.range(0, columns):
                rows.at(i, side + j).store(block.load(entries(b, i, j, columns, b_step)).to(F64))
            rows.at(i, width - 1).store(_largest(rows.part(i), side) * shares.word(i, F64))
        for k in code.range(0, side):
            pivot = _clear_first_column(rows.part(k, k), side - k, width - k)
            block.store(Memory(pivots, FLOAT64).moved(k * count), pivot)
        for i in code.range(0, (columns > 0).select(side, 0)):
            k = side - 1 - i
            _solve_first_row(rows.part(k, k), rows.part(k, side), i + 1, columns + 1)
            for j in code.range(0, columns):
                block.store(entries(solutions, k, j, columns, one), _entry(rows, k, side + j))
        last_column = rows.part(0, width - 1).transposed()
        block.store(Memory(growth, FLOAT64), _largest(last_column, side))


def _entry(matrix: Matrix, row: Number, column: Number) -> Value:
    return matrix.at(row, column).load(vector_of(F64, narrow_lanes(FLOAT64)))


def _size(matrix: Matrix, row: Number, column: Number) -> Value:
    return matrix.pointer.code.math("fabs", _entry(matrix, row, column))


def _largest(matrix: Matrix, columns: Value) -> Value:
    """The largest size in the first row. NaN counts as larger than any."""
    largest = Variable(_size(matrix, 0, 0))
    for column in columns.code.range(1, columns):
        largest.value = larger(largest.value, _size(matrix, 0, column))
    return largest.value


def _subtract(target: Matrix, factor: Value, source: Matrix, columns: Value) -> None:
    """A multiple of one first row from another."""
    for j in factor.code.range(0, columns):
        difference = factor.code.math("fma", -factor, _entry(source, 0, j), _entry(target, 0, j))
        target.at(0, j).store(difference)


def _clear_first_column(a: Matrix, rows: Value, columns: Value) -> Value:
    """Gives its pivot, negated for each exchange of rows."""
    code = rows.code
    sign = Variable(code.constant(1, F64).splat(narrow_lanes(FLOAT64)))
    for i in code.range(1, rows):
        is_larger = _size(a, i, 0) > _size(a, 0, 0)
        sign.value = is_larger.select(-sign.value, sign.value)
        for j in code.range(0, columns):
            upper, lower = _entry(a, 0, j), _entry(a, i, j)
            a.at(0, j).store(is_larger.select(lower, upper))
            a.at(i, j).store(is_larger.select(upper, lower))
    pivot = _entry(a, 0, 0)
    for i in code.range(1, rows):
        factor = _entry(a, i, 0) / pivot.equals(0).select(1, pivot)
        _subtract(a.part(i, 1), factor, a.part(0, 1), columns - 1)
    signed: Value = sign.value * pivot
    return signed


def _solve_first_row(a: Matrix, x: Matrix, rows: Value, columns: Value) -> None:
    """a is triangular. x has the solutions in its later rows, and b in its first."""
    for i in rows.code.range(1, rows):
        _subtract(x, _entry(a, 0, i), x.part(i), columns)
    for j in rows.code.range(0, columns):
        x.at(0, j).store(_entry(x, 0, j) / _entry(a, 0, 0))
