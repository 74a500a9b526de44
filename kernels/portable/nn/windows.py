"""Reading and writing the sliding windows of an image laid out (batch, channels, *spatial)."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

from opsreg.catalogue.nn.windows import WindowAxis, Windows
from opsreg.core.dtypes import FLOAT64, Array, DType

_LONG_SUM = 32
"""More terms than this, added one after another, are added in float64."""


def counts_of(windows: Windows) -> tuple[int, ...]:
    return tuple(axis.count for axis in windows)


def kernel_of(windows: Windows) -> tuple[int, ...]:
    return tuple(axis.kernel for axis in windows)


def _padded_shape(leading: Sequence[int], windows: Windows) -> tuple[int, ...]:
    return (*leading, *(max(axis.reach, axis.before + axis.size) for axis in windows))


def _image_in(padded: Array, windows: Windows) -> Array:
    return padded[(..., *(slice(axis.before, axis.before + axis.size) for axis in windows))]


def _taps_in(xp: Any, padded: Array, windows: Windows) -> Array:
    steps = list(zip(padded.strides[2:], windows, strict=True))
    strides = (
        *padded.strides[:2],
        *(step * axis.dilation * (axis.kernel > 1) for step, axis in steps),
        *(step * axis.stride * (axis.count > 1) for step, axis in steps),
    )
    shape = (*padded.shape[:2], *kernel_of(windows), *counts_of(windows))
    if 0 in shape:
        return xp.empty(shape, padded.dtype)
    return xp.lib.stride_tricks.as_strided(padded, shape, strides)


def unfold(xp: Any, x: Array, windows: Windows, fill: float = 0) -> Array:
    """A view (batch, channels, *kernel, *counts) of x's windows. x is copied only to pad it."""
    shape = _padded_shape(x.shape[:2], windows)
    if shape == x.shape:
        return _taps_in(xp, x, windows)
    padded = xp.full(shape, fill, x.dtype)
    _image_in(padded, windows)[...] = x
    return _taps_in(xp, padded, windows)


def blank_image(
    xp: Any, leading: Sequence[int], windows: Windows, dtype: DType
) -> tuple[Array, Array]:
    """An image of zeros, and the view of its windows that `add_taps` writes through."""
    overlap = prod(min(axis.count, axis.kernel * axis.dilation // axis.stride) for axis in windows)
    wide = FLOAT64 if dtype.kind == "f" and overlap > _LONG_SUM else dtype
    padded = xp.zeros(_padded_shape(leading, windows), wide)
    return _image_in(padded, windows), _taps_in(xp, padded, windows)


def add_taps(taps: Array, terms: Array) -> None:
    """`taps += terms`, where windows overlap.

    One tap of every window never overlaps itself, nor do the taps of one window. So each axis is
    walked tap by tap or window by window, whichever takes fewer steps.
    """
    rank = (taps.ndim - 2) // 2
    choices: list[Sequence[int | slice]] = [[slice(None)]] * taps.ndim
    for axis in range(2, 2 + rank):
        shorter = min(axis, axis + rank, key=taps.shape.__getitem__)
        choices[shorter] = range(taps.shape[shorter])
    for index in product(*choices):
        part = taps[index]
        part += terms[index]


def fold(xp: Any, terms: Array, windows: Windows) -> Array:
    """The adjoint of `unfold`: the image in which each element is the sum of the taps on it."""
    image, taps = blank_image(xp, terms.shape[:2], windows, terms.dtype)
    add_taps(taps, terms)
    return image


def lowest(xp: Any, dtype: DType) -> Any:
    return -xp.inf if dtype.kind == "f" else xp.iinfo(dtype).min


def slide(xp: Any, x: Array, position: int, axis: WindowAxis, *, maximum: bool = False) -> Array:
    """The sum, or the maximum, of each window along the axis at `position`. Padding is left out."""
    dtype = FLOAT64 if not maximum and axis.kernel > _LONG_SUM else x.dtype
    shape = (*x.shape[:position], axis.count, *x.shape[position + 1 :])
    y = xp.full(shape, lowest(xp, dtype) if maximum else 0, dtype)
    leading = (slice(None),) * position
    if axis.kernel <= max(axis.count, _LONG_SUM):
        for windows, positions in map(axis.tap, range(axis.kernel)):
            part = y[(*leading, windows)]
            (xp.maximum if maximum else xp.add)(part, x[(*leading, positions)], out=part)
        return y
    for window in range(axis.count):
        part = x[(*leading, axis.window(window)[1])]
        if part.size:
            y[(*leading, window)] = part.max(position) if maximum else part.sum(position, dtype)
    return y
