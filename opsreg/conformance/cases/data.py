"""The kinds of data that fill an input."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from opsreg.conformance.cases.case import COARSE_LIMIT, COARSE_STEP, PERIOD_OF_LARGE
from opsreg.conformance.references.precision import Precision, precision_of
from opsreg.core.dtypes import FLOATS, INTEGERS, NARROW_FLOATS, Array, DType

Maker: TypeAlias = Callable[[Generator, int, Precision], Array]

_WORDS = np.array(["", "a", "Ab", "a b", "12", "-0.5", "naïve", "日本"], object)
# Around where exp(x) leaves each dtype's range, and where 1 + exp(-x) becomes 1.
_EXP_LIMITS = (8, 11.5, 17, 20, 21, 37, 50, 87, 89, 100, 105, 708, 710, 746, 1e4)


def _signs(rng: Generator, size: int) -> Array:
    return rng.integers(0, 2, size) * 2.0 - 1


def _ordinary(rng: Generator, size: int, precision: Precision) -> Array:
    return 2 * rng.standard_normal(size)


def _coarse(rng: Generator, size: int, precision: Precision) -> Array:
    values = rng.integers(0, COARSE_LIMIT + 2, size) * COARSE_STEP
    return values * _signs(rng, size)  # which gives both zeros


def _sweep(rng: Generator, size: int, precision: Precision) -> Array:
    """Half where activations bend, half spread evenly over the orders of magnitude."""
    spread = np.exp(rng.uniform(math.log(precision.eps / 64), math.log(1000), size))
    return np.where(rng.random(size) < 0.5, rng.uniform(0, 12, size), spread) * _signs(rng, size)


def _extreme(rng: Generator, size: int, precision: Precision) -> Array:
    eps, tiny, largest = precision
    small = (0, tiny * eps, tiny / 2, tiny, math.sqrt(tiny) / 4, eps * eps, eps, 1)
    large = (1 / eps, largest ** (1 / 3) * 4, math.sqrt(largest) * 4, largest / 16)
    pool = np.array([*small, *_EXP_LIMITS, *large])
    return drawn_from(rng, size, np.concatenate([pool, -pool]))


def _sprinkled(*specials: float) -> Maker:
    """A few among ordinary values, so that a reduction has clean lines too."""

    def make(rng: Generator, size: int, precision: Precision) -> Array:
        values = _ordinary(rng, size, precision)
        count = min(size, max(len(specials), math.isqrt(size) // 2))
        values[rng.choice(size, count, replace=False)] = np.resize(specials, count)
        return values

    return make


_FLOAT_DATA: dict[str, Maker] = {
    "ordinary": _ordinary,
    "upstream": lambda rng, size, _: rng.uniform(0.25, 2, size) * _signs(rng, size),
    "sparse": lambda rng, size, p: _ordinary(rng, size, p) * rng.integers(0, 2, size),
    "zero": lambda rng, size, _: np.zeros(size),
    "shifted": lambda rng, size, _: 40 + 8 * rng.standard_normal(size),
    "coarse": _coarse,
    "negative": lambda rng, size, _: -rng.uniform(0.5, 6, size),
    "near_one": lambda rng, size, _: (
        _signs(rng, size) * np.exp(rng.normal(0, 1 / (1 + size**0.5), size))
    ),
    "periodic": lambda rng, size, p: np.resize(_ordinary(rng, PERIOD_OF_LARGE, p), size),
    "overflowing": lambda rng, size, p: rng.standard_normal(size) * math.sqrt(p.largest) * 4,
    "sweep": _sweep,
    "extreme": _extreme,
    "nan": _sprinkled(math.nan),
    "infinite": _sprinkled(-math.inf, math.inf),
    "masked": _sprinkled(-math.inf),
    "tiny": lambda rng, size, p: rng.standard_normal(size) * p.eps * 8,
    "large": lambda rng, size, p: rng.standard_normal(size) * min(500, p.largest**0.35),
    "huge": lambda rng, size, p: rng.standard_normal(size) * p.largest**0.2,
    "offset": lambda rng, size, p: rng.standard_normal(size) + p.eps**-0.45,
}


def drawn_from(rng: Generator, size: int, pool: Array) -> Array:
    """Values of `pool` in random order: all of them, if there is room."""
    return rng.permutation(np.resize(rng.permutation(pool), size))


def around(points: Sequence[float], dtype: DType) -> Array:
    """Each point, its neighbours in `dtype`, and values a little further off."""
    centres = np.array(points)
    step = precision_of(dtype).ulp(centres)
    offsets = (0, step, -step, 64 * step, -64 * step, 2.0**-6, -(2.0**-6))
    return np.concatenate([centres, *(centres + offset for offset in offsets)])


def filled(rng: Generator, shape: Sequence[int], dtype: DType, kind: str) -> Array:
    if kind == "half_masked":  # as a padded sequence is, so that whole tiles hold nothing else
        array = filled(rng, shape, dtype, "ordinary")
        if dtype in FLOATS and shape:
            array[..., : shape[-1] * 3 // 4] = -np.inf
        return array
    return np.asarray(_values(rng, math.prod(shape), dtype, kind)).astype(dtype).reshape(shape)


def _values(rng: Generator, size: int, dtype: DType, kind: str) -> Array:
    if dtype in FLOATS:
        return _FLOAT_DATA[kind](rng, size, precision_of(dtype))
    if dtype in INTEGERS:
        return _integers(rng, size, dtype, kind)
    if dtype.hasobject:
        return rng.choice(_WORDS, size)
    if dtype.kind == "c":
        return rng.standard_normal(size) + 1j * rng.standard_normal(size)
    if dtype in NARROW_FLOATS:
        return rng.standard_normal(size).astype(np.float32)
    return rng.integers(0, 2, size) if dtype.kind == "b" else rng.integers(-8, 8, size)


def _integers(rng: Generator, size: int, dtype: DType, kind: str) -> Array:
    info = np.iinfo(dtype)
    if kind in ("huge", "extreme"):
        ends = [info.min, info.min + 1, info.max // 2 + 2, info.max - 1, info.max, 1, 3]
        return drawn_from(rng, size, np.array(ends, dtype))
    # Ordinary integers leave out 0, so that a division is not refused.
    magnitudes = rng.integers(0, 3, size) if kind == "coarse" else rng.integers(1, 8, size)
    if kind == "large":
        magnitudes = rng.integers(1, min(info.max, 30000), size)
    return magnitudes * _signs(rng, size) if info.min else magnitudes


def limited(array: Array, low: float, high: float) -> Array:
    """With each value outside the range, NaN included, replaced by one inside it."""
    values = array.astype(np.float64)
    start = low if math.isfinite(low) else min(high, 0) - 8
    end = high if math.isfinite(high) else max(low, 0) + 8
    drawn = np.random.default_rng(array.size).uniform(start, end, array.shape)
    drawn = np.asarray(drawn if array.dtype in FLOATS else np.rint(drawn)).astype(array.dtype)
    rounded = drawn.astype(np.float64)
    middle = np.array((start + end) / 2).astype(array.dtype)
    drawn = np.where((low <= rounded) & (rounded <= high), drawn, middle)
    return np.where((low <= values) & (values <= high), array, drawn)


def converted(array: Array, dtype: DType) -> Array:
    """A sample's array in the dtype under test."""
    return array.astype(str).astype(object) if dtype.hasobject else array.astype(dtype)
