"""Sets up the float32 matrix product."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opsreg.core import threads
from opsreg.core.buffers import aligned_empty
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.kernel import Call

from ...common.layout import Strided, loops_over
from ..arrays.launching import loop_words
from ..arrays.strided_copy import copied, copy_into
from ..fusion.epilogue import NO_EPILOGUE, Epilogue
from ..jit.compiler import host_is_supported, native_kernel, register_bytes
from ..jit.vectors import ITEM
from ..threads.pool import Job, chunk_units
from .few_rows import BAND_OF_DOTS, WIDEST_BAND, emit_few_rows
from .float_loops import BLOCK_DEPTH, MOST_BLOCK_ROWS, NARROW_TILE_ROWS, TILE_ROWS, emit_product
from .im2col import Unfolding
from .work_units import BLOCK_COLUMNS, Form, Sizes, Source

BLOCK_ROWS = MOST_BLOCK_ROWS // 2
"""With BLOCK_DEPTH, as much of A as stays in a second-level cache."""
PRODUCTS_PER_ELEMENT = 8
"""Multiply-adds that take about as long as one element of a cheap formula."""
NARROWEST = 8
"""With fewer columns than this, most of a panel would be padding."""
FEWEST_PRODUCTS = 2**17
"""NumPy has finished a smaller product in the time that it takes to set up a job."""
NO_TABLE = np.zeros(0, np.int64)


def is_tuned(call: Call) -> bool:
    """Whether a call is all float32, with nothing empty."""
    specs = [spec for spec in (*call.inputs, *call.outputs) if spec]
    return all(spec.dtype == FLOAT32 and spec.size for spec in specs) and host_is_supported()


def even_share(size: int, most: int) -> int:
    """The size of a part, where `size` is cut into the fewest parts of at most `most`."""
    return -(-size // -(-size // most))


def rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def vector_lanes() -> int:
    return register_bytes() // ITEM


def _panel_width() -> int:
    return 2 * vector_lanes()


def _tile_widths(columns: int, source: Source) -> tuple[int, ...]:
    """The last panel may be half empty. For a B of any size, that is not worth another kernel."""
    wide = _panel_width()
    if source is not Source.PANELS or not 0 < columns % wide <= wide // 2:
        return (wide,)
    return (wide, wide // 2) if columns > wide else (wide // 2,)


def block_depth(depth: int, multiple: int = 1) -> int:
    return even_share(-(-depth // multiple), BLOCK_DEPTH // multiple) * multiple


def padded_to_blocks(depth: int, columns: int, run: int) -> tuple[int, int]:
    return rounded_up(depth, block_depth(depth, run)), rounded_up(columns, BLOCK_COLUMNS)


def in_panels(b: Array, run: int = 1, allocate: Callable[..., Array] = aligned_empty) -> Array:
    """Matrices laid out as `Source.PANELS`, padded with zeros. No block of one cuts a `run`."""
    *batch, depth, columns = b.shape
    if (depth, columns) != (shape := padded_to_blocks(depth, columns, run)):
        b, given = np.zeros((*batch, *shape), b.dtype), b
        copy_into(b[..., :depth, :columns], given)
    down, width = block_depth(depth, run), _panel_width()
    blocks = shape[0] // down, down, shape[1] // BLOCK_COLUMNS, BLOCK_COLUMNS // width, width
    ordered = b.reshape(-1, *blocks).transpose(0, 3, 1, 4, 2, 5)
    return copy_into(allocate(ordered.shape, b.dtype), ordered)


def _band(matrices: int, columns: int, source: Source) -> int:
    """The columns in a unit with few rows. Long runs stream best, and no sum depends on it."""
    if source is Source.COLUMNS:
        return BAND_OF_DOTS
    parts = -(-threads.get_num_threads() // matrices)
    bands = rounded_up(-(-columns // WIDEST_BAND), parts)
    return max(BLOCK_COLUMNS, rounded_up(-(-columns // bands), 32))


def source_of(b: Array) -> Source:
    down, across = (stride == b.itemsize for stride in b.strides[-2:])
    return Source.ROWS if across else Source.COLUMNS if down else Source.STRIDED


def multiplied(a: Array, b: Array) -> Array:
    """a @ b for stacks of one batch shape, on our threads, which a BLAS's would compete with."""
    if a.size * b.shape[-1] < FEWEST_PRODUCTS or b.shape[-1] < NARROWEST:
        return a @ b
    a = a if a.strides[-1] == ITEM else copied(a)
    c = np.empty((*a.shape[:-1], b.shape[-1]), FLOAT32)
    product_job(a, b, c, Form(source_of(b)), streams=a.shape[-2] == 1).run((a, b, NO_TABLE, c))
    return c


def product_job(
    a: Array,
    b: Array,
    c: Array,
    form: Form,
    epilogue: Epilogue = NO_EPILOGUE,
    windows: Unfolding | None = None,
    b_words: Sequence[int] = (0, 0),
    streams: bool = False,
) -> Job:
    """The job for arrays like these, each (*batch, rows, columns), where batches broadcast.

    Run it on A, B, the table, a C with dense rows, the epilogue's operands in C order, and then any
    further arrays that B's source needs. With `streams` there are at most FEW_ROWS rows, and B
    is read where it lies.
    """
    (*batch, rows, columns), depth = c.shape, a.shape[-1]
    operands, widths = epilogue.operands, _tile_widths(columns, form.source)
    # B is packed again for each block of rows, unless it is in panels.
    most_rows = BLOCK_ROWS if form.source is Source.PANELS else MOST_BLOCK_ROWS
    height = TILE_ROWS if widths[0] == _panel_width() else NARROW_TILE_ROWS
    block_rows = rounded_up(even_share(rows, most_rows), height)
    is_thin = streams and form.source in (Source.ROWS, Source.COLUMNS)
    block_columns = _band(math.prod(batch), columns, form.source) if is_thin else BLOCK_COLUMNS
    sizes = Sizes(
        rows,
        columns,
        depth,
        block_rows,
        block_columns,
        block_depth(depth, windows.run if windows else form.depth_multiple),
        a.strides[-2],
        b.strides[-2],
        b.strides[-1],
        c.strides[-2],
        *b_words,
        *(windows.words if windows else (0, 0, 0, 0)),
    )
    table = Strided((1, 1), (0, 0), ITEM)
    leading = [Strided(x.shape[:-2], x.strides[:-2], ITEM) for x in (a, b, table, c, *operands)]
    loops = loops_over(batch, leading, leader=3)
    parameters = [*sizes, *epilogue.words(), *loop_words(loops)]
    post_op, unfolds = epilogue.post_op, windows is not None
    if is_thin:
        kernel = native_kernel(emit_few_rows, form, post_op)
    else:
        kernel = native_kernel(emit_product, form, unfolds, _panel_width(), widths, post_op)
    units = math.prod(batch) * -(-rows // block_rows) * -(-columns // block_columns)
    work = math.prod(c.shape) * max(1, depth // PRODUCTS_PER_ELEMENT)
    work = max(work, math.prod(batch) * columns * depth // 2)  # all of B is read for one row too
    return Job(kernel, units, chunk_units(units, work), parameters, work)
