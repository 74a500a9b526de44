"""Ops that stack, mirror, roll and repeat elements, or move blocks of them into the batch."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import expect_multiple
from opsreg.catalogue.composing import (
    Axes,
    Tensor,
    at_least,
    axes_in_range,
    chosen_axes,
    in_one_dtype,
    is_open,
    subscript,
)
from opsreg.catalogue.host_inputs import host_integers, pad_widths
from opsreg.catalogue.signatures import COMPLEX, LIKE_X
from opsreg.core.dtypes import EVERY_DTYPE, STRINGS, Array
from opsreg.core.opdef import OpDef
from opsreg.core.rules import axis_in_range, differ, normal_axis
from opsreg.declaring import Attribute, Family, Mismatch, Output, Sample, TensorSpec

family = Family("stacking")
_define_move = partial(family.define, dtypes=EVERY_DTYPE)

_AXIS = Attribute("axis", "axis", 0, position="i0")


def dtypes_mix(xs: tuple[TensorSpec, ...]) -> None:
    """Text and complex numbers are stacked only with their own dtype."""
    dtypes = dict.fromkeys(x.dtype for x in xs)
    if len(dtypes) > 1 and any(dtype in STRINGS + COMPLEX for dtype in dtypes):
        raise Mismatch("xs", "one dtype, or real numbers", " and ".join(map(str, dtypes)))


def new_axis_in_range(xs: tuple[TensorSpec, ...], axis: int) -> None:
    """axis is an axis of the result."""
    normal_axis(axis, xs[0].rank + 1)


@_define_move(
    attributes=[_AXIS],
    shapes={"xs": "*shape"},
    dtype_of={"y": "xs"},
    constraints=[dtypes_mix, new_axis_in_range],
    samples=[
        Sample((2, 3), (2, 3), axis=-1),
        Sample((), np.array(1j), violates="dtypes_mix"),
        Sample((2,), axis=2, violates="new_axis_in_range"),
    ],
)
def stack(*xs: Tensor, axis: int) -> Tensor:
    """The arrays joined along a new axis."""
    return ops.concat(*(ops.expand_dims(x, [axis]) for x in in_one_dtype(xs)), axis=axis)


@_define_move(
    outputs=[Output("ys", EVERY_DTYPE, variadic=True)],
    attributes=[_AXIS],
    dtype_of={"ys": "x"},
    constraints=[axis_in_range()],
    samples=[Sample((2, 3), axis=1)],
)
def unstack(x: Tensor, *, axis: int) -> Tensor:
    """One array for each position along an axis, without that axis."""
    if x.size(axis) == 0:
        raise Mismatch("x", f"one element or more along axis {axis}", 0)
    return tuple(ops.squeeze(y, [axis]) for y in ops.split(x, parts=x.size(axis), axis=axis))


@_define_move(
    constraints=[axes_in_range],
    samples=[Sample((2, 3), axes=(1,))],
    **LIKE_X,
)
def flip(x: Tensor, *, axes: Axes = None) -> Tensor:
    """x with its elements in reverse order along some axes, or along all."""
    flipped = chosen_axes(x, axes)
    return x[tuple(slice(None, None, -1 if a in flipped else None) for a in range(x.ndim))]


def a_shift_for_each_axis(x: TensorSpec, shifts: tuple[int, ...], axes: tuple[int, ...]) -> None:
    """axes are axes of x, with one shift for each."""
    if len(shifts) != len([normal_axis(axis, x.rank, "axes") for axis in axes]):
        raise Mismatch("shifts", f"one for each of the axes {axes}", shifts)


@_define_move(
    constraints=[a_shift_for_each_axis],
    infer=None,
    samples=[Sample((3, 4), shifts=(1, -6), axes=(0, 1))],
    **LIKE_X,
)
def roll_axes(x: Tensor, *, shifts: tuple[int, ...], axes: tuple[int, ...]) -> Tensor:
    """x with its elements moved forward along axes. Those that leave the end enter the start."""
    for shift, axis in zip(shifts, axes, strict=True):
        cut = -shift % at_least(x.size(axis), 1)
        if is_open(cut) or cut:
            tail, head = subscript(x, axis, slice(cut, None)), subscript(x, axis, slice(cut))
            x = ops.concat(tail, head, axis=axis)
    return x


def a_count_for_each_element(x: TensorSpec, counts: tuple[int, ...], axis: int) -> None:
    """There is one count, or one for each element along the axis."""
    if len(counts) != 1 and differ(len(counts), x.shape[axis]):
        raise Mismatch("counts", f"1 or {x.shape[axis]} counts", counts)


@_define_move(
    dtype_of={"y": "x"},
    ranges={"counts": "[0, inf)"},
    constraints=[axis_in_range(), a_count_for_each_element],
    samples=[Sample((2, 3), counts=(2,), axis=1), Sample((3, 2), counts=(2, 0, 1))],
)
def repeat_elements(x: Tensor, *, counts: tuple[int, ...], axis: int = 0) -> Tensor:
    """x with each element along an axis repeated in place."""
    if len(counts) != 1:
        return ops.gather(x, np.repeat(np.arange(len(counts)), np.array(counts, int)), axis=axis)
    before, (size, *after) = x.shape[: axis % x.ndim], x.shape[axis % x.ndim :]
    spread = (*before, size, *counts, *after)
    copies = ops.broadcast_to(ops.expand_dims(x, [len(before) + 1]), spread)
    return ops.reshape(copies, (*before, size * counts[0], *after))


def pads_fit(x: TensorSpec, pads: TensorSpec) -> None:
    """Each pad is from 0 to the size of its axis."""
    for size, pair in zip(x.shape, pad_widths(x, pads, None), strict=True):
        if min(pair) < 0 or (isinstance(size, int) and max(pair) > size):
            raise Mismatch("pads", f"pads from 0 to {size}", pair)


@_define_move(
    inputs=[host_integers("pads", "Before and after each axis, in shape (rank, 2).")],
    dtype_of={"y": "x"},
    constraints=[pads_fit],
    samples=[Sample((2, 3), np.array([[1, 0], [2, 3]]))],
)
def pad_symmetric(x: Tensor, pads: Array) -> Tensor:
    """x padded with its mirror image, which repeats the edge."""
    pairs = pads if pads.ndim == 2 else pads.reshape(2, -1).T
    for axis, pair in enumerate(pairs.tolist()):
        if any(pair):
            size, (before, after) = x.size(axis), pair
            head = subscript(x, axis, slice(before))
            tail = subscript(x, axis, slice(size - after, None))
            x = ops.concat(flip(head, axes=axis), x, flip(tail, axes=axis), axis=axis)
    return x


def blocks_valid(x: TensorSpec, blocks: TensorSpec, margins: TensorSpec) -> None:
    """x has an axis after its first for each block size, which has two margins of 0 or more."""
    sizes = blocks.contents
    if sizes.size >= x.rank or (sizes < 1).any():
        raise Mismatch("blocks", f"fewer than {x.rank} sizes of 1 or more", sizes.tolist())
    if (margins.contents < 0).any():
        raise Mismatch("margins", "0 or more", margins.contents.tolist())


def _of_blocks(sample_shape: tuple[int, ...]) -> Callable[[Callable[..., Tensor]], OpDef]:
    return _define_move(
        inputs=[
            host_integers("blocks", "A size for each spatial axis. Those follow the batch axis."),
            host_integers("margins", "Before and after each spatial axis."),
        ],
        shapes={"blocks": "axes", "margins": "axes 2"},
        dtype_of={"y": "x"},
        constraints=[blocks_valid],
        samples=[Sample(sample_shape, np.array([2, 2]), np.array([[1, 0], [0, 2]]))],
    )


@_of_blocks((2, 3, 4, 2))
def space_to_batch_nd(x: Tensor, blocks: Array, margins: Array) -> Tensor:
    """Pads with zeros, and makes the offset within each block the slow part of the batch index."""
    sizes, count = blocks.tolist(), len(blocks)
    x = ops.pad(x, margins, axes=list(range(1, count + 1)))
    batch, spatial, rest = x.shape[0], x.shape[1 : count + 1], x.shape[count + 1 :]
    for size, block in zip(spatial, sizes, strict=True):
        expect_multiple("x", size, block, "each padded spatial size")
    outer = [size // block for size, block in zip(spatial, sizes, strict=True)]
    pairs = (n for pair in zip(outer, sizes, strict=True) for n in pair)
    x = ops.reshape(x, (batch, *pairs, *rest))
    end = 2 * count + 1
    x = ops.transpose(x, perm=(*range(2, end, 2), 0, *range(1, end, 2), *range(end, x.ndim)))
    return ops.reshape(x, (batch * math.prod(sizes), *outer, *rest))


@_of_blocks((4, 2, 3, 2))
def batch_to_space_nd(x: Tensor, blocks: Array, margins: Array) -> Tensor:
    """The inverse of `space_to_batch_nd`. It crops the margins."""
    sizes, count = blocks.tolist(), len(blocks)
    expect_multiple("x", x.shape[0], math.prod(sizes), "the batch size")
    batch, rest = x.shape[0] // math.prod(sizes), x.shape[count + 1 :]
    spatial = [size * block for size, block in zip(x.shape[1:], sizes, strict=False)]
    if any(sum(pair) > size for pair, size in zip(margins.tolist(), spatial, strict=True)):
        raise Mismatch("margins", f"crops within the sizes {tuple(spatial)}", margins.tolist())
    x = ops.reshape(x, (*sizes, batch, *x.shape[1:]))
    pairs = (axis for i in range(count) for axis in (count + 1 + i, i))
    x = ops.transpose(x, perm=(count, *pairs, *range(2 * count + 1, x.ndim)))
    kept = (slice(a, size - b) for size, (a, b) in zip(spatial, margins.tolist(), strict=True))
    return ops.reshape(x, (batch, *spatial, *rest))[(slice(None), *kept)]
