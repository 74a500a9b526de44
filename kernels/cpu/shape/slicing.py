"""Joining and padding, and the gradients of cutting and padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opsreg.catalogue.host_inputs import cuts_of, pad_widths, slice_subscript
from opsreg.core import buffers
from opsreg.core.dtypes import FLOATS, Array
from opsreg.core.spec import TensorSpec, sizes_of

from ...portable.shape.slicing import Widths
from ..arrays.index_tables import LONGEST_TABLE
from ..arrays.launching import Function, tuned
from ..arrays.sparse_filter import SparseMatrix, filters
from ..arrays.strided_copy import copy_into
from ..conv.channels_last import remapping_either_layout
from ..threads.pool import WAKE_ELEMENTS

MOST_PARTS = 64
"""NumPy joins more parts than this quicker than they can be launched one by one."""


@tuned("concat")
def _concat(xs: Sequence[TensorSpec], axis: int, outputs: Sequence[TensorSpec]) -> Function | None:
    cuts, whole = cuts_of(xs, axis), outputs[0]

    def run(*parts: Array) -> Array:
        y = buffers.empty_join(np, whole, parts)
        for cut, part in zip(cuts, parts, strict=True):
            copy_into(y[cut], part)
        return y

    return run if len(xs) <= MOST_PARTS and (whole.size or 0) >= WAKE_ELEMENTS else None


@tuned("strided_slice_bp")
def _slice_bp(x: TensorSpec, **arguments: Any) -> Function:
    subscript = slice_subscript(x, *(arguments[n] for n in ("starts", "ends", "steps", "axes")))

    def run(x: Array, *others: Array) -> Array:
        dx = np.zeros(x.shape, others[-1].dtype)
        copy_into(dx[subscript], others[-1])
        return dx

    return run


def _sources(shape: Sequence[int], widths: Widths, mode: str) -> dict[int, Array] | None:
    """For each axis that changes, the index in x of each place in y, or -1 for the value."""
    if not any(map(any, widths)) or any(
        n + sum(w) > LONGEST_TABLE for n, w in zip(shape, widths, strict=True) if any(w)
    ):
        return None
    maps = {}
    for axis, (before, after) in enumerate(widths):
        if before or after:
            kept = np.arange(max(-before, 0), shape[axis] + min(after, 0))
            how: Any = {"constant_values": -1} if mode == "constant" else {"mode": mode}
            padded = np.pad(kept, (max(before, 0), max(after, 0)), **how)
            maps[axis] = padded[: shape[axis] + before + after]  # a crop may exceed the axis
    return maps


@tuned("pad", fewest=1)
def _pad(x: TensorSpec, pads: TensorSpec, axes: TensorSpec | None, mode: str) -> Function | None:
    if not any(map(any, widths := pad_widths(x, pads, axes))):
        return lambda x, *_: x
    maps, zero = _sources(sizes_of(x), widths, mode), np.zeros((), x.dtype)
    remap = remapping_either_layout(sizes_of(x), maps, x.dtype.itemsize) if maps else None
    if remap is None:
        return None
    return lambda x, pads, value, axes: remap(x, zero if value is None else value)


@tuned("pad_bp")
def _pad_bp(
    x: TensorSpec, pads: TensorSpec, axes: TensorSpec | None, g: TensorSpec, mode: str, **rest: Any
) -> Function | None:
    shape, widths = sizes_of(x), pad_widths(x, pads, axes)
    if mode == "constant":
        inside = tuple(slice(a, a + n) for n, (a, _) in zip(shape, widths, strict=True))
        is_view = rest["value"] is None and x.dtype == g.dtype and min(map(min, widths)) >= 0
        return (lambda *inputs: inputs[-1][inside]) if is_view else None
    maps = _sources(shape, widths, mode)
    if maps is None or x.dtype not in FLOATS:
        return None
    matrices = [
        SparseMatrix(axis, shape[axis], index, np.arange(len(index)), np.ones(len(index)))
        for axis, index in maps.items()
    ]
    matrices.sort(key=lambda each: each.length / len(each.inputs))  # shrink first
    fold = filters(sizes_of(g), matrices, g.dtype, x.dtype)

    def run(x: Array, pads: Array, value: Array | None, axes: Array, g: Array) -> list[Array]:
        return [fold(g)] if value is None else [fold(g), np.zeros(value.shape, value.dtype)]

    return run
