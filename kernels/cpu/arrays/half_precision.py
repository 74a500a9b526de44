"""Runs a float32 kernel on float16 and bfloat16 arrays: they are widened, and rounded once."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import attrs
import numpy as np

from opsreg.core import buffers
from opsreg.core.dtypes import FLOAT32, FLOATS, Array, DType
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.core.weights import prepared

from ...common.results import c_ordered, copied_into
from ..jit.code import Code
from ..jit.compiler import native_kernel
from ..jit.vectors import Memory, blocks
from ..threads.pool import CHUNK_ELEMENTS, Job, chunk_units
from .strided_copy import dense

Prepare = Callable[..., Runner | None]
"""Takes a call, and if it fuses, any formula whose first input is the call's result."""


def is_half(dtype: DType) -> bool:
    return dtype in FLOATS and dtype.itemsize == 2


def _emit(code: Code, source: DType, target: DType) -> None:
    start, stop = code.arguments[2:]
    x, y = (each.moved(start) for each in map(Memory, code.pointers(2), (source, target)))
    for block in blocks(code, stop - start, FLOAT32):
        block.store(y, block.load(x))


@lru_cache(maxsize=256)
def _conversion(source: DType, target: DType, size: int) -> Job:
    chunk = chunk_units(size, size, multiple=CHUNK_ELEMENTS // 64)
    return Job(native_kernel(_emit, source, target), size, chunk, [], size)


def in_float32(x: Array) -> Array:
    """With its axes in the same order in memory, so that a transposed matrix is not copied."""
    if x.dtype == FLOAT32:
        return x
    if not x.flags.c_contiguous:
        order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
        return in_float32(np.ascontiguousarray(x.transpose(order))).transpose(np.argsort(order))
    wide = buffers.empty(x.shape, FLOAT32)
    _conversion(x.dtype, FLOAT32, x.size).run((x, wide))
    return wide


def _rounded(wide: Array, spec: TensorSpec, out: Array | None) -> Array:
    if spec.dtype == FLOAT32:
        return copied_into(wide, out)
    result = c_ordered(out, sizes_of(spec), spec.dtype)
    _conversion(FLOAT32, spec.dtype, wide.size).run((dense(wide), result))
    return copied_into(result, out)


def _widened(x: Array) -> Array:
    if not is_half(x.dtype):  # such as the codes of quantised weights
        return x
    kept = prepared(x, in_float32)
    return in_float32(x) if kept is None else kept


def _in_half(prepare: Prepare, untouched: int | None, call: Call, device: Device) -> Runner | None:
    if not any(spec and is_half(spec.dtype) for spec in call.inputs):
        return prepare(call)
    inputs, outputs = (
        tuple(TensorSpec(x.shape, FLOAT32) if x and is_half(x.dtype) else x for x in specs)
        for specs in (call.inputs, call.outputs)
    )
    runner = prepare(attrs.evolve(call, inputs=inputs, outputs=outputs))
    if runner is None:
        return None

    def run(arrays: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        given = [x if x is None or i == untouched else _widened(x) for i, x in enumerate(arrays)]
        results = runner(given, None)
        return tuple(map(_rounded, results, call.outputs, outs or [None] * len(results)))

    return run


def also_in_half(
    *ops: str, fuses: bool = False, untouched: int | None = None
) -> Callable[[Prepare], Prepare]:
    """Register the CPU kernel of these ops, which itself widens the input numbered `untouched`."""

    def register(prepare: Prepare) -> Prepare:
        bind = partial(_in_half, prepare, untouched)
        fused = (lambda call, formula, _: prepare(call, formula)) if fuses else None
        for op in ops:
            builtin_kernel(op, Kernel("cpu", ("cpu",), bind, bind_fused=fused))
        return prepare

    return register
