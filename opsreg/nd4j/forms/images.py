"""Resizing, colours and boxes. Images are NHWC or HWC, and sizes are (height, width)."""

import math
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of, flat, rounded_once
from opsreg.catalogue.image.resampling import area_taps, cubic, weighted_along
from opsreg.core.dtypes import FLOAT32, INT64, REALS, Array
from opsreg.core.opdef import Sample
from opsreg.core.registry import BUILTINS, lookup
from opsreg.core.spec import TensorSpec
from opsreg.nd4j.arguments import INT32, expect, ints, vector, whole
from opsreg.nd4j.checks import as_floats
from opsreg.nd4j.declaring import Function, form
from opsreg.nd4j.kinds import Count, Float, Host, Index, Ints, Real, Scalar, Share

_IMAGE, _SIZE = (2, 3, 5, 2), np.array([4, 3])
_SAMPLES = Sample(_IMAGE, _SIZE), Sample((2, 0, 5, 2), _SIZE, violates="has_pixels")
_RESIZED = {
    "x": ["batch height width channels", "height width channels"],
    "size_input": vector("2"),
    "y": ["batch _ _ channels", "_ _ channels"],
}


def has_pixels(x: TensorSpec) -> None:
    """The height and the width of x are 1 or more."""
    expect(0 not in x.shape[-3:-1], "x", "images that have pixels", f"shape {x.shape}")


_RESIZING: Any = {"shapes": _RESIZED, "constraints": [has_pixels]}


def _scale(old: int, new: int, align: bool) -> Any:
    """In float32, because which pixel a position falls in depends on its rounding."""
    shrink = int(align and new > 1)
    return np.float32(old - shrink) / np.float32(new - shrink)


def _places(old: int, new: int, align: bool, half: bool) -> Array:
    offset = np.float32(0.5 * half)
    return (np.arange(new, dtype=FLOAT32) + offset) * _scale(old, new, align) - offset


def _nearest(x: Any, axis: int, new: int, align: bool, half: bool) -> Any:
    places = _places(x.shape[axis], new, align, half) + np.float32(0.5 * (align or half))
    return ops.gather(x, places.astype(INT64).clip(0, x.shape[axis] - 1), axis=axis)


def _linear(x: Any, axis: int, new: int, align: bool, half: bool) -> Any:
    mode = "align_corners" if align else "half_pixel" if half else "asymmetric"
    return ops.resize(x, [new], axes=[axis], mode="linear", coordinates=mode)


def _cubic(x: Any, axis: int, new: int, align: bool, half: bool) -> Any:
    centres = _places(x.shape[axis], new, align, half).astype(float)[:, None]
    fractions, offsets = np.rint(centres % 1 * 1024) / 1024, np.arange(-1, 3)
    places = np.floor(centres) + offsets
    weights = cubic(abs(offsets - fractions), 0, 0.75 - half / 4)
    if half:
        weights *= (places >= 0) & (places < x.shape[axis])
        weights /= weights.sum(axis=1, keepdims=True)
    return weighted_along(x, axis, places, weights)


def _area(x: Any, axis: int, new: int, align: bool, half: bool) -> Any:
    shrink = int(align and new > 1)
    return weighted_along(x, axis, *area_taps(new, (x.shape[axis] - shrink) / (new - shrink) or 1))


def _size(size: Ints) -> Ints:
    expect(len(size) == 2 and min(size) > 0, "size", "a height and a width above 0", size)
    return size


@rounded_once
def _resized(x: Any, *, size: Ints, along: Function, align: bool, half: bool) -> Any:
    expect(not (align and half), "align, half", "one of them at most", "both")
    x = x if along is _nearest else as_floats(x)
    for axis, new in enumerate(_size(size), x.ndim - 3):
        x = along(x, axis, new, align, half)
    return x


def _declare_resize(name: str, doc: str, along: Function, flags: str = "align half") -> None:
    doc += " `align` joins the corner pixels' centres, and `half` their outer edges."
    gives = "x" if along is _nearest else "x float"

    @form(*_SAMPLES, name=name, doc=doc, i="size", b=flags, gives=gives, **_RESIZING)
    def resize(x: Real, size: Ints = (), *, align: bool = False, half: bool = False) -> Any:
        return _resized(x, size=size[:2], along=along, align=align, half=half)


_declare_resize("resize_bilinear", "Linear interpolation.", _linear)
_declare_resize("resize_nearest_neighbor", "The nearest pixel.", _nearest)
_declare_resize("resize_bicubic", "Keys' interpolation, in steps of 1/1024.", _cubic)
_declare_resize("resize_area", "The mean over each new pixel.", _area, "align")
_METHODS = [_linear, _nearest, _cubic, _area]


@form(*_SAMPLES, b="align keep_aspect", gives="x float", **_RESIZING)
def resize_images(
    x: Real,
    size_input: Host = None,
    method_input: Scalar = None,
    *,
    size_and_method: Ints = (),
    align: bool = False,
    keep_aspect: bool = False,
) -> Any:
    """Resizing by method 0 bilinear, 1 nearest, 2 bicubic or 3 area.

    The list is the size, unless that is an input, and then the method.
    """
    size = _size(ints(size_input, size_and_method[:2]))
    listed = size_and_method[2 * (size_input is None or len(size_and_method) > 1) :]
    method = whole("method", method_input, listed[0] if listed else 0)
    expect(0 <= method < len(_METHODS), "method", "0 to 3", method)
    if keep_aspect:
        size = size[0], math.ceil(size[0] * x.shape[-2] / x.shape[-3])
    return _resized(as_floats(x), size=size, along=_METHODS[method], align=align, half=False)


_FILTERS = ("triangle", "", "keys", "area", "gaussian", "lanczos3", "lanczos5", "mitchell")
Method: TypeAlias = Annotated[int, range(len(_FILTERS))]


@form(*_SAMPLES, b="_ antialias", gives=REALS, **_RESIZING)
def image_resize(x: Real, size_input: Host, *, method: Method = 0, antialias: bool = False) -> Any:
    """As `resize_images` with half pixels, and 4 Gaussian, 5 and 6 Lanczos, and 7 Mitchell."""
    size = _size(ints(size_input))
    if method == 1 or (method == 2 and not antialias):
        return _resized(x, size=size, along=_METHODS[method], align=False, half=True)
    name = _FILTERS[method]
    return ops.resample(as_floats(x), sizes=size, axes=(-3, -2), filter=name, antialias=antialias)


_BOXES = np.array([[0.125, 0.0625, 0.875, 0.6875], [0.1875, 0.3125, 0.9375, 0.8125]])


@form(
    Sample(_IMAGE, _BOXES, np.array([1, 0]), _SIZE),
    shapes={
        "x": "batch height width channels",
        "boxes": "count 4",
        "images": vector("count"),
        "size": vector("2"),
        "y": "count _ _ channels",
    },
    gives="x float",
)
def crop_and_resize(
    x: Real, boxes: Float, images: Index, size: Host, *, nearest: bool = False, outside: float = 0
) -> Any:
    """`resize_crops`."""
    height, width = _size(ints(size))
    x = as_floats(x)
    options: Any = {"height": height, "width": width, "nearest": nearest, "outside": outside}
    return as_dtype_of(ops.resize_crops(x, boxes, flat(images), **options), x.dtype)


_COLOURS = np.array([[[0.875, 0.25, 0.5], [0.125, 0.75, 0.375]]])
_RGB = lookup(BUILTINS, "shift_hue").shapes


@form(Sample(_COLOURS), shapes=lookup(BUILTINS, "rgb_to_gray").shapes)
def rgb_to_grs(x: Real, *, axis: int = -1) -> Any:
    """`rgb_to_gray`. Integers are truncated."""
    return as_dtype_of(ops.rgb_to_gray(as_floats(x), axis=axis), x.dtype)


@form(Sample(_COLOURS, delta=0.3), shapes=_RGB)
def adjust_hue(x: Float, delta: float, *, axis: int = -1) -> Any:
    """`shift_hue`."""
    return ops.shift_hue(x, turns=delta, axis=axis)


@form(Sample(_COLOURS, factor=0.6), shapes=_RGB)
def adjust_saturation(x: Float, factor: float, *, axis: int = -1) -> Any:
    """`scale_saturation`."""
    return ops.scale_saturation(x, factor=factor, axis=axis)


def _declare_contrast(name: str, over: str, axes: Callable[[int], Any]) -> None:
    doc = f"`scale_contrast` about each channel's mean over {over}."
    shapes = {"x y": "*batch height width channels"}

    @form(Sample(_IMAGE, factor=1.5), name=name, doc=doc, shapes=shapes)
    def contrast(x: Float, factor: float) -> Any:
        return ops.scale_contrast(x, factor=factor, axes=axes(x.ndim))


_declare_contrast("adjust_contrast", "the whole batch", lambda rank: range(rank - 1))
_declare_contrast("adjust_contrast_v2", "each image", lambda rank: (-3, -2))

_PALETTE = [
    *((1, 1, 0), (0, 0, 1), (1, 0, 0), (0, 1, 0), (0.5, 0, 0.5)),
    *((0.5, 0.5, 0), (0.5, 0, 0), (0, 0, 0.5), (0, 1, 1), (1, 0, 1)),
]


@form(
    Sample((1, 6, 7, 3), _BOXES[None]),
    shapes={"x y": "batch height width channels", "boxes": "batch _ 4", "colours": ["_ _", "0"]},
    gives="x",
    gradient=False,
)
def draw_bounding_boxes(x: Float, boxes: Float, colours: Float = None) -> Any:
    """`draw_boxes`, with TensorFlow's ten colours if none are given."""
    if colours is None or 0 in colours.shape:
        expect(x.shape[3] <= 4, "colours", f"rows of {x.shape[3]} or more, for x", "none")
        colours = np.array([(*rgb, 1) for rgb in _PALETTE], x.dtype)
    return ops.draw_boxes(x, boxes, colours)


_CHOSEN: Any = {"outputs": "chosen", "gives": "int32"}
_SCORED = {"scores": "count", "chosen": "_"}


@form(
    Sample(_BOXES, (2,), limit=2),
    twin="non_max_suppression_v3",
    shapes={"boxes": "count 4", **_SCORED},
    **_CHOSEN,
)
def non_max_suppression(
    boxes: Float,
    scores: Float,
    limit: Count,
    threshold: Share = 0.5,
    least_score: float = -math.inf,
) -> Any:
    """The boxes, best first, whose IoU with no better chosen box is above the threshold."""
    bounds = np.array([threshold, least_score], FLOAT32)
    chosen = ops.non_max_suppression(boxes[None], scores[None, None], limit, *bounds)
    return chosen[:, 2].astype(INT32)


@form(
    defaults={"threshold": 0.5, "least_score": -math.inf},
    shapes={"overlaps": "count count", **_SCORED},
    cpu_only=True,
    **_CHOSEN,
)
def non_max_suppression_overlaps(
    overlaps: Float, scores: Float, limit: Count, **given: float
) -> Any:
    """`suppress_overlapping`."""
    return ops.suppress_overlapping(overlaps, scores, limit=limit, **given).astype(INT32)
