"""Walks a run of elements a vector at a time, and moves numbers of any dtype in and out."""

from collections.abc import Iterator, Sequence

import attrs
from llvmlite import ir

from opsreg.core.dtypes import BOOL, FLOAT16, FLOATS, DType, is_bfloat16

from .code import (
    BIT,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    VOID,
    Code,
    Number,
    Value,
    Variable,
    lane_constant,
    type_suffix,
)
from .compiler import register_bytes

ITEM = 4
"""The bytes of a float32."""
CACHE_LINE_BYTES = 64
READ_AHEAD_BYTES = 4096
"""How far ahead a stream is asked for. From main memory, hardware alone may give half the pace."""
UNROLL = 4
"""Registers in a block. Their instructions interleave, which hides each other's latency."""


def stored_as(dtype: DType) -> ir.Type:
    if dtype in FLOATS and dtype.itemsize > 2:
        return F32 if dtype.itemsize == 4 else F64
    return {1: I8, 2: I16, 4: I32, 8: I64}[dtype.itemsize]


def held_as(dtype: DType) -> ir.Type:
    """The type of a decoded element."""
    if dtype == BOOL:
        return BIT
    return F32 if dtype in FLOATS and dtype.itemsize == 2 else stored_as(dtype)


def narrow_lanes(dtype: DType) -> int:
    return register_bytes() // dtype.itemsize


def decoded(stored: Value, dtype: DType) -> Value:
    if is_bfloat16(dtype):
        return (stored.cast("zext", I32) << 16).cast("bitcast", F32)
    if dtype == FLOAT16:
        # Without the fence LLVM moves a minimum back to float16, and loses the sign of a zero.
        return stored.code.math("arithmetic.fence", stored.cast("bitcast", F16).to(F32))
    return stored.differs(0) if dtype == BOOL else stored


def encoded(value: Value, dtype: DType) -> Value:
    """`value` rounded to the nearest `dtype`, as it is stored."""
    if dtype not in FLOATS:
        return value.cast("zext", I8) if dtype == BOOL else value
    if dtype == FLOAT16:
        return _ready_to_round(value).to(F16).bits()
    if is_bfloat16(dtype):
        single = _ready_to_round(value)
        bits = single.bits()
        rounded: Value = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return single.differs(single).select(0x7FC0, rounded).cast("trunc", I16)
    return value.to(stored_as(dtype))


def _ready_to_round(value: Value) -> Value:
    """The value in float32. If that is inexact it is made odd, so that it is no false tie."""
    nearest = value.to(F32)
    if value.element == F32:
        return nearest
    size, rounded = (value.code.math("fabs", x) for x in (value, nearest.to(F64)))
    too_far, too_near = ((c).cast("zext", I32) for c in (rounded > size, rounded < size))
    odd: Value = (nearest.bits() - too_far) | too_far | too_near
    return odd.cast("bitcast", F32)


@attrs.frozen
class Memory:
    """Where a run of elements starts. `stride` is in bytes, or None if they are adjacent."""

    pointer: Value
    dtype: DType
    stride: Value | None = None
    spacing: int = 1
    """Without a stride, only one in so many elements is the run's. Shuffles beat a gather."""

    def moved(self, elements: Value) -> "Memory":
        step = self.dtype.itemsize * self.spacing if self.stride is None else self.stride
        return attrs.evolve(self, pointer=self.pointer.offset(elements * step))

    def first(self) -> Value:
        return decoded(self.pointer.load(stored_as(self.dtype)), self.dtype)


@attrs.frozen
class Block:
    """`lanes` elements from `index` on. With a mask, the lanes outside it are past the end."""

    code: Code
    index: Value
    lanes: int
    mask: Value | None

    @classmethod
    def up_to(cls, index: Value, lanes: int, end: Value) -> "Block":
        mask = lane_numbers(index.code, lanes, I32) < (end - index).cast("trunc", I32)
        return cls(index.code, index, lanes, mask)

    def load(self, memory: Memory) -> Value:
        kind = ir.VectorType(stored_as(memory.dtype), self.lanes * memory.spacing)
        if memory.spacing > 1 and self.mask is None:
            return _every_few(memory.moved(self.index), self.lanes)
        if memory.spacing > 1:
            spread = masked_load(*self._spaced(memory), Value(self.code, ir.Constant(kind, None)))
            return spread.pick(range(0, kind.count, memory.spacing))
        if self.mask is None and memory.stride is None:
            return decoded(memory.moved(self.index).pointer.load(kind), memory.dtype)
        zeros = Value(self.code, ir.Constant(kind, None))
        # Without AVX-512, narrow elements are loaded under a mask one at a time.
        address, mask = self._places(memory)
        is_whole = mask.lane(self.lanes - 1) if memory.dtype.itemsize <= 2 else None
        return decoded(masked_load(address, mask, zeros, is_whole), memory.dtype)

    def store(self, memory: Memory, value: Value) -> None:
        stored = encoded(value.splat(self.lanes), memory.dtype)
        if memory.spacing > 1:
            _masked("store", *self._spaced(memory), _repeated(stored, memory.spacing))
        elif self.mask is None and memory.stride is None:
            memory.moved(self.index).pointer.store(stored)
        else:
            address, mask = self._places(memory)
            masked_store(address, mask, stored, mask.lane(self.lanes - 1))

    def _spaced(self, memory: Memory) -> tuple[Value, Value]:
        """The address and the mask of a vector that spans the elements and their gaps."""
        own = tuple(int(i % memory.spacing == 0) for i in range(self.lanes * memory.spacing))
        address, mask = self._places(memory)
        return address, _repeated(mask, memory.spacing) & Value(self.code, lane_constant(own, BIT))

    def _places(self, memory: Memory) -> tuple[Value, Value]:
        """One address, or one for each lane, and the mask."""
        code, address = self.code, memory.moved(self.index).pointer
        if memory.stride is not None:
            offsets = lane_numbers(code, self.lanes, I64) * memory.stride
            address = (address.cast("ptrtoint", I64) + offsets).cast("inttoptr", POINTER)
        return address, code.constant(1, BIT).splat(self.lanes) if self.mask is None else self.mask

    def inside(self, value: Value, otherwise: Number) -> Value:
        """`value`, with `otherwise` in the lanes that are past the end."""
        value = value.splat(self.lanes)
        return value if self.mask is None else self.mask.select(value, otherwise)

    def prefetch(self, memory: Memory) -> None:
        start = memory.moved(self.index).pointer
        for offset in range(
            0, self.lanes * memory.spacing * memory.dtype.itemsize, CACHE_LINE_BYTES
        ):
            start.offset(offset).prefetch()


def _every_few(memory: Memory, lanes: int) -> Value:
    """Two loads that overlap, so that the second ends with the last element."""
    places, half = range(0, lanes * memory.spacing, memory.spacing), lanes * -(-memory.spacing // 2)
    kind, second = ir.VectorType(stored_as(memory.dtype), half), places[-1] + 1 - half
    low, high = (memory.pointer.offset(i * memory.dtype.itemsize).load(kind) for i in (0, second))
    return low.pick([i if i < half else half + i - second for i in places], high)


def _repeated(vector: Value, times: int) -> Value:
    return vector.pick([lane // times for lane in range((vector.lanes or 0) * times)])


def read_ahead(start: Value, size: Value) -> None:
    """For a copy of so many bytes from a stream. The C library sees to a long one."""
    for offset in start.code.range(0, (size <= 1024).select(size, 0), CACHE_LINE_BYTES):
        start.offset(offset + READ_AHEAD_BYTES).prefetch()


def _masked(action: str, address: Value, mask: Value, data: Value) -> Value:
    name = f"llvm.masked.{action}.{type_suffix(data.ir.type)}.{type_suffix(address.ir.type)}"
    where = address, data.code.constant(1, I32), mask
    if action in ("load", "gather"):
        return data.code.call(name, data.ir.type, *where, data)
    return data.code.call(name, VOID, data, *where)


def masked_load(address: Value, mask: Value, other: Value, is_whole: Value | None = None) -> Value:
    """From one address on, or from one for each lane. The lanes left out are `other`'s.

    Without AVX-512 a mask is slow even if it leaves nothing out, so `is_whole` may say when.
    """
    if address.lanes or is_whole is None:
        return _masked("gather" if address.lanes else "load", address, mask, other)
    loaded = Variable(other)
    for holds in mask.code.branches(is_whole):
        loaded.value = address.load(other.ir.type) if holds else masked_load(address, mask, other)
    return loaded.value


def masked_store(address: Value, mask: Value, data: Value, is_whole: Value) -> None:
    for holds in [False] if address.lanes else mask.code.branches(is_whole):
        if holds:
            address.store(data)
        else:
            _masked("scatter" if address.lanes else "store", address, mask, data)


def lane_numbers(code: Code, lanes: int, element: ir.Type) -> Value:
    return Value(code, lane_constant(tuple(range(lanes)), element))


def transposed_square(rows: Sequence[Value]) -> Sequence[Value]:
    """n vectors of n lanes. Interleaving the two halves of a square log2(n) times transposes it."""
    half = len(rows) // 2
    for _ in range(half.bit_length()):
        rows = [row for i in range(half) for row in rows[i].interleaved(rows[i + half])]
    return rows


def whole_or_masked(index: Value, lanes: int, end: Value) -> Iterator[Block]:
    """Record a loop's body twice: for a block that stops by `end`, and for one masked there."""
    for is_whole in index.code.branches(index + lanes <= end):
        yield Block(index.code, index, lanes, None) if is_whole else Block.up_to(index, lanes, end)


def blocks(code: Code, count: Value, dtype: DType, unroll: int = UNROLL) -> Iterator[Block]:
    """Cover `count` elements with wide blocks and then masked narrow ones.

    The loop's body is recorded once for each kind. Both do the same arithmetic in every lane, so
    an element's result does not depend on where it lies.
    """
    narrow = narrow_lanes(dtype)
    wide = narrow * unroll
    whole = count & -wide
    for index in code.range(0, whole, wide):
        yield Block(code, index, wide, None)
    for index in code.range(whole, count, narrow):
        yield Block.up_to(index, narrow, count)
