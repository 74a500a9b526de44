"""The matrix product, on the BLAS or cuBLAS."""

from collections.abc import Sequence
from math import prod
from typing import Any

from opsreg.core.dtypes import Array, compute_dtype

from ..support import portable, widened


def _transposed(x: Array, flag: bool = True) -> Array:
    return x.swapaxes(-1, -2) if flag and x.ndim > 1 else x


def in_one_dtype(*arrays: Array | None) -> list[Array]:
    """The factors of a product, in the dtype that it is computed in."""
    dtype = compute_dtype(*(array.dtype for array in arrays if array is not None))
    return [None if array is None else array.astype(dtype, copy=False) for array in arrays]


def _product(xp: Any, x: Array, y: Array, alpha: float) -> Array:
    x, y = in_one_dtype(x, y)
    if x.ndim > 2 and y.ndim == 2 and x.size and x.flags.c_contiguous:
        # One large product is much quicker than a stack of small ones.
        z = xp.matmul(x.reshape(-1, x.shape[-1]), y).reshape(*x.shape[:-1], y.shape[1])
    else:
        z = xp.matmul(x, y)
    if alpha != 1:
        z *= alpha
    return z


@portable()
def matmul(
    xp: Any,
    x: Array,
    y: Array,
    *,
    transpose_x: bool,
    transpose_y: bool,
    transpose_z: bool,
    alpha: float,
    beta: float,
    previous: Array | None,
) -> Array:
    z = _product(xp, _transposed(x, transpose_x), _transposed(y, transpose_y), alpha)
    z = _transposed(z, transpose_z and x.ndim > 1 and y.ndim > 1)
    return z if beta == 0 else z + beta * widened(previous)


@portable()
def wrapping_matmul(xp: Any, x: Array, y: Array, *, transpose_x: bool, transpose_y: bool) -> Array:
    return _product(xp, _transposed(x, transpose_x), _transposed(y, transpose_y), 1)


def _summed_product(xp: Any, a: Array, b: Array, batch: Sequence[int], alpha: float) -> Array:
    """The products of two stacks, summed over the axes that a stack of shape `batch` lacks.

    Those axes join the inner one, so that there is no matrix for each item of the sum.
    """
    rank = max(a.ndim, b.ndim) - 2
    a, b = (each.reshape((1,) * (rank + 2 - each.ndim) + each.shape) for each in (a, b))
    sizes = (1,) * (rank - len(batch)) + tuple(batch)
    summed = [axis for axis in range(rank) if sizes[axis] == 1]
    kept = [axis for axis in range(rank) if sizes[axis] != 1]

    def stacked(x: Array) -> Array:
        depth = prod(x.shape[axis] for axis in (*summed, rank))
        shape = (*(x.shape[axis] for axis in kept), depth, x.shape[-1])
        return x.transpose(*kept, *summed, rank, rank + 1).reshape(shape)

    return _product(xp, _transposed(stacked(_transposed(a))), stacked(b), alpha)


@portable()
def matmul_bp(
    xp: Any,
    x: Array,
    y: Array,
    g: Array,
    *,
    transpose_x: bool,
    transpose_y: bool,
    transpose_z: bool,
    alpha: float,
    beta: float,
) -> tuple[Array, Array]:
    # A vector is a matrix of one row on the left, and of one column on the right.
    a = _transposed(x, transpose_x) if x.ndim > 1 else x[None, :]
    b = _transposed(y, transpose_y) if y.ndim > 1 else y[:, None]
    g = _transposed(g, transpose_z and x.ndim > 1 and y.ndim > 1)
    g = g if y.ndim > 1 else g[..., None]
    g = g if x.ndim > 1 else g[..., None, :]

    def gradient(of: Array, left: Array, right: Array, is_transposed: bool) -> Array:
        """Swapping the factors makes a transposed gradient in C order, with no copy."""
        if is_transposed:
            left, right = _transposed(right), _transposed(left)
        return _summed_product(xp, left, right, of.shape[:-2], alpha).reshape(of.shape)

    return gradient(x, g, _transposed(b), transpose_x), gradient(y, _transposed(a), g, transpose_y)
