"""A channels-last image as a matrix, with a row for each window. Nothing is copied but for padding.

A row is made of dense runs: the channels of one tap, or of all the taps along the last axis.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from opsreg.catalogue.nn.windows import Windows
from opsreg.core import buffers
from opsreg.core.dtypes import Array

from ...common.layout import Strided
from ..arrays.strided_copy import copy_into, dense
from ..jit.code import Value

MOST_GROWTH = 3
SPARE_ELEMENTS = 2**18
"""A padded image may be that many times the image, and this much more."""


class Unfolding(NamedTuple):
    """Integers and an array to the caller, and values to the kernel."""

    table: Any
    """In bytes: where each run starts in a row, and then where each line starts."""
    run: Any
    """The elements in a run."""
    runs: Any
    line: Any
    """How many neighbouring rows lie `step` bytes apart."""
    step: Any

    @classmethod
    def of_matrix(cls, rows: int, depth: int, item: int) -> "Unfolding":
        return cls(np.zeros(2, np.int64), depth, 1, rows, depth * item)

    @classmethod
    def of_image(
        cls,
        batch: int,
        windows: Windows,
        channels: int,
        item: int,
        longest: int | None = None,
        groups: int = 1,
    ) -> "Unfolding":
        """For one group's channels in what `padder` gives, with no run longer than `longest`."""
        shape = (batch, *_padded_sizes(windows), groups * channels)
        image, *strides, _ = Strided.dense(shape, item).strides
        axes = list(zip(windows, strides, strict=True))
        taps = [(axis.kernel, axis.dilation * stride) for axis, stride in axes]
        length = channels * (taps.pop()[0] if windows[-1].dilation == groups == 1 else 1)
        run = next(n for n in range(min(length, longest or length), 0, -1) if length % n == 0)
        runs = _offsets([*taps, (length // run, run * item)])
        loops = [(batch, image), *((axis.count, axis.stride * stride) for axis, stride in axes)]
        line, step = loops.pop()
        while loops and (loops[-1][0] == 1 or loops[-1][1] == line * step):
            line *= loops.pop()[0]
        table = np.concatenate([runs, _offsets([(1, 0), *loops])])
        return cls(table, run, len(runs), line, step)

    @property
    def words(self) -> tuple[int, ...]:
        return self[1:]

    def row_offsets(self, first: Value, count: Value) -> Iterator[tuple[Value, Value]]:
        """Some rows, counted from the first of them, and where each starts."""
        code, end = first.code, first + count
        for line in code.range(first // self.line, (end - 1) // self.line + 1):
            top, start = line * self.line, self.table.word(self.runs + line)
            for row in code.range(top.at_least(first), end.at_most(top + self.line)):
                yield row - first, start + (row - top) * self.step


def _offsets(loops: list[tuple[int, int]]) -> Array:
    steps = (np.arange(count, dtype=np.int64) * stride for count, stride in loops)
    return reduce(np.add.outer, steps).ravel()


def _padded_sizes(windows: Windows) -> list[int]:
    return [max(axis.reach, axis.before + axis.size) for axis in windows]


def can_unfold(batch: int, windows: Windows, channels: int) -> bool:
    size = batch * channels * math.prod(axis.size for axis in windows)
    room = batch * channels * math.prod(_padded_sizes(windows))
    is_small = room <= MOST_GROWTH * size + SPARE_ELEMENTS
    return is_small and all(axis.before >= 0 for axis in windows)


def padder(windows: Windows) -> Callable[[Array, Array | int], Array]:
    """Takes (batch, *spatial, channels) with any strides, and makes it dense and large enough."""
    sizes = _padded_sizes(windows)
    if sizes == [axis.size for axis in windows]:
        return lambda x, fill: dense(x)
    inside, edges = [slice(None)], []
    for axis, size in zip(windows, sizes, strict=True):
        end = axis.before + axis.size
        edges += [
            (*inside, slice(*span)) for span in ((0, axis.before), (end, size)) if span[0] < span[1]
        ]
        inside.append(slice(axis.before, end))

    def padded(x: Array, fill: Array | int) -> Array:
        room = buffers.empty((len(x), *sizes, x.shape[-1]), x.dtype)
        for edge in edges:
            room[edge] = fill
        copy_into(room[tuple(inside)], x)
        return room

    return padded
