"""Fourier transforms. Windows depend on host inputs alone, so NumPy makes them."""

from typing import Any

import numpy as np

from opsreg.core.dtypes import Array, DType

from ..support import portable, widened


def _as_numbers(xp: Any, x: Array) -> Array:
    """Real or complex numbers, from a last axis of 1 or 2."""
    x = widened(x)
    if x.shape[-1] == 2:
        x = xp.ascontiguousarray(x).view(np.promote_types(x.dtype, np.complex64))
    return x[..., 0]


def _as_parts(xp: Any, z: Array) -> Array:
    return xp.stack([z.real, z.imag], axis=-1)


@portable()
def dft(
    xp: Any, x: Array, length: Array | None, axis: Array | None, *, inverse: bool, onesided: bool
) -> Array:
    along = (-2 if axis is None else axis.item()) % x.ndim
    points = None if length is None else length.item()
    z = _as_numbers(xp, x)
    if not z.shape[along]:  # all of the signal is padding
        z = xp.zeros((*z.shape[:along], 1, *z.shape[along + 1 :]), z.dtype)
    if onesided and inverse:
        return xp.fft.irfft(z, points, along)[..., None]
    transform = xp.fft.rfft if onesided else xp.fft.ifft if inverse else xp.fft.fft
    return _as_parts(xp, transform(z, points, along))


@portable()
def stft(
    xp: Any,
    x: Array,
    frame_step: Array,
    window: Array | None,
    frame_length: Array | None,
    *,
    onesided: bool,
) -> Array:
    z = _as_numbers(xp, x) if x.ndim == 3 else widened(x)
    length = z.shape[1] if frame_length is None else frame_length.item()
    if window is not None:
        length = len(window)
    starts = xp.arange(0, z.shape[1] - length + 1, min(frame_step.item(), z.shape[1]))
    frames = z.take(starts[:, None] + xp.arange(length), axis=1)
    if window is not None:
        frames = frames * widened(window)
    return _as_parts(xp, (xp.fft.rfft if onesided else xp.fft.fft)(frames))


def _half_angles(size: Array, periodic: bool) -> Array:
    """Half of each point's angle, mirrored so that both ends of a window are exact."""
    count = size.item()
    period = count if periodic else count - 1
    if period < 1:
        return np.full(count, np.pi / 2)
    index = np.arange(count)
    return np.minimum(index, period - index) * (np.pi / period)


# The windows are written in sin(t / 2) ** 2, since 1 - cos(t) would cancel near their ends.


@portable()
def hann_window(xp: Any, size: Array, *, periodic: bool, dtype: DType) -> Array:
    return np.sin(_half_angles(size, periodic)) ** 2


@portable()
def hamming_window(
    xp: Any, size: Array, *, periodic: bool, dtype: DType, alpha: float, beta: float
) -> Array:
    return alpha - beta + 2 * beta * hann_window(xp, size, periodic=periodic, dtype=dtype)


@portable()
def blackman_window(xp: Any, size: Array, *, periodic: bool, dtype: DType) -> Array:
    hann = hann_window(xp, size, periodic=periodic, dtype=dtype)
    return hann * (0.36 + 0.64 * hann)


@portable()
def mel_weight_matrix(
    xp: Any,
    bands: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge_hertz: Array,
    upper_edge_hertz: Array,
    *,
    dtype: DType,
) -> Array:
    lower, upper = float(lower_edge_hertz.item()), float(upper_edge_hertz.item())
    corners, points = bands.item() + 2, dft_length.item()
    # Equal steps in mels are equal ratios of 700 + hertz.
    hertz = (700 + lower) * ((700 + upper) / (700 + lower)) ** (np.arange(corners) / corners) - 700
    edges = np.floor((points + 1) * hertz / sample_rate.item())
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(points // 2 + 1)[:, None]
    slope = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1, np.where((bins > left) & (bins < right), slope, 0))
