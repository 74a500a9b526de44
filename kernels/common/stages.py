"""Splits expressions that hold reductions into stages, each of which is one sweep over some axes.

A stage cannot use the result of its own reductions, so softmax is four: the maximum of each line,
the sum of its exponentials, one reciprocal for the line, and the products. Each backend then runs
as many stages as it can on one part of the data before it moves to the next.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import attrs

from opsreg.core.any_size import WITHOUT_SIZES
from opsreg.core.dtypes import Array, DType
from opsreg.formula.expr import (
    CASTS,
    REDUCTIONS,
    TRANSCENDENTAL,
    Expr,
    Extent,
    input_at,
    node,
    rewrite,
    walk,
)

from .elementwise import Elementwise, within
from .layout import axis_order, dense_in_order

UFUNCS = {"sum": "add", "prod": "multiply", "min": "minimum"} | dict.fromkeys(
    ("max", "fmax", "some"), "maximum"
)
"""NumPy's name for the step of each reduction."""
MOST_SLOTS = 64
"""As many arrays as a compiled kernel can be given."""
_COSTS = dict.fromkeys(TRANSCENDENTAL, 12) | {"divide": 6, "sqrt": 6} | dict.fromkeys(CASTS, 0)
"""In additions. What takes as long as an exponential is quicker stored than computed again."""


class Slot(NamedTuple):
    """An array that stages read or write: an input, an output or a temporary."""

    dtype: DType
    extent: Extent
    reduction: str | None = None
    """How a stage accumulates into it, if it does not simply store."""


class Stage(NamedTuple):
    extent: Extent
    reads: tuple[int, ...]
    """The slots that the expressions' inputs stand for."""
    writes: tuple[int, ...]
    expressions: tuple[Expr, ...]
    """One for each slot written. For a slot that accumulates, it is the term."""


@attrs.frozen(eq=False)
class Schedule:
    """Equal formulas share one, so it is a key that costs little."""

    slots: tuple[Slot, ...]
    """The inputs, the outputs, and then the temporaries."""
    stages: tuple[Stage, ...]
    """Each comes after those that write what it reads."""


WITHOUT_SIZES.add(Schedule)


def schedule(task: Elementwise, *, keeps_costly: bool) -> Schedule:
    """With `keeps_costly`, a costly value is stored if a later stage needs it again."""
    slots = tuple(Slot(each.dtype, each.extent) for each in (*task.inputs, *task.outputs))
    return _schedule(task.expressions, slots, keeps_costly)


def part_of(stage: Stage, writes: Sequence[int]) -> Stage:
    """The stage that fills only some of this one's slots."""
    roots = [stage.expressions[stage.writes.index(slot)] for slot in writes]
    leaves = [step for step in walk(roots) if step.kind == "input"]
    renumbered = {leaf: input_at(position, leaf.dtype) for position, leaf in enumerate(leaves)}
    reads = tuple(stage.reads[leaf.value] for leaf in leaves)
    return Stage(stage.extent, reads, tuple(writes), rewrite(roots, renumbered.get))


def views_of(
    task: Elementwise, stages: Schedule, arrays: Sequence[Array]
) -> tuple[list[Array], list[int]]:
    """Each slot's shape and strides, and the order of the axes in memory, innermost first.

    `arrays` are the inputs and the outputs, in their aligned shapes.
    """
    order = axis_order(task.shape, arrays, len(task.inputs))
    temporaries = (
        dense_in_order(within(task.shape, slot.extent), order, slot.dtype.itemsize)
        for slot in stages.slots[len(arrays) :]
    )
    return [*arrays, *temporaries], order


@attrs.define(eq=False)
class _Write:
    """One slot to fill, and the stage that it has been given to."""

    slot: int
    expr: Expr
    extent: Extent
    """That of the sweep."""
    reads: list["_Write"] = attrs.field(factory=list)
    level: int = 0


@lru_cache(maxsize=4096)
def _schedule(roots: tuple[Expr, ...], given: tuple[Slot, ...], keeps_costly: bool) -> Schedule:
    scheduler = _Scheduler(given)
    for slot, root in enumerate(roots, len(given) - len(roots)):
        scheduler.add(slot, root, given[slot].extent)
    sweeps = _sweeps(scheduler.writes)
    if keeps_costly:
        scheduler.keep_costly(sweeps)
    stages = tuple(map(scheduler.stage, sweeps))
    return Schedule(tuple(scheduler.slots), stages)


def _sweeps(writes: Sequence[_Write]) -> list[list[_Write]]:
    """Each write joins the last sweep that will do, so that an output overwrites no input early."""
    levels = {(write.level, write.extent) for write in writes}
    before = dict.fromkeys(writes, len(writes))
    for write in reversed(writes):
        write.level = max(n for n, extent in levels if extent == write.extent and n < before[write])
        for needed in write.reads:
            before[needed] = min(before[needed], write.level)
    sweeps: dict[tuple[int, Extent], list[_Write]] = {}
    for write in sorted(writes, key=lambda write: write.level):
        sweeps.setdefault((write.level, write.extent), []).append(write)
    return list(sweeps.values())


class _Scheduler:
    def __init__(self, given: Sequence[Slot]) -> None:
        self.slots = list(given)
        self.writes: list[_Write] = []
        """Each comes after those that it reads."""
        self._stored: dict[Expr, _Write] = {}
        self._kept: dict[Expr, _Write] = {}

    def add(self, slot: int, expr: Expr, extent: Extent) -> _Write:
        steps = walk([expr], lambda step: _is_stored(step, extent))
        reads = [self._temporary(step) for step in steps if _is_stored(step, extent)]
        level = max((each.level + 1 for each in reads), default=0)
        self.writes.append(_Write(slot, expr, extent, reads, level))
        return self.writes[-1]

    def _temporary(self, expr: Expr) -> _Write:
        if expr not in self._stored:
            slot = self._new_slot(expr)
            if expr.kind in REDUCTIONS:
                self._stored[expr] = self.add(slot, expr.args[0], expr.extent.union(expr.value))
            else:
                self._stored[expr] = self.add(slot, expr, expr.extent)
        return self._stored[expr]

    def _new_slot(self, expr: Expr) -> int:
        reduction = expr.kind if expr.kind in REDUCTIONS else None
        self.slots.append(Slot(expr.dtype, expr.extent, reduction))
        return len(self.slots) - 1

    def keep_costly(self, sweeps: Sequence[list[_Write]]) -> None:
        first_in: dict[Expr, list[_Write]] = {}
        costly = _worth_keeping([write.expr for write in self.writes])

        def is_known(extent: Extent, step: Expr) -> bool:
            return _is_stored(step, extent) or step in first_in

        for sweep in sweeps:
            extent = sweep[0].extent
            for step in walk([write.expr for write in sweep], partial(is_known, extent)):
                if step not in costly or step.extent != extent:
                    continue
                earlier = first_in.setdefault(step, sweep)
                if earlier is not sweep and step not in self._kept and len(self.slots) < MOST_SLOTS:
                    self._kept[step] = _Write(self._new_slot(step), step, extent)
                    earlier.append(self._kept[step])

    def stage(self, sweep: Sequence[_Write]) -> Stage:
        extent = sweep[0].extent

        def slot_of(step: Expr) -> int | None:
            if step.kind == "input":
                return int(step.value)
            if _is_stored(step, extent):
                return self._stored[step].slot
            kept = self._kept.get(step)
            return None if kept is None or kept in sweep else kept.slot

        reads: dict[int, Expr] = {}
        local: dict[Expr, Expr] = {}
        for step in walk([write.expr for write in sweep], lambda x: slot_of(x) is not None):
            if (slot := slot_of(step)) is not None:
                local[step] = reads.setdefault(slot, input_at(len(reads), step.dtype))
            else:
                args = tuple(local[arg] for arg in step.args)
                local[step] = node(step.kind, args, step.value, step.dtype)
        expressions = tuple(local[write.expr] for write in sweep)
        return Stage(extent, tuple(reads), tuple(write.slot for write in sweep), expressions)


def _worth_keeping(roots: Sequence[Expr]) -> set[Expr]:
    """Steps that end some costly work. Without them, stages would repeat ever longer chains."""
    costs: dict[Expr, int] = {}
    found: set[Expr] = set()
    for step in walk(roots):
        before = sum(costs[x] for x in set(step.args) - found if x.extent == step.extent)
        is_work = step.args and step.kind not in REDUCTIONS
        costs[step] = _COSTS.get(step.kind, 1) + before if is_work else 0
        if costs[step] >= _COSTS["exp"]:
            found.add(step)
    return found


def _is_stored(expr: Expr, sweep: Extent) -> bool:
    """Whether a sweep reads it: a reduction, or costly work that the sweep would only repeat."""
    if expr.kind in REDUCTIONS:
        return True
    if expr.extent == sweep or (expr.kind in CASTS and expr.args[0].kind in REDUCTIONS):
        return False
    return expr.reduces or ("input" in expr.kinds and _is_costly(expr))


def _is_costly(expr: Expr) -> bool:
    """A root or a quotient counts where it varies along the last axis. Else it is once a row."""
    is_slow = -1 in expr.extent and not expr.kinds.isdisjoint(["divide", "sqrt"])
    return is_slow or not TRANSCENDENTAL.isdisjoint(expr.kinds)
