"""Reading images at positions that are themselves data."""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import expect_multiple, expect_shape
from opsreg.catalogue.composing import Tensor, along, as_dtype_of, at_least, positions
from opsreg.catalogue.derived_rules import declare_with_derived_rule
from opsreg.catalogue.image import sampling_in_ops
from opsreg.catalogue.nn.convolution import require_groups
from opsreg.catalogue.nn.windows import IMAGES, checked_window
from opsreg.catalogue.signatures import axis_names
from opsreg.core.dtypes import FLOAT64, INTEGERS, REALS, STRINGS
from opsreg.core.rules import differ
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("sampling")

_SAMPLED = REALS + "bool" + "complex64" + "complex128" + STRINGS
_ALIGN_CORNERS = Attribute(
    "align_corners", "bool", False, "-1 and 1 are the corner pixels' centres, not their edges."
)


def _grid_patterns(x_rank: int) -> dict[str, str]:
    axes = max(x_rank - 2, 1)
    points = " ".join(axis_names(axes))
    return {"x": IMAGES, "grid": f"batch {points} axes={axes}", "y": f"batch channels {points}"}


def strings_use_nearest(x: TensorSpec, mode: str) -> None:
    """Strings cannot be interpolated."""
    if x.dtype in STRINGS and mode != "nearest":
        raise Mismatch("mode", "'nearest' for strings", repr(mode))


declare_with_derived_rule(
    family,
    "grid_sample",
    """x, of shape (batch, channels, *lengths), interpolated at the points of `grid`.

    A point's coordinates run from -1 to 1 across the image, and the last axis of x comes first.
    nearest rounds a tie to the even index. Interpolated integers are truncated, and saturate.
    """,
    inputs=[Input("x", _SAMPLED), "grid"],
    outputs=[Output("y", _SAMPLED)],
    attributes=[
        Attribute("mode", "str", "linear", choices=["linear", "nearest", "cubic"]),
        Attribute(
            "padding",
            "str",
            "zeros",
            "What lies outside x.",
            choices=["zeros", "border", "reflection"],
        ),
        _ALIGN_CORNERS,
    ],
    shapes=_grid_patterns,
    dtype_of={"y": "x"},
    constraints=[strings_use_nearest],
    in_ops=sampling_in_ops.grid_sample,
    samples=[
        Sample((2, 3, 4, 5), (2, 3, 2, 2)),
        Sample((1, 2, 5), (1, 7, 1), mode="cubic", padding="border"),
        Sample((2, 1, 3, 4), (2, 2, 3, 2), mode="cubic", padding="reflection", align_corners=True),
        Sample((1, 2, 3, 2, 4), (1, 2, 2, 2, 3), mode="nearest", padding="reflection"),
        Sample(np.array([[["a"]]], object), (1, 2, 1), violates="strings_use_nearest"),
    ],
)


def size_fits(theta: TensorSpec, size: TensorSpec) -> None:
    """size is (batch, channels, *lengths)."""
    batch, sizes = theta.shape[0], size.contents.tolist()
    if len(sizes) < 3 or min(sizes) < 0 or differ(batch, sizes[0]):
        raise Mismatch("size", f"({batch}, channels, *lengths), none negative", sizes)


def _grid(theta: TensorSpec, size: TensorSpec) -> TensorSpec:
    if size.value is None and isinstance(spatial := theta.shape[1], int):
        lengths = [None] * spatial
    else:
        lengths = size.contents.tolist()[2:]
    return TensorSpec((theta.shape[0], *lengths, len(lengths)), theta.dtype)


def _affine_gradient(theta: Tensor, size: Tensor, g: Tensor, *, align_corners: bool) -> Tensor:
    """Each column of theta but the last multiplies the pixels' centres along an axis."""
    spatial, g = range(1, g.ndim - 1), as_dtype_of(g, FLOAT64)
    columns = []
    for axis in reversed(spatial):
        length = g.shape[axis]
        doubled = 2 * positions(g, length).astype(FLOAT64)
        centres = doubled / at_least(length - 1, 1) if align_corners else (doubled + 1) / length
        lines = ops.reduce_sum(g, axes=[each for each in spatial if each != axis], keepdims=True)
        columns.append(lines * along(centres - 1, axis, g.ndim))
    return ops.stack(*(ops.reduce_sum(c, axes=tuple(spatial)) for c in (*columns, lines)), axis=-1)


family.declare(
    "affine_grid",
    """The grid for `grid_sample` that applies each affine matrix of theta to an image's pixels.

    The result has shape (batch, *lengths, n). A lone pixel lies at 0, or at -1 with align_corners.
    """,
    inputs=["theta", Input("size", INTEGERS, "The shape of the sampled images.", host=True)],
    outputs=["grid"],
    attributes=[_ALIGN_CORNERS],
    shapes={"theta": "batch n n+1", "size": "n+2", "grid": "batch ... n"},
    dtype_of={"grid": "theta"},
    constraints=[size_fits],
    infer=_grid,
    gradient_rule=_affine_gradient,
    samples=[
        Sample((2, 2, 3), np.array([2, 1, 3, 4])),
        Sample((1, 3, 4), np.array([1, 2, 2, 1, 3]), align_corners=True),
        Sample((2, 2, 3), np.array([3, 1, 3, 4]), violates="size_fits"),
    ],
)


def _deformed_patterns(x_rank: int) -> dict[str, str]:
    axes = max(x_rank - 2, 1)
    kernel, output = axis_names(axes, "k"), " ".join(axis_names(axes))
    taps = "*".join(["offset_groups", *kernel])
    return {
        "x": IMAGES,
        "weights": f"filters group_channels {' '.join(kernel)}",
        "offsets": f"batch {taps}*{axes} {output}",
        "bias": "filters",
        "mask": f"batch {taps} {output}",
        "y": f"batch filters {output}",
    }


def groups_fit(x: TensorSpec, weights: TensorSpec, groups: int, offset_groups: int) -> None:
    """groups divides the channels and the filters, and offset_groups the channels."""
    require_groups("groups", groups, x, weights)
    expect_multiple("offset_groups", x.shape[1], offset_groups, "the channels of x")


def offsets_fit(x: TensorSpec, offsets: TensorSpec, **given: Any) -> None:
    """x, once padded, holds a window, and offsets has an entry for each window."""
    sliding, kernel = checked_window(x, **given)
    shape = (*offsets.shape[:2], *sliding.counts(x.shape[2:], kernel))
    expect_shape("offsets", offsets, shape, "batch, offset_groups * taps * axes, *windows")


_IMAGE, _FILTERS, _OFFSETS = (1, 2, 3, 3), (2, 2, 2, 2), (1, 8, 2, 2)

declare_with_derived_rule(
    family,
    "deform_conv",
    """A convolution whose every tap is moved by `offsets` and scaled by `mask`.

    x is (batch, channels, *lengths). It is read by linear interpolation, with zeros outside.
    """,
    inputs=["x", "weights", "offsets", Input("bias", optional=True), Input("mask", optional=True)],
    attributes=[
        Attribute("strides", "ints", None),
        Attribute("dilations", "ints", None),
        Attribute("pads", "ints", None, "Before each spatial axis, then after each."),
        Attribute("groups", "int", 1),
        Attribute("offset_groups", "int", 1, "Groups of channels that share their offsets."),
    ],
    ranges={
        **dict.fromkeys(["strides", "dilations", "groups", "offset_groups"], "[1, inf)"),
        "pads": "[0, inf)",
    },
    shapes=_deformed_patterns,
    dtype_of={"y": "x weights bias"},
    constraints=[groups_fit, offsets_fit],
    in_ops=sampling_in_ops.deform_conv,
    samples=[
        Sample(_IMAGE, _FILTERS, _OFFSETS, None, None),
        Sample((2, 4, 4), (2, 2, 2), (2, 4, 3), (2,), (2, 4, 3), groups=2, offset_groups=2),
        Sample((1, 1, 5), (2, 1, 2), (1, 2, 3), None, None, strides=2, dilations=2, pads=(2, 0)),
        Sample(_IMAGE, _FILTERS, _OFFSETS, None, None, groups=2, violates="groups_fit"),
        Sample(_IMAGE, _FILTERS, (1, 8, 2, 3), None, None, violates="offsets_fit"),
    ],
)
