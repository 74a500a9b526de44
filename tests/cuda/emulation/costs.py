"""What a warm call asks of a GPU, counted with its kernels not run."""

import gc
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

from .state import STATE


class Cost(NamedTuple):
    kernels: Counter
    """By name: opsreg's, CuPy's, calls of a library, and copies and fills within the device."""
    waits: int
    uploads: int
    scratch: int
    """The most bytes that it held at once, beyond what it was given and what it returned."""

    @property
    def launches(self):
        return self.kernels.total()


@contextmanager
def only_counting():
    """NVRTC then checks only the syntax, and new device memory reads as zeros."""
    before = STATE.runs_kernels, STATE.checks_syntax_only
    STATE.runs_kernels, STATE.checks_syntax_only = False, True
    try:
        yield
    finally:
        STATE.runs_kernels, STATE.checks_syntax_only = before


def cost_of(call):
    call()
    gc.collect(1)
    first, STATE.peak_bytes = len(STATE.launches), STATE.live_bytes
    log = STATE.log = []
    try:
        results = call()
    finally:
        STATE.log = None
    scratch = STATE.peak_bytes - STATE.live_bytes
    del results
    kinds = [kind for kind, _ in log]
    kernels = Counter(name for name, *_ in STATE.launches[first:])
    kernels.update(kind for kind in kinds if kind in ("copy", "memset"))
    # A wait straight after a download only completes it.
    waits = sum(
        b == "download" or (b == "wait" and a != "download") for a, b in pairwise(["", *kinds])
    )
    return Cost(kernels, waits, kinds.count("upload"), scratch)
