"""Tensors as arrays and arrays as tensors, over the same memory."""

import ctypes
import math
import mmap
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from opsreg.core.buffers import SMALLEST_BYTES, Buffers
from opsreg.core.dtypes import NARROW_FLOATS, NUMBERS, Array, DType, as_dtype, name_of
from opsreg.core.errors import Mismatch
from opsreg.core.kernel import require_cupy

_FLOAT8S = [getattr(torch, name) for name in NARROW_FLOATS.names if name.startswith("float8")]
_STAND_INS = {torch.bfloat16: torch.int16, **dict.fromkeys(_FLOAT8S, torch.uint8)}
"""The two libraries exchange these dtypes only as integers of the same size."""
HUGE_BYTES = 2**25
"""So much is always newly mapped. In huge pages, its first touch costs a fraction of the time."""
_advise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


@cache
def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def torch_dtype(dtype: DType) -> Any:
    found = getattr(torch, name := name_of(dtype), None)
    if found not in _STAND_INS and (dtype.hasobject or dtype.type.__module__ != "numpy"):
        raise Mismatch("output", "a dtype that PyTorch has", name)
    return found


class _Exported:
    """Offers a tensor by DLPack's quickest route. `Tensor.numpy` would forbid resizing it."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: Any) -> Any:
        return torch.utils.dlpack.to_dlpack(self._tensor)


def as_array(name: str, tensor: Any) -> Array:
    if (stand_in := _STAND_INS.get(tensor.dtype)) is not None:
        bits = as_array(name, tensor.detach().view(stand_in))
        return bits.view(as_dtype(dtype_name(tensor.dtype)))
    if tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda):
        actual = f"a {dtype_name(tensor.layout)} one on {tensor.device}"
        raise Mismatch(name, "a strided tensor on the CPU or a CUDA device", actual)
    if tensor.is_cpu:
        return np.from_dlpack(_Exported(tensor))
    return require_cupy().from_dlpack(tensor.detach())


class _Block:
    """A tensor for a kernel to write. No other memory can be resized once it is a tensor's."""

    def __init__(self, shape: Sequence[int], dtype: DType) -> None:
        self.tensor = torch.empty(shape, dtype=torch_dtype(dtype), device="cpu")
        size, data = self.tensor.nbytes, (self.tensor.data_ptr(), False)
        if size >= HUGE_BYTES and _advise:
            _advise(
                ctypes.c_void_p(data[0] & -mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE
            )
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data}

    def array(self, shape: Sequence[int], dtype: DType) -> Array:
        return np.ndarray(shape, dtype, np.asarray(self))


class TensorBuffers(Buffers):
    """Has kernels put their large results where `as_tensor` need not copy them."""

    keeps_blocks = False

    def empty(self, shape: Sequence[int], dtype: DType) -> Array:
        if math.prod(shape) * dtype.itemsize < SMALLEST_BYTES or dtype not in NUMBERS:
            return np.empty(shape, dtype)
        return _Block(shape, dtype).array(shape, dtype)


def as_tensor(array: Array) -> Any:
    """A dense tensor in PyTorch's own memory, as the fake kernel promises."""
    dtype = torch_dtype(array.dtype)
    if not isinstance(array, np.ndarray):
        tensor = torch.empty(array.shape, dtype=dtype, device=f"cuda:{array.device.id}")
        as_array("output", tensor)[...] = array
        return tensor
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    block: Any = array
    while isinstance(block, np.ndarray):
        block = block.base
    if type(block) is _Block and array.flags.c_contiguous:
        tensor = block.tensor
        if tensor.dtype is dtype and tensor.nbytes == array.nbytes:
            return tensor if tensor.shape == array.shape else tensor.resize_(array.shape)
    if array.flags.carray and dtype not in _STAND_INS:
        return torch.from_numpy(array).clone(memory_format=torch.contiguous_format)
    block = _Block(array.shape, array.dtype)
    block.array(array.shape, array.dtype)[...] = array
    return block.tensor
