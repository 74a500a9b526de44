"""Products of 8-bit codes. A CPU uses the float BLAS, which is exact while no sum passes 2**24."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opsreg.catalogue.nn.windows import Sliding
from opsreg.core.dtypes import FLOAT32, FLOAT64, Array, DType
from opsreg.formula import Expr, cast, clip, rint

from ..conversion import decoded
from ..fused import fused
from ..linalg.products import product
from ..nn.convolution import filters_of, is_direct, matrices, on_gpu, pieces_for, unfolded
from ..nn.windows import counts_of
from ..support import portable
from .quantization import saturated_codes

_INT32 = np.dtype(np.int32)
_EXACT = 2**24
"""float32 holds every integer up to this."""
_TILE = {"numpy": 2**21, "cupy": 2**28}
"""How many elements a product may have in its factors and its result."""

Arrays: TypeAlias = Sequence[Array]


def _centred(xp: Any, codes: Array, zero_point: Array | None) -> Array:
    values = decoded(xp, codes).astype(FLOAT32)
    if zero_point is not None and (xp is not np or zero_point.any()):
        values -= decoded(xp, zero_point).astype(FLOAT32)
    return values


def _largest_magnitude(xp: Any, codes: Array, zero_point: Array | None) -> int:
    """How far from its zero point a code can be. A GPU is not made to wait for a closer bound."""
    limits = np.iinfo(codes.dtype)
    if zero_point is None or zero_point.size == 0:
        return int(max(-limits.min, limits.max))
    if xp is not np:
        return 255
    return int(max(int(zero_point.max()) - limits.min, limits.max - int(zero_point.min())))


def _per_row(parameter: Array | None) -> Array:
    return parameter[:, None] if parameter is not None and parameter.ndim == 1 else parameter


def _sums(xp: Any, x: Array, x_zero: Array | None, y: Array, y_zero: Array | None) -> Array:
    """The product of two matrices. Integer sums are done in exact pieces."""
    are_integers = x.dtype.kind in "iu" and y.dtype.kind in "iu"
    if xp is not np and are_integers and x.size and y.size:
        from ...cuda.integer_product import integer_product

        return integer_product(x, x_zero, y, y_zero)
    a, b = _centred(xp, x, x_zero), _centred(xp, y, y_zero)
    if not are_integers:
        return product(xp, a.astype(FLOAT64), b.astype(FLOAT64))
    step = _EXACT // (_largest_magnitude(xp, x, x_zero) * _largest_magnitude(xp, y, y_zero))
    sums = product(xp, a[..., :step], b[..., :step, :]).astype(np.int32)
    for start in range(step, a.shape[-1], step):
        piece = slice(start, start + step)
        sums += product(xp, a[..., piece], b[..., piece, :]).astype(np.int32)
    return sums


def _part(array: Array | None, axis: int, span: slice) -> Array:
    """A span of an axis counted from the end, unless the array is absent or broadcasts along it."""
    if array is None or array.ndim < -axis or array.shape[axis] == 1:
        return array
    return array[(..., span, *[slice(None)] * (-axis - 1))]


def _in_tiles(xp: Any, multiply: Callable[..., Array], rows: Arrays, columns: Arrays) -> Array:
    """`multiply(xp, *rows, *columns)`, each of which is an operand and then its parameters."""
    x, y = rows[0], columns[0]
    if x.ndim == 1:
        return _in_tiles(xp, multiply, [x[None, :], *rows[1:]], columns).squeeze(-1 - (y.ndim > 1))
    if y.ndim == 1:
        return _in_tiles(xp, multiply, rows, [y[:, None], *columns[1:]]).squeeze(-1)
    shape = (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    if x.size + y.size + math.prod(shape) <= _TILE[xp.__name__] or math.prod(shape) < 2:
        return multiply(xp, *rows, *columns)
    axis = shape.index(max(shape)) - len(shape)
    parts = [
        _in_tiles(
            xp,
            multiply,
            rows if axis == -1 else [_part(each, axis, span) for each in rows],
            columns if axis == -2 else [_part(each, axis, span) for each in columns],
        )
        for span in (slice(shape[axis] // 2), slice(shape[axis] // 2, None))
    ]
    bits = [part.view(f"u{part.itemsize}") for part in parts]  # CuPy cannot copy float8
    return xp.concatenate(bits, axis).view(parts[0].dtype)


@fused
def _rescale(
    sums: Expr, scales: list[Expr], zero_point: Expr | None, *, dtype: DType
) -> list[Expr]:
    """Integer codes, or without a zero point the steps from it."""
    x_scale, y_scale, z_scale = (cast(scale, FLOAT64) for scale in scales)
    steps = sums * (x_scale * y_scale) / z_scale
    if zero_point is None:
        return [steps]
    return [clip(rint(steps) + zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max)]


def _requantized(xp: Any, sums: Array, *scales: Array, zero_point: Array) -> Array:
    scales, zero_point = (*scales[:2], scales[2].reshape(())), zero_point.reshape(())
    is_integer = zero_point.dtype.kind in "iu"
    z = xp.empty(sums.shape, zero_point.dtype if is_integer else FLOAT64)
    _rescale(sums, scales, zero_point if is_integer else None, out=[z], dtype=z.dtype)
    return z if is_integer else saturated_codes(xp, z, decoded(xp, zero_point), zero_point.dtype)


@portable()
def matmul_integer(
    xp: Any, x: Array, y: Array, x_zero: Array | None, y_zero: Array | None
) -> Array:
    return _in_tiles(xp, _sums, [x, _per_row(x_zero)], [y, y_zero])


@portable()
def quantized_matmul(xp: Any, *inputs: Array) -> Array:
    x, x_scale, x_zero, y, y_scale, y_zero, z_scale, z_zero = inputs

    def multiply(xp: Any, *tile: Array) -> Array:
        x, x_scale, x_zero, y, y_scale, y_zero = tile
        sums = _sums(xp, x, x_zero, y, y_zero)
        return _requantized(xp, sums, x_scale, y_scale, z_scale, zero_point=z_zero)

    return _in_tiles(xp, multiply, [x, _per_row(x_scale), _per_row(x_zero)], [y, y_scale, y_zero])


def _leading(parameter: Array | None, rank: int) -> Array:
    """A number or a vector, along the first of `rank` axes."""
    return None if parameter is None else parameter.reshape(parameter.size, *[1] * (rank - 1))


def _convolved(
    xp: Any,
    image: Arrays,
    kernel: Arrays,
    finish: Callable[[Array], Array],
    dtype: DType,
    *,
    group: int,
    **sliding: Any,
) -> Array:
    """`finish` of the int32 sums, a piece at a time. An operand comes with its zero point."""
    (x, x_zero), (weights, zero) = image, kernel
    windows = Sliding(**sliding).over(x.shape[2:], weights.shape[2:])
    if is_direct(xp, x, weights.shape, group):
        extras = None, x_zero, zero
        return finish(on_gpu("correlate", x, weights, *extras, windows=windows, dtype=_INT32))
    if zero is not None:
        zero = zero.reshape(()) if zero.size == 1 else zero.reshape(group, len(weights) // group, 1)
    z = xp.empty((len(x), len(weights), *counts_of(windows)), dtype)
    every_sum = xp.broadcast_to(xp.empty((), _INT32), z.shape)
    for piece in pieces_for(xp, x, every_sum, windows, itemsize=2):  # taps are copied once more
        taps = matrices(unfolded(xp, x[piece.image], piece.windows, x_zero), group, len(windows))
        sums = _sums(xp, filters_of(weights, group), zero, taps, x_zero)
        results = finish(sums.reshape(z[piece.results].shape))
        if results.size == z.size:
            return results
        z[piece.results] = results
    return z


@portable()
def conv_integer(
    xp: Any, x: Array, weights: Array, x_zero: Array | None, zero: Array | None, **attributes: Any
) -> Array:
    return _convolved(xp, (x, x_zero), (weights, zero), xp.asarray, _INT32, **attributes)


@portable()
def quantized_conv(xp: Any, *inputs: Array, **attributes: Any) -> Array:
    x, x_scale, x_zero, weights, scale, zero, z_scale, z_zero, bias = inputs

    def codes(sums: Array) -> Array:
        if bias is not None:
            sums += _leading(bias, x.ndim - 1)
        scales = (x_scale, _leading(scale, x.ndim - 1), z_scale)
        return _requantized(xp, sums, *scales, zero_point=z_zero)

    return _convolved(xp, (x, x_zero), (weights, zero), codes, z_zero.dtype, **attributes)
