"""Replaces each stretch of steps that only launch jobs and take views with one native call."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from opsreg.core.caches import Opaque
from opsreg.core.draws import may_draw
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, Registry, has_added_kernels
from opsreg.core.services import service
from opsreg.graph.fused import Joined
from opsreg.graph.ir import Identity
from opsreg.graph.runtime.steps import Step, gatherer, run_steps

MOST_LAYOUTS = 4
"""Steps are recorded for so many layouts of their inputs, and run in Python for any others."""

Shortcut: TypeAlias = Callable[[Sequence[Any]], Sequence[Any] | None]
"""Takes a graph's feeds and gives its outputs, or None if the run must go the usual way."""


class Recording:
    """Follows steps on placeholders that stand for some `values`."""

    def __init__(
        self, constants: dict[Any, Any], values: Mapping[Any, Any], registry: Registry | None
    ) -> None:
        self.constants, self._values, self.registry = constants, values, registry or GLOBAL
        self.recorder = service("Recorder")()
        self.inputs: dict[str, Any] = {}
        self.made: dict[str, Any] = {}
        """What the steps so far have made, and later ones need."""
        self.known = ChainMap(self.made, self.inputs, constants)

    def follow(self, steps: Sequence[Step]) -> int:
        """Gives how many of the first steps it could record."""
        return next((n for n, step in enumerate(steps) if not self._add(step)), len(steps))

    def _add(self, step: Step) -> bool:
        if not is_own(step.node.op, self.registry):
            return False
        names = [name for name in step.node.inputs if name not in self.known]
        inputs = {name: self.recorder.input(self._values[name]) for name in names}
        if any(x is None for x in inputs.values()):
            return False
        operands = [*map(self.known.new_child(inputs).get, step.node.inputs)]
        if (results := self.recorder.attempt(step.launch, operands, None)) is None:
            return False
        self.inputs |= inputs
        self.made.update(zip(step.outputs, results, strict=True))
        for name in step.last_uses:
            self.made.pop(name, None)
        return True

    def program(self) -> Any:
        return self.recorder.program([*self.inputs.values()], [*self.made.values()])


def is_own(op: Any, registry: Registry) -> bool:
    """Whether only opsreg's code runs it, to no other effect than its results."""
    if not isinstance(op, OpDef):
        return isinstance(op, Identity)
    members = op.members if isinstance(op, Joined) else ()
    is_plain = not (may_draw(op) or has_added_kernels(registry, op))
    return is_plain and all(is_own(member.op, registry) for member in members)


class Stretch(Opaque):
    """Steps with a program for each layout. If none will do, Python runs them, or raises."""

    def __init__(self, steps: Sequence[Step], first: Recording) -> None:
        self._steps, self._constants, self._registry = steps, first.constants, first.registry
        self._inputs, self._outputs = tuple(first.inputs), tuple(first.made)
        self.programs = [first.program()]
        self._recordings = 1

    def step(self) -> Step:
        freed = [name for each in self._steps for name in each.last_uses if name in self._inputs]
        return Step(None, self, gatherer(self._inputs), self._outputs, freed)

    def shortcut(self, inputs: Sequence[str], outputs: Sequence[str]) -> Shortcut | None:
        """For a graph that is this stretch alone, if its results need no further care."""
        program = self.programs[0]
        if not program.stands_alone or sorted(outputs) != sorted(self._outputs):
            return None
        gather = gatherer([inputs.index(name) for name in self._inputs])
        arrange = gatherer([self._outputs.index(name) for name in outputs])
        return lambda feeds: (results := program.run(gather(feeds))) and arrange(results)

    def __call__(self, inputs: Sequence[Any], outs: Any) -> Any:
        for program in self.programs:
            if (results := program.run(inputs)) is not None:
                return results
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        if self._recordings < MOST_LAYOUTS and not any(each.fits(inputs) for each in self.programs):
            self._recordings += 1
            recording = Recording(self._constants, values, self._registry)
            if recording.follow(self._steps) == len(self._steps):
                self.programs = [recording.program(), *self.programs]
        run_steps(self._steps, values)
        return [values[name] for name in self._outputs]


def in_stretches(
    steps: Sequence[Step], constants: dict[Any, Any], values: Any, registry: Registry | None
) -> Iterator[Step]:
    """Each step must have run on `values` before the next is asked for, which needs its strides."""
    position = 0
    while position < len(steps):
        recording = Recording(constants, values, registry)
        count = recording.follow(steps[position:])
        taken = steps[position : position + max(count, 1)]
        stretch = Stretch(taken, recording) if count else None
        del recording  # which would keep the inputs alive
        # Views alone are taken sooner than a program is called.
        yield from [stretch.step()] if stretch and stretch.programs[0].job_count else taken
        position += len(taken)
