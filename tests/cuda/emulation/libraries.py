"""NumPy in the place of NVIDIA's precompiled libraries, working on the emulated memory.

Their device code cannot run on the host. With a stand-in, opsreg's code around such a call runs.
The call itself is not verified: its rounding here is NumPy's.
"""

import ctypes
import sys
from functools import partial
from types import ModuleType

import numpy as np
import scipy.linalg

from . import cublas
from .state import STATE, NotModelled


def install(cupy):
    sys.modules["cupy_backends.cuda.libs"].cublas = cublas
    sys.modules["cupy_backends.cuda.libs.cublas"] = cublas
    for name, function in {"sort": _sort, "argsort": _argsort, "lexsort": _lexsort}.items():
        setattr(cupy.cuda.thrust, name, function)
    for name in ("matmul", "dot", "tensordot"):
        setattr(cupy, name, _stand_in("cuBLAS", getattr(np, name)))
    cupy.ndarray.__matmul__, cupy.ndarray.dot = cupy.matmul, cupy.dot
    for name in ("cholesky", "det", "eigh", "inv", "lstsq", "qr", "slogdet", "solve", "svd"):
        setattr(cupy.linalg, name, _stand_in("cuSOLVER", getattr(np.linalg, name)))
    # The real module cannot even be imported without cuBLAS.
    module = sys.modules["cupyx.scipy.linalg"] = ModuleType("cupyx.scipy.linalg")
    for name, library in {"solve_triangular": "cuBLAS", "lu_factor": "cuSOLVER"}.items():
        unchecked = partial(getattr(scipy.linalg, name), check_finite=False)
        setattr(module, name, _stand_in(library, unchecked))
    for name in ("fft", "ifft", "rfft", "irfft"):
        setattr(cupy.fft, name, _stand_in("cuFFT", getattr(np.fft, name)))
    for name in ("default_rng", "RandomState", "XORWOW", "MRG32k3a", "Philox4x3210"):
        setattr(cupy.random, name, _refuse_random_numbers)


def _refuse_random_numbers(*args, **kwargs):
    """cuRAND would leave its output untouched, and NumPy's numbers would not be its."""
    raise NotModelled("random numbers")


def _record(library):
    import cupy

    STATE.launches.append((library, STATE.device, cupy.cuda.get_current_stream().ptr))
    STATE.stand_ins.add(library)
    STATE.note("launch")


def _at(address, dtype, shape):
    """The array in C order that starts at an address."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address))


def _on_host(value):
    """A view of a CuPy array's memory, which does not count as a download."""
    import cupy

    if isinstance(value, np.ndarray):
        raise TypeError("a library call on the GPU was given a NumPy array")
    if not isinstance(value, cupy.ndarray):
        return value
    if not value.size:
        return np.empty(value.shape, value.dtype)
    if value.device.id != STATE.device:
        raise ValueError(f"an array on device {value.device.id} was used on {STATE.device}")
    if value.dtype.name == "bfloat16":
        raise NotModelled("bfloat16 in a library call")
    first = _at(value.data.ptr, value.dtype, (1,))
    return np.lib.stride_tricks.as_strided(first, value.shape, value.strides)


def _on_device(result):
    import cupy

    if isinstance(result, tuple):
        return tuple(map(_on_device, result))
    array = cupy.empty(np.shape(result), np.asarray(result).dtype)
    _on_host(array)[...] = result
    return array


def _stand_in(library, function):
    def call(*args, out=None, **options):
        _record(library)
        with np.errstate(all="ignore"):
            if out is None:
                return _on_device(function(*map(_on_host, args), **options))
            function(*map(_on_host, args), out=_on_host(out), **options)
        return out

    return call


# CuPy's own code arranges the data, and hands Thrust addresses to sort along the last axis.


def _sort(dtype, data, _keys, shape):
    _record("Thrust")
    _at(data, dtype, shape).sort(kind="stable")


def _argsort(dtype, indices, data, _keys, shape):
    _record("Thrust")
    _at(indices, np.intp, shape)[...] = _at(data, dtype, shape).argsort(kind="stable")


def _lexsort(dtype, indices, keys, rows, length):
    _record("Thrust")
    _at(indices, np.intp, (length,))[...] = np.lexsort(_at(keys, dtype, (rows, length)))
