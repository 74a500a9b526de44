"""Linear quantization."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT32, FLOAT64, FLOATS, NARROW_FLOATS, Array, DType, compute_dtype

from ..conversion import converted, decoded, integer_limits
from ..support import portable, widened


def _spread(xp: Any, parameter: Array, x: Array, axis: int, block_size: int) -> Array:
    """A scale or zero point, in a shape that broadcasts to x."""
    parameter = decoded(xp, parameter)
    if parameter.size == 1:
        return parameter.reshape(())
    axis %= x.ndim
    if block_size:
        blocks = xp.arange(x.shape[axis]) // min(block_size, x.shape[axis] or 1)
        return parameter.take(blocks, axis=axis)
    return parameter.reshape(parameter.size, *[1] * (x.ndim - axis - 1))


def saturated_codes(
    xp: Any, steps: Array, zero_point: Array | None, dtype: DType, saturate: bool = True
) -> Array:
    """The codes that are `steps` from the zero point. `steps` is a float array, and is used up."""
    steps = xp.asarray(steps)
    if dtype in NARROW_FLOATS:
        if zero_point is not None:  # adding 0 would turn -0 into 0
            steps = xp.where(zero_point == 0, steps, steps + zero_point)
        return converted(xp, steps, dtype, saturate=saturate)
    if dtype.itemsize == 4:
        steps = steps.astype(FLOAT64)
    xp.rint(steps, out=steps)
    if zero_point is not None:
        steps += zero_point.astype(steps.dtype)
    limits = integer_limits(dtype)
    return converted(xp, xp.clip(steps, int(limits.min), int(limits.max), out=steps), dtype)


@portable()
def quantize_linear(
    xp: Any,
    x: Array,
    scale: Array,
    zero_point: Array | None,
    *,
    dtype: DType | None,
    precision: DType | None,
    saturate: bool,
    **granularity: int,
) -> Array:
    if dtype is None:
        dtype = np.dtype(np.uint8) if zero_point is None else zero_point.dtype
    scale = _spread(xp, scale, x, **granularity)
    if zero_point is not None:
        zero_point = _spread(xp, zero_point, x, **granularity)
    if precision is None:
        precision = scale.dtype if scale.dtype in FLOATS else FLOAT64

    def rounded(array: Array) -> Array:
        return widened(converted(xp, array, precision))

    return saturated_codes(xp, rounded(rounded(x) / rounded(scale)), zero_point, dtype, saturate)


@portable()
def dequantize_linear(
    xp: Any,
    x: Array,
    scale: Array,
    zero_point: Array | None,
    *,
    dtype: DType | None,
    **granularity: int,
) -> Array:
    scale = _spread(xp, scale, x, **granularity)
    dtype = scale.dtype if dtype is None else dtype
    wide = FLOAT64 if x.itemsize == 4 else compute_dtype(scale.dtype, dtype)
    y = xp.asarray(decoded(xp, x).astype(wide))
    if zero_point is not None:
        y -= _spread(xp, zero_point, x, **granularity).astype(wide)
    y *= scale.astype(wide)
    return converted(xp, y, dtype)


@portable()
def dynamic_quantize_linear(xp: Any, x: Array) -> tuple[Array, Array, Array]:
    uint8 = np.dtype(np.uint8)
    data = x if x.size else xp.zeros(1, FLOAT32)
    low, high = xp.minimum(data.min(), 0), xp.maximum(data.max(), 0)
    scale = (high - low) / np.float32(255)
    # The span may overflow where its 255th part does not.
    scale = xp.where(xp.isinf(scale), high / np.float32(255) - low / np.float32(255), scale)
    scale = xp.where(scale == 0, np.float32(1), scale)
    zero_point = saturated_codes(xp, -low / scale, None, uint8)
    return saturated_codes(xp, x / scale, zero_point, uint8), scale, zero_point
