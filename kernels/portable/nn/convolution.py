"""Convolution as matrix products of the weights and the unfolded windows.

With x for the image and y for the windows' results, three products serve both directions and
their gradients: `correlate` makes y, `spread` makes x and `_weight_gradient` makes the weights.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from opsreg.catalogue.nn.windows import Sliding, Windows
from opsreg.core.dtypes import FLOAT64, FLOATS, Array, compute_dtype
from opsreg.formula import Expr, reducing

from ..fused import fused
from ..linalg.products import as_factors, product
from ..support import portable, widened
from .windows import Piece, add_taps, blank_image, counts_of, kernel_of, pieces, unfold

_LONGEST_SUM = 512
_FEW_CHANNELS = 4
"""Groups of no more are too small for a GPU's matrix products, and threads sum them directly."""
_GPU_ROOM = range(2**23, 2**29)
"""The bytes that unfolded windows may take at once. Within this, they follow the operands'."""
_ALLOWANCE, _GRADIENT_ALLOWANCE = 1.8, 2.75
"""So many times an image and its results. A gradient has three such arrays, not two."""


def on_gpu(formula: str, *operands: Array | None, **attributes: Any) -> Array:
    """One of the formulas of `kernels.cuda.windows`, which cannot be imported without CuPy."""
    from ...cuda import indexed, windows

    return indexed.launch_formula(getattr(windows, formula), *operands, **attributes)[0]


def is_direct(xp: Any, x: Array, shape: Sequence[int], group: int) -> bool:
    """For weights of this shape."""
    is_narrow = group > 1 and 0 < shape[1] <= _FEW_CHANNELS
    return xp is not np and is_narrow and bool(x.size and shape[0])


def pieces_for(
    xp: Any, x: Array, y: Array, windows: Windows, itemsize: int, allowance: float = _ALLOWANCE
) -> list[Piece]:
    """A window takes its taps in every channel, of this size each, and on a CPU its results."""
    taps = x.shape[1] * prod(kernel_of(windows))
    if xp is np or not y.size:
        return list(pieces(len(x), windows, max(taps, y.shape[1])))
    room = min(max(int(allowance * (x.nbytes + y.nbytes)), _GPU_ROOM.start), _GPU_ROOM.stop)
    return list(pieces(len(x), windows, taps * itemsize, room))


def unfolded(
    xp: Any, x: Array, windows: Windows, fill: Array | None = None, batch_at: int = 0
) -> Array:
    """(channels, *kernel, *counts), with the batch put in. The windows of a 1x1 kernel are x."""
    if xp is np or all(axis.is_pointwise for axis in windows):
        padding = 0 if fill is None or xp is not np else fill.item()
        return xp.moveaxis(unfold(xp, x, windows, padding), 0, batch_at)
    return on_gpu("im2col", x, fill, windows=windows, batch_at=batch_at)


def matrices(array: Array, group: int, rank: int) -> Array:
    """(batch, group, rows, windows), from an array whose last `rank` axes count windows."""
    rows = prod(array.shape[1:-rank]) // group
    return array.reshape(len(array), group, rows, prod(array.shape[-rank:]))


def filters_of(weights: Array, group: int) -> Array:
    return weights.reshape(1, group, len(weights) // group, prod(weights.shape[1:]))


def _multiply(xp: Any, a: Array, b: Array, out: Array, add: bool = False) -> None:
    """In blocks, since for small matrices a CPU's BLAS adds all the terms in one run."""
    depth = max(1, a.shape[-1])
    step = _LONGEST_SUM if xp is np and a.dtype != FLOAT64 else depth
    for start in range(0, depth, step):
        block = slice(start, start + step)
        product(xp, a[..., block], b[..., block, :], out, add=add or start > 0)


def _starting_from(xp: Any, bias: Array | None, shape: Sequence[int], like: Array) -> Array:
    """Products are added to the bias, so that a result is rounded once."""
    y = xp.empty(shape, like.dtype)
    if bias is not None:
        y[...] = bias.reshape(len(bias), *[1] * (y.ndim - 2))
    return y


def correlate(
    xp: Any, x: Array, weights: Array, windows: Windows, group: int, bias: Array | None = None
) -> Array:
    """`conv`, on arrays as `as_factors` gives them."""
    if is_direct(xp, x, weights.shape, group):
        return on_gpu("correlate", x, weights, bias, None, None, windows=windows, dtype=x.dtype)
    filters, rank = filters_of(weights, group), len(windows)
    y = _starting_from(xp, bias, (len(x), len(weights), *counts_of(windows)), x)
    for piece in pieces_for(xp, x, y, windows, x.itemsize):
        columns = matrices(unfolded(xp, x[piece.image], piece.windows), group, rank)
        _multiply(xp, filters, columns, matrices(y[piece.results], group, rank), bias is not None)
        del columns  # before the next ones are made
    return y


def spread(
    xp: Any,
    y: Array,
    weights: Array,
    windows: Windows,
    group: int,
    bias: Array | None = None,
    allowance: float = _GRADIENT_ALLOWANCE,
) -> Array:
    """`conv_transpose`, likewise."""
    if is_direct(xp, y, (weights.shape[1], len(weights) // group), group):
        return on_gpu("spread", y, weights, bias, windows=windows, group=group)
    filters, rank = filters_of(weights, group).swapaxes(2, 3), len(windows)
    shape = (len(y), weights.shape[1] * group, *(w.size for w in windows))
    if all(axis.is_pointwise for axis in windows):
        x = _starting_from(xp, bias, shape, y)
        _multiply(xp, filters, matrices(y, group, rank), matrices(x, group, rank), bias is not None)
        return x
    x, wide = xp.empty(shape, y.dtype), compute_dtype(y.dtype)
    some = pieces_for(xp, x, y, windows, wide.itemsize, allowance)
    # On a GPU, whole images are each written once. Parts of one must be added up.
    adds = xp is np or not some or counts_of(some[0].windows) != counts_of(windows)
    x = blank_image(xp, shape[:2], windows, wide) if adds else x
    for piece in some:
        results = y[piece.results]
        terms = xp.empty((len(results), shape[1], *kernel_of(windows), *results.shape[2:]), wide)
        _multiply(xp, filters, matrices(results, group, rank), matrices(terms, group, rank))
        if xp is np:
            add_taps(x[piece.image], terms, piece.windows)
        elif adds:
            x[piece.image] += on_gpu("col2im", terms, None, windows=piece.windows, dtype=wide)
        else:
            on_gpu("col2im", terms, bias, windows=windows, dtype=x.dtype, outs=[x[piece.image[0]]])
        del terms
    if adds and bias is not None:
        x += bias.reshape(len(bias), *[1] * rank)
    return x


def _weight_gradient(xp: Any, x: Array, y: Array, windows: Windows, group: int) -> Array:
    shape, rank = (y.shape[1], x.shape[1] // group, *kernel_of(windows)), len(windows)
    if is_direct(xp, x, shape, group) and y.size:
        return _summed(xp, on_gpu("weight_shares", x, y, windows=windows, group=group), -1, x)
    some = pieces_for(xp, x, y, windows, x.itemsize, _GRADIENT_ALLOWANCE)
    # A GPU has more to do at once if large images are multiplied apart. Otherwise the batch is
    # one more axis of windows.
    are_apart = xp is not np and bool(some) and prod(y.shape[2:]) >= 8 * shape[0] // group
    shares = len(x[some[0].image]) if are_apart else 1
    total = xp.zeros((shares, *shape), FLOAT64 if xp is np else compute_dtype(x.dtype))
    for piece in some:
        taps = unfolded(xp, x[piece.image], piece.windows, batch_at=0 if are_apart else 1 + rank)
        results = y[piece.results]
        if not are_apart:
            taps, results = taps[None], results.swapaxes(0, 1)[None]
        taps, results = (matrices(z, group, rank + (not are_apart)) for z in (taps, results))
        sums = matrices(total[: len(taps)], group, 1 + rank)
        _multiply(xp, results, taps.swapaxes(2, 3), sums, add=True)
        del taps, results
    return total[0] if shares == 1 else _summed(xp, total, -total.ndim, x)


@fused
def _sum_along(shares: Expr, *, axis: int) -> list[Expr]:
    return [reducing.total(shares, [axis])]


def _summed(xp: Any, shares: Array, axis: int, like: Array) -> Array:
    total = xp.empty(np.delete(shares.shape, axis).tolist(), like.dtype)
    _sum_along(shares, out=[xp.expand_dims(total, axis)], axis=axis)
    return total


@portable()
def conv(
    xp: Any, x: Array, weights: Array, bias: Array | None, *, group: int, **sliding: Any
) -> Array:
    x, weights, bias = as_factors(xp, x, weights, bias)
    windows = Sliding(**sliding).over(x.shape[2:], weights.shape[2:])
    return correlate(xp, x, weights, windows, group, bias)


@portable()
def conv_transpose(
    xp: Any, x: Array, weights: Array, bias: Array | None, *, group: int, **sliding: Any
) -> Array:
    x, weights, bias = as_factors(xp, x, weights, bias)
    windows = Sliding(**sliding).onto(x.shape[2:], weights.shape[2:])
    return spread(xp, x, weights, windows, group, bias, _ALLOWANCE)


@portable("_conv_dx")
def conv_dx(xp: Any, *arrays: Array, group: int, transposed: bool, **sliding: Any) -> Array:
    x, weights, g = arrays
    place = Sliding(**sliding).onto if transposed else Sliding(**sliding).over
    windows = place(x.shape[2:], weights.shape[2:])
    g, weights, _ = as_factors(xp, g, weights, x[:0])
    return (correlate if transposed else spread)(xp, g, weights, windows, group)


@portable("_conv_dweights")
def conv_dweights(xp: Any, *arrays: Array, group: int, transposed: bool, **sliding: Any) -> Array:
    x, weights, g = as_factors(xp, *arrays)
    place = Sliding(**sliding).onto if transposed else Sliding(**sliding).over
    image, results = (g, x) if transposed else (x, g)
    return _weight_gradient(xp, image, results, place(x.shape[2:], weights.shape[2:]), group)


@portable("fold")
def fold_columns(
    xp: Any, x: Array, image_shape: Array, block_shape: Array, **sliding: Any
) -> Array:
    block = block_shape.tolist()
    windows = Sliding(**sliding).over(image_shape.tolist(), block)
    terms = x.reshape(len(x), x.shape[1] // prod(block), *block, *counts_of(windows))
    if xp is not np and x.dtype in FLOATS:
        return on_gpu("col2im", terms, None, windows=windows, dtype=x.dtype)
    image = blank_image(xp, terms.shape[:2], windows, compute_dtype(x.dtype))
    add_taps(image, widened(terms), windows)
    return image


@portable()
def fold_bp(
    xp: Any, x: Array, image_shape: Array, block_shape: Array, g: Array, **sliding: Any
) -> Array:
    windows = Sliding(**sliding).over(image_shape.tolist(), block_shape.tolist())
    return xp.ascontiguousarray(unfolded(xp, g, windows)).reshape(x.shape)
