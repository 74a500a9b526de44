"""Writes LLVM IR from Python that reads like the loop it stands for.

Running `for i in code.range(n): total.value += i` adds nothing up: it runs the body once, and
records a native loop. A `Value` is a scalar or a vector, and Python's operators work on it.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from llvmlite import ir

BIT, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER, VOID = ir.PointerType(), ir.VoidType()

_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}
Number: TypeAlias = "Value | float"
Fields = TypeVar("Fields", bound=tuple[Any, ...])


def _operator(
    for_integers: str, for_floats: str = "", swap: bool = False
) -> Callable[..., "Value"]:
    def operate(self: "Value", other: Number) -> "Value":
        a, b = self.code.alike(*((other, self) if swap else (self, other)))
        instruction = getattr(self.code.builder, for_floats if self.is_float else for_integers)
        return Value(self.code, instruction(a.ir, b.ir))

    return operate


def _comparison(symbol: str) -> Callable[["Value", Number], "Value"]:
    def compare(self: "Value", other: Number) -> "Value":
        a, b = self.code.alike(self, other)
        builder = self.code.builder
        for_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        instruction = for_floats if self.is_float else builder.icmp_signed
        return Value(self.code, instruction(symbol, a.ir, b.ir))

    return compare


def vector_of(element: ir.Type, lanes: int | None) -> ir.Type:
    return ir.VectorType(element, lanes) if lanes else element


def type_suffix(kind: ir.Type) -> str:
    """How the name of an LLVM intrinsic spells a type."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{type_suffix(kind.element)}"
    return (
        "p0" if kind == POINTER else f"f{_FLOAT_BITS[kind]}" if kind in _FLOAT_BITS else str(kind)
    )


@lru_cache(maxsize=256)
def lane_constant(lanes: tuple[int, ...], element: ir.Type = I32) -> ir.Constant:
    """Making one and printing it would otherwise be much of the time to write a kernel."""
    return ir.Constant(ir.VectorType(element, len(lanes)), list(lanes))


class Value:
    def __init__(self, code: "Code", value: ir.Value) -> None:
        self.code = code
        self.ir = value
        is_vector = isinstance(value.type, ir.VectorType)
        self.lanes: int | None = value.type.count if is_vector else None
        self.element: ir.Type = value.type.element if is_vector else value.type
        self.is_float = self.element in _FLOAT_BITS

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", swap=True)
    __mod__ = _operator("urem")
    __and__, __or__, __xor__ = map(_operator, ("and_", "or_", "xor"))
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Value":
        return Value(self.code, self.code.builder.fneg(self.ir))

    def __invert__(self) -> "Value":
        return Value(self.code, self.code.builder.not_(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("a Value is known only when the kernel runs: use Code.when or select")

    def select(self, if_true: Number, if_false: Number) -> "Value":
        a, b = self.code.alike(if_true, if_false, lanes=self.lanes)
        return Value(self.code, self.code.builder.select(self.ir, a.ir, b.ir))

    def is_below(self, limit: Number) -> "Value":
        """`0 <= self < limit`, in one comparison."""
        a, b = self.code.alike(self, limit)
        return Value(self.code, self.code.builder.icmp_unsigned("<", a.ir, b.ir))

    def at_most(self, limit: Number) -> "Value":
        return (self > limit).select(limit, self)

    def at_least(self, limit: Number) -> "Value":
        return (self < limit).select(limit, self)

    def cast(self, instruction: str, element: ir.Type) -> "Value":
        """Convert each lane with an LLVM instruction such as "bitcast", "zext" or "sitofp"."""
        kind = vector_of(element, self.lanes)
        return Value(self.code, getattr(self.code.builder, instruction)(self.ir, kind))

    def to(self, element: ir.Type) -> "Value":
        """This float in another precision."""
        widens = _FLOAT_BITS[element] > _FLOAT_BITS[self.element]
        return self.cast("fpext" if widens else "fptrunc", element)

    def bits(self) -> "Value":
        return self.cast("bitcast", ir.IntType(_FLOAT_BITS[self.element]))

    def pick(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes of the other vector are numbered after this one's."""
        order, second = lane_constant(tuple(lanes)), self if other is None else other
        return Value(self.code, self.code.builder.shuffle_vector(self.ir, second.ir, order))

    def interleaved(self, other: "Value") -> list["Value"]:
        """Lanes from this vector and the other in turn: those of the low halves, then the high."""
        count = self.lanes or 0
        order = [lane + side for lane in range(count) for side in (0, count)]
        return [self.pick(order[i : i + count], other) for i in (0, count)]

    def lane(self, index: int) -> "Value":
        return Value(self.code, self.code.builder.extract_element(self.ir, I32(index)))

    def splat(self, lanes: int | None) -> "Value":
        """A scalar repeated in each lane. A vector stays as it is."""
        if self.lanes or not lanes:
            return self
        empty = ir.Constant(ir.VectorType(self.element, lanes), None)
        first = self.code.builder.insert_element(empty, self.ir, I32(0))
        return Value(self.code, first).pick([0] * lanes)

    def fold(self, combine: Callable[["Value", "Value"], "Value"], lanes: int) -> "Value":
        """Combine the halves of this vector, pairwise, until `lanes` are left."""
        value = self
        while value.lanes and value.lanes > lanes:
            half = value.lanes // 2
            value = combine(value.pick(range(half)), value.pick(range(half, 2 * half)))
        return value

    def offset(self, in_bytes: Number) -> "Value":
        """This pointer, moved."""
        distance = in_bytes.ir if isinstance(in_bytes, Value) else I64(in_bytes)
        return Value(self.code, self.code.builder.gep(self.ir, [distance], source_etype=I8))

    def load(self, kind: ir.Type) -> "Value":
        return Value(self.code, self.code.builder.load(self.ir, typ=kind, align=1))

    def store(self, value: "Value") -> None:
        if value.is_float and value.lanes and isinstance(value.ir, ir.SelectInstr):
            # Or LLVM makes a masked store of a choice that keeps what was there, which is slower.
            value = self.code.math("arithmetic.fence", value)
        self.code.builder.store(value.ir, self.ir, align=1)

    def clear(self, size: "Value") -> None:
        """Set so many bytes here to 0."""
        zero, is_volatile = self.code.constant(0, I8), self.code.constant(0, BIT)
        self.code.call("llvm.memset.p0.i64", VOID, self, zero, size, is_volatile)

    def copy_from(self, source: "Value", size: "Value") -> None:
        is_volatile = self.code.constant(0, BIT)
        self.code.call("llvm.memcpy.p0.p0.i64", VOID, self, source, size, is_volatile)

    def prefetch(self) -> None:
        """Start loading this address. It is a hint, and harmless outside any array."""
        read, keep, data = (self.code.constant(flag, I32) for flag in (0, 3, 1))
        self.code.call("llvm.prefetch.p0", VOID, self, read, keep, data)

    def word(self, index: Number, kind: ir.Type = I64) -> "Value":
        """An item of the array of 8-byte words that this points to."""
        return self.offset(index * 8).load(kind)

    def fields(self, kind: Callable[..., Fields]) -> Fields:
        """The words here, as the named tuple that the caller passed."""
        return kind(*(self.word(i) for i in range(len(kind.__annotations__))))


class Variable:
    """A value that a loop updates."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.ir.type
        self._slot = initial.code.stack(self._type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._slot.load(self._type)

    @value.setter
    def value(self, new: Value) -> None:
        self._slot.store(new)


class Code:
    """One native function. The caller ends it with `finish`."""

    def __init__(self, module: ir.Module, name: str, parameters: Sequence[ir.Type]) -> None:
        self.module = module
        self.function = ir.Function(module, ir.FunctionType(VOID, parameters), name)
        self.function.attributes.add("nounwind")
        # Or a spilt register could straddle two cache lines, in some processes and not in others.
        self.function.attributes.alignstack = 64
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.arguments = [Value(self, argument) for argument in self.function.args]

    def finish(self) -> None:
        self.builder.ret_void()

    def pointers(self, count: int) -> list[Value]:
        """The addresses of a kernel's first arrays."""
        return [self.arguments[0].word(i, POINTER) for i in range(count)]

    def words(self, count: int) -> list[Value]:
        """A kernel's first parameters."""
        return [self.arguments[1].word(i) for i in range(count)]

    def units(self) -> Iterator[Value]:
        """A loop over the units of work that one call of a kernel is given."""
        return self.range(*self.arguments[2:])

    def constant(self, number: float, element: ir.Type = I64) -> Value:
        return Value(self, ir.Constant(element, number))

    def alike(self, *numbers: Number, lanes: int | None = None) -> list[Value]:
        """The numbers as values of one type: that of the values among them, at their widest."""
        values = [number for number in numbers if isinstance(number, Value)]
        lanes = max(each or 0 for each in (lanes, *(value.lanes for value in values)))
        return [
            (n if isinstance(n, Value) else self.constant(n, values[0].element)).splat(lanes)
            for n in numbers
        ]

    def stack(self, kind: ir.Type, align: int | None = None) -> Value:
        """A pointer to room on the stack, which is taken once however often a loop comes here."""
        block = self.builder.block
        self.builder.position_at_start(self.function.entry_basic_block)
        slot = self.builder.alloca(kind)
        slot.type, slot.align = POINTER, align
        self.builder.position_at_end(block)
        return Value(self, slot)

    def array(self, element: ir.Type, count: int) -> Value:
        """Scratch memory on the stack, from the start of a cache line."""
        return self.stack(ir.ArrayType(element, count), align=64)

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """Call an intrinsic or a function of the C library."""
        kind = ir.FunctionType(result, [argument.ir.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return Value(self, self.builder.call(function, [argument.ir for argument in arguments]))

    def math(self, name: str, *numbers: Number) -> Value:
        """One of LLVM's float intrinsics, such as "fma" or "sqrt"."""
        values = self.alike(*numbers)
        kind = values[0].ir.type
        return self.call(f"llvm.{name}.{type_suffix(kind)}", kind, *values)

    def when(self, condition: Value) -> Any:
        """A context for code that runs only if `condition` holds."""
        return self.builder.if_then(condition.ir)

    def rarely(self, condition: Value) -> Any:
        """The same for code that is seldom needed, if `condition` holds in any lane."""
        bits = self.builder.bitcast(condition.ir, ir.IntType(condition.lanes or 1))
        return self.builder.if_then(Value(self, bits).differs(0).ir, likely=False)

    def branches(self, condition: Value) -> Iterator[bool]:
        """Record a loop's body twice: for when the condition holds, and for when it does not."""
        with self.builder.if_else(condition.ir) as both:
            for holds, branch in zip((True, False), both, strict=True):
                with branch:
                    yield holds

    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def range(self, start: Number, stop: Value, step: Number = 1) -> Iterator[Value]:
        index = Variable(self.alike(start, stop)[0])
        for _ in self.repeat_while(lambda: index.value < stop):
            yield index.value
            index.value += step
