"""Turns what callers pass into NumPy or CuPy arrays, and finds their device."""

import math
import reprlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opsreg.core.dtypes import FLOATS, INTEGERS, REALS, Array, DType, as_dtype, as_dtypes
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.kernel import CPU, Device
from opsreg.core.opdef import Input, OpDef
from opsreg.core.spec import TensorSpec, shared_spec
from opsreg.dispatch.dlpack import from_dlpack

_HOLDERS = {bool: as_dtypes("bool"), int: REALS, float: FLOATS}
"""The dtypes that each kind of Python scalar can take."""


def is_cupy(value: Any) -> bool:
    cupy = sys.modules.get("cupy")  # no CuPy array exists before someone has imported it
    return cupy is not None and isinstance(value, cupy.ndarray)


def is_dask(value: Any) -> bool:
    dask_array = sys.modules.get("dask.array")
    return dask_array is not None and isinstance(value, dask_array.Array)


def _holds_dask(value: Any) -> bool:
    return any(map(_holds_dask, value)) if isinstance(value, list | tuple) else is_dask(value)


def dask_spec(array: Any) -> TensorSpec:
    """Dask gives an unknown size as NaN."""
    return TensorSpec([None if math.isnan(size) else size for size in array.shape], array.dtype)


def device_of(array: Array) -> Device:
    return Device("cuda", array.device.id) if is_cupy(array) else CPU


def common_device(op: str, arrays: Iterable[tuple[str, Array]]) -> Device:
    """The one device that all these named arrays are on."""
    placed = [(name, device_of(array)) for name, array in arrays]
    if len({device for _, device in placed}) > 1:
        places = ", ".join(f"{name} on {device}" for name, device in placed)
        message = f"{op}: expected all arrays on one device, got {places} [device]"
        raise OpError(message, op=op, constraint="device")
    return placed[0][1] if placed else CPU


def view_of(name: str, value: Any) -> Array | None:
    """The array that shares `value`'s memory, or None if `value` is not an array of any library."""
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
            raise Mismatch(name, "an array without a mask", "a masked array")
        return np.asarray(value)
    if is_cupy(value):
        return value
    if "dask.array" in sys.modules and _holds_dask(value):  # NumPy would compute and gather it
        raise Mismatch(name, "an array in memory", "a Dask array: call .compute() on it first")
    return from_dlpack(name, value) if hasattr(value, "__dlpack__") else None


def as_array(part: Input, value: Any) -> Array:
    """`value` as an array in native byte order, copied only if it has to be."""
    array: Array = view_of(part.name, value)
    if array is None:
        array = _converted(part, value)
    if array.dtype.kind in "UT" and "object" in part.dtypes:
        return array.astype(object)
    if part.host and is_cupy(array):
        return array.get()
    return in_native_order(array)


def _converted(part: Input, value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Mismatch(part.name, "an array", f"{type(value).__name__}: {error}") from None
    if array.dtype.kind == "U" and "object" in part.dtypes:
        array = np.array(value, object)  # NumPy's own strings drop trailing NULs and take numbers
    if array.dtype.kind == "O" and not all(isinstance(item, str) for item in array.flat):
        raise Mismatch(part.name, "an array of numbers or of strings", reprlib.repr(value))
    return array if hasattr(value, "dtype") else _with_allowed_dtype(part, array)


def in_native_order(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _with_allowed_dtype(part: Input, array: Array) -> Array:
    """Python's numbers have no dtype of their own, so [-1, 2] will do for a float input."""
    if array.dtype in part.dtypes:
        return array
    for name in ("int64", "float64", "float32", *part.dtypes.names):
        if name in part.dtypes and _can_hold(name, array):
            with np.errstate(over="ignore"):
                return array.astype(as_dtype(name))
    return array


def _can_hold(name: str, array: Array) -> bool:
    if array.size == 0:
        return True
    if name in INTEGERS and array.dtype in INTEGERS:
        return bool(np.iinfo(name).min <= array.min() and array.max() <= np.iinfo(name).max)
    return name in FLOATS and array.dtype in REALS


def as_arrays(op: OpDef, values: Sequence[Any]) -> tuple[list[Array], Device]:
    """The arranged inputs as arrays, and the device that they are on."""
    present = (x for x in values if x is not None)
    if all(type(x) is np.ndarray and x.dtype.isnative and x.dtype.kind in "biuf" for x in present):
        return list(values), CPU
    return _as_operands(op, values, as_array)


def as_specs(op: OpDef, values: Sequence[Any]) -> list[TensorSpec | None]:
    """The specs of arranged inputs, of which any may be a spec already."""

    def convert(part: Input, value: Any) -> Array | TensorSpec:
        if is_dask(value):
            return dask_spec(value)
        return value if isinstance(value, TensorSpec) else as_array(part, value)

    operands, _ = _as_operands(op, values, convert)
    return [
        operand if isinstance(operand, TensorSpec) else spec_of(part, operand)
        for part, operand in zip(op.input_slots(len(values)), operands, strict=True)
    ]


def _as_operands(
    op: OpDef, values: Sequence[Any], convert: Callable[[Input, Any], Any]
) -> tuple[list[Any], Device]:
    slots, arrays = op.input_slots(len(values)), list(values)
    scalars, dtypes, placed = [], [], []
    try:
        for index, (part, value) in enumerate(zip(slots, values, strict=True)):
            if type(value) in _HOLDERS and not part.host:
                scalars.append(index)
            elif value is not None:
                arrays[index] = array = convert(part, value)
                if not part.host:
                    dtypes.append(array.dtype)
                    placed += [] if type(array) is TensorSpec else [(part.name, array)]
        device = common_device(op.name, placed)
        for index in scalars:
            arrays[index] = _scalar_array(slots[index], values[index], dtypes, device)
    except Mismatch as mismatch:
        raise mismatch.within(op.name, "array") from None
    return arrays, device


def _scalar_array(part: Input, value: float, beside: Sequence[DType], device: Device) -> Array:
    """As in NumPy, a Python scalar takes the dtype of the arrays beside it if that can hold it."""
    holders = _HOLDERS[type(value)]
    dtype = next((each for each in beside if each in holders and each in part.dtypes), None)
    try:
        with np.errstate(all="ignore"):
            array = as_array(part, value) if dtype is None else np.asarray(value, dtype)
    except (OverflowError, TypeError):
        raise Mismatch(part.name, f"a number that fits {dtype}", reprlib.repr(value)) from None
    if device == CPU or array.dtype not in part.dtypes:
        return array
    with device.xp.cuda.Device(device.index):
        return device.xp.full((), array[()], array.dtype)


def spec_of(part: Input, array: Array | None) -> TensorSpec | None:
    if array is None:
        return None
    if part.host:
        return TensorSpec(array.shape, array.dtype, value=array.copy())
    return array if type(array) is TensorSpec else shared_spec(array.shape, array.dtype)
