"""Convolution in any rank, in ONNX's layout: x is (batch, channels, *spatial)."""

import math
from typing import Any

import numpy as np

from opsreg.catalogue.nn.windows import (
    DILATIONS,
    PADS,
    STRIDES,
    WINDOW_ATTRIBUTES,
    Sliding,
    require_sizes,
)
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import INTEGERS, REALS, as_dtypes, promote
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Output, Sample
from opsreg.core.rules import differ, rank_at_least, rank_is, shapes_differ
from opsreg.core.spec import Dim, TensorSpec, element_count
from opsreg.declaring.family import Family

family = Family("convolution")

_INPUTS: list[Input | str] = ["x", "weights", Input("bias", optional=True)]
_GROUP = Attribute("group", "int", 1, "The number of independent groups of channels.")


def weights_hold_kernel(x: TensorSpec, weights: TensorSpec) -> None:
    """weights has the rank of x, and one tap or more along each spatial axis."""
    if weights.rank != x.rank or 0 in weights.shape[2:]:
        expected = f"rank {x.rank} like x, with no empty spatial axis"
        raise Mismatch("weights", expected, f"shape {weights.shape}")


def window_valid(x: TensorSpec, **attributes: Any) -> None:
    """The attributes that place windows are in range, with a value for each spatial axis."""
    Sliding.of(attributes).require_rank(x.rank - 2)


def group_divides(weights: TensorSpec, group: int) -> None:
    """group is 1 or more, and divides the first axis of weights."""
    size = weights.shape[0]
    if group < 1 or (isinstance(size, int) and size % group):
        raise Mismatch("group", f"a divisor of axis 0 of weights of shape {weights.shape}", group)


def _all_groups(weights: TensorSpec, group: int) -> Dim:
    return weights.shape[1] if group == 1 else element_count((weights.shape[1], group))


def _require_channels(
    x: TensorSpec, weights: TensorSpec, bias: TensorSpec | None, taken: Dim, made: Dim
) -> None:
    reason = f"for weights of shape {weights.shape}"
    if differ(x.shape[1], taken):
        raise Mismatch("x", f"{taken} channels, {reason}", f"shape {x.shape}")
    if bias is not None and shapes_differ(bias.shape, (made,)):
        raise Mismatch("bias", f"shape {(made,)}, {reason}", f"shape {bias.shape}")


def channels_match(x: TensorSpec, weights: TensorSpec, bias: TensorSpec | None, group: int) -> None:
    """x has group * weights.shape[1] channels, and bias a value for each of weights.shape[0]."""
    _require_channels(x, weights, bias, _all_groups(weights, group), weights.shape[0])


def transposed_channels_match(
    x: TensorSpec, weights: TensorSpec, bias: TensorSpec | None, group: int
) -> None:
    """x has weights.shape[0] channels, and bias a value for each of group * weights.shape[1]."""
    _require_channels(x, weights, bias, weights.shape[0], _all_groups(weights, group))


def window_fits(x: TensorSpec, weights: TensorSpec, **attributes: Any) -> None:
    """x, once padded, holds a window."""
    Sliding.of(attributes).counts(x.shape[2:], weights.shape[2:])


def _convolved(
    x: TensorSpec, weights: TensorSpec, bias: TensorSpec | None, **attributes: Any
) -> TensorSpec:
    counts = Sliding.of(attributes).counts(x.shape[2:], weights.shape[2:])
    dtype = promote(*(spec.dtype for spec in (x, weights, bias) if spec))
    return TensorSpec((x.shape[0], weights.shape[0], *counts), dtype)


_REFUSED = [
    Sample((2, 3), (2, 3), None, violates="x_rank"),
    Sample((1, 2, 5), (2, 2, 3, 3), None, violates="weights_hold_kernel"),
    Sample((1, 2, 5), (2, 2, 3), None, strides=(0,), violates="window_valid"),
    Sample((1, 3, 5), (3, 1, 3), None, group=2, violates="group_divides"),
]

family.declare(
    "conv",
    """Convolution as neural networks mean it: a cross-correlation, padded with zeros.

    x is (batch, channels, *spatial) and weights is (outputs, channels / group, *kernel).
    """,
    inputs=_INPUTS,
    attributes=[*WINDOW_ATTRIBUTES, _GROUP],
    constraints=[
        rank_at_least("x", 3),
        weights_hold_kernel,
        window_valid,
        group_divides,
        channels_match,
        window_fits,
    ],
    infer=_convolved,
    gradient=True,
    samples=[
        Sample((2, 3, 5, 6), (4, 3, 3, 2), (4,), pads=(1, 0, 2, 1)),
        Sample((2, 4, 9), (6, 2, 3), None, strides=(2,), dilations=(2,), group=2),
        Sample((1, 3, 4, 5), (3, 1, 2, 3), (3,), group=3, auto_pad="SAME_LOWER", strides=(1, 2)),
        Sample((2, 3, 2, 2, 3), (2, 3, 1, 1, 1), None),
        *_REFUSED,
        Sample((1, 3, 5), (2, 2, 3), None, violates="channels_match"),
        Sample((1, 2, 2), (2, 2, 3), None, violates="window_fits"),
    ],
)


def pads_leave_output(x: TensorSpec, weights: TensorSpec, **attributes: Any) -> None:
    """pads do not cut the whole output away."""
    Sliding.of(attributes).image(x.shape[2:], weights.shape[2:])


def _spread(
    x: TensorSpec, weights: TensorSpec, bias: TensorSpec | None, group: int, **attributes: Any
) -> TensorSpec:
    image = Sliding.of(attributes).image(x.shape[2:], weights.shape[2:])
    dtype = promote(*(spec.dtype for spec in (x, weights, bias) if spec))
    return TensorSpec((x.shape[0], _all_groups(weights, group), *image), dtype)


family.declare(
    "conv_transpose",
    """The adjoint of `conv`: each element of x adds a scaled copy of the kernel to the output.

    weights is (channels, outputs / group, *kernel). pads are cut from the output. With SAME
    padding the output is stride times as large as x.
    """,
    inputs=_INPUTS,
    attributes=[
        *WINDOW_ATTRIBUTES,
        _GROUP,
        Attribute("output_padding", "ints", (), "Elements added after each spatial axis."),
        Attribute("output_shape", "ints", (), "The output's spatial shape, in place of pads."),
    ],
    constraints=[
        rank_at_least("x", 3),
        weights_hold_kernel,
        window_valid,
        group_divides,
        transposed_channels_match,
        pads_leave_output,
    ],
    infer=_spread,
    gradient=True,
    samples=[
        Sample((2, 3, 3, 4), (3, 2, 3, 2), (2,), strides=(2, 1), pads=(1, 0, 0, 1)),
        Sample((2, 4, 5), (4, 3, 2), None, group=2, dilations=(3,), output_padding=(1,)),
        Sample((1, 2, 3, 2), (2, 2, 3, 3), (2,), strides=(2, 2), output_shape=(8, 4)),
        Sample((1, 2, 2, 2, 2), (2, 1, 3, 1, 2), None, strides=(2, 2, 1), auto_pad="SAME_UPPER"),
        *_REFUSED,
        Sample((1, 2, 5), (2, 3, 3), (2,), violates="transposed_channels_match"),
        Sample((1, 2, 2), (2, 2, 2), None, pads=(2, 2), violates="pads_leave_output"),
    ],
)


def blocks_valid(image_shape: TensorSpec, block_shape: TensorSpec, **attributes: Any) -> None:
    """The two shapes and the attributes are in range, with a value for each spatial axis."""
    if image_shape.rank != 1 or image_shape.size == 0:
        raise Mismatch("image_shape", "a vector of sizes", f"shape {image_shape.shape}")
    if shapes_differ(block_shape.shape, image_shape.shape):
        raise Mismatch("block_shape", f"shape {image_shape.shape}", f"shape {block_shape.shape}")
    rank = len(image_shape.contents)
    Sliding.of(attributes).require_rank(rank)
    require_sizes("image_shape", image_shape.contents.tolist(), rank, 0)
    require_sizes("block_shape", block_shape.contents.tolist(), rank, 1)


def columns_match(
    x: TensorSpec, image_shape: TensorSpec, block_shape: TensorSpec, **attributes: Any
) -> None:
    """x is (batch, channels * the size of a block, the number of blocks in the image)."""
    block = block_shape.contents.tolist()
    size = math.prod(block)
    count = element_count(Sliding.of(attributes).counts(image_shape.contents.tolist(), block))
    if (isinstance(x.shape[1], int) and x.shape[1] % size) or differ(x.shape[2], count):
        raise Mismatch("x", f"shape (batch, channels * {size}, {count})", f"shape {x.shape}")


def _image(x: TensorSpec, image_shape: TensorSpec, block_shape: TensorSpec) -> TensorSpec:
    rows, rank = x.shape[1], image_shape.size
    channels = None
    if isinstance(rows, int) and block_shape.value is not None:
        channels = rows // math.prod(block_shape.value.tolist())
    image = [None] * rank if rank and image_shape.value is None else image_shape.contents.tolist()
    return TensorSpec((x.shape[0], channels, *image), x.dtype)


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
    constraints=[rank_is("x", 3), blocks_valid, columns_match],
    infer=_image,
    gradient=True,
    samples=[
        Sample((2, 8, 6), np.array([3, 4]), np.array([2, 2])),
        Sample((1, 3, 3), np.array([7]), np.array([3]), strides=(2,), dilations=(2,), pads=(1, 1)),
        Sample((8, 6), np.array([3, 4]), np.array([2, 2]), violates="x_rank"),
        Sample((2, 8, 6), np.array([3, 4]), np.array([2, 0]), violates="blocks_valid"),
        Sample((2, 8, 5), np.array([3, 4]), np.array([2, 2]), violates="columns_match"),
    ],
)
