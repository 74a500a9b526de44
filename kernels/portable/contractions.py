"""Einsum, products with chosen matrices, and determinants."""

from typing import Any

from opsreg.core.dtypes import INT64, Array, compute_dtype
from opsreg.core.errors import Mismatch

from .linalg import in_one_dtype
from .support import in_float64, portable


@portable()
def einsum(xp: Any, *xs: Array, equation: str) -> Array:
    if len(xs) == 1 and compute_dtype(xs[0].dtype).kind == "f":
        # With no product for the BLAS to block, a sum would run term by term.
        return xp.einsum(equation.replace(" ", ""), in_float64(xs[0]))
    return xp.einsum(equation.replace(" ", ""), *in_one_dtype(*xs), optimize="greedy")


@portable()
def grouped_matmul(
    xp: Any, x: Array, weights: Array, groups: Array, bias: Array | None, *, transpose_weights: bool
) -> Array:
    x, weights, bias = in_one_dtype(x, weights, bias)
    matrices = weights.swapaxes(1, 2) if transpose_weights else weights
    choices = groups.astype(INT64).ravel()
    y = xp.empty((len(choices), matrices.shape[2]), x.dtype)
    # One product for each matrix in use, on all the rows that chose it.
    for group in sorted(set(choices.tolist())):
        if not 0 <= group < len(matrices):
            raise Mismatch("groups", f"groups from 0 to {len(matrices) - 1}", group)
        (places,) = xp.nonzero(choices == group)
        products = xp.matmul(x[places // groups.shape[1]], matrices[group])
        y[places] = products if bias is None else products + bias[group]
    return y.reshape(*groups.shape, matrices.shape[2])


@portable()
def matrix_determinant(xp: Any, x: Array) -> Array:
    return xp.linalg.det(in_float64(x))
