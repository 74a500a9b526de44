"""Ops that change or report a shape."""

import math
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import as_dtype_of, flat, move_axis, positions
from opsreg.core.dtypes import INT64, promote
from opsreg.core.opdef import Sample
from opsreg.core.rules import broadcasts_conflict, broadcasts_to, normal_axes, normal_axis
from opsreg.core.spec import TensorSpec
from opsreg.nd4j.arguments import LIST, axes_within, expect, ints, whole, without_order
from opsreg.nd4j.checks import listed, one_size
from opsreg.nd4j.declaring import form, own_refusals
from opsreg.nd4j.kinds import (
    Data,
    Float,
    Host,
    Index,
    IntegerType,
    Ints,
    Listed,
    Positive,
    Scalar,
    Sizes,
)

_X = Sample((2, 3))


@form(Sample((2, 3), sizes=(-99, 3, -1)), Sample((2, 3), np.array([6])))
def reshape(x: Data, shape: Listed = None, *, sizes: Ints = ()) -> Any:
    """x in another shape, in which one size may be -1. A memory order before them is ignored."""
    target = ints(shape, without_order(sizes), "shape")
    if 0 in target and target.count(-1) == 1:
        spare = math.prod(n for n in x.shape if n) // math.prod(n for n in target if n > 0)
        target = tuple(spare if n == -1 else n for n in target)
    return own_refusals(shape="sizes" if shape is None else "shape")(ops.reshape)(x, target)


@form(synonyms="reshape_as", shapes={"y z": "*shape"}, constraints=[one_size])
def reshapeas(x: Data, y: Data) -> Any:
    """x in the shape of y."""
    return ops.reshape(x, y.shape)


@form(Sample((2, 3, 4), perm=(2, 0, 1)), twin="permute")
def transpose(x: Data, perm: Ints = ()) -> Any:
    """x with its axes in this order, or else reversed."""
    return ops.transpose(x, perm=perm or None) if x.ndim else x


@form(Sample((2, 3), axis=-1))
def expand_dims(x: Data, axis_input: Scalar = None, *, axis: int | None = None) -> Any:
    """x with a new axis of size 1."""
    axis = whole("axis", axis_input if axis is None else None, axis)
    return ops.expand_dims(x, [normal_axis(axis, x.ndim + 1)])


@form(Sample((2, 1, 3)))
def squeeze(x: Data, axes_input: Listed = None, *, axes: Ints = ()) -> Any:
    """x without those of these axes that have size 1. No axes means all."""
    chosen = axes_within(x.ndim, axes or ints(axes_input, name="axes"))
    return ops.reshape(x, [n for axis, n in enumerate(x.shape) if n != 1 or axis not in chosen])


def x_broadcasts(x: TensorSpec, shape: TensorSpec) -> None:
    """x broadcasts to the shape."""
    target = listed("shape", shape)
    expected = f"one that x of shape {x.shape} broadcasts to"
    expect(broadcasts_to(x.shape, target), "shape", expected, target)


@form(Sample((3,), np.array([2.0, 3.0])), constraints=[x_broadcasts])
def broadcast_to(x: Data, shape: Sizes) -> Any:
    """x broadcast to a shape."""
    return ops.broadcast_to(x, ints(shape))


@form(
    Sample((3,), shape=(2, 3)),
    own_bp=True,
    shapes={"x": "*#shape", "y": "*shape"},
    ranges={"shape": "[0, inf)"},
)
def tile_to_shape(x: Data, *, shape: Ints = ()) -> Any:
    """x broadcast to a shape."""
    return ops.broadcast_to(x, shape)


def _spread_patterns(shape: Ints) -> dict[str, str]:
    name = "shape" if shape else "spread"
    return {"x": f"*#{name}", "g": f"*{name}"}


@form(Sample((3,), (2, 3)), outputs="y", shapes=_spread_patterns, gives="x")
def tile_to_shape_bp(x: Float, g: Float, *, shape: Ints = ()) -> Any:
    """g, summed to the shape of x."""
    return ops.broadcast_to_bp(x, g.shape, g)


@form(Sample((2, 3), repeats=(2, 1)))
def tile(x: Data, repeats_input: Listed = None, *, repeats: Ints = ()) -> Any:
    """x repeated as a whole along each axis."""
    return ops.tile(x, ints(None if len(repeats) == x.ndim else repeats_input, repeats, "repeats"))


@form(Sample((2, 3), counts_and_axis=(2, 1)), shapes={"x": "_ ..."})
@own_refusals(counts="counts_and_axis", axis="counts_and_axis")
def repeat(x: Data, *, counts_and_axis: Ints) -> Any:
    """Each element along an axis repeated: by one count, or by one for each. The axis is last."""
    expect(bool(counts_and_axis), "counts_and_axis", "counts and an axis", counts_and_axis)
    return ops.repeat_elements(x, counts=counts_and_axis[:-1], axis=counts_and_axis[-1])


def _declare_depth_move(name: str) -> None:
    doc = f"`{name}` in DCR order, with the channels first or last."

    @form(Sample((2, 4, 2, 4), block_size=2), name=name, doc=doc, shapes={"x y": "batch _ _ _"})
    def move(x: Data, *, block_size: Positive, channels_last: bool = False) -> Any:
        axis = 3 if channels_last else 1
        return move_axis(getattr(ops, name)(move_axis(x, axis, 1), block_size=block_size), 1, axis)


_declare_depth_move("space_to_depth")
_declare_depth_move("depth_to_space")


def _declare_batch_move(name: str, margins: str, batch: str) -> None:
    @form(
        Sample((4, 2, 2, 3), np.array([[1, 1], [0, 2]]), block_size=2),
        name=name,
        doc=f"`{name}_nd` for square blocks of NHWC images.",
        inputs={margins: Host},
        shapes={"x": "n h w c", margins: "2 2", "y": f"{batch} _ _ c"},
    )
    @own_refusals(margins=margins)
    def move(x: Data, *hosts: Any, block_size: Positive) -> Any:
        pairs = np.reshape(ints(hosts[0], name=margins), (2, 2))
        return getattr(ops, f"{name}_nd")(x, [block_size] * 2, pairs)


_declare_batch_move("space_to_batch", "pads", "n*block_size*block_size")
_declare_batch_move("batch_to_space", "crops", "n//block_size//block_size")


@form(_X, synonyms="shape", i="dtype", outputs="shape", shapes={"x": "...", "shape": "_"})
def shape_of(x: Data, *, dtype: IntegerType = INT64) -> Any:
    """The shape of x."""
    return ops.shape_of(x).astype(dtype)


@form(synonyms="shape_n", outputs="*shapes", shapes={"xs": "...", "shapes": "_"}, gives="int64")
def shapes_of(*xs: Data) -> Any:
    """The shape of each input."""
    return tuple(map(ops.shape_of, xs))


@form(_X, outputs="rank", shapes={"x": "...", "rank": ""}, gives="int32")
def rank(x: Data) -> Any:
    """The number of axes, as an int32 scalar."""
    return np.array(x.ndim, np.int32)


@form(Sample((2, 3), axis=-1), outputs="size", shapes={"x": "...", "size": ""}, gives="int64")
def size_at(x: Data, *, axis: int) -> Any:
    """The length of one axis."""
    return np.array(x.shape[normal_axis(axis, x.ndim)], INT64)


@form(
    Sample(np.array([2.0, 1]), np.array([3.0])), outputs="shape", shapes={"shape": "_"}, gives="a b"
)
def broadcast_dynamic_shape(a: Listed, b: Listed) -> Any:
    """The shape that two shapes broadcast to."""
    first, second = ints(a, name="a"), ints(b, name="b")
    for name, sizes in (("a", first), ("b", second)):
        expect(min(sizes, default=0) >= 0, name, "sizes of 0 or more", sizes)
    expect(
        not broadcasts_conflict(first, second), "b", f"sizes that broadcast with {first}", second
    )
    return np.array(np.broadcast_shapes(first, second), promote(a.dtype, b.dtype))


@form(
    Sample(np.array([2.0, 3, 4]), np.array([1])),
    b="keepdims as_matrix",
    outputs="reduced",
    shapes={"reduced": "_"},
    gives="int64",
)
def evaluate_reduction_shape(
    shape: Sizes, axes: Listed, *, keepdims: bool = False, as_matrix: bool = False
) -> Any:
    """The shape that a reduction leaves. With `as_matrix` it has two axes at least."""
    sizes = ints(shape)
    chosen = normal_axes(ints(axes, name="axes"), len(sizes)) or range(len(sizes))
    left = [1 if i in chosen else n for i, n in enumerate(sizes) if keepdims or i not in chosen]
    if as_matrix and len(left) < 2:
        left = [1, *left] if 0 in chosen else [*left, 1]
        left += [1] * (2 - len(left))
    return np.array(left, INT64)


@form(
    Sample(np.array([2, 0, 1])), synonyms="InvertPermutation", outputs="inverse", shapes={"p": LIST}
)
def invert_permutation(p: Index) -> Any:
    """The permutation that undoes p."""
    values, order = ops.top_k(flat(p), flat(p).shape[0], largest=False)
    is_whole = values == as_dtype_of(positions(p, values.shape[0]), p.dtype)
    order = ops.ensure(order, is_whole, argument="p", expected="each position once")
    return ops.reshape(as_dtype_of(order, p.dtype), p.shape)
