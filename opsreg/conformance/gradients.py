"""Compares a gradient op with finite differences of its forward op."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from opsreg.conformance.cases.case import Case
from opsreg.conformance.references.comparison import Finding
from opsreg.conformance.references.precision import coarsest, precision_of
from opsreg.conformance.references.reference import Reference, run_reference, widened
from opsreg.core.dtypes import FLOAT64, Array
from opsreg.core.errors import OpError
from opsreg.core.gradient import differentiable_inputs
from opsreg.core.registry import Registry, lookup

_STEP = 1e-6
_DIRECTIONS = 2
_MOST_ELEMENTS = 4096
_LARGEST_VALUE = 64
_SMALLEST_VALUE = 2.0**-60
"""Apart from 0. Below this a square underflows in float32, and a step may underflow too."""


class _Probe(NamedTuple):
    """Along `direction`, the slope of sum(g * forward) is from `low` to `high`."""

    output: int
    direction: Array
    low: float
    high: float
    size: float
    """What the slope would be with no cancellation, for an input of ordinary influence."""


class FiniteDifferences:
    def __init__(self, case: Case, forward: Case, registry: Registry) -> None:
        self._case = case
        self._forward = forward
        self._registry = registry
        self._upstream = {at: g.astype(FLOAT64) for at, g in case.upstream.items()}

    @staticmethod
    @lru_cache(maxsize=1)
    def of(reference: Reference) -> "FiniteDifferences | None":
        """None unless the case is one on which differences say something."""
        case = reference.case
        if not case.op.gradient_of or not _suits_differences(case):
            return None
        forward = widened(case.forward(lookup(reference.registry, case.op.gradient_of)))
        if forward is None or forward.reads_out:
            return None
        if any(forward.outputs[at].dtype != FLOAT64 for at in case.upstream):
            return None
        differences = FiniteDifferences(case, forward, reference.registry)
        return differences if differences._probes else None

    def compare(self, gradients: Sequence[Array]) -> Iterator[Finding]:
        for probe in self._probes:
            terms = gradients[probe.output].astype(FLOAT64) * probe.direction
            eps = coarsest(*(x.dtype for x in self._case.floats.values())).eps
            tolerance = max(_STEP, eps ** (2 / 3)) * (abs(terms).sum() + probe.size)
            slope = float(terms.sum())
            if math.isinf(slope) or not probe.low - tolerance <= slope <= probe.high + tolerance:
                yield Finding("gradient", self._describe(probe, slope))
                return

    def _describe(self, probe: _Probe, slope: float) -> str:
        name, direction = self._case.output_name(probe.output), probe.direction
        unit = direction.item() if direction.size == 1 else 1
        low, high = (f"{end:.6g}" for end in sorted([probe.low / unit, probe.high / unit]))
        along = "" if direction.size == 1 else " along a random direction"
        expected = low if low == high else f"between {low} and {high}"
        return f"{name}{along}: finite differences give {expected}, got {slope / unit:.6g}"

    @cached_property
    def _probes(self) -> list[_Probe]:
        forward, rng = self._forward, np.random.default_rng(0)
        wanted = differentiable_inputs(forward.op)
        present = [i for i, x in enumerate(forward.inputs) if x is not None]
        positions = [index for index in present if forward.slots[index] in wanted]
        if len(positions) > 1 and _may_tie(self._case):
            return []  # where several kinks meet, no slope need lie between the two sides
        try:
            probes = [
                self._probe(output, position, rng)
                for output, position in enumerate(positions)
                if position in forward.floats
                for _ in range(_DIRECTIONS)
            ]
        except OpError:  # a step left the op's domain
            return []
        return [probe for probe in probes if math.isfinite(probe.high - probe.low)]

    def _probe(self, output: int, position: int, rng: np.random.Generator) -> _Probe:
        x = self._forward.inputs[position]
        direction = np.asarray(rng.standard_normal(x.shape) * np.where(x == 0, 1, abs(x)))
        before, after = (
            self._terms(self._forward.with_inputs({position: np.asarray(x + step * direction)}))
            for step in (-_STEP, _STEP)
        )
        # Each term has two one-sided slopes, and at a kink anything between them is right.
        slopes = np.stack([self._centre - before, after - self._centre]) / _STEP
        upstream = sum(float(abs(g).sum()) for g in self._upstream.values())
        noise = 16 * precision_of(FLOAT64).eps / _STEP * (abs(self._centre).sum() + upstream)
        if (abs(slopes) * math.sqrt(_STEP) > abs(self._centre) + 1).any():
            noise = math.inf  # a jump, which has no slope
        size = float(abs(direction).sum())
        low, high = slopes.min(axis=0).sum() - noise, slopes.max(axis=0).sum() + noise
        return _Probe(output, direction, float(low), float(high), size)

    @cached_property
    def _centre(self) -> Array:
        return self._terms(self._forward)

    def _terms(self, forward: Case) -> Array:
        results = run_reference(forward, self._registry)
        return np.concatenate([np.ravel(g * results[at]) for at, g in self._upstream.items()])


def _suits_differences(case: Case) -> bool:
    return bool(case.floats) and all(
        x.itemsize >= 4 and 0 < x.size <= _MOST_ELEMENTS and _is_moderate(abs(x))
        for x in case.floats.values()
    )


def _is_moderate(sizes: Array) -> bool:
    return bool(((sizes == 0) | (sizes >= _SMALLEST_VALUE) & (sizes <= _LARGEST_VALUE)).all())


def _may_tie(case: Case) -> bool:
    """Whether an input is 0, or shares a value with another."""
    values = np.concatenate([[0], *map(np.unique, case.operands)])
    return np.unique(values).size < values.size
