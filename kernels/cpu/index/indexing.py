"""Gathers as loads, and the gradient of `gather` as their adjoint."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from opsreg.core import buffers
from opsreg.core.dtypes import FLOATS, Array
from opsreg.core.spec import TensorSpec, sizes_of

from ...common.layout import Strided
from ...portable.axes import around, counted_from_start
from ...portable.index.indexing import gather
from ..arrays.gather_scatter import INDEX_DTYPES, Gather, scatter_reduce
from ..arrays.launching import FEWEST_ELEMENTS, Function, tuned
from ..arrays.strided_copy import dense


class Picks(NamedTuple):
    """What some indices pick from x."""

    loads: Gather
    planes: tuple[int, int, int] | None
    """x as (outer, size, inner), picked along the middle. None if the picks cover only a part."""
    along: Callable[[Array], Array]
    """Turns the indices into those along that middle axis, as `scatter_reduce` takes them."""

    def of_planes(self, array: Array) -> Array:
        """x, or an array with a value for each pick, with those three axes."""
        assert self.planes is not None
        return array.reshape(self.planes[0], -1, self.planes[2])


def _steps(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(Strided.dense(shape, 1).strides)


def _slice_picks(x: TensorSpec, indices: TensorSpec, axis: int) -> Picks:
    outer, size, inner = planes = around(sizes_of(x), axis)
    count = math.prod(sizes_of(indices))
    loads = Gather((outer, count), (0, 1), (size * inner, 0), ((size, inner),), inner)
    return Picks(loads, planes, np.ravel)


def _element_picks(x: TensorSpec, indices: TensorSpec, axis: int) -> Picks:
    shape, picks, axis = sizes_of(x), sizes_of(indices), axis % x.rank
    outer, size, inner = planes = around(shape, axis)
    x_steps = tuple(0 if other == axis else step for other, step in enumerate(_steps(shape)))
    loads = Gather(picks, _steps(picks), x_steps, ((size, inner),), 1)
    covers = around(picks, axis)[::2] == (outer, inner)
    return Picks(loads, planes if covers else None, lambda index: index.reshape(outer, -1, inner))


def _tuple_picks(x: TensorSpec, indices: TensorSpec, batch_dims: int) -> Picks:
    shape, (*picks, depth) = sizes_of(x), sizes_of(indices)
    batches, count = math.prod(picks[:batch_dims]), math.prod(picks[batch_dims:])
    axes = tuple(zip(shape, _steps(shape), strict=True))[batch_dims : batch_dims + depth]
    width, plane = math.prod(shape[batch_dims + depth :]), math.prod(shape[batch_dims:])
    loads = Gather((batches, count), (count * depth, depth), (plane, 0), axes, width)

    def rows(tuples: Array) -> Array:
        if depth == batches == 1:
            return tuples.ravel()
        by_batch = tuples.reshape(batches, count, depth)
        flat = np.arange(batches).repeat(count)
        for place, (size, _) in enumerate(axes):
            flat = flat * size + counted_from_start(np, by_batch[..., place].ravel(), size)
        return flat

    return Picks(loads, (1, math.prod(shape) // width, width), rows)


def picks_of(op: str, x: TensorSpec, indices: TensorSpec, attributes: dict[str, Any]) -> Picks:
    if "axis" not in attributes:
        return _tuple_picks(x, indices, attributes.get("batch_dims", 0))
    return (_element_picks if "elements" in op else _slice_picks)(x, indices, attributes["axis"])


@tuned("gather", fewest=1)
def _gather(
    x: TensorSpec, indices: TensorSpec, axis: int, outputs: Sequence[TensorSpec]
) -> Function | None:
    """NumPy is quicker to gather a few elements, but not than a job within a program."""
    shape = sizes_of(outputs[0])
    load, size = cache(lambda: _slice_picks(x, indices, axis).loads.take), math.prod(shape)
    is_sparse = (x.size or 0) > max(8 * size, FEWEST_ELEMENTS)

    def run(x: Array, indices: Array) -> Array:
        is_small = size < FEWEST_ELEMENTS and not buffers.recorder()
        if is_small or (is_sparse and not x.flags.c_contiguous):  # making it dense takes longer
            return dense(np.asarray(gather(np, x, indices, axis=axis, shape=shape)))
        return load()(x, indices, shape)

    return run if indices.dtype in INDEX_DTYPES else None


@tuned("gather_elements", "gather_nd")
def _gather_each(
    op: str, x: TensorSpec, indices: TensorSpec, outputs: Sequence[TensorSpec], **rest: int
) -> Function | None:
    shape = sizes_of(outputs[0])
    if indices.dtype not in INDEX_DTYPES or math.prod(shape) < FEWEST_ELEMENTS:
        return None
    return partial(picks_of(op, x, indices, rest).loads.take, shape=shape)


@tuned("gather_bp", "gather_elements_bp", "gather_nd_bp")
def _gradient(op: str, x: TensorSpec, indices: TensorSpec, **rest: Any) -> Function | None:
    picks = picks_of(op, x, indices, rest)
    if not (picks.planes and indices.dtype in INDEX_DTYPES and x.dtype in FLOATS):
        return None
    size = picks.planes[1]

    def run(x: Array, indices: Array, g: Array) -> Array:
        sums = scatter_reduce(None, size, picks.along(indices), picks.of_planes(g), "add", x.dtype)
        return sums.reshape(x.shape)

    return run
