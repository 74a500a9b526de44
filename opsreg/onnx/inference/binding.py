"""Arrays that stay where they are between runs: `OrtValue` and `IOBinding`."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opsreg.core.dtypes import Array, DType, as_dtype
from opsreg.core.errors import Mismatch
from opsreg.core.kernel import CPU, Device
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.arrays import device_of, is_cupy
from opsreg.graph.runtime.placement import moved
from opsreg.graph.runtime.session import parsed_device
from opsreg.onnx.inference.descriptions import TypeHelper, type_name
from opsreg.onnx.tensors import dtype_of, type_of_spec


def _device(device_type: str, device_id: int) -> Device:
    return parsed_device("cpu" if device_type == "cpu" else f"{device_type}:{max(device_id, 0)}")


def _dtype(element_type: Any) -> DType:
    return dtype_of(element_type) if isinstance(element_type, int) else as_dtype(element_type)


def _array_at(address: int | None, shape: Sequence[int], dtype: DType, device: Device) -> Array:
    """A view of memory that the caller owns and keeps alive."""
    if dtype.hasobject or min(shape, default=0) < 0:
        raise Mismatch("buffer", "numbers, and sizes of 0 or more", f"{dtype} of shape {shape}")
    if not (size := math.prod(map(int, shape)) * dtype.itemsize):
        return moved(np.empty(shape, dtype), device)
    if not isinstance(address, int | np.integer) or address <= 0:
        raise Mismatch("buffer_ptr", "an address", repr(address))
    if device == CPU:
        buffer = memoryview((ctypes.c_char * size).from_address(int(address)))
        return np.ndarray(shape, dtype, buffer)
    cuda = device.xp.cuda
    memory = cuda.UnownedMemory(int(address), size, None, device.index)
    return device.xp.ndarray(tuple(shape), dtype, cuda.MemoryPointer(memory, 0))


class OrtValue:
    """Holds a NumPy or a CuPy array, which it shares with whoever gave it."""

    def __init__(self, array: Array) -> None:
        self.array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        return cls(moved(np.asarray(numpy_obj, order="C"), _device(device_type, device_id)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        zeros = np.zeros(shape, _dtype(element_type))
        return cls.ortvalue_from_numpy(zeros, device_type, device_id)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def data_ptr(self) -> int:
        return int(self.array.data.ptr if is_cupy(self.array) else self.array.ctypes.data)

    def element_type(self) -> int:
        return TypeHelper.ort_type_to_onnx_type(self.data_type())

    def numpy(self) -> Array:
        return moved(self.array, CPU)

    def shape(self) -> list[int]:
        return list(self.array.shape)

    def data_type(self) -> str:
        return type_name(type_of_spec(TensorSpec((), self.array.dtype)))

    def device_name(self) -> str:
        return "cuda" if is_cupy(self.array) else "cpu"

    def is_tensor(self) -> bool:
        return hasattr(self.array, "shape")

    def update_inplace(self, data: Array) -> None:
        data = data.array if isinstance(data, OrtValue) else data
        if (data.shape, data.dtype) != (self.array.shape, self.array.dtype):
            expected = f"{self.array.dtype} of shape {self.array.shape}"
            raise Mismatch("data", expected, f"{data.dtype} of shape {data.shape}")
        self.array[...] = moved(data, device_of(self.array))


class IOBinding:
    """The feeds and the outputs of `run_with_iobinding`."""

    def __init__(self, session: object = None) -> None:
        self.inputs: dict[str, OrtValue] = {}
        self.places: dict[str, OrtValue | Device] = {}
        """For each output, a value to fill or the device for a new one."""
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.inputs[name] = OrtValue(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = _device(device_type, device_id)
        self.inputs[name] = OrtValue(_array_at(buffer_ptr, shape, _dtype(element_type), device))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        device = _device(device_type, device_id)
        if buffer_ptr is None:
            self.places[name] = device
        elif element_type is None or shape is None:
            raise Mismatch("buffer_ptr", "an element_type and a shape with an address", None)
        else:
            self.places[name] = OrtValue(_array_at(buffer_ptr, shape, _dtype(element_type), device))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.places[name] = ortvalue

    def deliver(self, results: Sequence[Any]) -> None:
        self._results = []
        for place, result in zip(self.places.values(), results, strict=True):
            if isinstance(place, OrtValue):
                place.update_inplace(result)
            self._results.append(
                place if isinstance(place, OrtValue) else OrtValue(moved(result, place))
            )

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self._results]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.places.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Copies and kernels share one stream, so they are in order already."""

    synchronize_outputs = synchronize_inputs
