"""The loop that evaluates a formula along one row of its operands."""

import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from operator import and_
from typing import Any, NamedTuple

import attrs

from opsreg.core.dtypes import FLOAT32, FLOAT64, FLOATS, DType
from opsreg.formula.dtypes import is_typed, without_range_test
from opsreg.formula.expr import CASTS, Expr, input_at
from opsreg.formula.reducing import COMBINED, neutral

from ..jit.arithmetic import computed, constant_in, evaluated
from ..jit.code import F32, F64, Code, Value, Variable
from ..jit.vectors import UNROLL, Block, Memory, blocks, held_as, narrow_lanes

SMALLEST_SUM = 1e-18
"""Beside it, what a float32 square loses to underflow is under a rounding error of float64."""


class Step(enum.Enum):
    """How an operand moves along the innermost loop."""

    ADJACENT = enum.auto()
    BROADCAST = enum.auto()
    STRIDED = enum.auto()


class Access(NamedTuple):
    dtype: DType
    step: Step
    reduction: str | None = None
    """How an output accumulates, if it is not simply stored."""
    spacing: int = 1
    """A stride in elements, if it is one of the few that are compiled in."""


class Band(NamedTuple):
    """Neighbouring rows: how many, and the stride between them in each of a `Row`'s arrays."""

    rows: Value
    strides: Sequence[Value]


class Row(NamedTuple):
    """The outputs follow the inputs. A register of `dtype` sets the width of a vector.

    The same places in `ahead` are asked for, so that memory is busy while this row is computed.
    """

    expressions: Sequence[Expr]
    scalars: Sequence[Value]
    accesses: Sequence[Access]
    memories: Sequence[Memory]
    length: Value
    dtype: DType
    ahead: Sequence[Memory] = ()

    def emit(self) -> None:
        accesses, memories = self.accesses, self.memories
        outputs = accesses[len(self._inputs) :]
        only_totals = all(x.reduction and x.step is Step.BROADCAST for x in outputs)
        for i, total in (self._speculating(Row._along) if only_totals else self._along()).items():
            memories[i].pointer.store(_combined(accesses[i], memories[i].first(), total))

    def emit_band(self, band: Band) -> None:
        """For reductions down the columns, whose totals then stay in registers over the band."""
        for block in self._blocks(UNROLL if len(self.expressions) == 1 else UNROLL // 2):
            for i, total in self._speculating(Row._down, block, band).items():
                block.store(self.memories[i], total)

    def _speculating(self, sweep: Callable[..., dict[int, Value]], *given: Any) -> dict[int, Value]:
        """Sums squares with no test of their range, and again with one if the sums call for it.

        `sweep` must store nothing.
        """
        untested = [*map(without_range_test, self.expressions)]
        squares = [i for i, root in enumerate(untested, len(self._inputs)) if root is not None]
        if not squares:
            return sweep(self, *given)
        roots = [a if b is None else b for a, b in zip(self.expressions, untested, strict=True)]
        totals = {
            i: Variable(x) for i, x in sweep(self._replace(expressions=roots), *given).items()
        }
        fits = [(totals[i].value > SMALLEST_SUM) & (totals[i].value < math.inf) for i in squares]
        with self.length.code.rarely(~reduce(and_, fits)):
            for i, total in sweep(self, *given).items():
                totals[i].value = total
        return {i: total.value for i, total in totals.items()}

    def _along(self) -> dict[int, Value]:
        """Stores the row's results, and gives the totals along it."""
        accesses, memories = self.accesses, self.memories
        broadcast = [i for i, access in enumerate(accesses) if access.step is Step.BROADCAST]
        constants = {i: memories[i].first() for i in broadcast if i in self._inputs}
        totals = {
            i: _Total(self.length.code, accesses[i], narrow_lanes(self.dtype))
            for i in broadcast
            if accesses[i].reduction
        }
        for block in self._blocks(UNROLL):
            for i, result in self._results(block, constants).items():
                if i in totals:
                    totals[i].add(block, result)
                    continue
                if accesses[i].reduction:
                    result = _combined(accesses[i], block.load(memories[i]), result)
                block.store(memories[i], result)
        return {i: total.result() for i, total in totals.items()}

    def _down(self, block: Block, band: Band) -> dict[int, Value]:
        """The totals of a block of columns, with the band's rows taken in."""
        reduced = range(len(self._inputs), len(self.accesses))
        constant = [i for i in self._inputs if self.accesses[i].step is Step.BROADCAST]
        totals = {i: Variable(block.load(self.memories[i])) for i in reduced}
        for number in block.code.range(0, band.rows):
            row = self._moved([number * stride for stride in band.strides])
            constants = {i: row.memories[i].first() for i in constant}
            for i, result in row._results(block, constants).items():
                totals[i].value = _combined(self.accesses[i], totals[i].value, result)
        return {i: total.value for i, total in totals.items()}

    @property
    def _inputs(self) -> range:
        return range(len(self.accesses) - len(self.expressions))

    def _moved(self, offsets: Sequence[Value]) -> "Row":
        pairs = zip((*self.memories, *self.ahead), offsets, strict=True)
        moved = [attrs.evolve(each, pointer=each.pointer.offset(by)) for each, by in pairs]
        own = len(self.memories)
        return self._replace(memories=moved[:own], ahead=moved[own:])

    def _blocks(self, unroll: int) -> Iterator[Block]:
        is_strided = any(access.step is Step.STRIDED for access in self.accesses)
        return blocks(self.length.code, self.length, self.dtype, 1 if is_strided else unroll)

    def _results(self, block: Block, constants: Mapping[int, Value]) -> dict[int, Value]:
        """By the position of the output."""
        for memory in self.ahead:
            block.prefetch(memory)
        roots, memories = list(map(_unrounded, self.expressions)), self.memories
        values = [constants[i] if i in constants else block.load(memories[i]) for i in self._inputs]
        if is_typed(roots):
            results = evaluated(block.code, roots, values, self.scalars)
        else:
            results = computed(roots, [x.to(held_as(self.dtype)) for x in values], self.scalars)
        return dict(enumerate(results, len(values)))


def _unrounded(root: Expr) -> Expr:
    """Storing a float rounds it anyway."""
    is_rounding = root.kind in CASTS and root.dtype in FLOATS and root.args[0].dtype in FLOATS
    return root.args[0] if is_rounding and root.dtype.itemsize == 2 else root


def _combined(access: Access, total: Value, term: Value) -> Value:
    """Terms in float32 may be added to each other as they are."""
    dtype = FLOAT32 if total.element == F32 else access.dtype
    both = COMBINED[str(access.reduction)](input_at(0, dtype), input_at(1, dtype))
    return evaluated(total.code, [both], [total, term.to(F64) if dtype == FLOAT64 else term])[0]


class _Total:
    """A reduction along the row, in the lanes of one register."""

    def __init__(self, code: Code, access: Access, lanes: int) -> None:
        self._combine = partial(_combined, access)
        self._neutral = neutral(str(access.reduction), access.dtype)
        self._start = constant_in(code, self._neutral, access.dtype)
        self._lanes = lanes
        self._partial = Variable(self._start.splat(lanes))

    def add(self, block: Block, terms: Value) -> None:
        inside = block.inside(terms, self._neutral if terms.is_float else self._start)
        few = inside.fold(self._combine, self._lanes)
        self._partial.value = self._combine(self._partial.value, few)

    def result(self) -> Value:
        return self._partial.value.fold(self._combine, 1).lane(0)
