"""Arrays that stay on a GPU between calls, and so may be read on any stream.

CuPy orders an array's contents, and the reuse of its memory, only on the stream that made it.
"""

import weakref
from functools import cache
from typing import Any

from opsreg.core.dtypes import Array
from opsreg.core.kernel import require_cupy
from opsreg.core.weights import declare_weight

MOST_RETIRED, MOST_RETIRED_BYTES = 256, 2**20
"""Small blocks are given back in batches, since that waits for the device."""

_kept: set[int] = set()
_retired: list[Any] = []


@cache
def _upload_stream(device: int) -> Any:
    return require_cupy().cuda.Stream(non_blocking=True)


def resident(array: Array) -> Array:
    """A copy on the current device. It waits for the upload alone, not for the caller's work."""
    cupy = require_cupy()
    with _upload_stream(cupy.cuda.runtime.getDevice()):
        copy = kept(cupy.asarray(array))
    declare_weight(copy)
    return copy


def kept(array: Array) -> Array:
    """A new array, once the current stream has written it. Its memory outlasts its readers."""
    require_cupy().cuda.get_current_stream().synchronize()
    _kept.add(id(array.data.mem))
    weakref.finalize(array, _retire, array.data.mem).atexit = False
    return array


def is_kept(array: Array) -> bool:
    return id(array.data.mem) in _kept


def _retire(memory: Any) -> None:
    _kept.discard(id(memory))
    _retired.append(memory)
    if len(_retired) >= MOST_RETIRED or memory.size >= MOST_RETIRED_BYTES:
        batch, _retired[:] = _retired[:], []
        for device in {each.device_id for each in batch}:
            require_cupy().cuda.Device(device).synchronize()
