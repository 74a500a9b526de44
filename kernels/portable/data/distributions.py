"""Random numbers that NumPy draws on the CPU, whichever device they are for."""

from typing import Any

import numpy as np

from opsreg.core import draws
from opsreg.core.dtypes import Array, DType
from opsreg.core.errors import Mismatch

from ..pieces import fitting, pieces
from ..support import in_float64, on_host, portable
from .random import seeded_generator

_LARGEST_MEAN = 2.0**62


def _generator(seed: int | None) -> Any:
    return draws.generator() if seed is None else seeded_generator(seed)


@portable()
def draw_gamma(xp: Any, alpha: Array, rate: Array, *, seed: int | None) -> Array:
    alpha, rate = np.broadcast_arrays(*(on_host(xp, in_float64(x)) for x in (alpha, rate)))
    if not ((alpha > 0) & (rate > 0)).all():
        raise Mismatch("alpha, rate", "positive numbers", np.minimum(alpha, rate).min())
    return _generator(seed).standard_gamma(alpha, alpha.shape) / rate


@portable()
def draw_poisson(xp: Any, mean: Array, *, seed: int | None) -> Array:
    generator, means, counts = _generator(seed), mean.reshape(-1), np.empty(mean.size, mean.dtype)
    for some in pieces(mean.size, fitting(np, 1)):
        part = on_host(xp, in_float64(means[some]))
        if not (is_valid := (part >= 0) & (part < _LARGEST_MEAN)).all():
            raise Mismatch("mean", "numbers from 0 to 2**62", part[~is_valid][0])
        counts[some] = generator.poisson(part)
    return counts.reshape(mean.shape)


@portable()
def draw_integers(
    xp: Any, shape: Array, *, low: int, high: int, dtype: DType, seed: int | None
) -> Array:
    generator = _generator(seed)
    draw = generator.integers if seed is None else generator.randint
    return draw(low, high, tuple(shape.reshape(-1).tolist()), dtype)


@portable()
def shuffle(xp: Any, x: Array, *, axis: int, seed: int | None) -> Array:
    return x.take(xp.asarray(_generator(seed).permutation(x.shape[axis])), axis)


@portable()
def crop_at_random(xp: Any, x: Array, shape: Array, *, seed: int | None) -> Array:
    sizes = shape.reshape(-1).astype(np.int64)
    starts = (_generator(seed).random(x.ndim) * (x.shape - sizes + 1)).astype(np.int64)
    return x[(*map(slice, starts.tolist(), (starts + sizes).tolist()), ...)]
