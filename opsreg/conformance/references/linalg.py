"""References for matrix products, determinants and Fourier transforms."""

import numpy as np

from opsreg.conformance.references.table import Options, reference, require_within
from opsreg.core.dtypes import Array

_LONGEST_TRANSFORM = 1100
"""The reference sums every term, so its work grows as the square."""


def _turned(x: Array, flag: bool) -> Array:
    return x.swapaxes(-1, -2) if flag and x.ndim > 1 else x


@reference("matmul", "wrapping_matmul")
def matmul(x: Array, y: Array, *, options: Options, previous: Array) -> Array:
    z = _turned(x, options["transpose_x"]) @ _turned(y, options["transpose_y"])
    z = _turned(z, options.get("transpose_z", False) and x.ndim > 1 and y.ndim > 1)
    z = options.get("alpha", 1) * z
    return z if previous is None else z + options["beta"] * previous


@reference()
def einsum(*xs: Array, equation: str) -> Array:
    """The op is defined as NumPy's, which this runs in its plainest form: one nest of loops."""
    return np.einsum(equation, *xs, optimize=False)


@reference()
def grouped_matmul(
    x: Array, weights: Array, groups: Array, bias: Array, *, transpose_weights: bool
) -> Array:
    require_within(groups, 0, len(weights) - 1, IndexError)
    weights = _turned(weights, transpose_weights)
    y = np.zeros((*groups.shape, weights.shape[2]), x.dtype)
    for group in np.unique(groups):
        rows, slots = np.nonzero(groups == group)
        y[rows, slots] = x[rows] @ weights[group] + (0 if bias is None else bias[group])
    return y


@reference()
def matrix_determinant(x: Array) -> Array:
    """By elimination, with the largest element of each column as its pivot."""
    size = x.shape[-1]
    if size > 64 or not np.isfinite(x).all():
        raise NotImplementedError
    result = np.ones(x.shape[:-2], x.dtype).ravel()
    a, each = x.reshape(len(result), size, size).copy(), np.arange(len(result))
    for column in range(size):
        row = column + abs(a[:, column:, column]).argmax(axis=1)
        a[each, row], a[each, column] = a[each, column], a[each, row]
        pivot = a[:, column, column].copy()
        result *= np.where(row == column, pivot, -pivot)
        factors = a[:, column + 1 :, column] / np.where(pivot == 0, 1, pivot)[:, None]
        a[:, column + 1 :] -= factors[:, :, None] * a[:, None, column]
    return result.reshape(x.shape[:-2])


def _transform(x: Array, points: int, sign: int) -> Array:
    """Of the axis before the last, which holds the real part and perhaps the imaginary one."""
    if points > _LONGEST_TRANSFORM or not np.isfinite(x).all():
        raise NotImplementedError
    signal = x[..., :points, 0] + (1j * x[..., :points, 1] if x.shape[-1] == 2 else 0j)
    angles = 8 * np.arctan(x.dtype.type(1)) * np.arange(points) / points
    turns = np.outer(np.arange(signal.shape[-1]), np.arange(points)) % points
    spectrum = signal @ np.exp(sign * 1j * angles)[turns]
    return np.stack([spectrum.real, spectrum.imag], axis=-1)


@reference()
def dft(x: Array, length: Array, axis: Array, *, inverse: bool, onesided: bool) -> Array:
    along = (-2 if axis is None else axis.item()) % x.ndim
    x = np.moveaxis(x, along, -2)
    given = x.shape[-2]
    points = length.item() if length is not None else 2 * given - 2 if onesided * inverse else given
    if onesided and inverse:  # every bin but the first and the middle one stands for two
        bins = np.arange(given)[:, None]
        x = x * np.select([2 * bins > points, 2 * bins % points == 0], [0, 1], 2)
    y = _transform(x, points, 1) / points if inverse else _transform(x, points, -1)
    if onesided:
        y = y[..., :1] if inverse else y[..., : points // 2 + 1, :]
    return np.moveaxis(y, -2, along)


@reference()
def stft(x: Array, step: Array, window: Array, frame_length: Array, *, onesided: bool) -> Array:
    x = x[..., None] if x.ndim == 2 else x
    if window is None:
        window = np.ones(x.shape[1] if frame_length is None else frame_length.item())
    length = len(window)
    starts = np.arange(0, x.shape[1] - length + 1, step.item())
    y = _transform(x[:, starts[:, None] + np.arange(length)] * window[:, None], length, -1)
    return y[:, :, : length // 2 + 1] if onesided else y


def _cosine_window(size: Array, options: Options, *weights: float) -> Array:
    if options["dtype"].kind in "iu":  # the truncation of a value near 1 is a matter of rounding
        raise NotImplementedError
    count, periodic = size.item(), options["periodic"]
    is_lone = count <= 1 and not periodic
    turns = np.ones(count) / 2 if is_lone else np.arange(count) / (count - (not periodic))
    return sum(weight * np.cos(2 * np.pi * n * turns) for n, weight in enumerate(weights))


@reference("hamming_window", "hann_window")
def raised_cosine(size: Array, *, options: Options, alpha: float = 0.5, beta: float = 0.5) -> Array:
    return _cosine_window(size, options, alpha, -beta)


@reference()
def blackman_window(size: Array, *, options: Options) -> Array:
    return _cosine_window(size, options, 0.42, -0.5, 0.08)
