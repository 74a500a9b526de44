"""Sets up the exact product of 8-bit matrices, on the CPU's integer dot-product instructions."""

from collections.abc import Sequence

import numpy as np

from opsreg.core.buffers import aligned_empty
from opsreg.core.dtypes import Array, DType

from ..arrays.launching import job_for
from ..arrays.strided_copy import dense
from ..fusion.epilogue import Epilogue
from ..jit.compiler import has_feature, native_kernel
from ..threads.pool import Job, chunk_units
from .float_gemm import NARROWEST, even_share, rounded_up
from .im2col import Unfolding
from .integer_loops import (
    BLOCK_ROWS,
    PACKED_BYTES,
    STRIP,
    VNNI_256,
    VNNI_512,
    WIDENING,
    WORD,
    Dot,
    Sizes,
    emit_panels,
    emit_product,
)

SPARE_BYTES = 2**24
"""How much more than twice a matrix its panels may take."""
PRODUCTS_PER_ELEMENT = 32
"""Multiply-adds that take about as long as one element of a cheap formula."""
MOST_CHUNKS = 16
"""Each chunk packs its first block of rows anew."""


def host_dot() -> Dot:
    if has_feature("avx512vnni"):
        return VNNI_512
    return VNNI_256 if has_feature("avxvnni") else WIDENING


def _shift(given: DType, wanted: type) -> int:
    """What to add to a byte, modulo 256, to move it into the range of the wanted type."""
    return 0 if given == wanted else 128


def _packed_bytes(dot: Dot, depth: int, columns: int) -> int:
    return -(-columns // dot.width) * int(dot.panel_bytes(dot.steps(depth)))


def in_panels(b: Array, dot: Dot) -> Array:
    depth, columns = b.shape
    panels = aligned_empty((_packed_bytes(dot, depth, columns),), np.dtype(np.uint8))
    words = depth, dot.steps(depth), columns, _shift(b.dtype, np.int8)
    job = job_for(emit_panels, (dot,), words, -(-columns // dot.width), b.size // 4)
    job.run((dense(b), panels))
    return panels


def _most_rows(dot: Dot, depth: int) -> int:
    return min(BLOCK_ROWS, PACKED_BYTES // (dot.steps(depth) * WORD))


def can_multiply(depth: int, columns: int) -> bool:
    dot = host_dot().for_columns(columns)
    is_dense = _packed_bytes(dot, depth, columns) <= 2 * depth * columns + SPARE_BYTES
    return columns >= NARROWEST and is_dense and _most_rows(dot, depth) > 0


class IntegerProduct:
    """For A with some `rows`, which lie as `unfolding` says. The dtypes are A's and B's."""

    def __init__(
        self,
        rows: int,
        columns: int,
        unfolding: Unfolding,
        dtypes: Sequence[DType],
        epilogue: Epilogue,
    ) -> None:
        self.dot = host_dot().for_columns(columns)
        self._rows, self._columns, self._unfolding = rows, columns, unfolding
        self._dtypes, self._epilogue = dtypes, epilogue
        self._zeros = np.zeros(rounded_up(columns, STRIP), dtypes[1])
        self._jobs: dict[tuple[bool, bool], Job] = {}

    def run(
        self, a: Array, a_zeros: Array, panels: Array, b_zeros: Array | None, *outputs: Array
    ) -> None:
        """A zero point is one number, or one for each row or column.

        The outputs are a dense C and the epilogue's operands.
        """
        by_column = self._zeros
        if is_shifted := b_zeros is not None and bool(np.count_nonzero(b_zeros)):
            by_column = by_column.copy()
            by_column[: self._columns] = np.ravel(b_zeros)
            by_column.flags.writeable = False  # so that a program may keep it
        key = a_zeros.size > 1, is_shifted or self._dtypes[1].kind == "u"
        job = self._jobs.get(key) or self._jobs.setdefault(key, self._job(*key))
        job.run((a, self._unfolding.table, a_zeros, panels, by_column, *outputs))

    def _job(self, zero_by_row: bool, has_b_zeros: bool) -> Job:
        dot, rows, columns, unfolding = self.dot, self._rows, self._columns, self._unfolding
        depth, (a, b) = unfolding.run * unfolding.runs, self._dtypes
        most = _most_rows(dot, depth)
        block_rows = min(most, rounded_up(even_share(rows, most), dot.heights[0]))
        is_dense = unfolding.runs == 1 and unfolding.line == rows and unfolding.step == depth
        sizes = Sizes(
            rows,
            columns,
            depth,
            dot.steps(depth),
            block_rows,
            _shift(a, np.uint8),
            _shift(b, np.int8),
            int(is_dense and a == np.uint8 and dot.steps(depth) * WORD == depth),
        )
        units = -(-rows // block_rows) * -(-columns // STRIP)
        # However few the rows, the whole of B has to be read.
        work = max(rows, dot.heights[0]) * columns * max(1, depth // PRODUCTS_PER_ELEMENT)
        variant = dot, zero_by_row, has_b_zeros, self._epilogue.post_op
        kernel = native_kernel(emit_product, *variant)
        words = [*sizes, *unfolding.words, *self._epilogue.words()]
        return Job(kernel, units, chunk_units(units, work, most=MOST_CHUNKS), words, work)
