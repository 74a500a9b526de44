"""The kit's cases with their right answers, for a test harness of another's."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from opsreg.conformance.api import selection_of, settings_of
from opsreg.conformance.cases.case import Case, same_values
from opsreg.conformance.cases.choosing import chosen_cases
from opsreg.conformance.cases.making import Cases
from opsreg.conformance.references.choices import has_a_choice, is_open_to_others
from opsreg.conformance.references.comparison import Expectation
from opsreg.conformance.references.precision import precision_of, rounded
from opsreg.conformance.references.reference import Reference
from opsreg.conformance.runner import Settings
from opsreg.core.dtypes import FLOATS, Array, DType
from opsreg.core.opdef import OpDef, Sample, as_tuple
from opsreg.core.registry import Registry, as_registry, lookup


@attrs.frozen(eq=False)
class Example:
    """One call, and what it must give."""

    op: str
    dtype: str
    inputs: tuple[Array, ...]
    """NumPy arrays in declared order, with None for an absent one."""
    attributes: Mapping[str, Any]
    outputs: tuple[Array, ...]
    tolerances: tuple[Array, ...]
    """How far each element may be from `outputs`, in float64. Infinity allows anything."""
    is_independent: bool
    """False if `outputs` come from one of the op's own kernels, for want of a reference."""

    def accepts(self, results: Any) -> bool:
        """Whether an array, or one for each output, is right."""
        given = [np.asarray(each) for each in as_tuple(results)]
        if [(y.shape, y.dtype) for y in given] != [(y.shape, y.dtype) for y in self.outputs]:
            return False
        return all(map(_is_within, given, self.outputs, self.tolerances))


def iter_cases(
    op: str | OpDef,
    dtypes: Iterable[Any] | None = None,
    *,
    effort: str = "full",
    seed: int = 0,
    registry: Registry | None = None,
    samples: Iterable[Sample | Sequence[Any]] = (),
    ranges: Mapping[str, tuple[float, float]] | None = None,
    where: Callable[..., Any] | None = None,
) -> Iterator[Example]:
    """The cases of `check` that have one right answer, with dense inputs."""
    op = lookup(as_registry(registry), op)
    selection = selection_of([op], dtypes, samples, ranges, where)
    return examples_of(op, settings_of(registry, effort, seed, selection=selection))


def examples_of(op: OpDef, settings: Settings) -> Iterator[Example]:
    for dtype in () if op.random else settings.selection.dtypes_of(op):
        made = Cases(op, dtype, settings.evaluator, settings.seed)
        cases = chosen_cases(made, settings.selection, "light" if settings.light else "full")
        found = filter(None, (_example(Reference(x, settings.evaluator), dtype) for x in cases))
        # NumPy's errors must not be left switched off while the caller runs.
        while example := np.errstate(all="ignore")(next)(found, None):
            yield example


def _example(reference: Reference, dtype: DType) -> Example | None:
    case: Case = reference.case
    if case.reads_out or reference.error or is_open_to_others(case) or has_a_choice(case):
        return None
    source = reference.one_period or reference
    pairs = [
        _with_tolerance(expected, spec.dtype)
        for expected, spec in zip(source.expectations, case.outputs, strict=True)
    ]
    if source is not reference:
        pairs = [tuple(np.resize(x, case.inputs[0].shape) for x in pair) for pair in pairs]
    outputs, tolerances = zip(*pairs, strict=True)
    call = case.op.name, dtype.name, case.inputs, case.attributes
    return Example(*call, outputs, tolerances, reference.is_independent)


def _with_tolerance(expected: Expectation, dtype: DType) -> tuple[Array, ...]:
    value = np.array(expected.value if dtype in FLOATS else expected.also)
    if dtype not in FLOATS and dtype.kind not in "iu":
        return value, np.zeros(value.shape)
    bounds, nearest = expected.bounds(False), rounded(value, dtype)
    low, high = (np.asarray(end, np.float64) for end in (bounds.low, bounds.high))
    if dtype not in FLOATS:
        return value, np.asarray(high - low)
    low, high = rounded(low, dtype), rounded(high, dtype)
    reach = np.maximum(high - nearest, nearest - low) + precision_of(dtype).ulp(nearest)
    is_settled = np.isfinite(nearest) | ((low == high) & (low == nearest)) | (low > high)
    is_open = np.isnan(low) | np.isnan(high) | ~is_settled | (bounds.may_be_nan & (value == value))
    tolerance = np.where(is_open, np.inf, np.where(np.isfinite(nearest), reach, 0))
    return np.asarray(nearest).astype(dtype), tolerance


@np.errstate(all="ignore")
def _is_within(actual: Array, expected: Array, tolerance: Array) -> bool:
    right = same_values(actual, expected) | np.isinf(tolerance)
    if tolerance.any():
        distance = abs(actual.astype(np.float64) - expected.astype(np.float64))
        right = right | ((distance <= tolerance) & (tolerance > 0))
    return bool(right.all())
