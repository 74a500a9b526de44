"""Opens definitions up, so that their steps can fuse with each other and with their neighbours."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import attrs

from opsreg.core.attributes import ExactKey
from opsreg.core.dtypes import Array
from opsreg.core.errors import Undecided
from opsreg.core.gradient import only
from opsreg.core.opdef import OpDef
from opsreg.core.registry import GLOBAL, Registry, has_added_kernels
from opsreg.core.spec import TensorSpec
from opsreg.graph.definitions.open_checks import checks_are_done
from opsreg.graph.definitions.tape import Trace
from opsreg.graph.definitions.tracing import trace_of
from opsreg.graph.draft import Draft, Inline
from opsreg.graph.ir import ABSENT, Graph, Node
from opsreg.graph.passes.equivalents import equivalent
from opsreg.graph.runtime.context import Runtime
from opsreg.graph.runtime.placement import reads_only_shapes


def inliner(runtime: Runtime) -> Inline | None:
    """Unfused, a definition's steps would be slower than its own kernel, and round differently."""
    if "fuse_formulas" not in runtime.passes:
        return None

    def graph_of(node: Node, draft: Draft) -> Graph | None:
        trace = opened(node, draft, folds="fold_constants" in runtime.passes)
        return trace and with_wanted_gradients(trace.graph, draft.registry)

    return graph_of


def with_wanted_gradients(graph: Graph, registry: Registry | None) -> Graph:
    """A gradient op gives only the results that are read, even if it cannot be opened up yet."""
    read = {name for node in graph.nodes for name in node.inputs}.union(graph.outputs)

    def narrowed(node: Node) -> Node:
        op, wanted = node.op, tuple(name in read for name in node.outputs)
        if all(wanted) or not (any(wanted) and isinstance(op, OpDef) and op.upstream):
            return node
        if not op.runs_as_definition or has_added_kernels(registry or GLOBAL, op):
            return node
        outputs = tuple(compress(node.outputs, wanted))
        return attrs.evolve(node, op=only(op, wanted), outputs=outputs)

    return attrs.evolve(graph, nodes=tuple(map(narrowed, graph.nodes)), registry=registry)


def opened(node: Node, draft: Any, *, folds: bool) -> Trace | None:
    """The steps of a definition's node in a draft or a graph.

    None if it or its checks need an open size. It then runs as its own kernel, which knows that.
    """
    if not isinstance(node.op, OpDef):
        return None
    if not all(isinstance(draft.specs[name], TensorSpec) for name in node.inputs if name):
        return None
    op = (equivalent(node, draft) if folds else None) or node.op
    if not op.runs_as_definition or has_added_kernels(draft.registry or GLOBAL, node.op):
        return None
    specs: list[Any] = []
    for part, name in zip(op.input_slots(len(node.inputs)), node.inputs, strict=True):
        spec: Any = None if name == ABSENT else draft.specs[name]
        if spec and part.host:
            spec = attrs.evolve(spec, value=draft.constants.get(name, spec.value))
            if spec.value is None:
                return None
        specs.append(spec)
    call = op, tuple(specs), ExactKey(node.attributes.items())
    try:
        trace = trace_of(*call) if checks_are_done(*call) else None
    except Undecided:
        return None
    return None if trace and any(reads_only_shapes(x.op) for x in trace.graph.nodes) else trace


class Flattened:
    """Traces in one graph, with the definitions that they call opened up for their known sizes."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.nodes: list[Node] = []
        self.specs: dict[str, Any] = {}
        self.constants: dict[str, Array] = {}
        self.variables: set[str] = set()

    def add(self, trace: Trace, prefix: str, inputs: Sequence[str]) -> list[str]:
        """Gives the names of its outputs. Those of its own values start with `prefix`."""
        graph = with_wanted_gradients(trace.graph, self.registry)
        names = {name: prefix + name for name in graph.specs}
        names.update({name: inputs[int(name)] for name in graph.inputs})
        self.specs.update({names[name]: spec for name, spec in graph.specs.items()})
        self.constants.update({names[name]: x for name, x in graph.constants.items()})
        self.variables.update(names[name] for name in trace.variables)
        for own in graph.nodes:
            node = own.rewired(names)
            if inner := opened(own, graph, folds=True):
                results = self.add(inner, f"{node.outputs[0]}/", node.inputs)
                names.update(zip(own.outputs, results, strict=True))
            else:
                self.nodes.append(node)
        return [names[name] for name in graph.outputs]

    def graph(self, inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
        return Graph(
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            nodes=tuple(self.nodes),
            specs=self.specs,
            constants=self.constants,
            registry=self.registry,
        )
