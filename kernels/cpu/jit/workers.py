"""Compiles many kernels on all cores. llvmlite has one lock, so the workers are processes."""

import contextlib
import marshal
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import llvmlite

from opsreg.core.locks import uninterrupted
from opsreg.core.threads import usable_cpus

from . import codegen
from .compiler import MachineCode, compiled

KERNELS_A_WORKER = 3
"""A worker takes as long to start as so many kernels take to compile."""

Orders = SimpleQueue[tuple[MachineCode, codegen.Order] | None]


def compile_all(kernels: Iterable[MachineCode]) -> None:
    """Whatever a worker fails to deliver is compiled when it is first needed, as usual."""
    orders, workers = Orders(), list[_Worker]()
    # A frozen or embedded interpreter has another program's name.
    most = usable_cpus() - 1 if Path(sys.executable or "").name.startswith("python") else 0
    try:
        for kernel in kernels:
            if order := kernel.order():
                orders.put((kernel, order))
            if len(workers) < min(most, orders.qsize() // KERNELS_A_WORKER):
                workers.append(_Worker(orders))
                uninterrupted(workers[-1].start)
        with contextlib.suppress(Empty):
            while taken := orders.get_nowait():
                taken[0].keep(compiled(*taken[1]))
    finally:
        uninterrupted(_dismiss, workers, orders)


def _dismiss(workers: list["_Worker"], orders: Orders) -> None:
    """Each finishes the kernel that it has begun."""
    with contextlib.suppress(Empty):
        while True:
            orders.get_nowait()
    for _ in workers:
        orders.put(None)
    for worker in workers:
        worker.stop()


class _Worker:
    """A process, and the thread that feeds it."""

    def __init__(self, orders: Orders) -> None:
        self._orders, self._is_ready = orders, False
        self._process: Any = None
        self._thread = threading.Thread(target=self._feed, name="opsreg-compiler", daemon=True)

    def start(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # at a limit on processes or threads
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", codegen.__file__],
                env={**os.environ, "PYTHONPATH": str(Path(llvmlite.__file__).parents[1])},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the program
            )
            self._thread.start()

    def _feed(self) -> None:
        process = self._process
        with contextlib.suppress(OSError, EOFError, ValueError), process.stdin, process.stdout:
            self._is_ready = marshal.load(process.stdout) == b""
            while self._is_ready and (taken := self._orders.get()):
                marshal.dump(taken[1], process.stdin)
                process.stdin.flush()
                taken[0].keep(marshal.load(process.stdout))

    def stop(self) -> None:
        if self._is_ready:
            self._thread.join()
        if self._process:
            self._process.kill()
            self._process.wait()
