"""Stands in for CuPy's binding of cuBLAS's typed products, and refuses what cuBLAS refuses.

The rules are those of NVIDIA's manual for cublasGemmEx and cublasGemmStridedBatchedEx. int8 is held
to those of the tensor-core kernels too, since some GPUs have no others. Where cuBLAS would silently
lose digits or touch memory that is not the matrices', this raises.
"""

import ctypes
import itertools
import operator

import ml_dtypes
import numpy as np

from . import memory
from .state import STATE

TYPES = {0: "float32", 1: "float64", 2: "float16", 3: "int8", 10: "int32", 14: ml_dtypes.bfloat16}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32I = 68, 70, 72
COMBINATIONS = {
    COMPUTE_32F: ("float32", {(0, 0), (2, 2), (2, 0), (14, 14), (14, 0), (3, 0)}),
    COMPUTE_64F: ("float64", {(1, 1)}),
    COMPUTE_32I: ("int32", {(3, 10)}),
}
"""For each compute type, the dtype of alpha and beta, and the types of (A and B, C)."""
TF32_TENSOR_OP_MATH, DISALLOW_REDUCED_PRECISION_REDUCTION = 3, 16

FACTORS = []
"""The name of the factors' dtype, for each product so far."""

_handles = {}
_numbers = itertools.count(1)


class CUBLASError(RuntimeError):
    pass


def _require(condition, status, reason):
    if not condition:
        raise CUBLASError(f"CUBLAS_STATUS_{status}: {reason}")


def create():
    _handles[handle := next(_numbers)] = {"device": STATE.device, "mode": 0}
    return handle


def destroy(handle):
    del _handles[handle]


def setMathMode(handle, mode):
    _handles[handle]["mode"] = mode


def gemmEx(handle, ta, tb, m, n, k, alpha, a, at, lda, b, bt, ldb, beta, c, ct, ldc, compute, algo):
    factors = a, at, lda, 0, b, bt, ldb, 0
    gemmStridedBatchedEx(
        handle, ta, tb, m, n, k, alpha, *factors, beta, c, ct, ldc, 0, 1, compute, algo
    )


def gemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, *rest):
    import cupy

    STATE.note("launch")
    if not STATE.runs_kernels:
        STATE.launches.append(("cuBLAS", STATE.device, 0))
        return
    a, b, beta, c, (count, compute, algorithm) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    if any(not -(2**31) <= operator.index(x) < 2**31 for x in (m, n, k, a[2], b[2], c[2], count)):
        raise OverflowError("value too large to convert to int")
    _require(handle in _handles, "NOT_INITIALIZED", "no such handle")
    _require(_handles[handle]["device"] == STATE.device, "EXECUTION_FAILED", "another device's")
    _require(min(m, n, k, count) >= 0, "INVALID_VALUE", "a negative size")
    _require({transa, transb} <= {0, 1, 2}, "INVALID_VALUE", "no such operation")
    _require(algorithm in (-1, 99), "NOT_SUPPORTED", "no such algorithm")
    scale, allowed = COMBINATIONS.get(compute, (None, ()))
    _require(a[1] == b[1] and (a[1], c[1]) in allowed, "NOT_SUPPORTED", "these types")
    _require_full_precision(_handles[handle]["mode"], a[1], c[1])
    if compute == COMPUTE_32I:
        words = [m, k, *(x[at] for x in (a, b) for at in (0, 2, 3)), c[2]]
        _require(not any(x % 4 for x in words), "NOT_SUPPORTED", "int8 in multiples of 4")
        _require(transa and not transb, "NOT_SUPPORTED", "int8 with A alone transposed")
    left = _stack(*a, count, k, m).mT if transa else _stack(*a, count, m, k)
    right = _stack(*b, count, n, k).mT if transb else _stack(*b, count, k, n)
    out = _stack(*c, count, m, n)
    _require(not _overlaps_itself(c[2], c[3], count, m, n), "UNDEFINED", "the Cs overlap")
    for factor in (left, right):
        _require(not np.shares_memory(factor, out), "UNDEFINED", "C overlaps a factor")
    STATE.launches.append(("cuBLAS", STATE.device, cupy.cuda.get_current_stream().ptr))
    FACTORS.append(left.dtype.name)
    STATE.stand_ins.add("cuBLAS")
    alpha, beta = (_host_scalar(address, scale) for address in (alpha, beta))
    with np.errstate(all="ignore"):
        # With a factor of 0, what it multiplies is not read.
        sums = alpha * (left.astype(scale) @ right.astype(scale)) if alpha else 0
        out[...] = sums + beta * out.astype(scale) if beta else sums


def _require_full_precision(mode, factors, result):
    _require(factors != 0 or mode & 15 != TF32_TENSOR_OP_MATH, "INEXACT", "float32 as TF32")
    is_safe = result not in (2, 14) or mode & DISALLOW_REDUCED_PRECISION_REDUCTION
    _require(is_safe, "INEXACT", "partial sums may be added in 16 bits")


def _host_scalar(address, dtype):
    _require(not memory.holds(address, 1), "INVALID_VALUE", "alpha or beta is on the device")
    return np.frombuffer(ctypes.string_at(address, np.dtype(dtype).itemsize), dtype)[0]


def _stack(address, code, leading, stride, count, rows, columns):
    """Matrices that lie column by column."""
    dtype = np.dtype(TYPES[code])
    _require(leading >= max(1, rows), "INVALID_VALUE", "a leading dimension is too small")
    _require(stride >= 0, "INVALID_VALUE", "a negative stride")
    _require(address % dtype.itemsize == 0, "EXECUTION_FAILED", "a misaligned address")
    if not count * rows * columns:
        return np.empty((count, rows, columns), dtype)
    size = ((count - 1) * stride + (columns - 1) * leading + rows) * dtype.itemsize
    _require(memory.holds(address, size), "EXECUTION_FAILED", "an illegal address")
    strides = [step * dtype.itemsize for step in (stride, 1, leading)]
    buffer = (ctypes.c_char * size).from_address(address)
    return np.ndarray((count, rows, columns), dtype, buffer, strides=strides)


def _overlaps_itself(leading, stride, count, rows, columns):
    starts = np.add.outer(np.arange(count) * stride, np.arange(columns) * leading)
    return (np.diff(np.sort(starts, axis=None)) < rows).any()
