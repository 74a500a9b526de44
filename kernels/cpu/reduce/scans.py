"""Scans, as one kernel that carries a state of 64-bit numbers along lines."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opsreg import formula
from opsreg.catalogue.host_inputs import scanned_axis
from opsreg.core.dtypes import FLOAT64, FLOATS, Array, DType
from opsreg.core.spec import TensorSpec

from ...portable.axes import around
from ..arrays.launching import (
    WIDEST_TILE,
    Function,
    as_vector,
    bits_of,
    from_bits,
    job_for,
    load,
    runs,
    store,
    tile_width,
    to_bits,
    tuned,
)
from ..arrays.strided_copy import dense
from ..jit.arithmetic import applied
from ..jit.code import F64, I64, Code, Value, Variable, vector_of

LINES = 4
"""Lines that lie apart are scanned this many at a time, as the lanes of one vector."""


class Scan(NamedTuple):
    initial: tuple[float, ...]
    step: Callable[..., tuple[Value, ...]]
    """From the state and an element of each input, gives the result and then the new state."""


def _logsumexp(top: Value, others: Value, x: Value) -> tuple[Value, ...]:
    """The sum so far is exp(top) * (1 + others), so no exp or log waits for the one before."""
    ratio = applied(lambda gap: formula.exp(-abs(gap)), x.equals(top).select(0, x - top))
    others = (x > top).select((others + 1) * ratio, others + ratio)
    top = top.at_least(x)
    return top + applied(formula.log1p, others), top, others


def _recurrence_step(carried: Value, factor: Value, term: Value) -> tuple[Value, ...]:
    y = term + carried
    return y, (y.equals(0) | factor.equals(0)).select(0, y * factor)


_RECURRENCE = Scan((0,), _recurrence_step)
_SUM = Scan((-0.0,), lambda total, x: (total + x, total + x))
_EXCLUSIVE_SUM = Scan((0,), lambda total, x: (total, total + x))
_PRODUCT = Scan((1,), lambda total, x: (total * x, total * x))
_EXCLUSIVE_PRODUCT = Scan((1,), lambda total, x: (total, total * x))
_LOGSUMEXP = Scan((-math.inf, 0), _logsumexp)


def _scanned(scan: Scan, inputs: Sequence[Array], dtype: DType, axis: int, reverse: bool) -> Array:
    y = np.empty(inputs[0].shape, dtype)
    outer, length, inner = around(y.shape, axis)
    first, step = ((length - 1) * inner, -inner) if reverse else (0, inner)
    variant: tuple[Any, ...] = (scan, dtype, *(x.dtype for x in inputs))
    emit: Callable[..., None]
    if inner < 2 * LINES:
        lanes = LINES if outer * inner > 2 else 1
        emit, count, tile = _emit_lines, -(-outer * inner // lanes), 0
        variant = (lanes, *variant)
    else:
        tile = tile_width(outer, inner)
        emit, count = _emit_tiles, outer * -(-inner // tile)
    work = y.size * (1 if len(scan.initial) == 1 else 8)
    job = job_for(emit, variant, (outer, length, inner, first, step, tile), count, work)
    job.run((y, *map(dense, inputs)))
    return y


def _initial(code: Code, scan: Scan, dtype: DType, lanes: int | None) -> list[Value]:
    kind, number = (F64, float) if dtype in FLOATS else (I64, int)
    return [code.constant(number(each), kind).splat(lanes) for each in scan.initial]


def _gathered(x: Value, places: Sequence[Value], dtype: DType) -> Value:
    elements = [x.offset(at * dtype.itemsize).load(bits_of(dtype.itemsize)) for at in places]
    return from_bits(as_vector(elements), dtype)


def _emit_lines(code: Code, lanes: int, scan: Scan, dtype: DType, *sources: DType) -> None:
    y, *inputs = code.pointers(1 + len(sources))
    outer, length, inner, first, step = code.words(5)
    for unit in code.units():
        lines = [(unit * lanes + lane).at_most(outer * inner - 1) for lane in range(lanes)]
        starts = [line // inner * length * inner + line % inner + first for line in lines]
        state = [Variable(value) for value in _initial(code, scan, dtype, lanes)]
        for index in code.range(0, length):
            places = [start + index * step for start in starts]
            values = [_gathered(x, places, kind) for x, kind in zip(inputs, sources, strict=True)]
            result, *new = scan.step(*(each.value for each in state), *values)
            for each, value in zip(state, new, strict=True):
                each.value = value
            bits = to_bits(result, dtype)
            for lane, place in enumerate(places):
                y.offset(place * dtype.itemsize).store(bits.lane(lane))


def _emit_tiles(code: Code, scan: Scan, dtype: DType, *sources: DType) -> None:
    y, *inputs = code.pointers(1 + len(sources))
    _, length, inner, first, step, tile = code.words(6)
    kind, tiles = F64 if dtype in FLOATS else I64, (inner + tile - 1) // tile
    state = [code.array(kind, WIDEST_TILE) for _ in scan.initial]
    for unit in code.units():
        left = unit % tiles * tile
        start, width = unit // tiles * length * inner + left + first, (inner - left).at_most(tile)
        for column, lanes in runs(code, width, (8,)):
            for slots, value in zip(state, _initial(code, scan, dtype, lanes), strict=True):
                slots.offset(column * 8).store(value)
        for index in code.range(0, length):
            for column, lanes in runs(code, width, (8,)):
                place = start + index * step + column
                slots_here = [slots.offset(column * 8) for slots in state]
                old = [slot.load(vector_of(kind, lanes)) for slot in slots_here]
                values = [load(x, place, of, lanes) for x, of in zip(inputs, sources, strict=True)]
                result, *new = scan.step(*old, *values)
                for slot, value in zip(slots_here, new, strict=True):
                    slot.store(value)
                store(y, place, dtype, result)


@tuned("cumsum", "cumprod")
def _running(op: str, x: TensorSpec, exclusive: bool, reverse: bool, **rest: Any) -> Function:
    axis = scanned_axis(x, rest["axis"], rest["axis_input"])
    scans = (_PRODUCT, _EXCLUSIVE_PRODUCT) if op == "cumprod" else (_SUM, _EXCLUSIVE_SUM)
    return lambda x, _: _scanned(scans[exclusive], [x], x.dtype, axis, reverse)


@tuned("logcumsumexp")
def _logcumsumexp(axis: int) -> Function:
    return lambda x: _scanned(_LOGSUMEXP, [x], x.dtype, axis, False)


@tuned("_recurrence")
def _recurrence(axis: int, reverse: bool) -> Function:
    return lambda *inputs: _scanned(_RECURRENCE, inputs, FLOAT64, axis, reverse)
