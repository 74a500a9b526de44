"""Makes kernels run where PyTorch's own do: on its stream, or on its threads."""

import ctypes
import os
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

import torch

from opsreg.core import threads
from opsreg.core.kernel import require_cupy

T = TypeVar("T")

_PROCESS = os.getpid()
"""A forked child would wait for ever for OpenMP threads that only its parent has."""


def beside(tensors: Sequence[Any], run: Callable[..., T], *arguments: Any) -> T:
    if devices := [each.device for each in tensors if each.is_cuda]:
        cuda, device = require_cupy().cuda, devices[0]
        with (
            torch.cuda.device(device),
            cuda.Device(device.index),
            cuda.Stream.from_external(torch.cuda.current_stream(device)),
        ):
            return run(*arguments)
    size, context = torch.get_num_threads(), copy_context()
    if size > 1 and os.getpid() == _PROCESS and (addresses := _openmp()):
        context.run(threads.team.set, threads.Team(size, *addresses))
    return context.run(run, *arguments)


@cache
def _openmp() -> tuple[int, ...]:
    """The addresses that a `Team` needs, or none if this build of PyTorch has no such OpenMP."""
    library = ctypes.CDLL(torch._C.__file__)  # the search takes in the libraries that it needs
    names = "GOMP_parallel", "omp_get_thread_num"
    if not all(hasattr(library, name) for name in names):
        return ()
    return tuple(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in names)
