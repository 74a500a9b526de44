"""The gradient of max pooling in float32: a vectorised argmax, then a scatter-add of g."""

import itertools
import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from opsreg.catalogue.nn.windows import Windows
from opsreg.core.dtypes import FLOAT32, FLOAT64, Array, DType
from opsreg.core.function_kernel import QUIET

from ...common.results import copied_into
from ...portable.nn.windows import LONG_SUM, overlap
from ..arrays.launching import job_for
from ..jit.code import F32, I32, I64, Code, Value, Variable
from ..jit.vectors import ITEM, Memory, stored_as
from ..product.float_gemm import vector_lanes
from .direct import LONE_ROW_VECTORS
from .patches import Band, Patch, Patches, three_axes

VECTORS_AT_ONCE = 2
TAP_BYTES = 32
"""A tap is where its run starts in the patch, and its layer, row and column in the first window."""
NO_ARGMAX = -(2**31)


def max_pool_gradient(
    planes: int, windows: Windows
) -> Callable[[Array, Array, Array], None] | None:
    """Takes x, g and a dx in C order. None if the windows are too large for the scratch memory."""
    axes, lanes = three_axes(windows), vector_lanes()
    patch = Patch.best(axes, lanes, LONE_ROW_VECTORS * lanes, 2 * VECTORS_AT_ONCE) if axes else None
    # A maximum's distance from its window's corner is kept in 32 bits.
    if patch is None or math.prod(a.size + a.before + a.reach for a in windows) >= 2**31:
        return None
    corners = itertools.product(*(axis.offsets for axis in patch.axes))
    pairs = zip(patch.phases[0], corners, strict=True)
    taps = np.array([(start * ITEM, *corner) for (_, start), corner in pairs], np.int64)
    results, layout = math.prod(axis.count for axis in windows), patch.words()
    dtype = FLOAT64 if overlap(windows) > LONG_SUM else FLOAT32
    job = job_for(_emit, (lanes, dtype), (len(taps), results), planes, planes * results * len(taps))

    def run(x: Array, g: Array, dx: Array) -> None:
        sums = dx if dtype == FLOAT32 else np.empty(dx.shape, dtype)
        job.run((np.ascontiguousarray(x), np.ascontiguousarray(g), layout, taps, sums))
        QUIET.copy().run(copied_into, sums, dx)

    return run


def _emit(code: Code, lanes: int, dtype: DType) -> None:
    """Windows overlap, so a unit is a whole plane, whose terms are added in one order."""
    (x, g, layout, table, dx), (taps, results) = code.pointers(5), code.words(2)
    patches = Patches(layout, lanes, -math.inf)
    argmaxes = code.array(F32, (LONE_ROW_VECTORS + VECTORS_AT_ONCE) * lanes)
    for plane in code.units():
        size = patches.plane_bytes // ITEM
        target = Memory(dx, dtype).moved(plane * size)
        target.pointer.clear(size * dtype.itemsize)
        for number in code.range(0, patches.layout.bands):
            band = patches.band(number)
            patches.copy(x.offset(plane * patches.plane_bytes), code.constant(1), band)
            for column in code.range(0, patches.span(band), VECTORS_AT_ONCE * lanes):
                _argmax(patches, table, taps, argmaxes, column * ITEM, lanes)
            _scatter(patches, table, taps, argmaxes, band, g.offset(plane * results * ITEM), target)


def _place(patches: Patches, layer: Value, row: Value, column: Value) -> Value:
    place: Value = (layer * patches.layout.height + row) * patches.layout.width + column
    return place


def _argmax(
    patches: Patches, table: Value, taps: Value, argmaxes: Value, offset: Value, lanes: int
) -> None:
    """The first NaN wins, or else the first of the largest. Minus infinity never does."""
    code, steps = offset.code, range(0, VECTORS_AT_ONCE * lanes * ITEM, lanes * ITEM)
    bests = [Variable(code.constant(-math.inf, F32).splat(lanes)) for _ in steps]
    found = [Variable(code.constant(NO_ARGMAX, I32).splat(lanes)) for _ in steps]
    for tap in code.range(0, taps):
        start, *corner = (table.offset(tap * TAP_BYTES).word(i) for i in range(4))
        distance = _place(patches, *corner).cast("trunc", I32)
        for step, best, argmax in zip(steps, bests, found, strict=True):
            x = patches.room.offset(offset + start + step).load(ir.VectorType(F32, lanes))
            wins = ~(x <= best.value) & best.value.equals(best.value)
            best.value = wins.select(x, best.value)
            argmax.value = wins.select(distance, argmax.value)
    for step, argmax in zip(steps, found, strict=True):
        argmaxes.offset(offset + step).store(argmax.value)


def _scatter(
    patches: Patches, table: Value, taps: Value, argmaxes: Value, band: Band, g: Value, dx: Memory
) -> None:
    code, p = g.code, patches.layout

    def add(place: Value, term: Value) -> None:
        total = dx.moved(place)
        total.pointer.store(total.first() + term.to(stored_as(dx.dtype)))

    for row in code.range(0, band.rows):
        first = (band.layer * p.all_rows + band.row + row) * p.all_columns + band.column
        for column in code.range(0, band.columns):
            term = g.offset((first + column) * ITEM).load(F32)
            argmax = argmaxes.offset((row * p.pitch + column) * ITEM).load(I32)
            corner = (
                band.layer * p.layer_step,
                (band.row + row) * p.row_step,
                (band.column + column) * p.column_step,
            )
            with code.when(argmax.differs(NO_ARGMAX)):
                add(_place(patches, *corner) + argmax.cast("sext", I64), term)
            with code.when(argmax.equals(NO_ARGMAX)):
                place = _first_inside(patches, table, taps, corner)
                with code.when(place >= 0):
                    add(place, term)


def _first_inside(patches: Patches, table: Value, taps: Value, corner: tuple[Value, ...]) -> Value:
    """The place of a window's first tap that is not padding, or -1."""
    code, p = taps.code, patches.layout
    place = Variable(code.constant(-1))
    for tap in code.range(0, taps):
        at = [table.offset(tap * TAP_BYTES).word(i) + each for i, each in enumerate(corner, 1)]
        inside = at[0].is_below(p.depth) & at[1].is_below(p.height) & at[2].is_below(p.width)
        place.value = (inside & (place.value < 0)).select(_place(patches, *at), place.value)
    return place.value
