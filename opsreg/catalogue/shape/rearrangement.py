"""Ops that move or clear elements in a fixed pattern."""

import numpy as np

from opsreg.catalogue.checks import quotient
from opsreg.catalogue.host_inputs import require_one_element
from opsreg.catalogue.parts import X, Y, host_integers, product
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import INTEGERS
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Sample
from opsreg.core.rules import normal_axes, rank_at_least, rank_is, shapes_differ
from opsreg.core.spec import Shape, TensorSpec
from opsreg.declaring.family import Family

family = Family("rearrangement")

_BLOCKS = [
    Attribute("block_size", "int", position="i0"),
    Attribute(
        "mode",
        "str",
        "DCR",
        "DCR counts the channels by place in the block first. CRD is PyTorch's pixel shuffle.",
        choices=["DCR", "CRD"],
    ),
]


def _require_blocks(block_size: int, dims: Shape, power: int, what: str) -> None:
    if block_size < 1:
        raise Mismatch("block_size", "1 or more", block_size)
    if any(isinstance(dim, int) and dim % block_size**power for dim in dims):
        raise Mismatch("x", f"{what} divisible by {block_size**power}", dims)


def channels_make_blocks(x: TensorSpec, block_size: int) -> None:
    """block_size is positive, and its square divides the number of channels."""
    _require_blocks(block_size, x.shape[1:2], 2, "channels")


def _spread(x: TensorSpec, block_size: int) -> TensorSpec:
    sides = [product((side, block_size)) for side in x.shape[2:]]
    return TensorSpec((x.shape[0], quotient(x.shape[1], block_size**2), *sides), x.dtype)


family.declare(
    "depth_to_space",
    "Spreads the channels of NCHW images into square blocks of pixels.",
    inputs=[X],
    outputs=[Y],
    attributes=_BLOCKS,
    constraints=[rank_is("x", 4), channels_make_blocks],
    infer=_spread,
    gradient=True,
    samples=[
        Sample((2, 8, 1, 3), block_size=2),
        Sample((1, 8, 2, 2), block_size=2, mode="CRD"),
        Sample((4, 2, 2), block_size=2, violates="x_rank"),
        Sample((1, 6, 2, 2), block_size=2, violates="channels_make_blocks"),
    ],
)


def blocks_cover_image(x: TensorSpec, block_size: int) -> None:
    """block_size is positive, and divides the height and the width."""
    _require_blocks(block_size, x.shape[2:], 1, "a height and a width")


def _stacked(x: TensorSpec, block_size: int) -> TensorSpec:
    sides = [quotient(side, block_size) for side in x.shape[2:]]
    return TensorSpec((x.shape[0], product((x.shape[1], block_size**2)), *sides), x.dtype)


family.declare(
    "space_to_depth",
    "Stacks square blocks of pixels of NCHW images into channels. It undoes `depth_to_space`.",
    inputs=[X],
    outputs=[Y],
    attributes=_BLOCKS,
    constraints=[rank_is("x", 4), blocks_cover_image],
    infer=_stacked,
    gradient=True,
    samples=[
        Sample((2, 2, 2, 4), block_size=2),
        Sample((1, 2, 6, 3), block_size=3, mode="CRD"),
        Sample((4, 2, 2), block_size=2, violates="x_rank"),
        Sample((1, 1, 2, 3), block_size=2, violates="blocks_cover_image"),
    ],
)


def a_length_for_each_sequence(
    x: TensorSpec, lengths: TensorSpec, time_axis: int, batch_axis: int
) -> None:
    """time_axis and batch_axis are two axes of x, and lengths is as long as the batch."""
    normal_axes((time_axis, batch_axis), x.rank, "time_axis and batch_axis")
    if shapes_differ(lengths.shape, batch := (x.shape[batch_axis],)):
        raise Mismatch("lengths", f"shape {batch}", f"shape {lengths.shape}")


family.declare(
    "reverse_sequence",
    "x with the first `lengths[i]` steps of sequence i reversed.",
    inputs=[X, Input("lengths", INTEGERS)],
    outputs=[Y],
    attributes=[
        Attribute("time_axis", "axis", 0, position="i0"),
        Attribute("batch_axis", "axis", 1, position="i1"),
    ],
    constraints=[a_length_for_each_sequence],
    gradient=True,
    samples=[
        Sample((4, 3), np.array([4, 0, 2])),
        Sample((2, 3, 2), np.array([3, 1]), time_axis=1, batch_axis=0),
        Sample((4, 3), np.array([1, 1]), violates="a_length_for_each_sequence"),
    ],
)


def k_is_single(k: TensorSpec | None) -> None:
    """k has one element."""
    if k is not None:
        require_one_element(k, "k")


family.declare(
    "trilu",
    "The upper or lower triangle of each matrix, up to and with [i, i + k]. The rest is 0.",
    inputs=[X, host_integers("k", "0 unless given.", optional=True)],
    outputs=[Y],
    attributes=[Attribute("upper", "bool", True)],
    constraints=[rank_at_least("x", 2), k_is_single],
    gradient=True,
    samples=[
        Sample((3, 4), None),
        Sample((2, 4, 3), np.array(-1), upper=False),
        Sample((3,), None, violates="x_rank"),
        Sample((3, 3), np.array([0, 1]), violates="k_is_single"),
    ],
)
