"""Convolution in any rank, in ONNX's layout: x is (batch, channels, *spatial)."""

import math
from functools import partial
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import common_dtype, expect_multiple
from opsreg.catalogue.composing import Tensor, along, at_least_as_wide, move_axis, positions
from opsreg.catalogue.nn.window_steps import cropped_like, pads_of, spread, steps_of, windows_of
from opsreg.catalogue.nn.windows import (
    DILATIONS,
    IMAGES,
    PADS,
    STRIDES,
    WINDOW_ATTRIBUTES,
    Sliding,
    checked_window,
    spatial,
    window_fits,
)
from opsreg.core.dtypes import INTEGERS, REALS, as_dtypes
from opsreg.core.rules import differ, like
from opsreg.core.spec import element_count
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("convolution")

_INPUTS: list[Input | str] = ["x", "weights", Input("bias", optional=True)]
_GROUP = Attribute("group", "int", 1, "Independent groups of channels.", range="[1, inf)")
_TRANSPOSED_ATTRIBUTES = [
    *WINDOW_ATTRIBUTES,
    _GROUP,
    Attribute("output_padding", "ints", (), "Elements added after each spatial axis."),
    Attribute("output_shape", "ints", (), "The output's spatial shape, in place of pads."),
]


def _input_gradient(
    x: Tensor, weights: Tensor, g: Tensor, *, group: int, transposed: bool, **sliding: Any
) -> Tensor:
    windows = windows_of(x, weights.shape[2:], sliding, transposed)
    if not transposed:
        return spread(g, weights, x, windows, group).astype(x.dtype)
    dx = ops.conv(g, weights, group=group, pads=pads_of(windows), **steps_of(windows))
    return cropped_like(dx, x).astype(x.dtype)


def _weight_gradient(
    x: Tensor, weights: Tensor, g: Tensor, *, group: int, transposed: bool, **sliding: Any
) -> Tensor:
    """A convolution of the image with its results, in which batch and channels change places."""
    windows = windows_of(x, weights.shape[2:], sliding, transposed)
    image, results = (g, x) if transposed else (x, g)
    (batch, _, *sizes), channels = image.shape, weights.shape[1]
    grouped = ops.reshape(image, [batch, group, channels, *sizes])
    grouped = ops.transpose(grouped, perm=(2, 1, 0, *range(3, grouped.ndim)))
    taps = ops.conv(
        ops.reshape(grouped, [channels, group * batch, *sizes]),
        move_axis(results, 0, 1),
        group=group,
        pads=pads_of(windows),
        strides=[w.dilation for w in windows],
        dilations=[w.stride for w in windows],
    )
    return cropped_like(move_axis(taps, 0, 1), weights).astype(weights.dtype)


# Each gradient is an op of its own, so that a graph can drop the one that is not wanted.
_GRADIENT: Any = {
    "inputs": ["x", "weights", "g"],
    "attributes": [*_TRANSPOSED_ATTRIBUTES, Attribute("transposed", "bool", False)],
}
_conv_dx = family.declare("_conv_dx", **_GRADIENT, definition=_input_gradient)
_conv_dweights = family.declare(
    "_conv_dweights", **_GRADIENT, definition=_weight_gradient, infer=like("weights")
)


def _conv_gradient(
    x: Tensor, weights: Tensor, bias: Tensor, g: Tensor, **attributes: Any
) -> tuple[Tensor, ...]:
    axes = (0, *range(2, g.ndim))
    dbias = None if bias is None else ops.reduce_sum(at_least_as_wide(g, bias), axes=axes)
    return _conv_dx(x, weights, g, **attributes), _conv_dweights(x, weights, g, **attributes), dbias


def conv_shapes(x_rank: int, group: int) -> dict[str, Any]:
    """With several groups `groups_fit` checks the channels: it can tell if group is at fault."""
    depth = "channels" if group == 1 else "group_channels"
    weights = f"filters {depth} {spatial(x_rank, 'taps')}"
    return {"x": IMAGES, "weights": weights, "bias": "filters", "y": "batch filters _ ..."}


def require_groups(name: str, groups: int, x: TensorSpec, weights: TensorSpec) -> None:
    expect_multiple(name, weights.shape[0], groups, "the number of filters")
    if differ(channels := element_count((weights.shape[1], groups)), x.shape[1]):
        expected = f"{channels} channels, for weights of shape {weights.shape} and {name} {groups}"
        raise Mismatch("x", expected, f"shape {x.shape}")


def groups_fit(x: TensorSpec, weights: TensorSpec, group: int) -> None:
    """group divides the channels and the filters, and a filter reads channels / group."""
    if group > 1:
        require_groups("group", group, x, weights)


def convolved(
    x: TensorSpec, weights: TensorSpec, bias: TensorSpec | None = None, **attributes: Any
) -> TensorSpec:
    counts = Sliding.of(attributes).counts(x.shape[2:], weights.shape[2:])
    return TensorSpec((x.shape[0], weights.shape[0], *counts), common_dtype(x, weights, bias))


family.declare(
    "conv",
    """Convolution as neural networks mean it: a cross-correlation, padded with zeros.

    x is (batch, channels, *spatial) and weights is (outputs, channels / group, *kernel).
    """,
    inputs=_INPUTS,
    attributes=[*WINDOW_ATTRIBUTES, _GROUP],
    shapes=conv_shapes,
    dtype_of={"y": "x weights bias"},
    constraints=[groups_fit, window_fits],
    infer=convolved,
    gradient_rule=_conv_gradient,
    samples=[
        Sample((2, 3, 5, 6), (4, 3, 3, 2), (4,), pads=(1, 0, 2, 1)),
        Sample((2, 4, 9), (6, 2, 3), None, strides=(2,), dilations=(2,), group=2),
        Sample((1, 3, 4, 5), (3, 1, 2, 3), (3,), group=3, auto_pad="SAME_LOWER", strides=(1, 2)),
        Sample((2, 3, 2, 2, 3), (2, 3, 1, 1, 1), None),
        Sample((1, 3, 5), (3, 1, 3), None, group=2, violates="groups_fit"),
        Sample((1, 2, 2), (2, 2, 3), None, violates="window_fits"),
    ],
)


def _transposed_shapes(x_rank: int, group: int) -> dict[str, Any]:
    made = "filters" if group == 1 else "group*filters"
    weights = f"channels filters {spatial(x_rank, 'taps')}"
    return {"x": IMAGES, "weights": weights, "bias": made, "y": f"batch {made} _ ..."}


def group_divides(weights: TensorSpec, group: int) -> None:
    """group divides the channels of x."""
    expect_multiple("group", weights.shape[0], group, "the channels of x")


def window_leaves_output(x: TensorSpec, **given: Any) -> None:
    """The window's attributes have values for each spatial axis, and pads leave an output."""
    sliding, kernel = checked_window(x, **given)
    sliding.image(x.shape[2:], kernel)


def _spread(
    x: TensorSpec, weights: TensorSpec, bias: TensorSpec | None, **attributes: Any
) -> TensorSpec:
    """The patterns give the channels."""
    image = Sliding.of(attributes).image(x.shape[2:], weights.shape[2:])
    return TensorSpec((x.shape[0], None, *image), common_dtype(x, weights, bias))


family.declare(
    "conv_transpose",
    """The adjoint of `conv`: each element of x adds a scaled copy of the kernel to the output.

    weights is (channels, outputs / group, *kernel). pads are cut from the output. With SAME
    padding the output is stride times as large as x.
    """,
    inputs=_INPUTS,
    attributes=_TRANSPOSED_ATTRIBUTES,
    ranges={"output_padding": "[0, inf)", "output_shape": "[0, inf)"},
    shapes=_transposed_shapes,
    dtype_of={"y": "x weights bias"},
    constraints=[group_divides, window_leaves_output],
    infer=_spread,
    gradient_rule=partial(_conv_gradient, transposed=True),
    samples=[
        Sample((2, 3, 3, 4), (3, 2, 3, 2), (2,), strides=(2, 1), pads=(1, 0, 0, 1)),
        Sample((2, 4, 5), (4, 3, 2), None, group=2, dilations=(3,), output_padding=(1,)),
        Sample((1, 2, 3, 2), (2, 2, 3, 3), (2,), strides=(2, 2), output_shape=(8, 4)),
        Sample((1, 2, 2, 2, 2), (2, 1, 3, 1, 2), None, strides=(2, 2, 1), auto_pad="SAME_UPPER"),
        Sample((1, 3, 5), (3, 1, 3), None, group=2, violates="group_divides"),
        Sample((1, 2, 2), (2, 2, 2), None, pads=(2, 2), violates="window_leaves_output"),
    ],
)


def blocks_valid(image_shape: TensorSpec, block_shape: TensorSpec, **attributes: Any) -> None:
    """The two shapes and the attributes are in range, with a value for each spatial axis."""
    for name, spec, least in (("image_shape", image_shape, 0), ("block_shape", block_shape, 1)):
        if spec.size == 0 or spec.contents.min() < least:
            raise Mismatch(name, f"one size or more, each {least} or more", spec.contents.tolist())
    Sliding.of(attributes).require_rank(len(image_shape.contents))


def columns_match(
    x: TensorSpec, image_shape: TensorSpec, block_shape: TensorSpec, **attributes: Any
) -> None:
    """x is (batch, channels * the size of a block, the number of blocks in the image)."""
    image, block = (tuple(spec.contents.tolist()) for spec in (image_shape, block_shape))
    size = math.prod(block)
    count = element_count(Sliding.of(attributes).counts(image, block))
    if (isinstance(x.shape[1], int) and x.shape[1] % size) or differ(x.shape[2], count):
        raise Mismatch("x", f"shape (batch, channels * {size}, {count})", f"shape {x.shape}")


def _image(x: TensorSpec, image_shape: TensorSpec, block_shape: TensorSpec) -> TensorSpec:
    rows, rank = x.shape[1], image_shape.size
    channels = None
    if isinstance(rows, int) and block_shape.value is not None:
        channels = rows // math.prod(block_shape.value.tolist())
    image = [None] * rank if rank and image_shape.value is None else image_shape.contents.tolist()
    return TensorSpec((x.shape[0], channels, *image), x.dtype)


def _fold_gradient(
    x: Tensor, image_shape: Tensor, block_shape: Tensor, g: Tensor, **sliding: Any
) -> Tensor:
    """im2col. A tap in the padding reads a 0 that is put after each plane."""
    image, block = (shape.spec.contents.tolist() for shape in (image_shape, block_shape))
    rank, plane = len(image), math.prod(image)
    places, is_inside = 0, True
    for axis, w in enumerate(Sliding(**sliding).over(image, block)):
        taps = along(positions(g, w.kernel) * w.dilation, axis, 2 * rank)
        place = taps + along(positions(g, w.count) * w.stride - w.before, rank + axis, 2 * rank)
        places, is_inside = places * w.size + place, is_inside & (place >= 0) & (place < w.size)
    planes = ops.pad(ops.reshape(g, [*g.shape[:2], plane]), [0, 0, 0, 0, 0, 1])
    return ops.reshape(ops.gather(planes, ops.select(is_inside, places, plane), axis=2), x.shape)


_SUMMABLE = REALS + as_dtypes(["bool", "complex64", "complex128"])

family.declare(
    "fold",
    "Adds the columns of x into an image, each as one sliding block. ONNX calls it Col2Im.",
    inputs=[
        Input("x", _SUMMABLE),
        Input("image_shape", INTEGERS, "The output's spatial shape.", host=True),
        Input("block_shape", INTEGERS, host=True),
    ],
    outputs=[Output("y", _SUMMABLE)],
    attributes=[STRIDES, DILATIONS, PADS],
    shapes={"x": "batch _ _", "image_shape": "axes", "block_shape": "axes", "y": "batch _ _ ..."},
    dtype_of={"y": "x"},
    constraints=[blocks_valid, columns_match],
    infer=_image,
    gradient=True,
    gradient_rule=_fold_gradient,
    samples=[
        Sample((2, 8, 6), np.array([3, 4]), np.array([2, 2])),
        Sample((1, 3, 3), np.array([7]), np.array([3]), strides=(2,), dilations=(2,), pads=(1, 1)),
        Sample((2, 8, 6), np.array([3, 4]), np.array([2, 0]), violates="blocks_valid"),
        Sample((2, 8, 5), np.array([3, 4]), np.array([2, 2]), violates="columns_match"),
    ],
)
