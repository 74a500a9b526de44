"""A matrix, of float32 unless said, as a kernel sees it, and its transpose."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

from llvmlite import ir

from opsreg.core.dtypes import FLOAT32, DType

from ..jit.code import F32, Number, Value, vector_of
from ..jit.vectors import ITEM, Block, Memory, transposed_square

SQUARE = 8
"""The side of the block that is transposed in registers."""


class Matrix(NamedTuple):
    """Strides are in bytes."""

    pointer: Value
    down: Number
    across: Number = ITEM

    def at(self, row: Number, column: Number = 0) -> Value:
        return self.pointer.offset(row * self.down + column * self.across)

    def part(self, row: Number, column: Number = 0) -> "Matrix":
        return self._replace(pointer=self.at(row, column))

    def row(self, index: Number) -> Memory:
        return Memory(self.at(index), FLOAT32)

    def vectors(self, lanes: int, element: ir.Type = F32) -> Callable[[Number], Value]:
        """Loads the start of a row."""
        return lambda row: self.at(row).load(vector_of(element, lanes))

    def transposed(self) -> "Matrix":
        return Matrix(self.pointer, self.across, self.down)


def floats(pointer: Value, lanes: int | None) -> Value:
    return pointer.load(vector_of(F32, lanes))


def transpose(
    target: Matrix,
    source: Matrix,
    rows: Value,
    columns: Value,
    convert: Callable[[Value], Value] = lambda vector: vector,
    dtype: DType = FLOAT32,
    adds: bool = False,
    masks_edges: bool = False,
) -> None:
    """Write or add the transpose of `source`, which has these rows and columns, and this dtype.

    What whole squares leave goes one element at a time, which is the quicker to compile. For a
    matrix that may be mostly edge, `masks_edges` is the quicker to run.
    """
    code = rows.code

    def copy(across: Block, down: Block) -> None:
        row, column, is_whole = down.index, across.index, across.mask is None
        taken = [row + i if is_whole else (row + i).at_most(rows - 1) for i in range(SQUARE)]
        square = [convert(across.load(Memory(source.at(i), dtype))) for i in taken]
        for i, vector in enumerate(transposed_square(square)):
            with nullcontext() if is_whole else code.when(column + i < columns):
                line = target.row(column + i)
                down.store(line, vector + down.load(line) if adds else vector)

    for row in code.range(0, rows, SQUARE):
        whole = (row + SQUARE <= rows).select(columns & -SQUARE, 0)
        for column in code.range(0, whole, SQUARE):
            copy(Block(code, column, SQUARE, None), Block(code, row, SQUARE, None))
        if masks_edges:
            for column in code.range(whole, columns, SQUARE):
                copy(Block.up_to(column, SQUARE, columns), Block.up_to(row, SQUARE, rows))
            continue
        for each in code.range(row, rows.at_most(row + SQUARE)):
            for column in code.range(whole, columns):
                x = convert(Memory(source.at(each, column), dtype).first())
                place = target.at(column, each)
                place.store(x + place.load(F32) if adds else x)
