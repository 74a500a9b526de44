"""Reading images at positions that are themselves data."""

import numpy as np

from opsreg.catalogue.checks import common_dtype, expect_multiple, expect_shape, not_below
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import INTEGERS, REALS, STRINGS
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Output, Sample
from opsreg.core.rules import differ, rank_at_least, rank_is
from opsreg.core.spec import Dim, Shape, TensorSpec, element_count
from opsreg.declaring.family import Family

family = Family("sampling")

Ints = tuple[int, ...] | None
_SAMPLED = REALS + "bool" + "complex64" + "complex128" + STRINGS
_ALIGN_CORNERS = Attribute(
    "align_corners", "bool", False, "-1 and 1 are the corner pixels' centres, not their edges."
)


def grid_fits(x: TensorSpec, grid: TensorSpec) -> None:
    """grid has the batch and rank of x, and ends with a coordinate for each spatial axis."""
    spatial = x.rank - 2
    shape = (x.shape[0], *[None] * spatial, spatial)
    expect_shape("grid", grid, shape, "batch, *output lengths, spatial axes")


def strings_use_nearest(x: TensorSpec, mode: str) -> None:
    """Strings cannot be interpolated."""
    if x.dtype in STRINGS and mode != "nearest":
        raise Mismatch("mode", "'nearest' for strings", repr(mode))


def _sampled(x: TensorSpec, grid: TensorSpec) -> TensorSpec:
    return TensorSpec(x.shape[:2] + grid.shape[1:-1], x.dtype)


family.declare(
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
    constraints=[rank_at_least("x", 3), grid_fits, strings_use_nearest],
    infer=_sampled,
    gradient=True,
    samples=[
        Sample((2, 3, 4, 5), (2, 3, 2, 2)),
        Sample((1, 2, 5), (1, 7, 1), mode="cubic", padding="border"),
        Sample((2, 1, 3, 4), (2, 2, 3, 2), mode="cubic", padding="reflection", align_corners=True),
        Sample((1, 2, 3, 2, 4), (1, 2, 2, 2, 3), mode="nearest", padding="reflection"),
        Sample((2, 3), (2, 1), violates="x_rank"),
        Sample((2, 3, 4, 5), (2, 3, 2, 3), violates="grid_fits"),
        Sample(np.array([[["a"]]], object), (1, 2, 1), violates="strings_use_nearest"),
    ],
)


def size_fits(theta: TensorSpec, size: TensorSpec) -> None:
    """theta is (batch, n, n + 1), and size is (batch, channels, *n lengths)."""
    batch, spatial, _ = theta.shape
    if isinstance(spatial, int):
        expect_shape("theta", theta, (batch, spatial, spatial + 1), "batch, n, n + 1")
        expect_shape("size", size, (spatial + 2,), "n + 2")
    sizes = size.contents.ravel().tolist()
    if len(sizes) < 3 or min(sizes) < 0 or differ(batch, sizes[0]):
        raise Mismatch("size", f"({batch}, channels, *lengths), none negative", sizes)


def _grid(theta: TensorSpec, size: TensorSpec) -> TensorSpec:
    if size.value is None and isinstance(spatial := theta.shape[1], int):
        lengths = [None] * spatial
    else:
        lengths = size.contents.ravel().tolist()[2:]
    return TensorSpec((theta.shape[0], *lengths, len(lengths)), theta.dtype)


family.declare(
    "affine_grid",
    """The grid for `grid_sample` that applies each affine matrix of theta to an image's pixels.

    The result has shape (batch, *lengths, n). A lone pixel lies at 0, or at -1 with align_corners.
    """,
    inputs=["theta", Input("size", INTEGERS, "The shape of the sampled images.", host=True)],
    outputs=["grid"],
    attributes=[_ALIGN_CORNERS],
    constraints=[rank_is("theta", 3), size_fits],
    infer=_grid,
    gradient=True,
    samples=[
        Sample((2, 2, 3), np.array([2, 1, 3, 4])),
        Sample((1, 3, 4), np.array([1, 2, 2, 1, 3]), align_corners=True),
        Sample((2, 3), np.array([2, 1, 3, 4]), violates="theta_rank"),
        Sample((2, 2, 3), np.array([3, 1, 3, 4]), violates="size_fits"),
    ],
)


def weights_fit(
    x: TensorSpec, weights: TensorSpec, bias: TensorSpec | None, groups: int, offset_groups: int
) -> None:
    """weights is (filters, channels / groups, *kernel), and bias has an entry for each filter."""
    channels = x.shape[1]
    expect_multiple("groups", channels, groups, "the channels of x")
    expect_multiple("offset_groups", channels, offset_groups, "the channels of x")
    each = channels // groups if isinstance(channels, int) else None
    shape = (None, each, *[None] * (x.rank - 2))
    expect_shape("weights", weights, shape, "filters, channels / groups, *kernel")
    expect_multiple("groups", weights.shape[0], groups, "the number of filters")
    expect_shape("bias", bias, weights.shape[:1], "filters")


def _output_lengths(
    x: TensorSpec, weights: TensorSpec, strides: Ints, dilations: Ints, pads: Ints
) -> Shape:
    spatial = x.rank - 2

    def length(axis: int) -> Dim:
        size, kernel = x.shape[2 + axis], weights.shape[2 + axis]
        if not isinstance(size, int) or not isinstance(kernel, int):
            return None
        padded = size + (pads[axis] + pads[spatial + axis] if pads else 0)
        span = (kernel - 1) * (dilations[axis] if dilations else 1) + 1
        if not 0 < span <= padded:
            raise Mismatch("weights", f"a kernel that spans 1 to {padded} on axis {axis + 2}", span)
        return (padded - span) // (strides[axis] if strides else 1) + 1

    return tuple(map(length, range(spatial)))


def window_fits(
    x: TensorSpec, weights: TensorSpec, strides: Ints, dilations: Ints, pads: Ints
) -> None:
    """Each spatial axis has a stride, a dilation and two pads, and the kernel fits in padded x."""
    given = (("strides", strides, 1, 1), ("dilations", dilations, 1, 1), ("pads", pads, 2, 0))
    for name, values, each, least in given:
        count = each * (x.rank - 2)
        if values is not None and (len(values) != count or min(values) < least):
            raise Mismatch(name, f"{count} integers, each {least} or more", values)
    _output_lengths(x, weights, strides, dilations, pads)


def offsets_fit(
    x: TensorSpec,
    weights: TensorSpec,
    offsets: TensorSpec,
    mask: TensorSpec | None,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    offset_groups: int,
) -> None:
    """For each group, kernel position and output, offsets has a vector and mask a number."""
    lengths = _output_lengths(x, weights, strides, dilations, pads)
    taps = (offset_groups, *weights.shape[2:])
    shape = (x.shape[0], element_count((*taps, len(lengths))), *lengths)
    expect_shape("offsets", offsets, shape, "batch, offset_groups * kernel size * axes, *output")
    shape = (x.shape[0], element_count(taps), *lengths)
    expect_shape("mask", mask, shape, "batch, offset_groups * kernel size, *output")


def _convolved(
    x: TensorSpec, weights: TensorSpec, offsets: TensorSpec, bias: TensorSpec | None
) -> TensorSpec:
    shape = (x.shape[0], weights.shape[0], *offsets.shape[2:])
    return TensorSpec(shape, common_dtype(x, weights, bias))


_IMAGE, _FILTERS, _OFFSETS = (1, 2, 3, 3), (2, 2, 2, 2), (1, 8, 2, 2)

family.declare(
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
    constraints=[
        rank_at_least("x", 3),
        not_below("groups", 1),
        not_below("offset_groups", 1),
        weights_fit,
        window_fits,
        offsets_fit,
    ],
    infer=_convolved,
    gradient=True,
    samples=[
        Sample(_IMAGE, _FILTERS, _OFFSETS, None, None),
        Sample((2, 4, 4), (2, 2, 2), (2, 4, 3), (2,), (2, 4, 3), groups=2, offset_groups=2),
        Sample((1, 1, 5), (2, 1, 2), (1, 2, 3), None, None, strides=2, dilations=2, pads=(2, 0)),
        Sample((1, 2), (1, 2), (1, 2), None, None, violates="x_rank"),
        Sample(_IMAGE, _FILTERS, _OFFSETS, None, None, groups=0, violates="groups_valid"),
        Sample(
            _IMAGE, _FILTERS, _OFFSETS, None, None, offset_groups=0, violates="offset_groups_valid"
        ),
        Sample(_IMAGE, _FILTERS, _OFFSETS, (3,), None, violates="weights_fit"),
        Sample(_IMAGE, _FILTERS, _OFFSETS, None, None, dilations=(3, 1), violates="window_fits"),
        Sample(_IMAGE, _FILTERS, (1, 4, 2, 2), None, None, violates="offsets_fit"),
    ],
)
