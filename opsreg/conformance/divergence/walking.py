"""Runs a model's steps in order, keeping each value only while a later step needs it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from opsreg.conformance.divergence.parts import Values
from opsreg.conformance.divergence.steps import Step
from opsreg.core.errors import OpError

RunStep: TypeAlias = Callable[[Step, Values], Sequence[Any] | None]
"""Gives a step's results, or None if they cannot be had."""


class StepFailed(Exception):
    """Carries an error up to the code that knows which inputs were made up."""

    def __init__(self, step: Step, error: OpError) -> None:
        self.step = step
        self.error = error


def walk(steps: Sequence[Step], feeds: Values, run: RunStep) -> Iterator[tuple[str, Any]]:
    """Each value that the steps compute, with its name."""
    last_uses = {name: step for step in steps for name in step.inputs}
    values = dict(feeds)
    for step in steps:
        if not all(name in values for name in step.inputs):
            continue
        try:
            results = run(step, values)
        except OpError as error:
            raise StepFailed(step, error) from None
        if results is not None:
            values.update(zip(step.plain.outputs, results, strict=True))
            yield from zip(step.plain.outputs, results, strict=True)
        for name in (*step.inputs, *step.plain.outputs):
            if last_uses.get(name, step) is step:
                values.pop(name, None)
