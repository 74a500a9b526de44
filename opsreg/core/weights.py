"""Arrays that will never change, so that a kernel may keep its own arrangement of them."""

import weakref
from collections.abc import Callable, Hashable

from opsreg.core.dtypes import Array

_arrangements: dict[int, dict[Hashable, Array]] = {}


def declare_weight(array: Array) -> None:
    """Promise that nothing will write to `array`."""
    if id(array) not in _arrangements:
        _arrangements[id(array)] = {}
        weakref.finalize(array, _arrangements.pop, id(array), None)


def is_weight(array: Array) -> bool:
    return id(array) in _arrangements


def prepared(array: Array, prepare: Callable[..., Array], *options: Hashable) -> Array | None:
    """The new `prepare(array, *options)`, made once and kept as long as the weight. Else None."""
    kept = _arrangements.get(id(array))
    if kept is None:
        return None
    if (key := (prepare, options)) not in kept:
        kept[key] = prepare(array, *options)
    return kept[key]
