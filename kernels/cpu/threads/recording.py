"""Turns calls of kernels' runners into a program, by running them on placeholders."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opsreg.core import buffers
from opsreg.core.dtypes import Array, DType
from opsreg.core.weights import is_weight

from ...common.stages import MOST_SLOTS
from ..jit.compiler import host_is_supported
from .placeholders import Buffer, NotRecordable, Placeholder
from .pool import Job
from .program import Instruction, Program

MOST_BYTES = 2**24
"""What a program's own values may take at one time. On larger ones, Python's share is slight."""
MOST_WORK = 2**29
"""In a job's elements. Ctrl-C waits for a program to end, and this takes about 0.1 s."""


class _Attempt(NamedTuple):
    instructions: list[Instruction]
    arrays: list[Array]
    """The owners of the real arrays that its jobs were given."""

    @property
    def writable(self) -> list[int]:
        return [id(x) for x in self.arrays if x.flags.writeable and x.size]


class Recorder(buffers.Buffers):
    """While it is a thread's buffers, new arrays are placeholders and jobs are only noted."""

    is_recorder = True

    def __init__(self) -> None:
        super().__init__()
        self._instructions: list[Instruction] = []
        self._work = 0
        self._attempt = _Attempt([], [])
        self._live: weakref.WeakValueDictionary[Buffer, Array] = weakref.WeakValueDictionary()
        self._constants: list[Array] = []

    def input(self, array: Any) -> Placeholder | None:
        """None for what is no plain array, or is a weight, which runners know by its identity."""
        if type(array) is not np.ndarray or array.dtype.hasobject or is_weight(array):
            return None
        return Placeholder(Buffer(array), array) if host_is_supported() else None

    def attempt(self, function: Callable[..., Sequence[Any]], *arguments: Any) -> Any:
        """The placeholders that a function gives, or None if it does more than launch jobs."""
        results, first = self._try(function, arguments), self._attempt
        if results is not None and first.writable:
            # A real array that a second call makes anew is scratch memory, and no constant.
            del results
            results = self._try(function, arguments)
        instructions, constants = last = self._attempt
        work = self._work + sum(each.job.elements for each in instructions if each.job)
        if results is None or last.writable != first.writable or work > MOST_WORK:
            return None
        self._work = work
        self._instructions += instructions
        self._constants += constants
        return results

    def _try(self, function: Callable[..., Sequence[Any]], arguments: Sequence[Any]) -> Any:
        self._attempt = _Attempt([], [])
        try:
            results = buffers.using(self, function, *arguments)
        except Exception:  # a true error will come again when it runs on arrays
            return None
        return results if all(type(x) is Placeholder for x in results) else None

    def program(self, inputs: Sequence[Placeholder], outputs: Sequence[Placeholder]) -> Program:
        return Program(self._instructions, inputs, outputs, self._constants)

    def empty(self, shape: Sequence[int], dtype: DType) -> Placeholder:
        size = math.prod(shape) * dtype.itemsize
        if dtype.hasobject or size + sum(each.nbytes for each in self._live) > MOST_BYTES:
            raise NotRecordable("an array that no arena may hold")
        like = np.empty(shape, dtype)  # it is never written, and so takes no pages
        self._live[buffer := Buffer(like)] = like
        return Placeholder(buffer, like)

    def note(self, job: Job, arrays: Sequence[Any]) -> bool:
        """False for a job on constants alone, which may as well run at once."""
        if Placeholder not in map(type, arrays):
            return False
        if len(arrays) > MOST_SLOTS:
            raise NotRecordable("too many arrays")
        self._attempt.instructions.append(Instruction(job, [*map(self._place, arrays)]))
        return True

    def expect(self, flag: Placeholder, value: bool) -> None:
        """End the program here, unless the lowest byte of a flag has this truth."""
        self._attempt.instructions.append(Instruction(None, [self._place(flag)], value))

    def _place(self, array: Any) -> tuple[Buffer | None, int]:
        if type(array) is Placeholder:
            return array.buffer, array.offset
        owner = array
        while type(owner.base) is np.ndarray:
            owner = owner.base
        self._attempt.arrays.append(owner)
        return None, array.ctypes.data
