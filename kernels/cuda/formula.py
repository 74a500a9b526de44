"""Any formula as one kernel launch, or two for each sum that a broadcast input's gradient needs."""

import math
from collections.abc import Callable, Mapping, Sequence

import attrs
import cupy
import numpy as np

from opsreg.core.dtypes import FLOAT64, Array
from opsreg.core.kernel import Call, Device, Kernel, Runner

from ..common.elementwise import Elementwise, Operand
from ..common.layout import Layouts, Loop, Strided, loops_over
from .nvrtc import c_type, function, program
from .printer import formula_source
from .walks import PACK_BYTES, USUAL_LOOPS, Walks, is_aligned, walk_argument

THREADS = 256
BATCHES = 2
SUM_BATCHES = 2
SUM_BLOCKS = 4096
"""Enough to fill any GPU. It is the same on all of them, so that they round a sum alike."""
MOST_ARRAYS = 24
"""Keeps a kernel's parameters within CUDA's 4 KiB."""

Launch = Callable[[Sequence[Array]], None]


def bind(call: Call, device: Device) -> Runner | None:
    return formula_runner(Elementwise.of(call), device)


KERNEL = Kernel("cuda", ("cuda",), bind)


def formula_runner(task: Elementwise, device: Device) -> Runner | None:
    if not task.all_floats or len(task.inputs) + len(task.outputs) > MOST_ARRAYS:
        return None
    passes = [_Pass(task, positions, device) for positions in _passes(task)]

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        if outs is None:
            outs = [_allocate(output, inputs) for output in task.outputs]
        if task.size == 0:
            for out in outs:
                out[...] = 0  # a sum of nothing
            return tuple(outs)
        aligned = task.align(inputs)
        for each in passes:
            each.run(aligned, outs)
        return tuple(outs)

    return run


def _passes(task: Elementwise) -> list[list[int]]:
    """The outputs of each pass. The whole ones are in the last, as they may overwrite an input."""
    sums = [[position] for position, out in enumerate(task.outputs) if task.is_summed(out)]
    whole = [position for position, out in enumerate(task.outputs) if not task.is_summed(out)]
    return [*sums[:-1], whole + sums[-1]] if sums else [whole]


def _allocate(output: Operand, inputs: Sequence[Array]) -> Array:
    """As in NumPy, an output has the memory order of an input of its shape."""
    like = next((array for array in inputs if array.shape == output.shape), None)
    if like is None or like.flags.c_contiguous:
        return cupy.ndarray(output.shape, output.dtype)
    return cupy.empty_like(like, output.dtype)


class _Pass:
    """Computes some of a formula's outputs, of which only the last may be a sum."""

    def __init__(self, task: Elementwise, positions: Sequence[int], device: Device) -> None:
        self._task = attrs.evolve(
            task,
            expressions=tuple(task.expressions[position] for position in positions),
            outputs=tuple(task.outputs[position] for position in positions),
        )
        self._positions = positions
        self._device = device
        self._launches: Layouts[Launch] = Layouts()

    def run(self, inputs: Sequence[Array], outs: Sequence[Array]) -> None:
        arrays = (*inputs, *[outs[position] for position in self._positions])
        layout = tuple([(array.strides, is_aligned(array)) for array in arrays])
        launch = self._launches.get(layout)
        if launch is None:
            prepare = _sum if self._task.is_summed(self._task.outputs[-1]) else _map
            launch = self._launches.add(layout, prepare(self._task, arrays, self._device))
        launch(arrays)


def _source(task: Elementwise, kernel_file: str, macros: Mapping[str, object]) -> str:
    body = formula_source(
        task.expressions, task.dtype, all(out.dtype.itemsize == 2 for out in task.outputs)
    )
    common = {"REAL": c_type(task.dtype), "SCALARS": len(task.scalars) + 1, "THREADS": THREADS}
    dtypes = [operand.dtype for operand in (*task.inputs, *task.outputs)]
    return program(["walk.cuh", kernel_file], dtypes, {**common, **macros}, body)


def _scalars(task: Elementwise) -> Array:
    values = np.array([*task.scalars, 0], task.dtype)  # C++ has no empty arrays
    return values.view(f"V{values.nbytes}")


def _pack(task: Elementwise) -> int:
    """As many elements as fit in one load of the widest array that is not broadcast."""
    operands = (*task.inputs, *task.outputs)
    whole = [each for each in operands if each.size == task.size] or operands
    return PACK_BYTES // max(each.dtype.itemsize for each in whole)


def _map(task: Elementwise, arrays: Sequence[Array], device: Device) -> Launch:
    walks = Walks.of(
        loops_over(task.shape, arrays, task.leader),
        [array.dtype for array in arrays],
        [is_aligned(array) for array in arrays],
    )
    dense = [walks.is_dense(position) for position in range(len(arrays))]
    pack, batches = (_pack(task), BATCHES) if dense[task.leader] else (1, 4)
    most_loops = max(USUAL_LOOPS, len(walks.loops))
    macros = walks.macros(len(task.inputs), dense, most_loops, walks.reach)
    source = _source(task, "map.cuh", {**macros, "PACK": pack, "BATCHES": batches})
    kernel = function(source, "opsreg_map", device.index)
    grid = (-(-task.size // (THREADS * batches * pack)),)
    fixed = (_scalars(task), walk_argument(walks.loops, len(arrays), most_loops))
    return lambda arrays: kernel(grid, (THREADS,), (*arrays, *fixed))


def _power_of_two(at_least: int, most: int) -> int:
    return min(most, 1 << (at_least - 1).bit_length())


@attrs.frozen
class _SumGrid:
    """How sum.cuh's threads cover `places` sums of `terms` terms each, both counted in packs."""

    block: tuple[int, int]
    grid: tuple[int, int]

    @classmethod
    def of(cls, places: int, terms: int, sums_innermost: bool) -> "_SumGrid":
        if sums_innermost:
            team = _power_of_two(terms, THREADS)
            block = team, THREADS // team
        else:
            width = _power_of_two(places, max(32, THREADS // _power_of_two(terms, THREADS)))
            team = THREADS // width
            block = width, team
        blocks = -(-places * team // THREADS)
        return cls(block, (blocks, max(1, min(SUM_BLOCKS // blocks, terms // (16 * team)))))


def _sum(task: Elementwise, arrays: Sequence[Array], device: Device) -> Launch:
    *stored, out = arrays
    total = task.outputs[-1]
    walks = Walks.of(
        loops_over(task.shape, [*stored, Strided.dense(total.aligned, 8)], task.leader),
        [*(array.dtype for array in stored), FLOAT64],
        [is_aligned(array) for array in arrays],
    )
    kept = [loop for loop in walks.loops if loop.strides[-1]]
    summed = [loop for loop in walks.loops if not loop.strides[-1]]
    sums_innermost = walks.loops[0].strides[-1] == 0
    pack = _pack(task)
    if walks.loops[0].size % pack or not walks.has_packed_rows(task.leader, pack):
        pack = 1
    output = Walks.of(
        loops_over(out.shape, [out, Strided.dense(out.shape, 8)], 1), [out.dtype, FLOAT64], ()
    )
    most_loops = max(USUAL_LOOPS, len(walks.loops), len(output.loops))
    packed = [walks.has_packed_rows(position, pack) for position in range(len(stored))]
    macros = walks.macros(len(task.inputs), packed, most_loops, max(walks.reach, output.reach))
    macros |= {"PACK": pack, "BATCHES": SUM_BATCHES if pack > 1 else 2 * SUM_BATCHES}
    macros |= {"SUMS_INNERMOST": int(sums_innermost), "SUM_TYPE": c_type(total.dtype)}
    source = _source(task, "sum.cuh", macros)
    first, second = (
        function(source, name, device.index) for name in ("opsreg_sum", "opsreg_add_up")
    )

    terms = math.prod(loop.size for loop in summed)
    counts = (total.size, terms // pack) if sums_innermost else (total.size // pack, terms)
    threads = _SumGrid.of(*counts, sums_innermost)
    shares = threads.grid[1]
    team = _power_of_two(shares, THREADS // _power_of_two(total.size, 8))
    width = THREADS // team

    def argument(loops: Sequence[Loop]) -> Array:
        return walk_argument(loops, len(arrays), most_loops)

    fixed = (_scalars(task), argument(kept), argument(summed))
    finishing = (np.int64(shares), argument(output.loops))

    def launch(arrays: Sequence[Array]) -> None:
        partial_sums = cupy.ndarray((shares, total.size), FLOAT64)
        first(threads.grid, threads.block, (*arrays[:-1], partial_sums, *fixed))
        second((-(-total.size // width),), (width, team), (arrays[-1], partial_sums, *finishing))

    return launch
