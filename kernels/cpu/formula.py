"""Any formula as one vector loop, with the sums that a broadcast input's gradient needs."""

from collections.abc import Callable, Sequence

import numpy as np

from opsreg.core.dtypes import Array, DType
from opsreg.core.function_kernel import QUIET
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.formula.expr import Expr

from ..common.elementwise import Elementwise, Operand
from ..common.layout import Layouts, loops_over
from .blocks import Memory, stored_as
from .code import F64, POINTER, Code, Value, Variable
from .jit import host_is_supported, kernel_address
from .pool import MOST_CHUNKS, Job, chunk_units
from .rows import Access, Step, emit_row, loop_words, row_pointers
from .scheduler import MOST_ARRAYS


def bind(call: Call, device: Device) -> Runner | None:
    return formula_runner(Elementwise.of(call))


KERNEL = Kernel("cpu", ("cpu",), bind)


def formula_runner(task: Elementwise) -> Runner | None:
    fits = task.size > 0 and len(task.inputs) + len(task.outputs) <= MOST_ARRAYS
    return _Runner(task).run if fits and task.all_floats and host_is_supported() else None


class _Runner:
    def __init__(self, task: Elementwise) -> None:
        self._task = task
        self._jobs: Layouts[Job] = Layouts()
        self._needs_aligning = any(each.shape != each.aligned for each in task.inputs)
        self._sums = [index for index, each in enumerate(task.outputs) if task.is_summed(each)]
        # Each chunk has sums of its own, which must stay small beside the data.
        summed = sum(task.outputs[index].size for index in self._sums)
        most = min(MOST_CHUNKS, task.size // (32 * summed)) if summed else MOST_CHUNKS
        self._chunk = chunk_units(task.size, task.size, most=most, multiple=64)
        self._allocators = [self._allocator(output) for output in task.outputs]

    def _allocator(self, output: Operand) -> Callable[[Sequence[Array]], Array]:
        """As in NumPy, an output has the memory order of an input of its shape."""
        for index, operand in enumerate(self._task.inputs):
            if operand.shape == output.shape:
                return lambda inputs: np.empty_like(inputs[index], output.dtype)
        return lambda inputs: np.empty(output.shape, output.dtype)

    def run(self, inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        if outs is None:
            outs = [allocate(inputs) for allocate in self._allocators]
        if self._needs_aligning:
            inputs = self._task.align(inputs)
        if self._sums:
            self._run_with_sums(inputs, outs)
        else:
            self._launch((*inputs, *outs))
        return tuple(outs)

    def _launch(self, arrays: Sequence[Array]) -> None:
        layout = tuple([array.strides for array in arrays])
        job = self._jobs.get(layout) or self._jobs.add(layout, self._job(arrays))
        job.run(arrays)

    def _run_with_sums(self, inputs: Sequence[Array], outs: Sequence[Array]) -> None:
        task, targets = self._task, list(outs)
        chunks = -(-task.size // self._chunk)
        partial_sums = {i: np.zeros((chunks, *task.outputs[i].aligned)) for i in self._sums}
        for index, sums in partial_sums.items():
            targets[index] = sums[0, ...]
        self._launch((*inputs, *targets))
        for index, sums in partial_sums.items():
            QUIET.copy().run(_add_up, sums, outs[index])

    def _job(self, arrays: Sequence[Array]) -> Job:
        task = self._task
        operands = (*task.inputs, *task.outputs)
        is_sum = [False] * len(task.inputs) + [task.is_summed(each) for each in task.outputs]
        loops = loops_over(task.shape, arrays, task.leader)
        accesses = tuple(
            Access(array.dtype, _step(array, stride), summed)
            for array, stride, summed in zip(arrays, loops[0].strides, is_sum, strict=True)
        )
        address = kernel_address(_emit, task.expressions, accesses, len(task.scalars), task.dtype)
        parameters = [*map(float, task.scalars), self._chunk, *(each.size for each in operands)]
        parameters += loop_words(loops)
        return Job(address, task.size, self._chunk, parameters, task.size)


def _add_up(partial_sums: Array, out: Array) -> None:
    out[...] = np.add.reduce(partial_sums).reshape(out.shape)


def _step(array: Array, stride: int) -> Step:
    return Step.ADJACENT if stride == array.itemsize else Step.STRIDED if stride else Step.BROADCAST


def _emit(
    code: Code,
    expressions: tuple[Expr, ...],
    accesses: tuple[Access, ...],
    scalar_count: int,
    dtype: DType,
) -> None:
    """The parameters are the scalars, the chunk's size, each operand's size, and the loops."""
    arrays, parameters, start, stop = code.arguments
    scalars = [parameters.word(i, F64).to(stored_as(dtype)) for i in range(scalar_count)]
    chunk = start // parameters.word(scalar_count)
    sizes = parameters.offset((scalar_count + 1) * 8)
    loops = sizes.offset(len(accesses) * 8)
    bases = [
        arrays.word(i, POINTER).offset(chunk * sizes.word(i) * 8 if access.is_sum else 0)
        for i, access in enumerate(accesses)
    ]
    width = loops.word(1)
    strides = [loops.word(2 + i) for i in range(len(accesses))]
    row, column, left = Variable(start // width), Variable(start % width), Variable(stop - start)
    for _ in code.repeat_while(lambda: left.value > 0):
        count = (width - column.value).at_most(left.value)
        memories = [
            Memory(pointer.offset(column.value * stride), access.dtype, _gap(access, stride))
            for pointer, access, stride in zip(
                row_pointers(code, bases, loops, row.value), accesses, strides, strict=True
            )
        ]
        emit_row(expressions, scalars, accesses, memories, count, dtype)
        row.value, column.value, left.value = row.value + 1, code.constant(0), left.value - count


def _gap(access: Access, stride: Value) -> Value | None:
    return stride if access.step is Step.STRIDED else None
