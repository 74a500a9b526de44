"""Expressions: what a formula is traced into, and what every backend prints."""

import numbers
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NoReturn, TypeAlias, TypeVar

from opsreg.core.dtypes import FLOAT64
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef, Symbolic
from opsreg.core.registry import GLOBAL, lookup

T = TypeVar("T")
Operand: TypeAlias = "Expr | float"
Extent: TypeAlias = frozenset[int]
"""The axes that a value varies along, counted from the right: -1 is the last."""

COMPARISONS = ("less", "less_equal", "equal", "not_equal")
LOGIC = ("logical_and", "logical_or", "logical_not")
ROUNDINGS = ("floor", "ceil", "trunc", "rint")
CASTS = ("cast", "convert")
"""A cast always rounds. A conversion only says which dtype an op works in, and may be put off."""
REDUCTIONS = frozenset(["sum", "prod", "max", "min", "fmax", "some"])
"""Each keeps its axes, which are its `value`, with size 1. "fmax" may pass over a NaN, and "some"
over all terms but one."""
TRANSCENDENTAL = frozenset(
    ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "normal_cdf", "power"]
) | {"sin", "cos", "tan", "arcsin", "arccos", "arctan"}
INDEXED = ("position", "tap", "load", "store", "check", "quotient", "fold")
"""Steps of `indexed`, which take their arguments as they are. A "fold" is a loop over a tap."""
FOR_FLOATS = TRANSCENDENTAL | {"divide", "sqrt", "fmod"}


@lru_cache(maxsize=1024)
def _shared(kinds: frozenset[str]) -> frozenset[str]:
    """Most steps of a long formula have the same set, which would outweigh the rest of each."""
    return kinds


def _operator(kind: str) -> Callable[["Expr", Operand], "Expr"]:
    return lambda self, other: apply(kind, self, other)


def _reflected(kind: str) -> Callable[["Expr", Operand], "Expr"]:
    return lambda self, other: apply(kind, other, self)


class Expr(Symbolic):
    """One step of a formula.

    Equal expressions are the same object, so a repeated step is computed once. A leaf is an
    "input" or an "attribute", whose `value` is its position, or a "constant". No name is kept,
    so no text of a user's can reach generated code.

    A traced expression has no dtypes or extents. It gets them for a call: see `specialising`.
    """

    __slots__ = ("__weakref__", "args", "dtype", "extent", "kind", "kinds", "value")
    __array_ufunc__ = None  # makes `numpy_scalar * expr` use our operators
    __hash__ = object.__hash__

    def __init__(
        self, kind: str, args: tuple["Expr", ...], value: Any, dtype: Any, extent: Extent
    ) -> None:
        self.kind = kind
        self.args = args
        self.value = value
        self.dtype = dtype
        self.extent: Extent = extent.union(*(arg.extent for arg in args))
        if kind in REDUCTIONS:
            self.extent = self.extent.difference(value)
        elif kind in ("position", "tap"):
            self.extent |= {value}
        elif kind == "fold":
            self.extent -= {args[0].value}
        self.kinds: frozenset[str] = _shared(frozenset([kind]).union(*(x.kinds for x in args)))
        """Its own kind, and that of every step beneath it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return node, (self.kind, self.args, self.value, self.dtype, self.extent)

    @property
    def is_condition(self) -> bool:
        return self.kind in COMPARISONS or self.kind in LOGIC

    @property
    def reduces(self) -> bool:
        """Whether it depends on a reduction."""
        return not REDUCTIONS.isdisjoint(self.kinds)

    def is_constant(self, value: float) -> bool:
        return self.kind == "constant" and self.value == value

    def with_args(self, args: Sequence["Expr"]) -> "Expr":
        return node(self.kind, tuple(args), self.value, self.dtype) if args else self

    def record(self, op: str | OpDef, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        op = lookup(GLOBAL, op)
        if op.formula is None or op.align is not None:
            raise OpError(f"a formula can call only formulas, not {op.name}: use opsreg.define")
        return op.formula.inlined(op, inputs, keywords)

    def __bool__(self) -> NoReturn:
        raise OpError("a formula cannot branch on a value: use where(), & and |")

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _operator("remainder"), _reflected("remainder")
    __lt__, __gt__ = _operator("less"), _reflected("less")
    __le__, __ge__ = _operator("less_equal"), _reflected("less_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __and__ = _operator("logical_and")
    __or__ = _operator("logical_or")
    __rpow__ = _reflected("power")

    def __pow__(self, power: Operand) -> "Expr":
        if isinstance(power, Expr) or not isinstance(power, numbers.Real) or power % 1 != 0:
            return apply("power", self, power)
        if power <= 0:
            return 1 / self**-power if power else constant(1)
        if power == 1:
            return self
        half = self ** (power // 2)
        return half * half * self if power % 2 else half * half

    def __pos__(self) -> "Expr":
        return self

    def __neg__(self) -> "Expr":
        return self.args[0] if self.kind == "negative" else apply("negative", self)

    def __abs__(self) -> "Expr":
        return abs(self.args[0]) if self.kind == "negative" else apply("absolute", self)

    def __xor__(self, other: "Expr") -> "Expr":
        return (self | other) & ~(self & other)

    def __invert__(self) -> "Expr":
        return apply("logical_not", self)


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def node(
    kind: str,
    args: tuple[Expr, ...] = (),
    value: Any = None,
    dtype: Any = None,
    extent: Extent = frozenset(),
) -> Expr:
    """The one expression with these parts. Only a leaf needs to be given its extent."""
    shown = repr(value) if isinstance(value, float) else value  # -0.0 is not 0.0, and NaN is NaN
    # NumPy takes None for float64 when it compares dtypes.
    key = (kind, shown, dtype is None, dtype, () if args else extent, *map(id, args))
    found = _interned.get(key)
    if found is None:
        found = _interned.setdefault(key, Expr(kind, args, value, dtype, extent))
    return found


def input_at(position: int, dtype: Any = None, extent: Extent = frozenset()) -> Expr:
    return node("input", (), position, dtype, extent)


def attribute_at(position: int) -> Expr:
    return node("attribute", (), position, FLOAT64)


def constant(value: float, dtype: Any = None) -> Expr:
    return node("constant", (), float(value), dtype)


def as_number(operand: Operand) -> Expr:
    """`operand` as an expression of numbers. A condition counts as 1 or 0."""
    if isinstance(operand, Expr):
        return apply("where", operand, 1, 0) if operand.is_condition else operand
    if not isinstance(operand, numbers.Real):
        raise OpError(f"a formula works on numbers, got {type(operand).__name__}")
    return constant(operand)


def _as_condition(operand: Operand) -> Expr:
    is_condition = isinstance(operand, Expr) and operand.is_condition
    return operand if isinstance(operand, Expr) and is_condition else as_number(operand) != 0


def condition_count(kind: str) -> int:
    """How many of a primitive's first arguments are conditions. The rest are numbers."""
    return 2 if kind in LOGIC else int(kind in ("where", "or_library"))


def apply(kind: str, *operands: Operand, value: Any = None) -> Expr:
    """The expression for a primitive, which has its NumPy name where there is one."""
    conditions = condition_count(kind)
    args = (*map(_as_condition, operands[:conditions]), *map(as_number, operands[conditions:]))
    return node(kind, args, value)


def walk(roots: Iterable[Expr], is_leaf: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every expression under `roots` but not under a leaf, once, each after its arguments."""
    ordered: dict[Expr, None] = {}
    pending = list(roots)[::-1]
    while pending:
        args = () if is_leaf and is_leaf(pending[-1]) else pending[-1].args
        missing = [arg for arg in args if arg not in ordered]
        if missing:
            pending.extend(reversed(missing))
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def evaluate(roots: Sequence[Expr], step: Callable[[Expr, list[T]], T]) -> tuple[T, ...]:
    """Fold expressions from the leaves up: `step` gets each one and its arguments' results."""
    results: dict[Expr, T] = {}
    for expr in walk(roots):
        results[expr] = step(expr, [results[arg] for arg in expr.args])
    return tuple(results[root] for root in roots)


def rewrite(roots: Sequence[Expr], replacement: Callable[[Expr], Expr | None]) -> tuple[Expr, ...]:
    """Rebuild expressions from the leaves up, with `replacement(step)` wherever it gives one."""

    def step(expr: Expr, args: list[Expr]) -> Expr:
        rebuilt = expr.with_args(args)
        replaced = replacement(rebuilt)
        return rebuilt if replaced is None else replaced

    return evaluate(roots, step)


def substituted(
    roots: Sequence[Expr], inputs: Sequence[Expr], attributes: Sequence[Expr] | None = None
) -> tuple[Expr, ...]:
    """The expressions with others in place of their inputs, and of their attributes if given."""
    leaves = {"input": inputs, "attribute": attributes}
    return rewrite(roots, lambda e: given[e.value] if (given := leaves.get(e.kind)) else None)
