"""A float32 product with very few rows, as in a decoder. It reads B once, where it lies."""

import operator
from collections.abc import Iterator

from opsreg.core.dtypes import FLOAT32, DType

from ..fusion.epilogue import PostOp
from ..jit.code import F32, Code, Value
from ..jit.vectors import ITEM, Block, Memory, blocks, narrow_lanes
from .matrix import Matrix
from .register_tile import RegisterTile
from .work_units import Form, Sizes, Source, Unit, product_units

FEW_ROWS = 4
WIDEST_BAND = 2048
"""Its sums stay in the nearest cache."""
BAND_OF_DOTS = 128
STREAMS = 8
"""So many rows or columns of B are read side by side."""
LONGEST_DOT = 2048
"""Each lane adds its share of this many terms before its sum is set aside."""


def emit_few_rows(code: Code, form: Form, post_op: PostOp) -> None:
    sizes, lanes = code.arguments[1].fields(Sizes), narrow_lanes(FLOAT32)
    totals = Matrix(code.array(F32, FEW_ROWS * WIDEST_BAND), WIDEST_BAND * ITEM)
    for unit in product_units(code, sizes, post_op, form.source, form.dtype.itemsize):
        for row in code.range(0, unit.rows):
            totals.at(row).clear(unit.columns * ITEM)
        (_add_rows if form.source is Source.ROWS else _add_dots)(unit, sizes, form.dtype, totals)
        for column in code.range(0, unit.columns, lanes):
            block = Block.up_to(unit.column + column, lanes, sizes.columns)
            unit.writer.write(block, unit.row, unit.rows, totals.part(0, column).vectors(lanes))


def _groups(start: Value, stop: Value) -> Iterator[list[Value]]:
    """The numbers from start to stop, STREAMS at a time and then one by one.

    Each stream takes neighbours in turn, since the CPU's prefetcher needs long runs.
    """
    code, each = start.code, (stop - start) // STREAMS
    for first in code.range(start, start + each):
        yield [first + each * i for i in range(STREAMS)]
    for number in code.range(start + each * STREAMS, stop):
        yield [number]


def _add_rows(unit: Unit, sizes: Sizes, dtype: DType, totals: Matrix) -> None:
    code = unit.a.code
    room = code.array(F32, FEW_ROWS * WIDEST_BAND)

    def rows() -> Iterator[tuple[Value, Memory]]:
        for row in code.range(0, unit.rows):
            yield row, Memory(room.offset(row * unit.columns * ITEM), FLOAT32)

    for done in code.range(0, sizes.depth, sizes.block_depth):
        room.clear(unit.rows * unit.columns * ITEM)
        for group in _groups(done, sizes.depth.at_most(done + sizes.block_depth)):
            lines = [Memory(unit.b.offset(k * sizes.b_row_stride), dtype) for k in group]
            for row, sums in rows():
                a = unit.a.offset(row * sizes.a_row_stride)
                factors = [a.offset(k * ITEM).load(F32) for k in group]
                for block in blocks(code, unit.columns, FLOAT32, unroll=2):
                    total = block.load(sums)
                    for factor, line in zip(factors, lines, strict=True):
                        total = code.math("fma", factor, block.load(line), total)
                    block.store(sums, total)
        for row, sums in rows():
            target = totals.row(row)
            for block in blocks(code, unit.columns, FLOAT32):
                block.store(target, block.load(target) + block.load(sums))


def _add_dots(unit: Unit, sizes: Sizes, dtype: DType, totals: Matrix) -> None:
    code = unit.a.code
    for group in _groups(code.constant(0), unit.columns):
        for done in code.range(0, sizes.depth, LONGEST_DOT):
            depth = (sizes.depth - done).at_most(LONGEST_DOT)
            starts = (unit.b.offset(column * sizes.b_column_stride) for column in group)
            lines = [Memory(start, dtype).moved(done) for start in starts]
            for row in code.range(0, unit.rows):
                a = Memory(unit.a.offset(row * sizes.a_row_stride), FLOAT32).moved(done)
                tile = RegisterTile(code.constant(0, F32).splat(narrow_lanes(FLOAT32)), len(group))
                for block in blocks(code, depth, FLOAT32, unroll=1):
                    tile.add(map(block.load, lines), [block.load(a)])
                for column, total in zip(group, tile.sums(), strict=True):
                    place = totals.at(row, column)
                    place.store(place.load(F32) + total.fold(operator.add, 1).lane(0))
