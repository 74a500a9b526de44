"""Forests whose leaves are vectors, and probabilities."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import Array

from ..pieces import fitting, pieces
from ..support import in_float64, planned, portable
from .ml import Forest, forest_of


@planned(forest=forest_of)
def forest_scores(xp: Any, x: Array, leaves: Array, *, forest: Forest, aggregate: str) -> Array:
    y, trees = np.zeros((len(x), leaves.shape[1]), x.dtype), len(forest.roots)
    for rows in pieces(len(x) if trees else 0, fitting(xp, trees * (1 + y.shape[1]) + x.shape[1])):
        reached = in_float64(leaves[forest.leaves(in_float64(x[rows]))])
        y[rows] = getattr(reached, aggregate)(axis=1)
    return y


@portable()
def probit(xp: Any, x: Array) -> Array:
    from scipy import special  # slow to import, and only this needs it

    return special.ndtri(in_float64(x))


def _quadratic_form(chances: Array, classes: int) -> Array:
    """Q, such that p'Qp sums (p[i] * r[j, i] - p[j] * r[i, j]) ** 2 over the pairs."""
    beats = np.zeros((len(chances), classes, classes))
    first, second = np.triu_indices(classes, 1)
    beats[:, first, second], beats[:, second, first] = chances, 1 - chances
    q = -beats * beats.transpose(0, 2, 1)
    q[:, range(classes), range(classes)] = (beats**2).sum(axis=1)
    return q


def _coupled(q: Array) -> Array:
    """Minimises p'Qp over probabilities, one coordinate at a time."""
    rows, classes, _ = q.shape
    result, active = np.full((rows, classes), 1 / classes), np.arange(rows)
    for _ in range(max(100, classes)):
        p = result[active]
        slopes = np.einsum("nij,nj->ni", q, p)
        going = abs(slopes - (p * slopes).sum(1, keepdims=True)).max(1) >= 0.005 / classes
        active, q, p, slopes = active[going], q[going], p[going], slopes[going]
        if not active.size:
            break
        for i in range(classes):
            step = ((p * slopes).sum(1) - slopes[:, i]) / q[:, i, i]
            p[:, i] += step
            p /= 1 + step[:, None]
            slopes = (slopes + step[:, None] * q[:, i]) / (1 + step[:, None])
        result[active] = p
    return result


@portable()
def couple_pairs(xp: Any, x: Array, *, classes: int) -> Array:
    y = np.empty((len(x), classes), x.dtype)
    for rows in pieces(len(x), fitting(xp, classes**2)):
        y[rows] = _coupled(_quadratic_form(in_float64(x[rows]), classes))
    y[np.isnan(x).any(axis=1)] = np.nan
    return y
