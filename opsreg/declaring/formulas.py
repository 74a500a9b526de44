"""What a formula's expressions say about its op: the outputs, and their shapes and dtypes."""

import operator
from collections.abc import Sequence
from typing import Any

import attrs

from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOATS, NUMBERS, DTypes, as_dtypes, promote
from opsreg.core.errors import OpError
from opsreg.core.opdef import Input, Output, Rule
from opsreg.core.rules import broadcast_shapes
from opsreg.core.spec import TensorSpec
from opsreg.declaring.options import FormulaOptions
from opsreg.formula.dtypes import result_dtypes
from opsreg.formula.expr import REDUCTIONS, Expr, evaluate
from opsreg.formula.tracing import Formula


def require_plain(inputs: Sequence[Input]) -> None:
    if not inputs:
        raise OpError("a formula takes one or more inputs")
    for part in inputs:
        if part.optional or part.variadic or part.host:
            raise OpError(f"a formula's input {part.name!r} cannot be optional, variadic or host")


def traced_as_declared(formula: Formula, attributes: Sequence[Attribute]) -> Sequence[Expr]:
    """With the defaults, if they suffice, so that a faulty formula fails where it is declared."""
    if any(each.required and each.kind != "float" for each in attributes):
        return ()
    return formula.trace({each.name: each.default for each in attributes})


def require_repeatable(formula: Formula, attributes: Sequence[Attribute]) -> None:
    """A number that it drew would serve every call, and its gradient would draw another."""
    first, second = (traced_as_declared(x, attributes) for x in (formula, attrs.evolve(formula)))
    if any(map(operator.is_not, first, second)):
        raise OpError("it gives other numbers each time: draw them with opsreg.ops, in define")


def outputs(
    formula: Formula,
    inputs: Sequence[Input],
    attributes: Sequence[Attribute],
    options: FormulaOptions,
) -> tuple[Output, ...]:
    """Each may be written over any input, since all are read before any is written."""
    given, dtypes = options.get("outputs"), as_dtypes(options.get("dtypes", FLOATS))
    if given is None or not all(isinstance(part, Output) for part in given):
        roots = traced_as_declared(formula, attributes)
        count = len(roots) or len(given or "y")
        given = given or (["y"] if count == 1 else [f"y{position}" for position in range(count)])
        if len(given) != count:
            raise OpError(f"expected a formula that returns {len(given)} values, got {count}")
        allowed = [_allowed(root, dtypes) for root in roots] or [dtypes] * count
        given = [
            Output(p, d) if isinstance(p, str) else p for p, d in zip(given, allowed, strict=True)
        ]
    names = [part.name for part in inputs]
    return tuple(attrs.evolve(p, overwrites=names) for p in given if isinstance(p, Output))


def _allowed(root: Expr, dtypes: DTypes) -> DTypes:
    if "cast" not in root.kinds:
        return dtypes
    found = as_dtypes([result_dtypes([root], dtype)[0] for dtype in dtypes])
    return as_dtypes([name for name in NUMBERS.names if name in found])


def shape_rule(formula: Formula, names: Sequence[str], align: Rule | None, count: int) -> Rule:
    def infer(**arguments: Any) -> list[TensorSpec]:
        specs = [arguments.pop(name) for name in names]
        # With an alignment the other inputs are fitted to the first, which keeps its shape.
        shape = specs[0].shape if align else broadcast_shapes(*(spec.shape for spec in specs))
        roots, dtype = formula.trace(arguments), promote(*(spec.dtype for spec in specs))
        if len(roots) != count:
            expected = "one value" if count == 1 else f"{count} values"
            raise OpError(f"expected a formula that returns {expected}, got {len(roots)}")
        has_casts = any("cast" in root.kinds for root in roots)
        dtypes = result_dtypes(roots, dtype) if has_casts else [dtype] * len(roots)
        return [TensorSpec(shape, each) for each in dtypes]

    return Rule(infer)


def reducing_shape_rule(formula: Formula, names: Sequence[str]) -> Rule:
    """The axes stay with size 1, unless some input reaches the result past the reductions."""

    def is_whole(expr: Expr, args: list[bool]) -> bool:
        if expr.kind in REDUCTIONS or expr.kind == "count":
            return False
        return expr.kind == "input" or any(args[:1] if expr.kind == "cast_like" else args)

    def infer(**arguments: Any) -> TensorSpec:
        specs = [arguments.pop(name) for name in names]
        shape = broadcast_shapes(*(spec.shape for spec in specs))
        if not evaluate(formula.trace(arguments), is_whole)[0]:
            shape = tuple(1 if a in arguments["axes"] else shape[a] for a in range(-len(shape), 0))
        return TensorSpec(shape, specs[0].dtype)

    return Rule(infer)
