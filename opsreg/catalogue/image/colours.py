"""Colour spaces, and changes of hue, saturation and contrast."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import (
    Axes,
    Tensor,
    as_dtype_of,
    axes_in_range,
    rounded_once,
    widened,
)
from opsreg.catalogue.signatures import LIKE_X, axis_names
from opsreg.core.opdef import OpDef
from opsreg.core.rules import normal_axis
from opsreg.declaring import Attribute, Family, Sample

family = Family("colours")

_AXIS = Attribute("axis", "axis", -1, "That of the three channels.", position="i0")
_COLOURS = np.array([[0.875, 0.25, 0.5], [0.125, 0.75, 0.375], [0.3125, 0.0625, 0.9375]])
_LUMA = (0.299, 0.587, 0.114)


def _of_colours(
    sample: Any = None, made: int = 3, **options: Any
) -> Callable[[Callable[..., Any]], OpDef]:
    def shapes(x_rank: int, axis: int) -> dict[str, str]:
        x, y, at = axis_names(x_rank), axis_names(x_rank), normal_axis(axis, x_rank)
        x[at], y[at] = "channels=3", f"channels={made}"
        return {"x": " ".join(x), "y": " ".join(y)}

    return family.define(
        attributes=[_AXIS],
        shapes=shapes,
        dtype_of={"y": "x"},
        infer=None,
        samples=[Sample(_COLOURS, **sample or {})],
        **options,
    )


def _channels(x: Tensor, axis: int) -> Sequence[Tensor]:
    """In 32 bits or more. One split, since each slice's gradient would be as large as x."""
    return widened(*ops.split(x, parts=3, axis=axis))


def _joined(x: Tensor, channels: Iterable[Tensor], axis: int) -> Tensor:
    """Each is rounded to the dtype of x first, so that no wider array is stored."""
    return ops.concat(*(as_dtype_of(each, x.dtype) for each in channels), axis=axis)


def _define_linear(name: str, doc: str, *rows: Sequence[float]) -> None:
    @_of_colours(made=len(rows), name=name, doc=doc)
    def mixed(x: Tensor, *, axis: int) -> Tensor:
        a, b, c = _channels(x, axis)
        return _joined(x, (a * p + b * q + c * r for p, q, r in rows), axis)


_define_linear("rgb_to_gray", "The luma. The axis stays, with size 1.", (0.2989, 0.587, 0.114))
_define_linear(
    "rgb_to_yuv",
    "Luma and two colour differences, as in PAL.",
    _LUMA,
    (-0.14714119, -0.2888691, 0.43601035),
    (0.61497538, -0.51496512, -0.10001026),
)
_define_linear(
    "yuv_to_rgb",
    "The inverse of `rgb_to_yuv`.",
    (1, 0, 1.13988303),
    (1, -0.394642334, -0.58062185),
    (1, 2.03206185, 0),
)
_define_linear(
    "rgb_to_yiq",
    "Luma and two colour differences, as in NTSC.",
    _LUMA,
    (0.59590059, -0.27455667, -0.32134392),
    (0.2115, -0.52273617, 0.31119955),
)
_define_linear(
    "yiq_to_rgb",
    "The inverse of `rgb_to_yiq`.",
    (1, 0.95598634, 0.6208248),
    (1, -0.27201283, -0.64720424),
    (1, -1.10674021, 1.70423049),
)


def _ratio(x: Tensor, divisor: Tensor) -> Tensor:
    return ops.select(divisor == 0, 0, x / ops.select(divisor == 0, 1, divisor))


def _hue_and_range(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """The hue in sixths of a turn, the largest channel, and how far the smallest is below it."""
    r, g, b = _channels(x, axis)
    top = ops.maximum(ops.maximum(r, g), b)
    chroma = top - ops.minimum(ops.minimum(r, g), b)
    others = ops.select(g == top, _ratio(b - r, chroma) + 2, _ratio(r - g, chroma) + 4)
    return ops.select(r == top, _ratio(g - b, chroma), others), top, chroma


def _as_rgb(sixths: Tensor, top: Tensor, chroma: Tensor) -> list[Tensor]:
    places = ((sixths + offset) % 6 for offset in (5, 3, 1))
    return [top - chroma * ops.clip(ops.minimum(k, 4 - k), 0, 1) for k in places]


@_of_colours()
def rgb_to_hsv(x: Tensor, *, axis: int) -> Tensor:
    """Hue from 0 to 1, saturation and value."""
    sixths, top, chroma = _hue_and_range(x, axis)
    hue = ops.select(sixths < 0, sixths + 6, sixths) / 6
    return _joined(x, (hue, _ratio(chroma, top), top), axis)


@_of_colours()
def hsv_to_rgb(x: Tensor, *, axis: int) -> Tensor:
    """The inverse of `rgb_to_hsv`. The hue wraps."""
    hue, saturation, value = _channels(x, axis)
    return _joined(x, _as_rgb(hue * 6, value, value * saturation), axis)


@_of_colours({"turns": 0.3})
def shift_hue(x: Tensor, *, turns: float = 0.0, axis: int) -> Tensor:
    """RGB colours moved round the colour wheel."""
    sixths, top, chroma = _hue_and_range(x, axis)
    return _joined(x, _as_rgb(sixths + 6 * turns, top, chroma), axis)


@_of_colours({"factor": 0.6})
def scale_saturation(x: Tensor, *, factor: float = 1.0, axis: int) -> Tensor:
    """RGB colours with their saturation multiplied, and held from 0 to 1."""
    sixths, top, chroma = _hue_and_range(x, axis)
    chroma = top * ops.clip(_ratio(chroma, top) * factor, 0, 1)
    return _joined(x, _as_rgb(sixths, top, chroma), axis)


@family.define(
    **LIKE_X,
    constraints=[axes_in_range],
    samples=[
        Sample((2, 4, 3), factor=1.5, axes=(0, 1)),
        Sample((2,), axes=(1,), violates="axes_in_range"),
    ],
)
@rounded_once
def scale_contrast(x: Tensor, *, factor: float = 1.0, axes: Axes = None) -> Tensor:
    """x with its distance from the mean over some axes multiplied."""
    mean = ops.reduce_mean(x, axes=axes, keepdims=True)
    return (x - mean) * factor + mean
