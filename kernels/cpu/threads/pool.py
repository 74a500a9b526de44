"""Runs compiled kernels, on worker threads too when there is enough to do."""

import contextlib
import ctypes
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from queue import SimpleQueue
from typing import Any

import numpy as np

from opsreg.core import buffers, threads
from opsreg.core.caches import Opaque
from opsreg.core.dtypes import INT64, Array

from ..jit import compiler
from ..jit.compiler import MachineCode
from .scheduler import STATE_BYTES, scheduler

CHUNK_ELEMENTS = 16384
MOST_CHUNKS = 128
WAKE_ELEMENTS = 200_000
"""A smaller job is over before a sleeping worker arrives, unless more such jobs follow at once."""
BURST_SECONDS = 300e-6


def chunk_units(units: int, elements: int, *, most: int = MOST_CHUNKS, multiple: int = 1) -> int:
    """The units in a chunk. Threads have no say in it, so a sum rounds alike on any number."""
    chunks = max(1, min(most, round(elements / CHUNK_ELEMENTS)))
    return -(-units // (chunks * multiple)) * multiple


@lru_cache(maxsize=1024)
def _layout(kinds: tuple[type, ...]) -> struct.Struct:
    return struct.Struct("".join("d" if issubclass(kind, float) else "q" for kind in kinds))


class Job(Opaque):
    """A kernel with its parameters: integers and floats, each an 8-byte word."""

    def __init__(
        self, kernel: MachineCode, units: int, chunk: int, parameters: Sequence[Any], elements: int
    ) -> None:
        self.kernel, self._numbers = kernel, (units, chunk, *parameters)
        self._words: Array | None = None
        self.is_shared = chunk < units
        self.elements = elements
        self._pool = started_pool()

    def words(self) -> Array:
        """As the scheduler takes it. The first call may have to compile."""
        if self._words is None:
            numbers = self.kernel.address(), *self._numbers
            packed = _layout(tuple(map(type, numbers))).pack(*numbers)
            self._words = np.frombuffer(packed, INT64)
        return self._words

    def run(self, arrays: Sequence[Array]) -> None:
        memory = buffers.current.buffers
        if memory is not None and memory.is_recorder and buffers.recorder().note(self, arrays):
            return
        words = self.words() if self._words is None else self._words
        pool, count = self._pool, threads.current.count or threads.count
        if self.is_shared and count > 1:
            pool.share(pool.launch, [(words, *arrays)], count, self.elements)
        else:
            pool.launch((words, *arrays), 1, None)


class _Pool:
    def __init__(self) -> None:
        engine = compiler.load(scheduler)
        arrays, number, team = ctypes.py_object, ctypes.c_int64, ctypes.c_char_p

        def function(name: str, *parameters: Any) -> Any:  # ctypes lets go of the GIL to call it
            return ctypes.CFUNCTYPE(None, *parameters)(engine.get_function_address(name))

        self.launch = function("launch", arrays, number, team)
        self.run_program = function("run_program", arrays, number, number, team)
        self._serve = function("serve", number)
        self._state = engine.get_global_value_address("state")
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # a child has no workers

    def _reset(self) -> None:
        ctypes.memset(self._state, 0, STATE_BYTES)
        self.awake: set[int] = set()
        self._alarms: dict[int, SimpleQueue[bool]] = {}
        self._lock = threading.Lock()
        self._last_request = 0.0
        self._wanted: dict[int, int] = {}
        """How many threads each caller wants, while its job or program runs."""

    def share(self, run: Callable[..., None], given: Sequence[Any], count: int, work: int) -> None:
        """Calls `launch` or `run_program` with so many threads.

        Workers stay awake until it ends. Native code could not wake one, and one that seems awake
        may only be waiting for the GIL in order to sleep.
        """
        if (team := threads.team.get()) is not None:
            run(*given, count, struct.pack("3q", *team))
            return
        caller = threading.get_ident()
        try:
            self._wanted[caller] = count
            if len(self.awake) < count - 1:
                self.wake(count - 1, work >= WAKE_ELEMENTS)
            run(*given, count, None)
        finally:
            self._wanted.pop(caller, None)

    def wake(self, workers: int, urgent: bool) -> None:
        previous, self._last_request = self._last_request, time.perf_counter()
        if not urgent and self._last_request - previous > BURST_SECONDS:
            return
        with self._lock:
            for number in set(range(1, workers + 1)) - self.awake:
                # In this order, Ctrl-C leaves no sleeping worker that is taken to be awake.
                if number not in self._alarms:
                    self._alarms[number] = self._new_worker(number)
                self._alarms[number].put(True)
                self.awake.add(number)

    def _new_worker(self, number: int) -> SimpleQueue[bool]:
        """Gives its alarm. Unlike a Semaphore, this queue has no Python code to interrupt."""
        alarm: SimpleQueue[bool] = SimpleQueue()
        # At exit or at a limit on threads, the caller takes this worker's chunks.
        with contextlib.suppress(RuntimeError):
            name = f"opsreg-{number}"
            threading.Thread(None, self._work, name, (number, alarm), daemon=True).start()
        return alarm

    def _work(self, number: int, alarm: SimpleQueue[bool]) -> None:
        while alarm.get():
            self._serve(number)
            while number < max([0, *self._wanted.values()]):
                self._serve(number)
            with self._lock:
                self.awake.discard(number)


_pool: _Pool | None = None


def started_pool() -> _Pool:
    return _pool or _start_pool()


@compiler.using_llvm
def _start_pool() -> _Pool:
    global _pool
    _pool = _pool or _Pool()
    return _pool
