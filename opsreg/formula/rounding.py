"""Where fused formulas round, so that one value has one meaning.

A step's result is rounded to float32 as it would be alone, but 16-bit floats are held in float32,
and sums and squares keep the range of float64. A value loses that freedom, for all its uses, if
something discontinuous reads it, if it is stored, or if only some of its uses could have it.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from opsreg.core.dtypes import FLOAT32, DType
from opsreg.core.opdef import OpDef
from opsreg.core.registry import BUILTINS
from opsreg.formula.dtypes import typed, ways_to_read
from opsreg.formula.expr import (
    COMPARISONS,
    ROUNDINGS,
    TRANSCENDENTAL,
    Expr,
    evaluate,
    node,
    rewrite,
    walk,
)
from opsreg.formula.tracing import formula_of

_DIVISIONS = ("fmod", "remainder", "floor_divide")
_DISCONTINUOUS = {*COMPARISONS, *ROUNDINGS, *_DIVISIONS, "cast", "max", "min"}
_SMOOTHING = ("sum", "prod", "fmax", "some", "count")
"""What a norm or a softmax then tests is its own business, and no jump in its input."""
_INEXACT = TRANSCENDENTAL | {"add", "subtract", "multiply", "divide", "sqrt"}
CONTRACTIBLE = "contractible"
"""The `value` of a product that a compiler may fuse into the sum that reads it."""


def discontinuous_inputs(op: OpDef, attributes: Mapping[str, Any]) -> frozenset[int]:
    """The positions of the inputs that a formula compares, rounds, casts or takes an extreme of."""
    formula = formula_of(op)
    if formula.is_continuous or formula.is_composed:
        return formula.tested
    tested = _tested_inputs(formula.trace(attributes))
    if op.gradient_of is None:
        return tested
    # A gradient takes the sides that its op took. An upstream gradient is only tested for 0.
    forward = discontinuous_inputs(op.declared_with[op.gradient_of], attributes)
    own = frozenset(range(len(op.inputs) - op.upstream))
    return forward if op.home is BUILTINS else forward | (tested & own)


def _tested_inputs(roots: Sequence[Expr]) -> frozenset[int]:
    tested: set[int] = set()

    def sources(expr: Expr, args: list[frozenset[int]]) -> frozenset[int]:
        if expr.kind == "input":
            return frozenset([expr.value])
        found = frozenset[int]().union(*(args[:1] if expr.kind == "cast_like" else args))
        if expr.kind in _DISCONTINUOUS:
            tested.update(found)
        return frozenset() if expr.kind in _SMOOTHING else found

    evaluate(roots, sources)
    return frozenset(tested)


def step_result(x: Expr, dtype: DType, *, is_rounded: bool) -> Expr:
    """What one op of a fused formula hands to the next. `dtype` is the one that it declares."""
    return node("cast", (x,), dtype) if is_rounded else node("result", (x,))


def typed_with_one_meaning(roots: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """`typed`, such that all uses of a step's result see the same bits."""
    while split := _seen_in_two_ways(roots):
        roots = _narrowed(roots, split)
    return rewrite(typed(roots), _without_marks)


def _seen_in_two_ways(roots: tuple[Expr, ...]) -> list[Expr]:
    if not any("result" in root.kinds for root in roots):
        return []
    results = tuple(step for step in walk(roots) if step.kind == "result")
    forms = typed(roots + results)
    used = set(walk(forms[: len(roots)]))
    pairs = zip(results, forms[len(roots) :], strict=True)
    return [x for x, form in pairs if len(ways_to_read(form) & used) > 1]


def _narrowed(roots: Sequence[Expr], results: Collection[Expr]) -> tuple[Expr, ...]:
    chosen = set(results)

    def step(expr: Expr, args: list[Expr]) -> Expr:
        return node("cast", tuple(args), FLOAT32) if expr in chosen else expr.with_args(args)

    return evaluate(roots, step)


def _without_marks(expr: Expr) -> Expr | None:
    is_idle_cast = expr.kind == "cast" and expr.args[0].dtype == expr.dtype
    return expr.args[0] if expr.kind == "result" or is_idle_cast else None


def with_contractions(roots: Sequence[Expr]) -> tuple[Expr, ...]:
    """Lets the sums of one built-in op fuse with that op's own products."""

    def contracted(expr: Expr) -> Expr | None:
        if expr.kind not in ("add", "subtract"):
            return None
        marked = (
            node(x.kind, x.args, CONTRACTIBLE) if x.kind == "multiply" else x for x in expr.args
        )
        return expr.with_args(list(marked))

    return rewrite(roots, contracted)


def errors_add_up(roots: Sequence[Expr]) -> bool:
    """Whether some result passes through several roundings in the dtype of the inputs."""

    def roundings(expr: Expr, before: list[int | None]) -> int | None:
        """None is for a step in float64."""
        if expr.kind == "cast_like":
            return before[0] or 0
        if expr.kind in ("widen", "count") or None in before:
            return None
        return max(filter(None, before), default=0) + (expr.kind in _INEXACT)

    return any((count or 0) > 1 for count in evaluate(roots, roundings))
