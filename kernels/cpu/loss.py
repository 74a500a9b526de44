"""Reads one class of each line, where the formula would sweep them all."""

import numpy as np

from opsreg.core.dtypes import Array
from opsreg.core.function_kernel import function_kernel
from opsreg.core.registry import builtin_kernel


def _chosen(x: Array, numbers: Array, classes: Array, *, axes: tuple[int]) -> Array:
    x = x.reshape((1,) * (classes.ndim - x.ndim) + x.shape)
    return np.where(classes >= 0, np.take_along_axis(x, classes, axes[0]), np.zeros((), x.dtype))


builtin_kernel(
    "_chosen", function_kernel("cpu", _chosen, usable=lambda call: bool(call.inputs[0].size))
)
