"""The native loops of an exact product of 8-bit matrices, (A - a0) (B - b0), in int32.

The dot-product instructions multiply unsigned bytes by signed ones. So A is made unsigned and B
signed, each moving by 128 together with its zero points if need be. The codes are multiplied as
they are, and the zero points come in afterwards:

    sum((a - a0) * (b - b0)) = sum(a * b) - b0 * sum(a - a0) - a0 * sum(b)

Nothing saturates, so a result that fits in int32 is right even if one of these terms wraps.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from opsreg.core.dtypes import FLOAT64, DType

from .blocks import Block, Memory, blocks
from .code import F64, I8, I16, I32, Code, Value, Variable
from .moving import pointers, units, words

WORD = 4
TILE_HEIGHTS = (6, 2, 1)
"""The lower tiles take the rows that are left over."""
BLOCK_ROWS = 96
"""The most rows in a unit: a whole number of the highest tiles."""
ROW_HEADER = 2
"""A packed row starts with these words: a0 and sum(a - a0)."""
_BYTE, _INT16, _INT32 = map(np.dtype, (np.uint8, np.int16, np.int32))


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


def emit_rows(code: Code, dot: Dot) -> None:
    """Pack A, a row to a unit. The end of a row's last word is left as it is: B has zeros there."""
    a, zero_points, packed = pointers(code, 3)
    depth, steps, shift = words(code, 3)
    shift = shift.cast("trunc", I8)
    for row in units(code):
        source = Memory(a.offset(row * depth), _BYTE)
        header = packed.offset(row * (steps + ROW_HEADER) * WORD)
        target = Memory(header.offset(ROW_HEADER * WORD), _BYTE if dot.group == 4 else _INT16)
        totals = Variable(_zeros(code, 32))
        for block in blocks(code, depth, _BYTE, unroll=1):
            codes = block.inside(block.load(source) + shift, 0)
            block.store(target, codes if dot.group == 4 else codes.cast("zext", I16))
            totals.value += codes.cast("zext", I32)
        zero = (zero_points.offset(row).load(I8) + shift).cast("zext", I32)
        total = totals.value.fold(operator.add, 1).lane(0)
        header.store(zero)
        header.offset(WORD).store(total - zero * depth.cast("trunc", I32))


def emit_panels(code: Code, dot: Dot) -> None:
    """Pack B, a panel to a unit, padded with zeros."""
    b, panels = pointers(code, 2)
    depth, steps, columns, shift = words(code, 4)
    shift, word = shift.cast("trunc", I8), ir.IntType(8 * dot.group)

    def pack(panel: Value, block: Block) -> None:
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

    for unit in units(code):
        panel, column = panels.offset(unit * dot.panel_bytes(steps)), unit * dot.width
        with code.when(column + dot.width <= columns):
            pack(panel, Block(code, column, dot.width, None))
        with code.when(column + dot.width > columns):
            pack(panel, Block.up_to(column, dot.width, columns))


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


def _tile(dot: Dot, headers: Sequence[Value], panel: Value, steps: Value) -> list[list[Value]]:
    """sum(a * b) for some packed rows and a panel."""
    code, groups = panel.code, ir.VectorType(I8, dot.lanes * dot.group)
    sums = [[Variable(_zeros(code, dot.lanes)) for _ in range(dot.across)] for _ in headers]
    for step in code.range(0, steps):
        line = panel.offset(dot.panel_bytes(step))
        vectors = [line.offset(j * groups.count).load(groups) for j in range(dot.across)]
        for header, totals in zip(headers, sums, strict=True):
            a = header.offset((step + ROW_HEADER) * WORD).load(I32)
            for total, b in zip(totals, vectors, strict=True):
                total.value = _added(dot, total.value, a, b)
    return [[total.value for total in totals] for totals in sums]


def _requantize(
    sums: Value, dot: Dot, dtype: DType, rows: tuple[Value, Value], column: Value, columns: Value
) -> None:
    """Turn a unit's sums into codes, rounding just as the portable kernel does.

    The arrays after C are in float64: the rows' scales, the columns', and C's scale and zero point.
    """
    code, limits = sums.code, np.iinfo(dtype)
    c, row_scales, column_scales, own = pointers(code, 7)[3:]
    count = (columns - column).at_most(dot.width)
    for row in code.range(*rows):
        source = Memory(sums.offset((row - rows[0]) * dot.width * WORD), _INT32)
        for block in blocks(code, count, FLOAT64):
            scales = block.load(Memory(column_scales, FLOAT64).moved(column))
            steps = block.load(source).cast("sitofp", F64) * (row_scales.word(row, F64) * scales)
            steps = code.math("rint", steps / own.word(0, F64)) + own.word(1, F64)
            steps = steps.equals(steps).select(steps.at_least(limits.min).at_most(limits.max), 0)
            target = Memory(c.offset(row * columns + column), dtype)
            block.store(target, steps.cast("fptosi", I32).cast("trunc", I8))


def emit_product(code: Code, dot: Dot, dtype: DType) -> None:
    """A unit is a block of rows by a panel. b0 is given for every column.

    C is dense, and has the sums if `dtype` is int32, or else their codes.
    """
    packed, panels, zero_points, c = pointers(code, 4)
    rows, columns, steps, block_rows, shift = words(code, 5)
    count, vector = (columns + dot.width - 1) // dot.width, ir.VectorType(I32, dot.lanes)
    for unit in units(code):
        panel = panels.offset(unit % count * dot.panel_bytes(steps))
        firsts = [unit % count * dot.width + j * dot.lanes for j in range(dot.across)]
        parts = [Block.up_to(i, dot.lanes, columns.at_most(i + dot.lanes)) for i in firsts]
        b_zeros = [
            (part.load(Memory(zero_points, _BYTE)) + shift.cast("trunc", I8)).cast("sext", I32)
            for part in parts
        ]
        start = unit // count * block_rows
        row, end = Variable(start), (start + block_rows).at_most(rows)
        # `origin` is where the sum for row 0 and column 0 would go.
        origin, stride = c, columns * WORD
        if dtype != _INT32:
            held = code.stack(ir.ArrayType(I32, BLOCK_ROWS * dot.width))
            stride = code.constant(dot.width * WORD)
            origin = held.offset(0 - start * stride - firsts[0] * WORD)
        for height in TILE_HEIGHTS:
            for top in code.range(row.value, end - (height - 1), height):
                starts = [(top + i) * (steps + ROW_HEADER) * WORD for i in range(height)]
                headers = [packed.offset(each) for each in starts]
                for i, sums in enumerate(_tile(dot, headers, panel, steps)):
                    a_zero, a_sum = (headers[i].offset(k * WORD).load(I32) for k in (0, 1))
                    target = Memory(origin.offset((top + i) * stride), _INT32)
                    for j, part in enumerate(parts):
                        b_sums = panel.offset(j * dot.lanes * WORD).load(vector)
                        part.store(target, sums[j] - b_zeros[j] * a_sum - b_sums * a_zero)
                row.value = top + height
        if dtype != _INT32:
            _requantize(held, dot, dtype, (start, end), firsts[0], columns)
