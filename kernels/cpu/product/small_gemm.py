"""Small float32 products, for kernels that mix them with other work.

A strip is a matrix a few registers wide. Any matrix times a strip is computed a tile at a time,
and each element is summed in the same order whichever tile it falls in.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from opsreg.core import threads
from opsreg.core.dtypes import Array

from ...common.layout import broadcast_strides
from ..arrays.strided_copy import copied
from ..jit.code import F32, F64, I64, Code, Fields, Number, Value
from ..jit.compiler import MachineCode
from ..jit.vectors import CACHE_LINE_BYTES, whole_or_masked
from ..threads.pool import Job
from .float_gemm import PRODUCTS_PER_ELEMENT
from .matrix import Matrix, floats
from .register_tile import RegisterTile, tile_rows, unrolled

LEADING_AXES = 3


class Operand(NamedTuple):
    """An array of rank 4, whose last axis is dense."""

    pointer: Value
    strides: Sequence[Value]

    def matrix(self, first: Number = 0, second: Number = 0) -> Matrix:
        start = self.pointer.offset(self.strides[0] * first + self.strides[1] * second)
        return Matrix(start, self.strides[2])


def with_dense_rows(x: Array) -> Array:
    return x if x.strides[-1] == x.itemsize or x.shape[-1] == 1 else copied(x)


def scratch_chunk(units: int) -> int:
    """The units in a chunk with its own scratch memory: just enough chunks to balance the load."""
    count = threads.get_num_threads()
    return -(-units // (4 * count)) if count > 1 else units


def launch(
    kernel: MachineCode,
    sizes: Sequence[float],
    arrays: Sequence[Array],
    *,
    units: int,
    chunk: int,
    products: int,
) -> None:
    """Run a kernel that reads its `arguments`. Missing axes and those of size 1 broadcast."""
    words = list(sizes)
    for x in arrays:
        words += broadcast_strides(x.shape[:-1], x.strides[:-1], LEADING_AXES)[-LEADING_AXES:]
    Job(kernel, units, chunk, words, products // PRODUCTS_PER_ELEMENT).run(arrays)


def arguments(code: Code, kind: Callable[..., Fields], count: int) -> tuple[Fields, list[Operand]]:
    """What `launch` passed: a named tuple of words, and so many arrays."""
    sizes = code.arguments[1].fields(kind)
    strides = code.words(len(sizes) + count * LEADING_AXES)[len(sizes) :]
    return sizes, [
        Operand(pointer, strides[i * LEADING_AXES :][:LEADING_AXES])
        for i, pointer in enumerate(code.pointers(count))
    ]


def as_float(word: Value) -> Value:
    return word.cast("bitcast", F64).to(F32)


def filled(code: Code, number: float, lanes: int | None) -> Value:
    return code.constant(number, F32).splat(lanes)


def aligned(pointer: Value) -> Value:
    """The next start of a cache line."""
    return pointer.offset((0 - pointer.cast("ptrtoint", I64)) & (CACHE_LINE_BYTES - 1))


def clear(strip: Matrix, rows: Value, width: int) -> None:
    for row in rows.code.range(0, rows):
        strip.at(row).store(filled(rows.code, 0, width))


def tiles(
    a: Matrix, strip: Matrix, rows: Value, depth: Value, width: int, heights: Sequence[int]
) -> Iterator[tuple[Value, list[Value]]]:
    """Each tile of a @ strip: its first row, and its rows. `heights` descend to 1."""
    for row, height in tile_rows(rows, heights):
        tile = RegisterTile(filled(rows.code, 0, width), height)
        for k, _ in unrolled(depth):
            column = (a.at(row + i, k).load(F32) for i in range(height))
            tile.add(column, [floats(strip.at(k), width)])
        yield row, tile.sums()


def store_sums(target: Matrix, initial: Matrix, totals: Sequence[Value], columns: Value) -> None:
    """target = initial + totals, in as many of a tile's columns as exist."""
    for block in whole_or_masked(columns.code.constant(0), totals[0].lanes or 0, columns):
        for i, total in enumerate(totals):
            block.store(target.row(i), block.load(initial.row(i)) + total)
