"""The expected outputs of a case, and their tolerances.

Outside formulas the tolerance is measured, not declared. It is how far the outputs move when each
input moves by a rounding error, so it is wide exactly where the op is ill-conditioned.
"""

import math
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from opsreg.conformance.cases.case import PERIOD_OF_LARGE, Case, is_builtin
from opsreg.conformance.references.choices import cancelling_terms
from opsreg.conformance.references.comparison import MARGIN, Bounds, Expectation
from opsreg.conformance.references.evaluation import (
    OUTSIDE_THE_DOMAIN,
    BrokenReference,
    Evaluation,
    Evaluator,
    is_float_formula,
    op_by_op,
    run_kernel,
    widened,
)
from opsreg.conformance.references.formula_reference import FormulaReference
from opsreg.conformance.references.precision import (
    median_magnitude,
    precision_of,
    working_precision,
)
from opsreg.core.dtypes import FLOAT64, FLOATS, Array

_TRIALS = 10
_LONG_STEPS = [4.0**-power for power in range(2, 14)]
"""A result can be insensitive to tiny changes yet not to larger ones, as the norm of two close
numbers is. These steps find that kind of ill-conditioning."""
_CLASS_LOSSES = ("nll_loss", "softmax_cross_entropy")
_FEW_TERMS = 32
_SATURATING = 8
"""Beyond this, one term of a softmax outweighs the others."""


class Reference:
    """All that the subjects of one case are compared with. Each part is made when first needed."""

    def __init__(self, case: Case, evaluator: Evaluator) -> None:
        self.case = case
        self.evaluator = evaluator
        self.fault: str | None = None
        """What went wrong in a user's reference, which the case then does without."""
        self._trials: dict[tuple[float, int], tuple[Array, ...]] = {}

    @cached_property
    def error(self) -> Exception | None:
        """What the reference raises, as it does for data that the op refuses."""
        try:
            _ = self.expectations
        except Exception as error:
            return error
        return None

    @cached_property
    def is_formula(self) -> bool:
        return is_float_formula(self.case) and not self.evaluator.function_for(self.case.op)

    @cached_property
    def one_period(self) -> "Reference | None":
        """That of the values which a formula's large inputs repeat, if they do."""
        case = self.case
        if case.size < 16 * PERIOD_OF_LARGE or case.size % PERIOD_OF_LARGE or not self.is_formula:
            return None
        if case.op.align or len({x.shape for x in case.inputs}) > 1:
            return None
        rows = [x.reshape(-1, PERIOD_OF_LARGE) for x in case.inputs]
        period = case.with_inputs({index: x[0] for index, x in enumerate(rows)})
        if period.is_refused() or not all((x == x[0]).all() for x in rows):
            return None
        return Reference(period, self.evaluator)

    @property
    def is_independent(self) -> bool:
        return self.is_formula or self._evaluation.is_independent

    @cached_property
    def expectations(self) -> list[Expectation]:
        if self.is_formula:
            return FormulaReference(self.case).expectations()
        return [
            Expectation(
                value,
                partial(self._bounds, index),
                scale=self._scales[index],
                also=value if value.dtype.kind == "f" else self._unwidened[index],
                tolerances=partial(self._tolerances, index),
            )
            for index, value in enumerate(self._values)
        ]

    @cached_property
    def _evaluation(self) -> Evaluation:
        try:
            return self.evaluator.evaluate(self.case)
        except BrokenReference as error:
            self.fault = str(error)
        given = {**self.evaluator.given, self.case.op: None}
        self.evaluator = Evaluator(self.evaluator.registry, given)
        return self.evaluator.evaluate(self.case)

    @cached_property
    def _values(self) -> tuple[Array, ...]:
        wide = self._evaluation.outputs
        if any(spec.size is None for spec in self.case.outputs):
            wide = _if_alike(wide, self._unwidened)
        return tuple(y.astype(FLOAT64, copy=False) if y.dtype in FLOATS else y for y in wide)

    @cached_property
    def _unwidened(self) -> tuple[Array, ...]:
        """A kernel that stands in for a reference may choose otherwise in the case's own dtype."""
        if self._evaluation.is_independent or self.case.op.definition:
            return self._evaluation.outputs
        return run_kernel(self.case, self.evaluator.registry)

    @cached_property
    def _scales(self) -> list[Array]:
        """For each output, the size of the terms that an element is made of."""
        if self._evaluation.is_exact:
            return [0.0] * len(self._values)
        case = self.case
        sizes = list(filter(None, map(median_magnitude, case.floats.values())))
        upstream = max([1.0, *map(median_magnitude, case.upstream.values())])
        is_moderate = max(sizes, default=0) < _SATURATING

        def scale(value: Array) -> float:
            if is_builtin(case.op) and case.op.family == "signal":
                # A fast transform spreads the errors of its largest terms over every bin.
                return max([float(abs(value).max(initial=0, where=np.isfinite(value))), *sizes])
            if is_builtin(case.op) and case.op.gradient_of == "attention":
                # Where one key has nearly all the weight, products of g, v and k cancel.
                return max(median_magnitude(value), 8 * max(sizes[:3], default=0) ** 2)
            # Terms may cancel in every element, so operands count too: less where many share them.
            sharing = self._mixed(value) / _FEW_TERMS if is_moderate else 1
            return max(median_magnitude(value), upstream * min([1.0, *sizes]) / max(1, sharing))

        least = cancelling_terms(case)
        scales = [max(scale(y), least) if y.dtype.kind == "f" else 0.0 for y in self._values]
        is_class_loss = is_builtin(case.op) and case.op.gradient_of in _CLASS_LOSSES
        if is_class_loss and case.attributes["reduction"] == "mean" and len(scales) == 2:
            return [scales[0], np.fmax(scales[1], self._shares_of_the_mean())]
        return scales

    def _shares_of_the_mean(self) -> Array:
        """A weight's slope is its class's share of the loss less a share of the mean.

        Where all losses are alike, the two cancel however little the inputs can move either.
        """
        summed, evaluate = self.case.with_attribute("reduction", "sum"), self.evaluator.evaluate
        mean, total = (evaluate(each.forward()).outputs[0] for each in (self.case, summed))
        shares = evaluate(summed).outputs[1] * (mean / total)
        return np.nan_to_num(abs(shares).astype(FLOAT64), posinf=0)

    def _mixed(self, value: Array) -> int:
        """How many elements surely go into each result, or are made from each of g."""
        case = self.case
        if case.op.along and case.arrays[0].ndim:
            axes = np.ravel(case.attributes[str(case.op.along)] or 0)
            return math.prod(case.arrays[0].shape[axis] for axis in axes)
        if case.upstream and value is not self._values[0]:  # a weight's share of g is not small
            return 1
        if case.upstream:
            return int(value.size // max(1, *(g.size for g in case.upstream.values())))
        return int(max((x.size for x in case.arrays), default=0) // max(1, value.size))

    def _longest_sum(self, value: Array) -> int:
        """A generous guess at how many terms are added up for one result."""
        case = self.case
        if case.op.along is not None and not case.op.gradient_of:
            return self._mixed(value)
        lengths = [max(*x.shape, 1, x.size // max(1, value.size)) for x in case.arrays]
        lengths += [x.size // len(x) for x in case.floats.values() if x.ndim > 2 and len(x)]
        return max(lengths, default=1)

    def _trial(self, step: float, number: int) -> tuple[Array, ...]:
        """The outputs with each input moved by up to `step` of itself."""
        if (step, number) not in self._trials:
            rng = np.random.default_rng(number)
            moved = {
                index: np.asarray(x.astype(FLOAT64) * (1 + rng.uniform(-step, step, x.shape)))
                for index, x in self.case.floats.items()
            }
            if number < 2 and not all(y.dtype.kind == "f" for y in self._values):
                # A discrete result changes on one side only, so each side is sure to be tried.
                index, x = next(iter(self.case.floats.items()))
                moved = {index: np.asarray(x.astype(FLOAT64) * (1 + step * (-1) ** number))}
            try:
                results = self.evaluator.evaluate(self.case, moved).outputs
            except OUTSIDE_THE_DOMAIN:
                results = self._values
            self._trials[step, number] = _if_alike(results, self._values)
        return self._trials[step, number]

    def _spread(self, index: int, is_own: bool, count: int = _TRIALS) -> tuple[Array, Array]:
        """The least and the greatest of an output, as the inputs move by rounding errors."""
        value = least = most = self._values[index]
        if self._evaluation.is_exact or not self.case.floats or value.dtype.kind not in "fiub":
            return value, value
        rounding = 2 * working_precision(self.case, is_own).eps
        is_whole = count == _TRIALS and value.dtype.kind == "f"
        long_steps = [each for each in _LONG_STEPS if each > rounding and is_whole]
        for number, step in enumerate([rounding] * count + long_steps):
            result = self._trial(step, number)[index].astype(value.dtype, copy=False)
            if step != rounding:  # what a rounding error would do, were the op linear
                result = value + np.nan_to_num(result - value, posinf=0, neginf=0) * rounding / step
            least, most = np.minimum(least, result), np.maximum(most, result)
        for results in self._rounded_inside if is_whole else ():
            least, most = np.fmin(least, results[index]), np.fmax(most, results[index])
        return least, most

    @cached_property
    def _rounded_inside(self) -> list[tuple[Array, ...]]:
        """The outputs of a user's definition, with its gradient steps off by their own rounding.

        A derived gradient has terms that cancel for any inputs, so that moving those shows nothing.
        """
        case, wide = self.case, widened(self.case)
        if not case.op.definition or is_builtin(case.op) or self.is_independent or wide is None:
            return []
        rng, eps = np.random.default_rng(0), working_precision(case, is_own=True).eps

        def rounded(step: Case) -> Evaluation:
            if step.op.definition and not is_builtin(step.op):
                return op_by_op(step, rounded)
            exact = Reference(step, self.evaluator)
            if not step.op.gradient_of or exact._evaluation.is_exact:
                return exact._evaluation
            pairs = zip(exact._values, exact._scales, strict=True)
            errors = (eps * (abs(y) + size) * rng.uniform(-1, 1, y.shape) for y, size in pairs)
            return Evaluation(tuple(map(np.add, exact._values, map(np.nan_to_num, errors))))

        try:
            return [
                _if_alike(op_by_op(wide, rounded).outputs, self._values) for _ in range(_TRIALS)
            ]
        except (NotImplementedError, *OUTSIDE_THE_DOMAIN):
            return []

    def _tolerances(self, index: int, is_own: bool) -> Iterator[Array]:
        """Errors that lie within the bounds, from the quickest to work out."""
        value, stored = self._values[index], precision_of(self.case.outputs[index].dtype)
        rounding = stored.eps * (abs(value) / 2 + stored.tiny)
        for count in (0, 2) if not self._evaluation.is_exact else (0,):
            yield np.nan_to_num(self._error(index, is_own, count) + rounding, posinf=0)

    def _bounds(self, index: int, is_own: bool) -> Bounds:
        case, value = self.case, self._values[index]
        if value.dtype.kind != "f":
            ties_are_exact = case.is_coarse and not case.op.definition
            return Bounds(*((value, value) if ties_are_exact else self._spread(index, is_own)))
        error = np.where(np.isfinite(value), self._error(index, is_own, _TRIALS), 0)
        error = np.where(self._comes_of_an_overflow(value), np.inf, error)
        is_nan = np.isnan(value)
        low = np.where(is_nan, np.inf if self._owes_nan(is_own) else np.nan, value - error)
        # Terms that overflow on the way to such a result may do so with both signs.
        overflows = np.isfinite(value) & (abs(value) > working_precision(case, is_own).largest)
        return Bounds(low, np.where(is_nan, -np.inf, value + error), may_be_nan=is_nan | overflows)

    def _comes_of_an_overflow(self, value: Array) -> Array:
        """A definition's gradient shares its steps. If one overflows, a small g is too late."""
        case, largest = self.case, working_precision(self.case, is_own=True).largest
        is_huge = np.isfinite(value) & (abs(value) > math.sqrt(largest))
        if not (case.op.gradient_of and case.op.definition and is_huge.any()):
            return False
        forward = self.evaluator.evaluate(case.forward()).outputs
        return is_huge & any((abs(y) > largest).any() for y in forward if y.dtype.kind == "f")

    def _error(self, index: int, is_own: bool, trials: int) -> Array:
        if self._evaluation.is_exact:
            return 0.0
        working, accumulator = (working_precision(self.case, own) for own in (is_own, True))
        value = self._values[index]
        size, terms = abs(value) + self._scales[index], self._longest_sum(value)
        # In one unblocked sum, the terms get small beside the total and round the same way.
        drift = 0 if is_own else terms * min(terms * accumulator.eps, 1 / 4)
        error = (MARGIN * working.eps + accumulator.eps * (math.sqrt(terms) + drift)) * size
        if trials:
            least, most = self._spread(index, is_own, trials)
            spread = (most - least) / 2
            if self.case.is_coarse:  # a jump at an exact tie is no rounding error
                spread = np.fmin(spread, math.sqrt(working.eps) * size / (4 * MARGIN))
            error = error + MARGIN * spread
        return error + accumulator.tiny

    def _owes_nan(self, is_own: bool) -> bool:
        """A NaN that comes of an infinity depends on how the arithmetic is arranged."""
        is_the_rule = is_own and is_builtin(self.case.op) and not self._evaluation.is_independent
        return is_the_rule or not any(np.isinf(x).any() for x in self.case.operands)


def _if_alike(results: tuple[Array, ...], others: tuple[Array, ...]) -> tuple[Array, ...]:
    """The outputs of a nearby case, or `others` if its data make it a different problem."""
    return results if [x.shape for x in results] == [x.shape for x in others] else others
