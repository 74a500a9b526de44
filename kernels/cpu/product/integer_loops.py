"""The native loops of an exact product of 8-bit matrices, (A - a0) (B - b0), in int32.

The dot-product instructions multiply unsigned bytes by signed ones. So A is made unsigned and B
signed, each moving by 128 together with its zero points if need be. The codes are multiplied as
they are, and the zero points come in afterwards:

    sum((a - a0) * (b - b0)) = sum(a * b) - b0 * sum(a - a0) - a0 * sum(b)

Nothing saturates, so a result that fits in int32 is right even if one of these terms wraps.
"""

import operator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from ..arrays.launching import bits_of, runs
from ..fusion.epilogue import EpilogueWriter, PostOp
from ..jit.code import I8, I16, I32, Code, Value, Variable
from ..jit.vectors import Block, Memory, whole_or_masked
from .im2col import Unfolding
from .matrix import Matrix
from .register_tile import RegisterTile, tile_rows

WORD = 4
BLOCK_ROWS = 48
"""The most rows in a unit: a whole number of the highest tiles."""
STRIP = 192
"""The columns whose sums wait together for the epilogue: a whole number of panels."""
PACKED_BYTES = 2**18
"""The room for a unit's packed rows."""
_BYTE = np.dtype(np.uint8)


class Dot(NamedTuple):
    """A way to multiply, and with it the layout of the packed operands."""

    group: int
    """The products that a lane adds at once: 4 of bytes with VNNI, or else 2 of 16-bit values."""
    lanes: int
    across: int
    """The vectors across a tile."""

    @property
    def width(self) -> int:
        return self.lanes * self.across

    @property
    def heights(self) -> tuple[int, ...]:
        """The lower tiles take the rows that are left over."""
        return (6 if self.across > 1 else 8), 2, 1

    def for_columns(self, columns: int) -> "Dot":
        """With the widest tile that adds the least padding."""
        vectors = -(-columns // self.lanes)
        choices = range(min(self.across, vectors), min(vectors, 2) - 1, -1)
        return self._replace(across=min(choices, key=lambda across: -vectors % across))

    def steps(self, depth: int) -> int:
        return -(-depth // self.group)

    def panel_bytes(self, steps: Any) -> Any:
        """A panel has sum(b) for each of its columns, then a group of each for every step."""
        return (steps * self.group + WORD) * self.width


VNNI_512, VNNI_256, WIDENING = Dot(4, 16, 4), Dot(4, 8, 2), Dot(2, 8, 2)


def _zeros(code: Code, lanes: int) -> Value:
    return code.constant(0, I32).splat(lanes)


def _recast(value: Value, element: ir.IntType) -> Value:
    """The same bits in lanes of another size."""
    kind = ir.VectorType(element, (value.lanes or 1) * value.element.width // element.width)
    return Value(value.code, value.code.builder.bitcast(value.ir, kind))


def emit_panels(code: Code, dot: Dot) -> None:
    """Pack B, a panel to a unit, padded with zeros."""
    b, panels = code.pointers(2)
    depth, steps, columns, shift = code.words(4)
    shift, word = shift.cast("trunc", I8), ir.IntType(8 * dot.group)

    for unit in code.units():
        panel = panels.offset(unit * dot.panel_bytes(steps))
        for block in whole_or_masked(unit * dot.width, dot.width, columns):
            totals = Variable(_zeros(code, dot.width))
            for step in code.range(0, steps):
                groups = code.constant(0, word).splat(dot.width)
                for i in range(dot.group):
                    row = step * dot.group + i
                    source = Memory(b.offset(row.at_most(depth - 1) * columns), _BYTE)
                    codes = block.inside(block.load(source) + shift, 0)
                    codes &= (row < depth).cast("sext", I8)
                    totals.value += codes.cast("sext", I32)
                    groups |= codes.cast("zext", word) << 8 * i
                panel.offset(dot.panel_bytes(step)).store(groups)
            panel.store(totals.value)


def _added(dot: Dot, sums: Value, a: Value, b: Value) -> Value:
    """`sums` plus the dot product of a word of A with each group of bytes of B."""
    a = a.splat(dot.lanes)
    if dot.group == 4:
        name = f"llvm.x86.avx512.vpdpbusd.{dot.lanes * 32}"
        return sums.code.call(name, sums.ir.type, sums, a, _recast(b, I32))
    # LLVM knows this as x86's pmaddwd.
    products = _recast(a, I16).cast("sext", I32) * b.cast("sext", I32)
    even, odd = (products.pick(range(first, 2 * dot.lanes, 2)) for first in (0, 1))
    total: Value = sums + (even + odd)
    return total


class Sizes(NamedTuple):
    """The first parameters. An `Unfolding`'s follow, and then an `Epilogue`'s."""

    rows: Any
    columns: Any
    depth: Any
    steps: Any
    block_rows: Any
    a_shift: Any
    b_shift: Any
    is_in_place: Any
    """Whether the rows of A are as they would be packed."""


def emit_product(
    code: Code, dot: Dot, zero_by_row: bool, has_b_zeros: bool, post_op: PostOp
) -> None:
    """A unit packs a block of A's rows, and multiplies it by a strip of B."""
    kernel = _Kernel(code, dot, zero_by_row, has_b_zeros, post_op)
    sizes, sums = kernel.sizes, Matrix(code.array(I32, BLOCK_ROWS * STRIP), STRIP * WORD)
    across = (sizes.columns + (STRIP - 1)) // STRIP
    for unit in code.units():
        top, left = unit // across * sizes.block_rows, unit % across * STRIP
        rows = (sizes.rows - top).at_most(sizes.block_rows)
        with code.when(left.equals(0) | unit.equals(code.arguments[2])):
            kernel.prepare(top, rows)
        count = (sizes.columns - left).at_most(STRIP)
        for column in code.range(0, count, dot.width):
            kernel.multiply(top, rows, left + column, sums.part(0, column))
        for column in code.range(0, count, dot.lanes):
            block = Block.up_to(left + column, dot.lanes, sizes.columns)
            kernel.writer.write(block, top, rows, sums.part(0, column).vectors(dot.lanes, I32))


class _Kernel:
    """The arrays are A, its table, a0, the panels, b0 for whole panels, C and the operands."""

    def __init__(
        self, code: Code, dot: Dot, zero_by_row: bool, has_b_zeros: bool, post_op: PostOp
    ) -> None:
        self.zero_by_row, self.has_b_zeros = zero_by_row, has_b_zeros
        arrays, first = code.pointers(6 + len(post_op.steps)), len(Sizes._fields)
        self.a, table, self.a_zeros, self.panels, self.b_zeros, *outputs = arrays
        self.code, self.dot, self.sizes = code, dot, code.arguments[1].fields(Sizes)
        self.windows = Unfolding(table, *code.words(first + 4)[first:])
        further = code.arguments[1].offset((first + 4) * 8)
        stride = self.sizes.columns * post_op.dtypes[-1].itemsize
        self.writer = EpilogueWriter(post_op, further, outputs, stride)
        self.room = code.array(I8, PACKED_BYTES)
        self.a_sums = code.array(I32, BLOCK_ROWS)
        """sum(a - a0) for each row of the block."""

    def _packed(self, top: Value) -> Matrix:
        in_place = self.a.offset(top * self.sizes.depth)
        start = self.sizes.is_in_place.differs(0).select(in_place, self.room)
        return Matrix(start, self.sizes.steps * WORD)

    def _a_zero(self, row: Value) -> Value:
        zero = self.a_zeros.offset(row if self.zero_by_row else 0).load(I8)
        shift: Value = self.sizes.a_shift.cast("trunc", I8)
        return (zero + shift).cast("zext", I32)

    def prepare(self, top: Value, rows: Value) -> None:
        with self.code.when(self.sizes.is_in_place.equals(0)):
            for row, offset in self.windows.row_offsets(top, rows):
                self._pack(self.a.offset(offset), self._packed(top).at(row))
        for row in self.code.range(0, rows) if self.has_b_zeros else ():
            zeros = self._a_zero(top + row) * self.sizes.depth.cast("trunc", I32)
            self.a_sums.offset(row * WORD).store(self._sum(self._packed(top).at(row)) - zeros)

    def _pack(self, start: Value, target: Value) -> None:
        """The end of a row's last word is left as it is: B has zeros there."""
        code, windows = self.code, self.windows
        shift, item = self.sizes.a_shift.cast("trunc", I8), WORD // self.dot.group
        for number in code.range(0, windows.runs):
            source = start.offset(windows.table.word(number))
            for index, lanes in runs(code, windows.run, (32, 8)):
                codes = source.offset(index).load(bits_of(1, lanes)) + shift
                place = target.offset((number * windows.run + index) * item)
                place.store(codes.cast("zext", bits_of(item)))

    def _sum(self, row: Value) -> Value:
        codes = Memory(row, np.dtype(f"u{WORD // self.dot.group}"))
        totals = Variable(_zeros(self.code, 16))
        for index in self.code.range(0, self.sizes.depth, 16):
            totals.value += Block.up_to(index, 16, self.sizes.depth).load(codes).cast("zext", I32)
        return totals.value.fold(operator.add, 1).lane(0)

    def multiply(self, top: Value, rows: Value, column: Value, sums: Matrix) -> None:
        """The block's rows by one panel."""
        code, dot, steps = self.code, self.dot, self.sizes.steps
        panel = self.panels.offset(column // dot.width * dot.panel_bytes(steps))
        groups, firsts = bits_of(1, dot.lanes * dot.group), range(0, dot.width, dot.lanes)
        for row, height in tile_rows(rows, dot.heights):
            tile = RegisterTile(_zeros(code, dot.lanes), height, dot.across, partial(_added, dot))
            a = self._packed(top).part(row)
            for step in code.range(0, steps):
                line = panel.offset(dot.panel_bytes(step))
                b = [line.offset(first * dot.group).load(groups) for first in firsts]
                tile.add((a.at(i, step).load(I32) for i in range(height)), b)
            a_zeros = [self._a_zero(top + row + i) for i in range(height)]
            for j, first in enumerate(firsts):
                b_zeros = self.b_zeros.offset(column + first).load(bits_of(1, dot.lanes))
                b_zeros = (b_zeros + self.sizes.b_shift.cast("trunc", I8)).cast("sext", I32)
                b_sums = panel.offset(first * WORD).load(bits_of(WORD, dot.lanes))
                for i, a_zero in enumerate(a_zeros):
                    total = tile.rows[i][j].value - b_sums * a_zero
                    if self.has_b_zeros:
                        total -= b_zeros * self.a_sums.offset((row + i) * WORD).load(I32)
                    sums.at(row + i, first).store(total)
