"""Gaussian elimination of many small matrices in float64, with one in each lane of a vector."""

import numpy as np

from opsreg.core.dtypes import FLOAT64, Array, DType

from ..arrays.launching import job_for
from ..arrays.strided_copy import dense
from ..jit.code import F64, Code, Value, Variable
from ..jit.vectors import Block, Memory, narrow_lanes
from ..product.matrix import Matrix

LARGEST_SIDE = 48
"""From about here LAPACK's blocks make up for the cost of calling it for each matrix."""


def has_pivots(count: int, side: int) -> bool:
    return count >= narrow_lanes(FLOAT64) and side <= LARGEST_SIDE


def pivots(x: Array) -> Array:
    """A column for each matrix, whose product is the determinant."""
    side, lanes = x.shape[-1], narrow_lanes(FLOAT64)
    count = x.size // side**2
    found = np.empty((side, count))
    job = job_for(_emit, (x.dtype, lanes), (count, side), -(-count // lanes), x.size * side // 4)
    job.run((dense(x), found))
    return found


def _emit(code: Code, dtype: DType, lanes: int) -> None:
    (x, found), (count, side) = code.pointers(2), code.words(2)
    a = Matrix(code.array(F64, LARGEST_SIDE**2 * lanes), side * lanes * 8, lanes * 8)
    for unit in code.units():
        block = Block.up_to(unit * lanes, lanes, count)
        for place in code.range(0, side * side):
            entries = Memory(x.offset(place * dtype.itemsize), dtype, side * side * dtype.itemsize)
            a.at(0, place).store(block.load(entries).to(F64))
        for k in code.range(0, side):
            pivot = _eliminate(a.part(k, k), side - k, lanes)
            block.store(Memory(found, FLOAT64).moved(k * count), pivot)


def _eliminate(a: Matrix, side: Value, lanes: int) -> Value:
    """Clear the first column. Gives its pivot, negated for each exchange of rows."""
    code, top = side.code, a.transposed().vectors(lanes, F64)
    sign = Variable(code.constant(1, F64).splat(lanes))
    for row in code.range(1, side):
        own = a.part(row).transposed().vectors(lanes, F64)
        is_larger = code.math("fabs", own(0)) > code.math("fabs", top(0))
        sign.value = is_larger.select(-sign.value, sign.value)
        for column in code.range(0, side):
            upper, lower = top(column), own(column)
            a.at(0, column).store(is_larger.select(lower, upper))
            a.at(row, column).store(is_larger.select(upper, lower))
    for row in code.range(1, side):
        own = a.part(row).transposed().vectors(lanes, F64)
        factor = own(0) / top(0).equals(0).select(1, top(0))
        for column in code.range(1, side):
            a.at(row, column).store(code.math("fma", -factor, top(column), own(column)))
    pivot: Value = sign.value * top(0)
    return pivot
