"""Copies the part of an image under a band of windows into scratch memory that stays in cache.

In that patch, padding is filled in and strides are taken out, so each tap of all the band's windows
is one dense run. Taps that are a whole number of strides apart share a copy. Along a row that
leaves gaps, whose results are computed and dropped, so there a copy for each tap may be quicker.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from opsreg.catalogue.nn.windows import WindowAxis, Windows
from opsreg.core.dtypes import FLOAT32, Array

from ..jit.code import F32, I32, Value, Variable
from ..jit.vectors import ITEM, Block, Memory, lane_numbers
from ..product.float_gemm import even_share, rounded_up

PATCH_VECTORS = 4096
"""The room for the patches of a block of channels: a quarter of a second-level cache."""
SPARE_VECTORS = 2
"""Runs are written and read past their end."""
MOST_TAPS = 4096
MOST_PHASES = 1024
NARROW_BAND = 64
COPY_CYCLES = 4
ROW_CYCLES = 12
"""Rough costs, to choose a band by: of copying a vector, and of starting a row of results."""

_ONE = WindowAxis(size=1, kernel=1, count=1)


class Axis(NamedTuple):
    """Result `i * len(phases) + p` reads `i * step + offset`, for each (tap, offset) of phase p."""

    size: int
    results: int
    step: int
    phases: list[list[tuple[int, int]]]

    @classmethod
    def of(cls, axis: WindowAxis, transposed: bool) -> "Axis":
        """A transposed convolution is a plain one for each phase of its stride."""
        starts = [(tap, tap * axis.dilation - axis.before) for tap in range(axis.kernel)]
        if not transposed:
            return cls(axis.size, axis.count, axis.stride if axis.count > 1 else 1, [starts])
        phases: list[list[tuple[int, int]]] = [[] for _ in range(axis.stride)]
        for tap, start in starts:
            phases[start % axis.stride].append((tap, -(start // axis.stride)))
        return cls(axis.count, axis.size, 1, phases)

    @property
    def positions(self) -> int:
        return -(-self.results // len(self.phases))

    @property
    def offsets(self) -> list[int]:
        return sorted({offset for taps in self.phases for _, offset in taps})


def three_axes(windows: Windows, transposed: bool = False) -> list[Axis] | None:
    """Depth, height and width. None if the windows are too large for a table of their taps."""
    merged: list[WindowAxis] = []
    for axis in windows:
        if merged and merged[-1].is_pointwise and axis.is_pointwise:
            size = merged.pop().size * axis.size
            merged.append(WindowAxis(size, 1, size))
        elif not (axis.is_pointwise and axis.size == 1):
            merged.append(axis)
    # A kernel compares positions in 32 bits, some vectors past the last window too.
    farthest = (a.size + a.before + a.reach + 64 * a.stride for a in merged)
    if (
        len(merged) > 3
        or max(farthest, default=0) >= 2**29
        or math.prod(axis.kernel for axis in merged) > MOST_TAPS
        or (transposed and math.prod(axis.stride for axis in merged) > MOST_PHASES)
    ):
        return None
    return [Axis.of(axis, transposed) for axis in (_ONE, _ONE, _ONE, *merged)[-3:]]


class _Copies(NamedTuple):
    """Along one axis: copy i holds positions a step apart from `starts[i]` on."""

    starts: list[int]
    extra: int
    """How much longer a copy is than the band."""
    places: dict[int, tuple[int, int]]
    """For each offset, its copy and how far into that it starts."""

    @classmethod
    def along(cls, axis: Axis, shared: bool) -> "_Copies":
        firsts: dict[int, tuple[int, int]] = {}
        places = {}
        for offset in axis.offsets:
            key = offset % axis.step if shared else offset
            copy, start = firsts.setdefault(key, (len(firsts), offset))
            places[offset] = copy, (offset - start) // axis.step
        extra = max(skipped for _, skipped in places.values())
        return cls([start for _, start in firsts.values()], extra, places)


class Patch:
    """The layout of one channel's patch, for bands of `rows` by `columns` positions."""

    def __init__(
        self, axes: Sequence[Axis], copies: Sequence[_Copies], rows: int, columns: int, lanes: int
    ) -> None:
        self.axes, self._copies, self.rows, self.columns = axes, copies, rows, columns
        self.lanes = lanes
        self.pitch = columns + copies[2].extra
        self.span = rounded_up((rows - 1) * self.pitch + columns, lanes)
        """The length of a tap's run, gaps included."""
        self._area = rounded_up((rows + copies[1].extra) * self.pitch, lanes)
        self._count = math.prod(len(each.starts) for each in copies)
        # An odd number of vectors spreads the channels over the sets of a cache.
        self.size = ((self._count * self._area // lanes + SPARE_VECTORS) | 1) * lanes
        self.most_channels = PATCH_VECTORS * lanes // self.size
        self._down, self._across = -(-axes[1].positions // rows), -(-axes[2].positions // columns)
        self.bands = axes[0].positions * self._down * self._across

    @classmethod
    def best(cls, axes: Sequence[Axis], lanes: int, longest: int, cycles: int) -> "Patch | None":
        """The quickest with a span up to `longest`, where a vector of results takes `cycles`."""
        depth, width = _Copies.along(axes[0], False), axes[2].positions
        down, across = ([_Copies.along(a, shared) for shared in (True, False)] for a in axes[1:])
        while longest >= lanes:
            patches = []
            for along, widest in itertools.product(across, (longest, min(longest, NARROW_BAND))):
                columns = min(width, rounded_up(even_share(width, widest), lanes))
                tallest = 1 + (longest - columns) // (columns + along.extra)
                rows = even_share(axes[1].positions, tallest)
                fewest = min(down, key=lambda each: len(each.starts) * (rows + each.extra))
                patches.append(cls(axes, (depth, fewest, along), rows, columns, lanes))
            if fitting := [patch for patch in patches if patch.most_channels]:
                return min(fitting, key=lambda patch: patch._cycles(cycles))
            longest = longest // 2 // lanes * lanes
        return None

    def _cycles(self, cycles: int) -> float:
        """For the whole image. A tile may end with half a vector."""
        copied = self._count * (self.rows + self._copies[1].extra) * -(-self.pitch // self.lanes)
        length = rounded_up((self.rows - 1) * self.pitch + self.columns, self.lanes // 2)
        runs = 1 if self._across == 1 and self.pitch == self.columns else self.rows
        computed = length / self.lanes * cycles + runs * ROW_CYCLES
        whole_bands = math.prod(axis.positions for axis in self.axes) / (self.rows * self.columns)
        # Each band reads all the weights again, which is counted as a quarter of a vector.
        return self.bands * (copied * COPY_CYCLES + cycles / 4) + whole_bands * computed

    @cached_property
    def phases(self) -> list[list[tuple[int, int]]]:
        """For each phase, its taps: the number in the kernel, and where the tap's run starts."""
        phases, copy_size = [[(0, 0)]], self._count * self._area
        for axis, copies, skip in zip(self.axes, self._copies, (0, self.pitch, 1), strict=True):
            kernel, copy_size = sum(map(len, axis.phases)), copy_size // len(copies.starts)
            at = {offset: i * copy_size + n * skip for offset, (i, n) in copies.places.items()}
            phases = [
                [(i * kernel + j, start + at[offset]) for i, start in outer for j, offset in inner]
                for outer, inner in itertools.product(phases, axis.phases)
            ]
        return phases

    def words(self) -> Array:
        """The `_Layout` and the corners that `Patches` reads."""
        down = self.axes[1]
        words = [
            *(axis.size for axis in self.axes),
            *(axis.step for axis in self.axes),
            *(axis.positions for axis in self.axes[1:]),
            *(self.rows, self.columns, self._down, self._across, self.bands),
            *(self.pitch, self._copies[1].extra, self._area, self._count, self.size),
        ]
        for layer, top, left in itertools.product(*(each.starts for each in self._copies)):
            words += layer, top, left, -(top // down.step), -((top - down.size) // down.step)
        return np.array(words, np.int64)


class _Layout(NamedTuple):
    """Sizes are in elements. A `_Corner` for each copy follows."""

    depth: Any
    height: Any
    width: Any
    layer_step: Any
    row_step: Any
    column_step: Any
    all_rows: Any
    all_columns: Any
    rows: Any
    columns: Any
    down: Any
    across: Any
    bands: Any
    pitch: Any
    extra_rows: Any
    area: Any
    copies: Any
    size: Any


class _Corner(NamedTuple):
    """Where a copy starts in the image, and which of its rows are not padding."""

    layer: Any
    top: Any
    left: Any
    first_row: Any
    stop_row: Any


class Band(NamedTuple):
    """A rectangle of positions: its corner, and its size."""

    layer: Value
    row: Value
    column: Value
    rows: Value
    columns: Value


class Patches:
    """A kernel's side of a `Patch`. `room` holds the patches of a block of channels."""

    def __init__(self, words: Value, lanes: int, fill: float = 0) -> None:
        self.layout = words.fields(_Layout)
        self._corners = words.offset(len(self.layout) * 8)
        self._code, self._lanes, self._fill = words.code, lanes, fill
        self.room = words.code.array(F32, PATCH_VECTORS * lanes)
        self.plane_bytes = self.layout.depth * self.layout.height * self.layout.width * ITEM

    def band(self, number: Value) -> Band:
        p = self.layout
        row, column = number // p.across % p.down * p.rows, number % p.across * p.columns
        rows, columns = p.all_rows - row, p.all_columns - column
        layer = number // p.across // p.down
        return Band(layer, row, column, rows.at_most(p.rows), columns.at_most(p.columns))

    def span(self, band: Band) -> Value:
        span: Value = (band.rows - 1) * self.layout.pitch + band.columns
        return span

    def copy(self, image: Value, channels: Value, band: Band) -> None:
        """Fill the room from neighbouring channels, the first of which is at `image`."""
        code, stride = self._code, self.layout.column_step
        for step, is_taken in enumerate((stride.equals(1), stride.equals(2), stride > 2), 1):
            with code.when(is_taken):
                for number in code.range(0, self.layout.copies):
                    self._copy(image, channels, band, number, step)

    def _copy(self, image: Value, channels: Value, band: Band, number: Value, step: int) -> None:
        """Whole vectors are stored past a row's end, where the next row then overwrites them."""
        code, p, rows = self._code, self.layout, band.rows + self.layout.extra_rows
        corner = self._corners.offset(number * (len(_Corner._fields) * 8)).fields(_Corner)
        layer = corner.layer + band.layer * p.layer_step
        left = corner.left + band.column * p.column_step
        stop = layer.is_below(p.depth).select(corner.stop_row - band.row, 0)
        stop = stop.at_most(rows).at_least(0)
        first = (corner.first_row - band.row).at_most(stop).at_least(0)
        y = layer * p.height + corner.top + (band.row + first) * p.row_step
        image = image.offset((y * p.width + left) * ITEM)
        ahead = channels * self.plane_bytes
        for channel in code.range(0, channels):
            target = self.room.offset((channel * p.size + number * p.area) * ITEM)
            source = Variable(image.offset(channel * self.plane_bytes))
            self._pad(target, code.constant(0), first * p.pitch)
            for start in code.range(first * p.pitch, stop * p.pitch, p.pitch):
                self._copy_row(source.value, left, target.offset(start * ITEM), step, ahead)
                source.value = source.value.offset(p.row_step * p.width * ITEM)
            # A run's last vector reads past the rows, where a stale subnormal would be slow.
            self._pad(target, stop * p.pitch, rows * p.pitch + self._lanes)

    def _pad(self, target: Value, start: Value, stop: Value) -> None:
        fill = self._code.constant(self._fill, F32).splat(self._lanes)
        for place in self._code.range(start, stop, self._lanes):
            target.offset(place * ITEM).store(fill)

    def _copy_row(self, source: Value, left: Value, target: Value, step: int, ahead: Value) -> None:
        """`source` is column `left` of a row. `step` is the stride: 1, 2, or 3 for any other.

        The same row of a later channel, so many bytes `ahead`, is asked for.
        """
        code, p = self._code, self.layout
        # For a stride of 2, reading every element and dropping half is quicker than gathering.
        lanes = self._lanes * (2 if step == 2 else 1)
        gap = p.column_step if step > 2 else code.constant(1)
        stride = p.column_step if step > 2 else code.constant(step)
        numbers = lane_numbers(code, lanes, I32) * gap.cast("trunc", I32)
        places, width = Variable(numbers + left.cast("trunc", I32)), p.width.cast("trunc", I32)
        for column in code.range(0, p.pitch, self._lanes):
            block = Block(code, code.constant(0), lanes, places.value.is_below(width))
            start = source.offset(column * stride * ITEM)
            values = block.load(Memory(start, FLOAT32, gap * ITEM if step > 2 else None))
            block.prefetch(Memory(start.offset(ahead), FLOAT32))
            values = block.inside(values, self._fill)
            kept = values.pick(range(0, lanes, 2)) if step == 2 else values
            target.offset(column * ITEM).store(kept)
            places.value += (stride * self._lanes).cast("trunc", I32)
