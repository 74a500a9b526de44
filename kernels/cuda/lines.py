"""Stages that reduce over the same axes, as one launch, or one for each sum if lines are few."""

from collections.abc import Collection, Hashable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import attrs
import cupy
import numpy as np

from opsreg.core.dtypes import Array
from opsreg.formula.expr import Extent

from ..common.stages import Stage
from .line_source import LineSource
from .walks import Launch, Setting

WARP, SMALL_BLOCK, LARGEST_BLOCK = 32, 128, 512
ENOUGH_BLOCKS = 4096
"""Enough to fill any GPU. It is the same on all of them, so that they round a sum alike."""
FEW_BLOCKS = 32
"""With fewer, several sums in turn are worth a launch each."""
TILES_A_SHARE = 4


def power_of_two(at_least: int, most: int) -> int:
    return min(most, 1 << (at_least - 1).bit_length())


class _Grid(NamedTuple):
    is_adjacent: bool
    """Whether the innermost loop is along the line."""
    team: int
    """The threads that work on one line."""
    lines: int
    shares: int = 1

    @classmethod
    def of(cls, is_adjacent: bool, threads: int, lines: int) -> "_Grid":
        most = LARGEST_BLOCK if is_adjacent else LARGEST_BLOCK // power_of_two(lines, WARP)
        return cls(is_adjacent, power_of_two(threads, most), lines)

    @property
    def teams(self) -> int:
        """In one block."""
        if self.is_adjacent:
            return 1 if self.team > WARP else SMALL_BLOCK // self.team
        return max(power_of_two(self.lines, WARP), SMALL_BLOCK // self.team)

    @property
    def block(self) -> tuple[int, int]:
        return (self.team, self.teams) if self.is_adjacent else (self.teams, self.team)

    @property
    def blocks(self) -> int:
        return -(-self.lines // self.teams)


def line_launches(
    stages: Sequence[Stage], kept: Extent, read_later: Collection[int], setting: Setting
) -> Iterator[Launch]:
    """Every stage sweeps the same axes, or else has one value for each line."""
    lines = _Lines.of(stages, kept, setting)
    sums = [stage for stage in stages if _accumulated(stage, setting)]
    grid = lines.grid
    tiles = setting.size(stages[0].extent - kept) // (grid.team * lines.pack * lines.batches)
    shares = min(ENOUGH_BLOCKS // grid.blocks, tiles // TILES_A_SHARE)
    if shares <= 1 or (len(sums) > 1 and (grid.blocks >= FEW_BLOCKS or shares < TILES_A_SHARE)):
        yield lines.launch(stages, grid, [], read_later)
        return
    partial: list[int] = []
    rest = list(stages)
    while rest or partial:
        count = next((i + 1 for i, s in enumerate(rest) if _accumulated(s, setting)), len(rest))
        piece, rest = rest[:count], rest[count:]
        sweeps = any(stage.extent != kept for stage in piece)
        joining = _Grid.of(grid.is_adjacent, shares, grid.lines)
        own = grid._replace(shares=shares) if sweeps else joining
        later = {*read_later, *(slot for stage in rest for slot in stage.reads)}
        yield lines.launch(piece, own, partial, later, shares)
        partial = _accumulated(piece[-1], setting) if piece else []


def _accumulated(stage: Stage, setting: Setting) -> list[int]:
    return [slot for slot in stage.writes if setting.slots[slot].reduction]


@attrs.frozen
class _Lines:
    setting: Setting
    swept: Extent
    kept: Extent
    pack: int
    batches: int
    grid: _Grid

    @classmethod
    def of(cls, stages: Sequence[Stage], kept: Extent, setting: Setting) -> "_Lines":
        swept = stages[0].extent
        touched = sorted({slot for stage in stages for slot in stage.reads + stage.writes})
        walks, is_kept = setting.walks(swept, touched, kept)
        pack = setting.pack(swept, touched)
        is_packed = any(walks.has_packed_rows(position, pack) for position in range(len(touched)))
        if is_kept[0] or walks.loops[0].size % pack or not is_packed:
            pack = 1
        held = sum(not setting.slots[slot].extent <= kept for slot in touched)
        batches = (4 if held <= 4 else 2) * (2 if pack == 1 else 1)
        threads = -(-setting.size(swept - kept) // (pack * batches))
        grid = _Grid.of(not is_kept[0], threads, setting.size(kept))
        return cls(setting, swept, kept, pack, batches, grid)

    def launch(
        self,
        stages: Sequence[Stage],
        grid: _Grid,
        partial_in: Sequence[int],
        read_later: Collection[int],
        shares: int = 1,
    ) -> Launch:
        setting = self.setting
        made = [*partial_in, *(slot for stage in stages for slot in stage.writes)]
        partial_out = _accumulated(stages[-1], setting) if grid.shares > 1 else []
        new = [s for s in made if setting.is_temporary(s) and (s in read_later or s in partial_out)]
        touched = {*made, *(slot for stage in stages for slot in stage.reads)}
        used = sorted(
            s for s in touched if s in new or s not in made or not setting.is_temporary(s)
        )
        narrow = setting.rounds_to_16_bits
        source = LineSource(setting.slots, self.kept, stages, used, partial_in, partial_out, narrow)
        kernel, fixed = self._compiled(source, grid)
        keys = [(s, "shares") if s in partial_out else s for s in used]
        sizes = {slot: setting.size(setting.slots[slot].extent) for slot in new}
        allocated = [
            (key, sizes[slot] * (shares if slot in partial_out else 1), setting.slots[slot].dtype)
            for slot, key in zip(used, keys, strict=True)
            if slot in new
        ]
        keys += [(slot, "shares") for slot in partial_in]
        blocks, block, last = (grid.blocks, grid.shares), grid.block, np.int64(shares)

        def launch(arrays: MutableMapping[Hashable, Array]) -> None:
            for key, size, dtype in allocated:
                arrays[key] = cupy.ndarray(size, dtype)
            kernel(blocks, block, (*[arrays[key] for key in keys], *fixed, last))

        return launch

    def _compiled(self, source: LineSource, grid: _Grid) -> tuple[Any, tuple[Array, ...]]:
        """The kernel, and its arguments after the arrays."""
        arrays = [*source.arrays, *source.partial_in]
        walks, is_kept = self.setting.walks(self.swept, arrays, self.kept)
        kept, along = (
            [x for x, k in zip(walks.loops, is_kept, strict=True) if k is each]
            for each in (True, False)
        )
        packed = [walks.has_packed_rows(position, self.pack) for position in range(len(arrays))]
        # The last tile's index may pass the end by a whole tile.
        tile = grid.shares * grid.team * self.pack * self.batches
        macros = walks.macros(len(arrays), packed, overshoot=tile)
        macros |= {"PACK": self.pack, "BATCHES": self.batches, "LARGEST_BLOCK": LARGEST_BLOCK}
        macros |= {"ADJACENT": int(grid.is_adjacent)}
        kernel = self.setting.kernel("lines", source.stages, walks, macros, source.text())
        return kernel, (self.setting.scalars, walks.argument(kept), walks.argument(along))
