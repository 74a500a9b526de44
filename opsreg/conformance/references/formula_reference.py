"""The expected outputs of a formula op: its expression, evaluated in a wider dtype."""

import math
from collections.abc import Iterator
from functools import cache, partial, reduce

import numpy as np

from opsreg.conformance.cases.case import Case
from opsreg.conformance.references.comparison import MARGIN, MOST_MEASURED, Bounds, Expectation
from opsreg.conformance.references.intervals import (
    Interval,
    IntervalEvaluator,
    Leaves,
    exact_values,
)
from opsreg.conformance.references.precision import (
    Precision,
    coarsest,
    median_magnitude,
    working_precision,
)
from opsreg.core.dtypes import FLOAT64, Array
from opsreg.core.gradient import differentiable_inputs
from opsreg.core.spec import sizes_of
from opsreg.formula.expr import walk

_LARGE_FOR_OUR_KERNELS = 1024
_TAIL_ERROR = 16
"""In eps, times the size of the operands."""


class FormulaReference:
    def __init__(self, case: Case) -> None:
        op = case.op
        assert op.formula is not None
        self._case = case
        self._expressions = op.formula.trace(case.attributes)
        wide = np.longdouble if any(spec.dtype == FLOAT64 for spec in case.outputs) else np.float64
        specs = op.by_input_name(case.specs)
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
        found = []
        for index, terms in enumerate(exact_values(self._expressions, self._leaves)):
            value, scale = self._summed(terms, index), self._summed(abs(terms), index)
            is_whole = math.prod(self._targets[index]) == math.prod(self._shape)
            argument = self._summed(self._leaves.inputs[0], index) if is_whole else None
            bounds, quick = partial(self._bounds, index), partial(self._if_large, value, scale)
            found.append(Expectation(value, bounds, scale, argument, tolerances=quick))
        return found

    def _if_large(self, value: Array, scale: Array, is_own: bool) -> Iterator[Array]:
        """Intervals are slow. A large case looks for lost elements, and small ones for digits."""
        if self._case.size > (_LARGE_FOR_OUR_KERNELS if is_own else MOST_MEASURED):
            eps = coarsest(*(y.dtype for y in self._case.outputs)).eps
            size = np.fmax(abs(value), scale) + min(1, median_magnitude(value))
            few = MARGIN * working_precision(self._case, is_own).eps
            yield np.nan_to_num((eps / 2 + 2 * few) * size, posinf=0)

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
        may_be_nan = np.isnan(value)
        low, high = np.where(may_be_nan, np.inf, low), np.where(may_be_nan, -np.inf, high)
        if not is_own:
            low, high, may_be_nan = self._for_other_forms(Interval(value, low, high), index)
        total = partial(self._summed, index=index)
        working, accumulator = (working_precision(self._case, own) for own in (is_own, True))
        operands = total(np.fmin(reduce(np.fmax, map(abs, self._leaves.inputs)), 1))
        # A factor that is flushed to 0 takes a product somewhat larger than itself with it.
        underflow = 4 * working.tiny * operands + 1024 * accumulator.tiny
        slack = self._summing_error(total(abs(value)), working, accumulator) + underflow
        # What a slope loses in its tail grows with the upstream gradient.
        upstream = max([1, *(median_magnitude(g) / 2 for g in self._case.upstream.values())])
        return Bounds(
            total(low) - slack,
            total(high) + slack,
            tail=_TAIL_ERROR * working.eps * operands * upstream,
            at_kink=total(undecided) > 0,
            may_be_nan=total(may_be_nan) > 0,
        )

    def _for_other_forms(self, interval: Interval, index: int) -> tuple[Array, Array, Array]:
        """The ends for another arrangement of the arithmetic, and where that may give NaN."""
        value, low, high = interval
        inputs, kinds = self._leaves.inputs, {x.kind for x in walk([self._expressions[index]])}
        if kinds & {"exp", "sigmoid"}:
            # It may scale a rounded gate by x, as swish's usual slope does with 1 - s.
            eps = working_precision(self._case, is_own=False).eps
            reach = np.fmin(abs(inputs[0]), -math.log(eps))  # beyond it a gate is 0 or 1
            detour = np.where(np.isfinite(value), eps * reach * abs(value), 0)
            low, high = low - detour, high + detour
        has_nan = reduce(np.logical_or, map(np.isnan, inputs))
        has_infinity = reduce(np.logical_or, map(np.isinf, inputs))
        # A gradient at NaN is not judged, nor is a NaN that the formula made of an infinity.
        made_nan = np.isnan(value) & has_infinity & ~has_nan
        unjudged = made_nan | (has_nan & bool(self._case.op.gradient_of))
        # Zero times infinity may be the way from an infinite input to a finite result.
        cancels = np.isfinite(value) if kinds & {"multiply", "divide"} else value == 0
        return np.where(unjudged, np.nan, low), high, np.isnan(value) | (has_infinity & cancels)

    def _summing_error(self, magnitude: Array, working: Precision, accumulator: Precision) -> Array:
        terms = math.prod(self._shape) // max(1, magnitude.size)
        if terms <= 1:
            return 0.0
        error = (working.eps + accumulator.eps * math.sqrt(terms)) * magnitude
        overflows = np.isfinite(magnitude) & (magnitude > working.largest)
        return np.where(overflows, np.nan, np.where(np.isfinite(error), error, 0))
