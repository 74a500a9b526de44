"""Cuts a formula's work into tiles, so that several stages run on each while it is in cache."""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from opsreg.formula.expr import Extent

from ...common.elementwise import within
from ...common.stages import Schedule, Stage
from ..threads.pool import CHUNK_ELEMENTS, MOST_CHUNKS

TILE_ELEMENTS = 4096
"""With a few arrays of float32, as much as a first-level cache holds."""
SHORTEST_RUN = 256
"""How little of the innermost axis a tile may take. Less would waste what memory fetches ahead."""
LONG_RUN = 1024
"""With runs this long, a tile that is not dense in memory is read as quickly as one that is."""
LARGEST_TILE = 2**19
"""Past this a tile leaves the second-level cache, and its stages may as well run in turn."""
FEWEST_TILES = 8


class Group(NamedTuple):
    """Stages that run together on each tile."""

    stages: list[Stage]
    cut: Extent
    """The axes that tiles may be cut along: no stage needs a value from beyond its own tile."""


def groups(schedule: Schedule, shape: Sequence[int], order: Sequence[int]) -> Iterator[Group]:
    """`order` has the axes, innermost first."""
    waiting = list(schedule.stages)
    while waiting:
        first, *others = waiting
        group, waiting = Group([first], first.extent), []
        for stage in others:
            cut = _cut_with(stage, group, waiting, schedule)
            if cut == group.cut or (cut is not None and _is_worthwhile(group, cut, shape, order)):
                group = Group([*group.stages, stage], cut)
            else:
                waiting.append(stage)
        if _is_needlessly_strided(group, shape, order):
            group, waiting = Group([first], first.extent), others
        yield group


def _is_needlessly_strided(group: Group, shape: Sequence[int], order: Sequence[int]) -> bool:
    """Whether its tiles are not dense in memory, though only one stage sweeps all of a tile."""
    whole = group.stages[0].extent
    axes = [axis for axis in order if axis in whole]
    if axes and shape[axes[0]] >= FEWEST_TILES * LONG_RUN:
        return False
    may_cut = [axis in group.cut for axis in axes]
    return may_cut != sorted(may_cut) and all(each.extent != whole for each in group.stages[1:])


def _cut_with(
    stage: Stage, group: Group, waiting: Sequence[Stage], schedule: Schedule
) -> Extent | None:
    """The axes left to cut along if the stage joins, or None if it cannot."""
    # Sweeps of one extent keep their order, since the last may overwrite an input of the others.
    if any(other.extent == stage.extent or {*other.writes} & {*stage.reads} for other in waiting):
        return None
    if not stage.extent <= group.stages[0].extent:
        return None
    own = [slot for other in group.stages for slot in other.writes if slot in stage.reads]
    return group.cut.intersection(stage.extent, *(schedule.slots[slot].extent for slot in own))


def _is_worthwhile(group: Group, cut: Extent, shape: Sequence[int], order: Sequence[int]) -> bool:
    """A group gives up axes only if its tiles stay small, and enough to share out."""
    whole = group.stages[0].extent
    smallest = math.prod(within(tuple(shape), whole - cut))
    inner = [axis for axis in order if axis in whole]
    smallest *= min(SHORTEST_RUN, math.prod(shape[a] for a in takewhile(cut.__contains__, inner)))
    tiles = math.prod(within(tuple(shape), whole)) // smallest
    may_be_large = group.cut == whole and smallest <= LARGEST_TILE and tiles >= FEWEST_TILES
    return may_be_large or smallest <= 2 * CHUNK_ELEMENTS


def tile_sizes(sizes: Sequence[int], may_cut: Sequence[bool], stages: int) -> list[int]:
    """How much of each loop, innermost first, a tile takes. Threads have no say in it."""
    total = math.prod(sizes)
    wanted = TILE_ELEMENTS if stages > 1 else max(CHUNK_ELEMENTS, total // MOST_CHUNKS)
    taken = math.prod(size for size, cuts in zip(sizes, may_cut, strict=True) if not cuts)
    tile = []
    for level, (size, cuts) in enumerate(zip(sizes, may_cut, strict=True)):
        share = size
        if cuts:
            run = LONG_RUN if size >= FEWEST_TILES * LONG_RUN else SHORTEST_RUN
            most = max(wanted // taken, 1 if level else run)
            share = -(-size // max(1, round(size / most)))
            share = share if level else min(size, -(-share // 64) * 64)
            taken *= share
        tile.append(share)
    return tile
