"""Top k. A heap holds the best so far, and vectors skip whatever is worse than all of those."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from llvmlite import ir

from opsreg.core.dtypes import INT64, Array, DType
from opsreg.core.spec import TensorSpec, sizes_of

from ...portable.reduce.sorting import top_k
from ..arrays.launching import Function, bits_of, job_for, resized, runs, store, tuned
from ..arrays.strided_copy import dense
from ..jit.code import BIT, I64, Code, Value, Variable
from .sort_keys import key_type, keys_at, lowest_key

LARGEST_K = 2048
LANES = 16
HEAP_WORK = 200
"""Elements that are skipped in the time that one takes to enter the heap and leave it."""


@tuned("top_k")
def _top_k(
    x: TensorSpec, axis: int, largest: bool, outputs: Sequence[TensorSpec]
) -> Function | None:
    length, size, k = sizes_of(x)[axis], x.size or 0, sizes_of(outputs[0])[axis]
    if k > LARGEST_K or length >= 2**31:
        return None
    if k > max(32, length // 8):  # sorting is then quicker
        return partial(top_k, np, axis=axis, largest=largest, shape=sizes_of(outputs[0]))
    lines = size // length
    job = job_for(_emit, (x.dtype, largest), (length, k), lines, size + lines * k * HEAP_WORK)

    def select(x: Array, _: Array) -> list[Array]:
        lines = dense(x.swapaxes(axis, -1))
        results = [np.empty((*lines.shape[:-1], k), dtype) for dtype in (x.dtype, INT64)]
        job.run((*results, lines))
        return [dense(each.swapaxes(axis, -1)) for each in results]

    return select


class _Heap:
    """The worst entry is first. An entry is a key and then the inverted index, as one integer."""

    def __init__(self, code: Code, dtype: DType) -> None:
        self._code, self._half = code, key_type(dtype)
        self._kind = ir.IntType(2 * self._half.width)
        self._entries = code.array(self._kind, LARGEST_K + 1)
        self.empty = code.constant(lowest_key(dtype) << self._half.width, self._kind)

    def __getitem__(self, place: Value) -> Value:
        return self._entries.offset(place * (self._kind.width // 8)).load(self._kind)

    def __setitem__(self, place: Value, entry: Value) -> None:
        self._entries.offset(place * (self._kind.width // 8)).store(entry)

    def entry(self, key: Value, index: Value) -> Value:
        inverted = resized(~resized(index, self._half), self._kind, signed=False)
        entry: Value = resized(key, self._kind) << self._half.width | inverted
        return entry

    def worst(self) -> tuple[Value, Value]:
        """Its key and its index."""
        entry = self[self._code.constant(0)]
        index = resized(~resized(entry, self._half), I64, signed=False)
        return resized(entry >> self._half.width, self._half), index

    def replace_worst(self, entry: Value, count: Value) -> None:
        code = self._code
        hole, sinks = Variable(code.constant(0)), Variable(code.constant(1, BIT))
        for _ in code.repeat_while(lambda: sinks.value & (2 * hole.value + 1 < count)):
            left = 2 * hole.value + 1
            right = (left + 1).at_most(count - 1)
            child = (self[right] < self[left]).select(right, left)
            sinks.value = self[child] < entry
            with code.when(sinks.value):
                self[hole.value] = self[child]
                hole.value = child
        self[hole.value] = entry


def _emit(code: Code, dtype: DType, largest: bool) -> None:
    (values, indices, x), (length, k) = code.pointers(3), code.words(2)
    heap, first = _Heap(code, dtype), code.constant(0)
    for line in code.units():
        for place in code.range(0, k):
            heap[place] = heap.empty
        for start, lanes in runs(code, length, (LANES,)):
            keys = keys_at(x, line * length + start, dtype, lanes, largest, nan_wins=largest)
            # A later element must be strictly better, once the heap is full.
            hopeful = (keys > heap.worst()[0]) | (start < k)
            mask = Value(code, code.builder.bitcast(hopeful.ir, ir.IntType(lanes or 1)))
            left = Variable(resized(mask, I64, signed=False))
            for _ in code.repeat_while(lambda left=left: left.value.differs(0)):  # type: ignore[misc]
                index = start + code.call("llvm.cttz.i64", I64, left.value, code.constant(1, BIT))
                left.value &= left.value - 1
                key = keys_at(x, line * length + index, dtype, None, largest, nan_wins=largest)
                entry = heap.entry(key, index)
                with code.when(entry > heap[first]):
                    heap.replace_worst(entry, k)
        for taken in code.range(0, k):
            place, index = k - 1 - taken, heap.worst()[1].at_most(length - 1)
            source = x.offset((line * length + index) * dtype.itemsize)
            element = source.load(bits_of(dtype.itemsize))
            values.offset((line * k + place) * dtype.itemsize).store(element)
            store(indices, line * k + place, INT64, index)
            heap.replace_worst(heap[place], place)
