"""References for convolution and pooling: pad the image, then visit one tap at a time."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from opsreg.conformance.references.reduce import lowest
from opsreg.conformance.references.table import Options, reference, require_within
from opsreg.core.dtypes import Array

Sizes: TypeAlias = tuple[int, ...]


class _Grid:
    """`counts` windows over an image, in a canvas that has room for the padding and every tap."""

    def __init__(self, image: Sizes, counts: Sizes, kernel: Sizes, options: Options) -> None:
        rank = len(image)
        self._counts, self._kernel = np.array(counts), kernel
        self._strides = np.array(options.get("strides") or [1] * rank)
        self._dilations = np.array(options.get("dilations") or [1] * rank)
        reach = (self._counts - 1) * self._strides + (np.array(kernel) - 1) * self._dilations + 1
        before, after = np.reshape(options.get("pads") or [0] * 2 * rank, (2, rank))
        auto_pad = options.get("auto_pad", "")
        if auto_pad.startswith("SAME") or options.get("output_shape"):
            total = np.maximum(reach + (options.get("output_padding") or 0) - image, 0)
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


def _biased(y: Array, bias: Array) -> Array:
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


@reference()
def conv(x: Array, weights: Array, bias: Array, *, options: Options) -> Array:
    shape, group = options["shape"], options["group"]
    grid = _Grid(x.shape[2:], shape[2:], weights.shape[2:], options)
    canvas, filters = grid.padded(x, 0), _filters(weights, group)
    y = np.zeros(shape, x.dtype)
    for tap, places in grid.taps():
        y += (filters[(..., *tap)].copy() @ _grouped(canvas[places], group)).reshape(shape)
    return _biased(y, bias)


@reference()
def conv_transpose(x: Array, weights: Array, bias: Array, *, options: Options) -> Array:
    shape, group = options["shape"], options["group"]
    grid = _Grid(shape[2:], x.shape[2:], weights.shape[2:], options)
    canvas, filters = np.zeros((*shape[:2], *grid.canvas), x.dtype), _filters(weights, group)
    for tap, places in grid.taps():
        spread = filters[(..., *tap)].swapaxes(1, 2).copy() @ _grouped(x, group)
        canvas[places] += spread.reshape(shape[:2] + x.shape[2:])
    return _biased(canvas[grid.image], bias)


@reference()
def fold(x: Array, image: Array, block: Array, *, options: Options) -> Array:
    shape, kernel, rank = options["shape"], tuple(block.tolist()), len(block)
    padding = np.reshape(options["pads"] or [0] * 2 * rank, (2, rank)).sum(axis=0)
    spans = (np.array(kernel) - 1) * (options["dilations"] or 1) + 1
    counts = tuple(np.maximum((shape[2:] + padding - spans) // (options["strides"] or 1) + 1, 0))
    grid = _Grid(shape[2:], counts, kernel, options)
    canvas = np.zeros((*shape[:2], *grid.canvas), x.dtype)
    columns = x.reshape(*shape[:2], *kernel, *counts)
    for tap, places in grid.taps():
        canvas[places] += columns[(slice(None), slice(None), *tap)]
    return canvas[grid.image]


def _pooling(x: Array, options: Options) -> _Grid:
    return _Grid(x.shape[2:], options["shape"][2:], options["kernel_shape"], options)


@reference(exact=True)
def max_pool(x: Array, *, options: Options) -> Array:
    return reduce(np.maximum, _pooling(x, options).read(x, lowest(x)))


def window_contents(x: Array, options: Options) -> Iterator[tuple[Array, Array]]:
    """For each tap, what each window has there and its index, which is -1 in the padding."""
    grid, indices = _pooling(x, options), np.arange(x.size).reshape(x.shape)
    if options["column_major"]:
        indices = indices.reshape(*x.shape[:2], *x.shape[:1:-1])
        indices = indices.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    return zip(grid.read(x, 0), grid.read(indices, -1), strict=True)


@reference(exact=True)
def max_pool_indices(x: Array, *, options: Options) -> Array:
    largest = max_pool(x, options=options)
    found = np.full(largest.shape, -1)
    for values, positions in window_contents(x, options):
        found = np.where((found < 0) & ((values == largest) | (values != values)), positions, found)
    return found


@reference()
def average_pool(x: Array, *, count_include_pad: bool, options: Options) -> Array:
    grid = _pooling(x, options)
    counted = np.zeros(grid.canvas)
    counted[grid.padded_image if count_include_pad else grid.image] = 1
    return sum(grid.read(x, 0)) / sum(counted[places] for _, places in grid.taps())


@reference()
def lp_pool(x: Array, *, p: float, options: Options) -> Array:
    return sum(_pooling(x, options).read(abs(x) ** p, 0)) ** (1 / x.dtype.type(p))


@reference(exact=True)
def max_unpool(x: Array, indices: Array, shape: Array, *, options: Options) -> Array:
    y = np.zeros(math.prod(options["shape"]), x.dtype)
    require_within(indices, 0, y.size - 1, IndexError)
    last = dict(zip(indices.ravel().tolist(), range(x.size), strict=True))
    y[list(last)] = x.ravel()[list(last.values())]
    return y.reshape(options["shape"])
