"""Convolution as matrix products of the weights and the unfolded windows.

With x for the image and y for the windows' results, three products serve both directions and
their gradients: `correlate` makes y, `spread` makes x and `_weight_gradient` makes the weights.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from opsreg.catalogue.nn.windows import Sliding, Windows
from opsreg.core.dtypes import FLOAT64, Array

from ..linalg.products import as_factors
from ..support import portable, widened
from .windows import Piece, add_taps, blank_image, counts_of, fold, kernel_of, pieces, unfold

_LONGEST_SUM = 512


def _product(xp: Any, a: Array, b: Array) -> Array:
    """`a @ b` in blocks, since for small matrices a CPU's BLAS adds all the terms in one run."""
    depth = a.shape[-1]
    if xp is not np or a.dtype == FLOAT64 or depth <= _LONGEST_SUM:
        return xp.matmul(a, b)
    blocks = [slice(start, start + _LONGEST_SUM) for start in range(0, depth, _LONGEST_SUM)]
    return sum(a[..., block] @ b[..., block, :] for block in blocks)


def _pieces(
    xp: Any, batch: int, shape: Sequence[int], windows: Windows, group: int
) -> Iterator[Piece]:
    """For weights of this shape. A window takes its taps in every channel, or its results."""
    return pieces(xp, (batch,), windows, max(prod(shape[1:]) * group, shape[0]))


def _matrices(array: Array, group: int, rank: int) -> Array:
    """(batch, group, rows, windows), from an array whose last `rank` axes count windows."""
    rows = prod(array.shape[1:-rank]) // group
    return array.reshape(len(array), group, rows, prod(array.shape[-rank:]))


def _filters(weights: Array, group: int) -> Array:
    return weights.reshape(group, len(weights) // group, prod(weights.shape[1:]))


def correlate(xp: Any, x: Array, weights: Array, windows: Windows, group: int) -> Array:
    """`conv` without a bias, on arrays of one dtype. The windows of a 1x1 kernel are x itself."""
    filters, shape = _filters(weights, group), (len(x), len(weights), *counts_of(windows))
    y = xp.empty(shape, x.dtype)
    for piece in _pieces(xp, len(x), weights.shape, windows, group):
        taps = unfold(xp, x[piece.image], piece.windows)
        part = _product(xp, filters, _matrices(taps, group, len(windows)))
        if part.size == y.size:
            return part.reshape(shape)
        y[piece.results] = part.reshape(y[piece.results].shape)
    return y


def spread(xp: Any, y: Array, weights: Array, windows: Windows, group: int) -> Array:
    x = blank_image(xp, (len(y), weights.shape[1] * group), windows, y.dtype)
    filters = _filters(weights, group).swapaxes(1, 2)
    for piece in _pieces(xp, len(y), weights.shape, windows, group):
        terms = _product(xp, filters, _matrices(y[piece.results], group, len(windows)))
        shape = (len(terms), x.shape[1], *kernel_of(windows), *counts_of(piece.windows))
        add_taps(x[piece.image], terms.reshape(shape), piece.windows)
    return x


def _weight_gradient(xp: Any, x: Array, y: Array, windows: Windows, group: int) -> Array:
    def batch_with_windows(array: Array) -> Array:
        moved = xp.moveaxis(array, 0, -len(windows) - 1)
        return _matrices(moved[None], group, len(windows) + 1)[0]

    total = xp.zeros((y.shape[1], x.shape[1] // group, *kernel_of(windows)), FLOAT64)
    for piece in _pieces(xp, len(x), total.shape, windows, group):
        columns = batch_with_windows(unfold(xp, x[piece.image], piece.windows)).swapaxes(1, 2)
        total += _product(xp, batch_with_windows(y[piece.results]), columns).reshape(total.shape)
    return total


def _biased(xp: Any, y: Array, bias: Array | None) -> Array:
    """y, which is the kernel's own, with the bias added. It comes out contiguous."""
    y = xp.ascontiguousarray(y)
    if bias is not None:
        y += bias.reshape(bias.shape + (1,) * (y.ndim - 2))
    return y


@portable()
def conv(
    xp: Any, x: Array, weights: Array, bias: Array | None, *, group: int, **sliding: Any
) -> Array:
    x, weights, bias = as_factors(np, x, weights, bias)
    windows = Sliding(**sliding).over(x.shape[2:], weights.shape[2:])
    return _biased(xp, correlate(xp, x, weights, windows, group), bias)


@portable()
def conv_transpose(
    xp: Any, x: Array, weights: Array, bias: Array | None, *, group: int, **sliding: Any
) -> Array:
    x, weights, bias = as_factors(np, x, weights, bias)
    windows = Sliding(**sliding).onto(x.shape[2:], weights.shape[2:])
    return _biased(xp, spread(xp, x, weights, windows, group), bias)


@portable("_conv_dx")
def conv_dx(xp: Any, *arrays: Array, group: int, transposed: bool, **sliding: Any) -> Array:
    x, weights, g = arrays
    place = Sliding(**sliding).onto if transposed else Sliding(**sliding).over
    windows = place(x.shape[2:], weights.shape[2:])
    g, weights, _ = as_factors(np, g, weights, x[:0])
    return (correlate if transposed else spread)(xp, g, weights, windows, group)


@portable("_conv_dweights")
def conv_dweights(xp: Any, *arrays: Array, group: int, transposed: bool, **sliding: Any) -> Array:
    x, weights, g = as_factors(np, *arrays)
    place = Sliding(**sliding).onto if transposed else Sliding(**sliding).over
    image, results = (g, x) if transposed else (x, g)
    return _weight_gradient(xp, image, results, place(x.shape[2:], weights.shape[2:]), group)


@portable("fold")
def fold_columns(
    xp: Any, x: Array, image_shape: Array, block_shape: Array, **sliding: Any
) -> Array:
    block = block_shape.tolist()
    windows = Sliding(**sliding).over(image_shape.tolist(), block)
    terms = widened(x).reshape(len(x), x.shape[1] // prod(block), *block, *counts_of(windows))
    return fold(xp, terms, windows)


@portable()
def fold_bp(
    xp: Any, x: Array, image_shape: Array, block_shape: Array, g: Array, **sliding: Any
) -> Array:
    windows = Sliding(**sliding).over(image_shape.tolist(), block_shape.tolist())
    return unfold(xp, g, windows).copy().reshape(x.shape)
