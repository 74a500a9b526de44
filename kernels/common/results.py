"""For kernels that write their result in C order."""

from opsreg.core import buffers
from opsreg.core.dtypes import Array, DType


def c_ordered(out: Array | None, shape: tuple[int, ...], dtype: DType) -> Array:
    """`out` if a kernel can write straight into it, else a new array."""
    return out if out is not None and out.flags.c_contiguous else buffers.empty(shape, dtype)


def copied_into(result: Array, out: Array | None) -> Array:
    if out is None or out is result:
        return result
    out[...] = result
    return out
