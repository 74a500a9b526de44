"""Ops that read an array's shape, or give its elements another."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.composing import Tensor, are_equal, at_least, at_least_as_wide, summed_like
from opsreg.catalogue.host_inputs import (
    host_integers,
    integers,
    length,
    require_one_per_axis,
    sizes_in,
)
from opsreg.catalogue.signatures import X
from opsreg.core.dtypes import INT64
from opsreg.core.rules import (
    broadcast_shapes,
    broadcasts_conflict,
    differ,
    normal_axes,
    product,
    reduced_shape,
    unknown,
)
from opsreg.core.spec import Dim, Shape, element_count, sizes_of
from opsreg.declaring import Attribute, Family, Mismatch, Output, Sample, TensorSpec

family = Family("shapes")
_declare_move = partial(family.declare, dtype_of={"y": "x"})


def _target(x: TensorSpec, shape: TensorSpec, copy_zeros: bool) -> list[Dim]:
    """The target shape with its zeros read, and its -1 still in place."""
    given = integers(shape, "shape")
    if given.count(-1) > 1 or any(size < -1 for size in given):
        raise Mismatch("shape", "sizes of 0 or more, and at most one -1", given)
    if copy_zeros and 0 in given[x.rank :]:
        raise Mismatch("shape", f"a 0 only where x of shape {x.shape} has a size to copy", given)
    return [x.shape[i] if copy_zeros and size == 0 else size for i, size in enumerate(given)]


def size_is_kept(x: TensorSpec, shape: TensorSpec, copy_zeros: bool) -> None:
    """shape holds exactly the elements of x, and leaves one choice for a -1."""
    target = _target(x, shape, copy_zeros)
    rest = element_count(dim for dim in target if dim != -1)
    if -1 in target and rest == 0:
        raise Mismatch("shape", "no -1 beside a size of 0, since any size would fit", tuple(target))
    if x.size is None or rest is None:
        return
    if x.size % rest if -1 in target else x.size != rest:
        expected = f"a shape for the {x.size} elements of x of shape {x.shape}"
        raise Mismatch("shape", expected, tuple(target))


def _quotient(whole: Shape, part: Shape) -> Dim:
    """The product of `whole` over that of `part`. Names in both cancel."""
    names = Counter(dim for dim in whole if isinstance(dim, str))
    names.subtract(dim for dim in part if isinstance(dim, str))
    above, below = (product(d for d in dims if not isinstance(d, str)) for dims in (whole, part))
    if not isinstance(above, int) or not isinstance(below, int) or above % below or -names:
        return None
    return product([*names.elements(), above // below])


def _reshaped(x: TensorSpec, shape: TensorSpec, copy_zeros: bool) -> TensorSpec:
    if shape.value is None:
        return TensorSpec(unknown(length(shape)), x.dtype)
    target = _target(x, shape, copy_zeros)
    if -1 in target:
        target[target.index(-1)] = _quotient(x.shape, tuple(dim for dim in target if dim != -1))
    return TensorSpec(target, x.dtype)


def _in_shape_of_x(x: Tensor, *others: Tensor, **_: Any) -> Tensor:
    return ops.reshape(others[-1], list(x.shape))


_declare_move(
    "reshape",
    "The elements of x, in C order, in another shape. A size of -1 takes what is left.",
    inputs=[X, host_integers("shape")],
    attributes=[
        Attribute("copy_zeros", "bool", False, "Read 0 as the size of x's axis in that place.")
    ],
    constraints=[size_is_kept],
    infer=_reshaped,
    gradient_rule=_in_shape_of_x,
    samples=[
        Sample((2, 3, 4), np.array([4, -1])),
        Sample((2, 3, 4), np.array([0, 2, -1]), copy_zeros=True),
        Sample((1, 1), np.array([], INT64)),
        Sample((0, 3), np.array([3, 0, 2])),
        Sample((2, 3), np.array([4, -1]), violates="size_is_kept"),
    ],
)


def axis_divides_shape(x: TensorSpec, axis: int) -> None:
    """axis is from minus the rank of x to that rank."""
    if abs(axis) > x.rank:
        raise Mismatch("axis", f"from {-x.rank} to {x.rank} for rank {x.rank}", axis)


_declare_move(
    "flatten_2d",
    "x as a matrix. The axes before `axis` make its rows, and the others its columns.",
    inputs=[X],
    attributes=[Attribute("axis", "int", 1, position="i0")],
    constraints=[axis_divides_shape],
    infer=lambda x, axis: TensorSpec((product(x.shape[:axis]), product(x.shape[axis:])), x.dtype),
    gradient_rule=_in_shape_of_x,
    samples=[Sample((2, 3, 4)), Sample((2, 3), axis=0), Sample((2, 3, 4), axis=-1)],
)


def perm_is_permutation(x: TensorSpec, perm: tuple[int, ...] | None) -> None:
    """perm names each axis of x once."""
    if perm is not None and len(normal_axes(perm, x.rank, "perm")) != x.rank:
        raise Mismatch("perm", f"{x.rank} axes, for x of shape {x.shape}", perm)


def _transposed(x: TensorSpec, perm: tuple[int, ...] | None) -> TensorSpec:
    return TensorSpec(x.shape[::-1] if perm is None else [x.shape[a] for a in perm], x.dtype)


def _transposed_back(x: Tensor, g: Tensor, *, perm: tuple[int, ...] | None) -> Tensor:
    return ops.transpose(g, perm=perm and np.argsort(normal_axes(perm, x.rank)).tolist())


_declare_move(
    "transpose",
    "x with its axes in the order `perm`, or reversed.",
    synonyms=["permute"],
    inputs=[X],
    attributes=[Attribute("perm", "ints", None, position="i0:")],
    constraints=[perm_is_permutation],
    infer=_transposed,
    gradient_rule=_transposed_back,
    samples=[Sample((2, 3, 4)), Sample((2, 3, 4), perm=(1, -1, 0))],
)


def _squeezed_axes(x: TensorSpec, axes: TensorSpec | None) -> tuple[int, ...]:
    if axes is None:
        return tuple(axis for axis, size in enumerate(sizes_of(x)) if size == 1)
    return normal_axes(integers(axes, "axes"), x.rank)


def axes_have_size_one(x: TensorSpec, axes: TensorSpec | None) -> None:
    """axes names axes of x that have size 1, each once."""
    for axis in _squeezed_axes(x, axes):
        if differ(x.shape[axis], 1):
            raise Mismatch("axes", "axes of size 1", f"axis {axis} of shape {x.shape}")


def _squeezed(x: TensorSpec, axes: TensorSpec | None) -> TensorSpec:
    if axes is not None and axes.value is None:
        return TensorSpec(unknown(x.rank - length(axes)), x.dtype)
    return TensorSpec(reduced_shape(x.shape, _squeezed_axes(x, axes), keepdims=False), x.dtype)


_declare_move(
    "squeeze",
    "x without the given axes of size 1, or without any.",
    inputs=[X, host_integers("axes", optional=True)],
    constraints=[axes_have_size_one],
    infer=_squeezed,
    gradient_rule=lambda x, axes, g: (
        _in_shape_of_x(x, g) if axes is None else ops.expand_dims(g, axes)
    ),
    samples=[Sample((1, 3, 1, 2), None), Sample((1, 3, 1), np.array([-1]))],
)


def _new_axes(x: TensorSpec, axes: TensorSpec) -> tuple[int, ...]:
    return normal_axes(integers(axes, "axes"), x.rank + length(axes))


def axes_in_result(x: TensorSpec, axes: TensorSpec) -> None:
    """axes names axes of the result, each once."""
    _new_axes(x, axes)


def _expanded(x: TensorSpec, axes: TensorSpec) -> TensorSpec:
    if axes.value is None:
        return TensorSpec(unknown(x.rank + length(axes)), x.dtype)
    shape = list(x.shape)
    for axis in sorted(_new_axes(x, axes)):
        shape.insert(axis, 1)
    return TensorSpec(shape, x.dtype)


_declare_move(
    "expand_dims",
    "x with new axes of size 1. `axes` are their places in the result.",
    inputs=[X, host_integers("axes")],
    constraints=[axes_in_result],
    infer=_expanded,
    gradient_rule=lambda x, axes, g: ops.squeeze(g, axes),
    samples=[Sample((2, 3), np.array([-1, 0])), Sample((), np.array(0))],
)


def shape_broadcasts(x: TensorSpec, shape: TensorSpec) -> None:
    """shape broadcasts with the shape of x."""
    if broadcasts_conflict(x.shape, sizes := sizes_in(shape, "shape")):
        raise Mismatch("shape", f"a shape that broadcasts with {x.shape}", sizes)


def _broadcast(x: TensorSpec, shape: TensorSpec) -> TensorSpec:
    target = unknown(length(shape)) if shape.value is None else integers(shape, "shape")
    return TensorSpec(broadcast_shapes(x.shape, target), x.dtype)


_declare_move(
    "broadcast_to",
    "x broadcast with `shape`. As in ONNX, x keeps its size where `shape` has 1 or no axis.",
    inputs=[X, host_integers("shape")],
    constraints=[shape_broadcasts],
    infer=_broadcast,
    gradient_rule=lambda x, shape, g: summed_like(g, x),
    samples=[Sample((3, 1), np.array([2, 3, 4])), Sample((2, 3, 1), np.array([1, 2]))],
)


def repeats_fit(x: TensorSpec, repeats: TensorSpec) -> None:
    """repeats has a count of 0 or more for each axis of x."""
    require_one_per_axis("repeats", sizes_in(repeats, "repeats"), range(x.rank))


def _tiled(x: TensorSpec, repeats: TensorSpec) -> TensorSpec:
    counts = unknown(x.rank) if repeats.value is None else integers(repeats, "repeats")
    return TensorSpec(map(product, zip(x.shape, counts, strict=True)), x.dtype)


def _summed_copies(x: Tensor, repeats: Tensor, g: Tensor) -> Tensor:
    """Each axis that may have several copies is cut in two, and the first is summed."""
    shape: list[int] = []
    axes = []
    for size, whole in zip(x.shape, g.shape, strict=True):
        if not are_equal(size, whole):
            axes.append(len(shape))
            shape.append(whole // at_least(size, 1))
        shape.append(size)
    return ops.reduce_sum(ops.reshape(at_least_as_wide(g, x), shape), axes=axes)


_declare_move(
    "tile",
    "Copies of x side by side, `repeats[i]` of them along axis i.",
    inputs=[X, host_integers("repeats")],
    constraints=[repeats_fit],
    infer=_tiled,
    gradient_rule=_summed_copies,
    samples=[Sample((2, 1, 3), np.array([2, 3, 1])), Sample((2, 3), np.array([0, 2]))],
)


def _shape(x: TensorSpec, start: int, end: int | None) -> TensorSpec:
    dims = x.shape[start:end]
    is_known = all(isinstance(dim, int) for dim in dims)
    return TensorSpec((len(dims),), INT64, value=np.array(dims, INT64) if is_known else None)


family.declare(
    "shape_of",
    "`x.shape[start:end]`, as a vector.",
    inputs=[X],
    outputs=[Output("shape", ["int64"])],
    attributes=[Attribute("start", "int", 0), Attribute("end", "int", None)],
    infer=_shape,
    samples=[Sample((2, 3, 4)), Sample(()), Sample((2, 3, 4), start=1, end=-1)],
)


def _size(x: TensorSpec) -> TensorSpec:
    return TensorSpec((), INT64, value=None if x.size is None else np.array(x.size, INT64))


family.declare(
    "size",
    "The number of elements in x.",
    inputs=[X],
    outputs=[Output("size", ["int64"])],
    infer=_size,
    samples=[Sample((2, 3, 4)), Sample(()), Sample((2, 0))],
)
