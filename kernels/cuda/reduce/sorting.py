"""Top k, in rounds that each keep the best k of every tile."""

import math
from collections.abc import Sequence

import cupy

from opsreg.core.dtypes import FLOATS, INT64, Array
from opsreg.core.function_kernel import fill
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.registry import builtin_kernel
from opsreg.core.spec import sizes_of
from opsreg.formula.reducing import neutral

from ..lines import power_of_two
from ..nvrtc import c_type, function, program, struct
from ..printer import held_type, literal

THREADS, TILE = 256, 2048


def _source(call: Call) -> str:
    dtype, largest = call.inputs[0].dtype, call.attributes["largest"]
    worst = neutral("max" if largest else "min", dtype)
    macros = {
        "ITEM": c_type(dtype),
        "HELD": held_type(dtype),
        "WORST": literal(math.nan if dtype in FLOATS and not largest else worst, dtype),
        "LARGEST": int(largest),
        "THREADS": THREADS,
        "TILE": TILE,
    }
    return program(["top_k.cuh"], [dtype], macros)


def _bind(call: Call, device: Device) -> Runner | None:
    shape, axis = sizes_of(call.inputs[0]), call.attributes["axis"]
    size, length, k = math.prod(shape), shape[axis], sizes_of(call.outputs[0])[axis]
    if not 0 < size < 2**31 - 1 or not k or (length > TILE and k > TILE // 2):
        return None  # with so large a k, a whole sort is as good
    lines, candidates = size // length, length
    rounds: list[tuple[int, int, Array]] = []
    while not rounds or candidates > k:
        segment = power_of_two(candidates, TILE)
        segments = -(-candidates // segment)
        words = lines, length, candidates, k, power_of_two(k, TILE), segment, segments
        candidates = segments * k
        rounds.append((-(-lines * segments * segment // TILE), candidates, struct(words)))
    kernel = function(_source(call), "opsreg_top_k", device.index)

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        x = winners = cupy.ascontiguousarray(inputs[0].swapaxes(axis, -1))
        values = cupy.ndarray((*x.shape[:-1], k), x.dtype)
        for blocks, count, words in rounds:
            earlier, winners = winners, cupy.ndarray((*x.shape[:-1], count), INT64)
            kernel((blocks,), (THREADS,), (x, earlier, values, winners, words))
        results = values.swapaxes(axis, -1), winners.swapaxes(axis, -1)
        return results if outs is None else fill(cupy, outs, results)

    return run


builtin_kernel("top_k", Kernel("cuda", ("cuda",), _bind))
