"""The native loops of a float32 matrix product, C = A B, followed by a formula of C.

A's rows are dense, or are the windows of an image. B is used in panels a few registers wide, and a
tile of C stays in registers while a panel streams past some rows of A. Each element of C is summed
in the same order however the work is divided.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from opsreg.core.dtypes import FLOAT32

from ..fusion.epilogue import PostOp
from ..jit.code import F32, I64, POINTER, Code, Value, Variable
from ..jit.vectors import CACHE_LINE_BYTES, ITEM, Block, Memory
from .im2col import Unfolding
from .matrix import Matrix
from .packing import Packer
from .register_tile import RegisterTile, unrolled
from .work_units import BLOCK_COLUMNS, Form, Sizes, Source, Unit, product_units

TILE_ROWS = 6
"""With two registers across, a tile's sums take 12 of AVX2's 16."""
NARROW_TILE_ROWS = 8
"""With one register across, it takes so many sums to keep the multipliers busy."""
LOWER_TILE_ROWS = 4
"""For the last few rows. A lower tile would be no quicker, as each step waits for the last."""
BLOCK_DEPTH = 256
"""A panel this deep fills half of a first-level cache."""
MOST_BLOCK_ROWS = 288


def emit_product(
    code: Code, form: Form, unfolds: bool, width: int, widths: Sequence[int], post_op: PostOp
) -> None:
    """Tiles' `widths` are a panel's `width` or half that. If it `unfolds`, the table is for A."""
    sizes, item = code.arguments[1].fields(Sizes), form.dtype.itemsize
    room = code.array(F32, BLOCK_DEPTH * width)
    # Sums wait here for the next block. Rows of C a power of two apart would evict each other.
    waiting = code.array(F32, (MOST_BLOCK_ROWS + NARROW_TILE_ROWS) * BLOCK_COLUMNS)
    for unit in product_units(code, sizes, post_op, form.source, item):
        windows = Unfolding(unit.table, *sizes[-4:]) if unfolds else None
        starts = _row_starts(unit, sizes, windows)
        for done in code.range(0, sizes.depth, sizes.block_depth):
            depth = (sizes.depth - done).at_most(sizes.block_depth)
            for column in code.range(0, unit.columns, width):
                b = Memory(room, FLOAT32)
                if form.source is Source.PANELS:
                    b = Memory(unit.b, form.dtype)
                    b = b.moved(done * BLOCK_COLUMNS + column * sizes.block_depth)
                else:
                    packer = Packer(unit, sizes, form, room, width, done, column)
                    packer.pack(depth, 4 + len(post_op.steps))
                sums = waiting.offset(column * (MOST_BLOCK_ROWS + NARROW_TILE_ROWS) * ITEM)
                place = column, width, done, depth
                panel = _Panel(unit, sizes, form, windows, starts, b, sums, *place)
                if len(widths) == 1:
                    panel.multiply(widths[0])
                    continue
                for is_narrow in code.branches(unit.columns - column <= widths[1]):
                    panel.multiply(widths[is_narrow])


def _row_starts(unit: Unit, sizes: Sizes, windows: Unfolding | None) -> Value:
    """A table of the unit's rows of A. Those past the last are the last one again."""
    code = unit.a.code
    starts = code.array(I64, MOST_BLOCK_ROWS + NARROW_TILE_ROWS)
    dense = ((row, row * sizes.a_row_stride) for row in code.range(0, unit.rows))
    for row, offset in windows.row_offsets(unit.row, unit.rows) if windows else dense:
        starts.offset(row * 8).store(unit.a.offset(offset))
    starts.offset(unit.rows * 8).store(starts.word(unit.rows - 1).splat(NARROW_TILE_ROWS))
    return starts


class _Panel(NamedTuple):
    """A part of B that is `width` wide from a unit's `column`, and `depth` deep from `done`."""

    unit: Unit
    sizes: Sizes
    form: Form
    windows: Unfolding | None
    row_starts: Value
    b: Memory
    sums: Value
    column: Value
    width: int
    done: Value
    depth: Value

    @property
    def is_last(self) -> Value:
        is_last: Value = self.done + self.depth >= self.sizes.depth
        return is_last

    def multiply(self, width: int) -> None:
        """All the unit's rows of A by so many of the panel's columns."""
        code, rows = self.done.code, self.unit.rows
        tall = TILE_ROWS if width == self.width else NARROW_TILE_ROWS
        is_deep = self.sizes.depth > self.sizes.block_depth
        for top in code.range(0, rows, tall):
            count = (rows - top).at_most(tall)
            sums = Matrix(self.sums, width * ITEM).part(is_deep.select(top, 0))
            self._prefetch(top, count, width)
            for is_low in code.branches(count <= LOWER_TILE_ROWS):
                tile = self._tile(top, LOWER_TILE_ROWS if is_low else tall, width)
                for is_first in code.branches(self.done.equals(0)):
                    for i, total in enumerate(tile.sums()):
                        sums.at(i).store(total if is_first else sums.vectors(width)(i) + total)
            with code.when(self.is_last):
                block = Block.up_to(self.unit.column + self.column, width, self.sizes.columns)
                self.unit.writer.write(block, self.unit.row + top, count, sums.vectors(width))

    def _prefetch(self, top: Value, count: Value, width: int) -> None:
        """Ask for a tile of the outputs, and for a share of its rows' next block of A."""
        code, unit = top.code, self.unit
        columns = Block(code, unit.column + self.column, width, None)
        share = Block(code, self.column * (BLOCK_DEPTH // BLOCK_COLUMNS), self.width * 4, None)
        for row in code.range(top, top + count):
            for is_last in code.branches(self.is_last):
                if is_last:
                    unit.writer.prefetch(columns, unit.row + row)
                elif self.windows is None:
                    a = Memory(self.row_starts.word(row, POINTER), FLOAT32)
                    share.prefetch(a.moved(self.done + self.depth))

    def _tile(self, top: Value, height: int, width: int) -> RegisterTile:
        code, ahead = top.code, self._ahead(top // TILE_ROWS) if width == self.width else None
        tile = RegisterTile(code.constant(0, F32).splat(width), height)
        rows = [self.row_starts.word(top + i, POINTER) for i in range(height)]
        for offset, first, length in self._runs():
            b = self.b.moved(first * self.width)
            for k, i in unrolled(length):
                vector = Block(code, k * self.width, width, None).load(b)
                tile.add((row.offset(offset + k * ITEM).load(F32) for row in rows), [vector])
                if ahead and i in (0, 2):
                    ahead(first + (k - i), i // 2).prefetch()
        return tile

    def _runs(self) -> Iterator[tuple[Value, Value, Value]]:
        """The dense parts of a row of A in this block: where, at what depth in it, and how long."""
        code, windows = self.done.code, self.windows
        if windows is None:
            yield self.done * ITEM, code.constant(0), self.depth
            return
        number = Variable(self.done // windows.run)
        for first in code.range(0, self.depth, windows.run):
            yield windows.table.word(number.value), first, windows.run
            number.value += 1

    def _ahead(self, number: Value) -> Callable[[Value, int], Value] | None:
        """What the tile of this number is to ask for, twice in every four steps.

        The tiles that share a panel bring in the next one between them. If B is packed as it goes,
        that is the same panel of the next block.
        """
        unit, sizes, form, depth = self.unit, self.sizes, self.form, self.depth
        item = form.dtype.itemsize
        if form.source is Source.PANELS:
            tiles = (unit.rows + (TILE_ROWS - 1)) // TILE_ROWS
            pace = (tiles + (self.width * item - 1)) // tiles
            following = self.b.moved(sizes.block_depth * self.width).pointer
            start = following.offset(number * depth * pace)
            return lambda k, half: start.offset(k * pace + half * 2 * pace)
        if form.source not in (Source.ROWS, Source.COLUMNS):
            return None
        row = self.is_last.select(0, self.done + depth)
        column = self.is_last.select(self.column + BLOCK_COLUMNS, self.column)
        start = unit.b.offset(row * sizes.b_row_stride + column * sizes.b_column_stride)
        # One tile asks for every other cache line. Wider panels have more lines in a row.
        turn, second = (number & 1) * 2, (number >> 1) % (self.width // 16) * CACHE_LINE_BYTES
        if form.source is Source.ROWS:
            start = start.offset(turn * sizes.b_row_stride + second)
            return lambda k, half: start.offset((k + half) * sizes.b_row_stride)
        start = start.offset(second // 4 * sizes.b_column_stride + turn * (16 * item))
        return lambda k, half: start.offset(
            (k >> 4) * sizes.b_column_stride + ((k & 15) + half) * (16 * item)
        )
