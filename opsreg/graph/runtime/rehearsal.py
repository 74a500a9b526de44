"""With an empty cache, finds the kernels that a run will need, so that they compile together."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opsreg.core.registry import Registry
from opsreg.core.services import service
from opsreg.graph.runtime.steps import Step
from opsreg.graph.runtime.stretches import is_own

FEWEST_STEPS = 8


def compiling_ahead(
    steps: Sequence[Step], values: dict[Any, Any], specs: Mapping[str, Any], registry: Registry
) -> Iterator[Step]:
    """The steps. After one that had to compile, the later ones are rehearsed on placeholders."""
    rehearsal, seen, rehearsed = service("Rehearsal")(), set[int](), dict[Any, Any]()
    known = ChainMap(values, rehearsed)

    def kernels(start: int) -> Iterator[Any]:
        for at, step in enumerate(steps[start:], start):
            if at in seen or not all(map(known.__contains__, step.node.inputs)):
                continue
            seen.add(at)
            results = None
            if is_own(step.node.op, registry):
                results = rehearsal.results(step.launch, step.gather(known))
                yield from rehearsal.kernels
            if results is None:  # a wrong guess of a layout only compiles a kernel in vain
                results = [rehearsal.guess(specs.get(name)) for name in step.outputs]
            made = zip(step.outputs, results, strict=True)
            rehearsed.update((name, y) for name, y in made if y is not None)
            for name in step.last_uses:
                rehearsed.pop(name, None)

    for position, step in enumerate(steps):
        yield step
        if rehearsal.has_missed() and len(steps) - position > FEWEST_STEPS:
            rehearsal.compile(kernels(position + 1))
            rehearsed.clear()  # a placeholder may stand on a real array, which must be freed
