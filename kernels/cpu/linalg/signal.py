"""dft, stft and its gradient: the portable kernels, with compiled transforms under them."""

import math
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT32, Array, compute_dtype
from opsreg.core.function_kernel import function_kernel
from opsreg.core.kernel import Call
from opsreg.core.registry import builtin_kernel

from ...portable.linalg import signal
from ..jit.compiler import host_is_supported, native_kernel
from ..jit.vectors import CACHE_LINE_BYTES, ITEM
from ..product.small_gemm import launch, scratch_chunk
from .fft import LANES, RADICES, Kind, Sizes, emit_transforms

MOST_POINTS = 8192
"""The strips of a longer transform would not stay in cache."""
FEWEST_SIGNALS = 3
_COMPLEX = np.dtype(np.complex64)


@lru_cache(maxsize=16)
def _roots(points: int) -> Array:
    """exp(-pi i k / points) for a whole turn."""
    roots = np.exp(-1j * np.pi / points * np.arange(2 * points))
    return roots.round(14).astype(_COMPLEX)  # a quarter turn is then exact


def _points(kind: Kind, n: int) -> int:
    """Of the complex transform that the kernel runs, or 0 if it has none for this length."""
    points, odd = divmod(n, 2) if kind in (Kind.RFFT, Kind.IRFFT) else (n, 0)
    fits = not odd and 0 < points <= MOST_POINTS
    return points if fits and not pow(math.prod(RADICES), points.bit_length(), points) else 0


def _transform(kind: Kind, z: Array, n: int | None = None, norm: str | None = None) -> Array:
    """Like NumPy's function of that name, along the last axis."""
    n, leading = n or z.shape[-1], z.shape[:-1]
    signals, points, is_real = math.prod(leading), _points(kind, n), z.dtype.kind != "c"
    if not points or signals < FEWEST_SIGNALS:
        return getattr(np.fft, kind.name.lower())(z, n, norm=norm)
    z = z[..., : points + 1 if kind is Kind.IRFFT else n].reshape(signals, -1)
    x = np.ascontiguousarray(z, FLOAT32 if is_real else _COMPLEX).view(FLOAT32)
    y = np.empty((signals, 2 * (points + (kind is Kind.RFFT))), FLOAT32)
    divides = (kind in (Kind.IFFT, Kind.IRFFT)) != (norm == "forward")
    scale = (0.5 if kind is Kind.RFFT else 1.0) / (n if divides else 1)
    units = -(-signals // LANES)
    chunk = scratch_chunk(units)
    room = 2 * (points + 1) * LANES + CACHE_LINE_BYTES // ITEM
    launch(
        native_kernel(emit_transforms, kind, is_real and kind is not Kind.RFFT),
        Sizes(signals, points, x.shape[1], y.shape[1], scale, chunk),
        (x, y, _roots(points), np.empty((-(-units // chunk), 2, room), FLOAT32)),
        units=units,
        chunk=chunk,
        products=y.size * 4 * points.bit_length(),
    )
    return (y if kind is Kind.IRFFT else y.view(_COMPLEX)).reshape(*leading, -1)


class _NumPy:
    """NumPy, but for its transforms."""

    fft = SimpleNamespace(**{kind.name.lower(): partial(_transform, kind) for kind in Kind})

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def _dft(x: Array, length: Array, axis: Array, *, inverse: bool, onesided: bool) -> Array:
    """Dense signals are one job, with no copy on a single thread before it or after it."""
    kind = Kind["I" * inverse + "R" * onesided + "FFT"]
    n = 2 * (x.shape[-2] - 1) if kind is Kind.IRFFT else x.shape[-2]
    n = n if length is None else length.item()
    is_last = axis is None or axis.item() % x.ndim == x.ndim - 2
    is_dense = x.size and x.dtype == FLOAT32 and x.flags.c_contiguous
    if not (is_last and is_dense and _points(kind, n)):
        return signal.dft(_NumPy(), x, length, axis, inverse=inverse, onesided=onesided)
    z = x.view(_COMPLEX) if x.shape[-1] == 2 else x
    return np.ascontiguousarray(_transform(kind, z[..., 0], n))[..., None].view(FLOAT32)


def _is_single(call: Call) -> bool:
    dtypes = [spec.dtype for name in ("x", "window", "g") if (spec := call.arguments.get(name))]
    return compute_dtype(*dtypes) == FLOAT32 and host_is_supported()


for _op in ("dft", "stft", "stft_bp"):
    _function = _dft if _op == "dft" else partial(getattr(signal, _op), _NumPy())
    builtin_kernel(_op, function_kernel("cpu", _function, usable=_is_single, rounds=True))
