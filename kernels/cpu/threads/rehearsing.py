"""Runs kernels' runners on placeholders, only to learn what compiled code they need."""

import contextlib
import math
import mmap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opsreg.core import buffers
from opsreg.core.dtypes import DType
from opsreg.core.locks import importing
from opsreg.core.spec import TensorSpec
from opsreg.core.weights import is_weight

from ..jit.compiler import MachineCode, misses
from .placeholders import Buffer, Placeholder
from .pool import Job

SHAPE_ELEMENTS = 64
"""An array this small may hold sizes that later steps need, so it stays real."""


class Rehearsal(buffers.Buffers):
    is_recorder = True

    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[MachineCode] = []
        """Those of the last runner."""
        self._misses = misses.count

    def has_missed(self) -> bool:
        """Whether the disk cache has lacked a kernel, since the last `compile`."""
        return bool(self._misses != misses.count)

    def compile(self, kernels: Iterable[MachineCode]) -> None:
        with importing():
            from ..jit.workers import compile_all  # a warm start has no use for subprocess
        compile_all(kernels)
        self._misses = misses.count

    def results(self, runner: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> Any:
        """None if it does more than launch jobs, or gives arrays that those should have filled."""
        self.kernels = []
        with contextlib.suppress(Exception):  # a true error will come again when it runs on arrays
            results = buffers.using(self, runner, [*map(_emptied, inputs)], None)
            if not self.kernels or all(type(y) is Placeholder for y in results):
                return results
        return None

    def guess(self, spec: Any) -> Placeholder | None:
        is_known = isinstance(spec, TensorSpec) and spec.size and not spec.dtype.hasobject
        return self.empty(spec.shape, spec.dtype) if is_known else None

    def empty(self, shape: Sequence[int], dtype: DType) -> Placeholder:
        size = math.prod(shape) * dtype.itemsize + 1  # mapped and never written, it takes no pages
        like = np.ndarray(shape, dtype, mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        return Placeholder(Buffer(like), like)

    def note(self, job: Job, arrays: Sequence[Any]) -> bool:
        if is_noted := Placeholder in map(type, arrays):
            self.kernels.append(job.kernel)
        return is_noted

    def expect(self, flag: Placeholder, value: bool) -> None:
        """No flag ends a rehearsal."""


def _emptied(x: Any) -> Any:
    is_data = type(x) is np.ndarray and x.size > SHAPE_ELEMENTS and not is_weight(x)
    return Placeholder(Buffer(x), x) if is_data and not x.dtype.hasobject else x
