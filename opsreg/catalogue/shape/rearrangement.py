"""Ops that move or clear elements in a fixed pattern."""

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import expect_multiple, one_number
from opsreg.catalogue.composing import Tensor
from opsreg.catalogue.host_inputs import host_integers
from opsreg.catalogue.signatures import X, axis_names
from opsreg.core.dtypes import EVERY_DTYPE, INTEGERS
from opsreg.core.rules import normal_axis
from opsreg.declaring import Attribute, Family, Input, Mismatch, Sample, TensorSpec

family = Family("rearrangement")

_BLOCKS = [
    Attribute("block_size", "int", position="i0", range="[1, inf)"),
    Attribute(
        "mode",
        "str",
        "DCR",
        "DCR counts the channels by place in the block first. CRD is PyTorch's pixel shuffle.",
        choices=["DCR", "CRD"],
    ),
]


def channels_make_blocks(x: TensorSpec, block_size: int) -> None:
    """The square of block_size divides the number of channels."""
    expect_multiple("x", x.shape[1], block_size**2, "the number of channels")


@family.define(
    dtypes=EVERY_DTYPE,
    dtype_of={"y": "x"},
    attributes=_BLOCKS,
    shapes={"x": "n c h w", "y": "n c//(block_size*block_size) h*block_size w*block_size"},
    constraints=[channels_make_blocks],
    gradient=lambda x, g, **blocks: ops.space_to_depth(g, **blocks),
    samples=[Sample((2, 8, 1, 3), block_size=2), Sample((1, 8, 2, 2), block_size=2, mode="CRD")],
)
def depth_to_space(x: Tensor, *, block_size: int, mode: str) -> Tensor:
    """Spreads the channels of NCHW images into square blocks of pixels."""
    (n, depth, h, w), b = x.shape, block_size
    c = depth // (b * b)
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c, h * b, w * b)


def blocks_cover_image(x: TensorSpec, block_size: int) -> None:
    """block_size divides the height and the width."""
    for side in x.shape[2:]:
        expect_multiple("x", side, block_size, "the height and the width")


@family.define(
    dtypes=EVERY_DTYPE,
    dtype_of={"y": "x"},
    attributes=_BLOCKS,
    shapes={"x": "n c h w", "y": "n c*block_size*block_size h//block_size w//block_size"},
    constraints=[blocks_cover_image],
    gradient=lambda x, g, **blocks: ops.depth_to_space(g, **blocks),
    samples=[Sample((2, 2, 2, 4), block_size=2), Sample((1, 2, 6, 3), block_size=3, mode="CRD")],
)
def space_to_depth(x: Tensor, *, block_size: int, mode: str) -> Tensor:
    """Stacks square blocks of pixels of NCHW images into channels. It undoes `depth_to_space`."""
    (n, c, h, w), b = x.shape, block_size
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = x.reshape(n, c, h // b, b, w // b, b).transpose(order)
    return blocks.reshape(n, c * b * b, h // b, w // b)


def _sequences(x_rank: int, time_axis: int, batch_axis: int) -> dict[str, str]:
    axes = axis_names(x_rank)
    time = normal_axis(time_axis, x_rank, "time_axis")
    if (batch := normal_axis(batch_axis, x_rank, "batch_axis")) == time:
        raise Mismatch("batch_axis", f"another axis than time_axis, {time_axis}", batch_axis)
    axes[time], axes[batch] = "time", "batch"
    return {"x": " ".join(axes), "lengths": "batch", "y": " ".join(axes)}


family.declare(
    "reverse_sequence",
    "x with the first `lengths[i]` steps of sequence i reversed.",
    inputs=[X, Input("lengths", INTEGERS)],
    dtype_of={"y": "x"},
    attributes=[
        Attribute("time_axis", "axis", 0, position="i0"),
        Attribute("batch_axis", "axis", 1, position="i1"),
    ],
    shapes=_sequences,
    gradient_rule=lambda x, lengths, g, **axes: ops.reverse_sequence(g, lengths, **axes),
    samples=[
        Sample((4, 3), np.array([4, 0, 2])),
        Sample((2, 3, 2), np.array([3, 1]), time_axis=1, batch_axis=0),
    ],
)


family.declare(
    "trilu",
    "The upper or lower triangle of each matrix, up to and with [i, i + k]. The rest is 0.",
    inputs=[X, host_integers("k", "0 unless given.", optional=True)],
    dtype_of={"y": "x"},
    attributes=[Attribute("upper", "bool", True)],
    shapes=dict.fromkeys(["x", "y"], "*batch rows columns"),
    constraints=[one_number("k")],
    gradient_rule=lambda x, k, g, upper: ops.trilu(g, k, upper=upper),
    samples=[Sample((3, 4), None), Sample((2, 4, 3), np.array(-1), upper=False)],
)
