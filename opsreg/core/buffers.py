"""Memory for a graph's intermediate values, which one run hands on to the next.

The system's allocator would give large blocks back, and every run would fault their pages in again.
"""

import contextlib
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from opsreg.core.dtypes import INT64, Array, DType

T = TypeVar("T")

ALIGNMENT = 64
"""A cache line, so that no vector straddles two."""
SMALLEST_BYTES = 2**16
"""The allocator itself keeps smaller blocks."""
MOST_WASTE = 4
"""A value takes no block that is more than this many times its size."""
IDLE_RUNS = 16
"""A set of buffers is dropped when so many runs in a row have done without it."""


class _Block:
    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = np.empty(size + ALIGNMENT, np.uint8)
        self.start = -self.memory.ctypes.data % ALIGNMENT
        self.is_used = True
        self._references = sys.getrefcount(self.memory)

    def is_free(self) -> bool:
        """Every view of it, however it was made, holds a reference. A constant freezes it."""
        return sys.getrefcount(self.memory) == self._references and self.memory.flags.writeable

    def array(self, shape: Sequence[int], dtype: DType) -> Array:
        return np.ndarray(shape, dtype, self.memory, self.start)


class Buffers:
    """Blocks for one run at a time. A block is free again when its last array is gone."""

    is_recorder = False
    keeps_blocks = True

    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        """The last one taken, which is the likeliest to be in cache, comes first."""
        self.last_run = 0

    def empty(self, shape: Sequence[int], dtype: DType) -> Any:
        size = math.prod(shape) * dtype.itemsize
        if size < SMALLEST_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        return self.take(size).array(shape, dtype)

    def empty_like(self, x: Array, dtype: DType) -> Any:
        if x.size * dtype.itemsize < SMALLEST_BYTES:
            return np.empty_like(x, dtype)
        if x.flags.c_contiguous:
            return self.empty(x.shape, dtype)
        order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
        places = sorted(range(x.ndim), key=order.__getitem__)
        return self.empty([x.shape[axis] for axis in order], dtype).transpose(places)

    def take(self, size: int) -> _Block:
        for block in self._blocks:
            if size <= block.size <= MOST_WASTE * size and block.is_free():
                self._blocks.remove(block)
                break
        else:
            # The new one will serve in place of free blocks that are a little too small.
            outgrown = [each for each in self._blocks if each.size < size <= MOST_WASTE * each.size]
            for block in filter(_Block.is_free, outgrown):
                self._blocks.remove(block)
            block = _Block(size)
        block.is_used = True
        self._blocks.insert(0, block)
        return block

    def release(self) -> None:
        """Let go of the free blocks, ahead of a run that will want other sizes."""
        self._blocks = [block for block in self._blocks if not block.is_free()]

    def end_run(self) -> None:
        """Let go of the blocks that the run did not need, and of those that hold its results."""
        if not self._blocks:
            return
        self._blocks = [block for block in self._blocks if block.is_used and block.is_free()]
        for block in self._blocks:
            block.is_used = False


class _Current(threading.local):
    buffers: Buffers | None = None


current = _Current()


def using(buffers: Buffers | None, function: Callable[..., T], *arguments: Any) -> T:
    """Call a function, in which this thread's kernels take their results from these buffers.

    It is no context manager, because Ctrl-C can keep the exit of one from running.
    """
    outer = current.buffers
    try:
        current.buffers = buffers
        return function(*arguments)
    finally:
        current.buffers = outer


class BufferPool:
    """Gives each of the runs that are under way at once a set of buffers of its own."""

    def __init__(self) -> None:
        self.idle: deque[Buffers] = deque(maxlen=os.cpu_count() or 1)
        """The sets that hold memory. Only further runs make them let go of it."""
        self._runs = 0

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            own = self.idle.pop()
        except IndexError:
            own = Buffers()
        results = using(own, function, *arguments)
        own.end_run()
        own.last_run = self._runs = self._runs + 1
        if own._blocks:
            self.idle.append(own)
        if len(self.idle) > 1:
            with contextlib.suppress(IndexError):  # other threads have taken them all
                while self.idle[0].last_run < self._runs - IDLE_RUNS:
                    self.idle.popleft()
        return results


def empty(shape: Sequence[int], dtype: DType) -> Any:
    """A new C-ordered array, in the memory of the running Session if there is one."""
    buffers = current.buffers
    return np.empty(shape, dtype) if buffers is None else buffers.empty(shape, dtype)


def allocator(shape: Sequence[int], dtype: DType) -> Callable[[], Array]:
    """`empty`, for an array that is wanted again and again, and never as a placeholder."""
    is_small = math.prod(shape) * dtype.itemsize < SMALLEST_BYTES
    return partial(np.empty if is_small else empty, shape, dtype)


_spare: list[_Block] = []
"""The memory of `scratch` outside Sessions, unless a thread is looking at it."""


def scratch(words: int) -> Array:
    """`empty` for a program's arena, whose size is bounded. One block is kept for the next."""
    if words * 8 < SMALLEST_BYTES:
        return np.empty(words, INT64)
    if current.buffers is not None and current.buffers.keeps_blocks:
        return current.buffers.empty((words,), INT64)
    try:
        block = _spare.pop()
    except IndexError:
        block = None
    if block is None or block.size < words * 8 or not block.is_free():
        block = _Block(words * 8)
    array = block.array((words,), INT64)
    _spare[:] = [block]
    return array


def recorder() -> Any:
    """The recorder of this thread's jobs, if its runners are being given placeholders."""
    buffers = current.buffers
    return buffers if buffers is not None and buffers.is_recorder else None


def empty_like(x: Array, dtype: DType) -> Any:
    """The same with the shape of x, and its axes in the same order in memory."""
    buffers = current.buffers
    return np.empty_like(x, dtype) if buffers is None else buffers.empty_like(x, dtype)


def empty_join(xp: Any, whole: Any, sources: Sequence[Any]) -> Any:
    """An array of a spec. It has adjacent channels if a source has several, for a convolution."""
    shape, rank, new = whole.shape, whole.rank, empty if xp is np else xp.empty
    images = (x for x in sources if xp is np and x is not None and x.ndim == rank > 2)
    if not any(x.strides[1] == x.itemsize < x.strides[-1] and x.shape[1] > 4 for x in images):
        return new(shape, whole.dtype)
    return new((shape[0], *shape[2:], shape[1]), whole.dtype).transpose(0, -1, *range(1, rank - 1))


def aligned_empty(shape: Sequence[int], dtype: DType) -> Array:
    """An array of its own that starts at a cache line."""
    return _Block(math.prod(shape) * dtype.itemsize).array(shape, dtype)
