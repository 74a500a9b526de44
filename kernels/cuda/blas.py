"""Matrix products on cuBLAS, which reads transposed, strided and broadcast views in place."""

import itertools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import cupy
import numpy as np
from cupy_backends.cuda.libs import cublas

from opsreg.core.dtypes import Array, DType, compute_dtype, name_of

from ..common.layout import broadcast_strides

LARGEST = 2**31 - 1
"""Sizes and leading dimensions are C ints."""
MOST_CALLS = 3
"""With more for one product, it is quicker to copy the factors so that one call does."""

# cudaDataType, cublasComputeType_t, cublasMath_t and cublasGemmAlgo_t. No compute type allows TF32.
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "int8": 3, "int32": 10, "bfloat16": 14}
_COMPUTE_TYPES = {"float32": 68, "float64": 70, "int32": 72}
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_ANY_ALGORITHM = -1


class _Handles(threading.local):
    """One for each thread and device. CuPy's own may be in any mode that a user has set."""

    def __init__(self) -> None:
        self._by_device: dict[int, int] = {}

    def current(self) -> int:
        device = cupy.cuda.runtime.getDevice()
        if device not in self._by_device:
            handle = self._by_device[device] = cublas.create()
            cublas.setMathMode(handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
            weakref.finalize(threading.current_thread(), cublas.destroy, handle).atexit = False
        return self._by_device[device]


_handles = _Handles()


class _Axis(NamedTuple):
    """A size, and the step along it in each of a, b and out, in elements."""

    size: int
    steps: tuple[int, ...]

    def joined(self, outer: "_Axis") -> "_Axis | None":
        """Both as one axis, if `outer` goes on where this one ends."""
        if self.size == 1:
            return outer
        is_even = outer.steps == tuple(step * self.size for step in self.steps)
        size = self.size * outer.size
        return _Axis(size, self.steps) if is_even and size <= LARGEST else None


def _storage(rows: _Axis, columns: _Axis, operand: int) -> tuple[bool, int] | None:
    """Whether a matrix lies column by column, and its leading dimension. None if it has none."""
    for by_column, outer, inner in ((False, rows, columns), (True, columns, rows)):
        leading = outer.steps[operand] if outer.size > 1 else inner.size
        if (inner.size == 1 or inner.steps[operand] == 1) and inner.size <= leading <= LARGEST:
            return by_column, leading
    return None


_View: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], DType]
"""The shape, strides and dtype of a, b or out."""


class _Plan(NamedTuple):
    sizes: tuple[int, int, int]
    """m, n and k."""
    storages: tuple[Any, ...]
    batch: _Axis
    loops: list[_Axis]
    """The batch axes that one call cannot cover."""


def _plan(views: Sequence[_View]) -> _Plan:
    shape = views[2][0]
    a, b, c = (
        [stride // dtype.itemsize for stride in broadcast_strides(sizes, strides, len(shape))]
        for sizes, strides, dtype in views
    )
    m, n = _Axis(shape[-2], (a[-2], 0, c[-2])), _Axis(shape[-1], (0, b[-1], c[-1]))
    k = _Axis(views[0][0][-1], (a[-1], b[-2], 0))

    def storages(m: _Axis) -> tuple[Any, ...]:
        return _storage(m, k, 0), _storage(k, n, 1), _storage(m, n, 2)

    batches: list[_Axis] = []
    for at in reversed([at for at, size in enumerate(shape[:-2]) if size > 1]):
        axis = _Axis(shape[at], (a[at], b[at], c[at]))
        # Matrices that share b are one taller matrix, which is quicker than a stack.
        if not b[at] and (taller := m.joined(axis)) and all(storages(taller)):
            m = taller
        elif batches and (longer := batches[-1].joined(axis)):
            batches[-1] = longer
        else:
            batches.append(axis)
    *loops, batch = sorted(batches) or [_Axis(1, (0, 0, 0))]
    usable = [x if step >= 0 else None for x, step in zip(storages(m), batch.steps, strict=True)]
    return _Plan((m.size, n.size, k.size), tuple(usable), batch, loops)


def _dense(x: Array, batch: tuple[int, ...]) -> Array:
    """x for the whole batch, without gaps. A transposed one stays so, to be read in order."""
    x = cupy.broadcast_to(x, (*batch, *x.shape[-2:]))
    if x.strides[-2] == x.itemsize:
        return cupy.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2)
    return cupy.ascontiguousarray(x)


def gemm(a: Array, b: Array, out: Array, alpha: float = 1, beta: float = 0) -> None:
    """out = alpha * a @ b + beta * out, on the current stream. No size is 0, and batches broadcast.

    a and b have one dtype. out has that too, or that of the sums: float32 for 16-bit floats and
    int32 for int8. int8 must have dense rows in a and dense columns in b, and both of b's sizes
    must be multiples of 4.
    """
    views = (a.shape, a.strides, a.dtype), (b.shape, b.strides, b.dtype)
    _launcher((*views, (out.shape, out.strides, out.dtype)), alpha, beta)(a, b, out)


@lru_cache(maxsize=4096)
def _launcher(views: tuple[_View, ...], alpha: float, beta: float) -> Callable[..., None]:
    a, b, out = (shape for shape, _, _ in views)
    if max(*a, *out) > LARGEST:
        return partial(_in_halves, alpha, beta)
    plan = _plan(views)
    if not all(plan.storages):
        copies = [cupy.asarray if storage else cupy.ndarray.copy for storage in plan.storages]
        return partial(_on_copies, copies, alpha, beta)
    # Broadcast factors are repeated only if that takes about as much room as the operands.
    repeated = math.prod(out[:-2]) * a[-1] * sum(out[-2:])
    has_room = repeated <= 2 * sum(map(math.prod, (a, b, out)))
    if has_room and math.prod(axis.size for axis in plan.loops) > MOST_CALLS:
        return partial(_on_copies, [partial(_dense, batch=out[:-2])] * 3, alpha, beta)
    return _calls(plan, views[0][2], views[2][2], alpha, beta)


def _on_copies(copies: Sequence[Any], alpha: float, beta: float, *arrays: Array) -> None:
    a, b, out = (copy(x) for copy, x in zip(copies, arrays, strict=True))
    gemm(a, b, out, alpha, beta)
    if out.data.ptr != arrays[2].data.ptr:
        arrays[2][...] = out


def _in_halves(alpha: float, beta: float, a: Array, b: Array, out: Array) -> None:
    a, b = (cupy.broadcast_to(x, (*out.shape[:-2], *x.shape[-2:])) for x in (a, b))
    sizes = (*out.shape, a.shape[-1])
    longest = sizes.index(max(sizes))
    for half in (slice(max(sizes) // 2), slice(max(sizes) // 2, None)):
        *batch, m, n, k = (half if axis == longest else slice(None) for axis in range(len(sizes)))
        gemm(a[*batch, m, k], b[*batch, k, n], out[*batch, m, n], alpha, beta)
        beta = 1 if k is half else beta


def _calls(plan: _Plan, factors: DType, result: DType, *scalars: float) -> Callable[..., None]:
    """cuBLAS's matrices lie column by column. For an out that lies by rows, it is given b' a'."""
    (m, n, k), (by_column, _) = plan.sizes, plan.storages[2]
    order, sizes = ((0, 1, 2), (m, n, k)) if by_column else ((1, 0, 2), (n, m, k))
    flips = [int(plan.storages[at][0] != by_column) for at in order[:2]]
    dtypes, is_batched = (factors, factors, result), plan.batch.size > 1
    of_left, of_right, of_out = (
        (_TYPES[name_of(dtypes[at])], plan.storages[at][1], *[plan.batch.steps[at]] * is_batched)
        for at in order
    )
    held = np.array(scalars, compute_dtype(result))
    last = (*[plan.batch.size] * is_batched, _COMPUTE_TYPES[name_of(held.dtype)], _ANY_ALGORITHM)
    alpha = held.ctypes.data
    steps = [[axis.steps[at] * dtypes[at].itemsize for axis in plan.loops] for at in order]
    indices = itertools.product(*[range(axis.size) for axis in plan.loops])
    offsets = [[sum(map(operator.mul, index, each)) for each in steps] for index in indices]
    call = cublas.gemmStridedBatchedEx if is_batched else cublas.gemmEx

    def launch(a: Array, b: Array, out: Array) -> None:
        left, right = (a.data.ptr, b.data.ptr) if by_column else (b.data.ptr, a.data.ptr)
        handle, beta = _handles.current(), alpha + held.itemsize  # which keeps held alive
        for i, j, at in offsets:
            operands = (left + i, *of_left, right + j, *of_right, beta, out.data.ptr + at, *of_out)
            call(handle, *flips, *sizes, alpha, *operands, *last)

    return launch
