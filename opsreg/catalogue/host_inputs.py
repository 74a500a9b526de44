"""Host inputs, and the axes, sizes, slices and pads in them, for shape rules and kernels alike."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from types import EllipsisType

from opsreg.core.dtypes import INTEGERS, DType
from opsreg.core.errors import Mismatch, Undecided
from opsreg.core.opdef import Input
from opsreg.core.rules import normal_axes, normal_axis, unknown
from opsreg.core.spec import TensorSpec, sizes_of

Subscript = tuple[slice | EllipsisType, ...]
"""It ends in `...`, so that a 0-d array gives an array."""


def host_integers(name: str, doc: str = "", *, optional: bool = False) -> Input:
    return Input(name, INTEGERS, doc, host=True, optional=optional)


def length(vector: TensorSpec) -> int:
    """How many values a host input has, which often settles a rank before they are known."""
    if vector.size is None:
        raise Undecided("the result's rank depends on the length of a host input")
    return vector.size


def integers(spec: TensorSpec, name: str) -> tuple[int, ...]:
    """The contents of a host vector. A scalar stands for a vector of one."""
    if spec.rank > 1:
        raise Mismatch(name, "a vector", f"shape {spec.shape}")
    return tuple(spec.contents.reshape(-1).tolist())


def sizes_in(spec: TensorSpec, name: str) -> tuple[int, ...]:
    sizes = integers(spec, name)
    if any(size < 0 for size in sizes):
        raise Mismatch(name, "sizes of 0 or more", sizes)
    return sizes


def shape_valid(shape: TensorSpec) -> None:
    """shape holds sizes of 0 or more."""
    sizes_in(shape, "shape")


def of_shape(shape: TensorSpec, dtype: DType) -> TensorSpec:
    """An array of the shape in a host input."""
    dims = unknown(length(shape)) if shape.value is None else sizes_in(shape, "shape")
    return TensorSpec(dims, dtype)


def single(spec: TensorSpec, name: str) -> int:
    """The one number in a host input."""
    if any(isinstance(dim, int) and dim != 1 for dim in spec.shape):
        raise Mismatch(name, "a single value", f"shape {spec.shape}")
    number = spec.contents.item()
    if not math.isfinite(number):
        raise Mismatch(name, "a finite number", number)
    return int(number)


def axes_or_first(axes: TensorSpec | None, count: int, rank: int) -> tuple[int, ...]:
    """The axes in a host input, counted from 0. Without one, the first `count`."""
    return normal_axes(range(count) if axes is None else integers(axes, "axes"), rank)


def require_one_per_axis(name: str, values: Sequence[object], axes: Sequence[int]) -> None:
    if len(values) != len(axes):
        raise Mismatch(name, f"a value for each of the axes {tuple(axes)}", tuple(values))


def reduced_axes(
    x: TensorSpec, axes: tuple[int, ...] | None, axes_input: TensorSpec | None
) -> tuple[int, ...]:
    """The axes in `axes_input` if it has any, otherwise `axes`, where None is every axis."""
    if axes_input is not None and axes_input.shape != (0,):
        return normal_axes(integers(axes_input, "axes_input"), x.rank, "axes_input")
    return tuple(range(x.rank)) if axes is None else normal_axes(axes, x.rank)


def scanned_axis(x: TensorSpec, axis: int, axis_input: TensorSpec | None) -> int:
    if axis_input is None:
        return normal_axis(axis, x.rank)
    return normal_axis(single(axis_input, "axis_input"), x.rank, "axis_input")


def slice_bounds(
    x: TensorSpec,
    starts: TensorSpec,
    ends: TensorSpec,
    steps: TensorSpec | None,
    axes: TensorSpec | None,
) -> dict[int, tuple[int, int, int]]:
    """The start, end and step of each sliced axis, as they were given."""
    first, last = integers(starts, "starts"), integers(ends, "ends")
    strides = (1,) * len(first) if steps is None else integers(steps, "steps")
    sliced = axes_or_first(axes, len(first), x.rank)
    for name, values in (("starts", first), ("ends", last), ("steps", strides)):
        require_one_per_axis(name, values, sliced)
    if 0 in strides:
        raise Mismatch("steps", "steps other than 0", strides)
    return dict(zip(sliced, zip(first, last, strides, strict=True), strict=True))


def sliced_range(size: int, start: int, end: int, step: int) -> range:
    """The positions that a slice takes from an axis.

    Unlike in Python, a backward slice that starts before the axis starts at its first element.
    """
    return range(size)[max(start, -size) : end : step]


def cuts_of(outputs: Sequence[TensorSpec], axis: int) -> list[Subscript]:
    edges = accumulate((sizes_of(spec)[axis] for spec in outputs), initial=0)
    return [(*[slice(None)] * (axis % outputs[0].rank), slice(*pair)) for pair in pairwise(edges)]


def _as_slice(taken: range) -> slice:
    if len(taken) <= 1:  # the step may be too large to make a stride of
        return slice(taken[0], taken[0] + 1) if taken else slice(0)
    return slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step)


def slice_subscript(
    x: TensorSpec,
    starts: TensorSpec,
    ends: TensorSpec,
    steps: TensorSpec | None,
    axes: TensorSpec | None,
) -> Subscript:
    slices = [slice(None)] * x.rank
    for axis, bounds in slice_bounds(x, starts, ends, steps, axes).items():
        slices[axis] = _as_slice(sliced_range(sizes_of(x)[axis], *bounds))
    return (*slices, ...)


def pad_widths(x: TensorSpec, pads: TensorSpec, axes: TensorSpec | None) -> list[tuple[int, int]]:
    """How much is added before and after each axis of x."""
    padded = axes_or_first(axes, x.rank, x.rank)
    count, given = len(padded), pads.contents
    if given.shape not in ((count, 2), (2 * count,)):
        raise Mismatch("pads", f"shape ({count}, 2) or ({2 * count},)", f"shape {given.shape}")
    pairs = given if given.ndim == 2 else given.reshape(2, count).T
    widths = [(0, 0)] * x.rank
    for axis, (before, after) in zip(padded, pairs.tolist(), strict=True):
        widths[axis] = before, after
    return widths
