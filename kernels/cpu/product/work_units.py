"""What the kernels of a float32 matrix product share: its parameters, and its units of work."""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

from opsreg.core.dtypes import FLOAT32, DType

from ..arrays.launching import offsets_in
from ..fusion.epilogue import EpilogueWriter, PostOp
from ..jit.code import Code, Value

BLOCK_COLUMNS = 64


class Source(enum.Enum):
    """Where B's elements are."""

    PANELS = enum.auto()
    """Already in panels, in the order of their use."""
    ROWS = enum.auto()
    """In dense rows."""
    STRIDED = enum.auto()
    """With a stride within the rows."""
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
    block_columns: Any
    block_depth: Any
    a_row_stride: Any
    b_row_stride: Any
    b_column_stride: Any
    c_row_stride: Any
    group_length: Any
    groups: Any
    """Those two are for codes, and the rest are an `Unfolding`'s."""
    run: Any
    runs: Any
    line: Any
    step: Any


class Unit(NamedTuple):
    """One block of C. A and B are moved to its corner, and the writer only to its matrix."""

    a: Value
    b: Value
    table: Value
    row: Value
    column: Value
    rows: Value
    columns: Value
    writer: EpilogueWriter


def product_units(
    code: Code, sizes: Sizes, post_op: PostOp, source: Source, item: int
) -> Iterator[Unit]:
    """The arrays are A, B, the table of A's windows, C and the post-op's operands.

    After `Sizes` come the epilogue's words, and the batch's loops.
    """
    words, bases = code.arguments[1].offset(len(sizes) * 8), code.pointers(4 + len(post_op.steps))
    loops = words.offset((post_op.scalar_count + len(post_op.steps)) * 8)
    across = (sizes.columns + sizes.block_columns - 1) // sizes.block_columns
    down = (sizes.rows + sizes.block_rows - 1) // sizes.block_rows
    for unit in code.units():
        row, column = unit // across % down * sizes.block_rows, unit % across * sizes.block_columns
        offsets = offsets_in(loops, unit // across // down, len(bases))
        a, b, table, *outputs = map(Value.offset, bases, offsets)
        depths = (sizes.depth + sizes.block_depth - 1) // sizes.block_depth
        whole_column = depths * sizes.block_depth * item
        yield Unit(
            a.offset(row * sizes.a_row_stride),
            b.offset(column * (whole_column if source is Source.PANELS else sizes.b_column_stride)),
            table,
            row,
            column,
            (sizes.rows - row).at_most(sizes.block_rows),
            (sizes.columns - column).at_most(sizes.block_columns),
            EpilogueWriter(post_op, words, outputs, sizes.c_row_stride),
        )
