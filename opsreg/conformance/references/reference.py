"""The expected outputs of any op: its portable kernel, on dense float64 copies of the inputs.

The tolerance is measured, not declared. It is how far the outputs move when each input moves by
a rounding error, so it is wide exactly where the op is ill-conditioned.
"""

import math
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from opsreg.conformance.cases.case import Case
from opsreg.conformance.references.expected_output import Bounds, Expectation, working_precision
from opsreg.conformance.references.formula_reference import FormulaReference
from opsreg.core.dtypes import FLOAT64, FLOATS, REALS, Array
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef, as_tuple
from opsreg.core.registry import BUILTINS, Registry
from opsreg.core.spec import sizes_of
from opsreg.dispatch.execution import execute
from opsreg.dispatch.plan import kernels_of

_TRIALS = 10
_LONG_STEPS = [4.0**-power for power in range(2, 14)]
"""A result can be insensitive to tiny changes yet not to larger ones, as the norm of two close
numbers is. These steps find that kind of ill-conditioning."""
_MARGIN = 4


def previous_contents(case: Case) -> list[Array]:
    """What `out` holds before the call, for an op that reads it."""
    pattern = np.array([1.5, -2, 0.25, 3, -1])
    return [np.resize(pattern, sizes_of(spec)).astype(spec.dtype) for spec in case.outputs]


@cache
def _reference_kernel(op: OpDef) -> str | None:
    own = kernels_of(op, "cpu", BUILTINS, tuned=False)
    return own[-1].name if own else None


def run_reference(case: Case, registry: Registry) -> tuple[Array, ...]:
    """The outputs of the op's last kernel. A user's kernel never stands in for opsreg's own."""
    name = _reference_kernel(case.op)
    if name is None:
        kernels = kernels_of(case.op, "cpu", registry)
        options: dict[str, Any] = {"kernel": kernels[-1].name if kernels else None}
    else:
        options, registry = {"kernel": name}, BUILTINS
    if case.reads_out:
        options["out"] = previous_contents(case)
    inputs = [x if x is None else x.copy() for x in case.inputs]
    return as_tuple(execute(case.op, *inputs, registry=registry, **options, **case.attributes))


def widened(case: Case) -> Case | None:
    """The case in float64, or None if the op has no such form."""
    floats = {i: x for i, x in enumerate(case.inputs) if x is not None and x.dtype in FLOATS}
    for chosen in (case.floats, floats):
        wide = case.with_inputs({index: x.astype(FLOAT64) for index, x in chosen.items()})
        if not wide.is_refused():
            same = [spec.shape for spec in wide.outputs] == [spec.shape for spec in case.outputs]
            return wide if same else None
    return None


class Reference:
    """All that the subjects of one case are compared with. Each part is made when first needed."""

    def __init__(self, case: Case, registry: Registry) -> None:
        self.case = case
        self.registry = registry
        self._spreads: Callable[[bool], list[tuple[Array, Array]]] = cache(self._measure_spreads)

    @cached_property
    def error(self) -> Exception | None:
        """What the reference raises. An OpError is its refusal of the data."""
        try:
            _ = self.expectations
        except Exception as error:
            return error
        return None

    @cached_property
    def expectations(self) -> list[Expectation]:
        case = self.case
        if _is_float_formula(case):
            return FormulaReference(case).expectations()
        return [
            Expectation(value, partial(self._bounds, index), scale=self._typical(value), also=plain)
            for index, (value, plain) in enumerate(zip(self._values, self._plain, strict=True))
        ]

    @cached_property
    def _plain(self) -> tuple[Array, ...]:
        return run_reference(self.case, self.registry)

    @cached_property
    def _wide(self) -> Case | None:
        if all(x.dtype == FLOAT64 for x in self.case.floats.values()):
            return self.case
        return widened(self.case)

    @cached_property
    def _values(self) -> tuple[Array, ...]:
        plain = self._plain
        if self._wide is None or self._wide is self.case:
            return plain
        return self._run_like(self._wide, plain)

    def _run_like(self, case: Case, others: tuple[Array, ...]) -> tuple[Array, ...]:
        """The outputs of a nearby case, or `others` if its data make it a different problem."""
        try:
            results = run_reference(case, self.registry)
        except OpError:
            return others
        return results if [x.shape for x in results] == [x.shape for x in others] else others

    def _typical(self, value: Array) -> float:
        """The size of the terms that an element is made of, whatever they add up to."""
        if value.dtype not in FLOATS:
            return 0.0
        return max(_median_magnitude(value), self._smallest_operand)

    @cached_property
    def _smallest_operand(self) -> float:
        return min([1.0, *filter(None, map(_median_magnitude, self.case.floats.values()))])

    def _measure_spreads(self, is_own: bool) -> list[tuple[Array, Array]]:
        """The least and the greatest of each output, as the inputs move by rounding errors."""
        trials = [self._values]
        if self._wide is not None and self._wide.floats:
            rounding = 2 * working_precision(self.case, is_own).eps
            rng = np.random.default_rng(0)
            for step in [rounding] * _TRIALS + [each for each in _LONG_STEPS if each > rounding]:
                moved = {
                    index: np.asarray(x * (1 + rng.uniform(-step, step, x.shape)))
                    for index, x in self._wide.floats.items()
                }
                results = self._run_like(self._wide.with_inputs(moved), self._values)
                shortened = partial(_scaled_back, factor=rounding / step)
                trials.append(tuple(map(shortened, results, self._values)))
        stacks = (np.stack(each) for each in zip(*trials, strict=True))
        return [(x.min(axis=0), x.max(axis=0)) if _is_real(x) else (x[0], x[0]) for x in stacks]

    def _bounds(self, index: int, is_own: bool) -> Bounds:
        value = self._values[index]
        if value.dtype not in FLOATS:
            least, most = (value, value) if self.case.is_coarse else self._spreads(is_own)[index]
            return Bounds(least, most)
        value = value.astype(FLOAT64)
        error = np.where(np.isfinite(value), self._error(index, value, is_own), 0)
        is_nan = np.isnan(value)
        low = np.where(is_nan, np.inf if is_own or self._owes_nan else np.nan, value - error)
        return Bounds(low, np.where(is_nan, -np.inf, value + error), may_be_nan=is_nan)

    def _error(self, index: int, value: Array, is_own: bool) -> Array:
        working, accumulator = (working_precision(self.case, own) for own in (is_own, True))
        least, most = (end.astype(FLOAT64) for end in self._spreads(is_own)[index])
        spread, size = (most - least) / 2, abs(value) + self._typical(value)
        if self.case.is_coarse:  # a jump at an exact tie is no rounding error
            spread = np.fmin(spread, math.sqrt(working.eps) * size / (4 * _MARGIN))
        summing = accumulator.eps * math.sqrt(self._longest_sum(value)) * size
        return _MARGIN * (spread + working.eps * size) + summing + accumulator.tiny

    def _longest_sum(self, value: Array) -> int:
        lengths = (max(*x.shape, 1, x.size // max(1, value.size)) for x in self.case.arrays)
        return max(lengths, default=1)

    @property
    def _owes_nan(self) -> bool:
        """Whether a foreign implementation must give the NaNs that the reference gives."""
        return not any(np.isinf(x).any() for x in self.case.operands)


def _is_float_formula(case: Case) -> bool:
    """Whether interval arithmetic applies."""
    is_real = all(x is not None and x.dtype in REALS + "bool" for x in case.inputs)
    is_single = len(case.outputs) == 1 or case.op.gradient_of is not None
    is_float = all(spec.dtype in FLOATS for spec in case.outputs)
    return bool(case.op.formula) and is_real and is_single and is_float and case.op.upstream < 2


def _scaled_back(result: Array, value: Array, factor: float) -> Array:
    """The result of a step that is shorter by `factor`, were the op linear."""
    if factor == 1:
        return result
    if value.dtype != FLOAT64:
        return value
    return value + np.nan_to_num(result - value, posinf=0, neginf=0) * factor


def _is_real(array: Array) -> bool:
    return array.dtype in FLOATS or array.dtype.kind in "iub"


def _median_magnitude(array: Array) -> float:
    magnitudes = abs(array.astype(FLOAT64)).ravel()
    magnitudes = np.sort(magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)])
    return float(magnitudes[magnitudes.size // 2]) if magnitudes.size else 0.0
