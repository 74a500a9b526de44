"""Fourier transforms. Windows depend on host inputs alone, so NumPy makes them."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array, DType, compute_dtype, promote

from ..pieces import fitting, pieces
from ..support import portable, widened


def _as_numbers(xp: Any, x: Array) -> Array:
    """Real or complex numbers, from a last axis of 1 or 2."""
    x = widened(x)
    if x.shape[-1] == 2:
        x = xp.ascontiguousarray(x).view(np.promote_types(x.dtype, np.complex64))
    return x[..., 0]


def _as_parts(xp: Any, z: Array) -> Array:
    """With a last axis of 2 for complex numbers, and of 1 for real ones."""
    return xp.ascontiguousarray(z)[..., None].view(z.real.dtype)


def _signal_axis(x: Array, axis: Array | None) -> int:
    return int((-2 if axis is None else axis.item()) % x.ndim)


def _some_signals(xp: Any, x: Array, y: Array, along: int) -> Iterator[tuple[Array, Array]]:
    """Views of a few signals of both arrays at a time, with the points as the last axis but one."""
    x, y = (xp.moveaxis(z, along, -2)[None] for z in (x, y))
    longest = x.shape.index(count := max(x.shape[:-2]))
    for some in pieces(count, fitting(xp, max(x.size, y.size) // count)):
        index = (*[slice(None)] * longest, some)
        yield x[index], y[index]


def _real_inverse(xp: Any, z: Array, points: int, norm: str | None = None) -> Array:
    """NumPy ignores the imaginary parts of the end bins, but cuFFT requires them to be 0."""
    if not isinstance(z, np.ndarray):
        z = z.copy()
        z.imag[..., 0] = 0
        if points % 2 == 0:
            z.imag[..., points // 2 :] = 0
    return xp.fft.irfft(z, points, norm=norm)


@portable()
def dft(
    xp: Any, x: Array, length: Array | None, axis: Array | None, *, inverse: bool, onesided: bool
) -> Array:
    along, is_real = _signal_axis(x, axis), onesided and inverse
    points = 2 * (x.shape[along] - 1) if is_real else x.shape[along]
    points = points if length is None else length.item()
    bins = points // 2 + 1 if onesided and not inverse else points
    shape = (*x.shape[:along], bins, *x.shape[along + 1 : -1], 1 if is_real else 2)
    if not x.size:  # all of the signal is padding
        return xp.zeros(shape, x.dtype)
    y, transform = xp.empty(shape, x.dtype), getattr(xp.fft, "i" * inverse + "r" * onesided + "fft")
    transform = partial(_real_inverse, xp) if is_real else transform
    for signals, target in _some_signals(xp, x, y, along):
        target[...] = _as_parts(xp, transform(_as_numbers(xp, signals), points))
    return y


def _framed(xp: Any, z: Array, length: int, step: int) -> Array:
    """A view of shape (batch, frames, length)."""
    shape = (len(z), (z.shape[1] - length) // step + 1, length)
    strides = (z.strides[0], z.strides[1] * step, z.strides[1])
    return xp.lib.stride_tricks.as_strided(z, shape, strides)


def _signal_and_frame(
    xp: Any, x: Array, step: Array, window: Array | None, length: Array | None
) -> tuple[Array, int, int]:
    """The signal as numbers, the length of a frame, and the step between frames."""
    z = _as_numbers(xp, x) if x.ndim == 3 else widened(x)
    size = z.shape[1] if length is None else length.item()
    return z, size if window is None else len(window), min(step.item(), z.shape[1])


def _some_frames(xp: Any, frames: Array) -> Iterator[tuple[slice, slice]]:
    batch, count, length = frames.shape
    together = fitting(xp, 4 * length)
    return itertools.product(pieces(batch, together // count), pieces(count, together))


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
    z, length, step = _signal_and_frame(xp, x, frame_step, window, frame_length)
    frames = _framed(xp, z, length, step)
    dtype = promote(x.dtype, (x if window is None else window).dtype)
    y = xp.empty((*frames.shape[:2], length // 2 + 1 if onesided else length, 2), dtype)
    for some in _some_frames(xp, frames):
        windowed = frames[some] if window is None else frames[some] * widened(window)
        y[some] = _as_parts(xp, (xp.fft.rfft if onesided else xp.fft.fft)(windowed))
    return y


def _overlap_add(total: Array, frames: Array, step: int) -> None:
    """Add to a framed view, in as few parts as do not overlap themselves."""
    count, length = frames.shape[1:]
    if count * step < length:
        for frame in range(count):
            total[:, frame] += frames[:, frame]
    else:
        for points in pieces(length, step):
            total[..., points] += frames[..., points]


@portable()
def stft_bp(
    xp: Any,
    x: Array,
    frame_step: Array,
    window: Array | None,
    frame_length: Array | None,
    g: Array,
    *,
    onesided: bool,
) -> tuple[Array, ...]:
    z, length, step = _signal_and_frame(xp, x, frame_step, window, frame_length)
    dz, dwindow = xp.zeros(z.shape, z.dtype), xp.zeros(length, np.float64)
    frames, dframes = (_framed(xp, each, length, step) for each in (z, dz))
    for some in _some_frames(xp, frames):
        bins = _as_numbers(xp, g[some].astype(compute_dtype(g.dtype, x.dtype), order="C"))
        if onesided:  # these bins stand for their mirror images too
            bins[..., 1 : (length + 1) // 2] /= 2
        d = (partial(_real_inverse, xp) if onesided else xp.fft.ifft)(bins, length, norm="forward")
        d = d if z.dtype.kind == "c" else d.real
        if window is not None:
            dwindow += (d * frames[some].conj()).real.sum(axis=(0, 1), dtype=np.float64)
            d = d * widened(window)
        _overlap_add(dframes[some], d, step)
    dx = _as_parts(xp, dz).reshape(x.shape)
    return (dx,) if window is None else (dx, dwindow)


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
