"""The native loops that run a group of stages on each of its tiles.

Sizes and strides are parameters, so one kernel serves every size of a kind of layout.
"""

from collections.abc import Iterator, Sequence
from operator import mul
from typing import NamedTuple

from llvmlite import ir

from opsreg.core.dtypes import FLOAT32, FLOAT64, DType
from opsreg.formula.expr import TRANSCENDENTAL, Expr, input_at, walk
from opsreg.formula.reducing import neutral

from ..jit.arithmetic import constant_in
from ..jit.code import F64, I8, I64, POINTER, Code, Value
from ..jit.vectors import CACHE_LINE_BYTES, READ_AHEAD_BYTES, Memory, blocks
from .rows import Access, Band, Row, Step

BAND_ROWS = 8
"""Rows that are read side by side. More would evict each other from the nearest cache."""
BAND_ELEMENTS = 2048
"""Short rows share cache lines, so a band may have this many elements."""


class Sweep(NamedTuple):
    """A stage, as far as compiling it depends on it."""

    expressions: tuple[Expr, ...]
    arrays: tuple[int, ...]
    """Which of the kernel's arrays it reads and then writes."""
    accesses: tuple[Access, ...]
    prefetched: tuple[tuple[int, Access], ...]
    """Arrays that it asks for ahead."""
    reduces_columns: bool

    @property
    def has_work_to_hoist(self) -> bool:
        """Whether costly steps repeat along a row, as the logarithm of a broadcast base does."""
        fixed: set[Expr] = set()
        for expr in walk(self.expressions):
            if expr.kind == "input":
                is_fixed = self.accesses[expr.value].step is Step.BROADCAST
            else:
                is_fixed = fixed.issuperset(expr.args)
            if is_fixed:
                fixed.add(expr)
            if expr.kind in TRANSCENDENTAL and not fixed.isdisjoint(expr.args):
                return True
        return False


class Variant(NamedTuple):
    sweeps: tuple[Sweep, ...]
    given: int
    """How many of the arrays the caller gives. The rest are scratch, which holds one tile."""
    scratch: int
    levels: int
    scalars: int
    is_one_pass: bool
    """Whether just one sweep covers a tile. It then asks for its own stream, not the next tile."""


def parameters(
    chunk: int,
    loops: Sequence[tuple[int, int]],
    given: Sequence[tuple[int, Sequence[int]]],
    scratch_bytes: Sequence[int],
    sweeps: Sequence[Sequence[tuple[int, Sequence[int]]]],
) -> list[int]:
    """The words that `emit` reads after the formula's scalars, in its order.

    `loops` has each loop's size and a tile's share of it. `given` has for each array the bytes
    between the chunks' copies of it, and its stride in each loop. `sweeps` has for each of a
    stage's levels the number of the loop, or the number after the last for none, and the strides.
    """
    rows = [*([first, *rest] for first, rest in given), scratch_bytes]
    rows += [[loop, *strides] for levels in sweeps for loop, strides in levels]
    shares = (word for size, share in loops for word in (size, share, -(-size // share)))
    return [chunk, *shares, *(word for row in rows for word in row)]


class _Words:
    def __init__(self, pointer: Value) -> None:
        self._pointer = pointer
        self._next = 0

    def take(self, count: int, kind: object = I64) -> list[Value]:
        self._next += count
        return [self._pointer.word(i, kind) for i in range(self._next - count, self._next)]


def emit(code: Code, variant: Variant) -> None:
    arrays, pointer, start, stop = code.arguments
    words, levels = _Words(pointer), variant.levels
    scalars = words.take(variant.scalars, F64)
    chunk = start // words.take(1)[0]
    loops = [words.take(3) for _ in range(levels)]
    given = [words.take(1 + levels) for _ in range(variant.given)]
    scratch_bytes = words.take(variant.scratch)
    scratch = [_on_stack(code, size) for size in scratch_bytes]
    counts = code.stack(ir.ArrayType(I64, levels + 1))
    counts.offset(levels * 8).store(code.constant(1))

    def origins(tile: Value) -> list[Value]:
        return list(map(mul, _tile_indices(tile, loops), (share for _, share, _ in loops)))

    def pointers(corner: Sequence[Value]) -> list[Value]:
        offsets = (sum(map(mul, corner, strides), chunk * apart) for apart, *strides in given)
        return [arrays.word(i, POINTER).offset(offset) for i, offset in enumerate(offsets)]

    for tile in code.range(start, stop):
        corner = origins(tile)
        for level, (size, share, _) in enumerate(loops):
            counts.offset(level * 8).store((size - corner[level]).at_most(share))
        bases, following = pointers(corner) + scratch, pointers(origins(tile + 1))
        if variant.is_one_pass:
            following = [base.offset(READ_AHEAD_BYTES) for base in bases]
        for sweep in variant.sweeps:
            for array, access in zip(sweep.arrays, sweep.accesses, strict=True):
                if access.reduction and array >= variant.given:
                    _reset(bases[array], scratch_bytes[array - variant.given], access)
            starts = [bases[i] for i in sweep.arrays] + [following[i] for i, _ in sweep.prefetched]
            nest = [words.take(1 + len(starts)) for _ in range(levels)]
            _emit_sweep(sweep, scalars, starts, [(counts.word(n), rest) for n, *rest in nest])


def emit_fold(code: Code, dtype: DType, reduction: str) -> None:
    """Combine the rows of a matrix into the first. A unit is a column."""
    (rows, columns), (start, stop) = code.words(2), code.arguments[2:]
    first = Memory(code.pointers(1)[0], dtype).moved(start)
    accesses = Access(dtype, Step.ADJACENT), Access(dtype, Step.ADJACENT, reduction)
    memories = first.moved(columns), first
    row = Row([input_at(0, dtype)], [], accesses, memories, stop - start, dtype)
    row.emit_band(Band(rows - 1, [columns * dtype.itemsize, code.constant(0)]))


def _on_stack(code: Code, size: Value) -> Value:
    slot = code.builder.alloca(I8, size.ir)
    slot.type, slot.align = POINTER, CACHE_LINE_BYTES
    return Value(code, slot)


def _tile_indices(tile: Value, loops: Sequence[Sequence[Value]]) -> Iterator[Value]:
    """The tile's number along each loop."""
    for *_, tiles in loops[:-1]:
        yield tile % tiles
        tile //= tiles
    yield tile


def _reset(pointer: Value, size: Value, access: Access) -> None:
    code, dtype = pointer.code, access.dtype
    start = constant_in(code, neutral(str(access.reduction), dtype), dtype)
    for block in blocks(code, size // dtype.itemsize, dtype, unroll=1):
        block.store(Memory(pointer, dtype), start)


def _emit_sweep(
    sweep: Sweep,
    scalars: Sequence[Value],
    pointers: Sequence[Value],
    nest: Sequence[tuple[Value, Sequence[Value]]],
) -> None:
    """`nest` has each loop's count and strides, innermost first."""
    count, strides = nest[-1]
    if len(nest) == 1:
        _row(sweep, scalars, pointers, nest[0]).emit()
        return
    is_banded = len(nest) == 2 and sweep.reduces_columns
    height = (BAND_ELEMENTS // nest[0][0]).at_least(BAND_ROWS) if is_banded else 1
    for index in count.code.range(0, count, height):
        moved = [at.offset(index * stride) for at, stride in zip(pointers, strides, strict=True)]
        if is_banded:
            band = Band((count - index).at_most(height), strides)
            _row(sweep, scalars, moved, nest[0]).emit_band(band)
        else:
            _emit_sweep(sweep, scalars, moved, nest[:-1])


def _row(
    sweep: Sweep,
    scalars: Sequence[Value],
    pointers: Sequence[Value],
    loop: tuple[Value, Sequence[Value]],
) -> Row:
    count, strides = loop
    memories = [
        Memory(at, x.dtype, stride if (x.step, x.spacing) == (Step.STRIDED, 1) else None, x.spacing)
        for at, x, stride in zip(pointers, sweep.accesses, strides, strict=False)
    ]
    spare = zip(pointers[len(memories) :], sweep.prefetched, strict=True)
    ahead = [Memory(at, x.dtype, None, x.spacing) for at, (_, x) in spare]
    moving = [access.dtype for access in sweep.accesses if access.step is not Step.BROADCAST]
    dtype = FLOAT64 if all(each.itemsize == 8 for each in moving) else FLOAT32
    return Row(sweep.expressions, scalars, sweep.accesses, memories, count, dtype, ahead)
