"""Turns a formula's stages into jobs for the thread pool, for arrays with known strides."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from opsreg.core import buffers
from opsreg.core.any_size import applied, replayed
from opsreg.core.dtypes import Array, DType
from opsreg.formula.expr import TRANSCENDENTAL, Extent, walk
from opsreg.formula.reducing import neutral

from ...common.elementwise import Elementwise, within
from ...common.layout import Strided, dense_in_order, loops_over
from ...common.stages import Schedule, Stage, views_of
from ..jit.compiler import MachineCode, native_kernel
from ..threads.pool import MOST_CHUNKS, Job, chunk_units
from .cache_tiles import Group, groups, tile_sizes
from .rows import Access, Step
from .sweeps import Sweep, Variant, emit, emit_fold, parameters

USUAL_LEVELS = 3
"""Any number of loops up to this takes the same compiled kernel."""
MOST_SCRATCH_BYTES = 2**18
"""Scratch is on a thread's stack."""
SPACINGS = (2, 3, 4)
FEWEST_SPACED = 8192
"""Work on fewer elements is not worth a kernel for each of those strides."""
PARTIAL_SHARE = 128
"""The chunks' own copies of a sum together stay this much smaller than its terms."""


class Temporary(NamedTuple):
    """An array that a job fills for later ones."""

    slot: int
    size: int
    dtype: DType
    reduction: str | None
    copies: int
    """More than 1 if each chunk accumulates into a copy of its own."""

    def allocate(self) -> Array:
        if self.reduction is None:
            return buffers.empty((self.size,), self.dtype)
        sums = buffers.empty((self.copies, self.size), self.dtype)
        sums[...] = neutral(self.reduction, self.dtype)
        return sums

    def fold(self) -> "_Parts":
        """Combines the copies into the first."""
        kernel = native_kernel(emit_fold, self.dtype, self.reduction)
        work = self.copies * self.size // 4
        chunk = applied(chunk_units, self.size, work)
        job = kernel, self.size, chunk, [self.copies, self.size], work
        return _Parts(job, (self.slot,), ())


class _Parts(NamedTuple):
    job: tuple[Any, ...]
    """The arguments of a `Job`."""
    slots: tuple[int, ...]
    temporaries: tuple[Temporary, ...]


class Launch(NamedTuple):
    job: Job
    slots: tuple[int, ...]
    """Of the arrays to run it on."""
    temporaries: tuple[Temporary, ...]
    """To allocate before it."""
    last_uses: Sequence[int]
    """The slots to free after it."""


_recordings: dict[Any, Any] = {}


def launches(task: Elementwise, schedule: Schedule, arrays: Sequence[Array]) -> list[Launch]:
    """`arrays` are the inputs and the outputs, in their aligned shapes."""

    def planned(shapes: Sequence[Any], scalars: Sequence[float]) -> list[Launch]:
        shape, *strides = shapes
        sized = attrs.evolve(task, shape=shape, scalars=tuple(scalars))
        given = [
            Strided(within(shape, slot.extent), each, slot.dtype.itemsize)
            for slot, each in zip(schedule.slots, strides, strict=False)
        ]
        views, order = views_of(sized, schedule, given)
        tiled = (_Tiled(sized, schedule, x, views, order) for x in groups(schedule, shape, order))
        every = [parts for each in tiled for parts in each.launches()]
        last = {slot: number for number, parts in enumerate(every) for slot in parts.slots}
        return [
            Launch(applied(Job, *job), slots, made, [x for x in slots if last[x] == number])
            for number, (job, slots, made) in enumerate(every)
        ]

    key = schedule, len(task.inputs), len(task.scalars)
    shapes = [task.shape, *[x.strides for x in arrays]]
    return replayed(_recordings, key, planned, shapes, [applied(float, x) for x in task.scalars])


def _chunk(tiles: int, elements: int, room: int, has_copies: bool) -> int:
    return chunk_units(tiles, elements, most=min(MOST_CHUNKS // (4 if has_copies else 1), room))


def _work(stage: Stage) -> int:
    """While the stage with the most arithmetic runs, memory would otherwise be idle."""
    return sum(10 if step.kind in TRANSCENDENTAL else 1 for step in walk(stage.expressions))


class _Tiled:
    """A group of stages, with its axes merged into loops and those cut into tiles."""

    def __init__(
        self,
        task: Elementwise,
        schedule: Schedule,
        group: Group,
        views: Sequence[Array],
        order: Sequence[int],
    ) -> None:
        self._task, self._slots, self._stages = task, schedule.slots, group.stages
        used = sorted({slot for stage in group.stages for slot in stage.reads + stage.writes})
        # An array as large as an extent shows, by its strides, which loops are in that extent.
        extents: list[Extent] = [*(stage.extent for stage in group.stages), group.cut]
        marks = [dense_in_order(within(task.shape, extent), order, 1) for extent in extents]
        loops = loops_over(marks[0].shape, [*marks, *(views[slot] for slot in used)], 0)
        columns = list(zip(*(loop.strides for loop in loops), strict=True))
        self._sizes = [loop.size for loop in loops]
        self._swept = [[i for i, s in enumerate(each) if s] for each in columns[: len(marks) - 1]]
        self._strides = dict(zip(used, map(list, columns[len(marks) :]), strict=True))
        may_cut = list(map(bool, columns[len(marks) - 1]))
        self._tile = applied(tile_sizes, self._sizes, may_cut, len(marks) - 1)
        self._is_long = math.prod(self._sizes) >= FEWEST_SPACED
        self._swept = list(map(self._longer_first, self._swept))
        self._levels = max(USUAL_LEVELS, len(loops))
        self._written = [slot for stage in group.stages for slot in stage.writes]
        elsewhere = [each for each in schedule.stages if not any(each is s for s in group.stages)]
        self._scratch = self._in_scratch({slot for stage in elsewhere for slot in stage.reads})
        self._given = [slot for slot in used if slot not in self._scratch]

    def _longer_first(self, swept: list[int]) -> list[int]:
        """Rows of a few elements, such as points, would leave most of each vector idle."""
        if not self._is_long or len(swept) < 2 or self._sizes[swept[0]] > SPACINGS[-1]:
            return swept
        return [swept[1], swept[0], *swept[2:]] if self._tile[swept[1]] >= 16 else swept

    def _is_temporary(self, slot: int) -> bool:
        return slot >= len(self._task.inputs) + len(self._task.outputs)

    def _in_scratch(self, needed_later: set[int]) -> dict[int, int]:
        """The bytes of each temporary that need only hold a tile. Its strides become a tile's."""
        scratch: dict[int, int] = {}
        for slot in self._written:
            if not self._is_temporary(slot) or slot in needed_later:
                continue
            size, strides = self._slots[slot].dtype.itemsize, []
            for stride, share in zip(self._strides[slot], self._tile, strict=True):
                strides.append(size if stride else 0)
                size *= share if stride else 1
            if size + sum(scratch.values()) <= MOST_SCRATCH_BYTES:
                scratch[slot], self._strides[slot] = size, strides
        return scratch

    def _spans_tiles(self, slot: int) -> bool:
        """Whether tiles that may be on different threads accumulate into one element of it."""
        swept = self._swept[[slot in stage.writes for stage in self._stages].index(True)]
        return any(self._tile[i] < self._sizes[i] and not self._strides[slot][i] for i in swept)

    def launches(self) -> list[_Parts]:
        """Its own, and then one to fold each sum of which the chunks have copies."""
        sizes = {
            slot: math.prod(within(self._task.shape, self._slots[slot].extent))
            for slot in self._given
            if slot in self._written and self._is_temporary(slot)
        }
        shared = [slot for slot in sizes if self._spans_tiles(slot)]
        elements = math.prod(self._sizes)
        tiles = math.prod(-(-size // n) for size, n in zip(self._sizes, self._tile, strict=True))
        room = elements // (PARTIAL_SHARE * sum(map(sizes.__getitem__, shared)) or 1)
        chunk = applied(_chunk, tiles, elements, room, bool(shared))
        temporaries, apart = [], {}
        for slot, size in sizes.items():
            (dtype, _, reduction), copies = self._slots[slot], 1
            if slot in shared:
                copies, apart[slot] = -(-tiles // chunk), size * dtype.itemsize
            temporaries.append(Temporary(slot, size, dtype, reduction, copies))
        kernel, words = self._compiled(chunk, apart)
        job = kernel, tiles, chunk, [*self._task.scalars, *words], elements
        folds = [each.fold() for each in temporaries if each.copies > 1]
        return [_Parts(job, tuple(self._given), tuple(temporaries)), *folds]

    def _compiled(self, chunk: int, apart: dict[int, int]) -> tuple[MachineCode, list[int]]:
        spare = self._levels - len(self._sizes)
        whole = [stage for stage in self._stages if stage.extent == self._stages[0].extent]
        busiest, is_one_pass = max(whole, key=_work), len(whole) == 1
        streamed = [slot for slot in self._streamed() if not is_one_pass or slot in busiest.reads]
        ahead = [streamed if stage is busiest else [] for stage in self._stages]
        sweeps = tuple(map(self._sweep, self._stages, self._swept, ahead))
        scalars = len(self._task.scalars)
        variant = Variant(
            sweeps, len(self._given), len(self._scratch), self._levels, scalars, is_one_pass
        )
        quickly = not any(sweep.has_work_to_hoist for sweep in sweeps)
        return native_kernel(emit, variant, quickly=quickly), parameters(
            chunk,
            [*zip(self._sizes, self._tile, strict=True), *[(1, 1)] * spare],
            [(apart.get(slot, 0), self._strides[slot] + [0] * spare) for slot in self._given],
            list(self._scratch.values()),
            list(map(self._nest, self._stages, self._swept, ahead)),
        )

    def _streamed(self) -> list[int]:
        """The inputs and outputs of which each tile has a dense part of its own."""
        return [
            slot
            for slot in self._given
            if self._slots[slot].extent == self._stages[0].extent
            and self._strides[slot][0] == self._slots[slot].dtype.itemsize
        ]

    def _sweep(self, stage: Stage, swept: Sequence[int], ahead: Sequence[int]) -> Sweep:
        arrays, own = [*self._given, *self._scratch], stage.reads + stage.writes
        return Sweep(
            stage.expressions,
            tuple(map(arrays.index, own)),
            tuple(self._access(slot, swept, slot in stage.writes) for slot in own),
            tuple((arrays.index(slot), self._access(slot, swept, False)) for slot in ahead),
            self._reduces_columns(stage, swept),
        )

    def _access(self, slot: int, swept: Sequence[int], is_written: bool) -> Access:
        dtype, _, reduction = self._slots[slot]
        stride = self._strides[slot][swept[0]] if swept else dtype.itemsize
        step = Step.STRIDED if stride else Step.BROADCAST
        step = Step.ADJACENT if stride == dtype.itemsize else step
        may_shuffle = step is Step.STRIDED and dtype.itemsize >= 4 and self._is_long
        spacing = next((n for n in SPACINGS if may_shuffle and stride == n * dtype.itemsize), 1)
        return Access(dtype, step, reduction if is_written else None, spacing)

    def _reduces_columns(self, stage: Stage, swept: Sequence[int]) -> bool:
        """Whether all that it writes is reduced along the second loop, and not the first."""
        written = (self._strides[slot] for slot in stage.writes)
        return len(swept) > 1 and all(s[swept[0]] and not s[swept[1]] for s in written)

    def _nest(
        self, stage: Stage, swept: Sequence[int], ahead: Sequence[int]
    ) -> list[tuple[int, list[int]]]:
        slots = [*stage.reads, *stage.writes, *ahead]
        levels = [(loop, [self._strides[slot][loop] for slot in slots]) for loop in swept]
        if all(self._slots[slot].reduction == "some" for slot in stage.writes):
            levels = [
                (loop if any(self._strides[s][loop] for s in stage.writes) else self._levels, steps)
                for loop, steps in levels
            ]
        return levels + [(self._levels, [0] * len(slots))] * (self._levels - len(swept))
