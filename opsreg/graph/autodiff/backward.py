"""`gradients`, which adds a backward pass to a graph."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import attrs

from opsreg.core.draws import PLACE, keyed
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.gradient import gradient_after
from opsreg.core.opdef import OpDef, as_names
from opsreg.graph.autodiff.reverse import construct_gradients, may_be_float, pull_back, pull_through
from opsreg.graph.constructs.deferred import Deferred
from opsreg.graph.definitions.tracing import node_draws
from opsreg.graph.draft import Draft, Value, redrafted
from opsreg.graph.ir import Graph, Node, Spec, describe
from opsreg.graph.keys import Key


def gradients(graph: Graph, of: str, wrt: Iterable[str]) -> Graph:
    """The graph with more outputs: `NAME.grad`, the gradient of the sum of `of`, for each of `wrt`.

    Any values will do. A constant among `wrt` becomes an input that defaults to it. A name
    that is taken, as in a graph that has gradients already, gets another `.grad`.
    """
    wrt = tuple(dict.fromkeys(as_names(wrt)))
    graph.require([of, *wrt])
    for name in (of, *wrt):
        if not may_be_float(graph.specs[name]):
            raise Mismatch(name, "floats to differentiate", describe(graph.specs[name]))
        if name in graph.pinned:
            raise OpError(f"no gradient for {name!r}: its contents decided the graph's structure")
    draft = redrafted(_with_keys(_with_inputs(graph, wrt)))
    forward = list(draft.nodes)
    seed = draft.op("ones_like", Value(draft, of))
    results = pull_back(draft, forward, [(of, seed)], wrt)
    names: list[str] = []
    for name in wrt:
        longer = (name + ".grad" * times for times in itertools.count(1))
        names.append(next(each for each in longer if each not in graph.specs and each not in names))
    draft.name(results, names, draft.mark())
    return draft.graph([*graph.outputs, *names])


def _with_inputs(graph: Graph, names: Sequence[str]) -> Graph:
    lifted = {name: graph.constants[name] for name in names if name in graph.constants}
    return attrs.evolve(
        graph,
        inputs=(*graph.inputs, *lifted),
        defaults={**graph.defaults, **lifted},
        constants={name: x for name, x in graph.constants.items() if name not in lifted},
    )


def _with_keys(graph: Graph) -> Graph:
    """A random op whose gradient must draw its numbers again gets a key, which both will read."""
    nodes = []
    for node in graph.nodes:
        op = node.op
        redraws = isinstance(op, OpDef) and op.gradient and not gradient_after(op)[1]
        if isinstance(op, OpDef) and redraws and op.unkeyed is None and node_draws(node, graph):
            key, attributes = f"{node.outputs[0]}.key", {**node.attributes, PLACE.name: ()}
            nodes.append(Node(Key(), (), (key,), {}, node.name))
            nodes.append(Node(keyed(op), (key, *node.inputs), node.outputs, attributes, node.name))
        else:
            nodes.append(node)
    return attrs.evolve(graph, nodes=tuple(nodes))


@construct_gradients.register
def _of_deferred(op: Deferred, draft: Draft, inputs: Any, wanted: Any, upstream: Any) -> Any:
    gradient = DeferredGradient(op, len(inputs), tuple(wanted), tuple(upstream))
    return draft.construct(gradient, [*inputs, *upstream.values()], len(wanted))


@attrs.frozen(eq=False)
class DeferredGradient(Deferred):
    """The gradient of a deferred node, which waits for as much to be known as that node does."""

    forward: Deferred
    arity: int
    wanted: tuple[int, ...]
    """The positions of the inputs to give gradients for."""
    used: tuple[int, ...]
    """Those of the outputs whose upstream gradients follow the inputs."""

    @property
    def name(self) -> str:
        return f"{self.forward.name}_bp"

    def infer(self, specs: Sequence[Spec]) -> Sequence[Spec]:
        return [specs[position] for position in self.wanted]

    def build(self, draft: Draft, inputs: Sequence[Value | None]) -> Sequence[Value]:
        own, upstream = inputs[: self.arity], zip(self.used, inputs[self.arity :], strict=True)
        build = partial(self.forward.build, draft)
        return pull_through(draft, build, own, self.wanted, dict(upstream))
