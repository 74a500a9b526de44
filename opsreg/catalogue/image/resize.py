"""Resizing by interpolation."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import expect_shape
from opsreg.catalogue.composing import Axes, chosen_axes
from opsreg.catalogue.signatures import axis_names
from opsreg.core.dtypes import FLOATS, INTEGERS, REALS, STRINGS, Array
from opsreg.core.errors import Undecided
from opsreg.core.rules import normal_axes
from opsreg.core.spec import Dim, Shape
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("resize")

_NUMBERS = REALS + ["complex64", "complex128"]  # noqa: RUF005
_DTYPES = _NUMBERS + "bool" + STRINGS


def _given(spec: TensorSpec | None) -> TensorSpec | None:
    """An empty array stands for an absent one, as in ONNX."""
    if spec is None or 0 in spec.shape:
        return None
    if spec.value is None and spec.size is None:
        raise Undecided("the length of sizes or scales is not known yet")
    return spec


def resized_patterns(x_rank: int, axes: Axes) -> dict[str, str]:
    """y has the sizes of x, apart from the axes that are resized."""
    sizes = axis_names(x_rank)
    resized = range(x_rank) if axes is None else normal_axes(axes, x_rank)
    kept = ("_" if axis in resized else size for axis, size in enumerate(sizes))
    return {"x": " ".join(sizes), "y": " ".join(kept)}


def sizes_or_scales(
    x: TensorSpec, sizes: TensorSpec | None, scales: TensorSpec | None, axes: Axes
) -> None:
    """Either sizes or scales is given, with an entry for each resized axis."""
    sizes, scales = _given(sizes), _given(scales)
    if (sizes is None) == (scales is None):
        raise Mismatch("sizes", "either sizes or scales", "both" if sizes else "neither")
    count = x.rank if axes is None else len(axes)
    expect_shape("sizes" if sizes else "scales", sizes or scales, (count,), "resized axes")


def target_valid(
    x: TensorSpec, sizes: TensorSpec | None, scales: TensorSpec | None, axes: Axes
) -> None:
    """Scales are finite and above 0. Sizes are 0 or more, and 0 where x is empty."""
    if (scales := _given(scales)) and not all(0 < n < np.inf for n in scales.contents.tolist()):
        raise Mismatch("scales", "finite numbers above 0", scales.contents.tolist())
    if sizes := _given(sizes):
        pairs = zip(chosen_axes(x, axes), sizes.contents.flat, strict=False)
        if any(size < 0 or (size and x.shape[axis] == 0) for axis, size in pairs):
            expected = f"0 or more, and 0 where x of shape {x.shape} is empty"
            raise Mismatch("sizes", expected, sizes.contents.tolist())


def roi_valid(x: TensorSpec, roi: TensorSpec | None, axes: Axes, coordinates: str) -> None:
    """For tf_crop_and_resize, roi has a finite start for each resized axis, then each end."""
    if coordinates == "tf_crop_and_resize" and (roi := _given(roi)):
        expect_shape("roi", roi, (2 * len(chosen_axes(x, axes)),), "2 * resized axes")
        if not np.isfinite(roi.contents).all():
            raise Mismatch("roi", "finite numbers", roi.contents.tolist())


def interpolates_numbers(x: TensorSpec, mode: str) -> None:
    """Only nearest works on booleans and strings."""
    if mode != "nearest" and x.dtype not in _NUMBERS:
        raise Mismatch("mode", f"'nearest' for x of dtype {x.dtype}", repr(mode))


def _scaled_length(length: int, scale: Array) -> int:
    """floor(length * scale), with the product rounded to the dtype of the scale.

    So 10 * 0.7 is 7, although the float nearest to 0.7 is below it.
    """
    exact = length * Fraction(float(scale))
    above = math.ceil(exact)
    rounds_up = above < 2**24 and scale.dtype.itemsize > 2 and scale.dtype.type(exact) == above
    return above if rounds_up else math.floor(exact)


def common_scale(lengths: Sequence[int], sizes: Sequence[int], policy: str) -> Fraction:
    """The one scale for all axes that keeps the aspect ratio."""
    ratios = [Fraction(size, length) for size, length in zip(sizes, lengths, strict=True) if length]
    return (min if policy == "not_larger" else max)(ratios, default=Fraction(1))


def _new_lengths(
    lengths: Shape, sizes: TensorSpec | None, scales: TensorSpec | None, aspect_ratio: str
) -> list[Dim]:
    if sizes is not None and sizes.value is not None and sizes.size:
        if aspect_ratio == "stretch":
            return list(sizes.value.tolist())
        known = [length for length in lengths if isinstance(length, int)]
        if len(known) == len(lengths):
            common = common_scale(known, sizes.value.tolist(), aspect_ratio)
            return [math.floor(length * common + Fraction(1, 2)) for length in known]
    elif scales is not None and scales.value is not None and scales.size == len(lengths):
        return [
            n if scale == 1 else _scaled_length(n, scale) if isinstance(n, int) else None
            for n, scale in zip(lengths, scales.value.flat, strict=True)
        ]
    return [None] * len(lengths)


def _resized(
    x: TensorSpec,
    sizes: TensorSpec | None,
    scales: TensorSpec | None,
    axes: Axes,
    aspect_ratio: str,
) -> TensorSpec:
    resized = chosen_axes(x, axes)
    lengths = _new_lengths(tuple(x.shape[axis] for axis in resized), sizes, scales, aspect_ratio)
    new = dict(zip(resized, lengths, strict=False))
    return TensorSpec([new.get(axis, dim) for axis, dim in enumerate(x.shape)], x.dtype)


_SIZES = np.array([7, 3])
_SCALES = np.array([1.5, 0.5])

_INPUTS = [
    Input("x", _DTYPES),
    Input("sizes", INTEGERS, "The new length of each resized axis.", optional=True, host=True),
    Input("scales", REALS, "The factor for each resized axis.", optional=True, host=True),
    Input("roi", REALS, "Starts, then ends; 0 and 1 if absent.", optional=True, host=True),
]
_ATTRIBUTES = [
    Attribute("axes", "axes", None, "The axes to resize; all if None."),
    Attribute("mode", "str", "nearest", choices=["nearest", "linear", "cubic"]),
    Attribute(
        "coordinates",
        "str",
        "half_pixel",
        choices=[
            "half_pixel",
            "half_pixel_symmetric",
            "pytorch_half_pixel",
            "align_corners",
            "asymmetric",
            "tf_half_pixel_for_nn",
            "tf_crop_and_resize",
        ],
    ),
    Attribute(
        "nearest_mode",
        "str",
        "round_prefer_floor",
        "How nearest rounds. legacy is floor where an axis grows, and ceil where it shrinks.",
        choices=["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "legacy"],
    ),
    Attribute(
        "aspect_ratio",
        "str",
        "stretch",
        "Whether sizes are exact, or bounds for one common scale.",
        choices=["stretch", "not_larger", "not_smaller"],
    ),
    Attribute("antialias", "bool", False, "Widen the filter by 1 / scale when shrinking."),
    Attribute("exclude_outside", "bool", False, "Drop taps past the edge, not repeat it."),
    Attribute("cubic_coefficient", "float", -0.75, "The a of Keys' cubic filter."),
    Attribute("extrapolation_value", "float", 0.0, "The result where roi leaves x."),
]


def _transposed_gradient(x: Any, *others: Any, **attributes: Any) -> tuple[None, Any]:
    *target, _, upstream = others
    linear = {**attributes, "extrapolation_value": 0.0}
    return None, ops.resize(upstream, *target, **linear)


_resize_transposed = family.declare(
    "_resize_transposed",
    "The transpose of the linear map that resizes x, applied to g.",
    inputs=[*_INPUTS, "g"],
    attributes=_ATTRIBUTES,
    infer=lambda x, g: TensorSpec(x.shape, x.dtype if x.dtype in FLOATS else g.dtype),
    gradient_rule=_transposed_gradient,
)

family.declare(
    "resize",
    """x interpolated to new `sizes`, or to floor(length * scale) along each axis.

    `coordinates` places output index i on the input's axis of length n, resized to m:
    half_pixel at (i + 0.5) / scale - 0.5; pytorch_half_pixel likewise, but at 0 if m is 1;
    half_pixel_symmetric likewise, but centred where n * scale is not whole; asymmetric at
    i / scale; tf_half_pixel_for_nn at (i + 0.5) / scale; align_corners evenly from 0 to n - 1;
    tf_crop_and_resize evenly between the fractions of n - 1 in `roi`.
    Interpolated integers are rounded to the nearest, and saturate.
    """,
    inputs=_INPUTS,
    outputs=[Output("y", _DTYPES)],
    attributes=_ATTRIBUTES,
    shapes=resized_patterns,
    dtype_of={"y": "x"},
    constraints=[sizes_or_scales, target_valid, roi_valid, interpolates_numbers],
    infer=_resized,
    gradient_rule=lambda *inputs, **attributes: _resize_transposed(*inputs, **attributes),
    samples=[
        Sample((4, 6), _SIZES, None, None),
        Sample((4, 6), _SIZES, None, None, coordinates="tf_half_pixel_for_nn", nearest_mode="ceil"),
        Sample((4, 5), None, _SCALES, None, coordinates="asymmetric", nearest_mode="legacy"),
        Sample((2, 5, 5), None, _SCALES, None, axes=(-1, 1), mode="linear"),
        Sample((3, 5), None, _SCALES, None, mode="linear", coordinates="half_pixel_symmetric"),
        Sample((4, 6), _SIZES, None, None, mode="cubic", coordinates="align_corners"),
        Sample((4, 9), _SIZES, None, None, mode="cubic", antialias=True, exclude_outside=True),
        Sample((4, 6), _SIZES, None, None, mode="linear", aspect_ratio="not_larger"),
        Sample((5,), np.array([1]), None, None, mode="linear", coordinates="pytorch_half_pixel"),
        Sample(
            (4, 6),
            _SIZES,
            None,
            np.array([0.25, 0.5, 1.25, 0.75]),
            mode="linear",
            coordinates="tf_crop_and_resize",
            extrapolation_value=2.0,
        ),
        Sample((4, 6), _SIZES, _SCALES, None, violates="sizes_or_scales"),
        Sample((4, 6), None, -_SCALES, None, violates="target_valid"),
        Sample(
            (4, 6), _SIZES, None, _SCALES, coordinates="tf_crop_and_resize", violates="roi_valid"
        ),
        Sample(
            np.eye(2, dtype=bool), _SIZES, None, None, mode="cubic", violates="interpolates_numbers"
        ),
    ],
)
