"""Locks that are safe across `fork`.

A child has only the thread that forked, so a plain lock that another thread held is never released.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator

_awaited: list["Lock"] = []
_renewed: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """A reentrant lock, which a forked child finds free.

    The child drops the work that another thread was doing under it, such as filling a cache. Where
    half-done work would harm the child, `fork_waits` makes a fork wait for it. Such locks last as
    long as the process, and must nest in the order in which they were made.
    """

    def __init__(self, *, fork_waits: bool = False) -> None:
        self._lock = threading.RLock()
        if fork_waits:
            _awaited.append(self)
        else:
            _renewed.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


_importers: list[int] = []


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """For imports on first use. A fork waits for them, as a child would never see one finish.

    They do not exclude each other: beside Python's own import locks, that could deadlock.
    """
    _importers.append(threading.get_ident())
    try:
        yield
    finally:
        _importers.remove(threading.get_ident())


_held = threading.local()


def _before_fork() -> None:
    while set(_importers) - {threading.get_ident()}:
        time.sleep(0.001)
    _held.locks = []
    for each in _awaited:  # which may grow while we wait
        each._lock.acquire()
        _held.locks.append(each._lock)


def _after_fork() -> None:
    while _held.locks:
        _held.locks.pop().release()


def _in_child() -> None:
    _after_fork()
    _importers[:] = [each for each in _importers if each == threading.get_ident()]
    for each in _renewed:
        if each._lock.acquire(blocking=False):  # it is free, or this very thread holds it
            each._lock.release()
        else:
            each._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
