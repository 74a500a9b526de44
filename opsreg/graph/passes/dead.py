"""Drops what no output depends on."""

from opsreg.graph.ir import Graph
from opsreg.graph.runtime.context import Runtime


def remove_dead_nodes(graph: Graph, runtime: Runtime) -> Graph:
    return graph.between(graph.inputs, graph.outputs)
