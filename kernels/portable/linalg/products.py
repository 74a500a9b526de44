"""The matrix product that other kernels stand on: the BLAS for NumPy, and cuBLAS for CuPy."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOATS, Array, DType, compute_dtype, finfo, name_of, promote
from opsreg.formula import Expr, cast, clip


def factor_dtype(xp: Any, *dtypes: DType) -> DType:
    """What the factors of a product are held in. A GPU multiplies 16-bit floats as they are."""
    dtype = promote(*dtypes)
    if xp is np or (name_of(dtype) == "bfloat16" and int(xp.cuda.Device().compute_capability) < 80):
        return compute_dtype(dtype)
    return dtype


def as_factors(xp: Any, *arrays: Array | None) -> list[Array]:
    dtype = factor_dtype(xp, *(x.dtype for x in arrays if x is not None))
    return [None if x is None else x.astype(dtype, copy=False) for x in arrays]


def split(x: Expr, factor: DType) -> list[Expr]:
    """Parts that add up to x, so that a factor is not rounded: two halves in 16 bits, or else x.

    The first falls short, so that both have the sign of x, and so do their products with infinity.
    """
    if factor.itemsize > 2:
        return [x]
    largest, eps = float(finfo(factor).max), float(finfo(factor).eps)
    high = cast(clip(x * (1 - eps), -largest, largest), factor)
    return [high, x - high]


def part_count(factor: DType) -> int:
    """How many `split` gives."""
    return 1 if factor.itemsize > 2 else 2


def product(
    xp: Any, a: Array, b: Array, out: Array | None = None, *, alpha: float = 1, add: bool = False
) -> Array:
    """alpha * a @ b, for stacks of matrices as `as_factors` gives them. `add` adds it to out.

    16-bit floats are summed in float32, which `out` may be in too.
    """
    if xp is np or a.dtype not in FLOATS or not (a.size and b.size and alpha):
        return _plain_product(xp, a, b, out, alpha, add)
    from ...cuda.blas import gemm

    if out is None:
        out, add = xp.empty(product_shape(a, b), a.dtype), False
    gemm(a, b, out, alpha, float(add))
    return out


def product_shape(a: Array, b: Array) -> tuple[int, ...]:
    batch = a.shape[:-2] if b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return (*batch, a.shape[-2], b.shape[-1])


def _plain_product(xp: Any, a: Array, b: Array, out: Array, alpha: float, add: bool) -> Array:
    if not (a.size and b.size):
        z = xp.zeros(product_shape(a, b), a.dtype)
    elif xp is not np and a.dtype in FLOATS:  # at an alpha of 0, cuBLAS would not look for NaN
        z = product(xp, a, b, xp.empty(product_shape(a, b), compute_dtype(a.dtype)))
    elif xp is np and out is not None and not add and alpha == 1 and a.ndim == b.ndim:
        return np.matmul(a, b, out=out)
    elif a.ndim > 2 and b.ndim == 2 and a.flags.c_contiguous:
        # One large product is much quicker than a stack of small ones.
        z = xp.matmul(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    else:
        z = xp.matmul(a, b)
    if alpha != 1:
        z *= alpha
    if out is None:
        return z
    if add:
        out += z
    else:
        out[...] = z
    return out
