"""Other libraries' arrays, viewed without a copy."""

import ctypes
import sys
import weakref
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array, as_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.kernel import require_cupy

# Figures from dlpack.h.
_CUDA_DEVICE_TYPES = (2, 13)
_UINT_CODE, _BFLOAT_CODE = 1, 4
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _BfloatAsBits:
    """Exports a bfloat16 array as uint16, since NumPy refuses DLPack's bfloat16."""

    def __init__(self, array: Any) -> None:
        self.__dlpack_device__ = array.__dlpack_device__
        self._array = array
        self.was_bfloat = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name]
        code = ctypes.c_uint8.from_address(address)
        if code.value == _BFLOAT_CODE:
            code.value, self.was_bfloat = _UINT_CODE, True
        return capsule


def from_dlpack(name: str, value: Any) -> Array:
    if getattr(value, "is_neg", bool)():  # PyTorch would export the values with the wrong sign
        expected = "a tensor that is not lazily negated (call resolve_neg)"
        raise Mismatch(name, expected, "one that is")
    if getattr(value, "requires_grad", False):
        actual = "one that does: to train through the op, call opsreg.torch.function(op)"
        raise Mismatch(name, "a tensor that requires no gradient", actual)
    try:
        device_type, index = value.__dlpack_device__()
        if device_type in _CUDA_DEVICE_TYPES:
            cupy = require_cupy()
            with cupy.cuda.Device(index):
                view = cupy.from_dlpack(value)  # which makes our stream wait for theirs
            if streams := _other_stream(value):
                # Once the call lets the view go, PyTorch may overwrite the tensor, or free it.
                weakref.finalize(view, _wait_for, *streams).atexit = False
            return view
        exporter = _BfloatAsBits(value)
        array = np.from_dlpack(exporter)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        actual = f"{type(value).__name__}: {error}"
        raise Mismatch(name, "an array that DLPack can share", actual) from None
    return array.view(as_dtype("bfloat16")) if exporter.was_bfloat else array


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")  # no tensor exists before someone has imported it
    return torch is not None and isinstance(value, torch.Tensor)


def _other_stream(value: Any) -> tuple[int, Any, Any] | None:
    """A CUDA tensor's device, with PyTorch's current stream and CuPy's, if those differ."""
    if not (_is_tensor(value) and value.is_cuda):
        return None
    theirs = sys.modules["torch"].cuda.current_stream(value.device)
    ours = require_cupy().cuda.get_current_stream(value.device.index)
    return None if theirs.cuda_stream == ours.ptr else (value.device.index, theirs, ours)


def _wait_for(device: int, theirs: Any, ours: Any) -> None:
    cuda = require_cupy().cuda
    with cuda.Device(device):
        cuda.Stream.from_external(theirs).wait_event(ours.record())


def announce_write(value: Any) -> None:
    """Tell PyTorch that one of its tensors was written to, which DLPack has no way to say."""
    if _is_tensor(value):
        # A backward pass that saved the old contents must fail, and not use the new ones.
        sys.modules["torch"].autograd.graph.increment_version(value)
    if streams := _other_stream(value):  # an error's traceback may keep the view alive
        _wait_for(*streams)
