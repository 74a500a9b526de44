"""A formula's constants, alike on every backend."""

import numpy as np

from opsreg.core.dtypes import FLOATS, Array, DType


def number_in(value: float, dtype: DType) -> Array:
    """A 0-d array. A float may overflow, and an integer wraps around."""
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return np.array(value).astype(dtype)
    return np.array(int(value) % 2**64, np.uint64).astype(dtype)
