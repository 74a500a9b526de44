"""The loop that evaluates a formula along one row of its operands."""

import enum
import operator
from collections.abc import Sequence
from typing import NamedTuple

from opsreg.core.dtypes import DType
from opsreg.formula.expr import Expr

from ..common.layout import Loop
from .arithmetic import computed
from .blocks import UNROLL, Memory, blocks, narrow_lanes, stored_as
from .code import F64, Code, Value, Variable


class Step(enum.Enum):
    """How an operand moves along the innermost loop."""

    ADJACENT = enum.auto()
    BROADCAST = enum.auto()
    STRIDED = enum.auto()


class Access(NamedTuple):
    dtype: DType
    step: Step
    is_sum: bool


def loop_words(loops: Sequence[Loop]) -> list[int]:
    """Loops as a kernel's parameters: their number, then each one's size and strides."""
    return [len(loops), *(word for loop in loops for word in (loop.size, *loop.strides))]


def row_pointers(code: Code, bases: Sequence[Value], loops: Value, row: Value) -> list[Value]:
    """Where each operand's part of a row starts, from the outer loops' sizes and strides."""
    pointers, rest = [Variable(base) for base in bases], Variable(row)
    for level in code.range(1, loops.word(0)):
        loop = loops.offset((1 + level * (1 + len(bases))) * 8)
        index = rest.value % loop.word(0)
        rest.value //= loop.word(0)
        for position, pointer in enumerate(pointers):
            pointer.value = pointer.value.offset(index * loop.word(1 + position))
    return [pointer.value for pointer in pointers]


def emit_row(
    expressions: Sequence[Expr],
    scalars: Sequence[Value],
    accesses: Sequence[Access],
    memories: Sequence[Memory],
    count: Value,
    dtype: DType,
) -> None:
    code, first_output = count.code, len(accesses) - len(expressions)
    inputs, outputs = range(first_output), range(first_output, len(accesses))
    broadcast = [i for i, access in enumerate(accesses) if access.step is Step.BROADCAST]
    constants = {i: memories[i].first() for i in broadcast if i in inputs}
    lanes = narrow_lanes(dtype)
    totals = {i: Variable(code.constant(0, F64).splat(lanes)) for i in broadcast if i in outputs}
    is_strided = any(access.step is Step.STRIDED for access in accesses)
    for block in blocks(code, count, dtype, unroll=1 if is_strided else UNROLL):
        values = [constants[i] if i in constants else block.load(memories[i]) for i in inputs]
        results = computed(expressions, [value.to(stored_as(dtype)) for value in values], scalars)
        for i, result in zip(outputs, results, strict=True):
            if i in totals:
                totals[i].value += block.inside(result, 0).fold(operator.add, lanes).to(F64)
            elif accesses[i].is_sum:
                block.add_to(memories[i], result)
            else:
                block.store(memories[i], result)
    for i, total in totals.items():
        memories[i].pointer.store(memories[i].first() + total.value.fold(operator.add, 1).lane(0))
