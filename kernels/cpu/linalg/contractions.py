"""Einsum on opsreg's own product, and the determinants of many small matrices."""

from collections.abc import Sequence

import numpy as np

from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.spec import TensorSpec

from ...portable.linalg.einsum import contracted, labelled
from ..arrays.launching import Function, tuned
from ..product.float_gemm import multiplied
from .elimination import eliminated, suits


@tuned("einsum")
def _einsum(xs: Sequence[TensorSpec], equation: str) -> Function | None:
    if any(x.dtype != FLOAT32 for x in xs):
        return None
    return lambda *xs: contracted(np, *labelled(np, xs, equation), multiplied)


@tuned("matrix_determinant")
def _determinant(x: TensorSpec) -> Function | None:
    def run(x: Array) -> Array:
        # Apart, no partial product leaves the range.
        fractions, exponents = np.frexp(eliminated(x).pivots)
        return np.ldexp(fractions.prod(0), exponents.sum(0)).reshape(x.shape[:-2])

    return run if suits(x) else None
