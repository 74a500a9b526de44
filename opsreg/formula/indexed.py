"""Formulas that read and write arrays at computed places: gathers, scatters and windows.

A `Program` is a list of steps, and a step is one launch: some stores, made at every position along
some axes. No access leaves its array. A load from outside gives 0, and a store there is dropped.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeAlias

import attrs

from opsreg.core.dtypes import BOOL, FLOAT64, INT64, UNSIGNED, Array, DType, as_dtype, compute_dtype
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.kernel import Device
from opsreg.formula import cast, where
from opsreg.formula.dtypes import typed
from opsreg.formula.expr import Expr, Operand, as_number, constant, node, rewrite, walk
from opsreg.formula.reducing import neutral

Sizes: TypeAlias = tuple[int, ...]
Place: TypeAlias = Sequence[Operand]
"""An index for each axis of a table."""

ALWAYS = constant(1, BOOL)
_LARGEST_32_BIT = 2**29
"""With room for the sum of four indices."""


class Step(NamedTuple):
    stores: tuple[Expr, ...]
    axes: tuple[Expr, ...]
    """The positions that it is made at, in any order or all at once. The last varies fastest."""
    shape: Sizes


@attrs.define(eq=False)
class Table:
    """An array of a program: an input, a constant, a new one, or a view of any of those."""

    program: "Program"
    shape: Sizes
    dtype: DType
    base: "Table | None" = None
    contents: Array | None = None
    """Those of a constant."""
    number: int = attrs.field(init=False)
    sizes: tuple[Expr, ...] = attrs.field(init=False)
    """The shape as run-time numbers."""

    def __attrs_post_init__(self) -> None:
        self.number, self.sizes = len(self.program.tables), self.program.numbers(*self.shape)
        self.program.tables.append(self)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshaped(self, *shape: int) -> "Table":
        """As in NumPy, it copies an input whose strides allow no view."""
        return self if shape == self.shape else Table(self.program, shape, self.dtype, self)

    def viewed(self, dtype: DType) -> "Table":
        """The same bits in another dtype of the same size."""
        return Table(self.program, self.shape, dtype, self)

    def __getitem__(self, place: Place | Expr | int) -> Expr:
        return self.get(place if isinstance(place, Sequence) else [place])

    def get(self, place: Place, otherwise: Operand = 0, when: Expr | None = None) -> Expr:
        """The element, or `otherwise` if the place is outside or the condition fails."""
        return node("load", self._access(place, otherwise, when), self.number, self.dtype)

    def broadcast(self, place: Place) -> Expr:
        """The element at a place in a shape that this table broadcasts to."""
        own = zip(place[len(place) - self.rank :], self.shape, strict=True)
        return self.get([0 if size == 1 else index for index, size in own])

    def has(self, place: Place) -> Expr:
        """Whether a place is inside."""
        return self._access(place, 0, None)[0]

    def put(
        self, place: Place, value: Operand, combine: str | None = None, when: Expr | None = None
    ) -> Expr:
        """A store, for `Program.step`. Of several to one place, any may stay.

        With "sum", "prod", "max" or "min" they all combine with what is there, atomically on a GPU.
        The table must then be a new one, with elements of 4 or 8 bytes.
        """
        return node("store", self._access(place, value, when), (self.number, combine), self.dtype)

    def _access(self, place: Place, value: Operand, when: Expr | None) -> tuple[Expr, ...]:
        """The arguments of a load or a store: its mask, its value and its indices."""
        program, conditions = self.program, [] if when is None else [when]
        indices = [to_dtype(index, program.index_dtype) for index in place]
        unsigned = as_dtype(f"u{program.index_dtype.itemsize}")
        for index, size, length in zip(indices, self.sizes, self.shape, strict=True):
            if program.counts.get(index, math.inf) > length:
                conditions.append(cast(index, unsigned) < cast(size, unsigned))
        mask = cast(reduce(operator.and_, conditions), BOOL) if conditions else ALWAYS
        return mask, to_dtype(value, self.dtype), *indices


def flat_index(place: Sequence[Expr], sizes: Sequence[Expr]) -> Expr:
    flat = place[0] if place else constant(0)
    for index, size in zip(place[1:], sizes[1:], strict=True):
        flat = flat * size + index
    return flat


def place_of(flat: Expr, sizes: Sequence[Expr]) -> list[Expr]:
    place = []
    for size in sizes[:0:-1]:
        place.append(flat % size)
        flat //= size
    return [flat, *reversed(place)]


def times(g: Expr, slope: Expr) -> Expr:
    """g * slope, which is 0 where g is 0 even if the slope is infinite or NaN."""
    return where(g == 0, 0, g * slope)


def to_dtype(x: Operand, dtype: DType) -> Expr:
    """`cast`, for any dtype. Only the portable backend computes with complex numbers."""
    if not isinstance(x, Expr):
        return constant(x, dtype)
    return x if x.dtype is not None and x.dtype == dtype else node("cast", (x,), dtype)


def _while_counting(tap: Expr, x: Expr) -> Expr | None:
    if x.kind != "store" or tap.value not in x.extent:
        return None
    return x.with_args([x.args[0] & (tap < tap.args[0]), *x.args[1:]])


class Program:
    """A Python number in an expression is compiled in. One that `number` wraps is not."""

    def __init__(self, index_dtype: DType, is_on_gpu: bool) -> None:
        self.index_dtype, self.is_on_gpu = index_dtype, is_on_gpu
        self.tables: list[Table] = []
        self.values: list[Any] = []
        """Those of its numbers."""
        self.errors: list[Callable[[int], OpError]] = []
        """For each check, the error for a bad value."""
        self.steps: list[Step] = []
        self.results: list[Table] = []
        self._zero = constant(0, index_dtype)
        self.counts = {self._zero: 1}
        """How many values each position takes, and each tap for which that is fixed."""

    @classmethod
    def traced(
        cls, write: Callable[["Program"], Table | Sequence[Table]], device: Device
    ) -> "Program":
        """The program that a function writes, with 32-bit indices if those are enough."""
        for dtype in (as_dtype("int32"), INT64):
            results = write(program := cls(dtype, device.kind != "cpu"))
            integers = [value for value in program.values if isinstance(value, int)]
            if max(map(abs, [0, *integers, *(x.size for x in program.tables)])) < _LARGEST_32_BIT:
                break
        program.results = [results] if isinstance(results, Table) else list(results)
        return program

    def number(self, value: Any) -> Expr:
        """An int as an index, a float in float64, or a NumPy scalar in its dtype.

        Division by an index of this kind, which must be positive, is a product and a shift.
        """
        dtype = getattr(value, "dtype", FLOAT64 if isinstance(value, float) else self.index_dtype)
        self.values.append(value)
        return node("number", (), ("value", len(self.values) - 1), dtype)

    def numbers(self, *values: Any) -> tuple[Expr, ...]:
        return tuple(map(self.number, values))

    def scaled(self, x: Expr, factor: int) -> Expr:
        """A factor of 1 is compiled in, so that neighbours are seen to stay neighbours."""
        return x if factor == 1 else x * self.number(factor)

    def neutral(self, how: str, dtype: DType) -> Expr:
        """The term that changes no reduction of this kind, not even a sum of -0."""
        start = -0.0 if how == "sum" else neutral(how, dtype)
        return to_dtype(self.number(compute_dtype(dtype).type(start)), dtype)

    def axes(self, *shape: int) -> tuple[Expr, ...]:
        """A position along each axis of a shape. Neighbouring threads differ in the last."""
        return tuple(self._counter("position", size) for size in shape)

    def tap(self, count: int | Expr) -> Expr:
        """The counter of a loop that each thread runs. A store that reads it is made in the loop.

        Whatever does not depend on it is worked out before the loop.
        """
        return self._counter("tap", count)

    def _counter(self, kind: str, count: int | Expr) -> Expr:
        if isinstance(count, Expr):
            self.values.append(0)  # which gives the tap a name of its own
            count = to_dtype(count, self.index_dtype)
            return node(kind, (count,), len(self.values) - 1, self.index_dtype)
        if count == 1:
            return self._zero
        counter = node(kind, (self.number(count),), len(self.values) - 1, self.index_dtype)
        self.counts[counter] = count
        return counter

    def reduce(self, how: str, counts: Sequence[int | Expr], term: Callable[..., Expr]) -> Expr:
        """The "sum", "prod", "max" or "min" of `term(*taps)`, taken in the dtype of the terms."""
        taps = list(map(self.tap, counts))
        total = as_number(term(*taps))
        for tap in reversed(taps):
            if tap not in self.counts:
                total = where(tap < tap.args[0], total, self.neutral(how, typed((total,))[0].dtype))
            total = total if tap is self._zero else node("fold", (tap, total), how)
        return total

    def check(self, holds: Expr, value: Expr, error: Callable[[int], OpError]) -> Expr:
        """The condition. Where it fails, the call ends in the error for that integer value."""
        self.errors.append(error)
        return node("check", (cast(holds, BOOL), cast(value, INT64)), len(self.errors) - 1, BOOL)

    def within(self, value: Expr, low: int, high: int, name: str) -> Expr:
        """A loaded integer as an index, if it is from `low` to `high`. Otherwise, `low - 1`."""
        is_unsigned, signed = typed((value,))[0].dtype in UNSIGNED, cast(value, INT64)
        expected = f"values from {low} to {high}" if low <= high else "none, as the axis is empty"
        # An unsigned value that turned negative was too large.
        least, most, bad = self.numbers(max(low, 0) if is_unsigned else low, high, low - 1)
        is_inside = self.check(
            (signed >= least) & (signed <= most),
            signed,
            lambda found: Mismatch(name, expected, found % 2**64 if is_unsigned else found),
        )
        return where(is_inside, cast(signed, self.index_dtype), bad)

    def index(self, value: Expr, size: int) -> Expr:
        """A checked index into an axis, which may count from the end. A bad one stays outside."""
        index = self.within(value, -size, size - 1, "indices")
        return where(index < 0, index + self.number(size), index)

    def step(self, *stores: Expr) -> None:
        """Add a launch. Each store must depend on all the positions that any of them does."""
        stores = typed(self._in_loops(stores))
        steps = walk(stores)
        axes = sorted((x for x in steps if x.kind == "position"), key=lambda x: x.value)
        empty = {axis.value for axis in axes if not self.counts[axis]}
        if not empty:
            self.steps.append(Step(stores, tuple(axes), tuple(self.counts[x] for x in axes)))
            return
        for check in steps:  # a bad index is an error even if it picks nothing
            if check.kind == "check" and empty.isdisjoint(check.extent):
                self.step(check)

    def _in_loops(self, stores: Sequence[Expr]) -> tuple[Expr, ...]:
        """Neighbours may run a loop together for the longest count, so stores test their own."""
        taps = sorted((x for x in walk(stores) if x.kind == "tap"), key=lambda x: -x.value)
        for tap in taps:
            if tap not in self.counts:
                stores = rewrite(stores, partial(_while_counting, tap))
            if inside := [x for x in stores if tap.value in x.extent]:
                outside = [x for x in stores if tap.value not in x.extent]
                stores = [*outside, node("fold", (tap, *inside), "each")]
        return tuple(stores)

    def constant(self, contents: Array) -> Table:
        """A NumPy array, which is uploaded once."""
        return Table(self, contents.shape, contents.dtype, contents=contents)

    def empty(self, shape: Sequence[int], dtype: DType) -> Table:
        return Table(self, tuple(shape), dtype)

    def computed(
        self, shape: Sequence[int], dtype: DType, element: Callable[..., Operand]
    ) -> Table:
        """A new table that holds `element(*place)` at each place."""
        table, place = self.empty(shape, dtype), self.axes(*shape)
        self.step(table.put(place, element(*place)))
        return table

    def full(self, shape: Sequence[int], dtype: DType, value: Operand = 0) -> Table:
        return self.computed([math.prod(shape)], dtype, lambda _: value).reshaped(*shape)

    def copy(self, x: Table) -> Table:
        return self.computed(x.shape, x.dtype, lambda *place: x[place])

    def converted(self, x: Table, dtype: DType) -> Table:
        """A new table, in another dtype."""
        if x.dtype == dtype:
            return x
        return self.computed([x.size], dtype, x.reshaped(x.size).__getitem__).reshaped(*x.shape)
