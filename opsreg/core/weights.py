"""Arrays that will never change, so that a kernel may keep its own arrangement of them."""

import weakref
import zlib
from collections.abc import Callable, Hashable

import numpy as np

from opsreg.core import buffers
from opsreg.core.dtypes import Array

SMALLEST_SHARED_BYTES = 4096

_by_contents: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()
_by_id: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
_arrangements: dict[int, dict[Hashable, Array]] = {}
_HELD_ONCE = "held once"
"""A mark among a weight's arrangements."""


def shared(array: Array) -> Array:
    """A copy. Large arrays with equal contents get the same one, which is read-only."""
    if array.nbytes < SMALLEST_SHARED_BYTES or array.dtype.hasobject:
        return np.array(array)
    if _by_id.get(id(array)) is array:
        return array
    is_transposed = array.flags.f_contiguous and not array.flags.c_contiguous
    key = (array.shape, array.dtype, is_transposed, zlib.crc32(contents := _bytes_of(array)))
    known = _by_contents.get(key)
    if known is None or not np.array_equal(_bytes_of(known), contents):
        known = np.array(array, order="A")
        known.flags.writeable = False
        _by_contents[key] = _by_id[id(known)] = known
    return known


def _bytes_of(array: Array) -> Array:
    return array.ravel("A").view(np.uint8)


def declare_weight(array: Array) -> None:
    """Promise that nothing will write to `array`."""
    if id(array) not in _arrangements:
        _arrangements[id(array)] = {}
        weakref.finalize(array, _arrangements.pop, id(array), None)


def hold_once(array: Array) -> None:
    """Ask kernels that lose little by it to keep no second arrangement of a weight."""
    _arrangements.get(id(array), {})[_HELD_ONCE] = None


def may_copy(array: Array) -> bool:
    return id(array) in _arrangements and _HELD_ONCE not in _arrangements[id(array)]


def is_weight(array: Array) -> bool:
    return id(array) in _arrangements


def prepared(array: Array, prepare: Callable[..., Array], *options: Hashable) -> Array | None:
    """The new `prepare(array, *options)`, made once and kept as long as the weight. Else None."""
    kept = _arrangements.get(id(array))
    if kept is None:
        return None
    if (key := (prepare, options)) not in kept:
        kept[key] = buffers.using(None, prepare, array, *options)  # it outlasts the run
    return kept[key]
