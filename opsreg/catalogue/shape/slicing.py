"""Ops that cut arrays, join them and give them borders."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.checks import one_number
from opsreg.catalogue.composing import (
    Tensor,
    added_at,
    filled,
    in_one_dtype,
    is_open,
    places_in,
    total_like,
)
from opsreg.catalogue.host_inputs import (
    axes_or_first,
    host_integers,
    length,
    pad_widths,
    sizes_in,
    slice_bounds,
    sliced_range,
)
from opsreg.catalogue.signatures import X
from opsreg.core.dtypes import EVERY_DTYPE, INT64
from opsreg.core.matching import most_known
from opsreg.core.rules import (
    axis_in_range,
    constraint,
    differ,
    normal_axis,
    shapes_differ,
    unknown,
    with_dim,
)
from opsreg.core.spec import Dim, Shape
from opsreg.declaring import Attribute, Family, Input, Mismatch, Output, Sample, TensorSpec

family = Family("slicing")

_MOST_PARTS = 1 << 20
_PAST_ANY_AXIS = 2**62


def parts_line_up(xs: tuple[TensorSpec, ...], axis: int) -> None:
    """The arrays have one dtype, and one shape apart from axis."""
    shape = with_dim(xs[0].shape, normal_axis(axis, xs[0].rank), None)
    for x in xs[1:]:
        if x.dtype != xs[0].dtype:
            raise Mismatch("xs", f"one dtype, {xs[0].dtype}", x.dtype)
        if shapes_differ(x.shape, shape):
            raise Mismatch("xs", f"shape {xs[0].shape} apart from axis {axis}", f"shape {x.shape}")


def _joined(xs: tuple[TensorSpec, ...], axis: int) -> TensorSpec:
    shapes = [x.shape for x in xs]
    dims = [shape[axis] for shape in shapes if shape[axis] != 0]
    sizes = [dim for dim in dims if isinstance(dim, int)]
    total = sum(sizes) if sizes == dims else dims[0] if len(dims) == 1 else None
    return TensorSpec(with_dim(reduce(most_known, shapes), axis, total), xs[0].dtype)


def _concat_gradient(*arrays: Tensor, axis: int) -> Any:
    *xs, g = arrays
    return ops.split(g, [x.shape[axis] for x in xs], axis=axis)


family.declare(
    "concat",
    "The arrays joined along an axis.",
    inputs=[Input("xs", EVERY_DTYPE, variadic=True)],
    dtype_of={"y": "xs"},
    attributes=[Attribute("axis", "axis", 0, position="i0")],
    constraints=[parts_line_up],
    infer=_joined,
    gradient_rule=_concat_gradient,
    samples=[Sample((2, 3), (1, 3)), Sample((2, 1), (2, 0), (2, 4), axis=-1), Sample((4,))],
)


def _loosely_joined(xs: tuple[TensorSpec, ...], axis: int) -> TensorSpec:
    """An array that may yet be empty says nothing sure about the other axes."""
    rank = next((x for x in xs if 0 not in x.shape), xs[0]).rank
    axis = normal_axis(axis, rank)
    if any(x.size is None for x in xs):
        columns = zip(*(x.shape for x in xs if x.rank == rank and x.size != 0), strict=True)
        shape = tuple(dims[0] if len(set(dims)) == 1 else None for dims in columns)
        return TensorSpec(with_dim(shape or (None,) * rank, axis, None), xs[0].dtype)
    kept = _not_skipped(xs, axis)
    parts_line_up(kept, axis)
    return _joined(kept, axis)


def _not_skipped(xs: Sequence[Any], axis: int) -> tuple[Any, ...]:
    first = next((x for x in xs if x.size), xs[0])
    others = with_dim(first.shape, axis, None)
    return tuple(x for x in xs if x.size or not shapes_differ(x.shape, others))


def _loose_gradient(*arrays: Tensor, axis: int) -> list[Tensor]:
    *xs, g = arrays
    kept = [at for at, x in enumerate(xs) if _may_fit(x, g, axis)]
    parts = iter(ops.split(g, [xs[at].shape[axis] for at in kept], axis=axis))
    return [next(parts) if at in kept else None for at in range(len(xs))]


def _may_fit(x: Tensor, whole: Tensor, axis: int) -> bool:
    pairs: Any = zip(with_dim(x.shape, axis, 0), with_dim(whole.shape, axis, 0), strict=False)
    return x.ndim == whole.ndim and all(is_open(a) or is_open(b) or a == b for a, b in pairs)


family.declare(
    "_loose_concat",
    "`concat`, but as in PyTorch and ONNX Runtime an empty array that does not fit is skipped.",
    inputs=[Input("xs", EVERY_DTYPE, variadic=True)],
    dtype_of={"xs": "xs", "y": "xs"},
    attributes=[Attribute("axis", "axis", 0)],
    infer=_loosely_joined,
    kernel=lambda xp, *xs, axis: xp.concatenate(_not_skipped(xs, axis), axis),
    gradient_rule=_loose_gradient,
)


def part_count(sizes: TensorSpec | None, parts: int | None) -> None:
    """sizes or parts, or both if they agree, ask for 1 to 1,048,576 parts."""
    if sizes is None and parts is None:
        raise Mismatch("parts", "a count, since there are no sizes", None)
    for name, count in (("parts", parts), ("sizes", None if sizes is None else sizes.size)):
        if count is not None and not 1 <= count <= _MOST_PARTS:
            raise Mismatch(name, f"1 to {_MOST_PARTS} parts", count)
    if sizes is not None and differ(sizes.size, parts):
        raise Mismatch("sizes", f"{parts} values, one for each part", sizes.size)


def parts_cover_axis(
    x: TensorSpec, sizes: TensorSpec | None, parts: int, axis: int, uneven: bool
) -> None:
    """sizes adds up to the size of the axis. Without sizes or uneven, parts divides it."""
    whole = x.shape[axis]
    if sizes is not None:
        if differ(sum(given := sizes_in(sizes, "sizes")), whole):
            raise Mismatch("sizes", f"a sum of {whole}, the size of axis {axis}", given)
    elif isinstance(whole, int) and whole % parts and not uneven:
        raise Mismatch("parts", f"a divisor of {whole}, the size of axis {axis}", parts)


def _part_sizes(whole: Dim, sizes: TensorSpec | None, parts: int) -> Shape:
    if sizes is not None:
        return unknown(parts or length(sizes)) if sizes.value is None else sizes_in(sizes, "sizes")
    if not isinstance(whole, int):
        return unknown(parts)
    most = -(-whole // parts)
    return tuple(min(most, max(whole - part * most, 0)) for part in range(parts))


def _parts(x: TensorSpec, sizes: TensorSpec | None, parts: int, axis: int) -> list[TensorSpec]:
    dims = _part_sizes(x.shape[axis], sizes, parts)
    return [TensorSpec(with_dim(x.shape, axis, dim), x.dtype) for dim in dims]


family.declare(
    "split",
    "x cut along an axis, into parts of the given sizes or into equal ones.",
    inputs=[X, host_integers("sizes", optional=True)],
    outputs=[Output("ys", EVERY_DTYPE, variadic=True)],
    attributes=[
        Attribute("parts", "int", None, "The number of parts.", position="i0"),
        Attribute("axis", "axis", 0, position="i1"),
        Attribute("uneven", "bool", False, "Round the size up, and leave the last parts smaller."),
    ],
    dtype_of={"ys": "x"},
    constraints=[axis_in_range(), part_count, parts_cover_axis],
    infer=_parts,
    gradient_rule=lambda x, sizes, *gs, axis, **_: ops.concat(*in_one_dtype(gs), axis=axis),
    samples=[
        Sample((4, 3), None, parts=2),
        Sample((2, 5), np.array([1, 0, 4]), axis=-1),
        Sample((7,), None, parts=3, uneven=True),
        Sample((4,), None, violates="part_count"),
        Sample((4,), None, parts=3, violates="parts_cover_axis"),
    ],
)


_BOUNDS_VALID = constraint(
    "bounds_valid",
    "There is a start, an end and a step other than 0 for each of some distinct axes of x.",
    ["x", "starts", "ends", "steps", "axes"],
    slice_bounds,
)


def _sliced_dim(dim: Dim, bounds: tuple[int, int, int]) -> Dim:
    if isinstance(dim, int):
        return len(sliced_range(dim, *bounds))
    start, end, step = bounds
    is_whole = (start, step) in ((0, 1), (-1, -1)) and end * step >= _PAST_ANY_AXIS
    return dim if is_whole else None


def _with_unknown_axes(x: TensorSpec, axes: TensorSpec | None) -> TensorSpec:
    """What is known of a result whose sizes along `axes` are not."""
    if axes is None or axes.value is None:
        return TensorSpec(unknown(x.rank), x.dtype)
    changed = axes_or_first(axes, x.rank, x.rank)
    return TensorSpec([None if a in changed else dim for a, dim in enumerate(x.shape)], x.dtype)


def _are_known(*specs: TensorSpec | None) -> bool:
    return all(spec is None or spec.value is not None for spec in specs)


def _sliced(
    x: TensorSpec,
    starts: TensorSpec,
    ends: TensorSpec,
    steps: TensorSpec | None,
    axes: TensorSpec | None,
) -> TensorSpec:
    if not _are_known(starts, ends, steps, axes):
        return _with_unknown_axes(x, axes)
    shape = list(x.shape)
    for axis, bounds in slice_bounds(x, starts, ends, steps, axes).items():
        shape[axis] = _sliced_dim(shape[axis], bounds)
    return TensorSpec(shape, x.dtype)


def _slice_gradient(x: Tensor, *others: Tensor) -> Tensor:
    """A pad, for a slice that is known to be dense."""
    *bounds, g = others
    specs: list[Any] = [each if each is None else each.spec for each in bounds]
    if _are_known(*specs) and not any(map(is_open, x.shape)):
        taken = slice_bounds(x.spec, *specs)
        if all(step == 1 for _, _, step in taken.values()):
            before, after = [0] * x.ndim, [0] * x.ndim
            for axis, bound in taken.items():
                before[axis] = sliced_range(int(x.shape[axis]), *bound).start
                after[axis] = x.shape[axis] - before[axis] - g.shape[axis]
            return ops.pad(g, [*before, *after])
    return added_at(g, ops.strided_slice(places_in(x, x.shape), *bounds), x)


family.declare(
    "strided_slice",
    """`x[start:end:step]` along each of `axes`, or along the first axes.

    A negative bound counts from the end, and a bound outside the axis is moved to its edge.
    """,
    inputs=[
        X,
        host_integers("starts"),
        host_integers("ends"),
        host_integers("steps", optional=True),
        host_integers("axes", optional=True),
    ],
    dtype_of={"y": "x"},
    constraints=[_BOUNDS_VALID],
    infer=_sliced,
    gradient=True,
    gradient_rule=_slice_gradient,
    samples=[
        Sample((4, 5), np.array([1, -4]), np.array([3, 99]), None, None),
        Sample((3, 7), np.array([-1]), np.array([-99]), np.array([-2]), np.array([-1])),
        Sample((3, 2), np.array([2]), np.array([1]), None, None),
        Sample((3,), np.array([0]), np.array([2]), np.array([0]), None, violates="bounds_valid"),
    ],
)


def pads_fit(x: TensorSpec, pads: TensorSpec, axes: TensorSpec | None, mode: str) -> None:
    """pads has two values an axis and leaves no negative size, nor nothing for a mode to repeat."""
    for axis, (before, after) in enumerate(pad_widths(x, pads, axes)):
        size, actual = x.shape[axis], f"{(before, after)} for axis {axis} of shape {x.shape}"
        if not isinstance(size, int):
            continue
        if size + before + after < 0:
            raise Mismatch("pads", "a size of 0 or more to be left", actual)
        if mode != "constant" and max(before, after) > 0 and size + min(before, after, 0) <= 0:
            raise Mismatch("pads", f"an element for mode {mode!r} to repeat", actual)


def _padded(x: TensorSpec, pads: TensorSpec, axes: TensorSpec | None) -> TensorSpec:
    if not _are_known(pads, axes):
        return _with_unknown_axes(x, axes)
    growths = map(sum, pad_widths(x, pads, axes))
    shape = [
        dim + growth if isinstance(dim, int) else None if growth else dim
        for dim, growth in zip(x.shape, growths, strict=True)
    ]
    return TensorSpec(shape, x.dtype)


def _pad_gradient(
    x: Tensor, pads: Tensor, value: Tensor, axes: Tensor, g: Tensor, *, mode: str
) -> tuple[Tensor, Tensor]:
    if mode != "constant":
        return added_at(g, ops.pad(places_in(x, x.shape), pads, None, axes, mode=mode), x), None
    crops = -(pads if pads.spec.value is None else pads.spec.value).astype(INT64)
    dx = ops.pad(g, crops, None, axes)
    if value is None:
        return dx, None
    is_inside = ops.pad(filled(x, list(x.shape), 1, "uint8"), pads, None, axes) > 0
    return dx, total_like(ops.select(is_inside, 0, g), value)


family.declare(
    "pad",
    """x with a border of `value` (0 unless given), or of its own elements as in `numpy.pad`.

    `pads` has a row (before, after) for each of `axes`, or for every axis. As a vector, it is all
    the befores and then all the afters. A negative amount crops, before anything is added.
    """,
    inputs=[
        X,
        host_integers("pads"),
        Input("value", EVERY_DTYPE, optional=True),
        host_integers("axes", optional=True),
    ],
    dtype_of={"value": "x", "y": "x"},
    attributes=[
        Attribute("mode", "str", "constant", choices=["constant", "reflect", "edge", "wrap"])
    ],
    constraints=[pads_fit, one_number("value")],
    infer=_padded,
    gradient=True,
    gradient_rule=_pad_gradient,
    samples=[
        Sample((2, 3), np.array([[1, 0], [2, 1]]), None, None),
        Sample((2, 4), np.array([-1, 2]), (), np.array([-1])),
        Sample((3, 4), np.array([[5, 1], [-1, 2]]), None, None, mode="reflect"),
        Sample((1, 3), np.array([2, 0, 1, 2]), (), None, mode="edge"),
        Sample((2, 3), np.array([[3, 0], [1, 4]]), None, None, mode="wrap"),
        Sample((2,), np.array([-2, -1]), None, None, violates="pads_fit"),
    ],
)
