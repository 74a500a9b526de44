"""Cuts the work of a kernel into pieces, so that its scratch arrays stay small."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opsreg.core.dtypes import Array, DType

Box = tuple[slice, ...]
"""A start and a stop along each axis."""

SCRATCH_BYTES = 2**25
"""What a kernel that works a box at a time may use for its temporaries."""
SCRATCH_ELEMENTS = {"numpy": 2**19, "cupy": 2**26}
"""Few enough to stay in a CPU's cache, and enough to fill a GPU."""


def pieces(count: int, size: int) -> list[slice]:
    """Slices that cover `count` items, `size` at a time, or one at a time if that is 0."""
    size = max(1, size)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def fitting(xp: Any, each: int) -> int:
    """How many items fit in a scratch array, if each takes so many elements. At least one."""
    return max(1, SCRATCH_ELEMENTS[xp.__name__] // max(1, each))


def boxes(shape: Sequence[int], scratch: int, room: int | None = None) -> Iterator[Box]:
    """Cover a shape, in C order, for work that takes `scratch` temporary bytes for each element."""
    most = max((room or SCRATCH_BYTES) // max(scratch, 1), 1)
    whole = tuple(slice(0, size) for size in shape)
    if math.prod(shape) <= most:
        yield whole
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = most // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for cut in pieces(shape[axis], step):
            yield (*(slice(i, i + 1) for i in outer), cut, *whole[axis + 1 :])


def part_in(x: Array, box: Box) -> Array:
    """A view of the part of x that broadcasts to a box."""
    spans = zip(x.shape, box[len(box) - x.ndim :], strict=True)
    return x[*(slice(None) if n == 1 else span for n, span in spans), ...]


def assembled(
    xp: Any, shape: Sequence[int], dtype: DType, scratch: int, part: Callable[[Box], Array]
) -> Array:
    """The array that holds `part(box)` in each of its boxes."""
    if math.prod(shape) * scratch <= SCRATCH_BYTES:
        return xp.asarray(part(tuple(slice(0, size) for size in shape)), dtype, order="C")
    y = xp.empty(shape, dtype)
    for box in boxes(shape, scratch):
        y[box] = part(box)
    return y
