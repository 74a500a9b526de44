"""References for convolution and pooling: pad the image, then visit one tap at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from opsreg.conformance.references.reduce import lowest
from opsreg.conformance.references.table import reference, require_within
from opsreg.core.dtypes import Array

Window: TypeAlias = Mapping[str, Any]
Sizes: TypeAlias = tuple[int, ...]


class _Grid:
    """`counts` windows over an image, in a canvas that has room for the padding and every tap."""

    def __init__(self, image: Sizes, counts: Sizes, kernel: Sizes, window: Window) -> None:
        rank = len(image)
        self._counts, self._kernel = np.array(counts), kernel
        self._strides = np.array(window.get("strides") or [1] * rank)
        self._dilations = np.array(window.get("dilations") or [1] * rank)
        reach = (self._counts - 1) * self._strides + (np.array(kernel) - 1) * self._dilations + 1
        before, after = np.reshape(window.get("pads") or [0] * 2 * rank, (2, rank))
        auto_pad = window.get("auto_pad", "")
        if auto_pad.startswith("SAME") or window.get("output_shape"):
            total = np.maximum(reach + (window.get("output_padding") or 0) - image, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        self.canvas = tuple(np.maximum(reach, before + image + after))
        self.image: Any = (..., *map(slice, before, before + image))
        self.padded_image: Any = (..., *map(slice, before + image + after))

    def taps(self) -> Iterator[tuple[Sizes, tuple[Any, ...]]]:
        """Each tap, and the places in the canvas where the windows have it."""
        for tap in np.ndindex(*self._kernel):
            first = tap * self._dilations
            ends = first + self._counts * self._strides
            yield tap, (..., *map(slice, first, ends, self._strides))

    def padded(self, x: Array, fill: Any) -> Array:
        canvas = np.full((*x.shape[:2], *self.canvas), fill, x.dtype)
        canvas[self.image] = x
        return canvas

    def read(self, x: Array, fill: Any) -> Iterator[Array]:
        canvas = self.padded(x, fill)
        return (canvas[places] for _, places in self.taps())


def _grouped(x: Array, group: int) -> Array:
    """An image as (batch, group, channels of the group, pixels)."""
    return x.reshape(len(x), group, x.shape[1] // group, math.prod(x.shape[2:]))


def _filters(weights: Array, group: int) -> Array:
    return weights.reshape(group, len(weights) // group, *weights.shape[1:])


def per_channel(values: Array, x: Array) -> Array:
    """`values` along axis 1 of x, and along the axes after it if they have several."""
    return values.reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim))


@reference()
def conv(x: Array, weights: Array, bias: Array, *, group: int, window: Window) -> Array:
    shape = window["shape"]
    grid = _Grid(x.shape[2:], shape[2:], weights.shape[2:], window)
    canvas, filters = grid.padded(x, 0), _filters(weights, group)
    y = np.zeros(shape, x.dtype)
    for tap, places in grid.taps():
        y += (filters[(..., *tap)].copy() @ _grouped(canvas[places], group)).reshape(shape)
    return y if bias is None else y + per_channel(bias, y)


@reference()
def conv_transpose(x: Array, weights: Array, bias: Array, *, group: int, window: Window) -> Array:
    shape = window["shape"]
    grid = _Grid(shape[2:], x.shape[2:], weights.shape[2:], window)
    canvas, filters = np.zeros((*shape[:2], *grid.canvas), x.dtype), _filters(weights, group)
    for tap, places in grid.taps():
        spread = filters[(..., *tap)].swapaxes(1, 2).copy() @ _grouped(x, group)
        canvas[places] += spread.reshape(shape[:2] + x.shape[2:])
    y = canvas[grid.image]
    return y if bias is None else y + per_channel(bias, y)


@reference()
def fold(x: Array, image: Array, block: Array, *, window: Window) -> Array:
    shape, kernel, rank = window["shape"], tuple(block.tolist()), len(block)
    padding = np.reshape(window["pads"] or [0] * 2 * rank, (2, rank)).sum(axis=0)
    spans = (np.array(kernel) - 1) * (window["dilations"] or 1) + 1
    counts = tuple(np.maximum((shape[2:] + padding - spans) // (window["strides"] or 1) + 1, 0))
    grid = _Grid(shape[2:], counts, kernel, window)
    canvas = np.zeros((*shape[:2], *grid.canvas), x.dtype)
    columns = x.reshape(*shape[:2], *kernel, *counts)
    for tap, places in grid.taps():
        canvas[places] += columns[(slice(None), slice(None), *tap)]
    return canvas[grid.image]


def _pooling(x: Array, window: Window) -> _Grid:
    return _Grid(x.shape[2:], window["shape"][2:], window["kernel_shape"], window)


@reference(exact=True)
def max_pool(x: Array, *, window: Window) -> Array:
    return reduce(np.maximum, _pooling(x, window).read(x, lowest(x)))


def flat_positions(shape: Sequence[int], column_major: bool) -> Array:
    """The index by which `max_pool_indices` names each element."""
    if not column_major:
        return np.arange(math.prod(shape)).reshape(shape)
    positions = np.arange(math.prod(shape)).reshape(*shape[:2], *shape[:1:-1])
    return positions.transpose(0, 1, *range(len(shape) - 1, 1, -1))


def window_contents(x: Array, column_major: bool, window: Window) -> Iterator[tuple[Array, Array]]:
    """For each tap, what each window has there and its index, which is -1 in the padding."""
    grid = _pooling(x, window)
    return zip(grid.read(x, 0), grid.read(flat_positions(x.shape, column_major), -1), strict=True)


@reference(exact=True)
def max_pool_indices(x: Array, *, column_major: bool, window: Window) -> Array:
    largest = max_pool(x, window=window)
    found = np.full(largest.shape, -1)
    for values, positions in window_contents(x, column_major, window):
        found = np.where((found < 0) & ((values == largest) | (values != values)), positions, found)
    return found


@reference()
def average_pool(x: Array, *, count_include_pad: bool, window: Window) -> Array:
    grid = _pooling(x, window)
    counted = np.zeros(grid.canvas)
    counted[grid.padded_image if count_include_pad else grid.image] = 1
    return sum(grid.read(x, 0)) / sum(counted[places] for _, places in grid.taps())


@reference()
def lp_pool(x: Array, *, p: float, window: Window) -> Array:
    return sum(_pooling(x, window).read(abs(x) ** p, 0)) ** (1 / x.dtype.type(p))


def _spatial(x: Array) -> dict[str, Any]:
    return {"axis": tuple(range(2, x.ndim)), "keepdims": True}


@reference(exact=True)
def global_max_pool(x: Array) -> Array:
    return x.max(**_spatial(x), initial=-np.inf)


@reference()
def global_average_pool(x: Array) -> Array:
    return x.sum(**_spatial(x)) / math.prod(x.shape[2:])


@reference()
def global_lp_pool(x: Array, *, p: float) -> Array:
    return (abs(x) ** p).sum(**_spatial(x)) ** (1 / x.dtype.type(p))


@reference(exact=True)
def max_unpool(x: Array, indices: Array, shape: Array, *, window: Window) -> Array:
    y = np.zeros(math.prod(window["shape"]), x.dtype)
    require_within(indices, 0, y.size - 1, IndexError)
    last = dict(zip(indices.ravel().tolist(), range(x.size), strict=True))
    y[list(last)] = x.ravel()[list(last.values())]
    return y.reshape(window["shape"])
