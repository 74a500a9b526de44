"""Computes once what several nodes compute alike."""

from collections.abc import Sequence
from typing import Any

import attrs

from opsreg.core.any_size import applied, pinned
from opsreg.core.attributes import ExactKey
from opsreg.core.draws import may_draw
from opsreg.core.dtypes import Array
from opsreg.core.opdef import OpDef
from opsreg.graph.ir import Graph, Identity
from opsreg.graph.runtime.context import Runtime, constant_key


def remove_duplicates(graph: Graph, runtime: Runtime | None) -> Graph:
    """Merges equal small constants and equal calls, and sees through second names."""
    firsts = applied(_first_equal, [*graph.constants], [*graph.constants.values()], guard=True)
    same = dict(zip(graph.constants, firsts, strict=True))
    first: dict[Any, Any] = {}
    nodes = []
    for original in graph.nodes:
        node = original.rewired(same)
        outputs = node.inputs if isinstance(node.op, Identity) else node.outputs
        if isinstance(node.op, OpDef) and not may_draw(node.op):
            key = node.op, node.inputs, ExactKey(pinned([*node.attributes.values()]))
            outputs = first.setdefault(key, outputs)
        if outputs is node.outputs:
            nodes.append(node)
        else:
            same.update(zip(node.outputs, outputs, strict=True))
    kept = tuple(same.get(name, name) for name in graph.outputs)
    return attrs.evolve(graph, nodes=tuple(nodes), outputs=kept)


def _first_equal(names: Sequence[str], constants: Sequence[Array]) -> list[str]:
    first: dict[Any, str] = {}
    return [*map(first.setdefault, map(constant_key, constants), names)]
