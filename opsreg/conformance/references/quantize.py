"""References for linear quantization to integer codes, and for the products of such codes."""

from typing import Any

import numpy as np

from opsreg.conformance.references.table import Options, reference
from opsreg.conformance.references.windows import conv, per_channel
from opsreg.core.dtypes import FLOATS, INTEGERS, Array, DType
from opsreg.core.spec import TensorSpec


def _spread(values: Array, x: Array, axis: int, block_size: int) -> Any:
    """A scale or a zero point, for each element of x."""
    if values is None:
        return 0
    if values.size == 1 and values.ndim <= 1:
        return values.reshape(())
    if block_size:
        return values.take(np.arange(x.shape[axis]) // block_size, axis)
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _codes(values: Array, zero_point: Any, dtype: DType) -> Array:
    if dtype not in INTEGERS:
        raise NotImplementedError
    limits = np.iinfo(dtype)
    return np.nan_to_num(np.rint(values) + zero_point).clip(limits.min, limits.max)


@reference(native=True)
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array,
    *,
    axis: int,
    block_size: int,
    precision: DType | None,
    like: TensorSpec,
) -> Array:
    if scale.dtype not in FLOATS:
        raise NotImplementedError
    x, scale = (each.astype(scale.dtype if precision is None else precision) for each in (x, scale))
    quotient = (x / _spread(scale, x, axis, block_size)).astype(np.float64)
    return _codes(quotient, _spread(zero_point, x, axis, block_size), like.dtype)


@reference()
def dequantize_linear(
    x: Array, scale: Array, zero_point: Array, *, axis: int, block_size: int
) -> Array:
    zero = None if zero_point is None else zero_point.astype(np.float64)
    scale, zero = (_spread(each, x, axis, block_size) for each in (scale, zero))
    return (x.astype(np.float64) - zero) * scale


def _centred(codes: Array, zero_point: Any) -> Array:
    """In float64, which holds the sums of products of bytes exactly."""
    return codes.astype(np.float64) - (0 if zero_point is None else zero_point)


def _for_rows(values: Array) -> Any:
    if values is None or values.size == 1:
        return values if values is None else values.reshape(())
    return values[:, None] if values.ndim == 1 else values


def _for_columns(values: Array) -> Any:
    return values.reshape(()) if values is not None and values.size == 1 else values


@reference(exact=True)
def matmul_integer(x: Array, y: Array, x_zero_point: Array, y_zero_point: Array) -> Array:
    z = _centred(x, _for_rows(x_zero_point)) @ _centred(y, _for_columns(y_zero_point))
    return z.astype(np.int64)


@reference()
def quantized_matmul(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    y: Array,
    y_scale: Array,
    y_zero_point: Array,
    z_scale: Array,
    z_zero_point: Array,
) -> Array:
    x = _centred(x, _for_rows(x_zero_point)) * _for_rows(x_scale)
    y = _centred(y, _for_columns(y_zero_point)) * _for_columns(y_scale)
    return _codes(x @ y / z_scale.item(), z_zero_point.item(), z_zero_point.dtype)


@reference(exact=True)
def conv_integer(
    x: Array, weights: Array, x_zero_point: Array, weights_zero_point: Array, *, options: Options
) -> Array:
    x = _centred(x, _for_columns(x_zero_point))
    weights = _centred(weights, _spread(weights_zero_point, weights, axis=0, block_size=0))
    return conv(x, weights, None, options=options).astype(np.int64)


@reference()
def quantized_conv(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    weights: Array,
    weights_scale: Array,
    weights_zero_point: Array,
    z_scale: Array,
    z_zero_point: Array,
    bias: Array,
    *,
    options: Options,
) -> Array:
    z = conv_integer(x, weights, x_zero_point, weights_zero_point, options=options)
    z = z if bias is None else z + per_channel(bias, z)
    z = z * per_channel(weights_scale.ravel(), z) * x_scale.item()
    return _codes(z / z_scale.item(), z_zero_point.item(), z_zero_point.dtype)
