"""Spells out what a formula means in one call: its conversions, broadcasts, sums and dtypes."""

from functools import lru_cache, reduce
from operator import mul

import numpy as np

from opsreg.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INTEGERS, DType, compute_dtype
from opsreg.core.gradient import differentiable_inputs
from opsreg.core.kernel import Call
from opsreg.core.opdef import OpDef
from opsreg.core.registry import BUILTINS, cached_with_op, is_internal
from opsreg.formula.expr import (
    FOR_FLOATS,
    REDUCTIONS,
    Expr,
    Extent,
    attribute_at,
    constant,
    evaluate,
    input_at,
    node,
    substituted,
    walk,
)
from opsreg.formula.reducing import broadcast, summed_like, total
from opsreg.formula.rounding import errors_add_up, typed_with_one_meaning, with_contractions
from opsreg.formula.tracing import formula_of


def is_covered(call: Call) -> bool:
    """Whether the op's formula gives this call's result."""
    covers = formula_of(call.op).covers
    return (covers is None or covers(call)) and integer_obstacle(call) is None


def integer_obstacle(call: Call) -> str | None:
    """A step or a number of the formula that arithmetic in the inputs' integers would get wrong."""
    formula = formula_of(call.op)
    dtypes = (spec.dtype for spec in call.inputs)
    dtype = None if formula.is_composed else formula.precision or compute_dtype(*dtypes)
    if dtype is None or dtype not in INTEGERS:
        return None
    roots = formula.trace(call.attributes)
    steps = walk(root for root in roots if "cast" not in root.kinds and not root.reduces)
    for step in steps:
        if step.kind in FOR_FLOATS:
            return step.kind
    # A constant may wrap around like any other integer, so that -1 serves unsigned dtypes too.
    constants = [step.value for step in steps if step.kind == "constant"]
    scalars = [call.attributes[name] for name in formula.scalars if steps]
    unfit = [number for number in (*constants, *scalars) if number is None or number % 1]
    unfit = unfit or [n for n in scalars if not np.iinfo(dtype).min <= n <= np.iinfo(dtype).max]
    return repr(unfit[0]) if unfit else None


@cached_with_op
def spelt_out(
    op: OpDef, roots: tuple[Expr, ...], inputs: tuple[DType, ...], outputs: tuple[DType, ...]
) -> tuple[Expr, ...]:
    """An op's traced expressions for inputs and outputs of these dtypes, ready to be composed.

    Inputs are converted to one dtype and broadcast, and a gradient is summed to its input's shape.
    No result is rounded to 16 bits yet. A user's formula is rounded at each step, as it is written.
    A built-in one promises only an accuracy, and each backend reaches that in its own way.
    """
    formula = formula_of(op)
    if formula.is_composed:
        return roots
    dtype = formula.precision or compute_dtype(*inputs)
    leaves = list(map(input_at, range(len(inputs))))
    # An attribute is rounded, so that every kernel has its kinks in the same place.
    has_casts = any("cast" in root.kinds for root in roots)
    held_in = FLOAT64 if dtype == BOOL or (dtype in INTEGERS and has_casts) else dtype
    scalars = [
        _converted(node("cast", (attribute_at(i),), held_in), held_in)
        for i in range(len(formula.scalars))
    ]
    # An input that can only be an integer, such as an index, stays one beside floats.
    kept = [
        dtype in FLOATS and is_internal(op.name) and "float32" not in p.dtypes for p in op.inputs
    ]
    operands = [x if keeps else _converted(x, dtype) for x, keeps in zip(leaves, kept, strict=True)]
    is_single = all(each == FLOAT32 for each in (dtype, *map(compute_dtype, outputs)))
    is_precise = op.home is BUILTINS and is_single and errors_add_up(roots)
    if is_precise:
        operands = [x if x.kind == "input" else node("precise", (x,)) for x in operands]
        scalars = [node("precise", (x,)) for x in scalars]
    roots = substituted(
        with_contractions(roots) if op.home is BUILTINS else roots, operands, scalars
    )
    if is_precise:
        roots = tuple(node("cast", (root,), dtype) for root in roots)
    if op.gradient_of:
        likes = [leaves[op.inputs.index(part)] for part in differentiable_inputs(op)]
        terms = (broadcast(_converted(root, dtype), *leaves) for root in roots)
        roots = tuple(map(summed_like, terms, likes))
    else:
        roots = tuple(root if root.reduces else broadcast(root, *leaves) for root in roots)
    return tuple(map(_converted, roots, map(compute_dtype, outputs)))


def _converted(x: Expr, dtype: DType) -> Expr:
    return node("convert", (x,), dtype)


@lru_cache(maxsize=4096)
def resolved(
    roots: tuple[Expr, ...],
    inputs: tuple[Expr, ...],
    outputs: tuple[DType, ...],
    axes: tuple[int, ...],
    scalars: int,
    in_float64: bool = False,
) -> tuple[tuple[Expr, ...], tuple[Extent, ...]]:
    """Spelt-out expressions with dtypes and extents, and the extent of each one's output.

    `inputs` are leaves with both. Their extents count the axes of the loop, and `axes` gives the
    formula's own axis for each of those. The loop's sizes follow the formula's `scalars`.
    With `in_float64`, a built-in op that would round to float32 several times works in float64.
    """

    def step(expr: Expr, args: list[tuple[Expr, Extent]]) -> tuple[Expr, Extent]:
        values = [value for value, _ in args]
        extent = frozenset[int]().union(*(each for _, each in args))
        if expr.kind == "input":
            return inputs[expr.value], inputs[expr.value].extent
        if expr.kind == "broadcast":
            return values[0], extent
        if expr.kind == "cast_like":
            return expr.with_args(values), args[0][1]
        if expr.kind == "sum_like":
            summed = sorted(extent - args[1][1])
            return total(values[0], summed) if summed else values[0], args[1][1]
        if expr.kind in REDUCTIONS or expr.kind == "count":
            along = tuple(sorted(axis for axis in extent if axes[axis] in expr.value))
            if expr.kind == "count":
                sizes = [attribute_at(scalars + len(axes) + axis) for axis in along]
                return reduce(mul, sizes) if sizes else constant(1, FLOAT64), frozenset()
            return node(expr.kind, (values[0],), along), extent.difference(along)
        if expr.kind == "precise":
            return _converted(values[0], FLOAT64) if in_float64 else values[0], extent
        return expr.with_args(values), extent

    results = evaluate(roots, step)
    stored = (node("cast", (x,), dtype) for (x, _), dtype in zip(results, outputs, strict=True))
    return typed_with_one_meaning(tuple(stored)), tuple(extent for _, extent in results)
