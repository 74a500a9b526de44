"""Products of 8-bit codes with one matrix, on the CPU's integer dot-product instructions."""

import math
import platform
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
from llvmlite import binding as llvm

from opsreg.core.dtypes import Array, DType
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of
from opsreg.core.weights import prepared

from ..common.lines import c_ordered, copied_into
from . import jit
from .blocks import CACHE_LINE_BYTES
from .integer_tiles import (
    ROW_HEADER,
    TILE_HEIGHTS,
    VNNI_256,
    VNNI_512,
    WIDENING,
    Dot,
    emit_panels,
    emit_product,
    emit_rows,
)
from .pool import Job, chunk_units
from .product import even_share, rounded_up

NARROWEST = 8
"""With fewer columns than this, most of a panel would be padding."""
SPARE_BYTES = 2**24
"""How much more than twice a matrix its panels may take."""
BLOCK_ROWS = 96
PRODUCTS_PER_ELEMENT = 32
"""Multiply-adds that take about as long as one element of a cheap formula."""
_INT32 = np.dtype(np.int32)


@cache
def host_dot() -> Dot:
    if platform.machine() in ("aarch64", "arm64"):
        return WIDENING
    with jit.lock:
        features = llvm.get_host_cpu_features()
    if features.get("avx512vnni"):
        return VNNI_512
    return VNNI_256 if features.get("avxvnni") else WIDENING


def _job(emit: Callable[..., None], dot: Dot, units: int, words: Sequence[int], work: int) -> Job:
    return Job(jit.kernel_address(emit, dot), units, chunk_units(units, work), words, work)


def _shift(given: DType, wanted: type) -> int:
    """What to add to a byte, modulo 256, to move it into the range of the wanted type."""
    return 0 if given == wanted else 128


def _packed_bytes(dot: Dot, depth: int, columns: int) -> int:
    return -(-columns // dot.width) * int(dot.panel_bytes(dot.steps(depth)))


def _in_panels(dot: Dot, b: Array) -> Array:
    depth, columns = b.shape
    size = _packed_bytes(dot, depth, columns)
    room = np.empty(size + CACHE_LINE_BYTES, np.uint8)
    panels = room[-room.ctypes.data % CACHE_LINE_BYTES :][:size]
    words = depth, dot.steps(depth), columns, _shift(b.dtype, np.int8)
    job = _job(emit_panels, dot, -(-columns // dot.width), words, b.size // 4)
    job.run((np.ascontiguousarray(b), panels))
    return panels


@cache
def _packer(dot: Dot) -> Callable[[Array], Array]:
    """One function for each layout, since a weight's panels are kept under their function."""
    return partial(_in_panels, dot)


class _Product:
    def __init__(self, call: Call, dot: Dot) -> None:
        x, y, x_zero, _ = call.inputs
        self._shape = sizes_of(call.outputs[0])
        depth, columns = sizes_of(y)
        rows, steps = math.prod(self._shape[:-1]), dot.steps(depth)
        self._pack, self._packed_shape = _packer(dot), (rows, ROW_HEADER + steps)
        self._is_per_row = x_zero is not None and x_zero.size != 1
        words = [depth, steps, _shift(x.dtype, np.uint8), self._is_per_row]
        self._pack_rows = _job(emit_rows, dot, rows, words, rows * depth // 4)
        block_rows = rounded_up(even_share(rows, BLOCK_ROWS), TILE_HEIGHTS[0])
        units = -(-rows // block_rows) * -(-columns // dot.width)
        words = [rows, columns, steps, block_rows, _shift(y.dtype, np.int8)]
        # However few the rows, the whole of y has to be read.
        work = max(rows, TILE_HEIGHTS[0]) * columns * max(1, depth // PRODUCTS_PER_ELEMENT)
        self._multiply = _job(emit_product, dot, units, words, work)

    def run(self, inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        x, y, x_zero, y_zero = inputs
        if x_zero is None:
            x_zero = np.zeros(1, x.dtype)
        elif self._is_per_row:
            column = x_zero[:, None] if x_zero.ndim == 1 else x_zero
            x_zero = np.ascontiguousarray(np.broadcast_to(column, (*x.shape[:-1], 1)))
        y_zeros = np.empty(y.shape[1], y.dtype)
        y_zeros[:] = 0 if y_zero is None else y_zero.reshape(-1)
        panels = prepared(y, self._pack)
        if panels is None:
            panels = self._pack(y)
        packed = np.empty(self._packed_shape, _INT32)
        self._pack_rows.run((np.ascontiguousarray(x), x_zero, packed))
        out = outs[0] if outs else None
        z = c_ordered(np, out, self._shape, _INT32)
        self._multiply.run((packed, panels, y_zeros, z))
        return (copied_into(z, out),)


def _bind(call: Call, device: Device) -> Runner | None:
    x, y, *_ = call.inputs
    if not (y.rank == 2 and x.size and y.size and jit.host_is_supported()):
        return None
    dot, (depth, columns) = host_dot(), sizes_of(y)
    if columns < NARROWEST or _packed_bytes(dot, depth, columns) > 2 * y.size + SPARE_BYTES:
        return None
    return _Product(call, dot).run


builtin_kernel("matmul_integer", Kernel("cpu", ("cpu",), _bind))
