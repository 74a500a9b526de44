"""Compares a gradient op with finite differences of its forward op's reference.

Each input moves along a random direction. Rounding errors then add up only as their root sum of
squares, so one wrong element shows even among a million. A second derivative is compared likewise,
with differences of the first.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import attrs
import numpy as np

from opsreg.conformance.cases.case import Case
from opsreg.conformance.references.evaluation import OUTSIDE_THE_DOMAIN, run_kernel, widened
from opsreg.conformance.references.precision import coarsest, precision_of
from opsreg.conformance.references.reference import Reference
from opsreg.conformance.reports.results import Failure
from opsreg.core.dtypes import FLOAT64, Array
from opsreg.core.errors import OpError
from opsreg.core.gradient import carries_gradient, higher_gradient
from opsreg.core.spec import sizes_of

_STEP = 1e-6
_MOST_IN_A_FORMULA = 1024
"""Larger cases of a formula have nothing to add, as its text gives each element's gradient."""
_MOST_TO_MOVE_ALONE = 100
_MOST_FOR_SECOND_ORDER = 64
_LARGEST_VALUE = 1e4
_SMALLEST_VALUE = 2.0**-60
"""Apart from 0. Below this a square underflows in float32, and a step may underflow too."""
_SIGMAS = 6
_SHORTER = 1 / math.pi
"""A share of the step. It is irrational, so that no period fits both steps alike."""


class _Probe(NamedTuple):
    """Along the directions, each term of sum(g * forward) has a slope within `doubt` of `slope`."""

    directions: dict[int, Array]
    """By the position of the gradient that belongs to each moved input."""
    slope: Array
    doubt: Array
    steps: dict[int, Array]
    """By the position of each moved input."""


class FullReference(Reference):
    """A reference that also judges a gradient by finite differences."""

    @cached_property
    def differences(self) -> "FiniteDifferences | None":
        """None unless the case is one on which they say something."""
        case = self.case
        if not case.op.gradient_of or case.op.surrogate_gradient or not _suits_differences(case):
            return None
        forward = widened(case.forward())
        if forward is None or forward.reads_out or forward.op.random:
            return None
        if any(forward.outputs[at].dtype != FLOAT64 for at in case.upstream):
            return None
        differences = FiniteDifferences(self, forward)
        return differences if differences._probes else None


class FiniteDifferences:
    def __init__(self, reference: Reference, forward: Case) -> None:
        self._reference = reference
        self._case = reference.case
        self._forward = forward
        self._upstream = {at: g.astype(FLOAT64) for at, g in self._case.upstream.items()}
        self.is_independent = True
        """Whether the forward op's reference is."""

    def compare(self, gradients: Sequence[Array], is_own: bool) -> Iterator[Failure]:
        for probe in self._probes:
            chosen = {at: gradients[at].astype(FLOAT64) for at in probe.directions}
            if self._disagreement(probe, chosen, self._rounding):
                measured = partial(self._measured_error, is_own)
                if message := self._disagreement(self._confirmed(probe), chosen, measured):
                    yield Failure("gradient", message)
                    return

    @cached_property
    def second_order(self) -> list[Failure] | None:
        """The gradient op's own gradient. None if it has none, or the case cannot show it."""
        case, evaluator = self._case, self._reference.evaluator
        op = higher_gradient(case.op, len(case.inputs))
        if op is None or case.size > _MOST_FOR_SECOND_ORDER or not _is_generic(case):
            return None
        rng = np.random.default_rng(0)
        upstream = [rng.standard_normal(sizes_of(y)) for y in case.outputs]
        inputs = (*case.inputs, *upstream, *[None] * (op.upstream - len(upstream)))
        second = Case(op, inputs, case.attributes)
        try:
            results = run_kernel(second, evaluator.registry)
        except OpError as error:
            is_first_order = error.constraint == "gradient"  # as one of its steps is
            return None if is_first_order else [Failure("second_derivative", f"raised {error}")]
        failures = FiniteDifferences(Reference(second, evaluator), case).compare(results, True)
        return [attrs.evolve(each, check="second_derivative") for each in failures]

    def _rounding(self, output: int, gradient: Array) -> Array:
        eps = coarsest(*(x.dtype for x in self._case.floats.values())).eps
        scale = 1.0 if self._reference.is_formula else self._reference.expectations[output].scale
        return max(_STEP, 2 * eps) * (abs(gradient) + scale)

    def _measured_error(self, is_own: bool, output: int, gradient: Array) -> Array:
        """It is wider where the op is ill-conditioned, and slow to work out."""
        bounds = self._reference.expectations[output].bounds(is_own)
        width = np.asarray(abs(bounds.high - bounds.low), FLOAT64)
        return self._rounding(output, gradient) + width + bounds.tail

    def _disagreement(
        self, probe: _Probe, gradients: dict[int, Array], error: Callable[[int, Array], Array]
    ) -> str | None:
        names = " and ".join(map(self._case.output_name, gradients))
        direction = _joined(probe.directions.values())
        actual = _joined(gradients.values()) * direction
        allowed = _joined(itertools.starmap(error, gradients.items())) * abs(direction)
        if self._is_elementwise and len(gradients) == 1 and probe.slope.size == actual.size:
            wrong = (abs(actual - probe.slope) > probe.doubt + allowed) & np.isfinite(actual)
            at = wrong.argmax()
            expected, got = probe.slope[at] / direction[at], actual[at] / direction[at]
            place = f"{names}.flat[{at}]" if actual.size > 1 else names
        else:
            expected, got = probe.slope.sum(), actual.sum()
            wrong = abs(got - expected) > _total(probe.doubt) + _total(allowed)
            place = f"{names} along a random direction"
        message = f"{place}: finite differences give {expected:.6g}, got {got:.6g}"
        return message if wrong.any() else None

    @cached_property
    def _is_elementwise(self) -> bool:
        op = self._forward.op
        return op.formula is not None or op.along == ()

    @cached_property
    def _probes(self) -> list[_Probe]:
        forward, rng = self._forward, np.random.default_rng(0)
        present = [i for i, x in enumerate(forward.inputs) if x is not None]
        positions = [index for index in present if carries_gradient(forward.slots[index])]
        if len(positions) > 1 and _may_tie(self._case):
            return []  # where several kinks meet, no slope need lie between the two sides
        movable = {output: at for output, at in enumerate(positions) if at in forward.floats}
        alone = [{output: at} for output, at in movable.items()]
        together = self._case.size > _MOST_TO_MOVE_ALONE and not self._is_elementwise
        try:
            probes = [self._probe(each, rng) for each in ([movable] if together else alone)]
        except OUTSIDE_THE_DOMAIN:
            return []
        return [each for each in probes if self._is_elementwise or np.isfinite(each.doubt).all()]

    def _probe(self, positions: dict[int, int], rng: np.random.Generator) -> _Probe:
        inputs = self._forward.inputs
        steps = {at: _step_from(inputs[at], rng) for at in positions.values()}
        before, after = self._either_side(steps, 1)
        # Each term has two one-sided slopes, and at a kink anything between them is right.
        left, right = (self._centre - before) / _STEP, (after - self._centre) / _STEP
        doubt = abs(right - left) / 2 + self._noise
        sizes = abs(self._centre) + (min(1, abs(self._centre).max()) or 1)
        is_jump = np.maximum(abs(left), abs(right)) * math.sqrt(_STEP) > sizes
        directions = {output: steps[at] / _STEP for output, at in positions.items()}
        return _Probe(directions, (left + right) / 2, np.where(is_jump, np.inf, doubt), steps)

    def _confirmed(self, probe: _Probe) -> _Probe:
        """Without the terms that a step cannot resolve, as when it spans many teeth of x % y.

        Both sides then agree on a false slope. But the term moves by much of its own size, and a
        shorter step finds another slope.
        """
        try:
            before, after = self._either_side(probe.steps, _SHORTER)
        except OUTSIDE_THE_DOMAIN:
            return probe
        slope = (after - before) / (2 * _SHORTER * _STEP)
        steepest = np.maximum(abs(slope), abs(probe.slope))
        # In a sum, one term of mere rounding noise must not excuse all the others.
        noise = 0 if self._is_elementwise else self._noise / _SHORTER
        differs = abs(slope - probe.slope) > _STEP * steepest + noise
        moves_far = steepest * math.sqrt(_STEP) > abs(self._centre)
        return probe._replace(doubt=np.where(differs & moves_far, np.inf, probe.doubt))

    def _either_side(self, steps: dict[int, Array], share: float) -> Iterator[Array]:
        inputs = self._forward.inputs
        for way in (-share, share):
            yield self._terms({at: np.asarray(inputs[at] + way * x) for at, x in steps.items()})

    @cached_property
    def _noise(self) -> Array:
        largest = max(float(abs(x).max()) for x in self._forward.floats.values())
        weights = np.concatenate([abs(g).ravel() for g in self._upstream.values()])
        sizes = abs(self._centre) + weights * max(1, largest)
        return 16 * precision_of(FLOAT64).eps / _STEP * sizes

    @cached_property
    def _centre(self) -> Array:
        return self._terms({})

    def _terms(self, moved: dict[int, Array]) -> Array:
        found = self._reference.evaluator.evaluate(self._forward, moved)
        self.is_independent &= found.is_independent
        terms = [np.ravel(g * found.outputs[at]) for at, g in self._upstream.items()]
        return np.concatenate(terms).astype(FLOAT64, copy=False)


def _is_generic(case: Case) -> bool:
    """Whether it is in float64, with no whole or equal numbers, where slopes have kinks."""
    if any(x.dtype != FLOAT64 for x in (*case.floats.values(), *case.outputs)):
        return False
    values = _joined(case.floats.values())
    is_spread = 0 < np.unique(values).size == values.size and (abs(values) < 8).all()
    return bool(is_spread and (abs(values - values.round()) > 1e-3).all())


def _step_from(x: Array, rng: np.random.Generator) -> Array:
    """Taken from x and back, so that the step is one that float64 makes exactly."""
    random = rng.uniform(-1, 1, x.shape)
    sizes = np.where(x == 0, 1, np.minimum(abs(x), 1))
    return (x + _STEP * sizes * (random + np.copysign(0.5, random))) - x


def _joined(arrays: Iterable[Array]) -> Array:
    return np.concatenate(list(map(np.ravel, arrays)))


def _total(errors: Array) -> float:
    """How large the sum of these can be, when their signs are random."""
    return min(float(np.sum(errors)), _SIGMAS * math.sqrt(np.sum(np.square(errors))))


def _suits_differences(case: Case) -> bool:
    most = _MOST_IN_A_FORMULA if case.op.formula else math.inf
    if case.op.formula and any(x.itemsize < 4 for x in case.floats.values()):
        return False
    sizes = (abs(x.astype(FLOAT64)) for x in case.floats.values())
    has_floats = any(index < case.forward_count for index in case.floats)
    return has_floats and all(0 < x.size <= most and _is_moderate(x) for x in sizes)


def _is_moderate(sizes: Array) -> bool:
    return bool(((sizes == 0) | (sizes >= _SMALLEST_VALUE) & (sizes <= _LARGEST_VALUE)).all())


def _may_tie(case: Case) -> bool:
    """Whether an input is 0, or shares a value with another, where that can be a kink."""
    if not (case.op.formula or case.op.along == () or case.is_coarse):
        return False
    values = np.concatenate([[0], *map(np.unique, case.operands)])
    return np.unique(values).size < values.size
