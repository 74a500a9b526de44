"""The flag in which kernels report a bad index, and the one wait that reads it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import cupy

from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError

Errors = Sequence[Callable[[int], OpError]]

_spare: dict[int, list[Array]] = defaultdict(list)
"""Each device's flags that were read as 0, and so need no clearing."""


class Flags:
    """On each device, two words: the first failed check's code, or 0 for none, and its value."""

    def __init__(self) -> None:
        self._words: dict[int, Array] = {}
        self._errors: list[Callable[[int], OpError]] = []

    def add(self, errors: Errors, device: int) -> tuple[Array, int]:
        """The current device's flag, and the code of the first of some more checks."""
        if device not in self._words:
            try:
                self._words[device] = _spare[device].pop()
            except IndexError:
                self._words[device] = cupy.zeros(2, "int64")
        self._errors += errors
        return self._words[device], len(self._errors) - len(errors) + 1

    def read(self) -> None:
        for device, words in self._words.items():
            code, value = words.get().tolist()
            if code:
                raise self._errors[code - 1](value)
            _spare[device].append(words)


_open: ContextVar[Flags | None] = ContextVar("flags", default=None)


@contextmanager
def checking_indices() -> Iterator[Flags]:
    """The outermost of these blocks waits for the GPU at its end, if a kernel had any checks."""
    if flags := _open.get():
        yield flags
        return
    token = _open.set(flags := Flags())
    try:
        yield flags
    finally:
        _open.reset(token)
    flags.read()
