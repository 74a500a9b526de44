"""A `Diff` in the words that the terminal and the page share."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opsreg.conformance.divergence.results import Diff, Divergence, Drift

MOST_OUTPUTS = 10


class Section(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def share(error: float) -> str:
    """A relative error, as a percentage where that is readable."""
    return f"{100 * error:.3g}%" if 1e-4 <= error < 9 else f"{error:.2g}"


def drift_sections(result: Diff) -> Iterator[Section]:
    outputs, title = result.outputs, "End to end"
    if len(outputs) > MOST_OUTPUTS:
        title += f", the worst {MOST_OUTPUTS} of {len(outputs)} outputs"
        outputs = tuple(sorted(outputs, key=lambda each: -each.error)[:MOST_OUTPUTS])
    if outputs:
        rows = [(each.value, drift_error(each), f"{each.largest:.3g}") for each in outputs]
        yield Section(title, ("Output", "Relative error", "Largest difference"), rows)
    columns = ("Value", "Op", "Error of its inputs", "Its own")
    if result.first:
        yield Section("Where the error first exceeds rounding", columns, [_row(result.first)])
    if result.amplifiers:
        yield Section("Where it grows most", columns, list(map(_row, result.amplifiers)))


def drift_error(drift: Drift) -> str:
    return drift.note or share(drift.error)


def _row(drift: Drift) -> tuple[str, ...]:
    return drift.value, drift.op, share(drift.incoming), drift_error(drift)


def divergence_lines(divergence: Divergence) -> Iterator[str]:
    yield f"{divergence.node} ({divergence.op}) diverges, from the same inputs on both sides"
    yield divergence.message
    if divergence.relative_error < math.inf:
        yield f"the relative error of its whole result is {share(divergence.relative_error)}"
    errors = ", ".join(f"{side} is off by {error:.3g}" for side, error in divergence.errors.items())
    nearer = f"{divergence.nearer or 'neither'} is nearer the float64 result: {errors}"
    yield nearer if errors else "there is no float64 result to judge by"


def conclusions(result: Diff) -> Iterator[str]:
    """The last of these sentences is the verdict."""
    if result.random_inputs and result.first:
        names = ", ".join(result.random_inputs)
        yield f"These inputs were random, and real ones may drift otherwise: {names}"
    if result.amplifiers and not result.divergences and not result.of_two_models:
        yield "No compared node is wrong: the model amplifies differences in rounding"
    parts = [f"{result.compared} compared"]
    if not result.of_two_models:
        parts.append(f"{len(result.divergences)} diverging")
    parts.append(f"{len(result.skipped)} skipped")
    verdict = f"{' against '.join(result.sides)}: {', '.join(parts)}"
    if not result.compared:
        verdict += ". Nothing was compared, so this is no pass"
    elif result.outputs:
        verdict += f". End-to-end error {share(max(each.error for each in result.outputs))}"
        if result.tolerance is not None:
            side = "beyond" if result.beyond_tolerance else "within"
            verdict += f", {side} the tolerance of {share(result.tolerance)}"
    yield verdict
