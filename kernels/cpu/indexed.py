"""Any indexed program, as vector loops along the last axis of each step.

A value that is the same in every lane stays a scalar. A load is a gather only if its lanes are
neither adjacent nor all at one place.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from llvmlite import ir

from opsreg.core import buffers
from opsreg.core.dtypes import FLOATS, INT64, Array, DType
from opsreg.core.kernel import Device, Kernel
from opsreg.formula.expr import CASTS, Expr, walk
from opsreg.formula.indexed import Program, Step
from opsreg.formula.reducing import neutral

from ..common.addressing import Launch, Nest, can_compile, combination, executor, table_of
from ..common.indexed import Body, Execute, Loop, bind_indexed
from ..common.stages import MOST_SLOTS
from ..portable.indexed import interpreted
from .arrays.launching import resized, segments
from .jit.arithmetic import constant_in, evaluated, value_of
from .jit.code import F64, I8, I32, I64, POINTER, Code, Value, Variable
from .jit.compiler import host_is_supported, native_kernel, register_bytes
from .jit.vectors import (
    decoded,
    encoded,
    held_as,
    lane_numbers,
    masked_load,
    masked_store,
    stored_as,
)
from .threads.pool import Job, chunk_units


@cache
def kernel_for(formula: Callable[..., Any], name: str) -> Kernel:
    return Kernel(name, ("cpu",), partial(bind_indexed, compiled, formula))


def compiled(program: Program, device: Device) -> Execute | None:
    if not (host_is_supported() and can_compile(program, MOST_SLOTS - 1)):
        return None
    execute = executor(program, partial(_compiled_step, program))

    def checked(arrays: Sequence[Array], values: Sequence[Any]) -> None:
        flag = buffers.empty((1,), INT64)
        flag[0] = 0
        execute(arrays, values, flag)
        if recorder := buffers.recorder():
            recorder.expect(flag, False)
        elif flag[0]:
            interpreted(program, device)(arrays, values)  # which names the first bad index
            raise RuntimeError("the indices changed during the call")

    return checked if program.errors else execute


def _compiled_step(program: Program, step: Step, nest: Nest) -> Callable[[list[int]], Launch]:
    """A unit is one vector. Threads divide only leading axes that part the stores among them."""
    lanes, (*rows, length) = register_bytes() // 4, step.shape or (1,)
    shape, steps = [*rows, -(-length // lanes)], walk(step.stores)
    places = [set(x.args[2:]) for x in steps if x.kind == "store"]
    are_shared = [any(axis not in place for place in places) for axis in step.axes]
    together = math.prod(shape[[*are_shared, True].index(True) :]) if step.axes else 1
    taps = math.prod(program.counts.get(x, 4) for x in steps if x.kind == "tap")
    units, work = math.prod(shape), math.prod(step.shape) * min(taps, 4096)
    kernel, chunk = native_kernel(_emit, nest, lanes), chunk_units(units, work, multiple=together)
    return lambda words: Job(kernel, units, chunk, shape + words, work).run


def _emit(code: Code, nest: Nest, lanes: int) -> None:
    emitter, (*outer, inner) = _Emitter(code, nest, lanes), nest.axes
    *rows, width = code.words(len(nest.axes))
    place, rest = [], code.arguments[2] // width
    for size in reversed(rows):
        place.append(Variable(rest % size))
        rest //= size
    for _, start, stop in segments(code, width):
        carry = code.constant(1)  # counting is quicker than dividing, which tells in short rows
        for axis, size, position in zip(outer[::-1], rows[::-1], place, strict=True):
            emitter.known[axis] = resized(position.value, held_as(axis.dtype))
            wraps = (position.value + carry).equals(size)
            position.value, carry = wraps.select(0, position.value + carry), wraps.cast("zext", I64)
        emitter.span = start, stop
        emitter.emit(nest.body(inner))


class _Emitter:
    span: tuple[Value, Value]
    """The vectors of the row that are to be done."""

    def __init__(self, code: Code, nest: Nest, lanes: int) -> None:
        self._code, self._inner, self._lanes = code, nest.axes[-1], lanes
        self._tables = dict(zip(nest.tables, code.pointers(len(nest.tables)), strict=True))
        self._active = lane_numbers(code, lanes, I32).equals(0)
        """The lanes that lie within the row. Outside its loop, the first stands for all."""
        self.known: dict[Expr, Value] = {}
        for at, number in enumerate(nest.numbers, len(nest.axes)):
            word, kind = code.arguments[1].word(at), held_as(number.dtype)
            is_float = number.dtype in FLOATS
            value = word.cast("bitcast", F64).to(kind) if is_float else resized(word, kind)
            self.known[number] = value

    def emit(self, body: Body) -> None:
        for step in body:
            if isinstance(step, Loop):
                (self._along_row if step.fold.args[0] is self._inner else self._fold)(*step)
            elif step.kind in ("load", "store", "check"):
                arguments = (self.known[arg] for arg in step.args)
                self.known[step] = getattr(self, f"_{step.kind}")(step, *arguments)
            elif step.kind != "number":
                self.known[step] = value_of(self._code, step, self.known)

    def _along_row(self, fold: Expr, body: Body) -> None:
        kind, length = held_as(self._inner.dtype), self.known[self._inner.args[0]]
        for vector in self._code.range(*self.span):
            first = resized(vector * self._lanes, kind)
            self.known[self._inner] = first + lane_numbers(self._code, self._lanes, kind)
            self._active = self.known[self._inner] < length
            self.emit(body)

    def _fold(self, fold: Expr, body: Body) -> None:
        code, (tap, term, *_) = self._code, fold.args
        count, total = self.known[tap.args[0]], None
        if count.lanes:
            count = self._active.select(count, 0).fold(Value.at_least, 1).lane(0)
        if fold.value != "each":
            start = constant_in(code, neutral(fold.value, fold.dtype), fold.dtype)
            total = Variable(start.splat(self._lanes if self._inner.value in fold.extent else None))
        for self.known[tap] in code.range(0, count):
            self.emit(body)
            if total:
                total.value = self._combined(fold.value, fold.dtype, total.value, self.known[term])
        if total:
            self.known[fold] = total.value

    def _combined(self, how: str, dtype: DType, total: Value, term: Value) -> Value:
        return evaluated(self._code, [combination(how, dtype)], [total, term])[0]

    def _check(self, step: Expr, holds: Value, value: Value) -> Value:
        with self._code.when(_bits(~holds & self._active).differs(0)):
            self._code.pointers(len(self._tables) + 1)[-1].store(self._code.constant(1))
        return holds

    def _stride(self, x: Expr) -> float:
        """How much an integer grows from lane to lane, or NaN if that is not known."""
        if x is self._inner or not self.known[x].lanes:
            return int(x is self._inner)
        match x.kind, x.args:
            case "add" | "subtract", (a, b):
                return self._stride(a) + self._stride(b) * (1 if x.kind == "add" else -1)
            case "multiply", (a, b) if b.kind == "constant":
                return self._stride(a) * float(b.value)
            case kind, (a,) if kind in CASTS and a.dtype.kind == "i":
                return self._stride(a)
        return math.nan

    def _address(self, access: Expr, offset: Value) -> Value:
        """One address if the lanes are adjacent, and otherwise one for each lane."""
        table = self._tables[table_of(access)]
        if self._stride(access.args[2]) == access.dtype.itemsize:
            return table.offset(resized(offset.lane(0), I64))
        addresses = table.cast("ptrtoint", I64) + resized(offset, I64)
        return addresses.splat(self._lanes).cast("inttoptr", POINTER)

    def _load(self, step: Expr, mask: Value, otherwise: Value, offset: Value) -> Value:
        code, kind = self._code, stored_as(step.dtype)
        if not offset.lanes:
            is_read = _bits(mask & self._active if mask.lanes else mask).differs(0)
            address = self._tables[step.value].offset(resized(offset, I64))
            value = is_read.select(address, code.stack(kind)).load(kind)
            return mask.select(decoded(value, step.dtype), otherwise)
        read, zeros = mask & self._active, code.constant(0, kind).splat(self._lanes)
        loaded = masked_load(self._address(step, offset), read, zeros, _bits(~read).equals(0))
        return mask.select(decoded(loaded, step.dtype), otherwise)

    def _store(self, step: Expr, mask: Value, value: Value, offset: Value) -> None:
        how, address = step.value[1], self._address(step, offset)
        mask, value = (x.splat(self._lanes) for x in (mask & self._active, value))
        if how and address.lanes:
            with self._code.when(_bits(mask).differs(0)):
                self._combine_each_lane(step, mask, value, offset)
            return
        if how:
            value = self._combined(how, step.dtype, masked_load(address, mask, value), value)
        masked_store(address, mask, encoded(value, step.dtype), _bits(~mask).equals(0))

    def _combine_each_lane(self, step: Expr, mask: Value, value: Value, offset: Value) -> None:
        """Several lanes may go to one place."""
        code, table = self._code, self._tables[table_of(step)]
        vectors = mask.cast("zext", I8), value, resized(offset, I64).splat(self._lanes)
        spilt = [code.stack(vector.ir.type) for vector in vectors]
        for slot, vector in zip(spilt, vectors, strict=True):
            slot.store(vector)
        for lane in code.range(0, code.constant(self._lanes)):
            with code.when(spilt[0].offset(lane).load(I8).differs(0)):
                place = table.offset(spilt[2].word(lane))
                term = spilt[1].offset(lane * step.dtype.itemsize).load(value.element)
                total = place.load(value.element)
                place.store(self._combined(step.value[1], step.dtype, total, term))


def _bits(mask: Value) -> Value:
    """One integer that has a bit for each lane."""
    return Value(mask.code, mask.code.builder.bitcast(mask.ir, ir.IntType(mask.lanes or 1)))
