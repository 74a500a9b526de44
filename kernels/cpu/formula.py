"""Any formula, with its reductions, as vector loops over tiles that stay in cache."""

from collections.abc import Callable, Sequence

import numpy as np

from opsreg.core.caches import Opaque
from opsreg.core.dtypes import Array
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.formula.specialising import is_covered

from ..common.elementwise import Elementwise
from ..common.layout import Layouts
from ..common.operands import aligned, formula_runner
from ..common.stages import MOST_SLOTS, Schedule, schedule
from .fusion.jobs import launches
from .jit.compiler import host_is_supported


def bind(call: Call, device: Device) -> Runner | None:
    if not (is_covered(call) and host_is_supported()):
        return None
    task = Elementwise.of(call)
    stages = schedule(task, keeps_costly=True)
    if task.size == 0 or len(stages.slots) > MOST_SLOTS:
        return None
    return formula_runner(task, stages.stages, np, _Launcher(task, stages).launch)


class _Launcher(Layouts[Callable[[Sequence[Array]], None]], Opaque):
    def __init__(self, task: Elementwise, stages: Schedule) -> None:
        self._task, self._stages = task, stages

    def launch(self, arrays: Sequence[Array]) -> None:
        layout = tuple([array.strides for array in arrays])
        (self.get(layout) or self.add(layout, _prepared(self._task, self._stages, arrays)))(arrays)


KERNEL = Kernel("cpu", ("cpu",), bind)


def _prepared(
    task: Elementwise, stages: Schedule, arrays: Sequence[Array]
) -> Callable[[Sequence[Array]], None]:
    jobs = launches(task, stages, aligned(task, arrays))
    first = jobs[0]
    if len(jobs) == 1 and not first.temporaries:
        if first.slots == tuple(range(len(arrays))):
            return first.job.run
        return lambda given: first.job.run([given[slot] for slot in first.slots])

    folds = [[(x.slot, x.fold()) for x in each.temporaries if x.copies > 1] for each in jobs]
    last_use = {slot: each for each in jobs for slot in each.slots}

    def run(given: Sequence[Array]) -> None:
        by_slot = dict(enumerate(given))
        for launch, own_folds in zip(jobs, folds, strict=True):
            for each in launch.temporaries:
                by_slot[each.slot] = each.allocate()
            launch.job.run([by_slot[slot] for slot in launch.slots])
            for slot, fold in own_folds:
                fold.run([by_slot[slot]])
            by_slot = {slot: x for slot, x in by_slot.items() if last_use.get(slot) is not launch}

    return run
