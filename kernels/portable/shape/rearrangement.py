"""Pixel blocks, reversed sequences and triangles."""

from typing import Any

from opsreg.core.dtypes import Array

from ..positions import box_indices, boxes, diagonal_columns, within, zeros
from ..support import portable


@portable()
def depth_to_space(xp: Any, x: Array, *, block_size: int, mode: str) -> Array:
    (n, channels, h, w), b = x.shape, block_size
    c = channels // b**2
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c, h * b, w * b)


@portable()
def space_to_depth(xp: Any, x: Array, *, block_size: int, mode: str) -> Array:
    (n, c, height, width), b = x.shape, block_size
    h, w = height // b, width // b
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.reshape(n, c, h, b, w, b).transpose(order).reshape(n, c * b * b, h, w)


@portable()
def depth_to_space_bp(xp: Any, x: Array, g: Array, *, block_size: int, mode: str) -> Array:
    return space_to_depth(xp, g, block_size=block_size, mode=mode)


@portable()
def space_to_depth_bp(xp: Any, x: Array, g: Array, *, block_size: int, mode: str) -> Array:
    return depth_to_space(xp, g, block_size=block_size, mode=mode)


@portable()
def reverse_sequence(
    xp: Any, x: Array, lengths: Array, *, time_axis: int, batch_axis: int
) -> Array:
    lengths = within(lengths, 0, x.shape[time_axis], "lengths")
    sequences = xp.moveaxis(x, (time_axis, batch_axis), (0, 1))
    y = xp.empty(x.shape, x.dtype)
    for box in boxes(sequences.shape[:2], 32 + sequences[:1, :1].nbytes):
        steps, batch, length = box_indices(xp, box, 0), box_indices(xp, box, 1), lengths[box[1]]
        sources = xp.where(steps < length, length - 1 - steps, steps)
        xp.moveaxis(y, (time_axis, batch_axis), (0, 1))[box] = sequences[sources, batch]
    return y


@portable()
def reverse_sequence_bp(xp: Any, x: Array, lengths: Array, g: Array, **axes: int) -> Array:
    return reverse_sequence(xp, g, lengths, **axes)


@portable()
def trilu(xp: Any, x: Array, k: Array | None, *, upper: bool) -> Array:
    diagonal = diagonal_columns(xp, x.shape, 0 if k is None else k.item())
    columns = xp.arange(x.shape[-1])
    is_kept = columns >= diagonal if upper else columns <= diagonal
    return xp.where(is_kept, x, zeros(xp, (), x.dtype))


@portable()
def trilu_bp(xp: Any, x: Array, k: Array | None, g: Array, *, upper: bool) -> Array:
    return trilu(xp, g, k, upper=upper)
