"""`gradients`, which adds a backward pass to a graph."""

import itertools
from collections.abc import Iterable, Sequence

import attrs

from opsreg.core.draws import PLACE, keyed
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.gradient import gradient_after
from opsreg.core.opdef import OpDef, as_names
from opsreg.graph.autodiff import control  # noqa: F401  (it registers its gradient rules)
from opsreg.graph.autodiff.reverse import may_be_float, pull_back
from opsreg.graph.definitions.tracing import node_draws
from opsreg.graph.draft import Value, redrafted
from opsreg.graph.ir import Graph, Key, Node, describe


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
