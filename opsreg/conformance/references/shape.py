"""References for the ops that make, reshape, cut and join arrays."""

from typing import Any

import numpy as np

from opsreg.conformance.references.table import Refused, moving, reference, require_within
from opsreg.core.dtypes import Array, DType
from opsreg.core.spec import TensorSpec, sizes_of


def blank(shape: tuple[int, ...], dtype: DType) -> Array:
    return np.full(shape, "", dtype) if dtype.hasobject else np.zeros(shape, dtype)


@moving("reshape", "squeeze", "expand_dims", "flatten_2d")
def reshaped(x: Array, _: Array = None, *, like: TensorSpec) -> Array:
    return x.reshape(sizes_of(like))


@moving()
def transpose(x: Array, *, perm: tuple[int, ...] | None) -> Array:
    return x.transpose(perm)


@moving()
def broadcast_to(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.ravel())))


@moving()
def tile(x: Array, repeats: Array) -> Array:
    return np.tile(x, repeats.ravel().tolist())


@moving()
def shape_of(x: Array, *, start: int, end: int | None) -> Array:
    return np.array(x.shape[start:end])


@moving()
def size(x: Array) -> Array:
    return np.array(x.size)


@moving()
def concat(*xs: Array, axis: int) -> Array:
    return np.concatenate(xs, axis)


@moving()
def split(x: Array, sizes: Array, *, parts: int, axis: int) -> list[Array]:
    given = [-(-x.shape[axis] // parts)] * parts if sizes is None else sizes.ravel().tolist()
    return np.split(x, np.cumsum(given)[:-1], axis)


def _listed(array: Array, default: Any) -> list[int]:
    return list(default if array is None else array.ravel().tolist())


@moving()
def strided_slice(x: Array, starts: Array, ends: Array, steps: Array, axes: Array) -> Array:
    bounds = _listed(starts, ()), _listed(ends, ()), _listed(steps, [1] * starts.size)
    for axis, start, end, step in zip(_listed(axes, range(starts.size)), *bounds, strict=True):
        length = x.shape[axis]
        start, end = (each + length if each < 0 else each for each in (start, end))
        last = length if step > 0 else length - 1
        start, end = min(max(start, 0), last), min(max(end, -(step < 0)), last)
        x = x.take(np.array(range(start, end, step), int), axis)
    return x


@moving()
def pad(x: Array, pads: Array, value: Array, axes: Array, *, mode: Any) -> Array:
    pairs = pads if pads.ndim == 2 else pads.reshape(2, -1).T
    filler = blank((), x.dtype) if value is None else value.reshape(())
    options: Any = {"constant_values": filler} if mode == "constant" else {}
    for axis, (before, after) in zip(_listed(axes, range(x.ndim)), pairs.tolist(), strict=True):
        lines = np.moveaxis(x, axis, 0)
        kept = lines[max(-before, 0) : max(len(lines) + min(after, 0), 0)]
        widths = [(max(before, 0), max(after, 0)), *[(0, 0)] * (x.ndim - 1)]
        padded = np.pad(kept, widths, mode, **options)
        x = np.moveaxis(padded[: before + len(lines) + after], 0, axis)
    return x


@moving()
def reverse_sequence(x: Array, lengths: Array, *, time_axis: int, batch_axis: int) -> Array:
    require_within(lengths, 0, x.shape[time_axis], Refused)
    y = x.copy()
    sequences = np.moveaxis(y, (batch_axis, time_axis), (0, 1))
    for sequence, length in zip(sequences, lengths.tolist(), strict=True):
        sequence[:length] = sequence[:length][::-1].copy()
    return y


@moving()
def trilu(x: Array, k: Array, *, upper: bool) -> Array:
    rows, columns = np.indices(x.shape[-2:])
    diagonal = 0 if k is None else k.item()
    kept = columns - rows >= diagonal if upper else columns - rows <= diagonal
    return np.where(kept, x, blank((), x.dtype))


@moving()
def zeros_like(x: Array) -> Array:
    return blank(x.shape, x.dtype)


@moving()
def ones_like(x: Array) -> Array:
    return np.ones(x.shape)


@moving()
def fill(shape: Array, value: Array) -> Array:
    return np.broadcast_to(value.reshape(()), shape.ravel().tolist())


@moving()
def eye_like(x: Array, *, k: int) -> Array:
    return np.eye(len(x), x.shape[1], k)


@reference("range")
def steps(start: Array, limit: Array, delta: Array, *, like: TensorSpec) -> Array:
    return start.item() + np.arange(like.size or 0) * delta.item()


@moving()
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int, from_end: bool) -> Array:
    count, wanted = int(depth.item()), np.trunc(indices.astype(np.float64))
    wanted = np.where((wanted < 0) & from_end, wanted + count, wanted)
    is_on = np.moveaxis(wanted[..., None] == np.arange(count), -1, axis)
    return values[is_on.astype(int)]
