"""Views of an array in another shape."""

from itertools import chain
from typing import Any

from opsreg.core.dtypes import FLOAT64, Array

from ..positions import Sizes, output_shape, planned, viewing
from ..support import portable


@viewing("reshape", "flatten_2d", "squeeze", "expand_dims", by=output_shape)
def reshape(xp: Any, x: Array, shape: Sizes) -> Array:
    return x.reshape(shape)


@planned("reshape_bp", "flatten_2d_bp", "squeeze_bp", "expand_dims_bp")
def reshape_bp(xp: Any, x: Array, *others: Array) -> Array:
    return others[-1].reshape(x.shape)


@viewing(by=lambda perm: perm)
def transpose(xp: Any, x: Array, perm: Sizes | None) -> Array:
    return x.T if perm is None else x.transpose(perm)


@portable()
def transpose_bp(xp: Any, x: Array, g: Array, *, perm: Sizes | None) -> Array:
    if perm is None:
        return g.T
    return g.transpose(sorted(range(x.ndim), key=lambda axis: perm[axis] % x.ndim))


@viewing(by=output_shape)
def broadcast_to(xp: Any, x: Array, shape: Sizes) -> Array:
    return x if x.shape == shape else xp.broadcast_to(x, shape)


def _summed(g: Array, shape: Sizes) -> Array:
    """Undo a broadcast from `shape`. The sum converts as it goes, so g is never copied."""
    padded = (1,) * (g.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != g.shape[axis])
    return (g.sum(axis=axes, dtype=FLOAT64, keepdims=True) if axes else g).reshape(shape)


@portable()
def broadcast_to_bp(xp: Any, x: Array, shape: Array, g: Array) -> Array:
    return _summed(g, x.shape)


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
def tile_bp(xp: Any, x: Array, repeats: Array, g: Array) -> Array:
    single, tiled = paired(x.shape, repeats)
    return _summed(g.reshape(tiled), single).reshape(x.shape)


@portable()
def shape_of(xp: Any, x: Array, *, start: int, end: int | None) -> Array:
    return xp.array(x.shape[start:end], xp.int64)


@portable()
def size(xp: Any, x: Array) -> Array:
    return xp.full((), x.size, xp.int64)
