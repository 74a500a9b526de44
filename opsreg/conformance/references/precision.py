"""The figures of a float dtype that tolerances are made of."""

from functools import cache
from typing import NamedTuple

import numpy as np

from opsreg.conformance.cases.case import Case
from opsreg.core.dtypes import FLOAT64, FLOATS, Array, DType, compute_dtype, finfo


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
    info = finfo(dtype)
    return Precision(float(info.eps), float(info.tiny), float(info.max))


def coarsest(*dtypes: DType) -> Precision:
    """The precision that arithmetic in any of these dtypes is sure to have."""
    eps, tiny, largest = zip(*map(precision_of, dtypes), strict=True)
    return Precision(max(eps), max(tiny), min(largest))


def rounded(values: Array, dtype: DType) -> Array:
    """`values` as the nearest numbers of `dtype`, held in float64."""
    return np.asarray(values, np.float64).astype(dtype).astype(np.float64)


def working_precision(case: Case, is_own: bool) -> Precision:
    """What intermediate results may be rounded to. opsreg's 16-bit floats compute in float32."""
    dtypes = [each.dtype for each in (*case.floats.values(), *case.outputs) if each.dtype in FLOATS]
    return coarsest(FLOAT64, *(map(compute_dtype, dtypes) if is_own else dtypes))


def median_magnitude(array: Array) -> float:
    magnitudes = abs(array.ravel()[:: array.size // 4096 | 1].astype(FLOAT64))
    magnitudes = np.sort(magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)])
    return float(magnitudes[magnitudes.size // 2]) if magnitudes.size else 0.0
