"""Checks a call and infers its outputs, from specs alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opsreg.core.any_size import for_any_size
from opsreg.core.draws import is_users
from opsreg.core.dtypes import FLOATS, INTEGERS
from opsreg.core.errors import Mismatch, OpError, Undecided
from opsreg.core.kernel import Call
from opsreg.core.opdef import Constraint, OpDef, Rule, as_tuple
from opsreg.core.rules import differ, require_broadcast_to
from opsreg.core.spec import TensorSpec

_DISCRETE = ("bool", *INTEGERS.names)


def resolve(op: OpDef, specs: Sequence[TensorSpec | None], attributes: Mapping[str, Any]) -> Call:
    """The checked call for arranged inputs and bound attributes.

    Raises `Undecided` if the outputs' ranks depend on contents that are not known yet.
    """
    return Call(op, tuple(specs), attributes, _checked(op, specs, attributes))


@for_any_size
def _checked(
    op: OpDef, specs: Sequence[TensorSpec | None], attributes: Mapping[str, Any]
) -> tuple[TensorSpec, ...]:
    for part, spec in zip(op.input_slots(len(specs)), specs, strict=True):
        if spec is not None and spec.dtype not in part.dtypes:
            expected, actual = f"a dtype among {part.dtypes}", str(spec.dtype)
            if op.definition and is_users(op) and part.dtypes == FLOATS and actual in _DISCRETE:
                actual += f'; to take it, declare inputs=[opsreg.Input("{part.name}", "{actual}")]'
            raise Mismatch(part.name, expected, actual).within(op.name, "dtype")
    arguments = {**op.by_input_name(specs), **attributes}
    for constraint in op.constraints:
        try:
            verdict = _apply(op, constraint.name, constraint.check, arguments)
        except Undecided:
            continue
        if verdict is False or verdict is np.False_:
            raise _refusal(constraint, arguments).within(op.name, constraint.name)
    if op.align is not None and op.home is not None:
        _check_alignment(op, op.align, arguments)
    return _infer(op, arguments)


def _apply(op: OpDef, name: str, rule: Rule, arguments: Mapping[str, Any]) -> Any:
    try:
        return rule(arguments)
    except Undecided as error:
        raise Undecided(f"{op.name}: {error}", op=op.name) from None
    except OpError as error:
        # A gradient's rules run those of its forward op. Nobody called a fused op by its name.
        own = error.within(op.name, name)
        raise own if op.home is None else own.renamed(op.name) from None
    except Exception as error:  # the rule's fault, not the caller's, so it keeps its traceback
        error.add_note(f"in {name!r} of op {op.name!r}")
        raise


def _refusal(constraint: Constraint, arguments: Mapping[str, Any]) -> Mismatch:
    """The error for a constraint that only returned False."""
    names = constraint.check.needs or tuple(arguments)
    expected = f"that {constraint.doc.rstrip('.') or f'{constraint.name} holds'}"
    return Mismatch(", ".join(names), expected, ", ".join(repr(arguments[name]) for name in names))


def _check_alignment(op: OpDef, align: Rule, arguments: Mapping[str, Any]) -> None:
    """The rule must give other views of the inputs' own elements, which broadcast to the first."""
    try:
        views = _apply(op, "align", align, arguments)
    except Undecided:
        return
    first, *others = (part.name for part in op.inputs[: len(op.inputs) - op.upstream])
    try:
        if not isinstance(views, Mapping) or not views.keys() <= {first, *others}:
            expected = f"a dict of shapes for some of {', '.join(others)}"
            raise OpError(f"expected {expected}, got {views!r}")
        for name in (first, *others):
            spec = arguments[name]
            view = TensorSpec(views.get(name, spec.shape), spec.dtype)
            if differ(view.size, spec.size):
                raise Mismatch(name, f"a shape of its {spec.size} elements", view.shape)
            require_broadcast_to(name, view.shape, arguments[first].shape)
    except OpError as error:
        raise OpError(f"align: {error}", argument=error.argument).within(op.name, "align") from None


def _infer(op: OpDef, arguments: Mapping[str, Any]) -> tuple[TensorSpec, ...]:
    inferred = _apply(op, "shape_rule", op.infer, arguments)
    if isinstance(inferred, TensorSpec) and len(op.outputs) == 1:
        return (inferred,)
    outputs = as_tuple(inferred)
    fewest, most = (0, None) if len(outputs) == len(op.outputs) else op.output_count
    in_range = fewest <= len(outputs) <= (most or len(outputs))
    if not in_range or not all(isinstance(spec, TensorSpec) for spec in outputs):
        problem = f"its shape rule must give a TensorSpec for each output, got {inferred!r}"
        advice = ": declare them with outputs=" if op.definition else ""
        raise OpError(f"{op.name}: {problem}{advice}", op=op.name)
    return outputs
