"""Sets up the float32 matrix product, and the epilogues that it shares with convolution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opsreg.core.dtypes import FLOAT32, Array, DType
from opsreg.core.kernel import Call
from opsreg.formula.expr import Expr, input_at, rewrite

from ..common.elementwise import Elementwise
from ..common.layout import Loop, Strided, loops_over
from .blocks import CACHE_LINE_BYTES
from .jit import host_is_supported, kernel_address, register_bytes
from .pool import Job, chunk_units
from .rows import Step, loop_words
from .tiles import (
    BLOCK_COLUMNS,
    BLOCK_DEPTH,
    ITEM,
    Sizes,
    Source,
    Tail,
    emit_product,
)

TILE_ROWS = 6
"""With two registers across, a tile's sums take 12 of AVX2's 16."""
BLOCK_ROWS = 132
"""With BLOCK_DEPTH, as much of A as stays in a second-level cache."""
PRODUCTS_PER_ELEMENT = 8
"""Multiply-adds that take about as long as one element of a cheap formula."""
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


def in_panels(b: Array) -> Array:
    """A matrix laid out as `Source.PANELS`, padded with zeros."""
    depth, width = even_share(len(b), BLOCK_DEPTH), _panel_width()
    down, across = -(-len(b) // depth), -(-b.shape[1] // BLOCK_COLUMNS)
    b = np.pad(b, [(0, down * depth - len(b)), (0, across * BLOCK_COLUMNS - b.shape[1])])
    room = np.empty(b.nbytes + CACHE_LINE_BYTES, np.uint8)
    panels = room[-room.ctypes.data % CACHE_LINE_BYTES :][: b.nbytes].view(b.dtype)
    ordered = b.reshape(down, depth, across, -1, width).transpose(2, 0, 3, 1, 4)
    panels.reshape(ordered.shape)[...] = ordered
    return panels


class Epilogue(NamedTuple):
    """A formula to apply to a product, with its other operands seen as (*batch, rows, columns)."""

    tail: Tail
    scalars: tuple[float, ...]
    operands: list[Strided]

    @classmethod
    def of(cls, task: Elementwise, groups: Sequence[Sequence[int]]) -> "Epilogue | None":
        """None unless each operand follows each group of the result's axes wholly or not at all.

        A group lists the sizes of the product's axes that some neighbouring axes of the result
        make up: (2, 3) for an axis of 6 that is split in two, (6,) for two axes that are merged.
        """
        operands = [_regrouped(each.aligned, task.shape, groups) for each in task.inputs[1:]]
        views = [Strided.dense(shape, ITEM) for shape in operands if shape is not None]
        if len(views) < len(operands) or any(each.dtype != FLOAT32 for each in task.inputs):
            return None
        steps = tuple(Step.ADJACENT if view.shape[-1] > 1 else Step.BROADCAST for view in views)
        return cls(
            Tail(_for_any_size(task.expressions[0]), steps, len(task.scalars)), task.scalars, views
        )


NO_EPILOGUE = Epilogue(Tail(input_at(0), (), 0), (), [])


def _for_any_size(root: Expr) -> Expr:
    """Without the extents, which a size of 1 changes."""
    return rewrite([root], lambda x: input_at(x.value, x.dtype) if x.kind == "input" else None)[0]


def _regrouped(
    aligned: Sequence[int], shape: Sequence[int], groups: Sequence[Sequence[int]]
) -> list[int] | None:
    padded = (1,) * (len(shape) - len(aligned)) + tuple(aligned)
    pairs = [pair for pair in zip(padded, shape, strict=True) if pair[1] > 1]
    sizes: list[int] = []
    for group in groups:
        own = whole = 1
        while whole < math.prod(group):
            (part, size), *pairs = pairs
            own, whole = own * part, whole * size
        if own not in (1, whole):
            return None
        sizes += group if own > 1 else [1] * len(group)
    return sizes


def product_job(
    a: Array,
    b: Array,
    c: Array,
    source: Source,
    epilogue: Epilogue | None = None,
    dtype: DType = FLOAT32,
) -> Job:
    """The job for arrays like these, each (*batch, rows, columns), where batches broadcast.

    Run it on A, B, the table of the offsets of B's rows, a C-ordered C, and the epilogue's operands
    in C order. B's own row stride is not used. `dtype` is that of `Source.PANELS`.
    """
    *batch, rows, columns = c.shape
    depth, operands = a.shape[-1], epilogue.operands if epilogue else []
    block_rows = rounded_up(even_share(rows, BLOCK_ROWS), TILE_ROWS)
    sizes = Sizes(
        rows,
        columns,
        depth,
        block_rows,
        even_share(depth, BLOCK_DEPTH),
        a.strides[-2],
        b.strides[-1],
    )
    table = Strided((1, 1), (0, 0), ITEM)
    leading = [Strided(x.shape[:-2], x.strides[:-2], ITEM) for x in (a, b, table, c, *operands)]
    # The kernel's rows of loops start at the second, as the first is a formula's innermost.
    loops = [Loop(1, (0,) * len(leading)), *loops_over(batch, leading, leader=3)]
    parameters = [
        *sizes,
        *(epilogue.scalars if epilogue else ()),
        *(each.strides[-2] * (each.shape[-2] > 1) for each in operands),
        *loop_words(loops),
    ]
    tail = epilogue.tail if epilogue else None
    address = kernel_address(emit_product, source, dtype, TILE_ROWS, _panel_width(), tail)
    units = math.prod(batch) * -(-rows // block_rows) * -(-columns // BLOCK_COLUMNS)
    work = math.prod(c.shape) * max(1, depth // PRODUCTS_PER_ELEMENT)
    return Job(address, units, chunk_units(units, work), parameters, work)
