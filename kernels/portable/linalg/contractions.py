"""Einsum, products with chosen matrices, and determinants."""

from typing import Any

from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch

from ..support import in_float64, portable
from .linalg import in_one_dtype


@portable()
def einsum(xp: Any, *xs: Array, equation: str) -> Array:
    equation = equation.replace(" ", "")
    terms, arrow, output = equation.partition("->")
    operands = in_one_dtype(*xs)
    # A label that occurs once is summed term by term, with no product for the BLAS to block.
    summed_alone = any(terms.count(label) == 1 for label in set(terms) - set(output + ","))
    if arrow and summed_alone and operands[0].dtype.kind == "f":
        operands = [in_float64(x) for x in operands]
    return xp.einsum(equation, *operands, optimize="greedy")


@portable()
def grouped_matmul(
    xp: Any, x: Array, weights: Array, groups: Array, bias: Array | None, *, transpose_weights: bool
) -> Array:
    x, weights, bias = in_one_dtype(x, weights, bias)
    matrices = weights.swapaxes(1, 2) if transpose_weights else weights
    choices = groups.ravel()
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
