"""Moves changes of rank out of the way of fusion.

A reduction that drops its axes is one that keeps them and then a squeeze. Formulas after it are
made to work on the value that still has the axes, so that they can share its kernel.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import attrs
import numpy as np

from opsreg.core.opdef import OpDef
from opsreg.core.registry import BUILTINS, is_internal, lookup
from opsreg.core.rules import normal_axes
from opsreg.core.spec import TensorSpec
from opsreg.dispatch.binding import bind_attributes
from opsreg.formula.tracing import formula_of
from opsreg.graph.ir import Graph, Node, frozen, spec_of_array
from opsreg.graph.passes.groups import widens


class _Squeezed(NamedTuple):
    source: str
    axes: frozenset[int]
    """Those that the source has and this value lacks, counted from the right."""


def with_axes_kept(graph: Graph, fusable: Collection[Node]) -> Graph:
    rewriter = _Rewriter(graph, fusable)
    for node in graph.nodes:
        rewriter.add(node)
    nodes, specs, constants = tuple(rewriter.nodes), rewriter.specs, rewriter.constants
    graph = attrs.evolve(graph, nodes=nodes, specs=specs, constants=constants)
    return graph.between(graph.inputs, [rewriter.same.get(name, name) for name in graph.outputs])


class _Rewriter:
    def __init__(self, graph: Graph, fusable: Collection[Node]) -> None:
        self.constants = dict(graph.constants)
        self.specs: dict[str, Any] = dict(graph.specs)
        self.nodes: list[Node] = []
        self._fused_values = {name for node in fusable for name in node.outputs}
        stored = {name for node in graph.nodes if node not in fusable for name in node.inputs}
        casts = (x for x in fusable if widens(x, graph) and x.inputs[0] in stored)
        self._fusable = {*fusable} - {x for x in casts if not self.specs[x.inputs[0]].rank}
        """A stored number is best widened by its reader, so no squeeze may come between them."""
        self._squeezed: dict[str, _Squeezed] = {}
        self.same: dict[str, str] = {}

    def add(self, original: Node) -> None:
        node = original.rewired(self.same)
        if original in self._fusable and self._lifted(node):
            return
        if node.calls("squeeze") and node.inputs[0] in self._fused_values:
            if axes := self._axes(node, node.inputs[0]):
                self._squeezed[node.outputs[0]] = _Squeezed(node.inputs[0], axes)
        elif node.calls("expand_dims"):
            known = self._squeezed.get(node.inputs[0])
            if known and self._axes(node, node.outputs[0]) == known.axes:
                self.same[node.outputs[0]] = known.source
        self.nodes.append(node)

    def _axes(self, node: Node, longer: str) -> frozenset[int] | None:
        given = self.constants.get(node.inputs[1])
        if given is None or not isinstance(spec := self.specs.get(longer), TensorSpec):
            return None
        return frozenset(a - spec.rank for a in normal_axes(given.reshape(-1).tolist(), spec.rank))

    def _add_view(self, name: str, x: str, axes: frozenset[int], y: str, origin: Node) -> None:
        op, key = lookup(BUILTINS, name), f"\0{name} {y}"
        self.constants[key] = frozen(np.array(sorted(axes), np.int64))
        self.specs[key] = spec_of_array(self.constants[key])
        self.nodes.append(Node(op, (x, key), (y,), bind_attributes(op, {}), origin.name))

    def _lifted(self, node: Node) -> bool:
        """Add the node with the axes that an input of its own rank has lost, if there is one."""
        assert isinstance(node.op, OpDef)
        rank = max(self.specs[name].rank for name in node.inputs)
        found = (self._squeezed.get(n) for n in node.inputs if self.specs[n].rank == rank)
        is_fixed = node.op.align or formula_of(node.op).is_composed
        if is_fixed or (squeezed := next(filter(None, found), None)) is None:
            return False
        axes = squeezed.axes
        places = [axis for axis in range(-rank - len(axes), 0) if axis not in axes]
        attributes = dict(node.attributes)
        if is_internal(node.op.name) and "axes" in attributes:
            attributes["axes"] = tuple(places[axis] for axis in attributes["axes"])
        inputs = tuple(self._input(name, axes, node) for name in node.inputs)
        outputs = tuple(self._longer(name, axes) for name in node.outputs)
        if not self._lifted(lifted := Node(node.op, inputs, outputs, attributes, node.name)):
            self.nodes.append(lifted)
        for name, longer in zip(node.outputs, outputs, strict=True):
            self._squeezed[name] = _Squeezed(longer, self._added(name, axes))
            self._add_view("squeeze", longer, self._added(name, axes), name, node)
        return True

    def _added(self, name: str, axes: frozenset[int]) -> frozenset[int]:
        """Those of `axes` that a value gains: not those that lie beyond its own first axis."""
        rank = self.specs[name].rank
        return frozenset(a for a in axes if sum(b not in axes for b in range(a, 0)) <= rank)

    def _input(self, name: str, axes: frozenset[int], reader: Node) -> str:
        added, known = self._added(name, axes), self._squeezed.get(name)
        is_gradient = isinstance(reader.op, OpDef) and reader.op.gradient_of is not None
        if known is not None and known.axes == added:
            return known.source
        if self.specs[name].rank == 0 and name in self.constants and not is_gradient:
            return name
        is_new = f"\0{sorted(added)} {name}" not in self.specs
        longer = self._longer(name, axes)
        if is_new:
            self._add_view("expand_dims", name, added, longer, reader)
        return longer

    def _longer(self, name: str, axes: frozenset[int]) -> str:
        """Makes up the name and the spec of a value with more axes."""
        spec, added = self.specs[name], self._added(name, axes)
        dims = iter(spec.shape)
        shape = [1 if a in added else next(dims) for a in range(-spec.rank - len(added), 0)]
        longer = f"\0{sorted(added)} {name}"
        self.specs[longer] = TensorSpec(shape, spec.dtype)
        return longer
