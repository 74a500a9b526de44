"""`scan`, a loop that is traced once whatever its length."""

from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any

import numpy as np

from opsreg.core.attributes import Attribute
from opsreg.core.draws import may_draw
from opsreg.core.dtypes import EVERY_DTYPE, FLOATS, REALS, promote
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.opdef import Input, OpDef, draw_recorder
from opsreg.core.registry import GLOBAL, lookup
from opsreg.core.rules import differ, normal_axis
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.arrays import as_array
from opsreg.graph.autodiff import control  # noqa: F401  (it registers its gradient rules)
from opsreg.graph.constructs.stepping import Along, scanned
from opsreg.graph.definitions.bytecode import mentions_a_generator
from opsreg.graph.definitions.sizes import Path
from opsreg.graph.definitions.symbolic_draft import SymbolicDraft
from opsreg.graph.definitions.symbols import Symbol, symbols_in
from opsreg.graph.definitions.tape import are_alike
from opsreg.graph.draft import Draft, Value
from opsreg.graph.ir import conflict, describe, spec_of_array
from opsreg.graph.runtime.session import Session

Function = Callable[[Any, Any], tuple[Any, Any]]


def scan(
    step: Function,
    init: Any,
    xs: Any = None,
    axis: int = 0,
    reverse: bool = False,
    *,
    length: Any = None,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` for each x along an axis. Gives the last carry and all y.

    The carry, x and y may each be a tuple, or None. The carry keeps the shape and dtype of `init`.
    Each y lies along `axis` where its x did, also with `reverse`. Without `xs`, `length` is the
    number of steps. `step` is traced as a definition is, and may use values from outside it.
    """
    try:
        axis = Attribute("axis", "axis").convert(axis)
        backwards = int(Attribute("reverse", "bool").convert(reverse))
        if not callable(step):
            raise Mismatch("step", "a function", type(step).__name__)
        call = (step, init, xs, length, axis, backwards)
        drafts = [x.draft for x in _leaves((init, xs, length)) if isinstance(x, Value)]
        draft: Any = drafts[0] if drafts else getattr(draw_recorder.get(), "__self__", None)
        try:
            return _on_arrays(*call) if draft is None else _recorded(draft, *call)
        except _UsesABuilder as found:
            return _recorded(found.args[0], *call)
    except Mismatch as mismatch:
        raise mismatch.within("scan", "arguments") from None


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(found.append, tree)
    return found


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Tuples and None are structure. Anything else is an array."""
    if not isinstance(tree, tuple):
        return None if tree is None else function(tree)
    items = [_mapped(function, each) for each in tree]
    return getattr(tree, "_make", tuple)(items)


def _arranged(tree: Any, leaves: Sequence[Any]) -> Any:
    remaining = iter(leaves)
    return _mapped(lambda _: next(remaining), tree)


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float) and not isinstance(x, bool | np.generic)


def _value(draft: Draft, name: str, given: Any, dtype: Any = None) -> Any:
    """One of Python's numbers takes the dtype, if that can hold its kind."""
    holders = FLOATS if isinstance(given, float) else REALS
    dtype = dtype if _is_number(given) and dtype is not None and dtype in holders else None
    if isinstance(given, Symbol) and isinstance(draft, SymbolicDraft):
        return draft.traced(given, dtype)
    array = given if dtype is None else np.array(given, dtype)
    return draft.value(draft.operand(Input(name, EVERY_DTYPE), array))


def _scanned_arrays(draft: Draft, xs: Any, length: Any, axis: int) -> list[Any]:
    """Without any, the steps' numbers are scanned."""
    if length is not None and not isinstance(length, Value):
        if not isinstance(length, int | np.integer) or isinstance(length, bool) or length < 0:
            raise Mismatch("length", "an integer of 0 or more", repr(length))
        length = length if symbols_in(length) else int(length)
    arrays = [_value(draft, "xs", x) for x in _leaves(xs)]
    if not arrays and length is None:
        raise Mismatch("xs", "arrays, or else a length", xs)
    shapes = [x.shape for x in arrays if isinstance(x.spec, TensorSpec)]
    lengths = [shape[normal_axis(axis, len(shape))] for shape in shapes]
    lengths += [] if length is None else [length]
    if any(differ(each, lengths[0]) for each in lengths[1:]):
        raise Mismatch("xs", f"one length along axis {axis}", lengths)
    return arrays or [draft.op("range", 0, length, 1)]


class _WiderCarry(Exception):
    """A Python number in `init` must take the dtype that the step gives it."""


def _recorded(
    draft: Draft, step: Function, init: Any, xs: Any, length: Any, axis: int, backwards: int
) -> tuple[Any, Any]:
    arrays, starts = _scanned_arrays(draft, xs, length, axis), _leaves(init)
    specs = [draft.specs[name] for name in (*(x.name for x in arrays), *draft.inputs)]
    floats = [x.dtype for x in specs if isinstance(x, TensorSpec) and x.dtype in FLOATS]
    dtypes = [floats[0] if floats and isinstance(x, float) else None for x in starts]
    returned: list[Any] = []

    def flat_step(state: list[Value], slices: list[Value]) -> tuple[list[Value], list[Along]]:
        returned[:] = _called(draft, step, _arranged(init, state), _arranged(xs, slices))
        pairs = zip(_leaves(returned[0]), state, strict=True)
        carried = [_value(draft, "carry", x, getattr(old.spec, "dtype", None)) for x, old in pairs]
        for at, (old, new) in enumerate(zip(state, carried, strict=True)):
            if _is_number(starts[at]) and _widens(old, new):
                dtypes[at] = new.dtype
                raise _WiderCarry
            if conflict(old.spec, new.spec):
                raise Mismatch("carry", f"{describe(old.spec)}, as in init", describe(new.spec))
        ys = [_value(draft, "y", y) for y in _leaves(returned[1])]
        for y in ys:
            if isinstance(y.spec, TensorSpec):
                normal_axis(axis, y.rank + 1, "axis, for the stacked y")
        if not carried and not ys:
            raise Mismatch("step", "a carry or a y", "neither")
        return carried, [Along(y, axis, backwards) for y in ys]

    steps = [Along(x, axis if _leaves(xs) else 0, backwards) for x in arrays]
    while True:
        state = [_value(draft, "init", *each) for each in zip(starts, dtypes, strict=True)]
        try:
            results = scanned(draft, flat_step, state, steps)
        except _WiderCarry:
            continue
        return _arranged((init, returned[1]), results)  # type: ignore[no-any-return]


def _widens(old: Value, new: Value) -> bool:
    return new.spec is not None and old.dtype != new.dtype == promote(old.dtype, new.dtype)


def _called(draft: Draft, step: Function, carry: Any, x: Any) -> tuple[Any, Any]:
    outer = draw_recorder.set(draw_recorder.get() or MethodType(_drawn, draft))
    try:
        returned = step(carry, x)
    finally:
        draw_recorder.reset(outer)
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise Mismatch("step", "it to return a pair (carry, y)", repr(returned))
    before, after = (_mapped(lambda _: "array", each) for each in (carry, returned[0]))
    if before != after:
        raise Mismatch("carry", f"{before}, as in init", after)
    return returned


def _drawn(
    draft: Draft, op: str | OpDef, inputs: Sequence[Any], keywords: Mapping[str, Any], registry: Any
) -> Any:
    """A draw belongs to the step even if it reads none of its values."""
    op = lookup(registry or draft.registry or GLOBAL, op)
    return draft.op(op, *inputs, **keywords) if may_draw(op) else None


class _UsesABuilder(Exception):
    """Only the step shows that a scan of plain arrays belongs to this draft."""


class _OnArrays(SymbolicDraft):
    def __init__(self) -> None:
        super().__init__(None, Path(None), None, is_users=True)
        self.feeds: dict[str, Any] = {}

    def op(self, op: str | OpDef, /, *inputs: Any, **attributes: Any) -> Any:
        return super().op(lookup(GLOBAL, op), *inputs, **attributes)

    def meets(self, other: Any) -> None:
        if not self.is_finished and not isinstance(other, SymbolicDraft):
            raise _UsesABuilder(other)

    def fed(self, given: Any) -> Any:
        if _is_number(given):
            return given
        name, array = self.fresh("input"), as_array(Input("init or xs", EVERY_DTYPE), given)
        self.feeds[name] = array
        return self.input(name, spec_of_array(array))


def _on_arrays(step: Function, init: Any, xs: Any, *options: Any) -> tuple[Any, Any]:
    def traced() -> Any:
        draft = _OnArrays()
        results = _recorded(draft, step, *_mapped(draft.fed, (init, xs)), *options)
        draft.is_finished = True
        return draft.graph([y.name for y in _leaves(results)]), draft.feeds, results

    graph, feeds, results = traced()
    if mentions_a_generator(step) and not are_alike(graph, traced()[0]):
        raise OpError("scan: one draw would serve every step: draw with opsreg.ops, or pass xs")
    arrays = Session(graph).run(feeds)
    return _mapped(lambda y: arrays[y.name], results)  # type: ignore[no-any-return]
