"""The expected outputs of a formula op: its expression, evaluated in a wider dtype."""

import math
from functools import cache, partial, reduce

import numpy as np

from opsreg.conformance.cases.case import Case
from opsreg.conformance.references.expected_output import Bounds, Expectation, working_precision
from opsreg.conformance.references.intervals import (
    Interval,
    IntervalEvaluator,
    Leaves,
    exact_values,
)
from opsreg.core.dtypes import FLOAT64, Array
from opsreg.core.gradient import differentiable_inputs
from opsreg.core.spec import TensorSpec, sizes_of
from opsreg.formula.expr import Expr, walk

_TAIL_ERROR = 16
"""In eps, times the size of the operands."""


class FormulaReference:
    def __init__(self, case: Case) -> None:
        op = case.op
        assert op.formula is not None
        self._case = case
        self._expressions = op.formula.trace(case.attributes)
        wide = np.longdouble if any(spec.dtype == FLOAT64 for spec in case.outputs) else np.float64
        specs = op.by_input_name([TensorSpec(x.shape, x.dtype) for x in case.inputs])
        shapes = op.align({**specs, **case.attributes}) if op.align else {}
        inputs = {
            part.name: x.astype(np.float64).astype(wide).reshape(shapes.get(part.name, x.shape))
            for part, x in zip(op.inputs, case.inputs, strict=True)
        }
        scalars = [case.attributes[name] for name in op.formula.scalars]
        self._leaves = Leaves(list(inputs.values()), scalars)
        self._shape = np.broadcast_shapes(*(x.shape for x in inputs.values()))
        # A gradient is summed over the axes that its input is broadcast along.
        self._targets = (
            [inputs[part.name].shape for part in differentiable_inputs(op)]
            if op.gradient_of
            else [self._shape] * len(self._expressions)
        )
        self._intervals = cache(self._evaluate)

    def expectations(self) -> list[Expectation]:
        return [
            Expectation(
                self._summed(terms, index),
                partial(self._bounds, index),
                scale=self._summed(abs(terms), index),
                argument=self._argument(index),
            )
            for index, terms in enumerate(exact_values(self._expressions, self._leaves))
        ]

    def _argument(self, index: int) -> Array:
        is_whole = math.prod(self._targets[index]) == math.prod(self._shape)
        return self._summed(self._leaves.inputs[0], index) if is_whole else None

    def _summed(self, terms: Array, index: int) -> Array:
        target = self._targets[index]
        padded = (1,) * (len(self._shape) - len(target)) + target
        axes = tuple(axis for axis, size in enumerate(padded) if size != self._shape[axis])
        whole = np.broadcast_to(terms, self._shape)
        total = np.asarray(whole.sum(axis=axes)) if axes else whole
        return total.reshape(sizes_of(self._case.outputs[index]))

    def _evaluate(self, is_own: bool) -> tuple[tuple[Interval, ...], Array]:
        either_side = bool(self._case.op.gradient_of) and not is_own
        precision = working_precision(self._case, is_own)
        evaluator = IntervalEvaluator(self._leaves, precision, either_side)
        return evaluator.evaluate(self._expressions), evaluator.undecided

    def _bounds(self, index: int, is_own: bool) -> Bounds:
        intervals, undecided = self._intervals(is_own)
        value, low, high = intervals[index]
        # An exact NaN must come out as one: an empty interval admits no number.
        low, high = (
            np.where(np.isnan(value), end, x) for end, x in ((np.inf, low), (-np.inf, high))
        )
        may_be_nan = np.isnan(value)
        if not is_own:
            detour = self._detour_error(value, self._expressions[index])
            low, high = low - detour, high + detour
            low = np.where(self._is_unjudged(value), np.nan, low)
            may_be_nan = may_be_nan | self._is_zero_times_infinity(value, self._expressions[index])
        total = partial(self._summed, index=index)
        precision = working_precision(self._case, is_own)
        operands = total(np.fmin(reduce(np.fmax, map(abs, self._leaves.inputs)), 1))
        slack = self._summing_error(total(abs(value)), index, is_own) + self._underflow(
            operands, is_own
        )
        return Bounds(
            total(low) - slack,
            total(high) + slack,
            tail=_TAIL_ERROR * precision.eps * operands,
            at_kink=total(undecided) > 0,
            may_be_nan=total(may_be_nan) > 0,
        )

    def _detour_error(self, value: Array, expression: Expr) -> Array:
        """Another form may scale a rounded gate by x, as swish's usual slope does with 1 - s."""
        if not any(step.kind in ("exp", "sigmoid") for step in walk([expression])):
            return 0.0
        eps = working_precision(self._case, is_own=False).eps
        reach = np.fmin(abs(self._leaves.inputs[0]), -math.log(eps))  # beyond it a gate is 0 or 1
        return np.where(np.isfinite(value), eps * reach * abs(value), 0)

    def _summing_error(self, magnitude: Array, index: int, is_own: bool) -> Array:
        terms = math.prod(self._shape) // max(1, magnitude.size)
        if terms <= 1:
            return 0.0
        working, accumulator = (working_precision(self._case, own) for own in (is_own, True))
        error = (working.eps + accumulator.eps * math.sqrt(terms)) * magnitude
        overflows = np.isfinite(magnitude) & (magnitude > working.largest)
        return np.where(overflows, np.nan, np.where(np.isfinite(error), error, 0))

    def _underflow(self, operands: Array, is_own: bool) -> Array:
        """A factor that is flushed to 0 takes a product somewhat larger than itself with it."""
        working, accumulator = (working_precision(self._case, own) for own in (is_own, True))
        return 4 * working.tiny * operands + 1024 * accumulator.tiny

    def _is_unjudged(self, value: Array) -> Array:
        """A gradient at NaN, and a NaN that the formula itself made of an infinity."""
        has_nan = reduce(np.logical_or, map(np.isnan, self._leaves.inputs))
        made_nan = np.isnan(value) & self._has_infinity() & ~has_nan
        return made_nan | (has_nan & bool(self._case.op.gradient_of))

    def _is_zero_times_infinity(self, value: Array, expression: Expr) -> Array:
        """Where a product may be the way from an infinite input to a finite result."""
        multiplies = any(step.kind in ("multiply", "divide") for step in walk([expression]))
        return self._has_infinity() & (np.isfinite(value) if multiplies else value == 0)

    def _has_infinity(self) -> Array:
        return reduce(np.logical_or, map(np.isinf, self._leaves.inputs))
