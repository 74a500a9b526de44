"""Pooling. A maximum or a sum over a box is taken one axis at a time."""

from math import prod
from typing import Any

import attrs

from opsreg.catalogue.nn.windows import Sliding, WindowAxis, Windows
from opsreg.core.dtypes import FLOAT64, INT64, Array
from opsreg.core.errors import Mismatch

from ..support import portable, widened
from .moments import mean, p_norm
from .windows import counts_of, fold, kernel_of, lowest, slide, unfold


def _windows(x: Array, attributes: dict[str, Any]) -> Windows:
    return Sliding.of(attributes).over(x.shape[2:], attributes["kernel_shape"])


def _pooled(xp: Any, x: Array, windows: Windows, *, maximum: bool = False) -> Array:
    for position, axis in enumerate(windows, 2):
        x = slide(xp, x, position, axis, maximum=maximum)
    return x


def _flat_taps(xp: Any, x: Array, windows: Windows, fill: float = 0) -> Array:
    """(batch, channels, taps, *counts)."""
    taps = unfold(xp, x, windows, fill)
    return taps.reshape(*x.shape[:2], prod(kernel_of(windows)), *counts_of(windows))


def _winning_taps(xp: Any, x: Array, windows: Windows) -> Array:
    """(batch, channels, 1, *counts): the first tap inside the image that holds the maximum."""
    taps = _flat_taps(xp, x, windows)
    largest = _pooled(xp, x, windows, maximum=True)[:, :, None]
    inside = _flat_taps(xp, xp.ones((1, 1, *x.shape[2:]), bool), windows)
    return (((taps == largest) | (taps != taps)) & inside).argmax(axis=2, keepdims=True)


@portable()
def max_pool(xp: Any, x: Array, **attributes: Any) -> Array:
    return _pooled(xp, widened(x), _windows(x, attributes), maximum=True)


@portable()
def max_pool_bp(xp: Any, x: Array, g: Array, **attributes: Any) -> Array:
    windows = _windows(x, attributes)
    kernel = kernel_of(windows)
    numbers = xp.arange(prod(kernel)).reshape(-1, *[1] * len(windows))
    terms = xp.where(numbers == _winning_taps(xp, widened(x), windows), widened(g)[:, :, None], 0)
    return fold(xp, terms.reshape(*x.shape[:2], *kernel, *counts_of(windows)), windows)


@portable()
def max_pool_indices(xp: Any, x: Array, *, column_major: bool, **attributes: Any) -> Array:
    windows, image = _windows(x, attributes), x.shape[2:]
    places = xp.arange(prod(image), dtype=INT64)
    places = places.reshape(image[::-1]).T if column_major else places.reshape(image)
    winners = _winning_taps(xp, widened(x), windows)
    taps = _flat_taps(xp, places[None, None], windows, -1)
    found = xp.take_along_axis(taps, winners, 2)[:, :, 0]
    planes = xp.arange(prod(x.shape[:2]), dtype=INT64).reshape(x.shape[:2] + (1,) * len(image))
    return xp.where(found < 0, -1, found + planes * prod(image))


def _counted(xp: Any, axis: WindowAxis, count_include_pad: bool) -> Array:
    """How many taps of each window along an axis count towards its mean."""
    if count_include_pad:
        axis = attrs.evolve(axis, size=axis.before + axis.size + axis.after, before=0, after=0)
    return slide(xp, xp.ones(axis.size, FLOAT64), 0, axis)


def divisors(xp: Any, windows: Windows, count_include_pad: bool) -> Array:
    counts = xp.ones((), FLOAT64)
    for axis in windows:
        counts = counts[..., None] * _counted(xp, axis, count_include_pad)
    return counts


@portable()
def average_pool(xp: Any, x: Array, *, count_include_pad: bool, **attributes: Any) -> Array:
    windows = _windows(x, attributes)
    sums = _pooled(xp, widened(x), windows)
    sums /= divisors(xp, windows, count_include_pad).astype(sums.dtype)
    return sums


@portable()
def average_pool_bp(
    xp: Any, x: Array, g: Array, *, count_include_pad: bool, **attributes: Any
) -> Array:
    windows, g = _windows(x, attributes), widened(g)
    shares = g / divisors(xp, windows, count_include_pad).astype(g.dtype)
    shares = shares.reshape(g.shape[:2] + (1,) * len(windows) + g.shape[2:])
    terms = xp.broadcast_to(shares, g.shape[:2] + kernel_of(windows) + g.shape[2:])
    return fold(xp, terms, windows)


@portable()
def lp_pool(xp: Any, x: Array, *, p: float, **attributes: Any) -> Array:
    return p_norm(xp, _flat_taps(xp, x, _windows(x, attributes)), (2,), p)[:, :, 0]


def _planes(x: Array) -> Array:
    """(batch, channels, elements)."""
    return widened(x).reshape(*x.shape[:2], prod(x.shape[2:]))


def _one_per_plane(x: Array) -> tuple[int, ...]:
    return (*x.shape[:2], *[1] * (x.ndim - 2))


@portable()
def global_max_pool(xp: Any, x: Array) -> Array:
    planes = _planes(x)
    if not x.size:
        return xp.full(_one_per_plane(x), lowest(xp, planes.dtype))
    return planes.max(axis=2).reshape(_one_per_plane(x))


@portable()
def global_max_pool_bp(xp: Any, x: Array, g: Array) -> Array:
    if not x.size:
        return x
    planes = _planes(x)
    wins = xp.arange(planes.shape[2]) == planes.argmax(axis=2, keepdims=True)
    return xp.where(wins, _planes(g), 0).reshape(x.shape)


@portable()
def global_average_pool(xp: Any, x: Array) -> Array:
    return mean(_planes(x), (2,)).reshape(_one_per_plane(x))


@portable()
def global_average_pool_bp(xp: Any, x: Array, g: Array) -> Array:
    return xp.broadcast_to(widened(g) / prod(x.shape[2:]), x.shape).copy()


@portable()
def global_lp_pool(xp: Any, x: Array, *, p: float) -> Array:
    return p_norm(xp, _planes(x), (2,), p).reshape(_one_per_plane(x))


@portable()
def max_unpool(
    xp: Any,
    x: Array,
    indices: Array,
    shape: Array | None,
    *,
    kernel_shape: tuple[int, ...],
    **sliding: Any,
) -> Array:
    if shape is None:
        windows = Sliding(**sliding).onto(x.shape[2:], kernel_shape)
        sizes = (*x.shape[:2], *(axis.size for axis in windows))
    else:
        sizes = tuple(shape.tolist())
    if not x.size:
        return xp.zeros(sizes, x.dtype)
    size = prod(sizes)
    for index in (int(indices.min()), int(indices.max())):
        if not 0 <= index < size:
            raise Mismatch("indices", f"indices from 0 to {size - 1}, for shape {sizes}", index)
    # Assigning through a repeated index keeps an arbitrary element on a GPU.
    last = xp.zeros(size, "uint64")
    xp.maximum.at(last, indices.ravel(), xp.arange(1, x.size + 1, dtype="uint64"))
    return xp.concatenate([xp.zeros(1, x.dtype), x.ravel()])[last.view(INT64)].reshape(sizes)
