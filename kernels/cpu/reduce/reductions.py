"""argmax and argmin. Each lane keeps the best key that it has seen, and where that was."""

from collections.abc import Iterator, Sequence

from opsreg.core import buffers
from opsreg.core.dtypes import INT64, Array, DType
from opsreg.core.spec import TensorSpec, sizes_of

from ...portable.axes import around
from ..arrays.launching import (
    WIDEST_TILE,
    Function,
    job_for,
    resized,
    runs,
    store,
    tile_width,
    tuned,
)
from ..arrays.strided_copy import dense
from ..jit.code import Code, Value, Variable, vector_of
from ..jit.vectors import lane_numbers
from .sort_keys import key_type, keys_at, lowest_key

LANES = 32


@tuned("argmax", "argmin", fewest=1)
def _search(
    op: str, x: TensorSpec, axis: int | None, last: bool, outputs: Sequence[TensorSpec]
) -> Function | None:
    size, shape = x.size or 0, sizes_of(outputs[0])
    outer, length, inner = (1, size, 1) if axis is None else around(sizes_of(x), axis)
    if length >= 2**31 or x.dtype.kind == "b":
        return None
    tile = tile_width(outer, inner)
    emit, count = (_emit_lines, outer) if inner == 1 else (_emit_tiles, outer * -(-inner // tile))
    job = job_for(emit, (x.dtype, op == "argmax", last), (length, inner, tile), count, size // 2)

    def run(x: Array) -> Array:
        y = buffers.empty(shape, INT64)
        job.run((y, dense(x)))
        return y

    return run


def _better(key: Value, index: Value, best: Value, where: Value, last: bool) -> tuple[Value, Value]:
    """The best key and its index, given a later element."""
    return best.at_least(key), (key >= best if last else key > best).select(index, where)


def _emit_lines(code: Code, dtype: DType, largest: bool, last: bool) -> None:
    (y, x), (length,), kind = code.pointers(2), code.words(1), key_type(dtype)
    lowest, zero = code.constant(lowest_key(dtype), kind), code.constant(0, kind)

    def search(line: Value, indices: Iterator[Value], lanes: int | None) -> tuple[Value, Value]:
        best, where = Variable(lowest.splat(lanes)), Variable(zero.splat(lanes))
        for index in indices:
            key = keys_at(x, line * length + index, dtype, lanes, largest, nan_wins=True)
            place = resized(index, kind)
            best.value, where.value = _better(key, place, best.value, where.value, last)
        return best.value, where.value

    for line in code.units():
        with code.when(length >= LANES):
            # The last vector moves back to fit. Seeing an element twice changes nothing.
            starts = (i.at_most(length - LANES) for i in code.range(0, length, LANES))
            bests, wheres = search(line, starts, LANES)
            is_top = bests.equals(bests.fold(Value.at_least, 1).lane(0))
            found = wheres + lane_numbers(code, LANES, kind)
            tied = is_top.select(found, 0 if last else ~lowest_key(dtype))
            store(y, line, INT64, tied.fold(Value.at_least if last else Value.at_most, 1).lane(0))
        with code.when(length < LANES):
            store(y, line, INT64, search(line, code.range(0, length), None)[1])


def _emit_tiles(code: Code, dtype: DType, largest: bool, last: bool) -> None:
    (y, x), (length, inner, tile), kind = code.pointers(2), code.words(3), key_type(dtype)
    state = [code.array(kind, WIDEST_TILE) for _ in range(2)]
    tiles = (inner + tile - 1) // tile

    def columns(width: Value) -> Iterator[tuple[Value, int | None, list[Value]]]:
        for column, lanes in runs(code, width):
            yield column, lanes, [each.offset(column * (kind.width // 8)) for each in state]

    for unit in code.units():
        plane, left = unit // tiles, unit % tiles * tile
        width = (inner - left).at_most(tile)
        for _, lanes, slots in columns(width):
            for slot, number in zip(slots, (lowest_key(dtype), 0), strict=True):
                slot.store(code.constant(number, kind).splat(lanes))
        for index in code.range(0, length):
            start = (plane * length + index) * inner + left
            for column, lanes, slots in columns(width):
                key = keys_at(x, start + column, dtype, lanes, largest, nan_wins=True)
                best, where = (slot.load(vector_of(kind, lanes)) for slot in slots)
                better = _better(key, resized(index, kind), best, where, last)
                for slot, value in zip(slots, better, strict=True):
                    slot.store(value)
        for column, lanes, slots in columns(width):
            store(y, plane * inner + left + column, INT64, slots[1].load(vector_of(kind, lanes)))
