"""Makes a Scan of a Python function, which is called once.

The function adds its nodes to the draft itself, so it can use any value from around it. Those
nodes that differ from step to step then move into the body, and the others run once before it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import attrs

from opsreg.core.opdef import OpDef
from opsreg.graph.constructs.bodies import Body, step_spec
from opsreg.graph.constructs.control import Scan
from opsreg.graph.definitions.tracing import node_draws
from opsreg.graph.draft import Draft, Mark, Value
from opsreg.graph.ir import Construct, Graph, Identity, Node, Spec
from opsreg.graph.runtime.placement import data_inputs


class Along(NamedTuple):
    """A value, and how the steps lie in the array that is scanned or stacked."""

    value: Value
    axis: int = 0
    backwards: int = 0


Step: TypeAlias = Callable[[list[Value], list[Value]], tuple[list[Value], list[Along]]]
"""From the state and a slice of each scanned array, to the next state and what is stacked."""


@attrs.frozen
class StepInput(Construct):
    """Stands for the state, or with an axis for a slice, until the body is made."""

    axis: int | None = None

    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        return specs if self.axis is None else [step_spec(specs[0], self.axis)]


def scanned(draft: Draft, step: Step, state: Sequence[Value], xs: Sequence[Along]) -> list[Any]:
    """Add the Scan, and give the last state and then the stacked values."""
    with draft.all_or_nothing() as mark:
        draft.key = None  # under one key, every step would draw the same numbers
        sources = [*((x, None) for x in state), *((x.value, x.axis) for x in xs)]
        own = [draft.construct(StepInput(axis), [x])[0].name for x, axis in sources]
        values: list[Any] = list(map(draft.value, own))
        carried, ys = step(values[: len(state)], values[len(state) :])
    outputs = [value.name for value in (*carried, *(y.value for y in ys))]
    body = _moved_into_a_body(draft, mark, own, outputs)
    scan = Scan(
        body,
        tuple(x.axis for x in xs),
        tuple(x.backwards for x in xs),
        tuple(y.axis for y in ys),
        tuple(y.backwards for y in ys),
    )
    inputs = (*(x.name for x, _ in sources), *body.graph.inputs[len(own) :])
    return [draft.value(y.name) for y in draft.append(scan, inputs, len(outputs), {})]


def is_pure(node: Node, graph: Graph | Draft) -> bool:
    return isinstance(node.op, OpDef | Identity) and not node_draws(node, graph)


def _moved_into_a_body(draft: Draft, mark: Mark, own: list[str], outputs: list[str]) -> Body:
    varying = set(own)
    inside: list[Node] = []
    outside: list[Node] = []
    for node in draft.nodes[mark.nodes + len(own) :]:
        if is_pure(node, draft) and varying.isdisjoint(node.inputs):
            outside.append(node)
        else:
            inside.append(node)
            varying.update(node.outputs)
    graph = attrs.evolve(draft.graph(outputs), nodes=tuple(inside), defaults={})
    # Shapes and axes go with the nodes that read them. Weights stay where gradients find them.
    data = data_inputs(graph)
    constants = {name: x for name, x in graph.constants.items() if name not in data}
    around = tuple(name for name in graph.specs if name not in varying)
    graph = attrs.evolve(graph, inputs=around, constants=constants).between(own, outputs)
    draft.pinned.update(graph.constants)
    draft.nodes[mark.nodes :] = outside
    for name in varying:
        del draft.specs[name]
    return Body.of(graph, len(graph.inputs) - len(own))
