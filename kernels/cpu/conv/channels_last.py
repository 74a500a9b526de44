"""Images whose channels are adjacent in memory, which is how a graph's convolutions leave them.

Only the strides say so. The shape stays (batch, channels, *spatial), and formulas keep the order of
their input, so the layout passes from node to node until an op needs another.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

from opsreg.core.dtypes import Array

from ..arrays.index_tables import remapping
from ..arrays.strided_copy import dense
from ..fusion.epilogue import Epilogue

FEWEST_CHANNELS = 8
"""With fewer, most of a vector would be idle."""

Arrange: TypeAlias = Callable[[Sequence[Array]], list[Array]]


def to_last(x: Array) -> Array:
    return x.transpose(0, *range(2, x.ndim), 1)


def to_first(y: Array) -> Array:
    return y.transpose(0, y.ndim - 1, *range(1, y.ndim - 1))


def is_channels_last(x: Array) -> bool:
    return bool(x.strides[1] == x.itemsize and x.shape[1] >= FEWEST_CHANNELS)


def in_either_layout(shape: Sequence[int], axes: Iterable[int], make: Callable[..., Any]) -> Any:
    """A function that works along some axes. If those are an image's, channels stay last.

    `make` takes a shape and how far the axes have moved down, and gives a function or None.
    """
    usual = make(shape, 0)
    if usual is None or min(axes) < 2:
        return usual
    of_pixels = cache(partial(make, (shape[0], *shape[2:], shape[1]), 1))

    def run(x: Array, *others: Array) -> Array:
        if is_channels_last(x) and (function := of_pixels()):
            return to_first(function(to_last(x), *others))
        return usual(x, *others)

    return run


def remapping_either_layout(shape: Sequence[int], maps: Mapping[int, Array], item: int) -> Any:
    def make(sizes: Sequence[int], moved: int) -> Any:
        return remapping(sizes, {axis - moved: each for axis, each in maps.items()}, item)

    return in_either_layout(shape, maps, make)


def by_pixel(epilogue: Epilogue, shape: Sequence[int]) -> tuple[Epilogue, Arrange] | None:
    """An epilogue over (batch, channels, pixels) as one over (batch * pixels, channels).

    The function puts its operands in that order. None if one varies with the image but not the
    pixel, or the other way about.
    """
    rows = shape[0] * math.prod(shape[2:])
    shapes = [(x.shape[0] * x.shape[2], x.shape[1]) for x in epilogue.operands]
    if any(own not in (1, rows) for own, _ in shapes):
        return None
    are_whole = [min(each) > 1 for each in shapes]

    def arranged(operands: Sequence[Array]) -> list[Array]:
        return [
            dense(to_last(x.reshape(shape))) if is_whole else dense(x)
            for x, is_whole in zip(operands, are_whole, strict=True)
        ]

    post_op = epilogue.post_op
    return Epilogue.over(post_op.expression, shapes, epilogue.scalars, post_op.dtypes), arranged


def as_matrix(weights: Array) -> Array:
    """(filters, channels, *kernel) as (taps * channels, filters), the order of an unfolded row."""
    return dense(weights.transpose(*range(2, weights.ndim), 1, 0)).reshape(-1, len(weights))
