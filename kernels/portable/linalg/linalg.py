"""The matrix product, with its transposes and vectors."""

from typing import Any

from opsreg.core.dtypes import Array, compute_dtype

from ..support import portable
from .products import as_factors, product


@portable("matmul", "wrapping_matmul")
def matmul(
    xp: Any,
    x: Array,
    y: Array,
    *,
    transpose_x: bool,
    transpose_y: bool,
    transpose_z: bool = False,
    alpha: float = 1,
    beta: float = 0,
    previous: Array = None,
) -> Array:
    x, y = as_factors(xp, x, y)
    a = x[None] if x.ndim == 1 else x.swapaxes(-1, -2) if transpose_x else x
    b = y[:, None] if y.ndim == 1 else y.swapaxes(-1, -2) if transpose_y else y
    lost = tuple(axis for axis, each in ((-2, x), (-1, y)) if each.ndim == 1)
    is_turned = transpose_z and not lost
    if beta == 0:
        z = product(xp, a, b, alpha=alpha)
        return z.swapaxes(-1, -2) if is_turned else z.squeeze(lost) if lost else z
    z = previous.astype(compute_dtype(x.dtype))
    z *= beta
    target = z.swapaxes(-1, -2) if is_turned else xp.expand_dims(z, lost)
    product(xp, a, b, target, alpha=alpha, add=True)
    return z
