"""What the kernels that move, pick and scan elements share: registering, launching and walking.

They take dense arrays of any real dtype. A walk gives `lanes` elements at a time, where None is
one scalar, so that no access ever passes the end of a run.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from opsreg.core.dtypes import FLOATS, Array, DType
from opsreg.core.function_kernel import runner_of
from opsreg.core.kernel import Call, Device, Kernel, Runner
from opsreg.core.opdef import Rule
from opsreg.core.registry import builtin_kernel

from ...common.layout import Loop
from ..jit.code import F64, I32, I64, Code, Number, Value, Variable, vector_of
from ..jit.compiler import host_is_supported, native_kernel
from ..jit.vectors import decoded, encoded, stored_as
from ..threads.pool import MOST_CHUNKS, Job, chunk_units

FEWEST_ELEMENTS = 4096
"""NumPy has finished a smaller call in the time that it takes to launch a kernel."""
WIDEST_TILE = 1024

Function: TypeAlias = Callable[..., Any]
Preparer: TypeAlias = Callable[..., Function | None]


def tuned(*ops: str, fewest: int | None = None) -> Callable[[Preparer], Preparer]:
    """Register a function that prepares the CPU kernel of these ops for one signature.

    It asks for its parameters as a shape rule does, and may ask for `op` and `outputs`. It gives
    a function of the inputs, or None to leave the call to the portable kernel. It is not asked
    unless some array has the `fewest` elements, which are FEWEST_ELEMENTS by default.
    """

    def register(prepare: Preparer) -> Preparer:
        rule = Rule(prepare)

        def bind(call: Call, device: Device) -> Runner | None:
            known = {**call.arguments, "op": call.op.name, "outputs": call.outputs}
            function = rule(known) if _is_worthwhile(call, fewest or FEWEST_ELEMENTS) else None
            return function and runner_of("cpu", function, call, np, rounds=True)

        for op in ops:
            builtin_kernel(op, Kernel("cpu", ("cpu",), bind, returns_views=True))
        return prepare

    return register


def _is_worthwhile(call: Call, fewest: int) -> bool:
    specs = [spec for spec in (*call.inputs, *call.outputs) if spec]
    sizes = [spec.size or 0 for spec in specs if spec.value is None]
    is_plain = not any(spec.dtype.hasobject for spec in specs)
    return is_plain and min(sizes) > 0 and max(sizes) >= fewest and host_is_supported()


def tile_width(outer: int, inner: int) -> int:
    """How many lines that lie side by side make a unit, so that several threads have some each."""
    return min(WIDEST_TILE, max(64, -(-inner * outer // 64) * 16))


@lru_cache(maxsize=1024)
def job_for(
    emit: Callable[..., None],
    variant: tuple[Hashable, ...],
    parameters: tuple[int, ...],
    units: int,
    work: int,
    most: int = MOST_CHUNKS,
) -> Job:
    """The kernel that `emit(code, *variant)` writes, over `units` that have `work` elements."""
    chunk = chunk_units(units, work, most=most)
    return Job(native_kernel(emit, *variant), units, chunk, parameters, work)


def segments(code: Code, width: Value) -> Iterator[tuple[Value, Value, Value]]:
    """The chunk's units as parts of rows of some width: the row, where it starts, and its end."""
    start, stop = code.arguments[2:]
    for row in code.range(start // width, (stop - 1) // width + 1):
        yield row, (start - row * width).at_least(0), (stop - row * width).at_most(width)


def runs(
    code: Code, count: Value, widths: Sequence[int] = (16, 4)
) -> Iterator[tuple[Value, int | None]]:
    """Cover `count` elements with vectors of each width in turn, and then with scalars."""
    done = code.constant(0)
    for lanes in (*widths, None):
        end = count & -(lanes or 1)
        for index in code.range(done, end, lanes or 1):
            yield index, lanes
        done = end


def loop_words(loops: Sequence[Loop]) -> tuple[int, ...]:
    """Loops as a kernel's parameters: their number, then each one's size and strides."""
    return (len(loops), *(word for loop in loops for word in (loop.size, *loop.strides)))


def offsets_in(loops: Value, index: Value, operands: int) -> list[Value]:
    """Each operand's offset at a flat index into the `loop_words` that `loops` points to."""
    code = index.code
    offsets, rest = [Variable(code.constant(0)) for _ in range(operands)], Variable(index)
    for level in code.range(0, loops.word(0)):
        loop = loops.offset((1 + level * (1 + operands)) * 8)
        place = rest.value % loop.word(0)
        rest.value //= loop.word(0)
        for position, offset in enumerate(offsets):
            offset.value += place * loop.word(1 + position)
    return [offset.value for offset in offsets]


def bits_of(itemsize: int, lanes: int | None = None) -> ir.Type:
    return vector_of(ir.IntType(8 * itemsize), lanes)


def resized(integer: Value, kind: ir.IntType, *, signed: bool = True) -> Value:
    widening = "sext" if signed else "zext"
    return integer.cast("trunc" if kind.width < integer.element.width else widening, kind)


def from_bits(bits: Value, dtype: DType, precision: ir.Type = F64) -> Value:
    """Stored elements as floats of some precision, or as 64-bit integers."""
    if dtype not in FLOATS:
        return resized(bits, I64, signed=dtype.kind == "i")
    return decoded(bits.cast("bitcast", stored_as(dtype)), dtype).to(precision)


def to_bits(value: Value, dtype: DType) -> Value:
    kind = bits_of(dtype.itemsize)
    return encoded(value, dtype).cast("bitcast", kind) if value.is_float else resized(value, kind)


def load(
    array: Value, index: Number, dtype: DType, lanes: int | None = None, precision: ir.Type = F64
) -> Value:
    bits = array.offset(index * dtype.itemsize).load(bits_of(dtype.itemsize, lanes))
    return from_bits(bits, dtype, precision)


def store(array: Value, index: Number, dtype: DType, value: Value) -> None:
    array.offset(index * dtype.itemsize).store(to_bits(value, dtype))


def times(g: Value, slope: Value) -> Value:
    """g * slope, which is 0 where g is 0 even if the slope is infinite or NaN."""
    return g.equals(0).select(0, g * slope)


def as_vector(scalars: Sequence[Value]) -> Value:
    code = scalars[0].code
    vector = ir.Constant(ir.VectorType(scalars[0].element, len(scalars)), None)
    for lane, scalar in enumerate(scalars):
        vector = code.builder.insert_element(vector, scalar.ir, I32(lane))
    return Value(code, vector)


def as_integers(x: Array) -> Array:
    """The same memory as integers, for a kernel that only moves it."""
    return x.view(f"i{x.itemsize}")
