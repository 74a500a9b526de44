"""Runs a function of sizes once on symbols, so that other sizes take only its arithmetic.

A recording has each operation on a size, and a guard wherever the function branched on one. Sizes
that fail a guard go through the function itself, so every error is raised there, in its own words.
"""

import contextlib
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial, wraps
from itertools import chain, repeat
from types import NoneType
from typing import Any, TypeVar, cast

import attrs
import numpy as np

from opsreg.core.attributes import ExactKey
from opsreg.core.caches import Opaque, remember

T = TypeVar("T")

CACHED_CLASSES = 1024
MOST_RECORDINGS = 8
"""For one class of shapes. Each stands for one way through the function."""
_SMALL_CONTENTS = 64
_MISS: Any = object()
BUILDERS: dict[type, Any] = {tuple: lambda *parts: parts, list: lambda *parts: [*parts]}
"""What makes a value from its parts, if not its class."""
WITHOUT_SIZES: set[type] = set()
"""Classes whose many parts are not worth searching for a symbol."""
_FLAGS = (bool, np.bool_, str, np.dtype, type(None))
"""Python can test these by identity, which no symbol would notice. So each gets a guard."""
_SYNTAX = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.neg: "-{}",
    operator.mul: "{} * {}",
    operator.floordiv: "{} // {}",
    operator.getitem: "{}[{}]",
    operator.eq: "{} == {}",
    operator.lt: "{} < {}",
    operator.le: "{} <= {}",
    operator.ne: "{} != {}",
    operator.gt: "{} > {}",
    operator.ge: "{} >= {}",
    bool: "not not {}",
}
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_ACCESSES = (operator.getitem, operator.setitem, operator.call)
_SHAPE, _DTYPE, _VALUE = map(operator.attrgetter, ("shape", "dtype", "value"))


class Unrecordable(BaseException):
    """A symbol met what a recording cannot follow. The function's own handlers let it pass."""


class _Current(threading.local):
    recording: "_Recording | None" = None


current = _Current()


def refuse_recording() -> None:
    """For code that must not see a symbol, such as a user's."""
    if current.recording:
        raise Unrecordable


def applied(function: Callable[..., Any], *operands: Any, guard: bool = False) -> Any:
    """`function(*operands)`, as one step. With `guard`, the result is plain and must not change."""
    recording = current.recording
    if not recording or Recorded not in map(type, lifted := [*map(recording.lifted, operands)]):
        return function(*operands)
    symbol, value = recording.step(function, lifted, guard)
    if guard or isinstance(value, _FLAGS):
        return value
    return type(value)(symbol) if type(value) in (tuple, list) else symbol


def effect(function: Callable[..., Any], *operands: Any) -> Any:
    """The same for what each replay must do anew, even with no symbol, such as allocating."""
    if not (recording := current.recording):
        return function(*operands)
    return recording.step(function, [*map(recording.lifted, operands)], guard=False)[0]


def pinned(given: T) -> T:
    """Plain values in place of any symbols. The recording then holds for these values alone."""
    if current.recording:
        applied(repr, given)  # to this guard, -0.0 is not 0.0
    return applied(_same, given, guard=True)  # type: ignore[no-any-return]


def _same(given: Any) -> Any:
    return given


def weakly_held(thing: Any) -> Any:
    """For a part of the result that a recording must not keep alive. It lapses with the thing."""
    if recording := current.recording:
        recording.weak[id(thing)] = weakref.ref(thing)
    return thing


class Recorded:
    """Passes for a number, or for an array that was computed from numbers."""

    __slots__ = ("_example", "_recording", "_slot")
    __array_ufunc__ = None

    def __init__(self, recording: "_Recording", slot: int) -> None:
        self._recording, self._slot, self._example = recording, slot, recording.examples[slot]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._example)

    def _refuse(self, *_: Any, **__: Any) -> Any:
        """A cache must not keep it, and a set would not say which values it was compared with."""
        raise Unrecordable

    __hash__ = __array__ = __array_function__ = _refuse

    def __float__(self) -> Any:
        return float(pinned(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._example, name):
            raise AttributeError(name)
        return applied(getattr, self, name)

    def __iter__(self) -> Any:
        return (applied(operator.getitem, self, at) for at in range(applied(len, self, guard=True)))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
    _function = getattr(operator, _name)
    setattr(Recorded, f"__{_name}__", lambda a, b, f=_function: applied(f, a, b))
    setattr(Recorded, f"__r{_name}__", lambda a, b, f=_function: applied(f, b, a))
for _function in (*_COMPARISONS, operator.neg, abs, round, *_ACCESSES):
    setattr(Recorded, f"__{_function.__name__}__", lambda *given, f=_function: applied(f, *given))
for _function in (bool, int, operator.index, len, repr, str, format):
    _name = _function.__name__
    setattr(Recorded, f"__{_name}__", lambda *given, f=_function: applied(f, *given, guard=True))


class _Recording:
    def __init__(self, inputs: Sequence[Any]) -> None:
        self.examples = list(inputs)
        """The value in each slot. The inputs have the first."""
        self.is_broken = False
        self.weak: dict[int, weakref.ref[Any]] = {}
        self._slots: dict[Any, int] = {id(0): 0, id(1): 1}
        self._sizes = {slot for slot, x in enumerate(inputs) if type(x) is int}
        self._lines = [f"def replay({', '.join(f'v{slot}' for slot in range(len(inputs)))}):"]
        self._names: dict[str, Any] = {"MISS": _MISS}
        """What those lines of Python call, and the constants that they read."""

    def _new_slot(self, key: Any, example: Any) -> int:
        self.examples.append(example)
        return self._slots.setdefault(key, len(self.examples) - 1)

    def slot_of(self, given: Any) -> int:
        if type(given) is Recorded:
            self.is_broken |= given._recording is not self
            return given._slot
        slot = self._slots.get(id(given)) or self._new_slot(id(given), given)
        self._names[f"v{slot}"] = given
        return slot

    def step(self, function: Any, operands: Sequence[Any], guard: bool) -> tuple[Recorded, Any]:
        """The result's symbol and its value. A repeated step is kept once, if it has no effect."""
        slots = [*map(self.slot_of, operands)]
        if (slot := self._slots.get(key := (function, guard, *slots))) is None:
            outer = current.recording
            try:
                current.recording = None  # as in a replay
                value = function(*map(self.examples.__getitem__, slots))
            except Exception:
                self.is_broken = True  # the caller may catch it, and so branch
                raise
            finally:
                current.recording = outer
            has_effects = value is None or (type(value) is np.ndarray and value.flags.writeable)
            slot = self._new_slot(object() if has_effects else key, value)
            self._names[f"f{slot}"], names = function, [f"v{each}" for each in slots]
            call = _spelt(function, names, operands) or f"f{slot}({', '.join(names)})"
            if not (guard or isinstance(value, _FLAGS)):
                self._lines.append(f"v{slot} = {call}")
            elif function not in (operator.eq, operator.ne) or not self._sizes.issuperset(slots):
                self._names[f"seen{slot}"] = value  # the class has decided which sizes are equal
                self._lines.append(f"if ({call}) != seen{slot}: return MISS")
        return Recorded(self, slot), self.examples[slot]

    def replay(self, result: int) -> Callable[..., Any]:
        """The steps as a function from the inputs to one slot. It misses if a guard fails."""
        exec("\n ".join([*self._lines, f"return v{result}"]), self._names)
        return self._names.pop("replay")  # type: ignore[no-any-return]

    def lifted(self, given: Any) -> Any:
        """One symbol for a tuple, a list or an attrs object that holds any. The rest stays."""
        kind = type(given)
        if (reference := self.weak.get(id(given))) and reference() is given:
            thing, _ = self.step(operator.call, [reference], guard=False)
            applied(operator.is_, thing, None)
            return thing
        if kind is slice:
            parts = [given.start, given.stop, given.step]
        elif issubclass(kind, tuple | list):
            parts = given
        elif hasattr(kind, "__attrs_attrs__") and kind not in WITHOUT_SIZES:
            fields = attrs.fields(kind)
            pairs = zip(fields, attrs.astuple(given, recurse=False), strict=True)
            parts = [value for field, value in pairs if value is not None or not field.kw_only]
        else:
            return given
        if Recorded not in map(type, parts := [*map(self.lifted, parts)]):
            return given
        return self.step(BUILDERS.get(kind, kind), parts, guard=False)[0]


def _spelt(function: Any, names: Sequence[str], operands: Sequence[Any]) -> str | None:
    """A step in Python's own syntax, which takes a fraction of the time of a call."""
    if function in _SYNTAX:
        return _SYNTAX[function].format(*names)
    if function is getattr and operands[1].isidentifier():
        return f"{names[0]}.{operands[1]}"
    if function is operator.call:
        return f"{names[0]}({', '.join(names[1:])})"
    listed = "".join(f"{name}, " for name in names)
    return {BUILDERS[tuple]: f"({listed})", BUILDERS[list]: f"[{listed}]"}.get(function)


class _ShapeClass(Opaque):
    """The recordings for shapes that agree in which sizes are 0, which 1, and which equal."""

    def __init__(self, first: Sequence[Any]) -> None:
        self._first, self._misses = first, 0
        self.replays: list[Callable[..., Any]] = []

    def recorded(self, function: Callable[[list[Any]], Any], inputs: Sequence[Any]) -> Any:
        """Recording costs a few calls, so it waits for other sizes, and backs off if in vain."""
        if inputs[: len(self._first)] == self._first:
            return _MISS
        self._misses += 1
        if self._misses > MOST_RECORDINGS and self._misses.bit_count() > 1:
            return _MISS
        recording = _Recording(inputs)
        symbols = [0, 1, *(Recorded(recording, slot) for slot in range(2, len(inputs)))]
        try:
            with contextlib.suppress(Unrecordable, Exception):
                current.recording = recording
                result = recording.slot_of(recording.lifted(function(symbols)))
                if not recording.is_broken:
                    self.replays = [recording.replay(result), *self.replays][:MOST_RECORDINGS]
                    return recording.examples[result]
        finally:
            current.recording = None
        return _MISS


def replayed(
    cache: dict[Any, Any],
    key: Any,
    function: Callable[[Sequence[Any], Sequence[Any]], T],
    shapes: Sequence[Sequence[Any]],
    numbers: Sequence[float] = (),
    arrays: Sequence[Any] = (),
) -> T:
    """`function(shapes, [*numbers, *arrays])`, from a recording if one fits.

    `key` has all else that it reads.
    """
    sizes, others = [0, 1, *chain.from_iterable(shapes)], [*numbers, *arrays]
    if {*map(type, sizes)} != {int} or current.recording:
        return function(shapes, others)
    inputs, result = sizes + others, _MISS
    if (known := cache.get(key := (key, (*map(len, shapes),), *map(sizes.index, sizes)))) is None:
        remember(cache, key, _ShapeClass([*sizes, *numbers]), CACHED_CLASSES)
        return function(shapes, others)
    for replay in known.replays:
        try:
            if (result := replay(*inputs)) is not _MISS:
                return cast(T, result)
        except Exception:  # the function itself raises it, or catches it
            continue

    def on(symbols: list[Any]) -> T:
        symbolic = [tuple(symbols[sizes.index(size)] for size in shape) for shape in shapes]
        return function(symbolic, symbols[len(sizes) :])

    result = known.recorded(on, inputs)
    return function(shapes, others) if result is _MISS else cast(T, result)


def for_any_size(function: Callable[..., T], *, runs_rules: bool = True) -> Callable[..., T]:
    """For a function of an op, its inputs' specs, its attributes and any hashable settings.

    It may also take `arrays` by name, which it then sees as symbols.
    """

    @wraps(function)
    def recorded(*call: Any, **named: Any) -> T:
        op, specs, attributes, *settings = call
        if has_users_code := runs_rules and op.has_own_rules:
            refuse_recording()
        if has_users_code or current.recording:
            return function(*call, **named)
        present, floats = [*filter(None, specs)], []
        key: list[Any] = [*settings, *map(bool, specs), *map(_DTYPE, present)]
        if {*map(type, map(_VALUE, present))} != {NoneType}:
            key += [x.value is None or _form_with_contents(x) for x in present]
            if Opaque in map(type, key):
                return function(*call, **named)
        if attributes and op.family != "fused":  # whose calls all have the same numbers
            floats = [x for x in attributes.values() if type(x) is float]
            key += attributes
            key.append(ExactKey([float if type(x) is float else x for x in attributes.values()]))
            if any(map(isinstance, key[-1], repeat(Opaque))):  # a key would keep it alive
                return function(*call, **named)
        cache = op.memo.get(function) or op.memo.setdefault(function, {})
        on = partial(_on_symbols, function, call, named)
        return replayed(cache, tuple(key), on, [*map(_SHAPE, present)], floats, *named.values())

    return recorded


def _on_symbols(
    function: Callable[..., T], call: Sequence[Any], named: Any, shapes: Any, others: Any
) -> T:
    """The call with these shapes, and with `others` for its floats and then its arrays."""
    if not current.recording:
        return function(*call, **named)
    (op, specs, attributes, *settings), sizes, rest = call, iter(shapes), iter(others)
    specs = tuple(x and attrs.evolve(x, shape=next(sizes)) for x in specs)
    if op.family != "fused":
        attributes = {k: next(rest) if type(x) is float else x for k, x in attributes.items()}
    return function(op, specs, attributes, *settings, **{name: [*rest] for name in named})


def _form_with_contents(spec: Any) -> Any:
    """A table is not worth a key, and a rate seldom comes again."""
    is_fit = spec.value.size <= _SMALL_CONTENTS and spec.dtype.kind in "iub"
    return (spec.dtype, spec.value.shape, spec.value.tobytes()) if is_fit else Opaque()
