"""Arrays that will never change, so that a kernel may keep its own arrangement of them."""

import weakref
from collections.abc import Callable, Hashable

from opsreg.core.dtypes import Array

_arrangements: dict[int, dict[Hashable, Array]] = {}
_held_once: set[int] = set()


def declare_weight(array: Array) -> None:
    """Promise that nothing will write to `array`."""
    if id(array) not in _arrangements:
        _arrangements[id(array)] = {}
        weakref.finalize(array, _arrangements.pop, id(array), None)


def hold_once(array: Array) -> None:
    """Ask kernels that lose little by it to keep no second arrangement of a weight."""
    if is_weight(array) and id(array) not in _held_once:
        _held_once.add(id(array))
        weakref.finalize(array, _held_once.discard, id(array))


def may_copy(array: Array) -> bool:
    return id(array) in _arrangements and id(array) not in _held_once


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
