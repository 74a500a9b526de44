"""Quantization that stays in floats. Each step is rounded, as in TensorFlow."""

from typing import Any

from opsreg.core.dtypes import Array, compute_dtype
from opsreg.core.errors import Mismatch

from ..support import portable, sum_to_shape


def _grid(xp: Any, x: Array, low: Array, high: Array, bits: int, narrow: bool) -> tuple[Array, ...]:
    """x widened, the lowest and highest levels, and the step."""
    x, low, high = (each.astype(compute_dtype(x.dtype), copy=False) for each in (x, low, high))
    if not (low < high).all():
        raise Mismatch("low, high", "bounds with low < high", "others")
    first, last = int(narrow), 2**bits - 1
    step = (high - low) / (last - first)
    zero = xp.clip(xp.floor(first - low / step + 0.5), first, last)
    return x, (first - zero) * step, (last - zero) * step, step


@portable()
def fake_quantize(xp: Any, x: Array, low: Array, high: Array, **levels: Any) -> Array:
    x, lowest, highest, step = _grid(xp, x, low, high, **levels)
    return (
        xp.floor((xp.minimum(xp.maximum(x, lowest), highest) - lowest) / step + 0.5) * step + lowest
    )


@portable()
def fake_quantize_grad(
    xp: Any, x: Array, low: Array, high: Array, g: Array, **levels: Any
) -> tuple[Array, ...]:
    x, lowest, highest, _ = _grid(xp, x, low, high, **levels)
    below, above = x < lowest, x > highest
    to_bounds = (sum_to_shape(xp.where(side, g, 0), low.shape) for side in (below, above))
    return xp.where(below | above, 0, g), *to_bounds
