"""Reduces a walk over strided arrays to as few loops as their strides allow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opsreg.core.dtypes import Array


class Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """In bytes, for each operand."""


class Strided(NamedTuple):
    """Stands for an array that does not exist yet."""

    shape: Sequence[int]
    strides: Sequence[int]
    itemsize: int

    @classmethod
    def dense(cls, shape: Sequence[int], itemsize: int) -> "Strided":
        strides = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(shape, strides, itemsize)


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], rank: int) -> list[int]:
    """Strides for an index of `rank` axes: 0 along each axis that the array is broadcast over."""
    own = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return [0] * (rank - len(own)) + own


def loops_over(shape: Sequence[int], arrays: Sequence[Array], leader: int) -> list[Loop]:
    """One or more loops, innermost first, that walk `arrays[leader]` in the order of its memory."""
    strides = [broadcast_strides(array.shape, array.strides, len(shape)) for array in arrays]
    axes = [Loop(size, each) for size, each in zip(shape, zip(*strides, strict=True), strict=True)]
    loops: list[Loop] = []
    axes.reverse()  # where strides tie, the last axis is the inner one
    for axis in sorted(axes, key=lambda axis: abs(axis.strides[leader]) or math.inf):
        if axis.size == 1:
            continue
        if loops and axis.strides == tuple(s * loops[-1].size for s in loops[-1].strides):
            loops[-1] = Loop(loops[-1].size * axis.size, loops[-1].strides)
        else:
            loops.append(axis)
    return loops or [Loop(1, tuple(array.itemsize for array in arrays))]


def axis_order(shape: Sequence[int], arrays: Sequence[Array], first_output: int) -> list[int]:
    """The axes, innermost first, each by its stride in the largest array that varies along it.

    Of arrays that tie, an output leads.
    """
    rank, strides = len(shape), [0] * len(shape)
    ranked = sorted(
        (*arrays[first_output:], *arrays[:first_output]), key=lambda x: -math.prod(x.shape)
    )
    for x in ranked:
        if all(stride or size == 1 for stride, size in zip(strides, shape, strict=True)):
            break
        own = broadcast_strides(x.shape, x.strides, rank)
        strides = [known or stride for known, stride in zip(strides, own, strict=True)]
    return sorted(range(-1, -rank - 1, -1), key=lambda axis: abs(strides[axis]) or math.inf)


def dense_in_order(shape: Sequence[int], order: Sequence[int], itemsize: int) -> Strided:
    strides, stride = [0] * len(shape), itemsize
    for axis in order:
        strides[axis], stride = stride, stride * shape[axis]
    return Strided(shape, strides, itemsize)
