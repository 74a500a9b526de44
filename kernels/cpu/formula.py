"""Any formula, with its reductions, as vector loops over tiles that stay in cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opsreg.core.any_size import Unrecordable, for_any_size
from opsreg.core.caches import Opaque
from opsreg.core.dtypes import Array
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.opdef import OpDef
from opsreg.formula.specialising import is_covered

from ..common.elementwise import Elementwise
from ..common.layout import Layouts
from ..common.operands import Passing, aligned, formula_runner
from ..common.stages import MOST_SLOTS, Schedule, schedule
from .fusion.jobs import launches
from .jit.compiler import host_is_supported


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


class _Launcher(Layouts[Callable[[Sequence[Array]], None]], Opaque):
    def __init__(self, task: Elementwise, stages: Schedule) -> None:
        self._task, self._stages = task, stages

    def launch(self, arrays: Sequence[Array]) -> None:
        layout = tuple([array.strides for array in arrays])
        try:
            run = self.get(layout) or self.add(layout, _prepared(self._task, self._stages, arrays))
        except Unrecordable:  # the strides are symbols
            run = _prepared(self._task, self._stages, arrays)
        run(arrays)


def _prepared(
    task: Elementwise, stages: Schedule, arrays: Sequence[Array]
) -> Callable[[Sequence[Array]], None]:
    jobs = launches(task, stages, aligned(task, arrays))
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
