"""The native loops of a float32 matrix product, C = A B, followed by a formula of C.

A's rows are dense, or are the windows of an image. B is used in panels a few registers wide, and a tile of C stays in registers
while a panel streams past some rows of A. Each element of C is summed in the same order however
the work is divided.
"""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from opsreg.core.dtypes import FLOAT32, DType

from .blocks import CACHE_LINE_BYTES, Block, Memory
from .code import BIT, F32, I8, I32, POINTER, VOID, Code, Value, Variable
from .epilogue import Tail
from .moving import as_vector
from .rows import Step, row_pointers
from .unfolding import Unfolded

BLOCK_COLUMNS = 64
BLOCK_DEPTH = 256
"""A panel this deep fills half of a first-level cache."""
DEPTH_UNROLL = 4
SQUARE = 8
ITEM = FLOAT32.itemsize


class Source(enum.Enum):
    """Where B's elements are."""

    PANELS = enum.auto()
    """Already in panels, in the order of their use."""
    ROWS = enum.auto()
    """In dense rows, whose offsets a table gives."""
    STRIDED = enum.auto()
    """The same with a stride within the rows."""
    COLUMNS = enum.auto()
    """Strided rows that make dense columns, as in a transposed matrix."""
    CODES = enum.auto()
    """In dense columns of packed codes, with a scale and a zero point for each group of them."""


class Form(NamedTuple):
    """How B is stored."""

    source: Source
    dtype: DType = FLOAT32
    """Of its elements, or of the scales of its codes."""
    bits: int = 32
    """Of a code."""
    zero_points: DType | None = None
    """Without them, the middle code stands for 0."""

    @property
    def depth_multiple(self) -> int:
        """Codes are read a 32-bit word at a time."""
        return 32 // self.bits


class Sizes(NamedTuple):
    """The first parameters: integers to the caller, and values to the kernel. Strides are bytes."""

    rows: Any
    columns: Any
    depth: Any
    block_rows: Any
    block_depth: Any
    a_row_stride: Any
    b_column_stride: Any
    group_length: Any
    groups: Any
    """Those two are for codes, and the rest are an `Unfolding`'s."""
    run: Any
    runs: Any
    line: Any
    step: Any


def scratch(code: Code, elements: int) -> Value:
    return code.stack(ir.ArrayType(F32, elements), align=CACHE_LINE_BYTES)


def clear(pointer: Value, size: Value) -> None:
    code = pointer.code
    zero, is_volatile = code.constant(0, I8), code.constant(0, BIT)
    code.call("llvm.memset.p0.i64", VOID, pointer, zero, size, is_volatile)


def _transposed(vectors: list[Value]) -> list[Value]:
    """A square, transposed in registers by shuffling three times."""
    for _ in range(3):
        pairs = zip(vectors[: SQUARE // 2], vectors[SQUARE // 2 :], strict=True)
        vectors = [zipped for a, b in pairs for zipped in a.interleaved(b)]
    return vectors


def transpose(
    source: Value, stride: Value, rows: Value, columns: Value, target: Value, target_stride: Value
) -> None:
    """Copy a matrix with dense rows to one with dense columns. The strides are in bytes."""
    code = source.code

    def copy(row: Value, column: Value, across: Block, down: Block, is_whole: bool) -> None:
        taken = [row + i if is_whole else (row + i).at_most(rows - 1) for i in range(SQUARE)]
        vectors = [across.load(Memory(source.offset(i * stride), FLOAT32)) for i in taken]
        for i, vector in enumerate(_transposed(vectors)):
            with contextlib.nullcontext() if is_whole else code.when(column + i < columns):
                down.store(Memory(target.offset((column + i) * target_stride), FLOAT32), vector)

    for row in code.range(0, rows, SQUARE):
        whole = (row + SQUARE <= rows).select(columns & -SQUARE, 0)
        for column in code.range(0, whole, SQUARE):
            across, down = Block(code, column, SQUARE, None), Block(code, row, SQUARE, None)
            copy(row, column, across, down, True)
        for column in code.range(whole, columns, SQUARE):
            across, down = Block.up_to(column, SQUARE, columns), Block.up_to(row, SQUARE, rows)
            copy(row, column, across, down, False)


class _Unit(NamedTuple):
    """One block of C, with every pointer moved to its corner."""

    a: Value
    b: Value
    table: Value
    row: Value
    column: Value
    rows: Value
    columns: Value
    outputs: list[tuple[Value, Value, Step]]
    """C and then the tail's operands: a pointer, a row's stride and the step within it."""


def _units(
    code: Code, sizes: Sizes, tail: Tail | None, source: Source, item: int
) -> Iterator[_Unit]:
    """The arrays are A, B, B's table, C and the tail's operands.

    After `Sizes` come the tail's scalars, its operands' row strides, and the batch's loops.
    """
    arrays, parameters, start, stop = code.arguments
    steps = [Step.ADJACENT, *(tail.steps if tail else ())]
    words = parameters.offset((len(sizes) + (tail.scalar_count if tail else 0)) * 8)
    row_strides = [sizes.columns * ITEM, *(words.word(i) for i in range(len(steps) - 1))]
    bases = [arrays.word(i, POINTER) for i in range(3 + len(steps))]
    across = (sizes.columns + (BLOCK_COLUMNS - 1)) // BLOCK_COLUMNS
    down = (sizes.rows + sizes.block_rows - 1) // sizes.block_rows
    for unit in code.range(start, stop):
        row, column = unit // across % down * sizes.block_rows, unit % across * BLOCK_COLUMNS
        loops = words.offset((len(steps) - 1) * 8)
        a, b, table, *outputs = row_pointers(code, bases, loops, unit // across // down)
        depths = (sizes.depth + sizes.block_depth - 1) // sizes.block_depth
        whole_column = depths * sizes.block_depth * item
        yield _Unit(
            a.offset(row * sizes.a_row_stride),
            b.offset(column * (whole_column if source is Source.PANELS else sizes.b_column_stride)),
            table,
            row,
            column,
            (sizes.rows - row).at_most(sizes.block_rows),
            (sizes.columns - column).at_most(BLOCK_COLUMNS),
            [
                (p.offset(row * stride + column * (ITEM * (step is Step.ADJACENT))), stride, step)
                for p, stride, step in zip(outputs, row_strides, steps, strict=True)
            ],
        )


def _sizes(code: Code) -> Sizes:
    return Sizes(*(code.arguments[1].word(i) for i in range(len(Sizes._fields))))


def emit_product(
    code: Code, form: Form, unfolds: bool, height: int, width: int, tail: Tail | None
) -> None:
    """`height` and `width` are a tile's, in elements. If it `unfolds`, the table is for A."""
    sizes, item, is_ready = _sizes(code), form.dtype.itemsize, form.source is Source.PANELS
    room = scratch(code, BLOCK_DEPTH * BLOCK_COLUMNS)
    for unit in _units(code, sizes, tail, form.source, item):
        windows = Unfolded(unit.table, *sizes[-4:]) if unfolds else None
        for done in code.range(0, sizes.depth, sizes.block_depth):
            depth = (sizes.depth - done).at_most(sizes.block_depth)
            panels = Memory(room, FLOAT32)
            if is_ready:
                panels = Memory(unit.b, form.dtype).moved(done * BLOCK_COLUMNS)
            elif form.source is Source.CODES:
                further = 4 + (len(tail.steps) if tail else 0)
                _Packer(unit, sizes, form, room, width, done).decode(depth, further)
            else:
                _Packer(unit, sizes, form, room, width, done).pack(depth)
            for column in code.range(0, unit.columns, width):
                panel = panels.moved(column * sizes.block_depth)
                for row, tall in _tile_rows(unit.rows, height):
                    tile = _Tile(unit, sizes, windows, row, column, tall, width)
                    tile.prefetch(done, depth)
                    tile.add(tile.product(panel, done, depth, is_ready), done)
        _apply(code, unit, tail)


def _tile_rows(rows: Value, height: int) -> Iterator[tuple[Value, int]]:
    """Each tile's first row and height. One or two rows that are left over get a lower tile."""
    code, lower = rows.code, 2
    for row in code.range(0, rows - lower, height):
        yield row, height
    left = (rows - 1) % height + 1
    with code.when(left <= lower):
        yield rows - left, lower


class _Packer(NamedTuple):
    """Copies a block of B into panels, with zeros past the last column."""

    unit: _Unit
    sizes: Sizes
    form: Form
    panels: Value
    width: int
    done: Value

    def pack(self, depth: Value) -> None:
        code, whole = depth.code, self.unit.columns & -self.width
        first = code.constant(0)
        if self.form.source is Source.COLUMNS:
            first = depth & -SQUARE
            for column in code.range(0, whole, SQUARE):
                for k in code.range(0, first, SQUARE):
                    self._copy_square(k, column)
        for k in code.range(first, depth):
            for column in code.range(0, whole, self.width):
                self._copy(k, Block(code, column, self.width, None))
        with code.when(whole < self.unit.columns):
            last = Block.up_to(whole, self.width, self.unit.columns)
            for k in code.range(0, depth):
                self._copy(k, last)

    def decode(self, depth: Value, further: int) -> None:
        """The arrays from number `further` on are the scales and any zero points."""
        code, unit, sizes, bits = depth.code, self.unit, self.sizes, self.form.bits
        for left in code.range(0, (unit.columns + (self.width - 1)) & -self.width, SQUARE):
            columns = [(left + i).at_most(unit.columns - 1) for i in range(SQUARE)]
            starts = [unit.b.offset(column * sizes.b_column_stride) for column in columns]
            end = self.done + depth
            for group in code.range(
                self.done // sizes.group_length, (end - 1) // sizes.group_length + 1
            ):
                places = [(unit.column + column) * sizes.groups + group for column in columns]
                scale, zero = self._scale_and_zero(places, further)
                first = group * sizes.group_length
                stop = (first + sizes.group_length).at_most(end)
                for k in code.range(first.at_least(self.done), stop, 32 // bits):
                    words = as_vector([start.offset(k * bits // 8).load(I32) for start in starts])
                    for i in range(32 // bits):
                        codes = ((words >> i * bits) & (2**bits - 1)).cast("sitofp", F32)
                        self._place(k - self.done + i, left).store((codes - zero) * scale)

    def _scale_and_zero(self, places: Sequence[Value], further: int) -> tuple[Value, Value]:
        code, form = places[0].code, self.form

        def gathered(array: int, dtype: DType) -> Value:
            start = Memory(code.arguments[0].word(array, POINTER), dtype)
            values = as_vector([start.moved(place).first() for place in places])
            return values if values.is_float else values.cast("uitofp", F32)

        scale = gathered(further, form.dtype)
        if form.zero_points is None:
            return scale, code.constant(2 ** (form.bits - 1), F32)
        return scale, gathered(further + 1, form.zero_points)

    def _row(self, k: Value) -> Memory:
        stride = None if self.form.source is Source.ROWS else self.sizes.b_column_stride
        start = self.unit.b.offset(self.unit.table.word(self.done + k))
        return Memory(start, self.form.dtype, stride)

    def _place(self, k: Value, column: Value) -> Value:
        panel, within = column & -self.width, column & (self.width - 1)
        return self.panels.offset((panel * self.sizes.block_depth + k * self.width + within) * ITEM)

    def _copy(self, k: Value, block: Block) -> None:
        self._place(k, block.index).store(block.load(self._row(k)))

    def _copy_square(self, k: Value, column: Value) -> None:
        down = Block(k.code, k.code.constant(0), SQUARE, None)
        starts = (self._row(k).moved(column + i).pointer for i in range(SQUARE))
        vectors = [down.load(Memory(start, self.form.dtype)) for start in starts]
        for i, vector in enumerate(_transposed(vectors)):
            self._place(k + i, column).store(vector)


class _Tile(NamedTuple):
    unit: _Unit
    sizes: Sizes
    windows: Unfolded | None
    row: Value
    column: Value
    height: int
    width: int

    def _rows(self) -> list[Value]:
        """Rows past the last are computed as the last one again, and not stored."""
        return [(self.row + i).at_most(self.unit.rows - 1) for i in range(self.height)]

    def prefetch(self, done: Value, depth: Value) -> None:
        """Ask for this tile of the outputs, and for a share of these rows' next block of A."""
        code = done.code
        here = Block(code, self.column, self.width, None)
        share = Block(code, self.column * (BLOCK_DEPTH // BLOCK_COLUMNS), self.width * 4, None)
        is_last = done + depth >= self.sizes.depth
        for row in self._rows():
            (c, c_stride, _), *operands = self.unit.outputs
            here.prefetch(Memory(c.offset(row * c_stride), FLOAT32))
            if self.windows is None:
                ahead = self.unit.a.offset(row * self.sizes.a_row_stride + (done + depth) * ITEM)
                with code.when(~is_last):
                    share.prefetch(Memory(ahead, FLOAT32))
            for pointer, stride, step in operands:
                if step is Step.ADJACENT:
                    here.prefetch(Memory(pointer.offset(row * stride), FLOAT32))

    def product(self, panel: Memory, done: Value, depth: Value, streams: bool) -> list[Value]:
        """With `streams`, the tiles that share this panel bring in the next one between them."""
        code, row_bytes = done.code, self.width * panel.dtype.itemsize
        totals = [Variable(code.constant(0, F32).splat(self.width)) for _ in range(self.height)]

        def step(a: Sequence[Value], first: Value, k: Value) -> None:
            b = Block(code, k * self.width, self.width, None).load(panel.moved(first * self.width))
            for row, total in zip(a, totals, strict=True):
                total.value = code.math("fma", row.offset(k * ITEM).load(F32), b, total.value)

        tiles = (self.unit.rows + (self.height - 1)) // self.height
        pace = (tiles + (row_bytes - 1)) // tiles
        following = panel.pointer.offset(self.sizes.block_depth * row_bytes)
        ahead = following.offset(self.row // self.height * depth * pace)
        for a, first, length in self._runs(done, depth):
            whole = length & -DEPTH_UNROLL
            for k in code.range(0, whole, DEPTH_UNROLL):
                for i in range(DEPTH_UNROLL):
                    step(a, first, k + i)
                    if streams and i % 2 == 0:
                        ahead.offset((first + k + i) * pace).prefetch()
            for k in code.range(whole, length):
                step(a, first, k)
        return [total.value for total in totals]

    def _runs(self, done: Value, depth: Value) -> Iterator[tuple[list[Value], Value, Value]]:
        """The dense parts of the rows of A in a block: where, at what depth in it, and how long."""
        code, unit, windows = done.code, self.unit, self.windows
        if windows is None:
            starts = (row * self.sizes.a_row_stride + done * ITEM for row in self._rows())
            yield [unit.a.offset(start) for start in starts], code.constant(0), depth
            return
        rows = [unit.a.offset(windows.row_offset(unit.row + row)) for row in self._rows()]
        number = Variable(done // windows.run)
        for first in code.range(0, depth, windows.run):
            offset = windows.run_offset(number.value)
            yield [row.offset(offset) for row in rows], first, windows.run
            number.value += 1

    def add(self, totals: Sequence[Value], done: Value) -> None:
        code, is_whole = done.code, self.column + self.width <= self.unit.columns
        with code.when(is_whole):
            self._add(Block(code, self.column, self.width, None), totals, done)
        with code.when(~is_whole):
            self._add(Block.up_to(self.column, self.width, self.unit.columns), totals, done)

    def _add(self, block: Block, totals: Sequence[Value], done: Value) -> None:
        code, (c, stride, _) = done.code, self.unit.outputs[0]
        for i, total in enumerate(totals):
            memory = Memory(c.offset((self.row + i) * stride), FLOAT32)
            with code.when((self.row + i < self.unit.rows) & done.equals(0)):
                block.store(memory, total)
            with code.when((self.row + i < self.unit.rows) & (done > 0)):
                block.store(memory, block.load(memory) + total)


def _apply(code: Code, unit: _Unit, tail: Tail | None) -> None:
    """Run the formula over the block in place, while it is in cache."""
    if tail is None:
        return
    scalars = tail.scalars(code.arguments[1].offset(len(Sizes._fields) * 8))
    for row in code.range(0, unit.rows):
        pointers = [pointer.offset(row * stride) for pointer, stride, _ in unit.outputs]
        tail.emit(scalars, [*pointers, pointers[0]], unit.columns)
