"""Tensors as arrays and arrays as tensors, over the same memory."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from opsreg.core.buffers import Buffers
from opsreg.core.dtypes import NARROW_FLOATS, Array, DType, as_dtype, name_of
from opsreg.core.errors import Mismatch
from opsreg.core.kernel import require_cupy

_FLOAT8S = [getattr(torch, name) for name in NARROW_FLOATS.names if name.startswith("float8")]
_STAND_INS = {torch.bfloat16: torch.int16, **dict.fromkeys(_FLOAT8S, torch.uint8)}
"""The two libraries exchange these dtypes only as integers of the same size."""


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
    """PyTorch's memory, for a kernel to write. No other can be resized once it is a tensor's."""

    def __init__(self, size: int) -> None:
        self.size, self.storage = size, torch.UntypedStorage(size, device="cpu")
        data = (self.storage.data_ptr(), False)
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data}

    def array(self, shape: Sequence[int], dtype: DType) -> Array:
        return np.ndarray(shape, dtype, np.asarray(self))


class TensorBuffers(Buffers):
    """Has kernels put their large results where `as_tensor` need not copy them."""

    def take(self, size: int) -> Any:
        return _Block(size)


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
    if not (isinstance(block, _Block) and block.size == array.nbytes and array.flags.c_contiguous):
        if array.flags.carray and dtype not in _STAND_INS:
            return torch.from_numpy(array).clone(memory_format=torch.contiguous_format)
        block = _Block(array.nbytes)
        block.array(array.shape, array.dtype)[...] = array
    return torch.empty(0, dtype=dtype, device="cpu").set_(block.storage, 0, array.shape)
