"""How many threads the CPU kernels use."""

import os

from opsreg.core.attributes import Attribute
from opsreg.core.errors import Mismatch

MOST_THREADS = 1024

count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def set_num_threads(n: int) -> None:
    """Use `n` threads from now on, in the whole process, the BLAS included."""
    global count
    n = Attribute("n", "int").convert(n)
    if not 1 <= n <= MOST_THREADS:
        raise Mismatch("n", f"from 1 to {MOST_THREADS} threads", n)
    from threadpoolctl import threadpool_limits

    threadpool_limits(n, user_api="blas")
    count = n


def get_num_threads() -> int:
    """How many threads the CPU kernels use: at first, one for each core that the process has."""
    return count
