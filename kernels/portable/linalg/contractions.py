"""Einsum, products with chosen matrices, and determinants."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array, compute_dtype

from ..pieces import fitting, pieces
from ..support import checked_on_host, in_float64, portable, widened
from .batches import by_pieces
from .einsum import contracted, labelled
from .products import as_factors, product


@portable()
def einsum(xp: Any, *xs: Array, equation: str) -> Array:
    factors = as_factors(xp, *xs)
    # Only a lone product may be in 16 bits, since one on the way would be rounded.
    operands = factors if len(xs) == 2 else list(map(widened, factors))
    terms, output = labelled(xp, operands, equation)
    return contracted(xp, terms, output, lambda a, b: product(xp, *as_factors(xp, a, b)))


def _by_group(xp: Any, groups: Array, matrices: Array) -> Iterator[tuple[int, Array, Array]]:
    """Each matrix in use, the flat places in `groups` that chose it, and their rows of x."""
    counts = np.bincount(checked_on_host(xp, "groups", groups, len(matrices) - 1).ravel())
    places = xp.argsort(groups.ravel(), kind="stable")
    rows, starts = places // max(1, groups.shape[1]), counts.cumsum() - counts
    for group in np.flatnonzero(counts).tolist():
        for some in pieces(counts[group], fitting(xp, max(matrices.shape[1:]) // 4)):
            run = slice(starts[group] + some.start, starts[group] + some.stop)
            yield group, places[run], rows[run]


@portable()
def grouped_matmul(
    xp: Any, x: Array, weights: Array, groups: Array, bias: Array | None, *, transpose_weights: bool
) -> Array:
    x, weights, bias = as_factors(xp, x, weights, bias)
    matrices = weights.swapaxes(1, 2) if transpose_weights else weights
    y = xp.empty((groups.size, matrices.shape[2]), x.dtype)
    for group, places, rows in _by_group(xp, groups, matrices):
        start = None if bias is None else xp.tile(bias[group], (len(rows), 1))
        y[places] = product(xp, x[rows], matrices[group], start, add=True)
    return y.reshape(*groups.shape, matrices.shape[2])


@portable()
def grouped_matmul_bp(
    xp: Any,
    x: Array,
    weights: Array,
    groups: Array,
    bias: Array | None,
    g: Array,
    *,
    transpose_weights: bool,
) -> tuple[Array, ...]:
    x, weights, g = as_factors(xp, x, weights, g.reshape(groups.size, g.shape[2]))
    dx, dweights = (xp.zeros(each.shape, compute_dtype(x.dtype)) for each in (x, weights))
    matrices, dmatrices = (
        w.swapaxes(1, 2) if transpose_weights else w for w in (weights, dweights)
    )
    dbias = xp.zeros((len(weights), g.shape[1]), np.float64)
    for group, places, rows in _by_group(xp, groups, matrices):
        d = g[places]
        terms = product(xp, d, matrices[group].T, xp.empty((len(d), x.shape[1]), dx.dtype))
        if xp is np and np.diff(rows).all():  # no row chose the matrix twice
            dx[rows] += terms
        else:
            xp.add.at(dx, rows, terms)
        product(xp, x[rows].T, d, dmatrices[group], add=True)
        if bias is not None:
            dbias[group] += d.sum(axis=0, dtype=np.float64)
    return (dx, dweights) if bias is None else (dx, dweights, dbias)


@by_pieces
def matrix_determinant(xp: Any, x: Array) -> Array:
    return xp.linalg.det(in_float64(x))


@by_pieces
def matrix_determinant_bp(xp: Any, x: Array, g: Array) -> Array:
    if x.size == 0:
        return xp.empty_like(x)
    cofactors = _cofactors(xp, x.reshape(-1, *x.shape[-2:]))
    cofactors *= in_float64(g).reshape(-1, 1, 1)
    return cofactors.reshape(x.shape).astype(x.dtype, order="C")


def _cofactors(xp: Any, x: Array) -> Array:
    cofactors = _cofactors_by_inverse(xp, x.astype(np.float64))
    failed = xp.isfinite(x).all(axis=(1, 2)) & ~xp.isfinite(cofactors).all(axis=(1, 2))
    if failed.all():  # as a large matrix may, which has a piece to itself
        del cofactors
        return _cofactors_by_svd(xp, x)
    if failed.any():
        cofactors[failed] = _cofactors_by_svd(xp, x[failed])
    return cofactors


def _cofactors_by_inverse(xp: Any, x: Array) -> Array:
    """NaN where the determinant is 0 or out of range. It overwrites x."""
    determinants = xp.linalg.det(x)[:, None, None]
    is_regular = xp.isfinite(determinants) & (abs(determinants) >= np.finfo(np.float64).tiny)
    xp.copyto(x, xp.eye(x.shape[1], dtype=bool), where=~is_regular)
    inverses = xp.linalg.inv(x)
    inverses *= xp.where(is_regular, determinants, np.nan)
    return inverses.swapaxes(1, 2)


def _cofactors_by_svd(xp: Any, x: Array) -> Array:
    """Those of a diagonal matrix are the products of its other entries, which needs no inverse."""
    u, values, vt = xp.linalg.svd(in_float64(x))
    u *= xp.sign(xp.linalg.det(u) * xp.linalg.det(vt))[:, None, None]
    is_own = xp.eye(x.shape[1], dtype=bool)
    others = xp.where(is_own, 1, values[:, None]).prod(axis=2)[:, None]
    if xp.isfinite(others).all():
        u *= others
        return xp.matmul(u, vt)
    logs = xp.where(is_own, 0, xp.log(values)[:, None]).sum(axis=2)[:, None]
    others = xp.where(xp.isfinite(others), others, xp.exp(logs))
    # A term that overflows is kept apart, or its zeros would make NaN of the other cofactors.
    is_huge = xp.isinf(others)
    top = xp.maximum(logs.max(axis=2, keepdims=True), 0)
    huge = xp.matmul(u * xp.where(is_huge, xp.exp(logs - top), 0), vt)
    ordinary = xp.matmul(u * xp.where(is_huge, 0, others), vt)
    return ordinary + xp.copysign(xp.exp(xp.log(abs(huge)) + top), huge)
