"""For kernels whose course depends on the values in a small input."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import Array
from opsreg.core.errors import Mismatch


def on_host(xp: Any, x: Array) -> Array:
    return x if xp is np else xp.asnumpy(x)


def checked_on_host(xp: Any, name: str, integers: Array, highest: int) -> Array:
    """Indices or lengths as a NumPy array of int64, once they are known to be in range."""
    values = on_host(xp, integers)
    wrong = values[(values < 0) | (values > highest)]
    if wrong.size:
        raise Mismatch(name, f"values from 0 to {highest}", wrong[0])
    return values.astype(np.int64)
