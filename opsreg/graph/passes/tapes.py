"""Hands a recurrent layer's gates and states to its gradient, which would compute them again."""

from typing import Any

import attrs

from opsreg.core.attributes import ExactKey
from opsreg.core.registry import BUILTINS, GLOBAL, has_added_kernels, lookup
from opsreg.core.spec import TensorSpec
from opsreg.graph.ir import Graph, Node
from opsreg.graph.runtime.context import Runtime

LAYERS = ("rnn", "gru", "lstm")


def share_tapes(graph: Graph, runtime: Runtime | None) -> Graph:
    """`lstm` and `lstm_bp` on the same inputs become `_lstm` and `_lstm_bp`, joined by a tape."""
    nodes, names = list(graph.nodes), [*LAYERS, *(f"{name}_bp" for name in LAYERS)]
    specs: dict[str, Any] = dict(graph.specs)
    layers: dict[Any, int] = {}
    for at, node in enumerate(graph.nodes):
        op: Any = node.op
        if not node.calls(*names) or has_added_kernels(graph.registry or GLOBAL, op):
            continue
        count = len(op.inputs) - op.upstream
        inputs, upstream = node.inputs[:count], node.inputs[count:]
        call = op.gradient_of or op.name, inputs, ExactKey(node.attributes.items())
        if not upstream and all(isinstance(specs.get(x), TensorSpec) for x in inputs if x):
            layers[call] = at
        elif upstream and call in layers:
            layer = graph.nodes[layers[call]]
            tape = f"{layer.outputs[0]}/tape"
            nodes[layers[call]] = _taped(layer, outputs=(*layer.outputs, tape))
            taping: Any = nodes[layers[call]].op
            arguments = taping.by_input_name([specs[x] if x else None for x in inputs])
            specs[tape] = taping.infer({**arguments, **layer.attributes})[-1]
            nodes[at] = _taped(node, inputs=(*inputs, tape, *upstream))
    return attrs.evolve(graph, nodes=tuple(nodes), specs=specs) if layers else graph


def _taped(node: Node, **edges: Any) -> Node:
    return attrs.evolve(node, op=lookup(BUILTINS, f"_{node.op.name}"), **edges)
