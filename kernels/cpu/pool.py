"""Runs compiled kernels, on worker threads too when there is enough to do."""

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Sequence

import numpy as np

from opsreg.core import threads
from opsreg.core.dtypes import Array

from . import jit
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


class Job:
    """A kernel with its parameters: integers and floats, each an 8-byte word."""

    def __init__(
        self, address: int, units: int, chunk: int, parameters: Sequence[float], elements: int
    ) -> None:
        words = [np.float64(p).view(np.int64) if isinstance(p, float) else p for p in parameters]
        self._words = np.array([address, units, chunk, *words], np.int64)
        self._is_shared = chunk < units
        self._is_large = elements >= WAKE_ELEMENTS
        self._pool = _pool or _start_pool()

    def run(self, arrays: Sequence[Array]) -> None:
        pool, count = self._pool, threads.count
        if self._is_shared and count > 1 and (team := threads.team.get()) is not None:
            pool.launch_on_team((self._words, *arrays), count, *team)
            return
        if self._is_shared and len(pool.awake) < count - 1:
            pool.wake(count - 1, self._is_large)
        pool.launch((self._words, *arrays), count)


class _Pool:
    def __init__(self) -> None:
        engine = jit.load(scheduler())
        # ctypes lets go of the GIL for these calls.
        self.launch = ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_int64)(
            engine.get_function_address("launch")
        )
        self.launch_on_team = ctypes.CFUNCTYPE(None, ctypes.py_object, *[ctypes.c_int64] * 4)(
            engine.get_function_address("launch_on_team")
        )
        self._serve = ctypes.CFUNCTYPE(None, ctypes.c_int64)(engine.get_function_address("serve"))
        self._state = engine.get_global_value_address("state")
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # a child has no workers

    def _reset(self) -> None:
        ctypes.memset(self._state, 0, STATE_BYTES)
        self.awake: set[int] = set()
        self._alarms: dict[int, threading.Semaphore] = {}
        self._lock = threading.Lock()
        self._last_request = 0.0

    def wake(self, workers: int, urgent: bool) -> None:
        previous, self._last_request = self._last_request, time.perf_counter()
        if not urgent and self._last_request - previous > BURST_SECONDS:
            return
        with self._lock:
            for number in set(range(1, workers + 1)) - self.awake:
                self.awake.add(number)
                if number in self._alarms:
                    self._alarms[number].release()
                else:
                    self._alarms[number] = threading.Semaphore()
                    name = f"opsreg-{number}"
                    # At exit or at a limit on threads, the caller takes this worker's chunks.
                    with contextlib.suppress(RuntimeError):
                        threading.Thread(None, self._work, name, (number,), daemon=True).start()

    def _work(self, number: int) -> None:
        while self._alarms[number].acquire():
            self._serve(number)
            self.awake.discard(number)


_pool: _Pool | None = None


def _start_pool() -> _Pool:
    global _pool
    with jit.lock:
        _pool = _pool or _Pool()
        return _pool
