"""The one kernel behind convolution, its transpose and pooling, in float32.

A unit of work is a band of results for a block of filters. It copies the patches of some channels,
adds their taps into sums that stay in cache, and at last writes those out through the epilogue.
Its scratch memory is of one size, and the order of each sum depends on the shapes alone.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from opsreg.catalogue.nn.windows import Sliding, Windows
from opsreg.core import threads
from opsreg.core.dtypes import FLOAT32, Array
from opsreg.core.kernel import Call
from opsreg.core.spec import sizes_of

from ...common.layout import broadcast_strides
from ...portable.nn.windows import LONG_SUM, overlap
from ..arrays.strided_copy import dense
from ..fusion.epilogue import NO_EPILOGUE, Epilogue, PostOp
from ..fusion.rows import Step
from ..jit.code import F32, Code, Value
from ..jit.compiler import native_kernel
from ..jit.vectors import ITEM, Block, Memory
from ..product.float_gemm import PRODUCTS_PER_ELEMENT, even_share, rounded_up, vector_lanes
from ..product.float_loops import BLOCK_DEPTH
from ..product.matrix import SQUARE, Matrix, floats, transpose
from ..threads.pool import Job, chunk_units
from .direct_loops import ENTRY_BYTES, SUM_VECTORS, Terms, Tiles, tile_height
from .patches import PATCH_VECTORS, Axis, Band, Patch, Patches, three_axes

BAND_VECTORS = 18
LONE_ROW_VECTORS = 96
"""The longest band. With one filter the patch is used once, so it should fit the nearest cache."""
MOST_OVERLAP = 256
"""With more windows than this on an element, the portable kernels add them in float64."""
UNIT_WORK = 4096
"""Small groups share a unit, up to this much work."""
MOST_ENTRIES = 2048
FEWEST_FILTERS = 32
"""To make enough units for several threads, a patch is copied for blocks as small as this."""
USUAL_FILTERS = 128
UNITS_PER_THREAD = 4


class Layer(NamedTuple):
    """`channels` and `filters` are those of one group: what it reads, and what it makes."""

    batch: int
    groups: int
    channels: int
    filters: int
    windows: Windows

    @classmethod
    def of(cls, call: Call, is_transposed: bool = False) -> "Layer":
        """The plain convolution that has the call's weights. A transposed one is its adjoint."""
        (batch, _, *image), (outputs, channels, *kernel) = map(sizes_of, call.inputs[:2])
        sliding, groups = Sliding.of(call.attributes), call.attributes["group"]
        windows = (sliding.onto if is_transposed else sliding.over)(image, kernel)
        return cls(batch, groups, channels, outputs // groups, windows)

    @property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.windows)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its result."""
        return self.batch, self.groups * self.filters, *(axis.count for axis in self.windows)


class _Sizes(NamedTuple):
    """The first parameters. The epilogue's scalars follow, then y's and its operands' strides."""

    groups: Any
    channels: Any
    filters: Any
    block_groups: Any
    block_channels: Any
    block_filters: Any
    block_terms: Any
    group_stride: Any
    channel_stride: Any
    filter_stride: Any
    span: Any
    layers: Any
    rows: Any
    columns: Any
    layer_phases: Any
    row_phases: Any
    column_phases: Any


Convolve = Callable[[Array, Array, Array, Sequence[Array]], None]
"""Takes x, the weights, a y in C order to fill, and the epilogue's operands."""


def direct_conv(
    layer: Layer,
    epilogue: Epilogue = NO_EPILOGUE,
    *,
    transposed: bool = False,
    shares_weights: bool = False,
    is_maximum: bool = False,
) -> Convolve | None:
    """None if the windows are too large for the scratch memory.

    The weights are (groups, filters, channels, *kernel), with filters and channels swapped if
    `transposed`, and without groups if `shares_weights`. The epilogue's operands are seen as
    (batch, groups * filters, results).
    """
    axes, lanes = three_axes(layer.windows, transposed), vector_lanes()
    height = tile_height(layer.filters, lanes)
    patch = _patch(axes, layer, lanes, height) if axes else None
    if patch is None or (transposed and overlap(layer.windows) > MOST_OVERLAP):
        return None
    post_op, scalars, operands = epilogue

    @cache
    def prepare(thread_count: int) -> tuple[Job, tuple[Array, ...]]:
        """The threads decide how the filters are divided, which has no bearing on any sum."""
        sizes = _sizes(layer, patch, height, transposed, shares_weights)
        bands = layer.batch * -(-layer.groups // sizes.block_groups) * patch.bands
        sizes = sizes._replace(block_filters=_shared_filters(sizes, bands, height, thread_count))
        plane = sizes.layers * sizes.rows * sizes.columns * ITEM
        words = [*sizes, *scalars, layer.groups * layer.filters * plane, plane]
        for operand in operands:
            words += broadcast_strides(operand.shape, operand.strides, 3)[:2]
        kernel = native_kernel(_emit, lanes, height, is_maximum, len(patch.phases) > 1, post_op)
        units = bands * -(-layer.filters // sizes.block_filters)
        work = layer.batch * layer.groups * _group_work(layer, patch)
        job = Job(kernel, units, chunk_units(units, work), words, work)
        return job, (patch.words(), *_tables(patch, sizes, height))

    def convolve(x: Array, weights: Array, y: Array, others: Sequence[Array]) -> None:
        job, tables = prepare(threads.get_num_threads())
        x, weights, *others = map(dense, (x, weights, *others))
        job.run((x, weights, *tables, y, *others))

    return convolve


def surely_fits(layer: Layer) -> bool:
    """Whether `direct_conv` takes it untransposed. Its smallest patch has a vector for a tap."""
    spans = (a.size + abs(a.before) + a.reach + 64 * a.stride for a in layer.windows)
    is_near = (layer.batch + 64) * 2 + 4 * math.prod(spans) < 2**29
    return is_near and len(layer.windows) <= 3 and layer.taps <= PATCH_VECTORS // 4


def _patch(axes: Sequence[Axis], layer: Layer, lanes: int, height: int) -> Patch | None:
    phases = math.prod(len(axis.phases) for axis in axes)
    longest = BAND_VECTORS if height > 1 else max(LONE_ROW_VECTORS // phases, BAND_VECTORS)
    longest = min(longest, SUM_VECTORS // (phases * height)) * lanes
    # With one row, a multiply-add waits for a load that straddles two cache lines.
    return Patch.best(axes, lanes, longest, layer.taps * max(2, min(layer.filters, USUAL_FILTERS)))


def _group_work(layer: Layer, patch: Patch) -> int:
    terms = layer.channels * layer.taps // len(patch.phases)
    results = math.prod(axis.results for axis in patch.axes)
    return layer.filters * results * max(1, terms // PRODUCTS_PER_ELEMENT)


def _sizes(layer: Layer, patch: Patch, height: int, transposed: bool, shared: bool) -> _Sizes:
    """With the largest blocks that the scratch memory holds."""
    _, groups, channels, filters, _ = layer
    taps, phases = layer.taps, len(patch.phases)
    entries = min(2 * BLOCK_DEPTH * phases, MOST_ENTRIES)
    block_channels = even_share(channels, min(patch.most_channels, max(1, entries // taps)))
    # Sums that wait for further channels need room for the whole block of filters.
    room = SUM_VECTORS * patch.lanes // (phases * patch.span * height) * height
    longest_sum = min(BLOCK_DEPTH, LONG_SUM * channels)
    layers, rows, columns = patch.axes
    return _Sizes(
        groups=groups,
        channels=channels,
        filters=filters,
        block_groups=even_share(groups, max(1, UNIT_WORK // _group_work(layer, patch))),
        block_channels=block_channels,
        block_filters=room if block_channels < channels else rounded_up(filters, height),
        block_terms=even_share(block_channels * max(map(len, patch.phases)), longest_sum),
        group_stride=0 if shared else filters * channels * taps * ITEM,
        channel_stride=(filters if transposed else 1) * taps * ITEM,
        filter_stride=(1 if transposed else channels) * taps * ITEM,
        span=patch.span,
        layers=layers.results,
        rows=rows.results,
        columns=columns.results,
        layer_phases=len(layers.phases),
        row_phases=len(rows.phases),
        column_phases=len(columns.phases),
    )


def _shared_filters(sizes: _Sizes, bands: int, height: int, thread_count: int) -> int:
    """The filters in a block: as many as may be, while each thread has about as many units."""
    blocks = -(-sizes.filters // sizes.block_filters)
    while (
        bands * blocks % thread_count
        and bands * blocks < UNITS_PER_THREAD * thread_count
        and (blocks + 1) * FEWEST_FILTERS <= sizes.filters
    ):
        blocks += 1
    return rounded_up(-(-sizes.filters // blocks), height)


def _tables(patch: Patch, sizes: _Sizes, height: int) -> tuple[Array, Array]:
    """Each phase's first entry and taps; and the entries of a block of channels, by phase."""
    phases, channels = patch.phases, np.arange(sizes.block_channels)[:, None, None]
    steps = channels * [sizes.channel_stride, patch.size * ITEM, sizes.channel_stride]
    pairs = (np.array(taps, np.int64).reshape(-1, 2) * ITEM for taps in phases)
    parts = [(steps + each[:, (0, 1, 0)]).reshape(-1, 3) for each in pairs]
    entries = np.ascontiguousarray(np.concatenate(parts))
    # While one tile's weights are used, the rows of the next are fetched in turn.
    entries[:, 2] += (height + np.arange(len(entries)) % height) * sizes.filter_stride
    counts = [len(taps) for taps in phases]
    firsts = itertools.accumulate((count * sizes.block_channels for count in counts), initial=0)
    return np.array(list(zip(firsts, counts, strict=False)), np.int64), entries


def _emit(code: Code, *variant: Any) -> None:
    kernel = _Kernel(code, *variant)
    sizes, bands = kernel.sizes, kernel.patches.layout.bands
    filter_blocks = (sizes.filters + sizes.block_filters - 1) // sizes.block_filters
    group_blocks = (sizes.groups + sizes.block_groups - 1) // sizes.block_groups
    for unit in code.units():
        band = kernel.patches.band(unit // filter_blocks % bands)
        planes = unit // filter_blocks // bands
        image, first = planes // group_blocks, planes % group_blocks * sizes.block_groups
        first_filter = unit % filter_blocks * sizes.block_filters
        for group in code.range(first, sizes.groups.at_most(first + sizes.block_groups)):
            kernel.compute(image, group, band, first_filter)


class _Kernel:
    def __init__(
        self, code: Code, lanes: int, height: int, is_maximum: bool, phased: bool, post_op: PostOp
    ) -> None:
        parameters = code.arguments[1]
        self.code, self.lanes, self.height, self.post_op = code, lanes, height, post_op
        self.is_maximum, self.phased = is_maximum, phased
        self.sizes = sizes = parameters.fields(_Sizes)
        arrays = code.pointers(6 + len(post_op.steps))
        self.x, self.weights, layout, self.phase_table, self.entries, *self.outputs = arrays
        self.patches = Patches(layout, lanes, -math.inf if is_maximum else 0)
        self.scalars = post_op.scalars(parameters.offset(len(sizes) * 8))
        self.strides = parameters.offset((len(sizes) + post_op.scalar_count) * 8)
        phases = sizes.layer_phases * sizes.row_phases * sizes.column_phases
        self.phases = phases if phased else code.constant(1)
        self.sums = code.array(F32, SUM_VECTORS * lanes)
        self.sums_stride = self.phases * sizes.span * ITEM
        self.line = code.array(F32, SUM_VECTORS * lanes // height) if phased else self.sums

    def compute(self, image: Value, group: Value, band: Band, first: Value) -> None:
        """A band of results, for the block of filters from `first` on."""
        code, sizes, patches = self.code, self.sizes, self.patches
        stop = sizes.filters.at_most(first + sizes.block_filters)
        kept_stride = (sizes.block_channels < sizes.channels).select(self.sums_stride, 0)
        for done in code.range(0, sizes.channels, sizes.block_channels):
            channels = (sizes.channels - done).at_most(sizes.block_channels)
            is_last = done + channels >= sizes.channels
            plane = (image * sizes.groups + group) * sizes.channels + done
            patches.copy(self.x.offset(plane * patches.plane_bytes), channels, band)
            weights = self.weights.offset(group * sizes.group_stride + done * sizes.channel_stride)
            for top in code.range(first, stop, self.height):
                # Filters past the last are computed as the last one again, and not written.
                filters = [(top + i).at_most(stop - 1) for i in range(self.height)]
                rows = [weights.offset(each * sizes.filter_stride) for each in filters]
                sums, made = self.sums.offset((top - first) * kept_stride), group * sizes.filters
                prefetch = partial(self._prefetch, is_last, image, made + top, band)
                self._add(rows, sums, band, channels, done.equals(0), prefetch)
                with code.when(is_last):
                    for i in code.range(0, (stop - top).at_most(self.height)):
                        planes = self._planes(image, made + top + i)
                        self._write(sums.offset(i * self.sums_stride), planes, band)

    def _add(
        self,
        rows: Sequence[Value],
        sums: Value,
        band: Band,
        channels: Value,
        is_first: Value,
        prefetch: Callable[[Block], None],
    ) -> None:
        room, is_tall = self.patches.room, self.height > 1
        for phase in self.code.range(0, self.phases):
            entries = self.entries.offset(self.phase_table.word(2 * phase) * ENTRY_BYTES)
            count = channels * self.phase_table.word(2 * phase + 1)
            c = sums.offset(phase * self.sizes.span * ITEM)
            Tiles(rows, room, c, self.sums_stride, self.lanes, self.is_maximum, is_tall).compute(
                Terms(entries, count, self.sizes.block_terms, is_first),
                self.patches.span(band),
                prefetch if is_tall and not self.phased else None,
            )

    def _planes(self, image: Value, channel: Value) -> list[tuple[Value, Step]]:
        """Where a channel starts in y and in each of the epilogue's operands."""
        word, steps = self.strides.word, (Step.ADJACENT, *self.post_op.steps)
        return [
            (pointer.offset(image * word(2 * i) + channel * word(2 * i + 1)), step)
            for i, (pointer, step) in enumerate(zip(self.outputs, steps, strict=True))
        ]

    def _prefetch(self, when: Value, image: Value, channel: Value, band: Band, tile: Block) -> None:
        """Ask for the memory that a tile will be written to, while it is being computed."""
        corner = (band.layer * self.sizes.rows + band.row) * self.sizes.columns + band.column
        with self.code.when(when):
            for i in self.code.range(0, self.code.constant(self.height)):
                for pointer, step in self._planes(image, channel + i):
                    if step is Step.ADJACENT:
                        tile.prefetch(Memory(pointer.offset(corner * ITEM), FLOAT32))

    def _write(self, sums: Value, planes: list[tuple[Value, Step]], band: Band) -> None:
        for source, place, count in (self._phased_runs if self.phased else self._runs)(sums, band):
            y, *operands = (
                pointer.offset(place * ITEM) if step is Step.ADJACENT else pointer
                for pointer, step in planes
            )
            self.post_op.emit(self.scalars, [source, *operands, y], count)

    def _runs(self, sums: Value, band: Band) -> Iterator[tuple[Value, Value, Value]]:
        """A filter's results in dense runs: where each is, its place in y's plane, and its size."""
        sizes, pitch = self.sizes, self.patches.layout.pitch
        is_one = pitch.equals(sizes.columns) & band.columns.equals(pitch)
        count = is_one.select(band.rows * pitch, band.columns)
        for row in self.code.range(0, is_one.select(1, band.rows)):
            place = (band.layer * sizes.rows + band.row + row) * sizes.columns + band.column
            yield sums.offset(row * pitch * ITEM), place, count

    def _phased_runs(self, sums: Value, band: Band) -> Iterator[tuple[Value, Value, Value]]:
        code, sizes, pitch = self.code, self.sizes, self.patches.layout.pitch
        column = band.column * sizes.column_phases
        count = (sizes.columns - column).at_most(band.columns * sizes.column_phases)
        first_layer = band.layer * sizes.layer_phases
        for outer in code.range(0, sizes.layer_phases.at_most(sizes.layers - first_layer)):
            for row in code.range(0, band.rows):
                top = (band.row + row) * sizes.row_phases
                for inner in code.range(0, sizes.row_phases.at_most(sizes.rows - top)):
                    phase = (outer * sizes.row_phases + inner) * sizes.column_phases
                    source = sums.offset((phase * sizes.span + row * pitch) * ITEM)
                    self._interleave(source, band.columns)
                    place = ((first_layer + outer) * sizes.rows + top + inner) * sizes.columns
                    yield self.line, place + column, count

    def _interleave(self, source: Value, columns: Value) -> None:
        """Put the phases of a row into `line`, in the order of y."""
        code, phases = self.code, self.sizes.column_phases
        rows = Matrix(source, self.sizes.span * ITEM)
        with code.when(phases.equals(2)):
            for column in code.range(0, columns, SQUARE):
                even, odd = (floats(rows.at(i, column), SQUARE) for i in range(2))
                for i, half in enumerate(even.interleaved(odd)):
                    self.line.offset((2 * column + i * SQUARE) * ITEM).store(half)
        with code.when(phases.differs(2)):
            transpose(Matrix(self.line, phases * ITEM), rows, phases, columns, masks_edges=True)
