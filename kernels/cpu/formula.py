"""Any formula, with its reductions, as vector loops over tiles that stay in cache."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opsreg.core.any_size import Unrecordable, for_any_size
from opsreg.core.caches import Opaque, remember
from opsreg.core.dtypes import Array
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.opdef import OpDef
from opsreg.formula.specialising import is_covered

from ..common.elementwise import Elementwise
from ..common.layout import axis_order
from ..common.operands import Passing, aligned, formula_runner
from ..common.stages import MOST_SLOTS, Schedule, schedule
from .arrays.strided_copy import copied
from .fusion.jobs import launches
from .jit.compiler import host_is_supported

FEWEST_TURNED = 4096


def bind(call: Call, device: Device) -> Runner | None:
    staged = host_is_supported() and _staged(call.op, call.inputs + call.outputs, call.attributes)
    if not staged:
        return None
    task, stages, passing = staged
    return formula_runner(task, passing, np, _Launcher(task, stages).launch)


KERNEL = Kernel("cpu", ("cpu",), bind, takes_symbols=True)


@for_any_size
def _staged(
    op: OpDef, specs: tuple[Any, ...], attributes: Mapping[str, Any]
) -> tuple[Elementwise, Schedule, Passing] | None:
    call = Call(op, specs[: len(op.inputs)], attributes, specs[len(op.inputs) :])
    if not is_covered(call):
        return None
    task = Elementwise.of(call)
    stages = schedule(task, keeps_costly=True)
    if 0 in task.shape or len(stages.slots) > MOST_SLOTS:
        return None
    return task, stages, Passing.of(task, stages.stages)


class _Launcher(Opaque):
    def __init__(self, task: Elementwise, stages: Schedule) -> None:
        self._task, self._stages = task, stages
        self._layouts: dict[Any, Callable[[Sequence[Array]], None]] = {}

    def launch(self, arrays: Sequence[Array]) -> None:
        layout = tuple([array.strides for array in arrays])
        try:
            if (run := self._layouts.get(layout)) is None:
                run = remember(self._layouts, layout, _prepared(self._task, self._stages, arrays))
        except Unrecordable:  # the strides are symbols
            run = _prepared(self._task, self._stages, arrays)
        run(arrays)


Turning = tuple[list[int], list[int], list[int]]
"""Some inputs, the order of axes to copy them to, and its inverse."""


def _turning(task: Elementwise, views: Sequence[Array]) -> Turning | None:
    """For the inputs that lie across the loops, as a transpose does."""
    if all(x.flags.c_contiguous for x in views):
        return None
    order, inputs = axis_order(task.shape, views, len(task.inputs)), views[: len(task.inputs)]
    turned = [i for i, x in enumerate(inputs) if x.size >= FEWEST_TURNED and _lies_across(x, order)]
    return (turned, order[::-1], np.argsort(order[::-1]).tolist()) if turned else None


def _lies_across(x: Array, order: Sequence[int]) -> bool:
    inner, *outer = order
    is_strided = x.shape[inner] >= 16 and abs(x.strides[inner]) > x.itemsize
    return is_strided and any(x.shape[a] >= 16 and x.strides[a] == x.itemsize for a in outer)


def _after_turning(
    task: Elementwise, launcher: _Launcher, turning: Turning, arrays: Sequence[Array]
) -> None:
    """A copy transposes in registers, several times as fast as a formula gathers."""
    given, (turned, axes, back) = list(arrays), turning
    for at in turned:
        given[at] = copied(given[at].reshape(task.inputs[at].aligned).transpose(axes))
        given[at] = given[at].transpose(back)
    launcher.launch(given)


def _prepared(
    task: Elementwise, stages: Schedule, arrays: Sequence[Array]
) -> Callable[[Sequence[Array]], None]:
    views = aligned(task, arrays)
    if turning := _turning(task, views):
        return partial(_after_turning, task, _Launcher(task, stages), turning)
    jobs = launches(task, stages, views)
    first = jobs[0]
    if len(jobs) == 1 and first.slots == tuple(range(len(arrays))):
        return first.job.run
    spare = [None] * (len(stages.slots) - len(arrays))

    def run(given: Sequence[Array]) -> None:
        by_slot = [*given, *spare]
        for job, slots, temporaries, last_uses in jobs:
            for each in temporaries:
                by_slot[each.slot] = each.allocate()
            job.run([by_slot[slot] for slot in slots])
            for slot in last_uses:
                by_slot[slot] = None

    return run
