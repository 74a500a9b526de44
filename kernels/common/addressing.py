"""Brings a step of an indexed program down to what both compilers print: offsets in bytes."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opsreg.core.caches import remember
from opsreg.core.dtypes import FLOATS, INT64, NUMBERS, Array, DType, as_dtype
from opsreg.formula import cast
from opsreg.formula.dtypes import typed
from opsreg.formula.expr import Expr, constant, input_at, node, rewrite, walk
from opsreg.formula.indexed import Program, Step
from opsreg.formula.reducing import COMBINED

from .indexed import Body, scheduled
from .layout import broadcast_strides
from .lowering import lowered

Launch: TypeAlias = Callable[[Sequence[Any]], None]
"""Takes the arrays of a nest's tables, and then any flag for its checks."""
Units: TypeAlias = tuple[tuple[int, ...], ...]
"""For each axis of each table, its stride if that is 0 or one element. Otherwise -1."""

INT32 = as_dtype("int32")
LARGEST_32_BIT = 2**31 - 2**24
"""With room for a block of threads to overshoot the end."""


class Nest(NamedTuple):
    """A step's loops. A load or a store has a mask, a value and an offset as its arguments."""

    stores: tuple[Expr, ...]
    axes: tuple[Expr, ...]
    """One position or more."""

    @property
    def numbers(self) -> list[Expr]:
        return [step for step in walk(self.stores + self.axes) if step.kind == "number"]

    @property
    def tables(self) -> list[int]:
        accesses = (step for step in walk(self.stores) if step.kind in ("load", "store"))
        return list(dict.fromkeys(map(table_of, accesses)))

    def body(self, inner: Expr) -> Body:
        """What to do at each position along the other axes. It ends in a loop along this one."""
        loop = node("fold", (inner, *self.stores), "each")
        return scheduled([loop], [axis for axis in self.axes if axis is not inner])


def table_of(access: Expr) -> int:
    return int(access.value if access.kind == "load" else access.value[0])


def divisor_words(divisor: int) -> tuple[int, int]:
    """Division by a constant as a product and a shift, after Granlund and Montgomery."""
    shift = (divisor - 1).bit_length()
    return 2**32 * (2**shift - divisor) // divisor + 1, shift


@lru_cache
def combination(how: str, dtype: DType) -> Expr:
    """A total with one more term, which are the two inputs."""
    return typed((COMBINED[how](input_at(0, dtype), input_at(1, dtype)),))[0]


def can_compile(program: Program, most_tables: int) -> bool:
    """Elements that are only moved may be of any dtype of up to 8 bytes."""
    nests = (Nest(_as_bits(step.stores), step.axes) for step in program.steps)
    return all(
        len(nest.tables) <= most_tables
        and all(x.dtype is None or x.dtype in NUMBERS for x in walk(nest.stores))
        for nest in nests
    )


def executor(
    program: Program, compile_step: Callable[[Step, Nest], Callable[[list[int]], Launch]]
) -> Callable[..., None]:
    """An `Execute` that also takes a flag. Each step is compiled once for a layout of the arrays.

    A compiled step gives its launch, from a word for each of the nest's numbers.
    """
    layouts: dict[Any, list[Any]] = {}

    def prepared(arrays: Sequence[Array]) -> Iterator[Any]:
        strides = [broadcast_strides(x.shape, x.strides, x.ndim) for x in arrays]
        pairs = list(zip(arrays, strides, strict=True))
        units = tuple(tuple(s if s in (0, x.itemsize) else -1 for s in own) for x, own in pairs)
        reach = max(sum(map(operator.mul, x.shape, map(abs, own))) for x, own in pairs)
        dtype = INT64 if reach > LARGEST_32_BIT else program.index_dtype
        for step in program.steps:
            nest = _nest(step.stores, step.axes, units, dtype)
            launch_for, words = compile_step(step, nest), partial(_words, nest.numbers, strides)
            yield nest.tables, launch_for(words(program.values)), launch_for, words

    def execute(arrays: Sequence[Array], values: Sequence[Any], *flag: Any) -> None:
        layout = tuple([array.strides for array in arrays])
        if (steps := layouts.get(layout)) is None:
            steps = remember(layouts, layout, list(prepared(arrays)))
        for tables, usual, launch_for, words in steps:
            launch = usual if values is program.values else launch_for(words(values))
            launch([*[arrays[table] for table in tables], *flag])

    return execute


def _words(numbers: Sequence[Expr], strides: Sequence[Any], values: Sequence[Any]) -> list[int]:
    """The bits of a nest's numbers, from the tables' strides and the program's values."""

    def word(number: Expr) -> int:
        match number.value:
            case "stride", table, axis:
                return int(strides[table][axis])
            case "value", at:
                wide = np.array(values[at]).astype("f8" if number.dtype in FLOATS else "i8")
                return int(wide.view(INT64))
        part, at = number.value
        return divisor_words(max(int(values[at]), 1))[part == "shift"]

    return list(map(word, numbers))


@lru_cache(maxsize=1024)
def _nest(stores: tuple[Expr, ...], axes: tuple[Expr, ...], units: Units, dtype: DType) -> Nest:
    def addressed(expr: Expr) -> Expr | None:
        if expr.kind not in ("load", "store"):
            return _divided(expr)
        table, terms = table_of(expr), []
        for axis, (index, unit) in enumerate(zip(expr.args[2:], units[table], strict=True)):
            if unit and not index.is_constant(0):
                stride = unit if unit > 0 else node("number", (), ("stride", table, axis), dtype)
                terms.append(cast(index, dtype) * stride)
        terms.sort(key=lambda term: max(term.extent, default=0))  # so that more can be hoisted
        offset = reduce(operator.add, terms) if terms else constant(0, dtype)
        return expr.with_args([*expr.args[:2], offset])

    only_axis = node("position", (constant(1, INT32),), -1, INT32)
    return Nest(lowered(rewrite(_as_bits(stores), addressed)), axes or (only_axis,))


def _divided(expr: Expr) -> Expr | None:
    if expr.kind not in ("floor_divide", "remainder") or expr.dtype != INT32:
        return None
    x, divisor = expr.args
    if divisor.kind != "number":
        return None
    parts = (node("number", (), (part, divisor.value[1]), INT32) for part in ("factor", "shift"))
    quotient = node("quotient", (x, *parts), None, INT32)
    return quotient if expr.kind == "floor_divide" else x - quotient * divisor


def _as_bits(stores: Sequence[Expr]) -> tuple[Expr, ...]:
    """What is only moved becomes an unsigned integer, so one kernel serves all of its size."""

    def is_moved(x: Expr) -> bool:
        return is_moved(x.args[1]) if x.kind == "load" else x is constant(0, x.dtype)

    def bits(x: Expr) -> Expr:
        args = (x.args[0], bits(x.args[1]), *x.args[2:]) if x.args else ()
        return node(x.kind, args, x.value, as_dtype(f"u{x.dtype.itemsize}"))

    def converted(x: Expr) -> Expr:
        if x.kind == "fold":
            return x.with_args([x.args[0], *map(converted, x.args[1:])])
        is_plain = x.kind == "store" and x.value[1] is None and not x.dtype.hasobject
        return bits(x) if is_plain and x.dtype.itemsize <= 8 and is_moved(x.args[1]) else x

    return tuple(map(converted, stores))
