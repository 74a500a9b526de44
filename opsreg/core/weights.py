"""Arrays that will never change, so that a kernel may keep its own arrangement of them."""

import weakref
from collections.abc import Callable

from opsreg.core.dtypes import Array

_arrangements: dict[int, dict[Callable[[Array], Array], Array]] = {}


def declare_weight(array: Array) -> None:
    """Promise that nothing will write to `array`."""
    if id(array) not in _arrangements:
        _arrangements[id(array)] = {}
        weakref.finalize(array, _arrangements.pop, id(array), None)


def prepared(array: Array, prepare: Callable[[Array], Array]) -> Array | None:
    """The new array `prepare(array)`, made once and kept as long as the weight. Else None."""
    kept = _arrangements.get(id(array))
    if kept is None:
        return None
    if prepare not in kept:
        kept[prepare] = prepare(array)
    return kept[prepare]
