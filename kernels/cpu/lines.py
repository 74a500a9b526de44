"""The loops of kernels that work on each line along an axis, such as softmax.

A kernel is written once, against `Line`. Where the line's elements are adjacent, a vector holds a
stretch of one line. Otherwise it holds one element from each of several neighbouring lines.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs

from opsreg.core.dtypes import DType

from ..common.lines import Lines
from .blocks import UNROLL, Block, Memory, blocks, narrow_lanes, stored_as
from .code import F64, POINTER, Code, Value, Variable
from .jit import kernel_address
from .pool import MOST_CHUNKS, Job, chunk_units

STRIP = 256
"""How many neighbouring lines make a unit of work, where a line's elements are not adjacent."""
_OWN_PARAMETERS = 3


@attrs.frozen
class Place:
    """A vector's worth of a line."""

    block: Block
    origin: Value
    dtype: DType
    position: Value | None
    """The index along the line, where that is the same for all lanes."""

    def __getitem__(self, memory: Memory) -> Value:
        return self.block.load(memory.moved(self.origin)).to(stored_as(self.dtype))

    def __setitem__(self, memory: Memory, value: Value) -> None:
        self.block.store(memory.moved(self.origin), value)

    def shared(self, memory: Memory) -> Value:
        """The element here of an array that is one line long."""
        if self.position is None:
            return self.block.load(memory).to(stored_as(self.dtype))
        return memory.moved(self.position).first().to(stored_as(self.dtype))

    def add_to_shared(self, totals: Memory, value: Value) -> None:
        if self.position is None:
            self.block.add_to(totals, value)
            return
        total = totals.moved(self.position)
        addend = self.block.inside(value, 0).to(F64).fold(operator.add, 1).lane(0)
        total.pointer.store(total.first() + addend)


@attrs.frozen
class Line:
    code: Code
    dtype: DType
    """The dtype to compute in."""
    length: Value
    origin: Value
    inner: Value
    across: Block | None
    """The neighbouring lines that the lanes hold, or None if they hold a stretch of one."""

    def __iter__(self) -> Iterator[Place]:
        if self.across is None:
            for block in blocks(self.code, self.length, self.dtype):
                yield Place(block, self.origin, self.dtype, None)
        else:
            for position in self.code.range(0, self.length):
                yield Place(self.across, self.origin + position * self.inner, self.dtype, position)

    def first(self, memory: Memory) -> Value:
        start = memory.moved(self.origin)
        return start.first() if self.across is None else self.across.load(start)

    @property
    def _lanes(self) -> int:
        return narrow_lanes(self.dtype) if self.across is None else self.across.lanes

    def _finished(self, partial: Value, combine: Callable[[Value, Value], Value]) -> Value:
        return partial.fold(combine, 1).lane(0) if self.across is None else partial

    def maximum(self, memory: Memory) -> Value:
        """The largest element. A NaN may be passed over."""
        best = Variable(self.code.constant(-math.inf, stored_as(self.dtype)).splat(self._lanes))
        for at in self:
            values = at.block.inside(at[memory], -math.inf)
            best.value = best.value.at_least(values.fold(Value.at_least, self._lanes))
        return self._finished(best.value, Value.at_least)

    def sums(self, count: int, terms: Callable[[Place], Sequence[Value]]) -> list[Value]:
        """The sums over the line of the `count` values that `terms` gives, in float64."""
        totals = [Variable(self.code.constant(0, F64).splat(self._lanes)) for _ in range(count)]
        for at in self:
            for total, term in zip(totals, terms(at), strict=True):
                total.value += at.block.inside(term, 0).fold(operator.add, self._lanes).to(F64)
        return [self._finished(total.value, operator.add) for total in totals]

    def prefetch_next(self, at: Place, memory: Memory) -> None:
        """Start loading the next line, so that memory is busy while this one is computed."""
        if self.across is None and at.block.mask is None:
            at.block.prefetch(memory.moved(self.origin + self.length))

    def narrowed(self, value: Value) -> Value:
        return value.to(stored_as(self.dtype))


class Frame(NamedTuple):
    """What a kernel's body gets beside its line."""

    arrays: list[Memory]
    scalars: list[Value]
    chunk: Value


Body = Callable[[Line, Frame], None]


def line_job(
    body: Body,
    lines: Lines,
    dtypes: Sequence[DType],
    dtype: DType,
    scalars: Sequence[float] = (),
    most_chunks: int = MOST_CHUNKS,
) -> tuple[Job, int]:
    """The job that runs `body` on each line of C-ordered arrays, and its number of chunks."""
    units = lines.outer * -(-lines.inner // STRIP)
    chunk = chunk_units(units, math.prod(lines), most=most_chunks)
    address = kernel_address(_emit, body, lines.inner == 1, tuple(dtypes), dtype, len(scalars))
    parameters = [lines.length, lines.inner, chunk, *scalars]
    return Job(address, units, chunk, parameters, math.prod(lines)), -(-units // chunk)


def _emit(
    code: Code, body: Body, adjacent: bool, dtypes: tuple[DType, ...], dtype: DType, scalars: int
) -> None:
    arrays, parameters, start, stop = code.arguments
    length, inner, chunk = (parameters.word(i) for i in range(_OWN_PARAMETERS))
    frame = Frame(
        [Memory(arrays.word(i, POINTER), each) for i, each in enumerate(dtypes)],
        [parameters.word(_OWN_PARAMETERS + i, F64) for i in range(scalars)],
        start // chunk,
    )
    strips = (inner + (STRIP - 1)) // STRIP
    for unit in code.range(start, stop):
        if adjacent:
            body(Line(code, dtype, length, unit * length, inner, None), frame)
            continue
        column = unit % strips * STRIP
        origin = unit // strips * length * inner + column
        for across in blocks(code, (inner - column).at_most(STRIP), dtype, UNROLL // 2):
            body(Line(code, dtype, length, origin, inner, across), frame)
