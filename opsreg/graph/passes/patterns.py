"""Finds a shape of nodes in a graph, and puts other nodes in its place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from opsreg.core.opdef import OpDef
from opsreg.core.registry import BUILTINS, lookup
from opsreg.core.spec import TensorSpec
from opsreg.graph.ir import Graph, Node

COMMUTATIVE = ("add", "multiply")


@attrs.frozen(init=False)
class Op:
    """A node of a built-in op, whose leading inputs match the operands. `label` names the node."""

    name: str
    operands: tuple["Pattern", ...]
    label: str | None

    def __init__(self, name: str, *operands: "Pattern", label: str | None = None) -> None:
        self.__attrs_init__(name, operands, label)


Pattern: TypeAlias = Op | str | list[Op]
"""A node; a label for a value, which must be the same wherever it appears; or any of a list."""
Found: TypeAlias = Mapping[str, Any]
"""By label, a value's name or a node."""


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self._producers = {name: node for node in graph.nodes for name in node.outputs}

    def matches(self, pattern: Pattern, name: str, found: Found) -> Iterator[Found]:
        if isinstance(pattern, str):
            if found.get(pattern, name) == name:
                yield {**found, pattern: name}
        elif isinstance(pattern, list):
            for option in pattern:
                yield from self.matches(option, name, found)
        elif (node := self._producers.get(name)) and is_builtin(node, pattern.name):
            yield from self._node_matches(pattern, node, found)

    def _node_matches(self, pattern: Op, node: Node, found: Found) -> Iterator[Found]:
        if pattern.label:
            if found.get(pattern.label, node) is not node:
                return
            found = {**found, pattern.label: node}
        yield from self._all(pattern.operands, node.inputs, found)
        if pattern.name in COMMUTATIVE:
            yield from self._all(pattern.operands, node.inputs[::-1], found)

    def _all(
        self, patterns: Sequence[Pattern], names: Sequence[str], found: Found
    ) -> Iterator[Found]:
        if not patterns:
            yield found
            return
        for each in self.matches(patterns[0], names[0], found):
            yield from self._all(patterns[1:], names[1:], each)


def is_builtin(node: Node, name: str) -> bool:
    op = node.op
    return isinstance(op, OpDef) and op.name == name and op is lookup(BUILTINS, name)


def replaced(
    graph: Graph, pattern: Pattern, replacement: Callable[[Node, Found], Node | None]
) -> Graph:
    """Each node that ends a match gives way to its replacement, if there is one.

    The match's other nodes stay until dead nodes are removed, since something else may read them.
    """
    matcher = Matcher(graph)

    def best(node: Node) -> Node:
        matches = matcher.matches(pattern, node.outputs[0], {}) if node.outputs else ()
        return next(filter(None, (replacement(node, found) for found in matches)), node)

    return attrs.evolve(graph, nodes=tuple(map(best, graph.nodes)))


def scalar(graph: Graph, name: str, beside: str) -> float | None:
    """The value of a constant of one element that leaves another value's shape and dtype alone."""
    constant, spec = graph.constants.get(name), graph.specs.get(beside)
    if constant is None or not isinstance(spec, TensorSpec):
        return None
    fits = constant.size == 1 and constant.ndim <= spec.rank and constant.dtype == spec.dtype
    return float(constant.item()) if fits else None
