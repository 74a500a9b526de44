"""What an output should be, whether it is, and its error in ULP."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np

from opsreg.conformance.cases.case import same_values
from opsreg.conformance.references.precision import precision_of, rounded
from opsreg.conformance.reports.results import Failure
from opsreg.core.dtypes import FLOATS, Array

SMALLEST_OCTAVE, LARGEST_OCTAVE = -12, 10
_OCTAVES = LARGEST_OCTAVE - SMALLEST_OCTAVE
PROFILE_LENGTH = 2 * _OCTAVES + 1
MARGIN = 4
"""How many times a rounding error, or its effect, a result may be off by."""
MOST_MEASURED = 36000
"""Larger outputs are judged, but add nothing to the figures in ULP."""


class Bounds(NamedTuple):
    """The least and the greatest right answer. Where either is NaN, nothing is judged."""

    low: Array
    high: Array
    tail: Array = 0.0
    """A further absolute error that is small beside the operands: that of a lost tail."""
    at_kink: Array = False
    may_be_nan: Array = False


@attrs.frozen
class Expectation:
    """The right value of one output, in a wider dtype where there is one."""

    value: Array
    bounds: Callable[[bool], Bounds]
    """Takes whether the kernel is opsreg's own. It is costly, and needless for a close result."""
    scale: Array = 0.0
    """Errors are counted in ULP of the value, or of this where it is larger."""
    argument: Array = None
    """For an elementwise op, the first input."""
    also: Array = None
    """Another right answer for a discrete output: the one found without widening the inputs."""
    tolerances: Callable[[bool], Iterable[Array]] = lambda _: ()
    """Errors that pass without the bounds being worked out, the quickest to find first."""


@attrs.define
class Accuracy:
    """The errors of many elements, in ULP."""

    count: int = 0
    within_one_ulp: int = 0
    profile: Array = attrs.field(factory=lambda: np.full(PROFILE_LENGTH, -1.0))
    """The largest error in each octave of the argument, from negative to positive; -1 for none."""

    def add(self, arguments: Array, errors: Array) -> None:
        octaves = np.frexp(arguments)[1].clip(SMALLEST_OCTAVE, LARGEST_OCTAVE) - SMALLEST_OCTAVE
        np.maximum.at(self.profile, _OCTAVES + octaves * np.sign(arguments).astype(int), errors)
        self.count += errors.size
        self.within_one_ulp += int(np.count_nonzero(errors <= 1))


def compare(
    name: str, actual: Array, expected: Expectation, is_own: bool, accuracy: Accuracy | None = None
) -> Iterator[Failure]:
    if actual.shape != expected.value.shape:
        yield Failure("shape", f"{name}: expected shape {expected.value.shape}, got {actual.shape}")
    elif actual.dtype in FLOATS:
        accuracy = accuracy if actual.size <= MOST_MEASURED else None
        yield from _compare_floats(name, actual, expected, is_own, accuracy)
    else:
        yield from _compare_exactly(name, actual, expected, is_own)


def _is_plainly_right(actual: Array, expected: Expectation, is_own: bool) -> bool:
    got = actual.astype(np.float64)
    distance, is_same = abs(got - expected.value), same_values(got, expected.value)
    if is_same.all():
        return True
    return any((is_same | (distance <= each)).all() for each in expected.tolerances(is_own))


def _compare_exactly(
    name: str, actual: Array, expected: Expectation, is_own: bool
) -> Iterator[Failure]:
    right = same_values(actual, expected.also)
    if not right.all() and expected.value.dtype == actual.dtype:
        right = right | same_values(actual, expected.value)
        if actual.dtype.kind == "c":  # the ops that take these only move or add them
            sizes = abs(expected.value) + abs(expected.value).mean()
            eps = np.finfo(actual.dtype).eps
            right = right | (abs(actual - expected.value) <= 16 * eps * sizes)
        if actual.dtype.kind in "iub":
            bounds = expected.bounds(is_own)
            right = right | ((bounds.low <= actual) & (actual <= bounds.high))
    if not right.all():
        yield _worst("values", name, ~right, expected.also, actual)


def _compare_floats(
    name: str, actual: Array, expected: Expectation, is_own: bool, accuracy: Accuracy | None
) -> Iterator[Failure]:
    is_right = _is_plainly_right(actual, expected, is_own)
    if is_right and accuracy is None:
        return
    precision = precision_of(actual.dtype)
    got, nearest = actual.astype(np.float64), rounded(expected.value, actual.dtype)
    distance, ulp = abs(got - expected.value), precision.ulp(nearest)
    is_finite = np.isfinite(got) & np.isfinite(nearest)
    errors = (distance / np.fmax(ulp, precision.ulp(np.asarray(expected.scale)))).astype(float)
    least = 1024 * precision.tiny if precision.tiny < 1e-9 else 0
    measured = is_finite & (abs(nearest) >= least)
    wrong = ~(same_values(got, nearest) | (is_finite & (distance <= ulp)))
    if not is_right and wrong.any():
        bounds = expected.bounds(is_own)

        def is_within(margin: Array) -> Array:
            low = rounded(bounds.low - margin, actual.dtype)
            return (low <= got) & (got <= rounded(bounds.high + margin, actual.dtype))

        unjudged = np.isnan(bounds.low) | np.isnan(bounds.high)
        margin = np.where(np.isfinite(nearest), ulp, 0)
        wrong = wrong & ~(unjudged | is_within(margin) | (np.isnan(got) & bounds.may_be_nan))
        measured = measured & ~(unjudged | bounds.at_kink)
        is_small = abs(nearest) < bounds.tail / precision.eps / 64
        in_tail, shown = is_within(margin + bounds.tail) & is_small, nearest.astype(actual.dtype)
        for check, where in (
            ("values", wrong & is_finite & ~in_tail),
            ("tails", wrong & is_finite & in_tail),
            ("special_values", wrong & ~is_finite),
        ):
            if where.any():
                yield _worst(check, name, where, shown, actual, distance / ulp)
    if accuracy is not None:
        arguments = nearest if expected.argument is None else expected.argument.astype(float)
        measured = measured & ~np.isnan(arguments)
        accuracy.add(np.nan_to_num(arguments[measured]), np.asarray(errors)[measured])


def compare_zeros(name: str, actual: Array, expected: Expectation) -> Iterator[Failure]:
    """Where a formula takes a zero to a zero, the sign is part of the answer."""
    if expected.argument is None or actual.shape != expected.value.shape:
        return
    got = actual.astype(np.float64)
    are_zeros = (got == 0) & (expected.value == 0) & (expected.argument == 0)
    wrong = are_zeros & (np.signbit(got) != np.signbit(expected.value))
    if wrong.any():
        yield _worst("special_values", name, wrong, expected.value.astype(float), got)


def _worst(
    check: str, name: str, wrong: Array, expected: Array, actual: Array, ulps: Array = None
) -> Failure:
    badness = wrong if ulps is None else np.where(wrong, np.nan_to_num(ulps, nan=1), -1)
    index = tuple(map(int, np.unravel_index(np.argmax(badness), actual.shape)))
    place = f"{name}{list(index)}" if index else name
    message = f"{place}: expected {_shown(expected[index])}, got {_shown(actual[index])}"
    if ulps is not None and np.isfinite(ulps[index]):
        message += f", {float(ulps[index]):.3g} ULP away"
    if actual.size > 1:
        message += f" ({np.count_nonzero(wrong)} of {actual.size} elements are wrong)"
    return Failure(check, message, expected, actual)


def _shown(element: Any) -> str:
    return repr(element) if isinstance(element, str) else str(element)
