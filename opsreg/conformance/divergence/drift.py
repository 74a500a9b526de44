"""Lets each side run on from its own results, and follows the error along the graph."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs

from opsreg.conformance.divergence.distance import Distance, distance, incomparable, without_masked
from opsreg.conformance.divergence.judging import ROUNDINGS, form_of
from opsreg.conformance.divergence.parts import Values, is_random
from opsreg.conformance.divergence.results import Drift
from opsreg.conformance.divergence.steps import RunStep, Step, walk

LEAST_GROWTH = 2
MOST_AMPLIFIERS = 5


@attrs.frozen
class Side:
    steps: Sequence[Step]
    feeds: Values
    run: RunStep

    @property
    def names(self) -> set[str]:
        return {name for step in self.steps for name in step.plain.outputs}

    def values(self, draws: dict[tuple[str, ...], Any]) -> Iterator[tuple[str, Any]]:
        """Both sides get the same results from a random node, or all later values would differ."""

        def run(step: Step, values: Values) -> Sequence[Any] | None:
            results = self.run(step, values)
            if results is None or not is_random(step.plain):
                return results
            drawn = draws.setdefault(step.plain.outputs, results)
            return drawn if form_of(list(drawn)) == form_of(list(results)) else results

        return walk(self.steps, self.feeds, run)


def follow(ours: Side, theirs: Side, outputs: Sequence[str]) -> dict[str, Any]:
    """The fields of a `Diff` that say how the values drift. Values are matched by name."""
    distances = _distances(ours, theirs, outputs)
    for name in (ours.names & theirs.names & set(outputs)) - distances.keys():
        distances[name] = incomparable("a node before it failed")
    drift = {each.value: each for each in _along(ours.steps, distances)}
    lasting = _lasting(ours.steps, distances, outputs)
    rounding = {name: ROUNDINGS * min(each.epsilons) for name, each in distances.items()}
    off = [name for name, each in drift.items() if each.error > rounding[name]]
    felt = [name for name in off if lasting.get(name, 0) > rounding[name]]
    # To round a value to float16 is not to amplify its error.
    growth = {n: lasting[n] / max(drift[n].incoming, *distances[n].epsilons) for n in felt}
    grown = [name for name, factor in growth.items() if factor >= LEAST_GROWTH]
    worst = set(sorted(grown, key=growth.__getitem__, reverse=True)[:MOST_AMPLIFIERS])
    return {
        "drift": tuple(drift.values()),
        "outputs": tuple(drift[name] for name in outputs if name in drift),
        "first": next((drift[name] for name in felt or off), None),
        "amplifiers": tuple(drift[name] for name in grown if name in worst),
    }


def _distances(ours: Side, theirs: Side, outputs: Collection[str]) -> dict[str, Distance]:
    """The second side runs only as far as it must, so that few values wait for their match."""
    shared = ours.names & theirs.names
    draws: dict[tuple[str, ...], Any] = {}
    others = (each for each in theirs.values(draws) if each[0] in shared)
    waiting: dict[str, Any] = {}
    distances = {}
    for name, value in (each for each in ours.values(draws) if each[0] in shared):
        while name not in waiting and (other := next(others, None)):
            waiting.update([other])
        if name in waiting:
            pair = value, waiting.pop(name)
            distances[name] = distance(*(pair if name in outputs else without_masked(*pair)))
    return distances


def _along(steps: Sequence[Step], distances: Mapping[str, Distance]) -> Iterator[Drift]:
    """A value without a match is taken to be as far off as its inputs."""
    errors: dict[str, float] = {}
    for step in steps:
        incoming = max((errors.get(name, 0) for name in step.inputs), default=0.0)
        for name in step.plain.outputs:
            errors[name] = incoming
            if found := distances.get(name):
                errors[name] = found.relative
                yield Drift(
                    node=step.name,
                    op=step.op,
                    value=name,
                    error=found.relative,
                    incoming=incoming,
                    largest=found.largest,
                    note=found.note,
                )


def _lasting(
    steps: Sequence[Step], distances: Mapping[str, Distance], outputs: Sequence[str]
) -> dict[str, float]:
    """For each value, the error that is kept up all along some path from it to an output.

    A value may be far off to no effect, as a tiny term of a large sum is.
    """
    lasting = dict.fromkeys(outputs, float("inf"))
    for step in reversed(steps):
        for name in step.plain.outputs:
            if name in lasting and name in distances:
                lasting[name] = min(lasting[name], distances[name].relative)
        kept = max(lasting.get(name, 0) for name in step.plain.outputs)
        lasting.update({name: max(lasting.get(name, 0), kept) for name in step.inputs})
    return lasting
