"""How many threads the CPU kernels use."""

import math
import os
import threading
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from opsreg.core.attributes import Attribute
from opsreg.core.errors import Mismatch

MOST_THREADS = 1024


class Team(NamedTuple):
    """Another library's OpenMP threads, which kernels borrow while that library is calling.

    They spin between its calls, so threads of our own would only compete with them for the cores.
    """

    size: int
    parallel: int
    """The address of GOMP_parallel."""
    thread_number: int
    """The address of omp_get_thread_num."""


team: ContextVar[Team | None] = ContextVar("team", default=None)


def default_count(root: Path = Path("/")) -> int:
    """What the environment asks for, or else the CPUs that the process may use."""
    for name in ("OPSREG_NUM_THREADS", "OMP_NUM_THREADS"):
        # OpenMP's may list a count for each level of nesting.
        text = os.environ.get(name, "").partition(",")[0].strip()
        if text.isdecimal() and int(text) > 0:
            return min(int(text), MOST_THREADS)
        if text and name == "OPSREG_NUM_THREADS":
            warnings.warn(f"{name} is ignored: expected 1 or more, got {text!r}", stacklevel=2)
    return usable_cpus(root)


def usable_cpus(root: Path = Path("/")) -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cpus or 1, MOST_THREADS, *_quotas(root))


def _quotas(root: Path) -> Iterator[int]:
    """The CPUs' worth of time that Linux allows our control group, and each one above it."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        path = Path(group.lstrip("/"))
        for level in (path, *path.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            words = " ".join(_text(folder / name) for name in files).split()
            if len(words) == 2 and all(map(str.isdecimal, words)):  # no quota is "max" or -1
                yield math.ceil(int(words[0]) / int(words[1]))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


count = default_count()


class _Current(threading.local):
    count = 0


current = _Current()
"""A session that has a count of its own sets `current.count` while it runs."""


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
    """How many threads the CPU kernels use.

    At first it is OPSREG_NUM_THREADS, or else OMP_NUM_THREADS, or else the number of CPUs that the
    process may use, within a container's quota.
    """
    return current.count or count
