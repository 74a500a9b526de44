"""Products of 8-bit codes with one matrix, on the CPU's integer dot-product instructions."""

import math
import platform
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
from llvmlite import binding as llvm

from opsreg.core.dtypes import FLOAT64, Array, DType
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.core.weights import prepared

from ..common.lines import c_ordered, copied_into
from ..portable.conversion import converted
from . import jit
from .blocks import CACHE_LINE_BYTES
from .integer_tiles import (
    BLOCK_ROWS,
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
from .moving import job_for
from .product import even_share, rounded_up

NARROWEST = 8
"""With fewer columns than this, most of a panel would be padding."""
SPARE_BYTES = 2**24
"""How much more than twice a matrix its panels may take."""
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
    job = job_for(emit_panels, (dot,), words, -(-columns // dot.width), b.size // 4)
    job.run((np.ascontiguousarray(b), panels))
    return panels


@cache
def _packer(dot: Dot) -> Callable[[Array], Array]:
    """One function for each layout, since a weight's panels are kept under their function."""
    return partial(_in_panels, dot)


def _by_row(parameter: Array, x: Array) -> Array:
    """A parameter of x, as a dense array with a number for every row."""
    dense = np.empty((*x.shape[:-1], 1), parameter.dtype)
    if parameter.size == 1:
        parameter = parameter.reshape(())
    dense[...] = parameter[:, None] if parameter.ndim == 1 else parameter
    return dense


def _by_column(parameter: Array, y: Array) -> Array:
    dense = np.empty(y.shape[1], parameter.dtype)
    dense[...] = parameter.reshape(-1)
    return dense


class _Product:
    def __init__(self, x: TensorSpec, y: TensorSpec, z: TensorSpec, dot: Dot) -> None:
        self._shape, self._dtype = sizes_of(z), z.dtype
        depth, columns = sizes_of(y)
        rows, steps = math.prod(self._shape[:-1]), dot.steps(depth)
        self._pack, self._packed_shape = _packer(dot), (rows, ROW_HEADER + steps)
        row_words = depth, steps, _shift(x.dtype, np.uint8)
        self._pack_rows = job_for(emit_rows, (dot,), row_words, rows, rows * depth // 4)
        block_rows = rounded_up(even_share(rows, BLOCK_ROWS), TILE_HEIGHTS[0])
        units = -(-rows // block_rows) * -(-columns // dot.width)
        words = rows, columns, steps, block_rows, _shift(y.dtype, np.int8)
        # However few the rows, the whole of y has to be read.
        work = max(rows, TILE_HEIGHTS[0]) * columns * max(1, depth // PRODUCTS_PER_ELEMENT)
        self._multiply = job_for(emit_product, (dot, z.dtype), words, units, work)

    def sums(
        self, inputs: Sequence[Array], outs: Sequence[Array] | None, *scales: Array
    ) -> tuple[Array, ...]:
        x, y, x_zero, y_zero = inputs
        x_zeros = _by_row(np.zeros((), x.dtype) if x_zero is None else x_zero, x)
        y_zeros = _by_column(np.zeros((), y.dtype) if y_zero is None else y_zero, y)
        panels = prepared(y, self._pack)
        if panels is None:
            panels = self._pack(y)
        packed = np.empty(self._packed_shape, _INT32)
        self._pack_rows.run((np.ascontiguousarray(x), x_zeros, packed))
        out = outs[0] if outs else None
        z = c_ordered(np, out, self._shape, self._dtype)
        self._multiply.run((packed, panels, y_zeros, z, *scales))
        return (copied_into(z, out),)

    def codes(self, inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        x, x_scale, x_zero, y, y_scale, y_zero, z_scale, z_zero = inputs
        x_scale, y_scale, z_scale = (converted(np, s, FLOAT64) for s in (x_scale, y_scale, z_scale))
        own = np.array([z_scale.item(), z_zero.item()], FLOAT64)
        scales = _by_row(x_scale, x), _by_column(y_scale, y), own
        return self.sums((x, y, x_zero, y_zero), outs, *scales)


def _product(call: Call) -> _Product | None:
    x, y, z = call.arguments["x"], call.arguments["y"], call.outputs[0]
    are_integers = all(spec.dtype.kind in "iu" for spec in (x, y, z))
    if not (are_integers and y.rank == 2 and x.size and y.size and jit.host_is_supported()):
        return None
    dot, (depth, columns) = host_dot(), sizes_of(y)
    if columns < NARROWEST or _packed_bytes(dot, depth, columns) > 2 * y.size + SPARE_BYTES:
        return None
    return _Product(x, y, z, dot)


def _bind_sums(call: Call, device: Device) -> Runner | None:
    product = _product(call)
    return product.sums if product else None


def _bind_codes(call: Call, device: Device) -> Runner | None:
    product = _product(call)
    return product.codes if product else None


builtin_kernel("matmul_integer", Kernel("cpu", ("cpu",), _bind_sums))
builtin_kernel("quantized_matmul", Kernel("cpu", ("cpu",), _bind_codes))
