"""The inner loops of convolution and pooling: C[i, :] = the sum over k of A[i, k] * B[k, :].

A table gives each k its offsets in A and in B, so both are read where they lie: the weights in any
order, and the image in its patches. A tile of C stays in registers while the table is walked.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from ..jit.code import F32, VOID, Code, Value, Variable
from ..jit.vectors import ITEM, Block
from ..product.register_tile import RegisterTile

SUM_VECTORS = 2304
"""The room for a block of C."""
ENTRY_BYTES = 24
"""An entry of the table: the offsets in A and in B, and one in A to prefetch."""


def tile_height(rows: int, lanes: int) -> int:
    """With three vectors across, a tile takes 24 of AVX-512's registers or 12 of AVX2's."""
    return 1 if rows <= 2 else 8 if rows > 4 and lanes == 16 else 4


class Terms(NamedTuple):
    """The first entries of a table, summed `block` at a time. `is_first` overwrites C."""

    table: Value
    entries: Value
    block: Value
    is_first: Value


class Tiles(NamedTuple):
    """Some rows of C, which are `c_stride` bytes apart. Each has room for whole vectors."""

    a_rows: Sequence[Value]
    b: Value
    c: Value
    c_stride: Value
    lanes: int
    is_maximum: bool = False
    """Take the largest of B's rows in place of the sum, and leave A alone."""
    prefetches: bool = False

    def compute(
        self, terms: Terms, columns: Value, before: Callable[[Block], None] | None = None
    ) -> None:
        """`before` is given the columns of each of the widest tiles, ahead of it."""
        code, lanes = columns.code, self.lanes
        shapes = [(count, lanes) for count in ((3, 2, 1) if len(self.a_rows) > 1 else (6, 4, 2, 1))]
        if len(self.a_rows) > 1 and lanes > 8:
            shapes.append((1, lanes // 2))  # a 7x7 image is one element more than three vectors
        column, spare = Variable(code.constant(0)), shapes[-1][1]
        for count, width in shapes:

            def fits(size: int = count * width) -> Value:
                left = columns - column.value
                # Four vectors are quicker as two and two than as three and one.
                is_four = (left > 4 * lanes - spare) & (left <= 4 * lanes)
                fits: Value = left > size - spare
                return fits & ~is_four if size == 3 * lanes else fits

            for _ in code.repeat_while(fits):
                if before and count == shapes[0][0]:
                    before(Block(code, column.value, count * width, None))
                self._tile(terms, column.value * ITEM, count, ir.VectorType(F32, width))
                column.value += count * width

    def _tile(self, terms: Terms, offset: Value, count: int, kind: ir.VectorType) -> None:
        code = offset.code
        for done in code.range(0, terms.entries.at_least(1), terms.block):
            arguments = (
                terms.table.offset(done * ENTRY_BYTES),
                (terms.entries - done).at_most(terms.block),
                terms.is_first & done.equals(0),
                self.b.offset(offset),
                self.c.offset(offset),
                self.c_stride,
                *self.a_rows,
            )
            # A tall tile needs nearly every register. Inlined, it would share them and spill.
            name = f"tile_{count}x{kind.count}"
            inner = Code(code.module, name, [argument.ir.type for argument in arguments])
            inner.function.attributes.add("noinline" if len(self.a_rows) > 1 else "alwaysinline")
            inner.function.linkage = "internal"
            self._sum(inner, count, kind)
            inner.finish()
            code.call(name, VOID, *arguments)

    def _sum(self, code: Code, count: int, kind: ir.VectorType) -> None:
        table, entries, is_first, b, c, c_stride, *a_rows = code.arguments
        start = code.constant(-math.inf if self.is_maximum else 0, F32).splat(kind.count)
        tile = RegisterTile(start, len(a_rows), count)
        steps = range(0, count * kind.count * ITEM, kind.count * ITEM)
        for k in code.range(0, entries):
            entry = table.offset(k * ENTRY_BYTES)
            vectors = [b.offset(entry.word(1)).offset(step).load(kind) for step in steps]
            if self.prefetches:
                a_rows[0].offset(entry.word(2)).prefetch()
            if self.is_maximum:
                for vector, total in zip(vectors, tile.rows[0], strict=True):
                    total.value = larger(total.value, vector)
            else:
                tile.add((row.offset(entry.word(0)).load(F32) for row in a_rows), vectors)
        places = [
            (c.offset(c_stride * i).offset(step), total)
            for i, row in enumerate(tile.rows)
            for step, total in zip(steps, row, strict=True)
        ]
        with code.when(~is_first):
            combine = larger if self.is_maximum else operator.add
            for place, total in places:
                total.value = combine(place.load(kind), total.value)
        for place, total in places:
            place.store(total.value)


def larger(so_far: Value, x: Value) -> Value:
    """NaN if either is."""
    return x.differs(x).select(x, x.code.math("arithmetic.fence", so_far.at_least(x)))
