"""Expressions: what a formula is traced into, and what every backend prints."""

import numbers
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

from opsreg.core.errors import OpError

T = TypeVar("T")
Operand: TypeAlias = "Expr | float"

COMPARISONS = ("less", "less_equal", "equal", "not_equal")
LOGIC = ("logical_and", "logical_or", "logical_not")


class Expr:
    """One step of a formula.

    Equal expressions are the same object, so a repeated step is computed once. A leaf is an
    "input" or an "attribute", whose `value` is its position, or a "constant". No name is kept,
    so no text of a user's can reach generated code.
    """

    __slots__ = ("__weakref__", "args", "kind", "value")
    __array_ufunc__ = None  # makes `numpy_scalar * expr` use our operators
    __hash__ = object.__hash__

    def __init__(self, kind: str, args: tuple["Expr", ...], value: Any) -> None:
        self.kind = kind
        self.args = args
        self.value = value

    @property
    def is_condition(self) -> bool:
        return self.kind in COMPARISONS or self.kind in LOGIC

    def is_constant(self, value: float) -> bool:
        return self.kind == "constant" and self.value == value

    def __bool__(self) -> NoReturn:
        raise OpError("a formula cannot branch on a value: use where(), & and |")

    def __add__(self, other: Operand) -> "Expr":
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> "Expr":
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> "Expr":
        return apply("subtract", self, other)

    def __rsub__(self, other: Operand) -> "Expr":
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> "Expr":
        return apply("multiply", self, other)

    def __rmul__(self, other: Operand) -> "Expr":
        return apply("multiply", other, self)

    def __truediv__(self, other: Operand) -> "Expr":
        return apply("divide", self, other)

    def __rtruediv__(self, other: Operand) -> "Expr":
        return apply("divide", other, self)

    def __pow__(self, power: int) -> "Expr":
        if not isinstance(power, numbers.Real) or power % 1 != 0:
            raise OpError("a formula's power must be a whole number: use sqrt(), exp() and log()")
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

    def __lt__(self, other: Operand) -> "Expr":
        return apply("less", self, other)

    def __le__(self, other: Operand) -> "Expr":
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Expr":
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> "Expr":
        return apply("less_equal", other, self)

    def __eq__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return apply("not_equal", self, other)

    def __and__(self, other: "Expr") -> "Expr":
        return apply("logical_and", self, other)

    def __or__(self, other: "Expr") -> "Expr":
        return apply("logical_or", self, other)

    def __invert__(self) -> "Expr":
        return apply("logical_not", self)


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()


def _intern(kind: str, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
    return _interned.setdefault((kind, repr(value), *map(id, args)), Expr(kind, args, value))


def input_at(position: int) -> Expr:
    return _intern("input", value=position)


def attribute_at(position: int) -> Expr:
    return _intern("attribute", value=position)


def constant(value: float) -> Expr:
    return _intern("constant", value=float(value))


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


def apply(kind: str, *operands: Operand) -> Expr:
    """The expression for a primitive, which has its NumPy name where there is one."""
    conditions = len(operands) if kind in LOGIC else int(kind == "where")
    args = (*map(_as_condition, operands[:conditions]), *map(as_number, operands[conditions:]))
    return _intern(kind, args)


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression under `roots`, once, each after its arguments."""
    ordered: dict[Expr, None] = {}
    pending = list(roots)[::-1]
    while pending:
        missing = [arg for arg in pending[-1].args if arg not in ordered]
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
        rebuilt = apply(expr.kind, *args) if args else expr
        replaced = replacement(rebuilt)
        return rebuilt if replaced is None else replaced

    return evaluate(roots, step)
