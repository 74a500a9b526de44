"""Products of 8-bit codes on the float BLAS, which is exact while no sum passes 2**24."""

import math
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT32, FLOAT64, Array

from ..conversion import converted, decoded
from ..nn.convolution import conv
from ..support import portable
from .quantization import saturated_codes

_EXACT = 2**24
"""float32 holds every integer up to this."""


def _centred(xp: Any, codes: Array, zero_point: Array | None) -> Array:
    values = decoded(xp, codes).astype(FLOAT32)
    if zero_point is not None and (xp is not np or zero_point.any()):
        values -= decoded(xp, zero_point).astype(FLOAT32)
    return values


def _reach(xp: Any, codes: Array, zero_point: Array | None) -> int:
    """How far from its zero point a code can be. A GPU is not made to wait for a closer bound."""
    limits = np.iinfo(codes.dtype)
    if zero_point is None or zero_point.size == 0:
        return int(max(-limits.min, limits.max))
    if xp is not np:
        return 255
    return int(max(int(zero_point.max()) - limits.min, limits.max - int(zero_point.min())))


def _product(xp: Any, x: Array, y: Array) -> Array:
    if y.ndim > 2:
        return xp.matmul(x, y)
    # One large product is much quicker than a stack of small ones.
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return xp.matmul(rows, y).reshape(*x.shape[:-1], y.shape[-1])


def _per_row(parameter: Array | None) -> Array:
    return parameter[:, None] if parameter is not None and parameter.ndim == 1 else parameter


def _sums(xp: Any, x: Array, y: Array, x_zero: Array | None, y_zero: Array | None) -> Array:
    """The product, with vectors taken as matrices. Integer sums are done in exact pieces."""
    x, y = x[None, :] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y
    a, b = _centred(xp, x, _per_row(x_zero)), _centred(xp, y, y_zero)
    if x.dtype.kind not in "iu" or y.dtype.kind not in "iu":
        return _product(xp, a.astype(FLOAT64), b.astype(FLOAT64))
    step = _EXACT // (_reach(xp, x, x_zero) * _reach(xp, y, y_zero))
    sums = _product(xp, a[..., :step], b[..., :step, :]).astype(np.int32)
    for start in range(step, a.shape[-1], step):
        piece = slice(start, start + step)
        sums += _product(xp, a[..., piece], b[..., piece, :]).astype(np.int32)
    return sums


def _without_vector_axes(z: Array, x: Array, y: Array) -> Array:
    return z.squeeze((-2,) * (x.ndim == 1) + (-1,) * (y.ndim == 1))


def _requantized(xp: Any, sums: Array, *scales: Array, zero_point: Array) -> Array:
    x_scale, y_scale, z_scale = (converted(xp, scale, FLOAT64) for scale in scales)
    steps = sums * (x_scale * y_scale)
    steps /= z_scale.reshape(())
    return saturated_codes(xp, steps, decoded(xp, zero_point).reshape(()), zero_point.dtype)


@portable()
def matmul_integer(
    xp: Any, x: Array, y: Array, x_zero: Array | None, y_zero: Array | None
) -> Array:
    return _without_vector_axes(_sums(xp, x, y, x_zero, y_zero), x, y)


@portable()
def quantized_matmul(xp: Any, *inputs: Array) -> Array:
    x, x_scale, x_zero, y, y_scale, y_zero, z_scale, z_zero = inputs
    sums = _sums(xp, x, y, x_zero, y_zero)
    z = _requantized(xp, sums, _per_row(x_scale), y_scale, z_scale, zero_point=z_zero)
    return _without_vector_axes(z, x, y)


def _leading(parameter: Array | None, rank: int) -> Array:
    """A number or a vector, along the first of `rank` axes."""
    return None if parameter is None else parameter.reshape(parameter.size, *[1] * (rank - 1))


@portable()
def conv_integer(
    xp: Any, x: Array, weights: Array, x_zero: Array | None, zero: Array | None, **attributes: Any
) -> Array:
    image, filters = _centred(xp, x, x_zero), _centred(xp, weights, _leading(zero, x.ndim))
    heaviest = math.prod(weights.shape[1:]) * _reach(xp, weights, zero)
    allowed = _EXACT // _reach(xp, x, x_zero)
    if heaviest > allowed and xp is np:  # trained weights are far lighter than the worst
        heaviest = abs(filters).sum(axis=tuple(range(1, x.ndim))).max(initial=0)
    if heaviest <= allowed:
        return conv(xp, image, filters, None, **attributes).astype(np.int32)
    sums = conv(xp, image.astype(FLOAT64), filters.astype(FLOAT64), None, **attributes)
    return sums.astype(np.int64).astype(np.int32)


@portable()
def quantized_conv(xp: Any, *inputs: Array, **attributes: Any) -> Array:
    x, x_scale, x_zero, weights, scale, zero, z_scale, z_zero, bias = inputs
    sums = conv_integer(xp, x, weights, x_zero, zero, **attributes)
    if bias is not None:
        sums += _leading(bias, x.ndim - 1)
    return _requantized(xp, sums, x_scale, _leading(scale, x.ndim - 1), z_scale, zero_point=z_zero)
