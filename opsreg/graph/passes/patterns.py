"""Finds a shape of nodes in a graph, and puts other nodes in its place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from opsreg.core.spec import TensorSpec
from opsreg.graph.ir import Graph, Node

COMMUTATIVE = ("add", "multiply")


class Op:
    """A node of a built-in op, whose leading inputs match the operands. `label` names the node."""

    def __init__(self, name: str, *operands: "Pattern", label: str = "") -> None:
        self.name, self.operands, self.label = name, operands, label


Pattern: TypeAlias = Op | str | list[Op]
"""A node; a label for a value, which must be the same wherever it appears; or any of a list."""
Found: TypeAlias = Mapping[str, Any]
"""By label, a value's name or a node."""


def _matches(
    pairs: Sequence[tuple[Pattern, str]], found: Found, producers: Mapping[str, Node]
) -> Iterator[Found]:
    """Each way in which every pattern matches the value beside it."""
    if not pairs:
        yield found
        return
    (pattern, name), *rest = pairs
    if isinstance(pattern, str):
        if found.get(pattern, name) == name:
            yield from _matches(rest, {**found, pattern: name}, producers)
    elif isinstance(pattern, list):
        for option in pattern:
            yield from _matches([(option, name), *rest], found, producers)
    elif (node := producers.get(name)) and node.calls(pattern.name):
        found = {pattern.label: node, **found} if pattern.label else found
        orders = [node.inputs, node.inputs[::-1]] if pattern.name in COMMUTATIVE else [node.inputs]
        for names in orders if found.get(pattern.label, node) is node else ():
            operands = zip(pattern.operands, names, strict=False)
            yield from _matches([*operands, *rest], found, producers)


def replaced(
    graph: Graph, pattern: Pattern, replacement: Callable[[Node, Found], Node | None]
) -> Graph:
    """Each node that ends a match gives way to its replacement, if there is one.

    The match's other nodes stay until dead nodes are removed, since something else may read them.
    """
    producers = {name: node for node in graph.nodes for name in node.outputs}

    def best(node: Node) -> Node:
        matches = _matches([(pattern, node.outputs[0])], {}, producers) if node.outputs else ()
        return next(filter(None, (replacement(node, found) for found in matches)), node)

    return attrs.evolve(graph, nodes=tuple(map(best, graph.nodes)))


def scalar(graph: Graph, name: str, beside: str) -> float | None:
    """The value of a constant of one element that leaves another value's shape and dtype alone."""
    constant, spec = graph.constants.get(name), graph.specs.get(beside)
    if constant is None or not isinstance(spec, TensorSpec):
        return None
    fits = constant.size == 1 and constant.ndim <= spec.rank and constant.dtype == spec.dtype
    return float(constant.item()) if fits else None
