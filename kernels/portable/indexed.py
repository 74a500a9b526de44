"""Any indexed program, as NumPy or CuPy calls on one box of positions at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from opsreg.core.dtypes import NUMBERS, Array
from opsreg.core.function_kernel import QUIET
from opsreg.core.kernel import CPU, PORTABLE, Device, Kernel
from opsreg.formula.dtypes import number_in
from opsreg.formula.expr import Expr
from opsreg.formula.indexed import ALWAYS, Program, Step
from opsreg.formula.reducing import neutral

from ..common.indexed import Body, Execute, Loop, bind_indexed, run_indexed, scheduled
from ..common.stages import UFUNCS
from .axes import taken
from .formula import elementwise_function
from .pieces import boxes
from .support import F, registering, zeros

Action = Callable[["_Frame"], Any]
Actions = list[tuple[Expr, Action, list[Expr]]]
"""Each step, what computes it, and the values that are dead after it."""

_TEMPORARIES = 4
"""The arrays that a load or a store makes on its way."""


def indexed(*ops: str) -> Callable[[F], F]:
    """Register an indexed formula for the named ops, or for its own name, on every backend."""

    def kernel_of(formula: Callable[..., Any]) -> Kernel:
        bind = partial(bind_indexed, interpreted, formula)
        return Kernel(PORTABLE, ("cpu", "cuda"), bind, indexed=formula)

    return registering(ops, kernel_of)


def run_formula(formula: Callable[..., Any], *operands: Any, **keywords: Any) -> Any:
    """`run_indexed` within a portable kernel. As with `fused`, a step on a GPU is one launch."""
    if not operands or isinstance(operands[0], np.ndarray):
        return run_indexed(interpreted, CPU, formula, *operands, **keywords)
    from ..cuda.indexed import launch_formula

    return launch_formula(formula, *operands, **keywords)


def interpreted(program: Program, device: Device) -> Execute:
    def execute(arrays: Sequence[Array], values: Sequence[Any]) -> None:
        for step in program.steps:
            _Frame(device.xp, program, arrays, values, step).run()

    return lambda arrays, values: QUIET.copy().run(execute, arrays, values)


@lru_cache(maxsize=1024)
def _plan(stores: tuple[Expr, ...], axes: tuple[Expr, ...], xp: Any) -> tuple[Any, ...]:
    """The actions, the scratch bytes for an element, and the rank of a value."""
    body = scheduled(stores, axes)
    actions, most_alive = _actions(body, (), xp)
    return actions, 8 * (most_alive + _TEMPORARIES), _depth(body) + len(axes)


def _depth(body: Body) -> int:
    return max((1 + _depth(step.body) for step in body if isinstance(step, Loop)), default=0)


def _reads(step: Expr | Loop) -> list[Expr]:
    if not isinstance(step, Loop):
        return list(step.args)
    tap, *terms = step.fold.args
    return [*tap.args, *terms, *(arg for each in step.body for arg in _reads(each))]


def _actions(body: Body, kept: Sequence[Expr], xp: Any) -> tuple[Actions, int]:
    """With them, the most arrays that are alive at once."""
    last_use = {arg: at for at, step in enumerate(body) for arg in _reads(step)}
    last_use |= dict.fromkeys(kept, len(body))
    dying: dict[int, list[Expr]] = defaultdict(list)
    actions: Actions = []
    alive = most = 0
    action: Action
    for at, step in enumerate(body):
        if isinstance(step, Loop):
            inner, inner_most = _actions(step.body, step.fold.args, xp)
            expr, action = step.fold, partial(_Frame.fold, fold=step.fold, body=inner)
        else:
            expr, action, inner_most = step, _action(step, xp), 0
        if expr.extent:
            dying[last_use.get(expr, at)].append(expr)
            alive += 1
        most, alive = max(most, alive + inner_most), alive - len(dying[at])
        actions.append((expr, action, dying[at]))
    return actions, most


def _action(step: Expr, xp: Any) -> Action:
    if step.kind in ("load", "store", "check", "number"):
        return partial(getattr(_Frame, step.kind), step=step)
    if step.kind == "constant":
        is_number = step.value or step.dtype in NUMBERS
        value = number_in(step.value, step.dtype) if is_number else zeros(np, (), step.dtype)
        return lambda frame: xp.asarray(value)
    function: Callable[..., Array] = elementwise_function(step, xp)
    return lambda frame: function(*map(frame.known.__getitem__, step.args))


class _Frame:
    """The values of one step: scalars, or with an axis for each position and depth of loop."""

    def __init__(
        self, xp: Any, program: Program, arrays: Sequence[Array], values: Sequence[Any], step: Step
    ) -> None:
        self.xp, self.program, self.arrays, self.values = xp, program, arrays, values
        self.step = step
        self.actions, self.scratch, self.rank = _plan(step.stores, step.axes, xp)
        self.known: dict[Expr, Array] = {}
        self.spans: dict[Expr, slice] = {}
        """The values that each counter now takes."""

    def run(self) -> None:
        for box in boxes(self.step.shape, self.scratch):
            for axis, (position, span) in enumerate(zip(self.step.axes, box, strict=True)):
                self._count(position, span, axis - len(box))
            self._perform(self.actions)

    def _perform(self, actions: Actions) -> None:
        for step, action, dead in actions:
            self.known[step] = action(self)
            for each in dead:
                del self.known[each]

    def _count(self, counter: Expr, span: slice, axis: int) -> None:
        shape = [1] * self.rank
        shape[axis] = -1
        self.known[counter] = self.xp.arange(span.start, span.stop, 1, counter.dtype).reshape(shape)
        self.spans[counter] = span

    def number(self, step: Expr) -> Array:
        value = np.array(self.values[step.value[1]]).astype(step.dtype)
        return self.xp.asarray(value)

    def check(self, step: Expr) -> Array:
        holds, value = (self.known[arg] for arg in step.args)
        if not holds.all():
            holds, value = self.xp.broadcast_arrays(holds, value)
            raise self.program.errors[step.value](int(value[~holds][0]))
        return holds

    def fold(self, fold: Expr, body: Actions) -> Array | None:
        xp, (tap, term, *_) = self.xp, fold.args
        axis = len(self.spans) - len(self.step.axes)  # loops that follow each other share it
        count = max(int(self.known[tap.args[0]].max()), 0)
        around = math.prod(span.stop - span.start for span in self.spans.values())
        total = None
        for (span,) in boxes([count], self.scratch * around) if count else ():
            self._count(tap, span, axis)
            self._perform(body)
            if fold.value != "each":
                part = self.known[term]
                if tap.value not in term.extent:
                    part, _ = xp.broadcast_arrays(part, self.known[tap])
                if part.shape[axis] > 1:
                    part = getattr(part, fold.value)(axis, keepdims=True)
                total = part if total is None else getattr(xp, UFUNCS[fold.value])(total, part)
        self.spans.pop(tap, None)
        if fold.value == "each":
            return None
        total = xp.asarray(neutral(fold.value, fold.dtype)) if total is None else total
        return total.astype(fold.dtype, copy=False)

    def _is_whole(self, mask: Expr) -> bool:
        return mask is ALWAYS or (self.xp is np and bool(self.known[mask].all()))

    def _slice(self, index: Expr, size: int) -> slice | None:
        span = slice(0, 1) if index.is_constant(0) else self.spans.get(index)
        return span if span and span.stop <= size else None

    def load(self, step: Expr) -> Array:
        x, (mask, otherwise, *place) = self.arrays[step.value], step.args
        if not x.size:
            return self.known[otherwise]
        is_whole, indices = self._is_whole(mask), [self.known[index] for index in place]
        slices = list(map(self._slice, place, x.shape))
        for axis, span in enumerate(slices):
            if not (is_whole or span):
                indices[axis] = self.xp.clip(indices[axis], 0, x.shape[axis] - 1)
        if _are_separable(indices):
            y = x[*(span or slice(None) for span in slices), ...]
            picked = [axis for axis, span in enumerate(slices) if not span]
            for axis in sorted(picked, key=lambda axis: indices[axis].size / x.shape[axis]):
                y = taken(y, indices[axis].ravel(), axis)
            y = self._arranged(y, indices)
        else:
            y = x.take(_flat(x.shape, indices)) if x.flags.c_contiguous else x[*indices]
        return y if is_whole else self.xp.where(self.known[mask], y, self.known[otherwise])

    def _arranged(self, y: Array, indices: Sequence[Array]) -> Array:
        """An array with an axis for each of some separable indices, with the step's axes."""
        own = [(axis, n) for index in indices for axis, n in enumerate(index.shape) if n > 1]
        y = y.reshape([n for _, n in own]).transpose(sorted(range(len(own)), key=own.__getitem__))
        return y.reshape([dict(own).get(axis, 1) for axis in range(self.rank)])

    def store(self, step: Expr) -> None:
        xp, (table, how), (mask, value, *place) = self.xp, step.value, step.args
        y, values, indices = self.arrays[table], self.known[value], [self.known[i] for i in place]
        slices, is_whole = list(map(self._slice, place, y.shape)), self._is_whole(mask)
        if how is None and is_whole and all(slices) and _are_separable(indices):
            self._arranged(y[*slices, ...], indices)[...] = values
            return
        flat = _flat(y.shape, indices) if indices else xp.zeros((), int)
        flat, values, kept = xp.broadcast_arrays(flat, xp.asarray(values), self.known[mask])
        flat, values = (flat.ravel(), values.ravel()) if is_whole else (flat[kept], values[kept])
        if how is None:
            y.reshape(-1)[flat] = values
        elif flat.size:
            _combine(xp, getattr(xp, UFUNCS[how]), y.reshape(-1), flat, values)


def _are_separable(indices: Sequence[Array]) -> bool:
    """Whether no two vary along one axis."""
    axes = [axis for index in indices for axis, n in enumerate(index.shape) if n > 1]
    return len(axes) == len(set(axes))


def _flat(shape: Sequence[int], indices: Sequence[Array]) -> Array:
    terms = [index * np.int64(math.prod(shape[axis + 1 :])) for axis, index in enumerate(indices)]
    first, *rest = sorted(terms, key=lambda term: term.size)
    return sum(rest, first)


def _combine(xp: Any, ufunc: Any, totals: Array, targets: Array, updates: Array) -> None:
    if xp is np or (ufunc is xp.add and totals.dtype.kind != "c"):
        ufunc.at(totals, targets, updates)
        return
    # CuPy's other `at` methods are missing, or lose NaN and digits. This scan doubles its reach.
    order = xp.argsort(targets)
    targets, updates, reach = targets[order], updates[order], 1
    while (same := targets[reach:] == targets[:-reach]).any():
        updates[reach:] = xp.where(same, ufunc(updates[reach:], updates[:-reach]), updates[reach:])
        reach *= 2
    is_last = xp.ones(targets.size, bool)
    is_last[:-1] = targets[1:] != targets[:-1]
    totals[targets[is_last]] = ufunc(totals[targets[is_last]], updates[is_last])
