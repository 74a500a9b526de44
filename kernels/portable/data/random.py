"""Random numbers. They are drawn on the CPU, so that a seed means the same on every device."""

import math
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOAT64, FLOATS, Array, DType
from opsreg.core.errors import Mismatch

from ..conversion import converted, decoded
from ..pieces import fitting, pieces
from ..support import in_float64, portable, widened


def _generator(seed: int | None) -> Any:
    """NumPy promises never to change RandomState's stream. Its newer generator is quicker."""
    return np.random.default_rng() if seed is None else np.random.RandomState(seed % 2**32)


def _uniform(xp: Any, shape: tuple[int, ...], seed: int | None) -> Array:
    return xp.asarray(_generator(seed).random(shape))


@portable()
def random_uniform(
    xp: Any, shape: Array, *, low: float, high: float, dtype: DType, seed: int | None
) -> Array:
    u = _uniform(np, tuple(shape.tolist()), seed)
    y = converted(np, np.asarray(low * (1 - u) + high * u), dtype)
    # A number that was rounded up to high goes round to low, which keeps the spread even.
    return np.where(in_float64(y) < high, y, np.asarray(low).astype(dtype))


@portable()
def random_normal(
    xp: Any, shape: Array, *, mean: float, scale: float, dtype: DType, seed: int | None
) -> Array:
    return np.asarray(_generator(seed).normal(mean, scale, tuple(shape.tolist()))).astype(dtype)


@portable()
def bernoulli(xp: Any, p: Array, *, dtype: DType | None, seed: int | None) -> Array:
    return _uniform(xp, p.shape, seed) < in_float64(p)


@portable()
def multinomial(
    xp: Any, logits: Array, *, sample_size: int, dtype: DType, seed: int | None
) -> Array:
    logits = in_float64(logits)
    peaks = logits.max(axis=1, keepdims=True)
    if not xp.isfinite(peaks).all():
        raise Mismatch("logits", "a finite largest number in each row", "NaN or infinity")
    totals = xp.cumsum(xp.exp(logits - peaks), axis=1)
    targets = _uniform(xp, (len(logits), sample_size), seed) * totals[:, -1:]
    # A binary search in all rows at once, for how many of the totals each target has passed.
    last = logits.shape[1] - 1
    passed = xp.zeros(targets.shape, np.int64)
    for bit in reversed(range(last.bit_length())):
        trial = xp.minimum(passed + (1 << bit), last)
        passed = xp.where(xp.take_along_axis(totals, trial - 1, axis=1) <= targets, trial, passed)
    return passed


def dropped_share(ratio: Array | None, training: Array | None) -> float:
    if training is not None and not training.item():
        return 0.0
    return 0.5 if ratio is None else float(ratio.astype(FLOAT64).item())


def require_seed(dropped: float, seed: int | None) -> None:
    if dropped and seed is None:
        raise Mismatch("seed", "the forward call's, to draw the same mask again", None)


def _mask(xp: Any, shape: tuple[int, ...], dropped: float, seed: int | None) -> Array:
    if not dropped:
        return xp.ones(shape, bool)
    mask, generator = np.empty(math.prod(shape), bool), _generator(seed)
    for some in pieces(mask.size, fitting(np, 1)):
        mask[some] = generator.random(some.stop - some.start) >= dropped
    return xp.asarray(mask.reshape(shape))


def _masked(xp: Any, x: Array, mask: Array, dropped: float, dtype: DType) -> Array:
    if not dropped and x.dtype == dtype:
        return x
    y, flat, kept = xp.empty(x.size, dtype), x.reshape(-1), mask.reshape(-1)
    for some in pieces(x.size, fitting(xp, 1)):
        wide = widened(decoded(xp, flat[some]))
        wide = in_float64(wide) if dtype == FLOAT64 else wide
        y[some] = converted(xp, wide * kept[some] / (1 - dropped), dtype)
    return y.reshape(x.shape)


@portable()
def dropout(
    xp: Any, x: Array, ratio: Array | None, training: Array | None, *, seed: int | None
) -> tuple[Array, Array]:
    dropped = dropped_share(ratio, training)
    mask = _mask(xp, x.shape, dropped, seed)
    return _masked(xp, x, mask, dropped, x.dtype), mask


@portable("_dropout_bp")
def dropout_bp_by_mask(
    xp: Any, x: Array, ratio: Array | None, training: Array | None, mask: Array, g: Array, **_: Any
) -> Array:
    dtype = x.dtype if x.dtype in FLOATS else g.dtype
    return _masked(xp, g, mask, dropped_share(ratio, training), dtype)


@portable()
def dropout_bp(
    xp: Any, x: Array, ratio: Array | None, training: Array | None, g: Array, *, seed: int | None
) -> Array:
    dropped = dropped_share(ratio, training)
    require_seed(dropped, seed)
    return dropout_bp_by_mask(xp, x, ratio, training, _mask(xp, x.shape, dropped, seed), g)
