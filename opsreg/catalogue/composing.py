"""Small steps that many definitions share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from opsreg import ops
from opsreg.core.dtypes import FLOATS, compute_dtype, promote
from opsreg.core.opdef import Symbolic
from opsreg.core.rules import normal_axes
from opsreg.core.services import service
from opsreg.core.spec import TensorSpec

Tensor: TypeAlias = Any
"""A value inside a definition."""
Axes: TypeAlias = tuple[int, ...] | None
F = TypeVar("F", bound=Callable[..., Any])


def _is_float(x: Any) -> bool:
    return isinstance(x, Symbolic) and cast(Any, x).dtype in FLOATS


def as_dtype_of(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else x.astype(dtype)


def makes_one_call(function: F) -> F:
    """It hands its inputs, untouched, and some numbers to one op. New numbers are then cheap."""
    vars(function)["makes_one_call"] = True
    return function


def rounded_once(function: F) -> F:
    """The function computes in one float dtype of 32 bits or more, and its results are rounded."""

    @functools.wraps(function)
    def wide(*inputs: Any, **attributes: Any) -> Any:
        dtypes = [x.dtype for x in inputs if _is_float(x)]
        if not dtypes:
            return function(*inputs, **attributes)
        widened = [as_dtype_of(x, compute_dtype(*dtypes)) if _is_float(x) else x for x in inputs]
        returned = function(*widened, **attributes)

        def rounded(y: Any) -> Any:
            return as_dtype_of(y, promote(*dtypes)) if _is_float(y) else y

        return tuple(map(rounded, returned)) if isinstance(returned, tuple) else rounded(returned)

    return cast(F, wide)


def weighted(x: Tensor, weights: Tensor) -> Tensor:
    """x * weights, where a weight of 0 cancels an infinity too. NaN stays."""
    return ops.select((weights == 0) & (abs(x) == math.inf), 0, x) * weights


def recorded(beside: Tensor, op: str, *inputs: Any, **attributes: Any) -> Tensor:
    """A call in the definition that `beside` is in. On arrays alone, `ops` would run it now."""
    return beside.record(op, inputs, attributes)


def scan(*arguments: Any, **options: Any) -> Any:
    """`opsreg.scan`, which belongs to the layer that traces definitions."""
    return service("scan")(*arguments, **options)


def filled(like: Tensor, shape: Any, value: Any, dtype: Any = None) -> Tensor:
    """An array of one value, in the dtype of `like` unless another is given."""
    dtype = dtype or like.dtype
    value = ops.cast(value, dtype=dtype) if is_open(value) else np.array(value).astype(dtype)
    return recorded(like, "broadcast_to", value, shape)


def is_open(size: int) -> bool:
    """Whether only a run will know it. A branch on such a size stops an export."""
    return getattr(size, "is_open", False)


def is_one(size: int) -> bool:
    """Whether it is sure to be 1."""
    return not is_open(size) and size == 1


def are_equal(a: Any, b: Any) -> bool:
    """Whether two sizes are sure to be."""
    if is_open(a) and is_open(b):
        return a.proved is not None and a.proved == b.proved
    return not (is_open(a) or is_open(b)) and a == b


def at_least_as_wide(g: Tensor, like: Tensor) -> Tensor:
    """So that a sum of g is rounded once, to the dtype of the input that it is the gradient of."""
    return as_dtype_of(g, promote(g.dtype, like.dtype)) if like.dtype in FLOATS else g


def summed_like(g: Tensor, like: Tensor, last: int = 0) -> Tensor:
    """The gradient of a broadcast: g summed to the shape of `like`, whose elements are not read.

    The `last` axes are known to agree.
    """
    g = at_least_as_wide(g, like)
    new = g.ndim - like.ndim
    pairs = list(zip((1,) * new + like.shape, g.shape, strict=True))[: g.ndim - last]
    if any(is_open(size) and not are_equal(size, whole) for size, whole in pairs):
        return ops.add_bp(as_dtype_of(like, g.dtype), g, g)[0]  # only a run knows which axes
    axes = [axis for axis, (size, whole) in enumerate(pairs) if is_one(size) and not is_one(whole)]
    g = ops.reduce_sum(g, axes=axes, keepdims=True) if axes else g
    return ops.squeeze(g, list(range(new))) if new else g


def times_upstream(slope: Tensor, g: Tensor, like: Tensor) -> Tensor:
    """slope * g, in the shape and dtype of `like`. A g of 0 gives 0, whatever the slope.

    Unlike a `select`, it keeps its derivative in g there.
    """
    return ops.multiply_bp(like, slope, ops.broadcast_to(g, list(like.shape)))[0]


def total_like(g: Tensor, like: Tensor) -> Tensor:
    """The sum of g, in the shape of a value that has one element."""
    total = ops.reduce_sum(at_least_as_wide(g, like))
    return ops.expand_dims(total, list(range(like.ndim))) if like.ndim else total


def added_along(g: Tensor, indices: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """The gradient of a gather: zeros of a shape, with g's slices added at their indices."""
    axis, count = axis % len(shape), math.prod(indices.shape)
    spread = [*shape[:axis], count, *shape[axis + 1 :]]
    (slices,) = widened(ops.reshape(g, spread))
    places = ops.broadcast_to(along(indices, axis, len(shape)), spread)
    zeros = filled(slices, list(shape), 0)
    return ops.scatter_elements(zeros, places, slices, axis=axis, reduction="add")


def places_in(beside: Tensor, shape: Sequence[int]) -> Tensor:
    """The place of each element of an array of this shape in the flattened one."""
    return ops.reshape(positions(beside, math.prod(shape)), list(shape))


def added_at(g: Tensor, places: Tensor, like: Tensor) -> Tensor:
    """The gradient of any op that moves elements, from what it makes of `places_in`."""
    return ops.reshape(added_along(g, places, [math.prod(like.shape)], 0), list(like.shape))


def at_least(size: int, least: int) -> int:
    """`max`, without a branch on a size that may be open."""
    return (size + least + abs(size - least)) // 2


def positions(beside: Tensor, count: int) -> Tensor:
    return recorded(beside, "range", 0, count, 1)


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    (source,), (target,) = normal_axes([source], x.ndim, "axis"), normal_axes([target], x.ndim)
    perm = [axis for axis in range(x.ndim) if axis != source]
    perm.insert(target, source)
    return x if source == target else ops.transpose(x, perm=perm)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector in the shape that broadcasts along one axis of an array of this rank."""
    shape = [1] * rank
    shape[axis] = math.prod(vector.shape)
    return ops.reshape(vector, shape)


def flat(x: Tensor) -> Tensor:
    return x if x.ndim == 1 else ops.reshape(x, [math.prod(x.shape)])


def chosen_axes(x: Any, axes: Axes) -> tuple[int, ...]:
    """Counted from 0. None is every axis."""
    return tuple(range(len(x.shape))) if axes is None else normal_axes(axes, len(x.shape))


def axes_in_range(x: TensorSpec, axes: Axes) -> None:
    """axes are distinct axes of x."""
    chosen_axes(x, axes)


def count_along(x: Tensor, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def kept_shape(x: Tensor, axes: Sequence[int]) -> list[int]:
    """The shape of x, with 1 for each of these axes, which are counted from 0."""
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


def merged_last(x: Tensor, axes: Sequence[int]) -> Tensor:
    """x with these axes, counted from 0, flattened into a last one."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [*(x.shape[axis] for axis in others), count_along(x, axes)]
    return ops.reshape(ops.transpose(x, perm=[*others, *axes]), shape)


def unmerged(y: Tensor, like: Tensor, axes: Sequence[int]) -> Tensor:
    """Undoes `merged_last(like, axes)`."""
    perm = [*(axis for axis in range(like.ndim) if axis not in axes), *axes]
    spread = ops.reshape(y, [like.shape[axis] for axis in perm])
    return ops.transpose(spread, perm=np.argsort(perm).tolist())


def subscript(x: Tensor, axis: int, item: Any) -> Tensor:
    """`x[..., item, ...]`, with the item at one axis."""
    return x[(slice(None),) * (axis % x.ndim) + (item,)]


def widened(*xs: Tensor) -> list[Tensor]:
    """Values in the one dtype that they compute in."""
    dtype = compute_dtype(*(x.dtype for x in xs))
    return [as_dtype_of(x, dtype) for x in xs]


def in_one_dtype(xs: Sequence[Tensor]) -> list[Tensor]:
    dtypes = {x.dtype for x in xs}
    return list(xs) if len(dtypes) == 1 else [as_dtype_of(x, promote(*dtypes)) for x in xs]
