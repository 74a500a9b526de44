"""Solutions, inverses and log-determinants of many small matrices."""

from functools import partial

import numpy as np

from opsreg.core.dtypes import Array
from opsreg.core.spec import TensorSpec, sizes_of

from ...portable.linalg.factorizations import solve
from ..arrays.launching import Function, tuned
from .elimination import eliminated, suits

_SURELY_REGULAR = 2.0**20
"""Past this growth, the portable kernel's finer measure says whether a matrix is singular."""


def _solved(a: Array, b: Array, transpose: bool = False) -> Array:
    _, x, growth = eliminated(a.swapaxes(-1, -2) if transpose else a, b)
    if (doubtful := ~(growth.reshape(a.shape[:-2]) < _SURELY_REGULAR)).any():
        own = (each[doubtful].astype(float) for each in (a, np.broadcast_to(b, x.shape)))
        x[doubtful] = solve(np, *own, transpose=transpose)
    return x


@tuned("solve")
def _solve(a: TensorSpec, b: TensorSpec, transpose: bool) -> Function | None:
    fits = a.dtype == b.dtype and suits(a, sizes_of(b)[-1])
    return partial(_solved, transpose=transpose) if fits else None


@tuned("matrix_inverse")
def _inverse(a: TensorSpec) -> Function | None:
    side = sizes_of(a)[-1]
    return partial(_solved, b=np.eye(side, dtype=a.dtype)) if suits(a, side) else None


@tuned("log_matrix_determinant")
def _log_determinant(a: TensorSpec) -> Function | None:
    def run(a: Array) -> Array:
        return np.log(abs(eliminated(a).pivots)).sum(0).reshape(a.shape[:-2])

    return run if suits(a) else None
