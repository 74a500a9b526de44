"""Views of an array in another shape."""

from itertools import chain
from typing import Any

from opsreg.core.dtypes import Array

from ..support import Sizes, output_shape, planned, portable, viewing


@viewing("reshape", "flatten_2d", "squeeze", "expand_dims", by=output_shape)
def reshape(xp: Any, x: Array, shape: Sizes) -> Array:
    return x.reshape(shape)


@viewing(by=lambda perm: perm)
def transpose(xp: Any, x: Array, perm: Sizes | None) -> Array:
    return x.T if perm is None else x.transpose(perm)


@viewing(by=output_shape)
def broadcast_to(xp: Any, x: Array, shape: Sizes) -> Array:
    return x if x.shape == shape else xp.broadcast_to(x, shape)


def paired(shape: Sizes, repeats: Array) -> tuple[Sizes, Sizes]:
    """The shapes of x and its tiling, with an axis for the copies before each that has several."""
    pairs = list(zip(repeats.reshape(-1).tolist(), shape, strict=True))
    single = chain.from_iterable((size,) if count == 1 else (1, size) for count, size in pairs)
    tiled = chain.from_iterable((size,) if count == 1 else (count, size) for count, size in pairs)
    return tuple(single), tuple(tiled)


@planned(shape=output_shape)
def tile(xp: Any, x: Array, repeats: Array, *, shape: Sizes) -> Array:
    single, tiled = paired(x.shape, repeats)
    return xp.broadcast_to(x.reshape(single), tiled).reshape(shape)


@portable()
def shape_of(xp: Any, x: Array, *, start: int, end: int | None) -> Array:
    return xp.array(x.shape[start:end], xp.int64)


@portable()
def size(xp: Any, x: Array) -> Array:
    return xp.full((), x.size, xp.int64)
