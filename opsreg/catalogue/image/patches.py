"""Sliding windows over images whose axes are (batch, channels, *spatial)."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import Tensor
from opsreg.catalogue.nn.windows import DILATIONS, IMAGES, PADS, STRIDES, spatial, window_fits
from opsreg.core.dtypes import REALS
from opsreg.declaring import Attribute, Family, Mismatch, Sample

family = Family("patches")

Ints = tuple[int, ...]
_GEOMETRY = [STRIDES, DILATIONS, PADS]


def _windows(
    x: Tensor, value: Any, sizes: Ints, strides: Ints, dilations: Ints, pads: Ints
) -> tuple[Tensor, list[Any]]:
    """x padded, and for each spatial axis the positions in it, in shape (taps, windows)."""
    shape = x.shape
    if any(pads):
        x = ops.pad(x, pads, np.array(value).astype(x.dtype), list(range(2, x.ndim)))
    places = []
    for axis, taps in enumerate(sizes):
        stride, dilation = (each[axis] if each else 1 for each in (strides, dilations))
        room = x.shape[axis + 2] - (taps - 1) * dilation
        if room <= 0:
            raise Mismatch("x", f"room for a window of {taps} on axis {axis + 2}", shape)
        places.append(np.arange(taps)[:, None] * dilation + ops.range(0, room, stride))
    return x, places


@family.define(
    dtypes=REALS,
    attributes=[*_GEOMETRY, Attribute("value", "float", 0.0, "What the pads hold.")],
    ranges={"kernel_shape": "[1, inf)"},
    shapes={"x": IMAGES, "y": "batch channels _ _ ..."},
    dtype_of={"y": "x"},
    constraints=[window_fits],
    samples=[
        Sample((2, 2, 4, 5), kernel_shape=(2, 3), strides=(2, 1), pads=(1, 0, 0, 1), value=2),
        Sample((1, 1, 3), kernel_shape=(1,), strides=(1, 1), violates="window_fits"),
    ],
)
def extract_patches(
    x: Tensor,
    *,
    kernel_shape: tuple[int, ...],
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    value: float,
) -> Tensor:
    """Every window of x, in shape (batch, channels, *kernel_shape, *windows)."""
    x, places = _windows(x, value, kernel_shape, strides, dilations, pads)
    for axis, indices in enumerate(places):
        x = ops.gather(x, indices, axis=2 + 2 * axis)
    return ops.transpose(x, perm=(0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2)))


@family.define(
    attributes=_GEOMETRY,
    shapes=lambda x_rank: {
        "x": IMAGES,
        "weights": f"channels {spatial(x_rank, 'taps')}",
        "y": f"batch channels {spatial(x_rank)}",
    },
    dtype_of={"y": "x weights"},
    constraints=[window_fits],
    samples=[
        Sample((2, 3, 4, 5), (3, 2, 2), strides=(2, 1), dilations=(1, 2), pads=(1, 0, 0, 1)),
        Sample((1, 1, 3), (1, 1), strides=(1, 1), violates="window_fits"),
    ],
)
def dilate(x: Tensor, weights: Tensor, *, strides: Ints, dilations: Ints, pads: Ints) -> Tensor:
    """Greyscale dilation: the maximum of x + weights over each window. The pads never win."""
    sizes = weights.shape[1:]
    x, places = _windows(x, -math.inf, sizes, strides, dilations, pads)
    weights = ops.expand_dims(weights, list(range(-len(sizes), 0)))

    def term(tap: Ints) -> Tensor:
        rows = (each[k].tolist() for each, k in zip(places, tap, strict=True))
        steps = strides or [1] * len(sizes)
        cuts = (slice(row[0], row[-1] + 1, step) for row, step in zip(rows, steps, strict=True))
        return x[(..., *cuts)] + weights[(slice(None), *tap)]

    return functools.reduce(ops.maximum, map(term, itertools.product(*map(range, sizes))))
