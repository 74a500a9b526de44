"""Any formula, with its reductions, in as few launches as its stages allow."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import cupy

from opsreg.core.caches import remember
from opsreg.core.dtypes import Array
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.formula.expr import Extent
from opsreg.formula.specialising import is_covered

from ..common.elementwise import Elementwise
from ..common.operands import Passing, aligned, formula_runner
from ..common.stages import Schedule, Slot, Stage, part_of, schedule, views_of
from ..portable import formula as portable
from .lines import line_launches
from .maps import map_launch
from .walks import PACK_BYTES, Launch, Setting

MOST_ARRAYS = 32
"""Keeps a kernel's parameters within CUDA's 4 KiB."""


class _Group(NamedTuple):
    stages: list[Stage]
    kept: Extent | None
    """The axes that its reductions keep, or None for a single stage without any."""


def bind(call: Call, device: Device) -> Runner | None:
    if not is_covered(call):
        return None
    task = Elementwise.of(call)
    stages = schedule(task, keeps_costly=False)
    if task.size == 0:  # there is nothing to launch, but a sum of nothing has a value
        return portable.bind(call, device)
    if len(stages.slots) > MOST_ARRAYS:
        return None
    groups = list(_groups(stages))
    layouts: dict[Hashable, list[Launch]] = {}

    def launch(arrays: Sequence[Array]) -> None:
        layout = tuple([(array.strides, not array.data.ptr % PACK_BYTES) for array in arrays])
        if (launches := layouts.get(layout)) is None:
            launches = remember(layouts, layout, [*_launches(task, stages, groups, arrays, device)])
        by_slot: dict[Hashable, Array] = dict(enumerate(arrays))
        for each in launches:
            each(by_slot)

    passing = Passing.of(task, [stage for group in groups for stage in group.stages])
    return formula_runner(task, passing, cupy, launch)


KERNEL = Kernel("cuda", ("cuda",), bind)


def _kept(stage: Stage, slots: Sequence[Slot]) -> list[Extent]:
    return list(dict.fromkeys(slots[s].extent for s in stage.writes if slots[s].reduction))


def _by_reduced_axes(stage: Stage, slots: Sequence[Slot]) -> Iterator[Stage]:
    """A launch reduces over one set of axes. What is simply stored goes with the last."""
    rest = list(stage.writes)
    for extent in _kept(stage, slots)[:-1]:
        own = [slot for slot in rest if slots[slot].reduction and slots[slot].extent == extent]
        rest = [slot for slot in rest if slot not in own]
        yield part_of(stage, own)
    yield part_of(stage, rest)


def _groups(stages: Schedule) -> Iterator[_Group]:
    slots = stages.slots
    waiting = [part for stage in stages.stages for part in _by_reduced_axes(stage, slots)]
    while waiting:
        first, *others = waiting
        group, waiting = _Group([first], next(iter(_kept(first, slots)), None)), []
        for stage in others:
            kept = _kept(stage, slots)
            sweeps_alike = stage.extent == first.extent and kept in ([], [group.kept])
            is_per_line = stage.extent == group.kept and not kept
            is_ready = not any({*other.writes} & {*stage.reads} for other in waiting)
            joins = group.kept is not None and is_ready and (sweeps_alike or is_per_line)
            (group.stages if joins else waiting).append(stage)
        yield group


def _launches(
    task: Elementwise,
    stages: Schedule,
    groups: Sequence[_Group],
    arrays: Sequence[Array],
    device: Device,
) -> Iterator[Launch]:
    views, order = views_of(task, stages, aligned(task, arrays))
    temporaries = len(views) - len(arrays)
    are_aligned = [not x.data.ptr % PACK_BYTES for x in arrays] + [True] * temporaries
    setting = Setting(task, stages.slots, views, are_aligned, order, device)
    for position, group in enumerate(groups, 1):
        if group.kept is None:
            yield map_launch(group.stages[0], setting)
        else:
            later = {slot for g in groups[position:] for stage in g.stages for slot in stage.reads}
            yield from line_launches(group.stages, group.kept, later, setting)
