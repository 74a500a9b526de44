"""The gradient of a convolution's weights, in float32, from the same patches as the convolution.

A unit of work is a block of the weights, summed over a share of the images' bands. The shares
depend on the shapes alone, and are added in float64.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from opsreg.core.dtypes import FLOAT32, FLOAT64, Array

from ..arrays.launching import job_for
from ..jit.code import F32, I8, Code, Value
from ..jit.vectors import ITEM, Block, Memory
from ..product.float_gemm import PRODUCTS_PER_ELEMENT, even_share, vector_lanes
from ..product.float_loops import BLOCK_DEPTH
from ..product.matrix import SQUARE, Matrix, transpose
from ..product.register_tile import RegisterTile
from .direct import LONE_ROW_VECTORS, Layer
from .direct_loops import ENTRY_BYTES, SUM_VECTORS, Terms, Tiles, tile_height
from .patches import Band, Patch, Patches, three_axes

BLOCK_VECTORS = 6
"""The filters in a block."""
SHARE_POSITIONS = 8192
SHARES_ELEMENTS = 1 << 22
"""The shares' sums together take this much memory, or as much as the image."""
ENOUGH_UNITS = 8
TAPS_AT_ONCE = 3


class _Sizes(NamedTuple):
    groups: Any
    channels: Any
    filters: Any
    taps: Any
    results: Any
    block_channels: Any
    block_filters: Any
    bands: Any
    share_bands: Any


def weight_gradient(layer: Layer) -> Callable[[Array, Array], Array] | None:
    """Takes x and g, and gives a vector. None if the windows are too large for the scratch."""
    batch, groups, channels, filters, windows = layer
    axes, lanes = three_axes(windows), vector_lanes()
    taps, is_tiled = layer.taps, filters > 2
    most_vectors = min(BLOCK_VECTORS, SUM_VECTORS // (taps + SQUARE))
    if axes is None or not most_vectors:
        return None
    # Neither kernel computes in a patch's gaps, so the patch that is quickest to copy is best.
    patch = Patch.best(axes, lanes, BLOCK_DEPTH if is_tiled else LONE_ROW_VECTORS * lanes, 0)
    if patch is None:
        return None
    results, bands = math.prod(axis.results for axis in axes), batch * patch.bands
    block_channels = block_filters = 1
    if is_tiled:
        block_filters = even_share(-(-filters // lanes), most_vectors) * lanes
        most_rows = SUM_VECTORS * lanes // block_filters - SQUARE
        block_channels = even_share(channels, min(patch.most_channels, most_rows // taps))
    blocks = groups * -(-channels // block_channels) * -(-filters // block_filters)
    weights = groups * filters * channels * taps
    wanted = -(-batch * results // (SHARE_POSITIONS * (1 if is_tiled else SQUARE)))
    wanted = max(wanted, min(-(-ENOUGH_UNITS // blocks), batch * results // (2 * BLOCK_DEPTH)))
    room = max(SHARES_ELEMENTS, batch * groups * channels * math.prod(a.size for a in axes))
    share_bands = -(-bands // max(1, min(wanted, room // weights)))
    shares = -(-bands // share_bands)
    sizes = _Sizes(
        groups, channels, filters, taps, results, block_channels, block_filters, bands, share_bands
    )
    starts = [start for _, start in patch.phases[0]]
    rows = np.add.outer(np.arange(block_channels) * patch.size, starts).astype(np.int64) * ITEM
    layout, work = patch.words(), batch * results * max(1, weights // PRODUCTS_PER_ELEMENT)
    job = job_for(_emit_tiled if is_tiled else _emit_dots, (lanes,), sizes, shares * blocks, work)

    def correlate(x: Array, g: Array) -> Array:
        sums = np.empty((shares, weights), FLOAT32)
        job.run((x, g, layout, rows, sums))
        return sums[0] if shares == 1 else sums.sum(0, FLOAT64).astype(FLOAT32)

    return correlate


class _Unit(NamedTuple):
    channels: Value
    filters: Value
    x: Value
    """The block's first channel in the first image, and so for g."""
    g: Value
    first_band: Value
    result: Value


class _Kernel:
    def __init__(self, code: Code, lanes: int) -> None:
        self.code, self.sizes = code, code.arguments[1].fields(_Sizes)
        self.x, self.g, layout, self.rows, self.shares = code.pointers(5)
        self.patches = Patches(layout, lanes)
        self.sums = code.array(F32, SUM_VECTORS * lanes)

    def units(self) -> Iterator[_Unit]:
        s = self.sizes
        filter_blocks = (s.filters + s.block_filters - 1) // s.block_filters
        channel_blocks = (s.channels + s.block_channels - 1) // s.block_channels
        for unit in self.code.units():
            first_filter = unit % filter_blocks * s.block_filters
            first_channel = unit // filter_blocks % channel_blocks * s.block_channels
            plane = unit // filter_blocks // channel_blocks
            share, group = plane // s.groups, plane % s.groups
            corner = ((plane * s.filters + first_filter) * s.channels + first_channel) * s.taps
            yield _Unit(
                (s.channels - first_channel).at_most(s.block_channels),
                (s.filters - first_filter).at_most(s.block_filters),
                self.x.offset((group * s.channels + first_channel) * self.patches.plane_bytes),
                self.g.offset((group * s.filters + first_filter) * s.results * ITEM),
                share * s.share_bands,
                self.shares.offset(corner * ITEM),
            )

    def bands(self, unit: _Unit) -> Iterator[tuple[Value, Band, Value]]:
        """Whether each is the first, the band with its patches copied, and its corner in g."""
        s, p, first = self.sizes, self.patches.layout, unit.first_band
        for number in self.code.range(first, s.bands.at_most(first + s.share_bands)):
            planes, band = number // p.bands * s.groups, self.patches.band(number % p.bands)
            x = unit.x.offset(planes * s.channels * self.patches.plane_bytes)
            self.patches.copy(x, unit.channels, band)
            corner = (band.layer * p.all_rows + band.row) * p.all_columns + band.column
            g = unit.g.offset((planes * s.filters * s.results + corner) * ITEM)
            yield number.equals(first), band, g


def _emit_tiled(code: Code, lanes: int) -> None:
    """A is the patches, with a row for each tap of each channel. B is g, transposed."""
    kernel, height = _Kernel(code, lanes), tile_height(SQUARE, lanes)
    sizes, layout = kernel.sizes, kernel.patches.layout
    # Filters past the last are multiplied too, so they must not be stale subnormals.
    upstream = code.array(F32, BLOCK_DEPTH * BLOCK_VECTORS * lanes)
    upstream.clear(code.constant(BLOCK_DEPTH * BLOCK_VECTORS * lanes * ITEM))
    table = code.array(I8, BLOCK_DEPTH * ENTRY_BYTES)
    stride = sizes.block_filters * ITEM
    for unit in kernel.units():
        rows = unit.channels * sizes.taps
        for is_first, band, g in kernel.bands(unit):
            is_one = band.columns.equals(layout.all_columns)
            count = band.rows * band.columns
            run = is_one.select(count, band.columns)
            for row in code.range(0, is_one.select(1, band.rows)):
                source = Matrix(g, sizes.results * ITEM).part(0, row * layout.all_columns)
                target = Matrix(upstream, stride).part(row * band.columns)
                transpose(target, source, unit.filters, run, masks_edges=True)
            for row in code.range(0, band.rows):
                for column in code.range(0, band.columns):
                    k = row * band.columns + column
                    table.offset(k * ENTRY_BYTES).store((row * layout.pitch + column) * ITEM)
                    table.offset(k * ENTRY_BYTES + 8).store(k * stride)
            for top in code.range(0, rows, height):
                starts = (kernel.rows.word((top + i).at_most(rows - 1)) for i in range(height))
                a = [kernel.patches.room.offset(start) for start in starts]
                tiles = Tiles(a, upstream, kernel.sums.offset(top * stride), stride, lanes)
                tiles.compute(Terms(table, count, count, is_first), unit.filters)
        by_filter = Matrix(unit.result, sizes.channels * sizes.taps * ITEM)
        transpose(by_filter, Matrix(kernel.sums, stride), rows, unit.filters, masks_edges=True)


def _emit_dots(code: Code, lanes: int) -> None:
    """For too few filters to fill a vector, as in a depthwise layer: a tap is a dot product."""
    kernel, kind = _Kernel(code, lanes), ir.VectorType(F32, lanes)
    taps, layout = kernel.sizes.taps, kernel.patches.layout
    zeros = code.constant(0, F32).splat(lanes)
    for unit in kernel.units():
        for is_first, band, g in kernel.bands(unit):
            for tap in code.range(0, taps, TAPS_AT_ONCE):
                numbers = [(tap + i).at_most(taps - 1) for i in range(TAPS_AT_ONCE)]
                starts = list(map(kernel.rows.word, numbers))
                tile = RegisterTile(zeros, TAPS_AT_ONCE)
                for column in code.range(0, band.columns, lanes):
                    block = Block.up_to(column, lanes, band.columns)
                    for row in code.range(0, band.rows):
                        b = block.load(Memory(g.offset(row * layout.all_columns * ITEM), FLOAT32))
                        line = kernel.patches.room.offset(row * layout.pitch * ITEM)
                        a = (block.load(Memory(line.offset(at), FLOAT32)) for at in starts)
                        tile.add(a, [b])
                for i, total in enumerate(tile.sums()):
                    place = kernel.sums.offset((tap + i) * (lanes * ITEM))
                    place.store(is_first.select(zeros, place.load(kind)) + total)
        for tap in code.range(0, taps):
            vector = kernel.sums.offset(tap * (lanes * ITEM)).load(kind)
            unit.result.offset(tap * ITEM).store(vector.fold(operator.add, 1).lane(0))
