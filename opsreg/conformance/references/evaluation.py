"""Computes what a call should give, from the most independent source that its op has."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from opsreg.conformance.cases.case import NORMS, Case, is_builtin
from opsreg.conformance.references import (  # noqa: F401  (they fill the table)
    elementwise,
    image,
    index,
    linalg,
    nn,
    quantize,
    reduce,
    sequences,
    shape,
    windows,
)
from opsreg.conformance.references.formula_reference import FormulaReference
from opsreg.conformance.references.intervals import Leaves, exact_values
from opsreg.conformance.references.precision import precision_of
from opsreg.conformance.references.table import REFERENCES, Entry, Refused, Unspecified, options_of
from opsreg.core.dtypes import FLOAT64, FLOATS, NUMBERS, Array
from opsreg.core.errors import OpError
from opsreg.core.kernel import Call
from opsreg.core.opdef import OpDef, as_tuple
from opsreg.core.registry import BUILTINS, Registry
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import sizes_of
from opsreg.dispatch.execution import execute
from opsreg.dispatch.plan import kernels_of
from opsreg.formula.expr import COMPARISONS, LOGIC, Expr, walk
from opsreg.graph.definitions.tracing import traced

MOST_IN_LONGDOUBLE = 4096
"""NumPy's widest float is slow, so larger float64 cases have their reference in float64."""
_ON_INTEGERS = {"input", "add", "subtract", "multiply", "negative", "absolute", "where"}
_ON_INTEGERS |= {*COMPARISONS, *LOGIC}
_CAREFUL_FAMILIES = {*NORMS, "optimizers", "pooling", "attention", "streaming"}
_CAREFUL_FAMILIES |= {"quantized_products"}


class Evaluation(NamedTuple):
    outputs: tuple[Array, ...]
    is_independent: bool = True
    """False if one of the op's own kernels had a part in it."""
    is_exact: bool = False


class BrokenReference(Exception):
    """A user's reference raised something other than a refusal, or gave the wrong shapes."""


OUTSIDE_THE_DOMAIN = (OpError, IndexError, Refused, Unspecified, BrokenReference)
"""What evaluating a case may raise once its inputs have been moved."""


def takes_extremes(op: OpDef) -> bool:
    """Whether it is known to be neither quadratic in an axis, nor to overflow in a step."""
    return is_builtin(op) and (op.name in REFERENCES or op.family in _CAREFUL_FAMILIES)


def _expressions(case: Case) -> tuple[Expr, ...]:
    """The op's formula, if it has one that serves this call."""
    formula = case.op.formula
    if formula is None or not all(x is not None and x.dtype in NUMBERS for x in case.inputs):
        return ()
    covers = getattr(formula, "covers", None)
    if covers is not None and not covers(Call(case.op, case.specs, case.attributes, case.outputs)):
        return ()
    return formula.trace(case.attributes)


def is_float_formula(case: Case) -> bool:
    """Whether interval arithmetic applies."""
    expressions = _expressions(case) if all(y.dtype in FLOATS for y in case.outputs) else ()
    return bool(expressions) and not any(each.reduces for each in expressions)


@attrs.frozen
class Evaluator:
    registry: Registry
    given: Mapping[OpDef, Callable[..., Any] | None] = attrs.field(factory=dict)
    """References that take the place of declared ones. None takes a declared one away."""

    def function_for(self, op: OpDef) -> Callable[..., Any] | None:
        return self.given.get(op, op.reference)

    def evaluate(self, case: Case, moved: Mapping[int, Array] | None = None) -> Evaluation:
        """The outputs, with floats in float64 or wider. `moved` replaces some of the inputs."""
        inputs = [(moved or {}).get(at, x) for at, x in enumerate(case.inputs)]
        if case.op.gradient_of and case.op.family == "scatter" and not moved:
            with contextlib.suppress(IndexError):
                self.evaluate(case.forward())  # with no one result there is no one gradient
        if function := self.function_for(case.op):
            with contextlib.suppress(NotImplementedError):
                return _from_function(function, case, inputs)
        if is_float_formula(case):
            formula = FormulaReference(case.with_inputs(moved) if moved else case)
            return Evaluation(tuple(each.value for each in formula.expectations()))
        if is_builtin(case.op) and (entry := REFERENCES.get(case.op.name)):
            with contextlib.suppress(NotImplementedError):
                return _from_table(entry, case, inputs)
        if not case.op.gradient_of and not case.op.align and (expressions := _expressions(case)):
            with contextlib.suppress(NotImplementedError):
                return _from_formula(expressions, case, inputs)
        wide = widened(case.with_inputs(moved) if moved else case)
        if wide is not None and case.op.definition and not case.op.gradient_of:
            with contextlib.suppress(NotImplementedError):
                return _with_own_extremes(op_by_op(wide, self.evaluate), case)
        if wide is not None and wide is not case:
            with contextlib.suppress(OpError):  # its kernel may give way in float64
                return Evaluation(run_kernel(wide, self.registry), is_independent=False)
        return Evaluation(run_kernel(case, self.registry), is_independent=False)


def op_by_op(case: Case, evaluate: Callable[[Case], Evaluation]) -> Evaluation:
    """A definition's own text, with each of its steps given to `evaluate`."""
    graph = traced(case.op, case.specs, case.attributes)
    values = {**graph.constants, **{name: case.inputs[int(name)] for name in graph.inputs}}
    is_independent = is_exact = True
    for node in graph.nodes:
        if not isinstance(node.op, OpDef):
            raise NotImplementedError
        inputs = tuple(values.get(name) for name in node.inputs)
        step = Case(node.op, inputs, node.attributes)
        found = evaluate(step)
        computes_nothing = node.calls("ensure")
        is_independent &= found.is_independent or node.op.random or computes_nothing
        is_exact &= found.is_exact and not node.op.formula  # which may round a constant
        for name, value, spec in zip(node.outputs, found.outputs, step.outputs, strict=True):
            values[name] = np.asarray(value, spec.dtype)
    return Evaluation(tuple(values[name] for name in graph.outputs), is_independent, is_exact)


def _with_own_extremes(found: Evaluation, case: Case) -> Evaluation:
    """A text that fills with its dtype's largest number gives float64's in the widened case."""

    def narrowed(y: Array, dtype: Any) -> Array:
        if dtype not in FLOATS:
            return y
        is_extreme = abs(y) == precision_of(FLOAT64).largest
        return np.where(is_extreme, np.copysign(precision_of(dtype).largest, y), y)

    dtypes = (spec.dtype for spec in case.outputs)
    return found._replace(outputs=tuple(map(narrowed, found.outputs, dtypes)))


def _in(dtype: Any, inputs: Sequence[Array]) -> list[Array]:
    def widen(x: Array) -> Array:
        if x is None or (x.dtype not in FLOATS and x.dtype.kind != "c"):
            return x
        return x.astype(np.complex128) if x.dtype.kind == "c" else x.astype(float).astype(dtype)

    return list(map(widen, inputs))


def _as_declared(case: Case, returned: Any) -> tuple[Array, ...]:
    """With the declared dtypes, except that floats stay wide."""
    outputs = [np.asarray(each) for each in as_tuple(returned)]
    shapes, declared = [y.shape for y in outputs], [spec.shape for spec in case.outputs]
    if len(shapes) != len(declared) or any(map(shapes_differ, shapes, declared)):
        raise ValueError(f"expected outputs of shapes {declared}, got {shapes}")
    return tuple(
        y.astype(spec.dtype, copy=False)
        if spec.dtype not in FLOATS
        else y.astype(y.dtype if y.dtype == np.longdouble else FLOAT64, copy=False)
        for y, spec in zip(outputs, case.outputs, strict=True)
    )


def _from_function(function: Callable[..., Any], case: Case, inputs: list[Array]) -> Evaluation:
    if case.reads_out:
        raise NotImplementedError
    copies = [x if x is None else x.copy() for x in _in(FLOAT64, inputs)]
    try:
        return Evaluation(_as_declared(case, function(*copies, **case.attributes)))
    except (NotImplementedError, IndexError, OpError):
        raise
    except Exception as error:
        if case.may_be_invalid:
            raise IndexError(error) from error
        raise BrokenReference(f"{type(error).__name__}: {error}") from error


def _widest(case: Case) -> Any:
    is_small = all((each.size or 0) <= MOST_IN_LONGDOUBLE for each in (*case.arrays, *case.outputs))
    return np.longdouble if is_small and any(y.dtype == FLOAT64 for y in case.outputs) else FLOAT64


def _from_formula(expressions: Sequence[Expr], case: Case, inputs: list[Array]) -> Evaluation:
    """A formula that reduces, or gives no floats. Integers wrap, so they keep their own dtype."""
    assert case.op.formula is not None
    are_integers = len({x.dtype for x in inputs}) == 1 and inputs[0].dtype.kind == "i"
    stay_integers = all(
        step.kind in _ON_INTEGERS or (step.kind == "constant" and step.value in range(-128, 128))
        for step in walk(expressions)
    )
    are_floats = all(x.dtype in FLOATS for x in inputs) or case.outputs[0].dtype in FLOATS
    if not (are_floats or (are_integers and stay_integers)):
        raise NotImplementedError
    scalars = [case.attributes[name] for name in case.op.formula.scalars]
    values = exact_values(expressions, Leaves(_in(_widest(case), inputs), scalars))
    whole = map(np.broadcast_to, values, map(sizes_of, case.outputs))
    return Evaluation(_as_declared(case, list(whole)))


def _from_table(entry: Entry, case: Case, inputs: list[Array]) -> Evaluation:
    offered = {
        **case.attributes,
        "like": case.outputs[0],
        "options": options_of(case),
        "previous": previous_contents(case)[0].astype(FLOAT64) if case.reads_out else None,
    }
    inputs = inputs if entry.native else _in(FLOAT64 if entry.exact else _widest(case), inputs)
    keywords = {name: offered[name] for name in entry.keywords if name in offered}
    return Evaluation(_as_declared(case, entry.function(*inputs, **keywords)), is_exact=entry.exact)


def previous_contents(case: Case) -> list[Array]:
    """What `out` holds before the call, for an op that reads it."""
    pattern = np.array([1.5, -2, 0.25, 3, -1])
    return [np.resize(pattern, sizes_of(spec)).astype(spec.dtype) for spec in case.outputs]


def run_kernel(case: Case, registry: Registry) -> tuple[Array, ...]:
    """The outputs of the op's last kernel. A user's kernel never stands in for opsreg's own."""
    if is_builtin(case.op) and (kernels := kernels_of(case.op, "cpu", BUILTINS, tuned=False)):
        registry = BUILTINS
    else:
        kernels = kernels_of(case.op, "cpu", registry)
    options: dict[str, Any] = {"kernel": kernels[-1].name if kernels else None}
    if case.reads_out:
        options["out"] = previous_contents(case)
    inputs = [x if x is None else x.copy() for x in case.inputs]
    return as_tuple(execute(case.op, *inputs, registry=registry, **options, **case.attributes))


def widened(case: Case) -> Case | None:
    """The case in float64, or None if the op has no such form."""
    if all(x.dtype == FLOAT64 for x in case.floats.values()):
        return case
    floats = {i: x for i, x in enumerate(case.inputs) if x is not None and x.dtype in FLOATS}
    for chosen in (case.floats, floats):
        wide = case.with_inputs({at: x.astype(FLOAT64) for at, x in chosen.items()})
        if not wide.is_refused():
            same = [spec.shape for spec in wide.outputs] == [spec.shape for spec in case.outputs]
            return wide if same else None
    return None
