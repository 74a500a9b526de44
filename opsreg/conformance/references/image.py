"""References for resizing and sampling images of floats."""

import itertools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from opsreg.conformance.references.table import Options, reference
from opsreg.core.dtypes import Array

_REACH = {"linear": 1, "cubic": 2}
_HALF = Fraction(1, 2)


def _weight(distance: Array, mode: str, a: float = -0.75) -> Array:
    """The triangle, or Keys' cubic."""
    d = abs(distance)
    if mode == "linear":
        return np.maximum(1 - d, 0)
    near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
    return np.select([d <= 1, d < 2], [near, far], 0)


def _centres(old: int, new: int, scale: Fraction, coordinates: str) -> list[Fraction]:
    """Where each output index lies on the input's axis, exactly, so that a tie is one."""
    step, first = 1 / scale, _HALF / scale - _HALF
    if coordinates == "align_corners":
        step = Fraction(old - 1, max(new - 1, 1))
    first = {
        "half_pixel": first,
        "pytorch_half_pixel": first * (new > 1),
        "half_pixel_symmetric": first + (old - new / scale) / 2,
        "tf_half_pixel_for_nn": _HALF / scale,
    }.get(coordinates, Fraction(0))
    return [first + index * step for index in range(new)]


def _nearest(centre: Fraction, rule: str) -> int:
    if rule.startswith("round"):
        return math.floor(centre + _HALF) if rule.endswith("ceil") else math.ceil(centre - _HALF)
    return math.floor(centre) if rule == "floor" else math.ceil(centre)


@reference()
def resize(x: Array, sizes: Array, scales: Array, roi: Array, *, options: Options) -> Array:
    axes, mode, coordinates = options["axes"], options["mode"], options["coordinates"]
    is_plain = coordinates != "tf_crop_and_resize" and options["aspect_ratio"] == "stretch"
    is_numeric = x.dtype.kind == "f" and np.isfinite(x).all()
    if not (is_plain and all(options["shape"]) and (is_numeric or mode == "nearest")):
        raise NotImplementedError
    for number, axis in enumerate(range(x.ndim) if axes is None else axes):
        old, new = x.shape[axis], options["shape"][axis]
        by_scale = scales is not None and scales.size
        scale = Fraction(float(scales[number])) if by_scale else Fraction(new, old)
        if scale == 1 and coordinates != "tf_half_pixel_for_nn":
            continue
        centres = _centres(old, new, scale, coordinates)
        if mode == "nearest":
            rule = options["nearest_mode"].replace("legacy", "ceil" if scale < 1 else "floor")
            x = x.take([_nearest(each, rule) for each in centres], axis, mode="clip")
            continue
        width = float(1 / scale) if options["antialias"] and scale < 1 else 1
        reach = math.ceil(_REACH[mode] * width)
        taps = np.array([math.floor(each) for each in centres]) + np.c_[-reach : reach + 1]
        distances = (taps - np.array(centres, float)) / width
        weights = _weight(distances, mode, options["cubic_coefficient"])
        weights *= ((taps >= 0) & (taps < old)) | (not options["exclude_outside"])
        read = np.moveaxis(x, axis, -1)[..., taps.clip(0, old - 1)]
        x = np.moveaxis((read * weights).sum(axis=-2) / weights.sum(axis=0), -1, axis)
    return x


def _kept_inside(at: Array, length: int, padding: str, align_corners: bool) -> Array:
    if padding == "reflection":
        start, span = (0, length - 1) if align_corners else (-0.5, length)
        at = start + span - abs((at - start) % (2 * span or 1) - span)
    return at if padding == "zeros" else at.clip(0, length - 1)


@reference()
def grid_sample(x: Array, grid: Array, *, mode: str, padding: str, align_corners: bool) -> Array:
    is_plain = x.dtype.kind == "f" and x.size and np.isfinite(x).all() and (abs(grid) < 1e4).all()
    if not is_plain:
        raise NotImplementedError
    choices: list[list[tuple[Array, Any]]] = []
    for axis, length in enumerate(x.shape[2:]):
        unit = (grid[..., -1 - axis] + 1) / 2
        at = unit * (length - 1) if align_corners else unit * length - 0.5
        at = at if mode == "cubic" else _kept_inside(at, length, padding, align_corners)
        if mode == "nearest":
            pairs = [(np.rint(at), 1)]
        else:
            taps = (np.floor(at) + step for step in range(1 - _REACH[mode], 1 + _REACH[mode]))
            pairs = [(tap, _weight(at - tap, mode)) for tap in taps]
        pairs = [(_kept_inside(tap, length, padding, align_corners), w) for tap, w in pairs]
        choices.append(
            [(tap.clip(0, length - 1), w * (tap >= 0) * (tap < length)) for tap, w in pairs]
        )
    images = np.arange(len(x)).reshape(-1, *[1] * (grid.ndim - 2))
    y: Array = 0
    for corner in itertools.product(*choices):
        read = np.moveaxis(x, 1, -1)[(images, *(tap.astype(int) for tap, _ in corner))]
        y = y + read * np.expand_dims(math.prod(weight for _, weight in corner), -1)
    return np.moveaxis(y, -1, 1)


@reference()
def affine_grid(theta: Array, size: Array, *, align_corners: bool) -> Array:
    lines = [
        np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1
        for n in size.ravel().tolist()[2:]
    ]
    points = np.meshgrid(*lines, indexing="ij")[::-1]
    return np.einsum("nij,j...->n...i", theta, np.stack([*points, np.ones(points[0].shape)]))
