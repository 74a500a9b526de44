"""Cuts the work of a kernel into pieces, so that its scratch arrays stay small."""

from typing import Any

SCRATCH_ELEMENTS = {"numpy": 2**19, "cupy": 2**26}
"""Few enough to stay in a CPU's cache, and enough to fill a GPU."""


def pieces(count: int, size: int) -> list[slice]:
    """Slices that cover `count` items, `size` at a time, or one at a time if that is 0."""
    size = max(1, size)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def fitting(xp: Any, each: int) -> int:
    """How many items fit in a scratch array, if each takes so many elements. At least one."""
    return max(1, SCRATCH_ELEMENTS[xp.__name__] // max(1, each))
