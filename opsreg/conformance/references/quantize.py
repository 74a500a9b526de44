"""References for linear quantization to integer codes, and for the products of such codes."""

from typing import Any

import numpy as np

from opsreg.conformance.references.table import Options, reference
from opsreg.conformance.references.windows import conv
from opsreg.core.dtypes import FLOATS, INTEGERS, Array, DType
from opsreg.core.spec import TensorSpec


def _spread(values: Array, x: Array, axis: int, block_size: int) -> Any:
    """A scale or a zero point, for each element of x."""
    if values is None:
        return 0
    if values.size == 1:
        return values.reshape(())
    if block_size:
        return values.take(np.arange(x.shape[axis]) // block_size, axis)
    if values.ndim > 1:  # for each row or column of each matrix
        return values
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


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
    if scale.dtype not in FLOATS or like.dtype not in INTEGERS:
        raise NotImplementedError
    x, scale = (each.astype(scale.dtype if precision is None else precision) for each in (x, scale))
    quotient = (x / _spread(scale, x, axis, block_size)).astype(np.float64)
    codes = np.rint(quotient) + _spread(zero_point, x, axis, block_size)
    return np.nan_to_num(codes).clip(np.iinfo(like.dtype).min, np.iinfo(like.dtype).max)


@reference()
def dequantize_linear(
    x: Array, scale: Array, zero_point: Array, *, axis: int, block_size: int
) -> Array:
    return _centred(x, zero_point, axis, block_size) * _spread(scale, x, axis, block_size)


def _centred(codes: Array, zero_point: Array, axis: int, block_size: int = 0) -> Array:
    """In float64, which holds the sums of products of bytes exactly."""
    zero = np.asarray(_spread(zero_point, codes, axis, block_size))
    return codes.astype(np.float64) - zero.astype(np.float64)


@reference(exact=True)
def matmul_integer(x: Array, y: Array, x_zero_point: Array, y_zero_point: Array) -> Array:
    z = _centred(x, x_zero_point, axis=-2) @ _centred(y, y_zero_point, axis=-1)
    return z.astype(np.int64)


@reference(exact=True)
def conv_integer(
    x: Array, weights: Array, x_zero_point: Array, weights_zero_point: Array, *, options: Options
) -> Array:
    x, weights = _centred(x, x_zero_point, axis=1), _centred(weights, weights_zero_point, axis=0)
    return conv(x, weights, None, options=options).astype(np.int64)
