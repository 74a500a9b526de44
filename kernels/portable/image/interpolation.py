"""What resizing and sampling share: the filters, and reading between the pixels of images."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from opsreg.core.dtypes import FLOAT64, INTEGERS, Array, DType, compute_dtype


def cubic_filter(xp: Any, distance: Array, a: float) -> Array:
    """Keys' cubic. It is factored so as to be exactly 0 at distances 1 and 2."""
    near = (distance - 1) * ((a + 2) * distance * distance - distance - 1)
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return xp.where(distance >= 2, 0.0, xp.where(distance > 1, far, near))


def interpolation_dtype(dtype: DType) -> DType:
    if dtype in INTEGERS or dtype.kind == "b":
        return FLOAT64
    return compute_dtype(dtype)


def saturated(xp: Any, whole: Array, dtype: DType) -> Array:
    """Whole floats as integers of `dtype`, clamped to its range. NaN becomes 0."""
    limits = np.iinfo(dtype)
    too_large = whole >= float(limits.max)
    inside = xp.where(too_large | xp.isnan(whole), 0.0, xp.maximum(whole, float(limits.min)))
    return xp.where(too_large, dtype.type(limits.max), inside.astype(dtype))


class Tap(NamedTuple):
    """For each point, the index of one neighbour along one axis and its weight."""

    position: Array
    """Whole floats, which may lie outside the image."""
    weight: Array


def linear_taps(xp: Any, position: Array) -> list[Tap]:
    below = xp.floor(position)
    return [Tap(below, 1 - (position - below)), Tap(below + 1, position - below)]


class Pixels:
    """A batch of images of shape (images, channels, *lengths), with zeros all around each."""

    def __init__(self, xp: Any, images: Array, dtype: DType) -> None:
        count, channels, *self.lengths = images.shape
        self.xp = xp
        self.area = math.prod(self.lengths)
        # With a pixel to a row, one index fetches every channel. The last row stands for outside.
        self.rows = xp.empty((count * self.area + 1, channels), dtype)
        self.rows[:-1].reshape(count, *self.lengths, channels)[...] = xp.moveaxis(images, 1, -1)
        self.rows[-1] = "" if dtype.hasobject else 0

    def at(self, image: Array, positions: Sequence[Array]) -> Array:
        """The pixels at whole positions, one array for each axis. Channels come last."""
        row, inside = image, True
        for position, length in zip(positions, self.lengths, strict=True):
            within = (position >= 0) & (position < length)
            row = row * length + self.xp.where(within, position, 0).astype(np.int64)
            inside = within & inside
        return self.rows.take(self.xp.where(inside, row, len(self.rows) - 1), axis=0)

    def weighted(self, image: Array, taps: Sequence[Sequence[Tap]]) -> Iterator[Array]:
        """Each neighbour of the points times its weight, given the taps along each axis."""
        for corner in product(*taps):
            term = self.at(image, [tap.position for tap in corner])
            weight: Array = math.prod(tap.weight for tap in corner)
            term *= weight.astype(term.dtype)[..., None]
            yield term

    def interpolated(self, image: Array, taps: Sequence[Sequence[Tap]]) -> Array:
        terms = self.weighted(image, taps)
        total = next(terms)
        for term in terms:
            total += term
        return total
