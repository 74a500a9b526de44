"""Jobs as data, with their buffers laid out in one arena, for one native call to run."""

from collections.abc import Sequence
from functools import reduce
from operator import call
from typing import Any, NamedTuple

import numpy as np

from opsreg.core import buffers, threads
from opsreg.core.caches import Opaque
from opsreg.core.dtypes import INT64, Array

from .placeholders import Buffer, Placeholder
from .pool import Job, started_pool
from .scheduler import FIRST_ARRAY_BASE

WORK_AT_ONCE = 2**26
"""Repeats return to Python after this many elements, so that Ctrl-C is seen."""
JOB_ELEMENTS = 256
"""What it costs to start a job, in elements."""


class Instruction(NamedTuple):
    job: Job | None
    """None for the test of a flag, which must have the truth `expected`."""
    places: list[tuple[Buffer | None, int]]
    """Of its arrays: a buffer and an offset, or a constant's address."""
    expected: bool = False


class Program(Opaque):
    """It holds no address but its constants', and runs only on the layouts that it was made for."""

    def __init__(
        self,
        instructions: Sequence[Instruction],
        inputs: Sequence[Placeholder],
        outputs: Sequence[Placeholder],
        constants: Sequence[Array],
    ) -> None:
        self._constants = constants
        self._layouts = _layouts([x.like for x in inputs])
        self._threads = threads.get_num_threads()
        arrays = list(dict.fromkeys(x.buffer for x in (*inputs, *outputs)))
        numbers = {buffer: number for number, buffer in enumerate(arrays)}
        self._results = [buffers.allocator(x.shape, x.dtype) for x in arrays[len(inputs) :]]
        self._outputs = [(numbers[y.buffer], y.views) for y in outputs]
        self._standing = np.zeros(len(arrays), INT64)
        offsets, size = _arena(instructions, numbers)
        # The native runner keeps its count and its table of bases ahead of the buffers.
        words = 1 + FIRST_ARRAY_BASE + len(arrays) + (size + buffers.ALIGNMENT) // 8
        self._arena_words = words
        self.stands_alone = size < buffers.SMALLEST_BYTES and _are_small_and_new(outputs, inputs)
        """Whether it needs no Session's buffers, and its outputs are fit to hand to a user."""
        self._words = _encoded(instructions, numbers, offsets)
        jobs = [each.job for each in instructions if each.job]
        self.job_count = len(jobs)
        self._work = sum(job.elements + JOB_ELEMENTS for job in jobs) + JOB_ELEMENTS
        self._shared_work = sum(job.elements for job in jobs if job.is_shared)
        self._pool = started_pool()

    def fits(self, inputs: Sequence[Any]) -> bool:
        return _layouts(inputs) == self._layouts and threads.get_num_threads() == self._threads

    def run(self, inputs: Sequence[Any]) -> list[Array] | None:
        """The outputs. None if the inputs do not fit, or if a flag, as for a bad index, ends it."""
        if not self.fits(inputs):
            return None
        arrays = [*inputs, *map(call, self._results)]
        if not self._launch(arrays, self._standing, 1):
            return None
        return [
            reduce(lambda x, view: view(x), views, arrays[number]) if views else arrays[number]
            for number, views in self._outputs
        ]

    def repeat(self, rows: Sequence[Array], others: Sequence[Any]) -> int:
        """Run on some first rows in turn, with the other inputs as they are. Gives how many."""
        if self._results or not self.fits([*(x[0, ...] for x in rows), *others]):
            return 0
        advances = np.array([x.strides[0] for x in rows] + [0] * len(others), INT64)
        rounds = min(-(-WORK_AT_ONCE // self._work), *map(len, rows))
        return self._launch([*rows, *others], advances, rounds)

    def _launch(self, arrays: Sequence[Array], advances: Array, rounds: int) -> int:
        arena = buffers.scratch(self._arena_words)
        operands, shared = (advances, self._words, arena, *arrays), self._shared_work * rounds
        if shared and self._threads > 1:
            self._pool.share(self._pool.run_program, (operands, rounds), self._threads, shared)
        else:
            self._pool.run_program(operands, rounds, 1, None)
        return int(arena.item(0))


def _layouts(arrays: Sequence[Any]) -> list[Any]:
    return [(x.shape, x.strides, x.dtype) if type(x) is np.ndarray else None for x in arrays]


def _are_small_and_new(outputs: Sequence[Placeholder], inputs: Sequence[Placeholder]) -> bool:
    """Each must be all of a buffer of its own, in C order."""
    own = {y.buffer for y in outputs} - {x.buffer for x in inputs}
    return len(own) == len(outputs) and all(
        y.flags.carray and y.like.nbytes == y.buffer.nbytes < buffers.SMALLEST_BYTES
        for y in outputs
    )


def _arena(
    instructions: Sequence[Instruction], outside: dict[Buffer, int]
) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset, and the size. A buffer takes the first gap when it is first used."""
    used = [[x for x, _ in each.places if x and x not in outside] for each in instructions]
    last_use = {buffer: time for time, each in enumerate(used) for buffer in each}
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # starts, ends and last uses
    size = 0
    for time, each in enumerate(used):
        live = [span for span in live if span[2] >= time]
        for buffer in (x for x in each if x not in offsets):
            start, length = 0, buffer.nbytes + -buffer.nbytes % buffers.ALIGNMENT
            for other_start, other_end, _ in sorted(live):
                if start + length <= other_start:
                    break
                start = max(start, other_end)
            offsets[buffer], size = start, max(size, start + length)
            live.append((start, start + length, last_use[buffer]))
    return offsets, size


def _encoded(
    instructions: Sequence[Instruction], numbers: dict[Buffer, int], offsets: dict[Buffer, int]
) -> Array:
    """In the form that `scheduler` describes."""
    words: list[int] = []
    for job, places, expected in instructions:
        own = [0, expected] if job is None else job.words().tolist()
        words += [2 + 2 * len(places) + len(own), len(places)]
        for buffer, offset in places:
            if buffer is None:
                words += [0, offset]
            elif buffer in numbers:
                words += [FIRST_ARRAY_BASE + numbers[buffer], offset]
            else:
                words += [1, offsets[buffer] + offset]
        words += own
    return np.array([*words, 0], INT64)
