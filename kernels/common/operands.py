"""Gets the arrays of a formula's call ready for compiled kernels, on either device."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np

from opsreg.core import buffers
from opsreg.core.dtypes import Array, DType
from opsreg.core.function_kernel import fill
from opsreg.core.kernel import Runner

from .elementwise import Elementwise
from .stages import Stage


class Passing(NamedTuple):
    """How a formula's arrays reach its kernels. It is the same for a whole class of shapes."""

    likes: tuple[int | None, ...]
    """As in NumPy, an output has the memory order of an input of its shape, if there is one."""
    regroups_inputs: bool
    regroups_outputs: bool
    read_late: tuple[int, ...]
    """The inputs that an output must not be written over, as some stage would still need them."""

    @classmethod
    def of(cls, task: Elementwise, stages: Sequence[Stage]) -> "Passing":
        shapes, given = [x.shape for x in task.inputs], len(task.inputs) + len(task.outputs)
        likes = (
            shapes.index(y.shape) if y.shape in shapes and not y.is_regrouped else None
            for y in task.outputs
        )
        _, *later = dropwhile(lambda stage: min(stage.writes) >= given, stages)
        return cls(
            tuple(likes),
            any(x.is_regrouped for x in task.inputs),
            any(y.is_regrouped for y in task.outputs),
            tuple({slot for stage in later for slot in stage.reads if slot < len(shapes)}),
        )


def formula_runner(
    task: Elementwise, passing: Passing, xp: Any, launch: Callable[[Sequence[Array]], None]
) -> Runner:
    """`launch` runs the stages in their order, on the inputs and then the outputs.

    Each of those can be viewed in its aligned shape.
    """
    likes, regroups_inputs, regroups_outputs, read_late = passing
    outputs = [*zip(task.outputs, likes, strict=True)]
    empty, empty_like = buffers.empty, buffers.empty_like
    if xp is not np:
        empty, empty_like = xp.ndarray, partial(_empty_like_on_gpu, xp)

    def run(inputs: Sequence[Array], outs: Sequence[Array] | None) -> tuple[Array, ...]:
        if outs is None:
            outs = [
                empty(y.shape, y.dtype) if like is None else empty_like(inputs[like], y.dtype)
                for y, like in outputs
            ]
        elif regroups_outputs or any(
            xp.may_share_memory(inputs[i], y) for i in read_late for y in outs
        ):
            return fill(xp, outs, run(inputs, None))
        launch((*(task.align(inputs) if regroups_inputs else inputs), *outs))
        return tuple(outs)

    return run


def _empty_like_on_gpu(cupy: Any, x: Array, dtype: DType) -> Array:
    """CuPy's own is written in Python, and is slow."""
    return cupy.ndarray(x.shape, dtype) if x.flags.c_contiguous else cupy.empty_like(x, dtype)


def aligned(task: Elementwise, arrays: Sequence[Array]) -> list[Array]:
    operands = (*task.inputs, *task.outputs)
    return [array.reshape(each.aligned) for array, each in zip(arrays, operands, strict=True)]
