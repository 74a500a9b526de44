"""Which arrays share memory. Only addresses are read, so nothing waits for a GPU."""

from collections.abc import Callable, Sequence
from operator import methodcaller
from types import SimpleNamespace

import numpy as np

from opsreg.core.dtypes import Array

_EXACT_WORK = 10_000
"""How hard NumPy may search for a shared element before we assume that there is one."""
_OWN_COPY = methodcaller("copy")


def _footprint(array: Array) -> Array:
    """A NumPy array at the same addresses. A GPU array's must never be read."""
    if isinstance(array, np.ndarray):
        return array
    interface = {
        "version": 3,
        "data": (array.data.ptr, True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlap(a: Array, b: Array) -> bool:
    if type(a) is not np.ndarray or type(b) is not np.ndarray:
        if isinstance(a, np.ndarray) != isinstance(b, np.ndarray) or not (a.size and b.size):
            return False
        a, b = _footprint(a), _footprint(b)
    return np.may_share_memory(a, b, _EXACT_WORK)  # type: ignore[arg-type]


def same_view(a: Array, b: Array) -> bool:
    """Whether each element of one is the same element of the other."""
    if a is b:
        return True
    alike = a.shape == b.shape and a.strides == b.strides and a.dtype == b.dtype
    return bool(alike and _footprint(a).ctypes.data == _footprint(b).ctypes.data)


def overlaps_itself(array: Array) -> bool:
    """Whether two elements may be at one address, as in a broadcast view."""
    if array.flags.c_contiguous or array.size == 0:
        return False
    extent = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def detached(
    results: Sequence[Array], inputs: Sequence[Array], copy: Callable[[Array], Array] = _OWN_COPY
) -> tuple[Array, ...]:
    """The results, copied where one is read-only, broadcast, or a view of an input or another."""
    others = [array for array in inputs if array is not None]
    first = len(others)
    for result in results:
        shared = not getattr(result.flags, "writeable", True) or (
            result.base is not None
            and (overlaps_itself(result) or any(overlap(result, other) for other in others))
        )
        shared = shared or any(result is other or result is other.base for other in others)
        others.append(copy(result) if shared else result)
    return tuple(others[first:])
