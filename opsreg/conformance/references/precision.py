"""The figures of a float dtype that tolerances are made of."""

from functools import cache
from typing import NamedTuple

import numpy as np

from opsreg.core.dtypes import Array, DType, is_bfloat16


class Precision(NamedTuple):
    eps: float
    tiny: float
    """The smallest normal number."""
    largest: float

    def ulp(self, values: Array) -> Array:
        """The distance between neighbouring numbers at each of `values`."""
        magnitude = np.clip(abs(values).astype(np.float64), self.tiny, self.largest)
        return np.ldexp(self.eps, np.frexp(magnitude)[1] - 1)


@cache
def precision_of(dtype: DType) -> Precision:
    if is_bfloat16(dtype):  # which NumPy's finfo does not know
        return Precision(2.0**-7, 2.0**-126, 2.0**127 * (2 - 2.0**-7))
    info = np.finfo(dtype)
    return Precision(float(info.eps), float(info.tiny), float(info.max))


def coarsest(*dtypes: DType) -> Precision:
    """The precision that arithmetic in any of these dtypes is sure to have."""
    eps, tiny, largest = zip(*map(precision_of, dtypes), strict=True)
    return Precision(max(eps), max(tiny), min(largest))


def rounded(values: Array, dtype: DType) -> Array:
    """`values` as the nearest numbers of `dtype`, held in float64."""
    return np.asarray(values, np.float64).astype(dtype).astype(np.float64)
